"""Each running request's block tables, kept in place so that a step brings only the blocks that are new.

Kernels know only pages. So a group of rows has one table for each page of its blocks, in which a layer finds its own
page of every block. A group of snapshots has one table, with a column for each page.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from baton.common.batching.upload import upload
from baton.common.messages import Extent, Work
from baton.common.retention import Keeps, Paging


def first_tables(paging: Paging) -> list[int]:
    """The number of each group's first table, and then how many tables there are."""
    return [0, *accumulate(1 if group.keeps is Keeps.SNAPSHOT else group.pages for group in paging.groups)]


class BlockTables:
    """One row for each request. `on_device` never moves, so a CUDA graph can read it."""

    def __init__(self, rows: int, context: int, paging: Paging, device: torch.device) -> None:
        self.device = device
        self.page_size = paging.page_size
        self.has_snapshots = paging.has_snapshots
        self._paging = paging
        self._first_tables = first_tables(paging)
        shapes = [
            (1, rows, group.pages) if group.keeps is Keeps.SNAPSHOT else (group.pages, rows, paging.blocks_for(context))
            for group in paging.groups
        ]
        # The host works out a step's slots, and must not wait for a GPU to read them.
        self._on_host = [np.zeros(shape, np.int32) for shape in shapes]
        self._of_group = [torch.from_numpy(tables).to(device) for tables in self._on_host]
        self.on_device = [table for tables in self._of_group for table in tables]
        self._context = paging.blocks_for(context) * paging.page_size
        self._reaches = [0] * rows  # in tokens
        self._free_rows = list(reversed(range(rows)))
        self._row_of: dict[int, int] = {}

    def extend(self, works: Sequence[Work]) -> None:
        changed: list[list[NDArray[np.intp]]] = [[] for _ in self._on_host]
        for work in works:
            for extent in work.new_blocks:  # nearly every work of a decode step has none
                row = self._claim_row(work.request)
                has_gap = (
                    self._paging.groups[extent.group].keeps is Keeps.EVERY_TOKEN and extent.start > self._reaches[row]
                )
                if has_gap or extent.end > self._context:
                    raise ValueError(
                        f"tokens {extent.start} to {extent.end} do not fit the table of request {work.request}"
                    )
                self._reaches[row] = extent.end
                places = self._enter(row, extent)
                if self.device.type != "cpu":
                    changed[extent.group].append(places)
        for on_device, on_host, runs in zip(self._of_group, self._on_host, changed, strict=True):
            if runs:  # in the stream's order, so a step that is still running reads the old entries
                places = np.concatenate(runs)
                pages = upload(on_host.ravel()[places], self.device, np.int32)
                on_device.view(-1).index_copy_(0, upload(places, self.device), pages)

    def _enter(self, row: int, extent: Extent) -> NDArray[np.intp]:
        """Returns the places that have changed, in the group's tables laid end to end."""
        tables = self._on_host[extent.group]
        count, rows, width = tables.shape
        is_snapshot = self._paging.groups[extent.group].keeps is Keeps.SNAPSHOT
        first = 0 if is_snapshot else extent.start // self._paging.page_size
        columns = np.arange(first, first + len(extent.pages) // count)
        places: NDArray[np.intp] = (columns[:, None] + (np.arange(count) * rows + row) * width).ravel()
        tables.ravel()[places] = extent.pages
        return places

    def drop(self, request: int) -> None:
        """The request may be unknown."""
        if request in self._row_of:
            row = self._row_of.pop(request)
            self._reaches[row] = 0
            self._free_rows.append(row)

    def row(self, request: int, tokens: int) -> int:
        """The request's row, which must hold the blocks of that many tokens."""
        row = self._row_of.get(request)
        if row is None or self._reaches[row] < tokens:
            raise ValueError(f"the table of request {request} does not hold {tokens} tokens")
        return row

    def slots(
        self, rows: NDArray[np.int32], positions: NDArray[np.int32], replayed: NDArray[np.bool_] | None = None
    ) -> NDArray[np.int32]:
        """[tables, tokens]. A token that is `replayed` writes no row in the group of every token."""
        blocks, offsets = np.divmod(positions, self._paging.page_size)
        slots = np.zeros((self._first_tables[-1], len(positions)), np.int32)
        for group, tables, first in zip(self._paging.groups, self._on_host, self._first_tables, strict=False):
            if group.keeps is not Keeps.SNAPSHOT:
                slots[first : first + group.pages] = tables[:, rows, blocks] * self._paging.page_size + offsets
            if group.keeps is Keeps.EVERY_TOKEN and replayed is not None:
                slots[first : first + group.pages, replayed] = -1
        return slots

    def slots_of(self, request: int, start: int, end: int) -> NDArray[np.int32]:
        positions = np.arange(start, end, dtype=np.int32)
        return self.slots(np.full_like(positions, self.row(request, end)), positions)

    def _claim_row(self, request: int) -> int:
        if request not in self._row_of:
            if not self._free_rows:
                raise ValueError(f"all {len(self._reaches)} block tables are in use")
            self._row_of[request] = self._free_rows.pop()
        return self._row_of[request]
