"""One tier as its scheduler knows it: the calls that it has yet to answer, its speed, and perhaps its contents."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from baton.common import messages as m
from baton.common.scheduler.holdings import Holdings
from baton.common.scheduler.limits import Limits, TierLimits
from baton.common.scheduler.pool import BlockPool

NOTICEABLE_SECONDS = 0.05
"""A wait that is shorter is not weighed against computing, since neither can be timed that finely."""

_COUNTED = ("loaded_tokens", "read_bytes", "written_bytes", "bad_reads", "failed_writes", "timeouts", "dropped_blocks")
_TIMINGS = 3
_TIMEOUTS_TO_FORGET = 15


@dataclass(slots=True)
class _Call:
    unanswered: int  # shards
    good: list[bool]  # on every shard so far
    then: Callable[[list[bool], float, float], None]  # takes `good`, `seconds` and the time
    seconds: float = 0.0  # on the slowest


class Calls:
    """Each goes to every shard with a step, and is answered once they all have answered."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._open: dict[int, _Call] = {}
        self._numbers = count(1)

    def __len__(self) -> int:
        return len(self._open)

    def next_number(self) -> int:
        return next(self._numbers)

    def expect(self, number: int, blocks: int, then: Callable[[list[bool], float, float], None]) -> None:
        self._open[number] = _Call(self._shards, [True] * blocks, then)

    def take(self, answer: m.TierDone, now: float) -> None:
        call = self._open[answer.number]
        call.good = [so_far and here for so_far, here in zip(call.good, answer.good, strict=True)]
        call.seconds = max(call.seconds, answer.seconds)
        call.unanswered -= 1
        if not call.unanswered:
            del self._open[answer.number]
            call.then(call.good, call.seconds, now)


class Timing:
    """The best of the last few, so that one hiccup changes nothing.

    A tier that seems slow is not used, and so not timed. It is therefore given another chance after a while.
    """

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._latest = deque([(0.0, 0.0)] * _TIMINGS, maxlen=_TIMINGS)  # each with its time

    def add(self, value: float, now: float) -> None:
        self._latest.append((value, now))

    def at(self, now: float) -> float:
        return min(value if now < then + self._lifetime else 0.0 for value, then in self._latest)


class Tier:
    def __init__(self, own: TierLimits, limits: Limits, holdings: Holdings | None, counters: Counter[str]) -> None:
        self.name = own.name
        self.limits = own
        self.catalog = BlockPool(own.pages, holdings) if own.pages else None
        """Its pages are allotted like the pool's. None is ever held, since a store does its calls in order."""
        self.batch_bytes = limits.paging.batch_bytes(limits.chunk_tokens)
        self.reading_bytes = 0
        self.find_seconds = Timing(_TIMEOUTS_TO_FORGET * own.timeout)
        self.byte_seconds = Timing(_TIMEOUTS_TO_FORGET * own.timeout)
        self._block_bytes = [limits.paging.block_bytes(group) for group in range(len(limits.paging.groups))]
        self._counters = counters
        self._awaited: dict[int, float | None] = {}  # by number, oldest first: since when the shards have had it
        self._oldest_since = 0.0
        self.is_late = False  # then no request waits for it, until it has answered
        for what in _COUNTED:
            self.count(what, 0)

    def count(self, what: str, amount: int = 1) -> None:
        self._counters[f"tier_{self.name}_{what}"] += amount

    def batches(self, entries: list[m.Entry]) -> Iterator[list[m.Entry]]:
        """Runs of one group, each of at most `batch_bytes`."""
        run: list[m.Entry] = []
        for entry in entries:
            if run and (entry[0] != run[0][0] or self._block_bytes[entry[0]] * (len(run) + 1) > self.batch_bytes):
                yield run
                run = []
            run.append(entry)
        if run:
            yield run

    def nbytes(self, entries: list[m.Entry]) -> int:
        return sum([self._block_bytes[group] for group, _ in entries])

    # The calls that requests wait for. Only the oldest is timed, since the others queue behind it.

    def await_call(self, number: int) -> None:
        self._awaited[number] = None

    def note_delivered(self, number: int, now: float) -> None:
        if number in self._awaited:
            self._awaited[number] = now

    def note_answered(self, number: int, now: float) -> None:
        if number == next(iter(self._awaited)):
            self._oldest_since, self.is_late = now, False
        del self._awaited[number]

    def has_just_become_late(self, now: float) -> bool:
        if self.is_late or not self._awaited:
            return False
        delivered = next(iter(self._awaited.values()))
        if delivered is None or now < max(delivered, self._oldest_since) + self.limits.timeout:
            return False
        self.is_late = True
        self.count("timeouts")
        return True
