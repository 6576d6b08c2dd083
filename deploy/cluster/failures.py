"""Says why pipelines cannot be replaced, and decides when the server gives up."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from baton.common.errors import UserError
from baton.common.messages import Role
from baton.common.runtime.clock import running_time
from baton.deploy.cluster.shares import NoRoomError
from baton.deploy.cluster.state import State
from baton.router.membership import PipelineInfo

log = logging.getLogger(__name__)


@dataclass
class _Failing:
    """A pipeline that has failed for another cause than room, and has not been ready since."""

    info: PipelineInfo
    since: float  # moved later by each wait that ends in a lack of room
    last_noted: float
    lacks_room: bool = False


class ReplacementFailures:
    def __init__(self, state: State, timeout: float, clock: Callable[[], float] = running_time) -> None:
        self.fatal: str | None = None  # why the server has given up
        self._state = state
        self._timeout = timeout
        self._clock = clock
        self._failing: dict[str, _Failing] = {}
        self._gave_up = asyncio.Event()

    def note(self, info: PipelineInfo, error: Exception) -> None:
        """The server gives up only here, so a replacement that is loading well is never cut short."""
        if isinstance(error, UserError):
            problem = f"{info.id} cannot be replaced: {error}"
            log.error("%s", problem)
        else:
            problem = f"{info.id} cannot be replaced: {type(error).__name__} in the router; see its log."
            log.error("%s", problem, exc_info=error)
        info.problem = problem
        now, lacks_room = self._clock(), isinstance(error, NoRoomError)
        if lacks_room and info.id not in self._failing:
            return
        failing = self._failing.setdefault(info.id, _Failing(info, since=now, last_noted=now))
        if lacks_room:
            failing.since += now - failing.last_noted
        failing.last_noted, failing.lacks_room = now, lacks_room
        if self._is_essential(info.role) and self._all_have_failed_for_too_long(info.role):
            self.fatal = f"Giving up after --replacement-timeout ({self._timeout:g} s). {problem}"
            self._gave_up.set()

    def found_room(self, info: PipelineInfo) -> None:
        """If only room was lacking, nothing is wrong any more, however long the load takes."""
        failing = self._failing.get(info.id)
        if failing is None or failing.lacks_room:
            info.problem = None

    def clear(self, info: PipelineInfo) -> None:
        """The pipeline is ready, or has new files to try."""
        info.problem = None
        self._failing.pop(info.id, None)

    def forget_removed(self) -> None:
        """Another pipeline may take the name of one, and must not take over its count."""
        infos = self._state.pipeline_infos
        self._failing = {name: each for name, each in self._failing.items() if infos.get(name) is each.info}

    async def gave_up(self) -> str:
        while self.fatal is None:
            await self._gave_up.wait()
        return self.fatal

    def _is_essential(self, role: Role) -> bool:
        """Without prefill, decode reads the prompts itself, unless it has been told never to."""
        return role == "decode" or not self._state.options.local_prefill_tokens

    def _all_have_failed_for_too_long(self, role: Role) -> bool:
        now = self._clock()
        pipelines = [self._failing.get(each.id) for each in self._state.pipeline_infos.values() if each.role == role]
        return all(failing and not failing.lacks_room and now - failing.since >= self._timeout for failing in pipelines)
