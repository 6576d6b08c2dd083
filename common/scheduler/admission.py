"""The sequences that wait for blocks.

They are tried in the order of `FairQueue`. One that is refused does not hold up other calls. But once the first of
the refused has been passed `max_passes` times it is overdue, and others get in only if they leave room for it.
"""

from collections import Counter
from collections.abc import Callable
from typing import Generic

from baton.common.messages import WaitCause
from baton.common.scheduler.exports import Export
from baton.common.scheduler.fair_queue import FairQueue
from baton.common.scheduler.sequence import Phase, S

_REFUSALS_PER_ROUND = 8
"""To try a sequence is to look its prompt up in the cache. So after this many refusals for one cause, a round skips
the sequences that were last refused for that cause."""


class WaitingQueue(Generic[S]):
    def __init__(self, max_passes: int, cause_when_full: WaitCause) -> None:
        self._max_passes = max_passes
        self._cause_when_full = cause_when_full
        self._queue: FairQueue[S] = FairQueue()
        self._untried: set[S] = set()  # their cause is that of the one before them in their call, and may not be theirs

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, sequence: S, *, in_front: bool) -> None:
        if in_front:
            self._queue.add_in_front(sequence, sequence.call.number)
        else:
            self._queue.add(sequence, sequence.call.number, sequence.call.priority)

    def discard(self, sequence: S) -> None:
        self._untried.discard(sequence)
        self._queue.discard(sequence)

    def is_overdue(self, sequence: S) -> bool:
        return sequence.passes >= self._max_passes

    def admit(
        self, try_to_admit: Callable[[S, S | None], WaitCause | None], places: int, *, explain_all: bool
    ) -> list[tuple[S, WaitCause]]:
        """Run one round, which admits at most `places` sequences. Returns those that it refused, with the causes.

        `try_to_admit` takes a sequence and the overdue one that it must leave room for, and returns None on success.
        A sequence that is refused without a try is returned only if it has no cause yet, or with `explain_all`.
        """
        refused: list[tuple[S, WaitCause]] = []
        refusals: Counter[WaitCause] = Counter()
        refused_calls: dict[int, WaitCause] = {}  # a call's own sequences stay in order
        first_refused: S | None = None
        for sequence in list(self._queue):
            last_cause = sequence.waits_for
            cause = refused_calls.get(sequence.call.number) if places > 0 else self._cause_when_full
            if isinstance(sequence, Export):  # it takes no turn and no place from the others
                if cause := try_to_admit(sequence, None):
                    refused.append((sequence, cause))
                if sequence.phase is not Phase.WAITING:
                    self._queue.discard(sequence)
                continue
            if cause:
                if explain_all or not last_cause:
                    refused.append((sequence, cause))
                    if places > 0:
                        self._untried.add(sequence)
                continue
            if last_cause and refusals[last_cause] >= _REFUSALS_PER_ROUND and sequence not in self._untried:
                continue
            self._untried.discard(sequence)
            overdue = first_refused if first_refused and self.is_overdue(first_refused) else None
            cause = try_to_admit(sequence, overdue)
            if cause is None:
                places -= 1
                self._queue.charge(sequence)
                self._queue.discard(sequence)
                if first_refused:
                    first_refused.passes += 1
                continue
            refused.append((sequence, cause))
            if sequence.phase is Phase.FOLLOWING:
                self._queue.discard(sequence)
            elif cause not in ("link", "prefix"):  # room that was kept for it would let it hold up the others
                refusals[cause] += 1
                refused_calls[sequence.call.number] = cause
                first_refused = first_refused or sequence
        return refused
