"""An engine's handle on its Ray driver, a child process that runs `driver_main.py`.

Ray takes over the process that uses it. It reads its settings from the environment when it is imported, installs signal
handlers, joins one cluster at a time, and ends the process if it loses its head. So the engine's own process never
imports Ray, and no call to Ray can hold up its event loop.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from baton.common.checkpoints.tokenizer import Exported
from baton.common.errors import UserError
from baton.common.release import release
from baton.deploy.config import Config
from baton.deploy.engine.channel import Actors, ClusterAccess
from baton.deploy.engine.driver_process import DriverProcess
from baton.router.controls import Control
from baton.router.membership import Membership, News, Question, RouterInfo

_RELEASE = release()  # of the files as they were imported


class Driver:
    """It is the router's `SupervisorCalls`, wherever the supervisor runs. Make and use it on one event loop."""

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self.head_address = ""  # of Ray, once it has been joined
        self._config = config
        self._say = say
        self._saved: dict[str, bytes] = {}
        self._process = DriverProcess(config, say, self._saved)
        self._takes_calls = asyncio.Event()
        self._takes_calls.set()

    async def close(self) -> None:
        """Returns once the driver has ended, and with it a cluster that has no name."""
        await self._process.close()

    # For `watchdog.py`

    async def pulse(self) -> None:
        await self._call("pulse")

    def is_busy(self) -> bool:
        return self._process.is_busy()

    def wake(self) -> None:
        self._process.wake()

    async def replace(self) -> None:
        """Raises UserError. The calls that were under way are made again, as to a named cluster's next supervisor."""
        frozen = self._process
        self._process = DriverProcess(self._config, self._say, self._saved)
        self._takes_calls.clear()
        try:
            await asyncio.to_thread(frozen.suspend)
            await self._process.call("check_release", _RELEASE)
            self.head_address = await self._process.call("take_over", self._config, self._options, self._saved)
        except BaseException:
            await self._process.close()  # so that the calls which wait get an error
            raise
        finally:
            await asyncio.to_thread(frozen.kill)
            self._takes_calls.set()
        await self.start()

    # The calls of `driver_main.Driven`

    async def join(self, actors: Actors) -> ClusterAccess:
        await self._call("check_release", _RELEASE)
        access: ClusterAccess = await self._call("join", self._config, actors)
        self.head_address, self._options = access.head_address, access.options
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

    async def _call(self, method: str, *arguments: object) -> Any:
        """If it is cancelled, the driver still carries it out."""
        while True:
            await self._takes_calls.wait()
            process = self._process
            try:
                return await process.call(method, *arguments)
            except UserError:
                if process is self._process:
                    raise
