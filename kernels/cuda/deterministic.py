"""The Triton kernel set of --enable-deterministic-inference: a token's results do not depend on its step.

The ordinary set's norms, rotations, gates and experts already have that property. Its products and attention do not.
"""

from torch import Tensor

from baton.kernels.cuda import span_attention
from baton.kernels.cuda.kernels import DeviceLinear, TritonKernels
from baton.kernels.interface import Batch, Pool


class DeterministicKernels(TritonKernels):
    def _multiply(self, x: Tensor, weight: DeviceLinear) -> Tensor:
        return self._multiply_whole(x, weight)

    def attention(
        self,
        queries: Tensor,
        window: int,
        pool: Pool,
        index: int,
        batch: Batch,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        scale = pool.head_size**-0.5 if scale is None else scale
        return span_attention.attend(queries, window, pool, index, batch, scale, sinks)
