"""The signals that stop `baton serve`.

Their handlers only take note: an exception that lands inside the clean-up would leave processes behind.
"""

import asyncio
import signal
from typing import NoReturn

_POLL_SECONDS = 0.05


class Interrupted(Exception):
    """A signal came before the server was ready."""


class Signals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self._numbers = [signal.SIGINT, signal.SIGTERM]
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        if not under_nohup:
            self._numbers.append(signal.SIGHUP)
        for number in self._numbers:
            signal.signal(number, lambda number, _: self.received.append(number))

    def ignore(self) -> None:
        """Call it last. An exiting interpreter drops our handlers, so a late signal would change the exit status."""
        for number in self._numbers:
            signal.signal(number, signal.SIG_IGN)

    async def wait(self, count: int = 1) -> None:
        """Until that many have come."""
        while len(self.received) < count:
            await asyncio.sleep(_POLL_SECONDS)

    async def interrupt(self) -> NoReturn:
        await self.wait()
        raise Interrupted
