"""One pipeline's scheduler: commands and letters in, steps and events out, time passed in.

    waiting --admit--> receiving --> runnable <--> in a step
       |                   |            |              |
       `-------------------+----drop----+--------------'--> closed --last step returns--> released

A role decides admission and what a returned step means. Every exit goes through `_drop`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from typing import ClassVar, Generic

from baton.common import messages as m
from baton.common.scheduler.chunks import StepBudget
from baton.common.scheduler.lanes import Lanes, Line, by_age
from baton.common.scheduler.ledger import Chunk, Credit, Outlet
from baton.common.scheduler.pool import AuditError, BlockPool, extend_keys
from baton.common.scheduler.state import Flight, Limits, T

_GOOD_STEPS_BEFORE_GROWING = 32


class Scheduler(ABC, Generic[T]):
    sends_counted_as: ClassVar[str]

    def __init__(self, layout: m.Layout, limits: Limits, depth: int) -> None:
        """`depth` is the most forward steps in flight."""
        self.layout = layout
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.counters: Counter[str] = Counter()
        self._stages = len(layout.shards) // layout.tp
        self._busy = [0.0] * self._stages
        self._busy_until = [0.0] * self._stages
        self._depth = depth
        self._credit = Credit(limits.credit_tokens, self.counters, self.sends_counted_as)
        self._events: list[m.Event] = []
        self._tenants: dict[int, T] = {}  # all that are not closed
        self._waiting: Line[T] = by_age()
        self._holders: dict[T, None] = {}  # all that own blocks, closed or not
        self._senders: Line[T] = by_age()  # those that owe KV which they already have
        self._lanes: Lanes[T] = Lanes()
        self._may_admit = False
        self._chores: Flight[T] = Flight()  # the next step that runs no tokens
        self._flights: dict[int, Flight[T]] = {}
        self._forwards = 0
        self._issued = 0
        self._largest_step = self._step_tokens = limits.chunk_tokens + limits.max_running
        self._good_steps = 0
        self._alone_last = False

    # What a role decides

    @abstractmethod
    def _request(self, command: m.Command) -> None:
        """Act on a command that only this role understands."""

    @abstractmethod
    def _admit(self) -> None:
        """Give blocks to waiting requests, oldest first."""

    @abstractmethod
    def _committed(self, tenant: T, chunk: Chunk) -> None:
        """A received chunk is in the pool."""

    @abstractmethod
    def _transfer_failed(self, tenant: T, detail: str) -> None: ...

    def _ran(self, tenant: T, work: m.Work, spans: m.Spans, sample: m.Sample | None, scores: m.Scores) -> None:
        """A work has returned."""

    def _has_room(self, tenant: T, end: int) -> bool:
        """Whether the tenant's blocks reach `end`. If not, the role makes it runnable again later."""
        return True

    def _issued_work(self, tenant: T, work: m.Work) -> None:
        """The cursor has moved."""
        self._wake(tenant)

    # Inputs

    def command(self, command: m.Command) -> None:
        match command:
            case m.Abort(request):
                if tenant := self._tenants.get(request):
                    self._drop(tenant)
            case m.Release(request, attempt, start):
                tenant = self._tenants.get(request)
                if tenant and tenant.outlet and tenant.outlet.attempt == attempt:
                    self._credit.release(tenant.outlet, start)
                    self._released(tenant, tenant.outlet)
            case m.Flush():
                self.pool.flush()
            case m.Query(number, audit):
                if audit:
                    self.audit()
                self._events.append(m.Answered(number))
            case _:
                self._request(command)

    def letter(self, letter: m.Letter, now: float) -> None:
        if isinstance(letter, m.StepDone):
            flight = self._flights[letter.number]
            flight.replies.append(letter)
            if len(flight.replies) < self.layout.tp:
                return
            if (oldest := next(iter(self._flights))) == letter.number:
                self._land(self._flights.pop(oldest), now)
            else:  # a link reconnected and lost a reply, which may have been a failure
                self._events.append(m.Broken(f"step {oldest} never returned"))
        elif isinstance(letter, m.Arrived):
            self._arrived(letter)

    # Outputs

    def next_step(self, now: float) -> m.Step | None:
        while outlet := self._credit.overdue(now):
            self.counters["transfer_timeouts"] += 1
            self._transfer_failed(self._tenants[outlet.request], f"{outlet.to.pipeline} did not commit a chunk in time")
        if self._may_admit:
            self._may_admit = False
            self._admit()
        self._send_held_kv()
        if self._chores:
            flight, self._chores = self._chores, Flight()
        elif self._forwards < self._depth and (flight := self._plan_forward()):
            self._forwards += 1
        else:
            # Planning may have found streams short of blocks, and no reply is due that would bring us back.
            return self.next_step(now) if self._may_admit else None
        self._issued += 1
        self._flights[self._issued] = flight
        return flight.step(self._issued)

    @property
    def steps_in_flight(self) -> int:
        return len(self._flights)

    def take_events(self) -> list[m.Event]:
        events, self._events = self._events, []
        return events

    def status(self) -> m.Status:
        counters: dict[str, float] = dict(self.counters)
        counters.update((f"busy_seconds_{stage}", seconds) for stage, seconds in enumerate(self._busy))
        return m.Status(self.pool.counts(), len(self._waiting), len(self._holders), counters)

    def audit(self) -> None:
        """Recount blocks and credit from the requests that are alive. A mismatch is reported as `Broken`."""
        live = {*self._tenants.values(), *self._chores.named}
        live.update(tenant for flight in self._flights.values() for tenant in flight.named)
        try:
            self.pool.audit(tenant.blocks for tenant in live)
            self._credit.audit(tenant.outlet for tenant in self._tenants.values() if tenant.outlet)
        except AuditError as error:
            self._events.append(m.Broken(str(error)))

    # A request's stay

    def _enter(self, tenant: T) -> None:
        assert tenant.request not in self._tenants, "the router aborts a request before it sends it again"
        self._tenants[tenant.request] = tenant
        self._waiting.add(tenant)
        self._may_admit = True

    def _cached_blocks(self, tenant: T) -> list[int]:
        """A hit never covers the last token, so nothing writes to a shared block."""
        if not self.limits.prefix_cache:
            return []
        count = min(tenant.reuse, tenant.prompt_end) // self.limits.page_size
        extend_keys(tenant.keys, tenant.tokens, self.limits.page_size, count)
        return self.pool.match(tenant.keys)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.page_size)

    def _hold(self, tenant: T, tokens: int, shared: list[int], spare: int = 0) -> bool:
        """Take blocks for that many tokens, all or none."""
        if len(self._holders) >= self.limits.max_running:
            return False
        blocks = self.pool.take(tenant, self._blocks_for(tokens) - len(shared), shared, spare)
        if blocks is None:
            return False
        self._waiting.discard(tenant)
        self._holders[tenant] = None
        tenant.blocks = blocks
        tenant.published = len(shared)
        tenant.cursor = tenant.done = len(shared) * self.limits.page_size
        self.counters["cached_tokens"] += tenant.done
        self.counters["admitted_tokens"] += len(tenant.tokens)
        return True

    def _wake(self, tenant: T) -> None:
        """Make the tenant runnable if nothing that it needs is missing. Always safe to call."""
        if tenant.closed:
            return
        outlet = tenant.outlet
        if outlet and outlet.next < min(outlet.end, tenant.done):
            self._senders.add(tenant)
        elif tenant.unread and not tenant.intake:
            self._lanes.add(tenant)

    def _advance(self, tenant: T, done: int) -> None:
        tenant.done = done
        full = done // self.limits.page_size
        if full > tenant.published and self.limits.prefix_cache:
            extend_keys(tenant.keys, tenant.tokens, self.limits.page_size, full)
            for index in range(tenant.published, full):
                self.pool.publish(tenant.blocks[index], tenant.keys[index])
            tenant.published = full

    def _drop(self, tenant: T, cause: m.Cause | None = None, detail: str = "", shrunk: bool = False) -> None:
        """End a stay, and tell the router if there is a cause. Valid in every state."""
        if tenant.closed:
            return
        tenant.closed = True
        del self._tenants[tenant.request]
        self._waiting.discard(tenant)
        self._lanes.discard(tenant)
        self._close_transfers(tenant)
        self._may_admit = True
        if cause:
            self._events.append(m.Closed(tenant.request, tenant.attempt, cause, detail, shrunk))
        self._release_when_unnamed(tenant)

    def _release_when_unnamed(self, tenant: T) -> None:
        if tenant.closed and not tenant.steps:
            self.pool.release(tenant)
            self._holders.pop(tenant, None)
            self._may_admit = True

    # Transfer

    def _close_transfers(self, tenant: T) -> None:
        if tenant.intake:
            self._chores.discards += tenant.intake.abandon()
        if tenant.outlet:
            self._credit.close(tenant.outlet)
            self._senders.discard(tenant)
            tenant.outlet = None

    def _released(self, tenant: T, outlet: Outlet) -> None:
        if not tenant.samples and outlet.next == outlet.end and not outlet.open:
            self._drop(tenant)

    def _arrived(self, arrival: m.Arrived) -> None:
        tenant = self._tenants.get(arrival.piece.request)
        intake = tenant.intake if tenant else None
        if not tenant or not intake or not intake.wants(arrival.ticket, arrival.piece):
            self.counters["pieces_dropped"] += 1
            self._chores.discards.append(arrival.ticket)
        elif not arrival.intact:
            self.counters["pieces_corrupt"] += 1
            self._chores.discards.append(arrival.ticket)
            self._transfer_failed(tenant, f"a piece from {arrival.piece.source} was corrupt")
        else:
            intake.accept(arrival.ticket, arrival.piece)
            while chunk := intake.take():
                tenant.cursor = chunk.end
                self._chores.name(tenant)
                self._chores.writes.append((tenant, chunk))

    def _send(self, flight: Flight[T], tenant: T, outlet: Outlet, tokens: int) -> None:
        start, end = self._credit.issue(outlet, tokens)
        blocks = tenant.blocks[: self._blocks_for(end)]
        flight.sends.append((outlet, m.Send(tenant.request, outlet.attempt, start, end, blocks, outlet.to)))

    def _send_held_kv(self) -> None:
        while self._senders:
            tenant = self._senders.first
            outlet = tenant.outlet
            assert outlet
            tokens = min(min(outlet.end, tenant.done) - outlet.next, self.limits.chunk_tokens, self._step_tokens)
            if tokens > self._credit.available:
                return
            if tokens > 0:
                self._chores.name(tenant)
                self._send(self._chores, tenant, outlet, tokens)
            else:
                self._senders.discard(tenant)
                self._wake(tenant)

    # Steps

    def _plan_forward(self) -> Flight[T]:
        flight: Flight[T] = Flight()
        lanes = self._lanes
        self._alone_last = bool(lanes.alone) and not (self._alone_last and (lanes.streams or lanes.prompts))
        line = lanes.alone if self._alone_last else lanes.prompts
        if not self._alone_last:
            # An equal part for each stage keeps them all busy.
            rows = min(len(lanes.streams), self._step_tokens, -(-len(self._holders) // self._stages))
            for tenant in [lanes.streams.popitem(last=False)[0] for _ in range(rows)]:
                self._run(flight, tenant, 1)
        if line:
            room = min(self.limits.chunk_tokens, self._step_tokens - len(flight.works))
            budget = StepBudget(room, self.limits.attention_knee)
            while line and not (self._alone_last and flight):
                tenant = line.first
                tokens = budget.spend(tenant.cursor, tenant.unread)
                if not tokens or (not tenant.samples and tokens > self._credit.available):
                    break
                line.discard(tenant)
                lanes.tokens_read += tokens
                partial = tokens < tenant.unread
                self._run(flight, tenant, tokens)
                if partial:
                    break
        return flight

    def _run(self, flight: Flight[T], tenant: T, tokens: int) -> None:
        """The cursor moves here, as the work is issued, so that no token can be planned twice."""
        start, end = tenant.cursor, tenant.cursor + tokens
        if not self._has_room(tenant, end):
            return
        tenant.cursor = end
        scored = tenant.scores is not None and start < tenant.prompt_end
        work = m.Work(
            tenant.request,
            start,
            tenant.tokens[start:end],
            tenant.blocks[: self._blocks_for(end)],
            tenant.samples and end == len(tenant.tokens),
            tuple(tenant.tokens[start + 1 : end + 1]) if scored else (),
            tenant.scores or 0,
        )
        flight.name(tenant)
        flight.works.append((tenant, work))
        if start <= tenant.prompt_end:
            self.counters["prompt_tokens_computed"] += tokens
        if not tenant.samples:
            assert tenant.outlet and tenant.outlet.next == start
            self._send(flight, tenant, tenant.outlet, tokens)
        self._issued_work(tenant, work)

    def _land(self, flight: Flight[T], now: float) -> None:
        reply = min(flight.replies, key=lambda reply: reply.rank)
        for stage, (began, ended) in enumerate(reply.spans):
            # With lookahead, a step begins before the one ahead of it has ended.
            self._busy[stage] += max(0.0, ended - max(began, self._busy_until[stage]))
            self._busy_until[stage] = ended
        if flight.works:
            self._forwards -= 1
            self.counters["steps"] += 1
        if flight.sends:
            self.counters["kv_bytes_sent"] += sum(reply.sent_bytes for reply in flight.replies)
        if error := next((reply.error for reply in flight.replies if reply.error), None):
            self._fail(flight, error)
        else:
            self._succeed(flight, reply, now)
        for tenant in flight.named:
            tenant.steps -= 1
            self._release_when_unnamed(tenant)

    def _fail(self, flight: Flight[T], error: str) -> None:
        """Nobody knows how much of the step ran, so all that it names leave. The router sends them again."""
        self.counters["steps_failed"] += 1
        size = sum(len(work.tokens) for _, work in flight.works)
        if size > 1:
            self._step_tokens = min(self._step_tokens, size // 2)
        self._good_steps = 0
        for tenant in flight.named:
            self._drop(tenant, "step", error, shrunk=size > 1)

    def _succeed(self, flight: Flight[T], reply: m.StepDone, now: float) -> None:
        if flight.works and self._step_tokens < self._largest_step:
            self._good_steps += 1
            if self._good_steps % _GOOD_STEPS_BEFORE_GROWING == 0:
                self._step_tokens = min(2 * self._step_tokens, self._largest_step)
        for outlet, send in flight.sends:
            self._credit.sent(outlet, send.start, now + self.limits.transfer_timeout)
        for tenant, _ in flight.copies:
            if not tenant.closed:
                self._advance(tenant, tenant.prompt_end)
        for tenant, chunk in flight.writes:
            if not tenant.closed:
                self._advance(tenant, chunk.end)
                if tenant.intake and tenant.done == tenant.intake.end:
                    tenant.intake = None
                self._committed(tenant, chunk)
                self._wake(tenant)
        samples, scores = iter(reply.samples), iter(reply.scores)
        for tenant, work in flight.works:
            sample = next(samples) if work.sample else None
            scored = next(scores) if work.targets else ()
            if not tenant.closed:
                self._advance(tenant, work.start + len(work.tokens))
                self._ran(tenant, work, reply.spans, sample, scored)
