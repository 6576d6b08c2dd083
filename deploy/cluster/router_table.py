"""The supervisor's side of membership: which routers there are, what each has heard, and what each still needs."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from baton.common.errors import UserError
from baton.common.runtime.clock import running_time
from baton.common.transfer.control import MAX_ROUTERS
from baton.deploy.cluster.state import State
from baton.router.dispatch.retry import next_turn
from baton.router.membership import News, Question, RouterInfo

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 2.0
_NEWS_SECONDS = 5.0
_POLL_SECONDS = 1.0
_MOST_LOG_LINES = 256  # that wait for one router


@dataclass
class _Router:
    last_heard: float
    info: RouterInfo | None = None
    questions: dict[int, Question] = field(default_factory=dict)
    log_lines: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=_MOST_LOG_LINES))


class RouterTable:
    def __init__(self, state: State, save: Callable[[State], None], clock: Callable[[], float] = running_time) -> None:
        self._state = state
        self._save = save
        self._clock = clock
        self._routers = {number: _Router(clock()) for number in state.routers}
        self._answers: dict[int, dict[int, Any]] = {}  # by question, then by router
        self._changed = asyncio.Event()

    def publish(self) -> None:
        """Call after each change of the state. It is saved before any router can act on it."""
        self._state.revision += 1
        self._save(self._state)
        self._notify()

    def relay_log(self, level: int, line: str) -> None:
        for router in self._routers.values():
            router.log_lines.append((level, line))
        self._notify()

    # Waiting for the routers

    def infos(self) -> list[RouterInfo]:
        """One that has said nothing to this supervisor yet may have calls anywhere, so it has heard of no change."""
        return [each.info or RouterInfo(number, "", revision=-1) for number, each in self._routers.items()]

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns True once the condition holds, or False once the time is up."""
        deadline = None if timeout is None else self._clock() + timeout
        while not condition():
            left = _POLL_SECONDS if deadline is None else deadline - self._clock()
            if left <= 0:
                return False
            await self.next_change(left)
        return True

    async def next_change(self, timeout: float) -> None:
        """Of the state or of a router. It may return sooner."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(timeout, _POLL_SECONDS)):
                await self._changed.wait()
        self._forget_silent_routers()

    async def until_all_have_heard(self) -> None:
        """All that was published so far."""
        revision = self._state.revision
        await self.until(lambda: all(each.revision >= revision for each in self.infos()))

    def stream_failure(self, identity: tuple[str, int]) -> str | None:
        """Why an epoch must be replaced. One router that cannot reach it must not take it from the others."""
        infos = [router.info for router in self._routers.values()]
        failures = [each.stream_failures[identity] for each in infos if each and identity in each.stream_failures]
        is_unanimous = len(failures) == len(infos)
        return next((each.reason for each in failures if each.fatal or is_unanimous), None)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    # Calls from routers

    def take_number(self) -> int:
        """In rotation, so that a forgotten router which comes back is unlikely to find its number taken."""
        state = self._state
        if len(state.routers) == MAX_ROUTERS:
            raise UserError(f"A cluster has at most {MAX_ROUTERS} routers.")
        state.last_router = (state.last_router + 1) % MAX_ROUTERS
        while state.last_router in state.routers:
            state.last_router = (state.last_router + 1) % MAX_ROUTERS
        self.publish()
        return state.last_router

    def check_in(self, info: RouterInfo) -> None:
        router = self._routers.setdefault(info.router, _Router(self._clock()))
        router.last_heard = self._clock()
        if info != router.info:
            router.info = info
            self._update_state()
            self._notify()

    def leave(self, number: int) -> None:
        if self._routers.pop(number, None):
            del self._state.routers[number]
            self._update_state()
            self.publish()

    def _is_late(self, number: int) -> bool:
        return self._clock() > self._routers[number].last_heard + _ANSWER_SECONDS

    def _forget_silent_routers(self) -> None:
        """Nothing waits for those any more. They may come back."""
        for number, router in list(self._routers.items()):
            if self._clock() > router.last_heard + self._state.spec.mode.router_lease:
                log.warning("Router %d at %s has gone without a word.", number, self._state.routers[number])
                self.leave(number)

    def _update_state(self) -> None:
        state = self._state
        infos = [router.info for router in self._routers.values() if router.info]
        routers = state.routers | {each.router: each.address for each in infos}
        turn = next_turn(state.trial_router, [each.router for each in infos if each.wants_trial])
        if (routers, turn) != (state.routers, state.trial_router):
            state.routers, state.trial_router = routers, turn
            self.publish()

    async def news(self, number: int, revision: int) -> News:
        def has_news() -> bool:
            router = self._routers.get(number)
            return self._state.revision > revision or bool(router and (router.questions or router.log_lines))

        await self.until(has_news, _NEWS_SECONDS)
        news = News(self._state.membership() if self._state.revision > revision else None, {}, [])
        if router := self._routers.get(number):
            news.questions.update(router.questions)
            news.log_lines.extend(router.log_lines)
            router.questions.clear()
            router.log_lines.clear()
        return news

    async def ask(self, asker: int, question: Question) -> dict[int, Any]:
        key = secrets.randbits(63)  # an answer may be on its way to an earlier supervisor
        answers = self._answers[key] = {}
        asked = {
            number: each for number, each in self._routers.items() if number != asker and not self._is_late(number)
        }
        for router in asked.values():
            router.questions[key] = question
        self._notify()
        try:
            await self.until(lambda: len(answers) == len(asked), _ANSWER_SECONDS)
        finally:
            del self._answers[key]
            for router in asked.values():
                router.questions.pop(key, None)
        return answers

    def answer(self, number: int, key: int, answer: object) -> None:
        if key in self._answers:
            self._answers[key][number] = answer
            self._notify()
