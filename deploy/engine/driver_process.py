"""One Ray driver as a child process, and the carrying of calls to it."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from baton.common.errors import UserError
from baton.deploy.cluster.deadman import is_busy
from baton.deploy.config import Config
from baton.deploy.engine.channel import Channel, Message, Output, Reply, Request, Saved

_EXIT_SECONDS = 20.0  # for the driver to end its cluster, after which it is killed and its sweeper does that
_LOST = "The process that drives Ray for this server has ended, so no stage can be replaced; start Baton again."


class DriverProcess:
    def __init__(self, config: Config, say: Callable[[str], None], saved: dict[str, bytes]) -> None:
        """`saved` gets what the driver leaves for a successor."""
        self._saved = saved
        self._say = say
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._has_ended = False
        self._is_relaying = False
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
        self.wake()
        await asyncio.to_thread(self._wait_for_exit)

    def _wait_for_exit(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()

    def is_busy(self) -> bool:
        """Or else its replies wait behind output that this program's terminal or pipe does not take."""
        return self._is_relaying or is_busy(self._process.pid)

    def wake(self) -> None:
        """It does nothing to a process that runs."""
        self._process.send_signal(signal.SIGCONT)

    def suspend(self) -> None:
        """For good: its calls end, and it saves nothing more. What it holds open stays open until `kill`."""
        self._has_ended = True
        self._process.send_signal(signal.SIGSTOP)
        self._close_channel()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_channel()

    def _close_channel(self) -> None:
        self._channel.close()
        self._reader.join()
        self._sender.shutdown()

    async def call(self, method: str, *arguments: object) -> Any:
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
                self._is_relaying = True
                self._relay(message)
                self._is_relaying = False
        finally:
            self._on_the_loop(self._end_calls)

    def _relay(self, message: Message) -> None:
        match message:
            case Reply():
                self._on_the_loop(self._take_reply, message)
            case Saved(name, None):
                self._saved.pop(name, None)
            case Saved(name, bytes(data)):
                self._saved[name] = data
            case Output():
                self._show(message)
            case logging.LogRecord():
                logger = logging.getLogger(message.name)
                if logger.isEnabledFor(message.levelno):
                    logger.handle(message)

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
