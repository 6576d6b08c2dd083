"""The process that uses Ray on an engine's behalf. It ends when the engine hangs up or dies, and cleans up first.

All that it logs or prints goes to the engine, and appears as the output of the engine's program.
"""

import asyncio
import io
import logging
import os
import socket
import sys
import threading
import traceback
from contextlib import ExitStack
from logging.handlers import QueueHandler
from typing import Any, Literal, NoReturn, TextIO

from baton.common.checkpoints.tokenizer import Exported
from baton.common.errors import UserError
from baton.common.options import ResolvedOptions
from baton.common.release import release
from baton.deploy.cluster.ray_session import head_address, own_node_lost
from baton.deploy.cluster.tasks import cancel, first_of
from baton.deploy.config import Config
from baton.deploy.engine.channel import Actors, Channel, ClusterAccess, Output, Reply, Request
from baton.deploy.engine.joining import Joining, SupervisorHandle
from baton.router.membership import StoppedError


class Driven:
    """Carries out an engine's requests. `driver.py` calls its methods by name."""

    def __init__(self, channel: Channel, stack: ExitStack) -> None:
        self._channel = channel
        self._stack = stack
        self._supervisor: SupervisorHandle | None = None
        # The main thread takes this for good once there is something to clean up. Until then, a hang-up ends the
        # process at once, in a download too.
        self._needs_clean_up = threading.RLock()

    async def check_release(self, of_engine: str) -> None:
        if release() != of_engine:
            raise UserError(f"This program imported Baton {of_engine}, but its files are now {release()}; restart it.")

    async def pulse(self) -> None:
        """That it answers shows that the event loop runs."""

    async def join(self, config: Config, actors: Actors) -> ClusterAccess:
        access, self._supervisor = await self._joining(config).join(actors)
        self._needs_clean_up.acquire()
        return access

    async def take_over(self, config: Config, options: ResolvedOptions, saved: dict[str, bytes]) -> str:
        """In place of `join`, after a driver that froze. Returns the address of Ray's head."""
        self._supervisor = self._joining(config).take_over(options, saved)
        self._needs_clean_up.acquire()
        return head_address()

    def _joining(self, config: Config) -> Joining:
        logging.getLogger("baton").setLevel(config.log_level.upper())
        return Joining(config, self._stack, self._say, self._channel.send, self._needs_clean_up.acquire)

    async def supervise(self, method: str, *arguments: object) -> Any:
        assert self._supervisor
        return await self._supervisor.call(method, *arguments)

    async def share_tokenizer(self, exported: Exported) -> None:
        assert self._supervisor
        self._supervisor.share_tokenizer(exported)

    async def failure(self) -> NoReturn:
        async def node_lost() -> str:
            await own_node_lost()
            return "The Ray node of this host has died, so no stage can start any more; start Baton again."

        assert self._supervisor
        raise UserError(await first_of(node_lost(), self._supervisor.gave_up()))

    async def run(self) -> None:
        loop, hung_up = asyncio.get_running_loop(), asyncio.Event()
        answering: set[asyncio.Task[None]] = set()

        def begin(request: Request) -> None:
            task = asyncio.create_task(self._answer(request))
            answering.add(task)
            task.add_done_callback(answering.discard)

        def read() -> None:
            try:
                for request in self._channel:
                    assert isinstance(request, Request)
                    loop.call_soon_threadsafe(begin, request)
            except Exception:  # such as an actor class that cannot be imported
                traceback.print_exc()
            if self._needs_clean_up.acquire(blocking=False):
                os._exit(0)
            loop.call_soon_threadsafe(hung_up.set)

        threading.Thread(target=read, daemon=True).start()
        await hung_up.wait()
        await cancel(*answering)
        if self._supervisor:
            await self._supervisor.close()

    async def _answer(self, request: Request) -> None:
        """Errors travel as types that the engine can unpickle without importing Ray."""
        try:
            result = await getattr(self, request.method)(*request.arguments)
            self._channel.send(Reply(request.number, result, None))
        except UserError as error:
            kind = StoppedError if isinstance(error, StoppedError) else UserError
            self._channel.send(Reply(request.number, None, kind(*error.args)))
        except Exception:
            self._channel.send(
                Reply(request.number, None, RuntimeError(f"In the Ray driver:\n{traceback.format_exc()}"))
            )

    def _say(self, line: str) -> None:
        self._channel.send(Output("progress", line))


class _RelayedLog(QueueHandler):
    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(record)


class _RelayedStream(io.BufferedIOBase):
    """It keeps the real stream's descriptor, by which a progress bar learns the terminal's width."""

    def __init__(self, channel: Channel, to: Literal["stdout", "stderr"]) -> None:
        self._channel = channel
        self._to = to
        self._real: TextIO = getattr(sys, to)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._real.fileno()

    def isatty(self) -> bool:
        return self._real.isatty()

    def write(self, data: Any) -> int:
        self._channel.send(Output(self._to, data.decode(self._real.encoding, "replace")))
        return len(data)

    def as_text(self) -> TextIO:
        """It sends whole lines, so that the engine's own do not land inside them."""
        return io.TextIOWrapper(self, self._real.encoding, "backslashreplace", line_buffering=True)  # type: ignore[type-var]


def main() -> None:
    end = socket.socket(fileno=int(sys.argv[1]))
    end.set_inheritable(False)  # or Ray's processes would keep the engine from noticing this one's death
    channel = Channel(end)
    sys.stdout, sys.stderr = _RelayedStream(channel, "stdout").as_text(), _RelayedStream(channel, "stderr").as_text()
    logging.getLogger().addHandler(_RelayedLog(channel))
    with ExitStack() as stack:
        asyncio.run(Driven(channel, stack).run())


if __name__ == "__main__":
    main()
