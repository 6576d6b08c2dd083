"""One layer with random weights on the native kernels, in the pages and the arithmetic that a server would choose."""

import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from baton.common.batching.batch import build_batches
from baton.common.batching.choice import with_choice
from baton.common.batching.tables import BlockTables
from baton.common.checkpoints.config import config_of
from baton.common.checkpoints.weights import torch_dtype
from baton.common.messages import Extent, Work
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.models.families import FAMILIES
from baton.common.models.shard import model_shard
from baton.common.options import Options
from baton.common.plan.packing import packed_dtype
from baton.common.plan.pages import lay_out, query_heads
from baton.common.plan.resolve import resolve
from baton.common.retention import Keeps
from baton.common.stage.pages import Pages
from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.operations import AllReduce
from benchmarks.harness.synthetic import RandomReader

MOST_STREAMS = 16
POOL_CONTEXTS = 4  # the streams draw their blocks from that many of the longest contexts, which no cache holds


class Step(NamedTuple):
    sequences: int
    tokens: int  # of each
    context: int  # with those tokens

    def seen(self, window=0):
        """How many tokens the average query attends to, and how many all of a sequence's do."""
        average = self.context - (self.tokens - 1) / 2
        if not window:
            return average, self.context
        return min(average, window), min(self.context, window + self.tokens - 1)


class Need(NamedTuple):
    flops: float
    nbytes: float


def ordinary_state(layer, step, kv_itemsize):
    """For one sequence. Attention reads all the rows that it sees, and a snapshot is read once and written once."""
    flops = nbytes = 0
    for state in layer.states:
        row = state.heads_on_a_rank(layer.tp) * state.head_bytes(kv_itemsize)
        if state.is_snapshot:
            nbytes += 2 * row * state.rows(1)
        else:
            attended, read = step.seen(state.retention.window)
            flops = 2 * layer.attention_cost * step.tokens * attended
            nbytes += row * read
    return Need(flops, nbytes)


def plain_rows(layer, step, kv_itemsize):
    """Latent attention, in the absorbed form, reads the rows that it attends to. An indexer reads all its keys."""
    flops = nbytes = 0
    for readers in layer.row_readers:
        met, read = step.seen(readers.top_k)
        flops += 2 * readers.heads * (readers.width + readers.summed) * step.tokens * met
        nbytes += readers.width * kv_itemsize * read
    return Need(flops, nbytes)


@dataclass(frozen=True)
class Mechanism:
    model: str  # whose shape it has
    config: dict  # as in config.json, such that the first layer is of the wanted kind
    tp: int = 1  # above 1, one rank's share is run, without the sums over ranks
    state_need: Callable = ordinary_state  # the least that one sequence needs besides its matrices


class RepeatingReader(RandomReader):
    """Drawing each expert would take a minute. Every matrix is still packed into memory of its own."""

    def __init__(self, dtype):
        super().__init__(dtype, "cpu")
        self._drawn = {}

    def vector(self, name, length):
        """A random correction would send all tokens to the same few experts."""
        return torch.zeros(length) if name.endswith("correction_bias") else super().vector(name, length)

    def join(self, parts, suffix, dtype, **layout):
        key = *(part.shape for part in parts), suffix, dtype, *layout.items()
        if key not in self._drawn:
            self._drawn[key] = super().join(parts, suffix, dtype, **layout)
        return self._drawn[key]


@functools.cache
def _kernels(threads, arithmetic):
    return NativeKernels(threads, arithmetic=arithmetic)


class OneLayer:
    """`flags` are the server's. The context and the chunk must be whole numbers of pages."""

    def __init__(self, mechanism, *, threads, chunk, context, **flags):
        raw = mechanism.config | {"num_hidden_layers": 1, "vocab_size": 256, "max_position_embeddings": context}
        with tempfile.TemporaryDirectory() as empty:
            config = config_of(raw, FAMILIES[raw["model_type"]], Path(empty))
        given = Options(kernels="native", decode_pp=1, prefill_pp=1, context_length=context, **flags)
        self.options = resolve(given, config, gpus=0)
        self.kernels = _kernels(threads, self.options.arithmetic)
        self._mechanism = mechanism
        (self._layer,) = model_shard(config, (0, 1), context, mechanism.tp).layers

        paging, (layout,) = lay_out(config, self.options, "decode", [((0, 1), query_heads(config, mechanism.tp, 0))])
        blocks = [
            MOST_STREAMS if group.keeps is Keeps.SNAPSHOT else POOL_CONTEXTS * paging.blocks_for(context)
            for group in paging.groups
        ]
        sizes = [count * group.pages for count, group in zip(blocks, paging.groups, strict=True)]
        kv_dtype = torch_dtype(self.options.kv_cache_dtype)
        pages = Pages(self.kernels, paging, layout, sum(sizes), kv_dtype, config.heads)
        pools = [own.view(count, -1) for own, count in zip(torch.arange(sum(sizes)).split(sizes), blocks, strict=True)]

        reader = RepeatingReader(config.dtype)
        weights = {name: each.load(reader, self.kernels) for name, each in self._layer.parameters.items()}
        operations = [each for each in self._layer.operations if not isinstance(each, AllReduce)]
        self._program = with_choice(self.kernels.compile([operations], weights, pages.places), config, (0, 1))
        self._tables = BlockTables(MOST_STREAMS, context, paging, torch.device("cpu"))
        self._fill(pages.memory, paging, pools, chunk, context)

    def _fill(self, memory, paging, pools, chunk, context):
        """Gives every stream its blocks, in random order, and copies of the state that one chunk leaves."""
        written = []
        for stream in range(MOST_STREAMS):
            extents = []
            for index, (group, pool) in enumerate(zip(paging.groups, pools, strict=True)):
                own = pool[stream : stream + 1]
                if group.keeps is not Keeps.SNAPSHOT:
                    own = pool[torch.randperm(len(pool))[: paging.blocks_for(context)]]
                extents.append(Extent(index, 0, context, own.flatten().tolist()))
                if stream == 0:
                    written.append(own[: paging.blocks_for(chunk)])
            self._tables.extend([Work(stream, 0, [], tuple(extents))])
        self.prepare(Step(1, chunk, chunk))()
        for pool, own in zip(pools, written, strict=True):
            copies = memory[own.flatten()]
            for part in memory[pool[0, 0] : pool[-1, -1] + 1].split(len(copies)):
                part.copy_(copies[: len(part)])

    def prepare(self, step):
        """A call that runs that step on new random rows."""
        works = [Work(stream, step.context - step.tokens, [0] * step.tokens, ()) for stream in range(step.sequences)]
        hidden = torch.randn(step.sequences * step.tokens, self._layer.config.hidden_size)
        return functools.partial(self._program.run, hidden, build_batches(works, self._tables))

    def need(self, step):
        """Experts count as read if a router that favours none would wake them."""
        layer, rows = self._layer, step.sequences * step.tokens
        state = self._mechanism.state_need(layer, step, DTYPE_BYTES[self.options.kv_cache_dtype])
        active = sum(count * math.prod(matrix.shape) for matrix, count in layer.matrices())
        weight_bytes = layer.cost(packed_dtype(self.options), rows=rows)
        return Need(2 * rows * active + step.sequences * state.flops, weight_bytes + step.sequences * state.nbytes)
