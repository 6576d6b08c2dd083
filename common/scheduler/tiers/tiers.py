"""All of a pipeline's tiers, as its scheduler uses them.

A tier is a map of the prefix cache's own blocks, whatever their retention. `saving.py` copies the cache into it, and
`loading.py` copies it back. Neither touches a sequence's blocks, so nothing else in a scheduler knows of tiers.
"""

from collections import Counter
from collections.abc import Iterable

from baton.common import messages as m
from baton.common.scheduler.inflight import InflightStep
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.pool import BlockPool
from baton.common.scheduler.prompt_time import PromptTime
from baton.common.scheduler.sequence import S, Sequence
from baton.common.scheduler.tables import Start
from baton.common.scheduler.tiers.loading import Loader
from baton.common.scheduler.tiers.saving import Saver
from baton.common.scheduler.tiers.tier import Calls, Tier


class Tiers:
    """It is false if there are none."""

    def __init__(self, layout: m.Layout, limits: Limits, pool: BlockPool, counters: Counter[str]) -> None:
        self.all = [Tier(each, limits, pool.holdings, counters) for each in limits.tiers if limits.prefix_cache]
        self.prompt_time = PromptTime(limits)
        self._calls = Calls(len(layout.shards))
        self.loader = Loader(self.all, pool, limits, self._calls, self.prompt_time)
        self._savers = [Saver(tier, pool, limits, self._calls) for tier in self.all]
        self._pool = pool
        self._paging = limits.paging
        self._unsent_flush: float | None = None
        self._savers_have_news = False
        self._is_turn_of_saves = True
        self._now = 0.0

    def __bool__(self) -> bool:
        return bool(self.all)

    @property
    def keeps_waiting(self) -> bool:
        """Whether a request waits for a tier, so that time alone may change something."""
        return not self.loader.idle or self.is_holding_back

    @property
    def is_holding_back(self) -> bool:
        return any(saver.is_holding_back for saver in self._savers)

    def has_unwritten(self, holders: Iterable[Sequence]) -> bool:
        """A closed sequence is offered once its steps have returned."""
        for saver in self._savers:
            if saver.tier.catalog is None:
                return not saver.idle or any(holder.closed for holder in holders)
        return False

    @property
    def has_news(self) -> bool:
        """Whether a request that was held back might now get in."""
        return self.loader.has_news or self._savers_have_news

    # Admission

    def begin_round(self) -> None:
        self.loader.has_news = self._savers_have_news = False
        for saver in self._savers:
            saver.is_holding_back = False

    def holds_back(self, sequence: Sequence, start: Start, pages: int, spare: int) -> bool:
        """Whether a request that would take that many pages, and leave `spare`, is to wait although they are there."""
        if self.is_holding_back:  # a request that is ahead of it
            return True
        if self._pool.available_beside(start.blocks) < pages + spare:
            return False
        if savers := [saver for saver in self._savers if not saver.idle]:
            for_points = 2 * self._paging.point_pages  # that the cache will take while the request runs
            evicted = self._pool.next_evicted(pages + spare + for_points, start.blocks)
            if saver := next((each for each in savers if each.would_lose(evicted)), None):
                saver.is_holding_back = True
                return True
        return self.loader.begin(sequence, start, spare, self.all, self._now)

    def loads_for(self, export: Sequence, start: Start, spare: int) -> bool:
        """Whether it is to wait for a load. Routers know only of the tiers whose contents the scheduler knows."""
        return self.loader.begin(export, start, spare, [tier for tier in self.all if tier.catalog], self._now)

    def admitted(self, sequence: Sequence) -> list[m.Event]:
        events: list[m.Event] = []
        for tier, start, end in self.loader.forget(sequence):
            if start < (end := min(end, sequence.done)):
                tier.count("loaded_tokens", end - start)
                events.append(m.Reused(sequence.request, sequence.attempt, tier.name, end - start))
        return events

    # Saving and flushing

    def offer(self, sequence: Sequence) -> None:
        """All that the cache has of its tokens. The end comes first, since it is of no use without the beginning."""
        if not self.all:
            return
        entries = [
            (group, key)
            for group in reversed(range(len(self._paging.groups)))
            for key in reversed(sequence.block_keys)
            if self._pool.find(group, key) is not None
        ]
        for saver in self._savers:
            saver.offer(entries)

    def flush(self, at: float) -> None:
        self.loader.flush()
        for saver in self._savers:
            saver.flush()
            if saver.tier.catalog:
                saver.tier.catalog.flush()
            self._unsent_flush = at

    # Steps

    def tick(self, now: float) -> None:
        self._now = now
        for saver in self._savers:
            self._savers_have_news |= saver.tick(now)

    def plan(self, *, has_nothing_else: bool) -> m.TierWork | None:
        """For a step that is about to be issued. Saves take turns with forward steps, so that streams keep going."""
        work = m.TierWork(self._unsent_flush, [], [], [], [])
        self._unsent_flush = None
        self.loader.plan(work, self._now)
        if self._is_turn_of_saves or has_nothing_else:
            for saver in self._savers:
                saver.plan(work)
        if work.saves:
            self._is_turn_of_saves = False
            self._savers_have_news |= self.is_holding_back
        is_empty = work.flush is None and not (work.saves or work.restores or work.finds or work.loads)
        return None if is_empty else work

    def note_forward_step(self) -> None:
        self._is_turn_of_saves = True

    def step_returned(self, step: InflightStep[S], spans: m.Spans, now: float, *, has_failed: bool) -> None:
        if step.tier_work:
            self.loader.step_returned(step.tier_work, now, has_failed=has_failed)
        if not has_failed:
            chunks = [(work.start, work.known_end) for _, work in step.works if work.known_end > work.start + 1]
            self.prompt_time.note_step(chunks, spans)
            for _, chunk, _ in step.writes:  # which another pipeline has computed, and timed
                if not chunk.is_point:
                    self.prompt_time.note_step([(chunk.start, chunk.end)], chunk.spans)

    def take_answer(self, answer: m.TierDone, now: float) -> None:
        self._calls.take(answer, now)
        self._savers_have_news |= self.is_holding_back
