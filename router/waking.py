"""A router that was paused knows the cluster as it was. Its version may be gone by now, or its outage over.

So it makes new calls wait until it has asked the supervisor. Time is that of the wall, since the dispatcher's deadlines
are, and since no other clock tells of a virtual machine's pause.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

_TICK_SECONDS = 0.5
_PAUSE_SECONDS = 2.0
_CATCH_UP_SECONDS = 5.0  # after which the supervisor is taken to be away, and the router serves on what it knew


class Waking:
    def __init__(self, changed: Callable[[], None], clock: Callable[[], float] = time.time) -> None:
        """`changed` is called when the router becomes stale, and when that is over."""
        self._changed = changed
        self._clock = clock
        self._last_tick = math.inf
        self._has_woken = asyncio.Event()
        self.is_stale = False

    def check(self) -> None:
        """Call it before acting on what the router knows: after a pause, any callback may be the first to run."""
        if self._clock() > self._last_tick + _PAUSE_SECONDS:
            self._last_tick = self._clock()
            self._has_woken.set()
            self.is_stale = True
            self._changed()

    async def tick(self) -> NoReturn:
        try:
            while True:
                self.check()
                self._last_tick = self._clock()
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            self._last_tick = math.inf

    async def recover(self, catch_up: Callable[[], Awaitable[None]]) -> NoReturn:
        while True:
            await self._has_woken.wait()
            self._has_woken.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(catch_up(), _CATCH_UP_SECONDS)
            self.check()
            self.is_stale = self._has_woken.is_set()  # again, meanwhile
            self._changed()
