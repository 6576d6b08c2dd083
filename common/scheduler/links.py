"""The sending end of flow control. A link carries KV from this pipeline to one other, which lends it staging.

    sender                                   receiver (`lender.py`)
    Borrow(wanted, returned) --------------> lends from its staging budget
    issues chunks within `lent` <----------- Loan(lent, repaid)
    pieces name their loan and offset -----> repays a chunk once all its pieces have left staging

All amounts are bytes of the whole model's state. A shard plans for its largest part of any kind of chunk, so one number
reserves room on all of them. Amounts count from the start of the link and only rise, so a message that is repeated,
late or lost does no harm.

A chunk counts against the sender's own budget from its issue until it is repaid, whatever becomes of its request.
The only other way out is to close the link, which drops what its sockets still hold.
"""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from baton.common import messages as m
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.pool import AuditError

Mail = list[tuple[m.Shard, m.Borrow | m.Loan]]

# As parts of the transfer timeout:
HEARTBEAT = 1 / 8  # a link in use repeats its Borrow, and the receiver answers each one
_IDLE = 1 / 2  # an unused link ends, well before the receiver would give up on it


def is_fair_share(held: int, more: int, free: int) -> bool:
    """Whether a link that holds part of a budget may take more.

    Beyond its first chunk, it must leave as much free as it holds. So a link that is stuck holds at most half of the
    budget, the next one a quarter, and so on.
    """
    return more <= free and (held == 0 or held + more <= free - more)


@dataclass(slots=True)
class OpenChunk:
    """Issued and not yet repaid."""

    offset: int  # the link's `spent` before it
    nbytes: int
    kind: str  # what the counters call it
    deadline: float = inf  # runs from when its step has returned


@dataclass(slots=True, eq=False)
class Link:
    number: int
    to: m.Layout
    requests: set[int] = field(default_factory=set)  # those that use it
    loan: int | None = None  # the receiver's number for it
    wanted: int = 0
    lent: int = 0
    spent: int = 0
    returned: int = 0  # unspent
    repaid: int = 0
    chunks: deque[OpenChunk] = field(default_factory=deque)
    awaited: int = 0  # the size of a resume point that waits for room. Nothing passes it, or it might wait for long.
    least: int = 0  # as last told to the receiver
    scarce: bool = False  # the receiver has less staging than its senders want
    revoked: bool = False  # the receiver has closed the loan
    blocked: bool = False  # a chunk could not be issued, and nothing has changed since
    blocked_since: float | None = None
    reported_blocked: bool = False  # to the router
    last_heard: float | None = None  # None until `check_deadlines` first sees the link
    last_asked: float = -inf
    last_used: float = -inf

    @property
    def available(self) -> int:
        return self.lent - self.spent - self.returned

    @property
    def in_flight(self) -> int:
        return self.spent - self.repaid

    @property
    def in_use(self) -> bool:
        return bool(self.requests or self.chunks)


class Links:
    def __init__(self, layout: m.Layout, limits: Limits, mail: Mail, counters: Counter[str]) -> None:
        self.open: dict[m.Layout, Link] = {}
        self.has_unblocked = False  # a link, since the scheduler last looked: those that wait for it may be admitted
        self._closing: list[Link] = []  # their bytes count until the step that closes their sockets has returned
        self._free = limits.sending_bytes
        self._layout = layout
        self._limits = limits
        self._mail = mail
        self._counters = counters
        self._last_number = 0

    def join(self, request: int, to: m.Layout) -> Link:
        if to not in self.open:
            self._last_number += 1
            self.open[to] = Link(self._last_number, to)
        self.open[to].requests.add(request)
        return self.open[to]

    def leave(self, request: int, link: Link) -> None:
        link.requests.discard(request)
        link.blocked = False

    # Chunks

    def claim(self, link: Link, count: int, nbytes: int) -> int:
        """How many of `count` tokens, or points, of `nbytes` each may be issued now. 0 marks the link as blocked."""
        if link.scarce and not link.chunks:
            # No more may come until this part of a loan is spent. Were all senders to wait, they would deadlock.
            count = min(count, link.available // nbytes)
        size = count * nbytes
        if 0 < size <= link.available and not link.awaited and is_fair_share(link.in_flight, size, self._free):
            return count
        link.blocked = True
        return 0

    def issue(self, link: Link, nbytes: int, kind: str) -> OpenChunk:
        """`kind` is what the counters call it."""
        chunk = OpenChunk(link.spent, nbytes, kind)
        link.chunks.append(chunk)
        link.spent += nbytes
        self.has_unblocked |= link.blocked
        link.blocked = False
        self._free -= nbytes
        self._counters[f"{chunk.kind}_issued"] += 1
        return chunk

    def take_loan(self, loan: m.Loan, now: float) -> None:
        link = next((link for link in self.open.values() if link.number == loan.link), None)
        if link is None or loan.borrower != self._layout.identity or link.loan not in (None, loan.number):
            return
        link.loan = loan.number
        link.last_heard = now
        link.scarce = loan.scarce
        link.revoked |= loan.revoked
        if loan.lent > link.lent or loan.repaid > link.repaid:
            link.blocked = False
        link.lent = max(link.lent, loan.lent)
        self._release(link, loan.repaid)

    def _release(self, link: Link, until: int) -> None:
        while link.repaid < until:
            chunk = link.chunks.popleft()
            link.repaid += chunk.nbytes
            self._free += chunk.nbytes
            self._counters[f"{chunk.kind}_released"] += 1

    # Asking

    def ask(self, demand: Mapping[Link, int], now: float) -> None:
        """`demand` is what each link is about to send. Ask for what it lacks, and give back what it does not need."""
        closing = {link.to.pipeline for link in self._closing}
        for link in list(self.open.values()):
            if link.to.pipeline in closing:
                continue  # the message would be dropped with the old link's queue
            if link.in_use:
                link.last_used = now
                self._borrow(link, demand.get(link, 0), now)
            elif now < link.last_used + _IDLE * self._limits.transfer_timeout:
                self._borrow(link, 0, now)
            else:
                del self.open[link.to]
                self._post(link, ended=True)

    def _borrow(self, link: Link, demand: int, now: float) -> None:
        told = link.wanted, link.returned, link.least
        link.least = max(link.awaited, self._limits.paging.token_bytes)
        demand = max(demand, link.awaited)
        if not link.scarce:
            keep = demand + self._limits.chunk_bytes  # a spare chunk saves the next prompt a round trip
        elif link.available < link.least:
            keep = 0  # senders that each sat on a part of what they need would deadlock
        else:
            keep = demand
        link.returned += max(0, link.available - keep)
        link.wanted = max(link.wanted, link.spent + link.returned + demand)
        heartbeat_due = link.in_use and now >= link.last_asked + HEARTBEAT * self._limits.transfer_timeout
        if heartbeat_due or (link.wanted, link.returned, link.least) != told:
            link.last_asked = now
            self._post(link, ended=False)

    def _post(self, link: Link, ended: bool) -> None:
        borrow = m.Borrow(
            borrower=self._layout,
            lender=link.to.identity,
            link=link.number,
            loan=link.loan,
            wanted=link.wanted,
            returned=link.returned,
            least=link.least,
            ended=ended,
        )
        self._mail.append((link.to.shards[0], borrow))

    # Closing

    def check_deadlines(self, link: Link, now: float) -> str | None:
        """Returns what the receiver has failed to do in time, if anything. It owes an unused link nothing."""
        if link.last_heard is None or not link.in_use:
            link.last_heard = now
        if link.chunks and now >= link.chunks[0].deadline:
            return f"{link.to.pipeline} did not commit a chunk in time"
        if now >= link.last_heard + self._limits.transfer_timeout:
            return f"{link.to.pipeline} does not answer {self._layout.pipeline}"
        return None

    def begin_close(self, link: Link) -> None:
        del self.open[link.to]
        self._closing.append(link)

    def finish_close(self, link: Link) -> None:
        """Every shard has dropped what it had queued for the link."""
        self._closing.remove(link)
        self._release(link, link.spent)

    def audit(self) -> None:
        in_flight = sum(chunk.nbytes for link in (*self.open.values(), *self._closing) for chunk in link.chunks)
        budget = self._limits.sending_bytes
        if self._free < 0 or self._free + in_flight != budget:
            raise AuditError(f"{self._free} bytes free to send + {in_flight} in open chunks are not {budget}")
