"""The order in which a pipeline's sequences get their turns."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic

from baton.common.scheduler.donor import TIMES_LONGER
from baton.common.scheduler.fair_queue import FairQueue
from baton.common.scheduler.sequence import S


class OldestFirst(Generic[S]):
    def __init__(self) -> None:
        self._sequences: list[S] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[S]:
        return iter(self._sequences)

    def __contains__(self, sequence: S) -> bool:
        index = self._index(sequence)
        return index < len(self._sequences) and self._sequences[index] is sequence

    @property
    def first(self) -> S:
        return self._sequences[0]

    def add(self, sequence: S) -> None:
        if sequence not in self:
            self._sequences.insert(self._index(sequence), sequence)

    def discard(self, sequence: S) -> None:
        if sequence in self:
            del self._sequences[self._index(sequence)]

    def _index(self, sequence: S) -> int:
        return bisect_left(self._sequences, sequence.request, key=lambda each: each.request)


def _may_pass(sequence: S, leader: S) -> bool:
    return TIMES_LONGER * sequence.unread <= leader.unread and sequence.call.priority <= leader.call.priority


class RunQueues(Generic[S]):
    """The runnable sequences.

    Those that are generating take turns. In the `FairQueue` a prompt costs its length, so short ones go first.
    """

    def __init__(self, chunk_tokens: int) -> None:
        self.generating: OrderedDict[S, None] = OrderedDict()
        self.prompts: FairQueue[S] = FairQueue(cost_of_a_turn=chunk_tokens)
        self.isolated: FairQueue[S] = FairQueue(cost_of_a_turn=chunk_tokens)
        self._last_leader: int | None = None  # the request that `in_turn` last put first

    def __bool__(self) -> bool:
        return bool(self.generating or self.prompts or self.isolated)

    def in_turn(self, queue: FairQueue[S]) -> list[S]:
        """For one step. A long prompt whose turn has come leaves every other step to much shorter ones."""
        order = list(queue)
        leader = order[0]
        if leader.request == self._last_leader:
            order.sort(key=lambda each: not _may_pass(each, leader))
        self._last_leader = order[0].request
        return order

    def add(self, sequence: S) -> None:
        if sequence.generating and not sequence.isolated:
            self.generating[sequence] = None
        else:
            queue = self.isolated if sequence.isolated else self.prompts
            queue.add(sequence, sequence.call.number, sequence.call.priority, cost=sequence.unread)

    def discard(self, sequence: S) -> None:
        if sequence in self.generating:
            del self.generating[sequence]
        else:
            self.prompts.discard(sequence)
            self.isolated.discard(sequence)

    def pop_generating(self, count: int) -> list[S]:
        """Up to that many, from those that have waited longest."""
        return [self.generating.popitem(last=False)[0] for _ in range(min(count, len(self.generating)))]
