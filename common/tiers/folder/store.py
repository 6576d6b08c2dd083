"""The folder as one shard's `Store`. Writes have a process of their own, so that no read waits behind them."""

import time
from collections.abc import Callable
from functools import cache

import numpy as np

from baton.common.messages import Batch, Entry
from baton.common.plan.tiers import FOLDER_BUFFER_BYTES
from baton.common.tiers.folder.child import Find, Prepare, Read, Write
from baton.common.tiers.folder.files import Folder, View
from baton.common.tiers.folder.lane import HUNG_SECONDS, Child, Lane
from baton.common.tiers.store import Rows


class FolderStore:
    def __init__(self, folder: Folder, cache_key: Callable[[], str], hung_seconds: float = HUNG_SECONDS) -> None:
        self._folder = folder
        self._cache_key = cache_key
        self._flush = 0.0
        wanted = FOLDER_BUFFER_BYTES
        if folder.size is not None:  # a write takes its room at once, and should not empty a small folder
            wanted = min(wanted, folder.size // 16)
        self._buffer_bytes = max(wanted, 1, *map(folder.row_bytes, range(len(folder.sections))))
        self._reads = Lane(folder, self._buffer_bytes, hung_seconds)
        self._writes = Lane(folder, self._buffer_bytes, hung_seconds)
        self._writes.submit(lambda child: child.ask(Prepare()), lambda _: None, failure=None)
        self.find([], lambda _: None)  # so that no request waits for the process to start

    def find(self, entries: list[Entry], done: Callable[[list[bool]], None]) -> None:
        call = Find(self._view(), entries)
        self._reads.submit(lambda child: child.ask(call).found, done, failure=[False] * len(entries))

    def read(self, batch: Batch, done: Callable[[Rows | None], None]) -> None:
        view, row_bytes = self._view(), self._folder.row_bytes(batch.group)

        def job(child: Child) -> Rows | None:
            rows, count = np.empty((len(batch.keys), row_bytes), np.uint8), 0
            for part in self._slices(batch):
                blocks = child.ask(Read(view, batch.group, batch.keys[part])).blocks_read
                rows[count : count + blocks] = child.buffer[: blocks * row_bytes].reshape(blocks, row_bytes)
                count += blocks
                if count < part.stop:
                    break
            return rows[:count] if count else None

        self._reads.submit(job, done, failure=None)

    def write(self, batch: Batch, rows: Callable[[], Rows], done: Callable[[bool], None]) -> None:
        view, written, rows = self._view(), time.time(), cache(rows)

        def job(child: Child) -> bool:
            for part in self._slices(batch):
                blocks = rows()[part]
                child.buffer[: blocks.size].reshape(blocks.shape)[:] = blocks
                child.ask(Write(view, written, batch.group, batch.keys[part]))
            return True

        self._writes.submit(job, done, failure=False)

    def flush(self, at: float) -> None:
        self._flush = max(self._flush, at)

    def close(self) -> None:
        """Waits for the calls so far. A stage never does this: its children die with it."""
        self._reads.close()
        self._writes.close()

    def _view(self) -> View:
        """Taken as a call is made, since a flush or new weights may come while it waits."""
        return View(self._cache_key(), self._flush)

    def _slices(self, batch: Batch) -> list[slice]:
        most, count = self._buffer_bytes // self._folder.row_bytes(batch.group), len(batch.keys)
        return [slice(start, min(start + most, count)) for start in range(0, count, most)]
