"""Fills the prefix cache from the tiers, for a request that is about to be admitted.

    ask the tier what it has --> take blocks --> read into staging --> a step writes them --> publish

The request stays WAITING meanwhile, and is then admitted like any other that hits. A block is published only once every
shard has read it intact and the step that wrote it has succeeded. So a load may end at any moment: whatever it has
not published is computed.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from baton.common import messages as m
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.pool import BlockPool
from baton.common.scheduler.prompt_time import PromptTime
from baton.common.scheduler.sequence import Sequence
from baton.common.scheduler.tables import Start
from baton.common.scheduler.tiers.tier import NOTICEABLE_SECONDS, Calls, Tier

_MOST_WAITS = 6  # of one request. It waits again after a bad block, or if its blocks were evicted before it got in.


class Loaded(NamedTuple):
    """Tokens that a request owes to a tier."""

    tier: Tier
    start: int
    end: int


@dataclass(slots=True, eq=False)
class _Job:
    """A question to a tier, or a load from it, and the requests that wait for it."""

    tier: Tier
    waiters: list[Sequence]
    tokens: m.Range = (0, 0)  # that a load saves its first request
    held: list[int] = field(default_factory=list)  # all the blocks of its resume point, new or cached
    unpublished: dict[m.Entry, int] = field(default_factory=dict)  # the new ones
    unread: deque[list[m.Entry]] = field(default_factory=deque)
    unread_bytes: int = 0
    batches_out: int = 0  # being read or restored


@dataclass(slots=True)
class _Search:
    """What a waiting request knows of the tiers."""

    job: _Job | None = None
    waits: int = 0
    asked_at: dict[Tier, int] = field(default_factory=dict)  # its resume point in the pool when it asked
    found: dict[Tier, set[m.Entry]] = field(default_factory=dict)
    loaded: list[Loaded] = field(default_factory=list)


class _Staged(NamedTuple):
    """A batch that every shard has answered for."""

    job: _Job
    entries: list[m.Entry]
    intact: int


class Loader:
    def __init__(self, tiers: list[Tier], pool: BlockPool, limits: Limits, calls: Calls, time: PromptTime) -> None:
        self.has_news = False  # for admission
        self._tiers = tiers
        self._pool = pool
        self._paging = limits.paging
        self._calls = calls
        self._prompt_time = time
        self._searches: dict[Sequence, _Search] = {}
        self._jobs: dict[_Job, None] = {}  # oldest first
        self._questions: list[m.Find] = []
        self._staged: dict[int, _Staged] = {}
        self._restoring: dict[int, _Staged] = {}

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._staged)

    @property
    def waiters(self) -> int:
        return sum([len(job.waiters) for job in self._jobs])

    def is_waiting(self, sequence: Sequence) -> bool:
        search = self._searches.get(sequence)
        return bool(search and search.job)

    def held(self) -> list[list[int]]:
        return [job.held for job in self._jobs]

    # Beginning

    def begin(self, sequence: Sequence, start: Start, spare: int, tiers: list[Tier], now: float) -> bool:
        """Whether the request is to wait for a tier, rather than begin at `start`. A load leaves `spare` pages."""
        blocks = min(sequence.max_cached, sequence.prompt_end) // self._paging.page_size
        if start.resume >= blocks * self._paging.page_size:
            return False
        search = self._searches.setdefault(sequence, _Search())
        if search.waits == _MOST_WAITS:
            return False
        keys = sequence.block_keys[:blocks]
        for tier in tiers:
            if tier.is_late:
                continue
            has_lost_blocks = start.resume < search.asked_at.get(tier, sequence.prompt_end)
            if tier.catalog is None and has_lost_blocks:
                job = self._ask(tier, search, keys, start, now)
            else:
                job = self._load(tier, sequence, keys, start, spare, now)
            if job:
                job.waiters.append(sequence)
                self._jobs[job] = None
                search.job = job
                search.waits += 1
                return True
        return False

    def _beats_computing(self, seconds: float, start: int, end: int) -> bool:
        return seconds <= max(self._prompt_time.seconds(start, end), NOTICEABLE_SECONDS)

    def _ask(self, tier: Tier, search: _Search, keys: list[bytes], start: Start, now: float) -> _Job | None:
        if not self._beats_computing(tier.find_seconds.at(now), start.resume, len(keys) * self._paging.page_size):
            return None
        entries = [
            (index, key)
            for index, group in enumerate(self._paging.groups)
            for key in reversed(keys[self._first_block_of_use(index, start) :])
            if self._pool.find(index, key) is None
        ]
        job, number = _Job(tier, []), self._calls.next_number()
        search.asked_at[tier] = start.resume
        self._calls.expect(number, len(entries), partial(self._on_found, job, number, entries))
        tier.await_call(number)
        self._questions.append(m.Find(number, tier.name, entries))
        return job

    def _first_block_of_use(self, index: int, start: Start) -> int:
        """To a resume point beyond `start`."""
        if self._paging.groups[index].retention.window:
            return self._paging.first_block(self._paging.groups[index], start.resume)
        return start.resume // self._paging.page_size

    def _on_found(
        self, job: _Job, number: int, entries: list[m.Entry], found: list[bool], seconds: float, now: float
    ) -> None:
        job.tier.note_answered(number, now)
        job.tier.find_seconds.add(seconds, now)
        for sequence in job.waiters:
            self._searches[sequence].found[job.tier] = {e for e, has in zip(entries, found, strict=True) if has}
        self._end(job)

    def _load(
        self, tier: Tier, sequence: Sequence, keys: list[bytes], start: Start, spare: int, now: float
    ) -> _Job | None:
        search = self._searches[sequence]
        found = search.found.get(tier, set())

        def has(group: int, number: int) -> bool:
            entry = group, keys[number]
            if tier.catalog and tier.catalog.find(*entry) is not None:
                return True
            return entry in found or self._pool.find(*entry) is not None

        end = sequence.tables.last_resume_among(has, start, len(keys))
        if end <= start.resume:
            return None
        needed = {entry: self._pool.find(*entry) for entry in sequence.tables.entries_at(end, keys)}
        missing = [entry for entry, block in needed.items() if block is None]
        if not self._beats_computing(tier.nbytes(missing) * tier.byte_seconds.at(now), start.resume, end):
            return None
        cached = [block for block in needed.values() if block is not None]
        job = self._job_with(missing) or self._take_blocks(tier, missing, cached, spare, (start.resume, end))
        if job:
            earlier = [each._replace(end=min(each.end, start.resume)) for each in search.loaded]
            search.loaded = [*earlier, Loaded(job.tier, start.resume, end)]
        return job

    def _job_with(self, entries: list[m.Entry]) -> _Job | None:
        """Requests that share a prefix load it once."""
        return next((each for each in self._jobs if not each.unpublished.keys().isdisjoint(entries)), None)

    def _take_blocks(
        self, tier: Tier, missing: list[m.Entry], cached: list[int], spare: int, tokens: m.Range
    ) -> _Job | None:
        sizes = [self._paging.groups[group].pages for group, _ in missing]
        if not self._pool.hold(cached, leaving=sum(sizes) + spare):
            return None
        job = _Job(tier, [], tokens, unread=deque(tier.batches(missing)), unread_bytes=tier.nbytes(missing))
        job.unpublished = {entry: self._pool.take(size, 1)[0] for entry, size in zip(missing, sizes, strict=True)}
        job.held = [*cached, *job.unpublished.values()]
        if tier.catalog:  # so that no save takes their room before they are read
            for group, key in reversed(missing):
                tier.catalog.refresh(group, [key])
        return job

    # Steps

    def plan(self, work: m.TierWork, now: float) -> None:
        for tier in self._tiers:
            if tier.has_just_become_late(now):
                for job in [each for each in self._jobs if each.tier is tier]:
                    self._end(job)
        for number, staged in self._staged.items():
            self._restore(work, number, staged)
        self._staged = {}
        work.finds.extend(self._questions)
        self._questions = []
        for job in list(self._jobs):
            if job.unread:
                self._read(work, job, now)

    def _read(self, work: m.TierWork, job: _Job, now: float) -> None:
        tier = job.tier
        if not self._beats_computing(job.unread_bytes * tier.byte_seconds.at(now), *job.tokens):
            self._read_no_more(job)
        while job.unread and tier.reading_bytes + tier.nbytes(job.unread[0]) <= tier.limits.read_bytes:
            entries = job.unread.popleft()
            batch = _batch(tier, entries)
            if batch is None:
                self._read_no_more(job)
                return
            number = self._calls.next_number()
            job.unread_bytes -= tier.nbytes(entries)
            job.batches_out += 1
            tier.reading_bytes += tier.nbytes(entries)
            self._calls.expect(number, len(entries), partial(self._on_read, job, number, entries))
            tier.await_call(number)
            work.loads.append(m.Load(number, tier.name, batch))

    def _on_read(
        self, job: _Job, number: int, entries: list[m.Entry], good: list[bool], seconds: float, now: float
    ) -> None:
        tier, intact = job.tier, len(list(takewhile(bool, good)))
        tier.note_answered(number, now)
        tier.count("read_bytes", tier.nbytes(entries[:intact]))
        if seconds > NOTICEABLE_SECONDS or 2 * tier.nbytes(entries) > tier.batch_bytes:  # else it is all latency
            tier.byte_seconds.add(seconds / tier.nbytes(entries), now)
        self._staged[number] = _Staged(job, entries, intact)
        if intact < len(entries):
            tier.count("bad_reads")
            if tier.catalog:
                tier.catalog.forget(*entries[intact])
            for sequence in job.waiters:
                self._searches[sequence].found.get(tier, set()).discard(entries[intact])
            self._read_no_more(job)

    def _restore(self, work: m.TierWork, number: int, staged: _Staged) -> None:
        job, entries, intact = staged
        job.tier.reading_bytes -= job.tier.nbytes(entries)
        blocks = []
        if job in self._jobs:
            blocks = [job.unpublished[entry] for entry in entries[:intact]]
            self._restoring[number] = staged
        work.restores.append(m.Restore(number, entries[0][0], self._pool.pages(blocks)))

    def step_returned(self, work: m.TierWork, now: float, *, has_failed: bool) -> None:
        for tier in self._tiers:
            for number in [call.number for call in work.finds] + [call.number for call in work.loads]:
                tier.note_delivered(number, now)
        for restore in work.restores:
            staged = self._restoring.pop(restore.number, None)
            if staged is None or staged.job not in self._jobs:
                continue
            if has_failed:
                self._end(staged.job)
            else:
                self._publish(staged)

    def _publish(self, staged: _Staged) -> None:
        job, entries, intact = staged
        for entry in entries[:intact]:
            self._pool.publish(job.unpublished.pop(entry), *entry)
        job.batches_out -= 1
        if not job.unread and not job.batches_out:
            self._end(job)

    # Ending

    def _read_no_more(self, job: _Job) -> None:
        job.unread.clear()
        if not job.batches_out:
            self._end(job)

    def _end(self, job: _Job) -> None:
        """At once, even with a `Restore` in flight: the steps of the blocks' next owner come after it."""
        if job not in self._jobs:
            return
        del self._jobs[job]
        self._pool.release(reversed(job.held))
        for sequence in job.waiters:
            self._searches[sequence].job = None
        job.waiters = []
        self.has_news = True

    def forget(self, sequence: Sequence) -> list[Loaded]:
        """It waits no longer. Returns what was loaded for it, which may since have been evicted."""
        search = self._searches.pop(sequence, None)
        if search is None:
            return []
        if job := search.job:
            job.waiters.remove(sequence)
            if not job.waiters:
                self._end(job)
        return search.loaded

    def give_way(self) -> bool:
        """End the latest load, if there is one, since a running request needs its pages."""
        job = next((each for each in reversed(self._jobs) if each.held), None)
        if job:
            self._end(job)
        return job is not None

    def flush(self) -> None:
        for job in list(self._jobs):
            self._end(job)
        for search in self._searches.values():
            search.found.clear()
            search.loaded.clear()


def _batch(tier: Tier, entries: list[m.Entry]) -> m.Batch | None:
    """None if the tier is known to have lost one of them."""
    group, keys = entries[0][0], [key for _, key in entries]
    if tier.catalog is None:
        return m.Batch(group, keys)
    blocks = tier.catalog.match(group, keys)
    return m.Batch(group, keys, tier.catalog.pages(blocks)) if len(blocks) == len(keys) else None
