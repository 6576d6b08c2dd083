"""One layer of a published shape on the native kernels, as `baton profile` runs its layers."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from baton.common.checkpoints.config import config_of
from baton.common.models.families import FAMILIES
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from baton.deploy.profiling.layers import RandomLayers, works_of
from baton.deploy.profiling.random_weights import RepeatingReader
from baton.deploy.sizing.kinds import Need, matrix_need, state_need
from baton.kernels.cpu.kernels import NativeKernels

MOST_STREAMS = 16
STATE_BYTES = 512 << 20  # which no cache holds


@dataclass(frozen=True)
class Mechanism:
    model: str  # whose shape it has
    config: dict  # as in config.json, such that the first layer is of the wanted kind
    tp: int = 1  # above 1, one rank's share is run, without the sums over ranks


@functools.cache
def _kernels(threads, arithmetic):
    return NativeKernels(threads, arithmetic=arithmetic)


class OneLayer:
    """`flags` are the server's."""

    def __init__(self, mechanism, *, threads, context, **flags):
        raw = mechanism.config | {"num_hidden_layers": 1, "vocab_size": 256, "max_position_embeddings": context}
        with tempfile.TemporaryDirectory() as empty:
            config = config_of(raw, FAMILIES[raw["model_type"]], Path(empty))
        layout = {"prefill_replicas": 0, "decode_tp": mechanism.tp, "max_running_requests": MOST_STREAMS}
        self.options = resolve(Options(kernels="native", context_length=context, **layout, **flags), config, gpus=0)
        self.kernels = _kernels(threads, self.options.arithmetic)
        reader = RepeatingReader(config.dtype, threads)
        self._layers = RandomLayers(config, self.options, self.kernels, [[0]], state_bytes=STATE_BYTES, reader=reader)

    def prepare(self, step):
        """A call that runs that step on new random rows."""
        (program,) = self._layers.programs
        return functools.partial(program.run, self._layers.hidden(step.rows), self._layers.batches(works_of(step)))

    def need(self, step):
        (layer,) = self._layers.shard.layers
        matrices, state = matrix_need(layer, step, self.options), state_need(layer, step, self.options)
        return Need(matrices.flops + state.flops, matrices.nbytes + state.nbytes)
