"""Where flow control meets the sequences: what to borrow for, and who is affected when a link blocks or fails."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic

from baton.common import messages as m
from baton.common.scheduler.exports import Export
from baton.common.scheduler.inflight import InflightStep
from baton.common.scheduler.lender import Account, Lender
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.links import Link, Links, Mail
from baton.common.scheduler.sequence import S

_BLOCKED_SECONDS = 0.1  # a shorter wait for a loan is an ordinary round trip, and is not reported


class FlowControl(Generic[S]):
    """Closing a link or a loan is work for the stages, so it goes into a step, and takes effect when that returns."""

    def __init__(
        self, layout: m.Layout, limits: Limits, sequences: Mapping[int, S], counters: Counter[str], kind: str
    ) -> None:
        self.mail: Mail = []
        self.links = Links(layout, limits, self.mail, counters)
        self.lender = Lender(layout, limits, self.mail)
        self._limits = limits
        self._sequences = sequences
        self._counters = counters
        self._kind = kind  # what the counters call this role's chunks

    @property
    def idle(self) -> bool:
        """Whether nothing can happen here just because time passes."""
        return not (self.links.open or self.lender.accounts)

    # Sending

    def claim_rows(self, sequence: S, tokens: int) -> int:
        """How many of that many tokens the sequence's link can take now."""
        assert sequence.sender
        return self.links.claim(sequence.sender.link, tokens, self._limits.paging.token_bytes)

    def send_rows(self, step: InflightStep[S], sequence: S, tokens: int) -> None:
        """Have the step send the next tokens that the sequence owes, which it has claimed."""
        sender = sequence.sender
        assert sender
        start, end = sender.next, sender.next + tokens
        sender.next = end
        nbytes = tokens * self._limits.paging.token_bytes
        self._send(step, sequence, (start, end), sequence.tables.chunk(start, end), nbytes, is_point=False)

    def send_point(self, step: InflightStep[S], sequence: S) -> bool:
        """Have the step send the resume point at the sequence's cursor, if its link can take that now."""
        sender = sequence.sender
        assert sender and sender.owes_point_at(sequence.cursor) and sender.next >= sequence.cursor
        points = sender.last_point, sequence.cursor
        nbytes = self._limits.paging.point_bytes(*points)
        if not self.links.claim(sender.link, 1, nbytes):
            sender.link.awaited = sender.link.awaited or nbytes
            return False
        sender.last_point = sender.points.pop(0)
        self._send(step, sequence, points, sequence.tables.point(*points), nbytes, is_point=True)
        return True

    def _send(
        self,
        step: InflightStep[S],
        sequence: S,
        tokens: m.Range,
        extents: tuple[m.Extent, ...],
        nbytes: int,
        *,
        is_point: bool,
    ) -> None:
        sender = sequence.sender
        assert sender and sender.link.loan is not None
        kind = "chunks" if isinstance(sequence, Export) else self._kind  # as their receiver counts them
        chunk = self.links.issue(sender.link, nbytes, "resume_points" if is_point else kind)
        send = m.Send(
            request=sequence.request,
            attempt=sender.attempt,
            start=tokens[0],
            end=tokens[1],
            is_point=is_point,
            extents=extents,
            to=sender.link.to,
            loan=sender.link.loan,
            offset=chunk.offset,
            nbytes=nbytes,
        )
        if not step.works:
            step.reference(sequence)
        step.sends.append((chunk, send))

    def send_owed(self, step: InflightStep[S], owing: Iterable[S], largest: int) -> list[S]:
        """What is already in the pool needs no forward step. Returns the sequences that now owe none of it."""
        for link in self.links.open.values():
            link.awaited = 0
        return [sequence for sequence in owing if self._send_owed(step, sequence, largest)]

    def _send_owed(self, step: InflightStep[S], sequence: S, largest: int) -> bool:
        sender = sequence.sender
        assert sender
        while unsent := sender.unsent_before(sequence.rows_end):
            if not (tokens := self.claim_rows(sequence, min(unsent, largest))):
                return False
            self.send_rows(step, sequence, tokens)
        return not sender.owes_point_at(sequence.cursor) or self.send_point(step, sequence)

    # Closing. Each method returns an event for each sequence whose transfer has failed.

    def take_borrow(self, borrow: m.Borrow, step: InflightStep[S], now: float) -> list[m.Closed]:
        ended = self.lender.take_borrow(borrow, now)
        return self._close_loan(ended, step) if ended else []

    def forget(self, peer: m.Layout, step: InflightStep[S]) -> list[m.Closed]:
        failed = []
        if link := self.links.open.get(peer):
            failed += self._close_link(link, step, f"{peer.pipeline} is gone")
        if account := self.lender.forget(peer):
            failed += self._close_loan(account, step)
        return failed

    def close_expired(self, step: InflightStep[S], now: float) -> list[m.Closed]:
        failed = []
        for link in list(self.links.open.values()):
            if link.revoked:
                failed += self._close_link(link, step, f"{link.to.pipeline} took its loan back")
            elif detail := self.links.check_deadlines(link, now):
                self._counters["transfer_timeouts"] += 1
                failed += self._close_link(link, step, detail, unreachable=True)
        for account in self.lender.expired(now):
            failed += self._close_loan(account, step)
        return failed

    def _close_link(self, link: Link, step: InflightStep[S], detail: str, unreachable: bool = False) -> list[m.Closed]:
        self.links.begin_close(link)
        step.closed_links.append(link)
        sequences = [self._sequences[request] for request in sorted(link.requests)]
        return [m.Closed(each.request, each.attempt, "transfer", detail, unreachable=unreachable) for each in sequences]

    def _close_loan(self, account: Account, step: InflightStep[S]) -> list[m.Closed]:
        self.lender.begin_close(account)
        step.closed_loans.append(account)
        step.open_loans = self.lender.open_loans()
        detail = f"the link from {account.borrower.pipeline} was closed"
        return [
            m.Closed(sequence.request, sequence.attempt, "transfer", detail)
            for sequence in self._sequences.values()
            if sequence.receiver and sequence.receiver.has_pieces_of(account.number)
        ]

    def step_returned(self, step: InflightStep[S], now: float) -> None:
        """Whether or not it failed: the stages keep their books either way."""
        for chunk, _ in step.sends:
            chunk.deadline = now + self._limits.transfer_timeout
        for ticket in step.discards:
            self.lender.note_departure(ticket)
        for _, _, written in step.writes:
            for ticket in written.tickets:
                self.lender.note_departure(ticket)
        for link in step.closed_links:
            self.links.finish_close(link)
        for account in step.closed_loans:
            self.lender.finish_close(account)

    # Borrowing

    def borrow(self, owing: Iterable[S], runnable: Iterable[S], now: float) -> None:
        """Ask for the KV that is ready to go, and for what the next step will compute.

        To ask for more would tie up staging that other senders could use. A blocked link may never get its loan, so
        the sequences behind it ask for that step too.
        """
        limits, paging = self._limits, self._limits.paging
        demand: defaultdict[Link, int] = defaultdict(int)
        room = limits.chunk_tokens
        for sequence in runnable:
            if not (room and sequence.sender):
                break
            link = sequence.sender.link
            if link.blocked:
                nbytes = sequence.sender.bytes_before(sequence.cursor + sequence.unread, paging)
                demand[link] = min(demand[link] + nbytes, limits.chunk_bytes)
            else:
                tokens = min(sequence.unread, room)
                demand[link] += sequence.sender.bytes_before(sequence.cursor + tokens, paging)
                room -= tokens
        for sequence in owing:
            assert sequence.sender
            link = sequence.sender.link
            most = max(limits.sending_bytes // 2 - link.in_flight, limits.chunk_bytes)
            demand[link] = min(demand[link] + sequence.sender.bytes_before(sequence.rows_end, paging), most)
        self.links.ask(demand, now)

    def changed_waits(self, now: float) -> Iterator[tuple[S, m.WaitCause]]:
        """The sequences whose link has become blocked, or is blocked no longer, each with what it now waits for."""
        for link in self.links.open.values():
            if not link.blocked:
                link.blocked_since = None
            elif link.blocked_since is None:
                link.blocked_since = now
            blocked = link.blocked_since is not None and now >= link.blocked_since + _BLOCKED_SECONDS
            if blocked == link.reported_blocked:
                continue
            link.reported_blocked = blocked
            for request in sorted(link.requests):
                sequence = self._sequences[request]
                assert sequence.sender
                if blocked and not sequence.sender.has_sent_all:
                    yield sequence, "link"
                elif sequence.waits_for == "link":
                    yield sequence, "prefill"
