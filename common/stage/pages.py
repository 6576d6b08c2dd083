"""A shard's pages: where each layer finds its state in them, and how pieces are copied out of them and into them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.common.batching.tables import first_tables
from baton.common.batching.upload import upload
from baton.common.messages import Copy, Extent, Range
from baton.common.plan.pages import ALIGNMENT, Cell, ShardPages, aligned
from baton.common.retention import Keeps, Paging
from baton.common.transfer.routes import Overlap
from baton.kernels.interface import Kernels, KvPlace, Place, RowPlace, SnapshotPlace


class _Run(ABC):
    """Cells of one shape that one call moves."""

    dtype: torch.dtype

    def __init__(self, cells: list[Cell], memory: Tensor, pages_per_block: int) -> None:
        self.cells = cells
        self._pool_pages = len(memory)
        self._pages_per_block = pages_per_block

    @abstractmethod
    def shape(self, extent: Extent, cells: Range, heads: Range) -> tuple[int, ...]: ...

    def nbytes(self, extent: Extent, cells: Range, heads: Range) -> int:
        return self.dtype.itemsize * math.prod(self.shape(extent, cells, heads))

    @abstractmethod
    def read(self, extent: Extent, cells: Range, heads: Range) -> Tensor:
        """A contiguous copy. Here and in `write`, ranges count from the run's own first cell and head."""

    @abstractmethod
    def write(self, extent: Extent, cells: Range, heads: Range, values: Tensor) -> None: ...

    def read_blocks(self, extent: Extent, rows: Tensor) -> None:
        """All that it has of each of the extent's blocks goes to that block's row."""
        rows.copy_(self.read(extent, *self.whole).view(1, -1).view(torch.uint8))

    def write_blocks(self, extent: Extent, rows: Tensor) -> None:
        self.write(extent, *self.whole, rows.view(self.dtype).view(self.shape(extent, *self.whole)))

    @property
    def whole(self) -> tuple[Range, Range]:
        """All its cells and heads."""
        first, end = self.cells[0].heads
        return (0, len(self.cells)), (0, end - first)

    def _check_pages(self, pages: NDArray[np.int64], extent: Extent, blocks: int) -> None:
        fits = len(extent.pages) == blocks * self._pages_per_block
        if not (fits and 0 <= pages.min() <= pages.max() < self._pool_pages):
            raise ValueError(f"the pages for tokens {extent.start} to {extent.end} are missing or outside the pool")


class _TokenRun(_Run):
    """Those that each hold a block of one layer's tokens, and lie side by side in a page."""

    halves = 1  # of a cell in a piece

    def __init__(self, cells: list[Cell], memory: Tensor, pages_per_block: int) -> None:
        super().__init__(cells, memory, pages_per_block)
        first, stride = cells[0], aligned(cells[0].nbytes)
        side_by_side = memory[:, first.offset : first.offset + len(cells) * stride]
        self._memory = torch.unflatten(side_by_side, 1, (len(cells), stride))[:, :, : first.nbytes]

    @abstractmethod
    def place(self, table: int, cell: int) -> Place: ...

    def read_blocks(self, extent: Extent, rows: Tensor) -> None:
        piece = self.read(extent, *self.whole)
        by_block = self._by_block(piece, len(rows))
        rows.view(by_block.shape).copy_(by_block)

    def write_blocks(self, extent: Extent, rows: Tensor) -> None:
        piece = rows.new_empty(self.shape(extent, *self.whole), dtype=self.dtype)
        by_block = self._by_block(piece, len(rows))
        by_block.copy_(rows.view(by_block.shape))
        self.write(extent, *self.whole, piece)

    def _by_block(self, piece: Tensor, blocks: int) -> Tensor:
        """In a piece, each cell's keys or values run through all the blocks. This view has the blocks outermost."""
        return piece.view(-1).view(torch.uint8).view(len(self.cells) * self.halves, blocks, -1).transpose(0, 1)

    def _slots(self, extent: Extent, page_size: int) -> Tensor:
        origin = extent.start // page_size * page_size
        pages = np.array(extent.pages[self.cells[0].page :: self._pages_per_block])
        self._check_pages(pages, extent, blocks=(extent.end - 1 - origin) // page_size + 1)
        slots = (pages[:, None] * page_size + np.arange(page_size)).ravel()
        return upload(slots[extent.start - origin : extent.end - origin], self._memory.device, np.int32)


class _KvRun(_TokenRun):
    halves = 2

    def __init__(
        self,
        cells: list[Cell],
        memory: Tensor,
        pages_per_block: int,
        kernels: Kernels,
        paging: Paging,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(cells, memory, pages_per_block)
        first, end = cells[0].heads
        self.dtype = dtype
        self.pool = kernels.pool_in(self._memory, paging.page_size, end - first, cells[0].state.head_size, dtype)
        self._kernels = kernels

    def shape(self, extent: Extent, cells: Range, heads: Range) -> tuple[int, ...]:
        return cells[1] - cells[0], 2, extent.end - extent.start, heads[1] - heads[0], self.pool.head_size

    def read(self, extent: Extent, cells: Range, heads: Range) -> Tensor:
        return self._kernels.gather(self.pool, cells, heads, self._slots(extent, self.pool.page_size))

    def write(self, extent: Extent, cells: Range, heads: Range, values: Tensor) -> None:
        self._kernels.scatter(self.pool, cells, heads, self._slots(extent, self.pool.page_size), values)

    def place(self, table: int, cell: int) -> Place:
        return KvPlace(table, self.pool, cell)


class _PlainRun(_TokenRun):
    """Every kernel set lays plain rows out alike, so they move as bytes."""

    dtype = torch.uint8

    def __init__(
        self, cells: list[Cell], memory: Tensor, pages_per_block: int, paging: Paging, kv_dtype: torch.dtype
    ) -> None:
        super().__init__(cells, memory, pages_per_block)
        self._page_size = paging.page_size
        self._rows = torch.unflatten(self._memory, 2, (paging.page_size, -1)).transpose(0, 1)
        self._stored = {0: kv_dtype, 1: torch.uint8, 2: torch.int16}[cells[0].state.integer_bytes]

    def shape(self, extent: Extent, cells: Range, heads: Range) -> tuple[int, ...]:
        return cells[1] - cells[0], extent.end - extent.start, self._rows.shape[3]

    def read(self, extent: Extent, cells: Range, heads: Range) -> Tensor:
        return self._rows[self._where(extent, cells)].contiguous()

    def write(self, extent: Extent, cells: Range, heads: Range, values: Tensor) -> None:
        self._rows[self._where(extent, cells)] = values

    def place(self, table: int, cell: int) -> Place:
        return RowPlace(table, self._rows[cell].view(self._stored))

    def _where(self, extent: Extent, cells: Range) -> tuple[slice, Tensor, Tensor]:
        slots = self._slots(extent, self._page_size)
        return slice(*cells), slots // self._page_size, slots % self._page_size


class _SnapshotRun(_Run):
    """All those of one state, wherever they lie."""

    dtype = torch.float32

    def __init__(self, cells: list[Cell], memory: Tensor, pages_per_block: int) -> None:
        super().__init__(cells[:1], memory, pages_per_block)
        self._state, (first, end) = cells[0].state, cells[0].heads
        self._floats = memory.view(self.dtype)
        places = [
            (cell.page, offset // 4)
            for cell in cells
            for offset in range(cell.offset, cell.offset + cell.span, aligned(cell.nbytes))
        ]
        self.rows = np.array(places).reshape(end - first if self._state.heads_apart else 1, -1, 2)

    def shape(self, extent: Extent, cells: Range, heads: Range) -> tuple[int, ...]:
        count, rows, size = heads[1] - heads[0], self.rows.shape[1], self._state.head_size
        return (count, rows, size) if self._state.heads_apart else (1, rows, count * size)

    def read(self, extent: Extent, cells: Range, heads: Range) -> Tensor:
        rows_at_any_offset, where = self._locate(extent, cells, heads)
        return rows_at_any_offset[where].contiguous()

    def write(self, extent: Extent, cells: Range, heads: Range, values: Tensor) -> None:
        rows_at_any_offset, where = self._locate(extent, cells, heads)
        rows_at_any_offset[where] = values

    def _locate(self, extent: Extent, cells: Range, heads: Range) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if self._state.heads_apart:
            rows = self.rows[slice(*heads)]
        else:
            rows = self.rows + np.array([0, heads[0] * self._state.head_size])
        first, last = rows[0, 0, 0], rows[-1, -1, 0]
        pages = np.array(extent.pages[first : last + 1])
        self._check_pages(pages, extent, blocks=1)
        where = upload(np.stack([pages[rows[..., 0] - first], rows[..., 1]]), self._floats.device)
        return self._floats.unfold(1, self.shape(extent, cells, heads)[-1], 1), (where[0], where[1])


_Part = tuple[_Run, tuple[Extent, Range, Range]]


class Pages:
    """A piece is flat bytes: the state of each extent in turn, by layer. Sender and receiver may pack it otherwise."""

    def __init__(
        self, kernels: Kernels, paging: Paging, layout: ShardPages, count: int, kv_dtype: torch.dtype, heads: int
    ) -> None:
        """`heads` are all the model's query heads."""
        self.memory = kernels.new_pages(count, layout.page_bytes)
        self.places: dict[str, Place] = {}
        self._heads = heads
        self._paging = paging
        self._layout = layout
        self._runs: list[list[_Run]] = [[] for _ in paging.groups]
        for index, (cells, table) in enumerate(zip(layout.cells, first_tables(paging), strict=False)):
            size = paging.groups[index].pages
            if paging.groups[index].keeps is Keeps.SNAPSHOT:
                for state, own in groupby(cells, key=lambda cell: cell.state):
                    snapshot = _SnapshotRun(list(own), self.memory, size)
                    self._runs[index].append(snapshot)
                    rows = upload(snapshot.rows, kernels.device, np.int32)
                    self.places[state.name] = SnapshotPlace(table, self.memory.view(torch.float32), rows)
                continue
            for _, alike in groupby(cells, key=lambda cell: (cell.page, *_shape_of(cell))):
                side_by_side = list(alike)
                run: _TokenRun
                if side_by_side[0].state.is_plain:
                    run = _PlainRun(side_by_side, self.memory, size, paging, kv_dtype)
                else:
                    run = _KvRun(side_by_side, self.memory, size, kernels, paging, kv_dtype)
                self._runs[index].append(run)
                for place, cell in enumerate(run.cells):
                    self.places[cell.state.name] = run.place(table + cell.page, place)

    def read(self, extents: Sequence[Extent], overlap: Overlap) -> Tensor:
        parts = [run.read(*where).view(-1).view(torch.uint8) for run, where in self._parts(extents, overlap)]
        nbytes = sum(map(len, parts))
        if padding := _padded(nbytes) - nbytes:
            parts.append(self.memory.new_zeros(padding))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def write(self, extents: Sequence[Extent], overlap: Overlap, piece: Tensor) -> None:
        parts = self._parts(extents, overlap)
        sizes = [run.nbytes(*where) for run, where in parts]
        if piece.dtype != torch.uint8 or piece.shape != (_padded(sum(sizes)),):
            raise ValueError(f"a piece is {piece.dtype} {tuple(piece.shape)}, not {_padded(sum(sizes))} bytes")
        values = torch.split(piece.to(self.memory.device, non_blocking=True)[: sum(sizes)], sizes)
        for (run, where), each in zip(parts, values, strict=False):
            run.write(*where, each.view(run.dtype).view(run.shape(*where)))

    def read_integers(self, states: Sequence[str | None], slots: NDArray[np.int32], width: int) -> Tensor:
        """int16 [tokens, states, width] on the host, from plain rows at each table's `slots`. None gives zeros."""
        on_device = upload(slots, self.memory.device)
        rows = self.memory.new_zeros((slots.shape[1], len(states), width), dtype=torch.int16)
        for index, state in enumerate(states):
            if state:
                place = self.places[state]
                assert isinstance(place, RowPlace)
                own = on_device[place.table]
                rows[:, index] = place.rows[own // place.page_size, own % place.page_size]
        return rows.cpu()

    def read_blocks(self, group: int, pages: list[int]) -> Tensor:
        """A row for each block, with the bytes that a piece of that block alone would have."""
        rows = self.memory.new_empty(len(pages) // self._paging.groups[group].pages, self._layout.block_bytes(group))
        for run, extent, part in self._parts_of_rows(group, pages, rows):
            run.read_blocks(extent, part)
        return rows

    def write_blocks(self, group: int, pages: list[int], rows: Tensor) -> None:
        rows = rows[: len(pages) // self._paging.groups[group].pages].to(self.memory.device, non_blocking=True)
        for run, extent, part in self._parts_of_rows(group, pages, rows):
            run.write_blocks(extent, part)

    def _parts_of_rows(self, group: int, pages: list[int], rows: Tensor) -> Iterator[tuple[_Run, Extent, Tensor]]:
        """Blocks of tokens move together, as if they followed each other. Snapshots move one at a time."""
        page_size, runs, of_group = self._paging.page_size, self._runs[group], self._paging.groups[group]
        one_block = Extent(group, 0, page_size, [])
        sizes = [run.nbytes(one_block, *run.whole) for run in runs]
        together = 1 if of_group.keeps is Keeps.SNAPSHOT else len(rows)
        for first in range(0, len(rows), together):
            own = pages[first * of_group.pages : (first + together) * of_group.pages]
            extent = Extent(group, 0, together * page_size, own)
            for run, part in zip(runs, torch.split(rows[first : first + together], sizes, dim=1), strict=True):
                yield run, extent, part

    def copy(self, copy: Copy) -> None:
        """In one call, since a snapshot has hundreds of pages, and with no temporary."""
        targets, sources = ([self.memory[page] for page in pages] for pages in (copy.targets, copy.sources))
        if targets:
            torch._foreach_copy_(targets, sources)

    def _parts(self, extents: Sequence[Extent], overlap: Overlap) -> list[_Part]:
        """Rows of integers come last, since their length may be odd and what follows must be aligned."""
        return sorted(self._overlapping(extents, overlap), key=lambda part: part[0].cells[0].state.integer_bytes)

    def _overlapping(self, extents: Sequence[Extent], overlap: Overlap) -> Iterator[_Part]:
        low, high = overlap.layers
        for extent in extents:
            for run in self._runs[extent.group] if extent.start < extent.end else ():
                state, (own, own_end) = run.cells[0].state, run.cells[0].heads
                first, end = state.heads_for(overlap.heads, self._heads, with_shared=overlap.is_first)
                cells = [place for place, cell in enumerate(run.cells) if low <= cell.state.layer < high]
                if not (cells and first < end):
                    continue
                if not own <= first < end <= own_end:
                    raise ValueError(f"the heads {overlap.heads} are not all this shard's")
                yield run, (extent, (cells[0], cells[-1] + 1), (first - own, end - own))


def _shape_of(cell: Cell) -> tuple[int, int, bool, bool, int]:
    state = cell.state
    return state.heads, state.head_size, state.on_first_rank, state.is_plain, state.integer_bytes


def _padded(nbytes: int) -> int:
    """A piece with none of the state still travels, as proof that its sender's step did not fail."""
    return max(aligned(nbytes), ALIGNMENT)
