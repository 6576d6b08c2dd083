"""Chooses whose tokens a forward step runs: one from each stream whose turn it is, and then chunks of prompts."""

from collections.abc import Callable
from typing import Generic

from baton.common.scheduler.budget import StepBudget, StepSize
from baton.common.scheduler.fair_queue import FairQueue
from baton.common.scheduler.inflight import InflightStep
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.links import Link
from baton.common.scheduler.queues import RunQueues
from baton.common.scheduler.sequence import S


class Planner(Generic[S]):
    def __init__(
        self,
        limits: Limits,
        runnable: RunQueues[S],
        step_size: StepSize,
        *,
        reserve: Callable[[S, int], int],
        issue: Callable[[InflightStep[S], S, int], None],
        on_stall: Callable[[], None],
    ) -> None:
        """`reserve` says how many of some tokens may run now, and `issue` puts that many into the step.

        `on_stall` hears that a prompt has left its queue with tokens that it cannot read yet.
        """
        self._limits = limits
        self._runnable = runnable
        self._step_size = step_size
        self._reserve, self._issue, self._on_stall = reserve, issue, on_stall
        self._last_step_was_isolated = False

    def fill(self, step: InflightStep[S], most_streams: int) -> None:
        runnable = self._runnable
        # An isolated sequence gets every other step while others can run.
        isolated_is_next = not self._last_step_was_isolated
        if runnable.isolated and isolated_is_next:
            self._add_chunks(step, runnable.isolated)
        self._last_step_was_isolated = not step.empty
        if step.empty:
            self._add_shared(step, most_streams)
        if step.empty and runnable.isolated and not isolated_is_next:
            self._add_chunks(step, runnable.isolated)

    def _add_shared(self, step: InflightStep[S], most_streams: int) -> None:
        runnable = self._runnable
        for sequence in runnable.pop_generating(min(most_streams, self._step_size.tokens)):
            if self._reserve(sequence, 1):
                self._issue(step, sequence, 1)
        if runnable.prompts:
            self._add_chunks(step, runnable.prompts)

    def _add_chunks(self, step: InflightStep[S], queue: FairQueue[S]) -> None:
        """Fill the step with prompt tokens, and pass over the sequences whose link is blocked."""
        room = min(self._limits.chunk_tokens, self._step_size.tokens - len(step.works))
        budget = StepBudget(room, self._limits.attention_knee)
        blocked: set[Link] = set()
        for sequence in self._runnable.in_turn(queue):
            if sequence.sender and sequence.sender.link in blocked:
                continue
            if not (readable := sequence.readable(self._limits)):
                queue.discard(sequence)  # until it has sent a resume point, or has more blocks
                self._on_stall()
                continue
            fitting = budget.fit(sequence.cursor, readable)
            if not fitting:
                return
            tokens = self._reserve(sequence, fitting)
            if not tokens:
                assert sequence.sender, "only a link can keep a prompt that has its blocks from running"
                blocked.add(sequence.sender.link)
                continue
            budget.spend(sequence.cursor, tokens)
            queue.charge(sequence, tokens)
            if sequence.cursor + tokens >= sequence.prompt_end:
                queue.discard(sequence)
            self._issue(step, sequence, tokens)
            if tokens < readable or sequence.isolated:
                return
