"""An engine on a thread of its own, so that it goes on while the program computes or blocks."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

import uvloop

from baton.common.errors import UserError
from baton.deploy.cluster.tasks import cancel, first_of
from baton.deploy.config import Config
from baton.deploy.engine.engine import open_engine
from baton.deploy.engine.pacing import requests_at_once
from baton.router.generate.service import Service

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_open: set["Background"] = set()


class Background:
    """It begins to start at once. Any thread may call it."""

    def __init__(self, config: Config) -> None:
        self.most_requests = requests_at_once(config)
        self.places = asyncio.Semaphore(self.most_requests)  # shared by all calls, on the engine's loop
        self.started: Future[Service] = _uncancellable()
        self.ended: Future[None] = _uncancellable()
        self._pid = os.getpid()
        self._maker = threading.get_ident()
        self._loop = _engine_loop(self._pid)
        self._closing = asyncio.Event()
        self._calls: set[asyncio.Task[Any]] = set()
        self._why_ended: str | None = None
        _open.add(self)
        self._living = asyncio.run_coroutine_threadsafe(self._live(config), self._loop)

    def submit(self, call: Callable[[], Coroutine[Any, Any, Result]]) -> Future[Result]:
        """Runs it on the engine's loop, until it returns, its future is cancelled, or the engine ends."""
        if os.getpid() != self._pid:
            raise RuntimeError("An LLM cannot be used in a forked process; make one there, with the spawn method.")
        return asyncio.run_coroutine_threadsafe(self._run(call), self._loop)

    def begin_to_close(self) -> None:
        if os.getpid() == self._pid:
            self._loop.call_soon_threadsafe(self._closing.set)

    def close(self) -> None:
        """Returns once its processes have ended. In a forked process, they are the parent's and stay."""
        self.begin_to_close()
        if os.getpid() == self._pid:
            self.ended.result()

    def close_as_garbage(self) -> None:
        """The collector may run on one of the engine's own threads, which must not wait for it."""
        if threading.get_ident() == self._maker:
            self.close()
        else:
            self.begin_to_close()

    # On the engine's loop

    async def _live(self, config: Config) -> None:
        try:
            await first_of(self._serve(config), self._closing.wait())
        except Exception as error:
            if self.started.done():
                log.exception("The LLM could not be closed in good order")
            self._fail_to_start(error)
        finally:
            self._fail_to_start(UserError("The LLM was closed before it had started."))
            _open.discard(self)
            self.ended.set_result(None)

    def _fail_to_start(self, cause: Exception) -> None:
        if not self.started.done():
            self.started.set_exception(RuntimeError(str(cause)) if isinstance(cause, UserError) else cause)

    async def _serve(self, config: Config) -> None:
        async with open_engine(config) as engine:
            await engine.start()
            self.started.set_result(engine.service)
            try:
                await engine.failure()
            except Exception as error:
                self._why_ended = str(error)
            finally:
                self._why_ended = self._why_ended or "The LLM is closed."
                await cancel(*self._calls)

    async def _run(self, call: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        if self._why_ended:
            raise RuntimeError(self._why_ended)
        running = asyncio.create_task(call())
        self._calls.add(running)
        try:
            return await running
        except asyncio.CancelledError:
            if self._why_ended:
                raise RuntimeError(self._why_ended) from None
            raise
        finally:
            self._calls.remove(running)


def _uncancellable() -> Future[Any]:
    """Many may wait for it, and a waiter that is cancelled must not cancel it for the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


@cache
def _engine_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for all the engines of a process, since gRPC's asyncio client logs errors if two loops use it at once."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="baton-engines", daemon=True).start()
    # Closing needs executors, which Python shuts down before `atexit` runs. This is the hook by which it does that.
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]
    return loop


def _close_all() -> None:
    for background in list(_open):
        background.close()
