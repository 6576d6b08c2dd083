"""The receiving end of flow control. It lends this pipeline's staging to any number of senders: see `links.py`.

One loan covers all the shards at once, and a sender spends it on whole chunks, in order. So all the pieces of a chunk
have room, and so have those of the chunks before it. Staging therefore always drains.

While staging is plentiful, each link keeps one chunk of loan in hand, which saves a new prompt a round trip.
When it is short, those are recalled.
"""

from dataclasses import dataclass, field

from baton.common import messages as m
from baton.common.scheduler.ledger import all_cells, cells
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.links import Mail, is_fair_share
from baton.common.scheduler.pool import AuditError

_LEASE = 2
"""A sender that is silent for this many transfer timeouts loses its loan."""


@dataclass(slots=True)
class _Delivery:
    """The pieces of one chunk, whether its request still wants them or not."""

    nbytes: int
    missing: list[int]  # for each shard, the cells that have not arrived
    staged: int = 0  # pieces that are still in staging


@dataclass(slots=True, eq=False)
class Account:
    number: int
    borrower: m.Layout
    link: int
    last_heard: float
    wanted: int = 0
    least: int = 0
    lent: int = 0
    returned: int = 0
    repaid: int = 0
    last_served: int = 0
    owed_an_answer: bool = False
    deliveries: dict[int, _Delivery] = field(default_factory=dict)  # by offset

    @property
    def held(self) -> int:
        return self.lent - self.returned - self.repaid


class Lender:
    def __init__(self, layout: m.Layout, limits: Limits, mail: Mail) -> None:
        self.accounts: dict[int, Account] = {}  # by number
        self._closing: list[Account] = []  # what they hold counts until every shard has dropped their pieces
        self._account_of: dict[m.Layout, Account] = {}
        self._gone: dict[str, m.Layout] = {}  # by name, the last epoch that is known to have ended
        self._staged: dict[m.Ticket, tuple[Account, _Delivery]] = {}
        self._free = limits.staging_bytes
        self._scarce = False
        self._changed = False
        self._layout = layout
        self._limits = limits
        self._mail = mail
        self._last_number = 0
        self._loans_made = 0

    # From the senders

    def take_borrow(self, borrow: m.Borrow, now: float) -> Account | None:
        """Returns an account that this message has ended, for the caller to close."""
        is_from_the_dead = self._gone.get(borrow.borrower.pipeline) == borrow.borrower
        if borrow.lender != self._layout.identity or is_from_the_dead:
            return None
        account = self._account_of.get(borrow.borrower)
        if account and borrow.link < account.link:
            return None
        replaced = None
        if account is None or borrow.link > account.link:
            replaced = account
            account = self._open(borrow, now) if borrow.loan is None and not borrow.ended else None
        if account and borrow.loan in (None, account.number):
            self._update(account, borrow, now)
            return account if borrow.ended else replaced
        if borrow.loan is not None and not borrow.ended:
            revocation = m.Loan(borrow.borrower.identity, borrow.link, borrow.loan, revoked=True)
            self._mail.append((borrow.borrower.shards[0], revocation))
        return replaced

    def _open(self, borrow: m.Borrow, now: float) -> Account:
        self._last_number += 1
        account = Account(self._last_number, borrow.borrower, borrow.link, last_heard=now)
        self.accounts[account.number] = self._account_of[borrow.borrower] = account
        return account

    def _update(self, account: Account, borrow: m.Borrow, now: float) -> None:
        account.last_heard = now
        if borrow.wanted >= account.wanted:
            account.wanted, account.least = borrow.wanted, borrow.least
        if borrow.returned > account.returned:
            self._free += borrow.returned - account.returned
            account.returned = borrow.returned
        account.owed_an_answer = self._changed = True

    # From the shards

    def note_arrival(self, ticket: m.Ticket, piece: m.Piece) -> bool:
        """False if the piece's loan is closed, or its chunk is already repaid."""
        account = self.accounts.get(piece.loan)
        if account is None or piece.offset < account.repaid:
            return False
        shards = self._layout.shards
        if piece.offset not in account.deliveries:
            account.deliveries[piece.offset] = _Delivery(piece.nbytes, all_cells(shards))
        delivery = account.deliveries[piece.offset]
        delivery.missing[ticket.shard] &= ~cells(shards[ticket.shard], piece.layers, piece.heads)
        delivery.staged += 1
        self._staged[ticket] = account, delivery
        return True

    def note_departure(self, ticket: m.Ticket) -> None:
        """A step has written or discarded the piece. Chunks are repaid in order, so a lost piece stops the link."""
        if ticket not in self._staged:
            return
        account, delivery = self._staged.pop(ticket)
        delivery.staged -= 1
        while (oldest := account.deliveries.get(account.repaid)) and not oldest.staged and not any(oldest.missing):
            del account.deliveries[account.repaid]
            account.repaid += oldest.nbytes
            self._free += oldest.nbytes
            account.owed_an_answer = self._changed = True

    # Lending

    def lend(self) -> None:
        """Hand out what is free, and tell each sender whose account has changed."""
        if not self._changed:
            return
        self._changed = False
        self._meet_demand()
        scarce = any(account.wanted > account.lent for account in self.accounts.values())
        for account in self.accounts.values():
            if not scarce:
                self._lend_a_spare_chunk(account)
            recalled = scarce and not self._scarce and account.held > 0  # the sender gives back what it does not need
            if account.owed_an_answer or recalled:
                account.owed_an_answer = False
                loan = m.Loan(
                    account.borrower.identity, account.link, account.number, account.lent, account.repaid, scarce
                )
                self._mail.append((account.borrower.shards[0], loan))
        self._scarce = scarce

    def _meet_demand(self) -> None:
        """A chunk or a resume point at a time, to the link that holds least. Among equals, they take turns."""
        asking = [account for account in self.accounts.values() if account.wanted > account.lent]
        while asking:
            account = min(asking, key=lambda account: (account.held, account.last_served))
            nbytes = max(min(account.wanted - account.lent, self._limits.chunk_bytes), account.least)
            if nbytes > self._free:
                return
            is_fair = is_fair_share(account.held, nbytes, self._free)
            if is_fair:
                self._lend(account, nbytes)
            if not is_fair or account.wanted <= account.lent:
                asking.remove(account)

    def _lend_a_spare_chunk(self, account: Account) -> None:
        nbytes = account.wanted + self._limits.chunk_bytes - account.lent
        if nbytes > 0 and 2 * (self._free - nbytes) >= self._limits.staging_bytes:
            self._lend(account, nbytes)

    def _lend(self, account: Account, nbytes: int) -> None:
        self._loans_made += 1
        self._free -= nbytes
        account.lent += nbytes
        account.last_served = self._loans_made
        account.owed_an_answer = True

    # Closing

    def forget(self, borrower: m.Layout) -> Account | None:
        """It is gone, and a message of its that is still on the way gets no loan. Returns the account to close."""
        self._gone[borrower.pipeline] = borrower
        return self._account_of.get(borrower)

    def expired(self, now: float) -> list[Account]:
        silent_since = now - _LEASE * self._limits.transfer_timeout
        return [account for account in self.accounts.values() if account.last_heard <= silent_since]

    def begin_close(self, account: Account) -> None:
        del self.accounts[account.number]
        if self._account_of[account.borrower] is account:
            del self._account_of[account.borrower]
        self._closing.append(account)

    def open_loans(self) -> m.OpenLoans:
        return m.OpenLoans(frozenset(self.accounts), self._last_number)

    def finish_close(self, account: Account) -> None:
        """Every shard has dropped the loan's pieces, and refuses any more."""
        self._closing.remove(account)
        self._free += account.held
        account.deliveries.clear()
        self._changed = True

    def audit(self) -> None:
        held = sum(account.held for account in (*self.accounts.values(), *self._closing))
        budget = self._limits.staging_bytes
        if self._free < 0 or self._free + held != budget:
            raise AuditError(f"{self._free} bytes of free staging + {held} lent are not {budget}")
