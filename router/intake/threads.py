"""The threads that parse, render and tokenize, so that the event loop keeps the streams flowing."""

import asyncio
import math
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

from baton.router.backend import OverloadedError
from baton.router.intake import limits
from baton.router.intake.errors import RequestError

T = TypeVar("T")

_DEADLINE = ContextVar("deadline", default=math.inf)  # of the work on this thread, in its processor time


class _OutOfTime(Exception):
    pass


def check_time() -> None:
    """For work on schemas, whose cost the size of a body does not bound."""
    if time.thread_time() > _DEADLINE.get():
        raise _OutOfTime


class _Lane:
    """Work waits at the semaphore, not in the executor, whose queue would keep the body of a client that has left."""

    def __init__(self, largest_body: int, threads: int, seconds: float) -> None:
        self.largest_body = largest_body
        self.seconds = seconds
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="front")
        self._free_threads = asyncio.Semaphore(threads)

    async def run(self, work: Callable[[bytes], T], body: bytes) -> T:
        loop = asyncio.get_running_loop()

        def free_thread(_: Future[T]) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._free_threads.release)

        await self._free_threads.acquire()
        running = self._executor.submit(_without_leftovers, work, body, self.seconds)
        running.add_done_callback(free_thread)
        return await asyncio.wrap_future(running)


def _without_leftovers(work: Callable[[bytes], T], body: bytes, seconds: float) -> T:
    """A refusal's traceback would keep all that was parsed alive until the next garbage collection."""
    _DEADLINE.set(time.thread_time() + seconds)
    try:
        return work(body)
    except (RequestError, _OutOfTime) as refusal:
        refusal.__context__ = None
        traceback.clear_frames(refusal.__traceback__)
        raise


class Threads:
    """A request waits only behind others of about its own cost: one that runs out of time starts again a lane up."""

    def __init__(self) -> None:
        self.lanes = [
            _Lane(largest_body=2**16, threads=2, seconds=0.05),
            _Lane(largest_body=2**20, threads=2, seconds=0.5),
            _Lane(largest_body=limits.BODY_BYTES, threads=1, seconds=limits.SCHEMA_SECONDS),
        ]
        self.pending = 0

    async def run(self, work: Callable[[bytes], T], body: bytes) -> T:
        """Cancelling this drops work that has not begun."""
        if self.pending >= limits.PREPARING:
            raise OverloadedError(f"{limits.PREPARING} requests are already waiting to be tokenized.")
        self.pending += 1
        try:
            for lane in self.lanes:
                if len(body) <= lane.largest_body:
                    with suppress(_OutOfTime):
                        return await lane.run(work, body)
            raise RequestError(f"The request's schemas need over {limits.SCHEMA_SECONDS} s; send simpler ones.")
        finally:
            self.pending -= 1
