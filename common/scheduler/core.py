"""One pipeline's scheduler: commands and messages go in, steps and events come out, and time is passed in.

`sequence.py` draws the phases. Three rules keep the promises:

- No token runs twice. `_issue` moves a sequence's cursor as it plans the work, before any stage has run it.
- No chunk commits twice. Within an attempt, `ledger.py` sees to that. Across attempts, `receiving.py` does:
  taking a chunk moves the sequence's positions, and the next attempt expects only what lies beyond them.
- No block leaks. Every sequence leaves through `_drop`, and `_release_if_unreferenced` returns its blocks once no
  step in flight uses them. A step drops its references whether it succeeds or fails.

It knows a model only by its retentions: see `common/retention.py`. Prefill and decode are subclasses.
They override only the hooks at the top of the class.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from itertools import chain
from typing import ClassVar, Generic, cast

from baton.common import messages as m
from baton.common.scheduler.admission import WaitingQueue
from baton.common.scheduler.budget import StepSize
from baton.common.scheduler.cache import PrefixCache
from baton.common.scheduler.donor import Donor
from baton.common.scheduler.exports import Export
from baton.common.scheduler.flow import FlowControl
from baton.common.scheduler.followers import Followers
from baton.common.scheduler.holdings import Holdings
from baton.common.scheduler.inflight import InflightStep, PendingCopy
from baton.common.scheduler.ledger import Chunk, KvSender
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.links import Mail
from baton.common.scheduler.planner import Planner
from baton.common.scheduler.pool import AuditError, BlockPool
from baton.common.scheduler.queues import OldestFirst, RunQueues
from baton.common.scheduler.receiving import Receiving
from baton.common.scheduler.sequence import Phase, S
from baton.common.scheduler.tables import Start, Tables
from baton.common.scheduler.tiers.tiers import Tiers
from baton.common.scheduler.times import StepTimes

_EXPLAIN_SECONDS = 1.0  # how often every waiting sequence's cause is brought up to date


class Scheduler(ABC, Generic[S]):
    sends_counted_as: ClassVar[str]
    cause_when_full: ClassVar[m.WaitCause]  # what a sequence waits for when every running place is taken

    def __init__(self, layout: m.Layout, limits: Limits, max_forward_steps: int) -> None:
        self.layout = layout
        self.limits = limits
        self.holdings = Holdings(limits)
        self.pool = BlockPool(limits.pages, self.holdings)
        self.counters: Counter[str] = Counter()
        self._paging = limits.paging
        self._cache = PrefixCache(self.pool, limits)
        self._receiving: Receiving[S] = Receiving(layout, limits.paging, self._cache, self.counters)
        self.tiers = Tiers(layout, limits, self.pool, self.counters)
        self._flushed_at = 0.0
        self._events: list[m.Event] = []

        self._sequences: dict[int, S] = {}  # by request; all that are not closed
        self._holders: dict[S, None] = {}  # all that own blocks, closed or not
        self._holders_of_call: Counter[int] = Counter()
        self._waiting: WaitingQueue[S] = WaitingQueue(limits.max_passes, self.cause_when_full)
        self.followers: Followers[S] = Followers(limits, self._cache, self.counters)
        self._donor: Donor[S] = Donor(self.pool, limits)
        self._next_explanation = 0.0
        self._runnable: RunQueues[S] = RunQueues(limits.chunk_tokens)
        self._owing: OldestFirst[S] = OldestFirst()  # they must send KV that is already in the pool
        self._may_admit = False
        self.flow = FlowControl(layout, limits, self._sequences, self.counters, self.sends_counted_as)

        self._bookkeeping: InflightStep[S] = InflightStep()  # the next step that runs no tokens
        self._inflight: dict[int, InflightStep[S]] = {}  # by number, oldest first
        self._last_step_number = 0
        self._forward_steps: deque[InflightStep[S]] = deque()  # in flight, oldest first
        self._held: InflightStep[S] | None = None  # planned ahead, and waits for the tokens of the oldest
        self._oldest_is_back = False  # it has brought those tokens, and is finished once the held step has left
        self._max_forward_steps = max_forward_steps
        self._step_size = StepSize(limits.chunk_tokens + limits.max_running)
        self._planner = Planner(
            limits,
            self._runnable,
            self._step_size,
            reserve=self._reserve_for,
            issue=self._issue,
            on_stall=self._note_stall,
        )
        self._times = StepTimes(layout.stages)

    # Hooks: what a role decides

    @abstractmethod
    def _on_command(self, command: m.Command) -> None:
        """Act on a command that only this role understands."""

    @abstractmethod
    def _try_to_admit(self, sequence: S, overdue: S | None) -> m.WaitCause | None:
        """Give a WAITING sequence its blocks through `_take_blocks`, leaving room for `overdue`, or say why not."""

    @abstractmethod
    def _reserve_for(self, sequence: S, tokens: int) -> int:
        """Get what the sequence needs to run up to that many more tokens. Returns how many it may run now."""

    @abstractmethod
    def _on_issued(self, sequence: S, work: m.Work, step: InflightStep[S]) -> None:
        """A work has been planned into a step, and the cursor has moved."""

    @abstractmethod
    def _on_commit(self, sequence: S, chunk: Chunk) -> None:
        """A received chunk is in the pool."""

    @abstractmethod
    def _on_transfer_failed(self, sequence: S, event: m.Closed) -> None:
        """A piece was corrupt, or a link was closed."""

    def _on_received(self, sequence: S) -> None:
        """A RECEIVING sequence has become RUNNING."""

    def _on_admission_round(self) -> None:
        """Blocks may have come free, and WAITING sequences are about to be tried."""

    def _on_planning(self) -> None:
        """A forward step is about to take its works from the runnable sequences."""

    def _on_planned(self, step: InflightStep[S], spare_tokens: int) -> None:
        """A forward step has all its works, and has room for that many more tokens."""

    def _on_sampled(self, step: InflightStep[S], samples: tuple[m.Sample, ...]) -> None:
        """With lookahead: the oldest forward step has succeeded, and nothing has been done about that yet."""

    def _on_ran(self, sequence: S, work: m.Work, spans: m.Spans, sample: m.Sample | None, logprobs: m.Logprobs) -> None:
        """A work has returned. `done` has moved, but not over the token that it sampled from, nor over a draft."""

    def _on_prepared(self, prepared: m.Prepared) -> None:
        """The sampler is ready for a sequence that has a grammar."""

    def _on_drop(self, sequence: S) -> None:
        """The sequence has just become CLOSED. It still holds whatever blocks it had."""

    # Inputs

    def command(self, command: m.Command) -> None:
        """From the router."""
        match command:
            case m.Abort(request):
                if sequence := self._sequences.get(request):
                    self._drop(sequence)
            case m.Read(cached_only=True):
                export = Export.of(command, Tables(self.pool, self._paging), self.limits)
                self._add(cast(S, export), in_front=True)  # it never runs, so it reaches few of a role's hooks
            case m.Forget(peer):
                self._fail_transfers(self.flow.forget(peer, self._bookkeeping))
            case m.Flush(at, is_repeat):
                if at > self._flushed_at or not is_repeat:
                    self._flush(at)
            case m.Query(number, audit, expected):
                if audit:
                    self.audit()
                present = {(each.request, each.attempt) for each in self._sequences.values()} if expected else ()
                self._events.append(m.Answered(number, tuple(each for each in expected if each not in present)))
            case _:
                self._on_command(command)

    def _flush(self, at: float) -> None:
        if 0 < at < self._flushed_at:  # its router's clock is behind another's
            at = math.nextafter(self._flushed_at, math.inf)
        self._flushed_at = max(at, self._flushed_at)
        self.pool.flush()
        self.tiers.flush(self._flushed_at)

    def message(self, message: m.StageMessage, now: float) -> None:
        """From one of its own stages, or from another pipeline's scheduler."""
        match message:
            case m.StepDone():
                self._take_reply(message, now)
            case m.Arrived():
                self._take_piece(message)
            case m.Prepared():
                self._on_prepared(message)
            case m.TierDone():
                self.tiers.take_answer(message, now)
            case m.Borrow():
                self._fail_transfers(self.flow.take_borrow(message, self._bookkeeping, now))
            case m.Loan():
                self.flow.links.take_loan(message, now)
                self._may_admit = True

    # Outputs

    def next_step(self, now: float) -> m.Step | None:
        if self._oldest_is_back and not self._held:
            self._finish_oldest(now)
        if not self.flow.idle:
            self._fail_transfers(self.flow.close_expired(self._bookkeeping, now))
        step = self._plan_step(now)
        # Planning may have starved a sequence, and there may be no reply on its way that would bring us back.
        while step.empty and (self._may_admit or self.tiers.has_news):
            step = self._plan_step(now)
        if not self.flow.idle:
            self._exchange_loans(now)
        if step.empty:
            return None
        self._last_step_number += 1
        self._inflight[self._last_step_number] = step
        if step.works:
            self._forward_steps.append(step)
        return step.message(self._last_step_number)

    @property
    def steps_in_flight(self) -> int:
        return len(self._inflight)

    @property
    def is_at_rest(self) -> bool:
        return not (self._sequences or self._holders or self._inflight)

    @property
    def has_unwritten(self) -> bool:
        """Whether a tier that outlives this pipeline has yet to get the state of a request that was answered."""
        return self.tiers.has_unwritten(self._holders)

    def take_events(self) -> list[m.Event]:
        events, self._events = self._events, []
        return events

    def take_mail(self) -> Mail:
        """Messages for the first shards of other pipelines."""
        mail = self.flow.mail.copy()
        self.flow.mail.clear()
        return mail

    def status(self) -> m.Status:
        counters = {**self.counters, **self._times.counters}
        waiting = len(self._waiting) + len(self.followers)
        return m.Status(self.pool.counts(), waiting, len(self._holders), counters, self._flushed_at)

    def audit(self) -> None:
        """Recount the blocks from the sequences that are alive, and the loans. A mismatch is reported as `Broken`."""
        live = set(self._sequences.values())
        for step in filter(None, (self._bookkeeping, self._held, *self._inflight.values())):
            live.update(step.referenced)
        try:
            self.pool.audit(chain((sequence.tables.held() for sequence in live), self.tiers.loader.held()))
            self.flow.links.audit()
            self.flow.lender.audit()
        except AuditError as error:
            self._events.append(m.Broken("audit", str(error)))

    # A sequence's life

    def _add(self, sequence: S, *, in_front: bool) -> None:
        assert sequence.request not in self._sequences, "the router aborts a request before it sends it again"
        self._sequences[sequence.request] = sequence
        if sequence.phase is Phase.WAITING:
            self._waiting.add(sequence, in_front=in_front)
        self._may_admit = True

    def _admit(self, *, explain_all: bool = False) -> None:
        self._may_admit = False
        self.tiers.begin_round()
        self._on_admission_round()
        self._restore_donor()
        places = self.limits.max_running - len(self._holders)
        for sequence, cause in self._waiting.admit(self._consider, places, explain_all=explain_all):
            self._report_wait(sequence, cause)

    def _consider(self, sequence: S, overdue: S | None) -> m.WaitCause | None:
        loader = self.tiers.loader
        if loader.is_waiting(sequence) or self.followers.follow(sequence, self._holders, self._events):
            return "prefix"
        if isinstance(sequence, Export):
            if self.tiers and self.tiers.loads_for(sequence, self._cache.look_up(sequence), self._spare_pages):
                return "prefix"
            self._begin_export(sequence)
            return None
        if len(self._holders) + loader.waiters >= self.limits.max_running:  # each has a place kept for it
            return self.cause_when_full
        cause = self._try_to_admit(sequence, overdue)
        return "prefix" if loader.is_waiting(sequence) else cause  # `_take_blocks` has begun that wait

    def _begin_export(self, export: Export) -> None:
        """It sends all up to the cache's last resume point, or nothing. Either way it stays until it is aborted."""
        sequence = cast(S, export)
        export.end_at(self._cache.look_up(export).resume, self._paging.page_size)
        end = export.prompt_end
        spare = self._spare_pages + self._pages_for_other_links(export.to, end)
        if end > export.last_point and self._take_blocks(sequence, self._cache.look_up(export), end, spare):
            self.counters["exported_tokens"] += end - export.last_point
            self._owe_kv(sequence, export.to, (export.first_row, end), export.last_point)
            self._wake(sequence)
        else:
            export.end_at(0, self._paging.page_size)
            export.phase = Phase.RUNNING
        self._events.append(m.Admitted(export.request, export.attempt, export.prompt_end))

    def _pages_for_other_links(self, to: m.Layout, tokens: int) -> int:
        """A link may stick at any time, and its prompts then sit on their blocks. So they never fill the pool.

        A short prompt need leave less, so that it can pass a long one.
        """
        link = self.flow.links.open.get(to)
        if not any(holder.sender and holder.sender.link is link for holder in self._holders):
            return 0
        return min(self.limits.pages // 4, 4 * self._paging.pages_for(tokens))

    def _report_wait(self, sequence: S, cause: m.WaitCause | None) -> None:
        """With no cause, its prompt is being read."""
        if cause != sequence.waits_for or (cause is None and not sequence.being_read):
            sequence.waits_for = cause
            sequence.being_read = cause is None
            self._events.append(m.Waiting(sequence.request, sequence.attempt, cause))

    def _take_blocks(self, sequence: S, start: Start, tokens: int, spare: int, *, receives: bool = False) -> bool:
        """Take all the blocks for that many tokens and become RUNNING, or take none and stay WAITING."""
        of_its_call = self._holders_of_call[sequence.call.number]
        if of_its_call and not self._waiting.is_overdue(sequence):
            kept_places = self.limits.places_for_other_calls
            free_places = self.limits.max_running - len(self._holders)
            if of_its_call >= kept_places and free_places <= kept_places:
                return False
            spare += self.limits.pages_for_other_calls
        tables = sequence.tables
        pages = tables.pages_to_open(start, tokens, receives=receives)
        if self.tiers and not isinstance(sequence, Export) and self.tiers.holds_back(sequence, start, pages, spare):
            return False
        if not tables.open(start, tokens, receives=receives, spare=spare):
            older = [holder for holder in self._holders if holder.request < sequence.request]
            if not self._donor.give(pages, older, to_a_batch=of_its_call > 0):
                return False
            self.counters["admitted_on_donated_blocks"] += 1
            if not tables.open(start, tokens, receives=receives):  # none of them was spare
                return False
        self._holders[sequence] = None
        self._holders_of_call[sequence.call.number] += 1
        sequence.phase = Phase.RUNNING
        sequence.cursor = sequence.done = start.resume
        sequence.stored = start.stored
        sequence.cache_points = self._cache.points_to_keep(sequence, start.stored, start.resume)
        if copy := tables.starting_copy(start):
            self._bookkeeping.reference(sequence)
            self._bookkeeping.copies.append((sequence, PendingCopy(*copy)))
        self._events += self.tiers.admitted(sequence)
        self.counters["cached_tokens"] += sequence.done
        self.counters["admitted_tokens"] += len(sequence.tokens)
        return True

    @property
    def _spare_pages(self) -> int:
        """A block for each holder. What could do without its pages leaves these, so that nobody is preempted for it."""
        return len(self._holders) * self._paging.row_pages

    def _restore_donor(self) -> None:
        while donor := self._donor.sequence:
            self._donor.take_back()
            self._receive(donor)
            if not self._donor.is_stalled:
                self._wake(donor)
                return
            if any(holder.phase is Phase.CLOSED for holder in self._holders):
                return  # its blocks are about to come back
            if not self.tiers.loader.give_way():
                self._preempt(max(self._holders, key=lambda holder: holder.request))

    def _preempt(self, sequence: S) -> None:
        self.counters["preemptions"] += 1
        self._drop(sequence, m.Closed(sequence.request, sequence.attempt, "preempted"))

    def _wake(self, sequence: S) -> None:
        """Queue the sequence for whatever it can do now. Always safe to call."""
        if sequence.sender and sequence.owes_state:
            self._owing.add(sequence)
        elif sequence.runnable:
            self._runnable.add(sequence)

    def _set_done(self, sequence: S, done: int) -> None:
        """The state for going on from `done` is in the pool on every stage."""
        before, sequence.done = sequence.done, done
        if done // self._paging.page_size > before // self._paging.page_size:
            self._cache.offer_rows(sequence, done)
        if self._paging.has_points:
            has_just_read_prompt = before < sequence.prompt_end <= done
            self._may_admit |= self._cache.follow_windows(sequence, has_just_read_prompt=has_just_read_prompt)
        if before <= sequence.prompt_end < done:  # its first token, which the saves should not delay
            self.tiers.offer(sequence)

    def _drop(self, sequence: S, event: m.Closed | m.Failed | None = None) -> None:
        """End a sequence, in any phase. `event` tells the router why, unless it knows already."""
        if sequence.closed:
            return
        sequence.phase = Phase.CLOSED
        del self._sequences[sequence.request]
        self._waiting.discard(sequence)
        self.followers.discard(sequence)
        self.tiers.loader.forget(sequence)
        self._runnable.discard(sequence)
        self._close_transfers(sequence)
        if sequence in self._holders:
            self._bookkeeping.begins.pop(sequence.request, None)
            self._bookkeeping.ends.append(sequence.request)
        self._may_admit = True
        if event:
            self._events.append(event)
        self._on_drop(sequence)
        self._release_if_unreferenced(sequence)

    def _release_if_unreferenced(self, sequence: S) -> None:
        if sequence.phase is Phase.CLOSED and sequence.references == 0:
            sequence.phase = Phase.RELEASED
            self._cache.release(sequence)
            self._may_admit = True
            if sequence in self._holders:
                self.tiers.offer(sequence)
                del self._holders[sequence]
                call = sequence.call.number
                self._holders_of_call[call] -= 1
                if not self._holders_of_call[call]:
                    del self._holders_of_call[call]

    # Receiving KV

    def _take_piece(self, arrival: m.Arrived) -> None:
        has_loan = self.flow.lender.note_arrival(arrival.ticket, arrival.piece)
        sequence = self._sequences.get(arrival.piece.request) if has_loan else None
        if failure := self._receiving.take_piece(self._bookkeeping, sequence, arrival):
            self._fail_transfers([failure])
        elif sequence:
            self._receive(sequence)
            self._may_admit |= self._donor.is_stalled

    def _receive(self, sequence: S) -> None:
        """Write the chunks that are ready, and go on once all have committed. Always safe to call."""
        if sequence.phase is not Phase.RECEIVING or not sequence.receiver:
            return
        available = self.pool.available
        self._receiving.write_chunks(self._bookkeeping, sequence, self._spare_pages)
        self._may_admit |= self.pool.available > available  # a window that leaps gives up the room it no longer needs
        if sequence.receiver.has_taken_all and not sequence.unreturned:
            sequence.receiver = None
            sequence.phase = Phase.RUNNING
            self._on_received(sequence)
            self._wake(sequence)

    # Sending KV

    def _owe_kv(self, sequence: S, to: m.Layout, rows: m.Range, last_point: int) -> None:
        """The rows of every token in that range, and a resume point at its end."""
        link, points = self.flow.links.join(sequence.request, to), [rows[1]] if self._paging.has_points else []
        sequence.sender = KvSender(sequence.attempt, link, *rows, last_point, points)

    def _send_owed_kv(self) -> None:
        largest = min(self.limits.chunk_tokens, self._step_size.tokens)
        for sequence in self.flow.send_owed(self._bookkeeping, self._owing, largest):
            self._owing.discard(sequence)
            self._wake(sequence)
            if sequence.runnable and not sequence.being_read:
                self._report_wait(sequence, "prefill")

    def _exchange_loans(self, now: float) -> None:
        self.flow.lender.lend()
        self.flow.borrow(self._owing, chain(self._runnable.isolated, self._runnable.prompts), now)
        for sequence, cause in self.flow.changed_waits(now):
            self._report_wait(sequence, cause)

    def _fail_transfers(self, events: list[m.Closed]) -> None:
        for event in events:
            if sequence := self._sequences.get(event.request):
                self._on_transfer_failed(sequence, event)

    def _close_transfers(self, sequence: S) -> None:
        if sequence.receiver:
            self._bookkeeping.discards += sequence.receiver.abandon()
        if sequence.sender:
            self.flow.links.leave(sequence.request, sequence.sender.link)
            self._owing.discard(sequence)
            sequence.sender = None

    # Planning a step

    def _plan_step(self, now: float) -> InflightStep[S]:
        """Bookkeeping goes in steps of its own, so a forward step that fails takes no other sequence's commits."""
        self._may_admit |= self.flow.links.has_unblocked
        self.flow.links.has_unblocked = False
        if self.followers:
            for sequence in self.followers.release(now, self._events):
                self._waiting.add(sequence, in_front=False)  # or a batch with one prefix would pass all other calls
                self._may_admit = True
        if self.tiers:
            self.tiers.tick(now)
            self._may_admit |= self.tiers.has_news
        if self._waiting and now >= self._next_explanation:
            self._next_explanation = now + _EXPLAIN_SECONDS
            self._admit(explain_all=True)
        elif self._may_admit:
            self._admit()
        self._send_owed_kv()
        if self.tiers:
            self._bookkeeping.tier_work = self.tiers.plan(has_nothing_else=False)
        step: InflightStep[S] = InflightStep()
        if not self._bookkeeping.empty:
            step, self._bookkeeping = self._bookkeeping, step
        elif len(self._forward_steps) < self._max_forward_steps:
            step = self._plan_forward()
        if self.tiers and step.works:
            self.tiers.note_forward_step()
        elif self.tiers and step.empty:
            step.tier_work = self.tiers.plan(has_nothing_else=True)
        return step

    def _plan_forward(self) -> InflightStep[S]:
        stages = self.layout.stages
        step, self._held = self._held, None
        if step is None:
            step = InflightStep()
            self._on_planning()
            # An equal share of the sequences in each step keeps all the stages busy.
            self._planner.fill(step, most_streams=(len(self._holders) + stages - 1) // stages)
        else:
            step.leave_out_closed()
        if stages > 1 and step.is_ahead:
            self._held = step
            return InflightStep()
        self._on_planned(step, self._step_size.tokens - step.tokens)
        for sequence, work in step.works if self._paging.has_snapshots else ():
            self._cache.save_after_work(step, sequence, work, self._spare_pages)
        return step

    def _note_stall(self) -> None:
        self._may_admit |= self._donor.is_stalled

    def _issue(self, step: InflightStep[S], sequence: S, tokens: int) -> None:
        work = sequence.next_work(tokens, self.limits)
        step.reference(sequence)
        step.works.append((sequence, work))
        if work.start <= sequence.prompt_end:
            self.counters["prompt_tokens_computed"] += tokens
        if work.start < sequence.prompt_end:
            self._report_wait(sequence, None)
        self._on_issued(sequence, work, step)
        self._wake(sequence)

    # When a step returns

    def _take_reply(self, reply: m.StepDone, now: float) -> None:
        step = self._inflight[reply.number]
        step.replies.append(reply)
        if len(step.replies) < self.layout.tp:
            return
        if self._oldest_is_back:
            self._finish_oldest(now)
        oldest = next(iter(self._inflight))
        if reply.number != oldest:  # a link reconnected and lost a reply, which may have been a failure
            self._events.append(m.Broken("lost_step", f"step {oldest} never returned"))
            return
        if step.works:
            self._forward_steps.popleft()
            if self.limits.lookahead and not step.error:
                self._on_sampled(step, step.reply.samples)
            if self._held:
                self._held.is_ahead = False
                self._oldest_is_back = not step.error
        if not self._oldest_is_back:
            self._finish_oldest(now)

    def _finish_oldest(self, now: float) -> None:
        self._oldest_is_back = False
        step = self._inflight.pop(next(iter(self._inflight)))
        reply, error = step.reply, step.error
        self._count_step(step, reply.spans)
        self.flow.step_returned(step, now)
        for sequence in step.referenced:
            sequence.unreturned -= 1
        if self.tiers:
            self.tiers.step_returned(step, reply.spans, now, has_failed=error is not None)
        if error:
            self._step_failed(step, error)
        else:
            self._step_succeeded(step, reply)
        for sequence, copy in step.copies:
            self._cache.end_copy(sequence, copy)
            self._may_admit = True
        for sequence in step.referenced:
            sequence.references -= 1
            if sequence.phase is Phase.RECEIVING:
                self._receive(sequence)
            self._release_if_unreferenced(sequence)

    def _count_step(self, step: InflightStep[S], spans: m.Spans) -> None:
        self._times.add(step, spans)
        if step.works:
            self.counters["steps"] += 1
        if step.sends:
            self.counters["kv_bytes_sent"] += sum(reply.sent_bytes for reply in step.replies)

    def _step_failed(self, step: InflightStep[S], error: m.StepError) -> None:
        """Nobody knows how much of the step ran, so all its sequences are dropped. The router sends them again."""
        self.counters["steps_failed"] += 1
        shrunk = error.out_of_memory and self._step_size.shrink(step.tokens)
        for sequence in step.referenced:
            self._drop(sequence, m.Closed(sequence.request, sequence.attempt, "step", error.message, shrunk))

    def _step_succeeded(self, step: InflightStep[S], reply: m.StepDone) -> None:
        if step.works:
            self._step_size.note_success(step.tokens)
        for sequence, chunk, _ in step.writes:
            if not sequence.closed:
                self._commit(sequence, chunk)
        samples, prompt_logprobs = iter(reply.samples), iter(reply.prompt_logprobs)
        for sequence, work in step.works:
            sample = next(samples) if work.sample else None
            logprobs = next(prompt_logprobs) if work.targets else ()
            if not sequence.closed:
                self._set_done(sequence, work.known_end - 1 if sample else work.known_end)
                self._on_ran(sequence, work, reply.spans, sample, logprobs)
                self._wake(sequence)

    def _commit(self, sequence: S, chunk: Chunk) -> None:
        """Every shard has written the chunk. The receiver gave it out once, so this happens once."""
        if chunk.is_point or not self._paging.has_points:
            self._set_done(sequence, chunk.end)
        else:
            self._cache.offer_rows(sequence, chunk.end)
        self._on_commit(sequence, chunk)
