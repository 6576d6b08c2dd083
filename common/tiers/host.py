"""Host memory as a tier. The scheduler allots its pages, so all shards keep the same blocks."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import xxhash

from baton.common.messages import Batch, Entry
from baton.common.plan.pages import ShardPages
from baton.common.tiers.store import Rows

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")


class HostStore:
    """Implements `Store`. One thread does the calls in order, so a page may be allotted anew at any time."""

    def __init__(self, pages: int, layout: ShardPages) -> None:
        self.memory = np.empty((pages, layout.page_bytes), np.uint8)
        self.memory.fill(0)  # the system gives a process a page only when it is written, and may kill it then
        self._checksums = np.zeros(pages, np.uint64)  # of the block that begins at each page, and of its name
        self._block_bytes = [layout.block_bytes(group) for group in range(len(layout.cells))]
        self._thread = ThreadPoolExecutor(1, "baton-host-tier")

    def find(self, entries: list[Entry], done: Callable[[list[bool]], None]) -> None:
        raise AssertionError("the scheduler knows what it has put here")

    def read(self, batch: Batch, done: Callable[[Rows | None], None]) -> None:
        self._submit(lambda: self._read(batch), done, failure=None)

    def write(self, batch: Batch, rows: Callable[[], Rows], done: Callable[[bool], None]) -> None:
        self._submit(lambda: self._write(batch, rows()), done, failure=False)

    def flush(self, at: float) -> None:
        self._thread.submit(self._checksums.fill, 0)

    def _submit(self, call: Callable[[], Answer], done: Callable[[Answer], None], failure: Answer) -> None:
        def run() -> None:
            try:
                answer = call()
            except Exception:
                log.exception("A call to the host tier failed")
                answer = failure
            done(answer)

        self._thread.submit(run)

    def _read(self, batch: Batch) -> Rows:
        rows = np.empty((len(batch.keys), self._block_bytes[batch.group]), np.uint8)
        for index, (key, pages) in enumerate(_blocks(batch)):
            for part, page in self._parts(rows[index], pages):
                part[:] = page
            if _checksum(batch.group, key, rows[index]) != self._checksums[pages[0]]:
                return rows[:index]
        return rows

    def _write(self, batch: Batch, rows: Rows) -> bool:
        for row, (key, pages) in zip(rows, _blocks(batch), strict=True):
            self._checksums[pages[0]] = _checksum(batch.group, key, row)
            for part, page in self._parts(row, pages):
                page[:] = part
        return True

    def _parts(self, row: Rows, pages: list[int]) -> list[tuple[Rows, Rows]]:
        """Each part of a row, with where it is kept. A shard may need only the first of a block's pages."""
        size = self.memory.shape[1]
        parts = [row[start : start + size] for start in range(0, len(row), size)]
        return [(part, self.memory[page, : len(part)]) for part, page in zip(parts, pages, strict=False)]


def _blocks(batch: Batch) -> list[tuple[bytes, list[int]]]:
    each = len(batch.slots) // len(batch.keys)
    return [(key, batch.slots[index * each : (index + 1) * each]) for index, key in enumerate(batch.keys)]


def _checksum(group: int, key: bytes, row: Rows) -> int:
    return xxhash.xxh3_64_intdigest(row.data, seed=xxhash.xxh3_64_intdigest(key, seed=group))
