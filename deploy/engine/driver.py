"""An engine's handle on its Ray driver, a child process that runs `driver_main.py`.

Ray takes over the process that uses it. It reads its settings from the environment when it is imported, installs signal
handlers, joins one cluster at a time, and ends the process if it loses its head. So the engine's own process never
imports Ray, and no call to Ray can hold up its event loop.
"""

import asyncio
import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from baton.common.checkpoints.tokenizer import Exported
from baton.common.errors import UserError
from baton.common.release import release
from baton.deploy.config import Config
from baton.deploy.engine.channel import Actors, Channel, ClusterAccess, Output, Reply, Request
from baton.router.controls import Control
from baton.router.membership import Membership, News, Question, RouterInfo

_RELEASE = release()  # of the files as they were imported
_EXIT_SECONDS = 20.0  # for the driver to end its cluster, after which it is killed and its sweeper does that
_LOST = "The process that drives Ray for this server has ended, so no stage can be replaced; start Baton again."


class Driver:
    """It is the router's `SupervisorCalls`, wherever the supervisor runs. Make and use it on one event loop."""

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self._config = config
        self._say = say
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._has_ended = False
        # The driver and its stages import from where this process does.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.deploy.engine.driver_main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | config.hub_environment() | {"PYTHONPATH": path},
                process_group=0,  # Ctrl-C is for the engine's program, which may want to go on
            )
        self._channel = Channel(ours)
        self._sender = ThreadPoolExecutor(1, "baton-to-driver")  # a send to a frozen driver may block
        self._reader = threading.Thread(target=self._read, name="baton-from-driver", daemon=True)
        self._reader.start()

    async def close(self) -> None:
        """Returns once the driver has ended, and with it a cluster that has no name."""
        self._channel.hang_up()
        await asyncio.to_thread(self._wait_for_exit)

    def _wait_for_exit(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._channel.close()
        self._reader.join()
        self._sender.shutdown()

    # The calls of `driver_main.Driven`

    async def join(self, actors: Actors) -> ClusterAccess:
        await self._call("check_release", _RELEASE)
        access: ClusterAccess = await self._call("join", self._config, actors)
        return access

    async def failure(self) -> None:
        """Raises UserError once only a new start of Baton can help."""
        await self._call("failure")

    async def share_tokenizer(self, exported: Exported) -> None:
        await self._call("share_tokenizer", exported)

    # SupervisorCalls

    async def start(self) -> None:
        await self._call("supervise", "start")

    async def scale(self, prefill: int | None, decode: int | None) -> None:
        await self._call("supervise", "scale", prefill, decode)

    async def roll_out(self, model: str, revision: str | None, drain_timeout: float | None) -> str:
        version: str = await self._call("supervise", "roll_out", model, revision, drain_timeout)
        return version

    async def retire(self, pipeline: str) -> None:
        await self._call("supervise", "retire", pipeline)

    async def control(self, control: Control) -> str:
        message: str = await self._call("supervise", "control", control)
        return message

    async def membership(self) -> Membership:
        membership: Membership = await self._call("supervise", "membership")
        return membership

    async def check_in(self, router_info: RouterInfo) -> None:
        await self._call("supervise", "check_in", router_info)

    async def leave(self, router: int) -> None:
        await self._call("supervise", "leave", router)

    async def news(self, router: int, revision: int) -> News:
        news: News = await self._call("supervise", "news", router, revision)
        return news

    async def ask(self, router: int, question: Question) -> dict[int, Any]:
        answers: dict[int, Any] = await self._call("supervise", "ask", router, question)
        return answers

    async def answer(self, router: int, number: int, answer: object) -> None:
        await self._call("supervise", "answer", router, number, answer)

    # Carrying them

    async def _call(self, method: str, *arguments: object) -> Any:
        """If it is cancelled, the driver still carries it out."""
        if self._has_ended:
            raise UserError(_LOST)
        number = next(self._numbers)
        reply = self._waiting[number] = self._loop.create_future()
        try:
            await self._loop.run_in_executor(self._sender, self._channel.send, Request(number, method, arguments))
            return await reply
        finally:
            del self._waiting[number]
            if not reply.cancel() and not reply.cancelled():
                reply.exception()  # it came while the sending was being cancelled, and asyncio would log it

    def _read(self) -> None:
        try:
            for message in self._channel:
                match message:
                    case Reply():
                        self._on_the_loop(self._take_reply, message)
                    case Output():
                        self._show(message)
                    case logging.LogRecord():
                        logger = logging.getLogger(message.name)
                        if logger.isEnabledFor(message.levelno):
                            logger.handle(message)
        finally:
            self._on_the_loop(self._end_calls)

    def _on_the_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # the program has closed its loop, and so waits for nothing
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _show(self, output: Output) -> None:
        with suppress(OSError, ValueError):  # nobody reads this program's output any more
            if output.to == "progress":
                self._say(output.text)
            else:
                print(output.text, end="", file=getattr(sys, output.to), flush=True)

    def _take_reply(self, reply: Reply) -> None:
        waiting = self._waiting.get(reply.number)
        if waiting is None or waiting.done():
            return
        if reply.error:
            waiting.set_exception(reply.error)
        else:
            waiting.set_result(reply.result)

    def _end_calls(self) -> None:
        self._has_ended = True
        for number in self._waiting:
            self._take_reply(Reply(number, None, UserError(_LOST)))
