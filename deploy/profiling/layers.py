"""Some of a model's layers with random weights, in the pages and on the kernels that a server would give them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.common.batching.batch import build_batches
from baton.common.batching.tables import BlockTables
from baton.common.checkpoints.weights import torch_dtype
from baton.common.messages import Extent, Work
from baton.common.models.config import ModelConfig
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import shard_of
from baton.common.plan.pages import lay_out, query_heads
from baton.common.retention import Keeps
from baton.common.stage.pages import Pages
from baton.common.transfer.routes import Overlap
from baton.deploy.profiling.random_weights import RepeatingReader
from baton.deploy.sizing.kinds import StepShape
from baton.kernels.interface import Batch
from baton.kernels.operations import AllReduce
from baton.kernels.program import KernelSet

_FILLED_TOKENS = 256


class RandomLayers:
    """The last rank's share at `options.decode_tp`, without the sums over ranks. Each list of layers is a program.

    Every stream has blocks for the whole of `options.context_length`. They are drawn from a pool of about
    `state_bytes`, so streams may have some in common.
    """

    def __init__(
        self,
        config: ModelConfig,
        options: ResolvedOptions,
        kernels: KernelSet,
        programs: Sequence[Sequence[int]],
        *,
        state_bytes: int,
        reader: RepeatingReader,
        on_loaded: Callable[[], object] = lambda: None,
    ) -> None:
        tp = options.decode_tp
        self.shard = shard_of(config, options, "decode", (0, config.layers), tp - 1)
        self._config, self._kernels, self._context = config, kernels, options.context_length
        indices = [index for program in programs for index in program]
        self._whole = Overlap((0, config.layers), query_heads(config, tp, tp - 1))
        places = [((index, index + 1), self._whole.heads) for index in indices]
        self._paging, layouts = lay_out(config, options, "decode", places)

        page_bytes = sum(layout.page_bytes for layout in layouts)
        self.streams = options.max_running_requests
        self._pools = self._divide(state_bytes // page_bytes)
        count, kv_dtype = sum(pool.numel() for pool in self._pools), torch_dtype(options.kv_cache_dtype)
        self.pages = [Pages(kernels, self._paging, layout, count, kv_dtype, config.heads) for layout in layouts]

        states = {name: place for pages in self.pages for name, place in pages.places.items()}
        weights: dict[str, object] = {}
        self.programs = []
        for program in programs:
            layers = [self.shard.layers[index] for index in program]
            for layer in layers:
                missing = {name: each for name, each in layer.parameters.items() if name not in weights}
                weights |= {name: reader.load(parameter, kernels) for name, parameter in missing.items()}
                on_loaded()
            operations = [[each for each in layer.operations if not isinstance(each, AllReduce)] for layer in layers]
            self.programs.append(kernels.compile(operations, weights, states))
        self._tables = BlockTables(self.streams, self._context, self._paging, kernels.device)
        self._fill()

    def _divide(self, pages: int) -> list[Tensor]:
        """The blocks of each group, as rows of pages. A stream's snapshot is its own, so that may limit the streams."""
        paging = self._paging
        if paging.has_snapshots:
            self.streams = min(self.streams, max(pages // paging.snapshot_pages, 1))
        longest = paging.blocks_for(self._context)
        blocks = min(max(pages // max(paging.row_pages, 1), longest), self.streams * longest)
        counts = [self.streams if group.keeps is Keeps.SNAPSHOT else blocks for group in paging.groups]
        sizes = [count * group.pages for count, group in zip(counts, paging.groups, strict=True)]
        pools = torch.split(torch.arange(sum(sizes)), sizes)
        return [pool.view(count, -1) for pool, count in zip(pools, counts, strict=True)]

    def extents(self, stream: int, tokens: int) -> tuple[Extent, ...]:
        """The same for a stream each time, in random order."""
        random = torch.Generator().manual_seed(stream)
        extents = []
        for index, (group, pool) in enumerate(zip(self._paging.groups, self._pools, strict=True)):
            own = pool[stream : stream + 1]
            if group.keeps is not Keeps.SNAPSHOT:
                own = pool[torch.randperm(len(pool), generator=random)[: self._paging.blocks_for(tokens)]]
            extents.append(Extent(index, 0, tokens, own.flatten().tolist()))
        return tuple(extents)

    def _fill(self) -> None:
        """Gives every stream its blocks, and every block a copy of the state that one chunk leaves."""
        self._tables.extend([Work(each, 0, [], self.extents(each, self._context)) for each in range(self.streams)])
        for pages in self.pages:
            pages.memory.zero_()
        tokens = min(_FILLED_TOKENS, self._context)
        batches = self.batches(works_of(StepShape(1, tokens, tokens)))
        for program in self.programs:
            program.run(self.hidden(tokens), batches)
        for extent, pool in zip(self.extents(0, tokens), self._pools, strict=True):
            for pages in self.pages:
                copies = pages.memory[extent.pages]
                for part in torch.split(pages.memory[int(pool.min()) : int(pool.max()) + 1], len(copies)):
                    part.copy_(copies[: len(part)])

    def hidden(self, rows: int) -> Tensor:
        """New rows each time, which wake other experts."""
        return torch.randn(rows, self._config.hidden_size, dtype=self._kernels.dtype, device=self._kernels.device)

    def batches(self, works: Sequence[Work]) -> list[Batch]:
        batches = build_batches(works, self._tables)
        if top_k := self._config.family.chosen_tokens():  # a layer without an indexer takes an earlier program's choice
            chosen = batches[0].positions.new_zeros(len(batches[0].positions), top_k)
            return [replace(batch, chosen=chosen) for batch in batches]
        return batches

    def read(self, extents: Sequence[Extent]) -> list[Tensor]:
        return [pages.read(extents, self._whole) for pages in self.pages]

    def write(self, extents: Sequence[Extent], pieces: Sequence[Tensor]) -> None:
        for pages, piece in zip(self.pages, pieces, strict=True):
            pages.write(extents, self._whole, piece)


def works_of(step: StepShape) -> list[Work]:
    return [Work(stream, step.start, [0] * step.tokens, sample=step.tokens == 1) for stream in range(step.sequences)]
