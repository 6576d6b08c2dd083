"""Sequences that wait for a prefix which another, their *leader*, is reading. They then find it in the cache.

A follower holds nothing, and nothing depends on how its wait ends: it is simply WAITING again. That happens when the
leader has passed the place where they part, has gone, or has stood still for longer than the follower's patience. A
leader holds its blocks, so it follows nobody here. An export may make its receiver wait for a leader on another
pipeline, but only for an older one. So no two requests wait for each other.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic

from baton.common import messages as m
from baton.common.scheduler.cache import PrefixCache
from baton.common.scheduler.donor import TIMES_LONGER
from baton.common.scheduler.exports import Export
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.sequence import Phase, S

PATIENCE = 1 / 4
"""Of the transfer timeout, if the prefix is all that is left to read. One that is a tenth of it gets a tenth."""

_MOST_WAITS = 4  # of one stay, so that leaders which keep failing cannot hold a sequence for long
_MOST_POINTS = 16  # that the cache gets from one prompt


@dataclass(slots=True)
class _Wait(Generic[S]):
    leader: S
    start: int  # where the follower could have resumed without it
    end: int
    patience: float  # in seconds
    is_much_shorter: bool  # than its leader, so that it would be read first
    progress: int = -1  # of the leader, as last seen
    deadline: float = 0.0


class Followers(Generic[S]):
    def __init__(self, limits: Limits, cache: PrefixCache, counters: Counter[str]) -> None:
        self._limits = limits
        self._paging = paging = limits.paging
        self._cache = cache
        self._counters = counters
        self._waits: dict[S, _Wait[S]] = {}
        self._past_leaders: dict[S, list[int]] = {}  # their requests, for each sequence that has yet to be dropped
        # The cache gets a window's blocks only once they have slid out of it.
        widest = max(group.retention.window for group in paging.groups)
        self._lag = widest + paging.page_size if widest else 0

    def __len__(self) -> int:
        return len(self._waits)

    def discard(self, sequence: S) -> None:
        self._waits.pop(sequence, None)
        self._past_leaders.pop(sequence, None)

    # The start of a wait

    def follow(self, sequence: S, holders: Iterable[S], events: list[m.Event]) -> bool:
        """Have a WAITING sequence follow the holder that will save it most, if any will save it enough."""
        past = self._past_leaders.get(sequence, [])
        if not self._limits.prefix_cache or sequence.isolated or len(past) >= _MOST_WAITS:
            return False
        leaders = [each for each in holders if _may_lead(each, sequence) and each.request not in past]
        if not leaders:
            return False
        sequence.make_keys(min(sequence.max_cached, sequence.prompt_end) // self._paging.page_size, self._limits)
        ends = {leader: self._end_of_wait(leader, sequence) for leader in leaders}
        leader = max(ends, key=ends.__getitem__)
        end = ends[leader]
        if not end:
            return False
        start = self._cache.look_up(sequence).resume
        if isinstance(sequence, Export):
            start = max(start, sequence.last_point)
        if end - start < self._limits.least_shared_tokens:
            return False
        if self._paging.has_points and end not in leader.cache_points:
            insort(leader.cache_points, end)
            if leader.receiver:
                events.append(m.Parted(leader.request, leader.attempt, end))
        share = (end - start) / (max(leader.prompt_end, sequence.prompt_end) - start)
        patience = share * PATIENCE * self._limits.transfer_timeout
        is_much_shorter = TIMES_LONGER * (sequence.prompt_end - start) <= leader.unread
        self._waits[sequence] = _Wait(leader, start, end, patience, is_much_shorter)
        self._past_leaders[sequence] = [*past, leader.request]
        sequence.phase = Phase.FOLLOWING
        return True

    def _end_of_wait(self, leader: S, sequence: S) -> int:
        """The last position that they share and that the leader can yet give the cache, or 0."""
        page = self._paging.page_size
        theirs, ours = leader.block_keys, sequence.block_keys
        first, last = max(leader.done - self._lag, 0) // page, min(len(theirs), len(ours))
        if first >= last or theirs[first] != ours[first]:
            return 0
        shared = page * bisect_left(range(last), True, first, key=lambda block: theirs[block] != ours[block])
        if not self._paging.has_points:
            return shared
        planned = max((point for point in leader.cache_points if point <= shared), default=0)
        can_stop_there = shared > leader.cursor if self._paging.has_snapshots else shared >= leader.done
        is_worth_a_point = shared - planned >= self._limits.least_shared_tokens
        if can_stop_there and is_worth_a_point and len(leader.cache_points) < _MOST_POINTS:
            return shared
        return planned if planned + self._lag > leader.done else 0

    # Its end

    def release(self, now: float, events: list[m.Event]) -> list[S]:
        """Those whose wait is over, which are WAITING again."""
        released = [sequence for sequence, wait in self._waits.items() if self._is_over(wait, now)]
        for sequence in released:
            wait = self._waits.pop(sequence)
            sequence.phase = Phase.WAITING
            reached = min(wait.leader.done, wait.end)
            if reached > wait.start and (reached == wait.end or not self._paging.has_points):
                events.append(m.Reused(sequence.request, sequence.attempt, "waited", reached - wait.start))
            self._counters["prefix_waits" if reached == wait.end else "prefix_waits_cut_short"] += 1
        return released

    def _is_over(self, wait: _Wait[S], now: float) -> bool:
        leader = wait.leader
        if leader.phase is Phase.RELEASED or leader.done >= min(wait.end + self._lag, leader.prompt_end):
            return True
        progress = leader.done + leader.stored
        if leader.runnable and leader.waits_for != "link" and not wait.is_much_shorter:
            progress += self._counters["prompt_tokens_computed"]  # it only waits for its turn, as the follower would
        if progress != wait.progress:
            wait.progress, wait.deadline = progress, now + wait.patience
        return now >= wait.deadline


def _may_lead(holder: S, sequence: S) -> bool:
    if holder.done >= holder.prompt_end or holder.closed or holder.isolated:
        return False
    if isinstance(sequence, Export) and holder.request > sequence.request:
        return False
    return holder.call.priority <= sequence.call.priority
