"""One shard's side of the tiers. It hands each call to a store, and passes the answer on to the scheduler."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial

from baton.common import messages as m
from baton.common.stage.model import Model
from baton.common.tiers.store import Rows, Store


class ShardTiers:
    def __init__(
        self,
        stores: Mapping[m.TierName, Store],
        model: Model,
        answer: Callable[[m.TierDone], None],
        clock: Callable[[], float],
    ) -> None:
        """`answer` must be safe on any thread."""
        self.staged: dict[int, Rows] = {}  # by the number of its `Load`; bounded by the scheduler
        self._stores = stores
        self._model = model
        self._answer = answer
        self._clock = clock
        self._last_read = dict.fromkeys(stores, 0.0)

    def run(self, work: m.TierWork) -> None:
        """Even if it raises, every call gets its answer and everything that was to leave staging has left it."""
        if work.flush is not None:
            for store in self._stores.values():
                store.flush(work.flush)
        unsaved = deque(work.saves)
        staged = {restore.number: self.staged.pop(restore.number, None) for restore in work.restores}
        try:
            while unsaved:
                self._save(unsaved[0])
                unsaved.popleft()
            for restore in work.restores:
                if (rows := staged.pop(restore.number)) is not None and restore.pages:
                    self._model.write_blocks(restore.group, restore.pages, rows)
        finally:
            for save in unsaved:
                self._on_written(save, False)
            for find in work.finds:
                self._find(find)
            for load in work.loads:
                self._load(load)

    def _save(self, save: m.Save) -> None:
        if save.batch.group in self._model.groups:
            rows = self._model.read_blocks(save.batch.group, save.pages)
            self._stores[save.tier].write(save.batch, rows, partial(self._on_written, save))
        else:
            self._on_written(save, True)

    def _on_written(self, save: m.Save, has_succeeded: bool) -> None:
        self._answer(m.TierDone(save.number, [has_succeeded] * len(save.batch.keys)))

    def _find(self, find: m.Find) -> None:
        groups = self._model.groups
        own = [entry for entry in find.entries if entry[0] in groups]
        self._stores[find.tier].find(own, partial(self._on_found, find, groups, self._clock()))

    def _on_found(self, find: m.Find, groups: Collection[int], began: float, found: list[bool]) -> None:
        of_own = iter(found)
        good = [group not in groups or next(of_own) for group, _ in find.entries]
        self._answer(m.TierDone(find.number, good, self._clock() - began))

    def _load(self, load: m.Load) -> None:
        if load.batch.group in self._model.groups:
            self._stores[load.tier].read(load.batch, partial(self._on_read, load, self._clock()))
        else:
            self._answer(m.TierDone(load.number, [True] * len(load.batch.keys)))

    def _on_read(self, load: m.Load, asked: float, rows: Rows | None) -> None:
        began = max(asked, self._last_read[load.tier])  # it waited for the reads before it
        now = self._last_read[load.tier] = self._clock()
        intact = 0
        if rows is not None:
            self.staged[load.number], intact = rows, len(rows)
        self._answer(m.TierDone(load.number, [at < intact for at in range(len(load.batch.keys))], now - began))
