"""The Triton kernel set of --enable-deterministic-inference: a token's results do not depend on its step.

The ordinary set's norms, rotations, gates and experts already have that property. Its products and attention do not.
"""

import torch
from torch import Tensor

from baton.kernels.cuda import matmul, span_attention
from baton.kernels.cuda.kernels import DeviceLinear, TritonKernels
from baton.kernels.interface import Batch, Pool


class DeterministicKernels(TritonKernels):
    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._compiled: set[int] = set()  # ids of the weights that have run in every tiling

    def _multiply(self, x: Tensor, weight: DeviceLinear) -> Tensor:
        arguments = weight.tiles, weight.outputs, weight.bias
        if self.device.type == "cuda" and id(weight) not in self._compiled:
            # A weight is first used during warm-up, so no request waits for a compiler.
            self._compiled.add(id(weight))
            for tiling in matmul.TILINGS:
                matmul.multiply(x[:1], *arguments, tiling)
        return matmul.multiply(x, *arguments)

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
