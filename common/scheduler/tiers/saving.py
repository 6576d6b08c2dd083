"""Copies what the prefix cache has into one tier.

    offered --the tier lacks it--> missing --a step copies it out of the pool--> writing --> written

No block is held for this. A `Save` names only blocks that the cache has as its step is planned, and every stage copies
them before it does anything that could overwrite them. A block that is evicted before its turn is not saved.
"""

from functools import partial
from itertools import islice

from baton.common import messages as m
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.pool import BlockPool
from baton.common.scheduler.tiers.tier import Calls, Tier

_MOST_IN_A_FIND = 2048
_PATIENCE = 5  # timeouts, for which a burst may be held up
_SHARE_OF_TIME = 0.02  # that admission loses, in the long run, to a tier that cannot keep up


class Saver:
    def __init__(self, tier: Tier, pool: BlockPool, limits: Limits, calls: Calls) -> None:
        self.tier = tier
        self.is_holding_back = False  # whether the last round of admission refused a request for this
        self._pool = pool
        self._limits = limits
        self._calls = calls
        self._offered: dict[m.Entry, None] = {}
        self._asked: set[m.Entry] = set()
        self._missing: dict[m.Entry, None] = {}
        self._writing: set[m.Entry] = set()
        self._writing_bytes = 0
        self._is_asking = False
        self._patience = self._most_patience = _PATIENCE * tier.limits.timeout  # in seconds
        self._unrewarded = 0.0  # seconds for which it has held requests back since the tier last answered
        self._last_tick: float | None = None

    @property
    def idle(self) -> bool:
        return not (self._offered or self._is_asking or self._missing or self._writing_bytes)

    def offer(self, entries: list[m.Entry]) -> None:
        """The least valuable first, since that is the order in which the pool and the tier will evict them."""
        catalog = self.tier.catalog
        for entry in entries:
            group, key = entry
            if catalog is None:
                self._offered[entry] = None
            elif catalog.find(group, key) is None:
                self._missing[entry] = None
            else:
                catalog.refresh(group, [key])
        for queue in (self._offered, self._missing):
            if len(queue) > 2 * self._pool.total:  # most of them have been evicted
                self._keep_cached(queue, list(queue))

    def flush(self) -> None:
        for entries in (self._offered, self._asked, self._missing, self._writing):
            entries.clear()

    # Holding requests back, so that a burst does not evict what has yet to be saved

    def would_lose(self, evicted: list[m.Entry]) -> bool:
        """Whether it is worth waiting before those are evicted."""
        if self._patience <= 0:
            return False
        return any(entry in self._missing or entry in self._offered or entry in self._asked for entry in evicted)

    def tick(self, now: float) -> bool:
        """Returns whether the requests that it has held back should go ahead all the same."""
        elapsed = 0.0 if self._last_tick is None else now - self._last_tick
        self._last_tick = now
        if not self.is_holding_back:
            self._patience = min(self._patience + _SHARE_OF_TIME * elapsed, self._most_patience)
            return False
        self._patience -= elapsed
        self._unrewarded += elapsed
        if self._unrewarded >= self.tier.limits.timeout:
            self._patience = min(self._patience, 0.0)
        return self._patience <= 0

    # Steps

    def plan(self, work: m.TierWork) -> None:
        """About a chunk, so that no step is held up for longer than a transfer would."""
        self._ask(work)
        blocks = self._limits.paging.blocks_for(self._limits.chunk_tokens)
        turn: list[m.Entry] = []
        while self._missing and not turn and self._writing_bytes < self.tier.limits.write_bytes:
            turn = self._keep_cached(self._missing, list(islice(self._missing, blocks)))
        planned = 0
        for entries in self.tier.batches(turn):
            nbytes = self.tier.nbytes(entries)
            if planned >= self.tier.batch_bytes or self._writing_bytes + nbytes > self.tier.limits.write_bytes:
                return
            planned += nbytes
            self._save(work, entries, nbytes)

    def _keep_cached(self, queue: dict[m.Entry, None], entries: list[m.Entry]) -> list[m.Entry]:
        """Those of them that the pool still has. The others leave the queue."""
        cached = []
        for entry in entries:
            if self._pool.find(*entry) is None:
                del queue[entry]
                self.tier.count("dropped_blocks")
            else:
                cached.append(entry)
        return cached

    def _ask(self, work: m.TierWork) -> None:
        """Others write to such a tier, and delete from it, so nothing is remembered of what it has."""
        if self._is_asking or not self._offered:
            return
        entries = list(islice(self._offered, _MOST_IN_A_FIND))
        for entry in entries:
            del self._offered[entry]
        entries = [entry for entry in entries if entry not in self._writing and entry not in self._missing]
        if entries:
            number = self._calls.next_number()
            self._is_asking, self._asked = True, set(entries)
            self._calls.expect(number, len(entries), partial(self._on_found, entries))
            work.finds.append(m.Find(number, self.tier.name, entries))
        else:
            self._ask(work)

    def _on_found(self, entries: list[m.Entry], found: list[bool], seconds: float, now: float) -> None:
        for entry, is_there in zip(entries, found, strict=True):
            if not is_there and entry in self._asked:
                self._missing[entry] = None
        self._is_asking, self._asked, self._unrewarded = False, set(), 0.0

    def _save(self, work: m.TierWork, entries: list[m.Entry], nbytes: int) -> None:
        group, keys = entries[0][0], [key for _, key in entries]
        for entry in entries:
            del self._missing[entry]
        self._writing.update(entries)
        self._writing_bytes += nbytes
        number = self._calls.next_number()
        self._calls.expect(number, len(entries), partial(self._on_written, entries, nbytes))
        pages = self._pool.pages(self._pool.match(group, keys))
        work.saves.append(m.Save(number, self.tier.name, m.Batch(group, keys, self._allot(group, keys)), pages))

    def _allot(self, group: int, keys: list[bytes]) -> list[int]:
        slots: list[int] = []
        if catalog := self.tier.catalog:
            for key in keys:
                block = catalog.take(self._limits.paging.groups[group].pages, 1)
                slots += catalog.pages(block)
                catalog.publish(block[0], group, key)
                catalog.release(block)
        return slots

    def _on_written(self, entries: list[m.Entry], nbytes: int, good: list[bool], seconds: float, now: float) -> None:
        self._writing.difference_update(entries)
        self._writing_bytes -= nbytes
        self._unrewarded = 0.0
        if all(good):
            self.tier.count("written_bytes", nbytes)
            return
        self.tier.count("failed_writes")
        if self.tier.catalog:
            for entry in entries:
                self.tier.catalog.forget(*entry)
