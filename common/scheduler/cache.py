"""What a sequence takes from the prefix cache, and what it gives back.

The rows of every token go to the cache as each block fills. Windows and snapshots are too large to keep at every block,
so the cache gets a resume point only where a later request is likely to ask for one:

- near the end of a prompt, since chat templates rewrite what comes just before the last answer
- where a prompt parts from the cached rows, since more prompts will part there
- at the end of an answer. Nobody knows where that is until it comes, so each block's snapshot replaces the last.
"""

from dataclasses import replace

from baton.common.messages import Role, Work
from baton.common.scheduler.inflight import InflightStep, PendingCopy
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.pool import BlockPool
from baton.common.scheduler.sequence import S, Sequence
from baton.common.scheduler.tables import Start


class PrefixCache:
    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self._pool = pool
        self._limits = limits
        self._paging = limits.paging
        self._page = limits.paging.page_size
        self._keeps_points = limits.prefix_cache and limits.paging.has_points

    # Taking

    def look_up(self, sequence: Sequence) -> Start:
        """A hit never covers the last token, so nothing writes to a shared block."""
        self._make_keys(sequence, min(sequence.max_cached, sequence.prompt_end))
        start = sequence.tables.last_resume_point(sequence.block_keys)
        if self._paging.keeps_every_token:  # one copy of each key, for all that share its block
            shared = start.sources[0].shared
            sequence.block_keys[: len(shared)] = self._pool.keys_of(shared)
        return start

    def points_to_keep(self, sequence: Sequence, stored: int, resume: int) -> list[int]:
        """For a pipeline that has the rows before `stored`, and could go on from `resume`."""
        if not self._keeps_points:
            return []
        near_end = (sequence.prompt_end - self._limits.rewritten_tokens) // self._page * self._page
        return sorted(point for point in {stored, near_end} if point > resume and point % self._page == 0)

    # Giving

    def offer_rows(self, sequence: Sequence, end: int) -> None:
        """The rows of every token before `end` are in the pool on every stage."""
        if self._limits.prefix_cache and (table := sequence.tables.every_token):
            self._make_keys(sequence, end)
            table.offer(end, sequence.block_keys)

    def follow_windows(self, sequence: Sequence, *, has_just_read_prompt: bool) -> bool:
        """After `done` has moved. Returns whether pages have come free."""
        self._make_keys(sequence, sequence.done)
        has_released = sequence.tables.slide(sequence.done, sequence.block_keys, sequence.cache_points)
        if has_just_read_prompt and self._keeps_points:
            sequence.tables.offer_windows(sequence.done, sequence.block_keys)
        return has_released

    def release(self, sequence: Sequence) -> None:
        points = [point for point in (*sequence.cache_points, sequence.answer_point) if 0 < point <= sequence.done]
        if self._keeps_points:
            self._make_keys(sequence, sequence.done)
            sequence.tables.offer_windows(sequence.done, sequence.block_keys)
        sequence.tables.release(sequence.block_keys, points)

    def divide_between_roles(self, sequence: Sequence, role: Role) -> None:
        """Both roles have this prompt, and would forget it at the same time. So one of them keeps it for longer.

        Its last key says which, so they need not speak. Together they then remember a third more.
        """
        keys = sequence.block_keys[: sequence.prompt_end // self._page]
        if not keys or sequence.prompt_end < self._limits.least_shared_tokens:
            return
        keeper = "prefill" if keys[-1][0] % 2 else "decode"
        if role == keeper:
            for group in range(len(self._paging.groups)):
                self._pool.reprieve(group, keys)

    def _make_keys(self, sequence: Sequence, end: int) -> None:
        if self._limits.prefix_cache:
            sequence.make_keys(end // self._page, self._limits)

    # Snapshots. A copy is part of the step that reaches its position: by the time that this step returns, later ones
    # have moved the first stages on.

    def save_after_work(self, step: InflightStep[S], sequence: S, work: Work, spare: int) -> None:
        if not work.sample:
            self.save_at(step, sequence, work.end, spare)
        elif edges := self._edges_after(work):
            self._save(step, sequence, edges, spare)

    def correct_saves(self, step: InflightStep[S]) -> None:
        """Its works were planned ahead, and now have their real starts."""
        works = dict(step.works)
        for index, (sequence, pending) in enumerate(step.copies):
            if works[sequence].sample:
                step.copies[index] = sequence, replace(pending, points=self._edges_after(works[sequence]))

    def _edges_after(self, work: Work) -> range:
        """The block edges that a snapshot may be able to go on from, after a work that samples."""
        first = max(work.known_end - 1, work.start + 1) - work.slack
        return range(self._paging.blocks_for(first) * self._page, work.end + 1, self._page)

    def save_at(self, step: InflightStep[S], sequence: S, position: int, spare: int) -> None:
        if position in sequence.cache_points:
            self._save(step, sequence, range(position, position + 1), spare)

    def _save(self, step: InflightStep[S], sequence: S, points: range, spare: int) -> None:
        if self._keeps_points and (copy := sequence.tables.snapshot_copy(spare)):
            step.copies.append((sequence, PendingCopy(*copy, points)))

    def end_copy(self, sequence: Sequence, pending: PendingCopy) -> None:
        """Its step has returned. `done` has reached a point only if the step succeeded and its tokens were accepted."""
        if reached := [point for point in pending.points if point <= sequence.done]:
            self._publish_snapshot(sequence, pending.blocks[0], reached[-1])
        sequence.tables.end_copy(pending.blocks)

    def _publish_snapshot(self, sequence: Sequence, block: int, point: int) -> None:
        group, keys = len(self._paging.groups) - 1, sequence.block_keys
        is_new = self._pool.publish(block, group, keys[point // self._page - 1])
        if point in sequence.cache_points:
            return
        if sequence.answer_point:
            self._pool.forget(group, keys[sequence.answer_point // self._page - 1])
        sequence.answer_point = point if is_new else 0
