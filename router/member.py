"""Keeps a router in step with the supervisor. While that is away, the router serves on what it last heard."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from baton.common.errors import UserError
from baton.common.transfer.control import ControlClient
from baton.common.transfer.credentials import Credentials
from baton.router.cluster import Cluster
from baton.router.controls import Control
from baton.router.membership import Membership, Question, SupervisorCalls

log = logging.getLogger(__name__)

_CHECK_IN_SECONDS = 0.25
_ASK_SECONDS = 10.0  # enough for a supervisor to be restarted
_LEAVE_SECONDS = 1.0


class Member:
    def __init__(self, cluster: Cluster, supervisor: SupervisorCalls, credentials: Credentials) -> None:
        self.supervisor = supervisor
        self._cluster = cluster
        self._connect = partial(ControlClient, credentials=credentials, router=cluster.router)
        self.has_routes = asyncio.Event()  # until then it could not answer the other routers, so it stays unknown
        self._has_left = False  # calls that were under way may still return
        cluster.ask = self._ask

    async def run(self) -> NoReturn:
        """Ends only with the error of a call to the supervisor."""
        await self.has_routes.wait()
        waking = self._cluster.waking
        loops = self._check_in(), self._hear_news(), waking.tick(), waking.recover(self.catch_up)
        tasks = [asyncio.create_task(each) for each in loops]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def start(self) -> None:
        await self.supervisor.start()
        await self.has_routes.wait()
        await self.catch_up()

    async def scale(self, prefill: int | None, decode: int | None) -> None:
        await self.supervisor.scale(prefill, decode)
        await self.catch_up()

    async def roll_out(self, model: str, revision: str | None, drain_timeout: float | None) -> str:
        version = await self.supervisor.roll_out(model, revision, drain_timeout)
        await self.catch_up()
        return version

    async def retire(self, pipeline: str) -> None:
        await self.supervisor.retire(pipeline)
        await self.catch_up()

    async def control(self, control: Control) -> str:
        message = await self.supervisor.control(control)
        await self.catch_up()
        return message

    async def catch_up(self) -> None:
        """After a change, so that the reply shows it. The supervisor must know this router before it takes calls."""
        if self._has_left:
            return
        await self.supervisor.check_in(self._cluster.router_info())
        self._follow(await self.supervisor.membership())

    async def leave(self) -> None:
        """Only a courtesy: the supervisor forgets a silent router too."""
        self._has_left = True
        await self._cluster.close()
        with suppress(Exception):
            await asyncio.wait_for(self.supervisor.leave(self._cluster.router), _LEAVE_SECONDS)

    def _follow(self, membership: Membership) -> None:
        if membership.revision > self._cluster.revision and not self._has_left:
            for wait in membership.waiting_for:
                if wait not in self._cluster.waiting_for:
                    log.info("Waiting for %s", wait)
            self._cluster.follow(membership, self._connect)

    async def _check_in(self) -> NoReturn:
        urgent = self._cluster.router_info_changed
        while True:
            urgent.clear()
            await self.supervisor.check_in(self._cluster.router_info())
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_IN_SECONDS):
                    await urgent.wait()

    async def _hear_news(self) -> NoReturn:
        cluster = self._cluster
        while True:
            news = await self.supervisor.news(cluster.router, cluster.revision)
            for level, line in news.log_lines:
                log.log(level, "supervisor: %s", line)
            if news.membership:
                self._follow(news.membership)
            for number, question in news.questions.items():
                try:
                    answer = cluster.answerers[question.topic](*question.arguments)
                except Exception:
                    log.exception("The router could not answer another's question about %s", question.topic)
                else:
                    await self.supervisor.answer(cluster.router, number, answer)

    async def _ask(self, question: Question) -> dict[int, Any]:
        with suppress(TimeoutError, UserError):  # the supervisor is away, or the cluster is being stopped
            async with asyncio.timeout(_ASK_SECONDS):
                return await self.supervisor.ask(self._cluster.router, question)
        return {}
