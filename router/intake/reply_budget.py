"""The one bound on the memory of unsent replies.

A reply waits in two kinds of buffer: deltas that its front has not read, and JSON that it has not sent. Each
reserves room here for many tokens at a time, so a dialect's writer counts nothing and most tokens cost no call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from baton.router.backend import OverloadedError
from baton.router.intake.budget import Budget, Lease
from baton.router.intake.errors import RequestError


class ReplyLease(Lease):
    __slots__ = ()

    def reserve(self, change: int) -> None:
        """Add to what the reply holds, or refuse the reply. Giving back always succeeds."""
        total = self.size + change
        if change <= 0 or self.fits(total):
            self.add(change)
            return
        most = self.budget.largest_lease
        if total > most:
            raise RequestError(f"The reply has outgrown {most} bytes; stream it, or ask for less.", "stream")
        raise OverloadedError("The server has no room for another large reply; stream it, or try again shortly.")


_CURRENT: ContextVar[ReplyLease] = ContextVar("reply_lease")


@contextmanager
def replying(replies: Budget) -> Iterator[None]:
    """Whatever this task buffers until the end of the block is one reply."""
    lease = ReplyLease(replies)
    _CURRENT.set(lease)
    with lease:
        yield


def current_reply() -> ReplyLease:
    return _CURRENT.get()
