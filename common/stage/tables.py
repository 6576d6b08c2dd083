"""Each running request's block table, kept in place so that a step brings only the blocks that are new."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from baton.common.messages import Work
from baton.common.stage.upload import upload


class BlockTables:
    """One row for each request. `on_device` never moves, so a CUDA graph can read it."""

    def __init__(self, rows: int, width: int, page_size: int, device: torch.device) -> None:
        self.page_size = page_size
        self.on_device = torch.zeros(rows, width, dtype=torch.int32, device=device)
        # The host works out a step's slots, and must not wait for a GPU to read them.
        self._on_host = self.on_device.numpy() if device.type == "cpu" else np.zeros((rows, width), np.int32)
        self._lengths = [0] * rows
        self._free_rows = list(reversed(range(rows)))
        self._row_of: dict[int, int] = {}

    def extend(self, works: Sequence[Work]) -> None:
        width, device = self._on_host.shape[1], self.on_device.device
        extended: list[NDArray[np.int64]] = []
        for work in works:
            if not work.blocks:  # nearly every work of a decode step
                continue
            row = self._claim_row(work.request)
            end = work.first_block + len(work.blocks)
            if work.first_block > self._lengths[row] or end > width:
                raise ValueError(f"blocks {work.first_block} to {end} do not fit the table of request {work.request}")
            self._lengths[row] = end
            self._on_host[row, work.first_block : end] = work.blocks
            if device.type != "cpu":
                extended.append(np.arange(row * width + work.first_block, row * width + end))
        if extended:
            places = np.concatenate(extended)
            blocks = self._on_host.ravel()[places]
            # In the stream's order, so a step that is still running reads the old entries.
            self.on_device.view(-1).index_copy_(0, upload(places, device), upload(blocks, device, np.int32))

    def drop(self, request: int) -> None:
        """The request may be unknown."""
        if request in self._row_of:
            row = self._row_of.pop(request)
            self._lengths[row] = 0
            self._free_rows.append(row)

    def row(self, request: int, tokens: int) -> int:
        """The request's row, which must hold the blocks of that many tokens."""
        row = self._row_of.get(request)
        if row is None or self._lengths[row] * self.page_size < tokens:
            raise ValueError(f"the table of request {request} does not hold {tokens} tokens")
        return row

    def slots(self, rows: NDArray[np.int32], positions: NDArray[np.int32]) -> NDArray[np.int32]:
        pages, offsets = np.divmod(positions, self.page_size)
        slots: NDArray[np.int32] = self._on_host[rows, pages] * self.page_size + offsets
        return slots

    def _claim_row(self, request: int) -> int:
        if request not in self._row_of:
            if not self._free_rows:
                raise ValueError(f"all {len(self._lengths)} block tables are in use")
            self._row_of[request] = self._free_rows.pop()
        return self._row_of[request]
