"""A model's kinds of layer, the steps that a profile has times for, and the least work that such a step needs."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from baton.common.models.config import ModelConfig
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.models.layer import Layer
from baton.common.models.shard import model_shard
from baton.common.options import ResolvedOptions
from baton.common.plan.packing import packed_dtype

# Kernels work in tiles of rows, so small steps lie close together.
_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_CONTEXTS = (512, 2048, 8192, 32768, 131072)
_FEW_STREAMS = (1, 4, 16, 64)
_SHORT_CONTEXT = 32
_SHORT_CHUNK = 16


class StepShape(NamedTuple):
    sequences: int
    tokens: int  # of each
    context: int  # with those tokens

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def start(self) -> int:
        return self.context - self.tokens

    def seen(self, window: int = 0) -> tuple[float, int]:
        """How many tokens the average query attends to, and how many all of a sequence's do."""
        average = self.context - (self.tokens - 1) / 2
        if not window:
            return average, self.context
        return min(average, window), min(self.context, window + self.tokens - 1)


Series = list[StepShape]
"""Steps that start at one position, by their rows."""


class Need(NamedTuple):
    flops: float
    nbytes: float


def kinds_of(config: ModelConfig) -> list[list[int]]:
    """The layers that take the same time, in the order of the first of each."""
    kinds: dict[Hashable, list[int]] = {}
    for layer in model_shard(config, (0, config.layers)).layers:
        operations = tuple(type(operation) for operation in layer.operations)
        matrices = tuple((matrix.format, matrix.shape, count) for matrix, count in layer.matrices())
        states = tuple((state.retention, state.heads, state.head_size) for state in layer.states)
        kinds.setdefault((operations, matrices, states), []).append(layer.index)
    return list(kinds.values())


def chunk_series(chunk: int, context: int) -> list[Series]:
    """The first has many sizes of chunk at a prompt's start. The others show what attention adds later on."""
    chunk = min(chunk, context)
    first = [StepShape(1, rows, rows) for rows in _up_to(_ROWS, chunk)]
    sizes = _up_to((_SHORT_CHUNK,), chunk)
    starts = _up_to(_CONTEXTS, context - chunk)
    return [first, *([StepShape(1, rows, start + rows) for rows in sizes] for start in starts if start)]


def stream_series(streams: int, context: int) -> list[Series]:
    """Likewise, for steps in which each sequence has one token."""
    short, *longer = _up_to((_SHORT_CONTEXT, *_CONTEXTS), context - 1)
    first = [StepShape(count, 1, short + 1) for count in _up_to(_ROWS, streams)]
    counts = [count for count in _FEW_STREAMS if count <= streams]
    return [first, *([StepShape(count, 1, start + 1) for count in counts] for start in longer)]


def _up_to(numbers: tuple[int, ...], last: int) -> list[int]:
    """A number that is close to the last would give the slope between them mostly noise."""
    return [*(number for number in numbers if number < 0.75 * last), last]


def matrix_need(layer: Layer, step: StepShape, options: ResolvedOptions) -> Need:
    """Experts count as read if a router that favours none would wake them."""
    active = sum(count * math.prod(matrix.shape) for matrix, count in layer.matrices())
    return Need(2 * step.rows * active, layer.cost(packed_dtype(options), rows=step.rows))


def state_need(layer: Layer, step: StepShape, options: ResolvedOptions) -> Need:
    """Attention reads all the rows that it sees, and a snapshot is read once and written once."""
    itemsize = DTYPE_BYTES[options.kv_cache_dtype]
    flops = nbytes = 0.0
    for readers in layer.row_readers:  # latent attention, in the absorbed form, and an indexer
        met, read = step.seen(readers.top_k)
        flops += 2 * readers.heads * (readers.width + readers.summed) * step.tokens * met
        nbytes += readers.width * itemsize * read
    for state in layer.states:
        row = state.heads_on_a_rank(layer.tp) * state.head_bytes(itemsize)
        if state.is_snapshot:
            nbytes += 2 * row * state.rows(1)
        elif not state.is_plain:
            attended, read = step.seen(state.retention.window)
            flops += 2 * layer.attention_cost * step.tokens * attended
            nbytes += row * read
    return Need(step.sequences * flops, step.sequences * nbytes)
