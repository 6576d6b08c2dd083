"""Lays a model's state out in pages.

State with the same retention is a group, whatever its shape, since its blocks would live and die together anyway. On
each shard, a group's block is a list of *cells*: one for each layer's rows, or one for each row of a snapshot, or of
each of its heads. Cells are packed into equal pages, and none spans two.

A block takes as many pages as it needs on the shard where it is largest. So the scheduler numbers pages once, for all
stages. A stage with fewer of a group's layers leaves part of them unused, but had it used that memory, the fullest
stage would still have been the first to run out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby

from baton.common.messages import Range, Role
from baton.common.models.config import ModelConfig
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.models.shard import model_states
from baton.common.models.state import State
from baton.common.options import ResolvedOptions
from baton.common.retention import Group, Keeps, Paging

ALIGNMENT = 16
"""Of a cell in its page, and of the length of a piece."""

_MOST_CUTS = 8  # each page of a block of rows has a table of its own on the stages, so there should be few
_TOLERABLE_WASTE = 1.1


@dataclass(frozen=True)
class Cell:
    """Or several of one state in a row, since a snapshot may have thousands."""

    state: State
    heads: Range  # all that the shard has of the state
    nbytes: int  # of each
    count: int = 1
    page: int = 0  # within its block
    offset: int = 0

    @property
    def span(self) -> int:
        """The bytes that they take of a page."""
        return self.count * aligned(self.nbytes)


@dataclass(frozen=True)
class ShardPages:
    page_bytes: int
    cells: tuple[tuple[Cell, ...], ...]  # for each group

    def block_bytes(self, group: int) -> int:
        return _bytes_in(self.cells[group])


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def query_heads(config: ModelConfig, tp: int, rank: int) -> Range:
    return rank * config.heads // tp, (rank + 1) * config.heads // tp


def lay_out(
    config: ModelConfig, options: ResolvedOptions, role: Role, shards: Sequence[tuple[Range, Range]]
) -> tuple[Paging, list[ShardPages]]:
    """Each shard is its layers and its query heads."""
    states = sorted(model_states(config, options.context_length), key=lambda state: state.retention)
    by_group = [list(alike) for _, alike in groupby(states, key=lambda state: state.retention)]
    cells = [[_cells(config, options, group, *shard) for group in by_group] for shard in shards]
    page_bytes = _page_bytes(cells, [group[0].is_snapshot for group in by_group])
    packed = [tuple(_pack(block, page_bytes) for block in shard) for shard in cells]

    groups = []
    for index, members in enumerate(by_group):
        whole = _bytes_in(_cells(config, options, members, (0, config.layers), (0, config.heads)))
        nbytes = whole if members[0].is_snapshot else whole // options.page_size
        groups.append(Group(members[0].retention, max(_page_count(shard[index]) for shard in packed), nbytes))
    ahead_tokens = (options.pp(role) + 1) * options.chunked_prefill_size
    paging = Paging(options.page_size, tuple(groups), ahead_tokens, options.context_length)
    return paging, [ShardPages(_fullest_page(shard), shard) for shard in packed]


def part_of_transfers(paging: Paging, pages: ShardPages) -> Fraction:
    """The most that a shard holds of any kind of chunk, as a fraction."""
    rows = [1 if group.keeps is Keeps.SNAPSHOT else paging.page_size for group in paging.groups]
    return max(
        Fraction(pages.block_bytes(index), group.nbytes * rows[index]) for index, group in enumerate(paging.groups)
    )


def _cells(
    config: ModelConfig, options: ResolvedOptions, states: Sequence[State], layers: Range, queries: Range
) -> list[Cell]:
    cells = []
    for state in states:
        first, end = state.heads_for(queries, config.heads)
        if first < end and layers[0] <= state.layer < layers[1]:
            row = (end - first) * state.head_bytes(DTYPE_BYTES[options.kv_cache_dtype])
            if state.is_snapshot:
                parts = end - first if state.heads_apart else 1
                rows = state.rows(tentative_tokens=1 + options.draft_tokens)
                cells.append(Cell(state, (first, end), row // parts, parts * rows))
            else:
                cells.append(Cell(state, (first, end), row * options.page_size))
    return cells


def _page_bytes(shards: list[list[list[Cell]]], are_snapshots: list[bool]) -> int:
    """A block of rows, the smallest if possible, cut into as few pages as leave little of any such block unused."""
    of_rows = [index for index, is_snapshot in enumerate(are_snapshots) if not is_snapshot] or [0]
    sizes = {index: max(sum(cell.span for cell in shard[index]) for shard in shards) for index in of_rows}
    largest_cell = max(aligned(cell.nbytes) for shard in shards for block in shard for cell in block)

    def waste(page_bytes: int) -> float:
        packed = [tuple(_pack(block, page_bytes) for block in shard) for shard in shards]
        counts = {index: max(_page_count(shard[index]) for shard in packed) for index in of_rows}
        fullest = max(map(_fullest_page, packed))
        return max(_TOLERABLE_WASTE, *(counts[index] * fullest / sizes[index] for index in of_rows))

    candidates = [
        max(math.ceil(size / cuts), largest_cell)
        for size in sorted(sizes.values())
        for cuts in range(1, _MOST_CUTS + 1)
    ]
    return min(dict.fromkeys(candidates), key=waste)


def _pack(cells: Sequence[Cell], page_bytes: int) -> tuple[Cell, ...]:
    packed = []
    page = offset = 0
    for cell in cells:
        left, size = cell.count, aligned(cell.nbytes)
        while left:
            if offset + size > page_bytes:
                page, offset = page + 1, 0
            count = min(left, (page_bytes - offset) // size)
            packed.append(Cell(cell.state, cell.heads, cell.nbytes, count, page, offset))
            left, offset = left - count, offset + count * size
    return tuple(packed)


def _bytes_in(cells: Sequence[Cell]) -> int:
    return sum(cell.count * cell.nbytes for cell in cells)


def _page_count(block: Sequence[Cell]) -> int:
    return block[-1].page + 1 if block else 0


def _fullest_page(blocks: Sequence[Sequence[Cell]]) -> int:
    return max((cell.offset + cell.span for block in blocks for cell in block), default=ALIGNMENT)
