"""Decides which pipelines a cluster has, and tells its routers. No request passes through it.

`modes.py` says where it runs. `pipelines.py` starts, watches and replaces pipelines, `rollouts.py` changes their
weights, and `router_table.py` keeps track of the routers.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from baton.common.errors import UserError
from baton.common.plan.resolve import resolve
from baton.deploy.cluster.pipelines import ROLES, Pipelines
from baton.deploy.cluster.rollouts import Rollouts
from baton.deploy.cluster.router_table import RouterTable
from baton.deploy.cluster.state import State
from baton.deploy.cluster.tasks import cancel, run_all
from baton.router.membership import Membership, News, Question, RouterInfo

log = logging.getLogger(__name__)

Result = TypeVar("Result")

MAX_REPLICAS = 256


class Supervisor:
    def __init__(
        self, state: State, progress: Callable[[str], None] = log.info, save: Callable[[State], None] = lambda _: None
    ) -> None:
        self.state = state
        self.routers = RouterTable(state, save)
        self.pipelines = Pipelines(state, self.routers)
        self._rollouts = Rollouts(state, self.routers, self.pipelines)
        self._progress = progress
        self._stopped = False
        self._starting: asyncio.Task[None] | None = None
        self._change: asyncio.Task[Any] | None = None
        self._resumed: asyncio.Task[Any] | None = None  # the rollout that an earlier supervisor left unfinished

    def begin(self) -> asyncio.Task[None]:
        """Start the first pipelines, or take over those of an earlier supervisor."""
        self._starting = self._starting or asyncio.create_task(self._start())
        return self._starting

    async def _start(self) -> None:
        state = self.state
        if state.epochs:
            log.warning("The last supervisor died, and this one takes over.")
        await self.pipelines.adopt()
        await run_all(
            [self.pipelines.retire(each) for each in state.pipeline_infos.values() if each.state == "draining"]
        )
        if not state.started:
            missing = {role: state.options.replicas(role) - len(state.listed(role)) for role in ROLES}
            await self.pipelines.add(missing, state.current_version, self._progress)
            state.started = True
            self.routers.publish()
        if state.rollout:
            self._change = self._resumed = asyncio.create_task(self._rollouts.finish())

    async def stop(self) -> None:
        self._stopped = True
        await cancel(*(task for task in (self._starting, self._change) if task))
        await self.pipelines.stop()

    # Changes

    async def change(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """One at a time. A change runs to its end even if whoever asked for it has gone."""
        await self.start()
        if self._stopped:  # a call that was on its way would start pipelines that nobody stops
            raise UserError("The server is shutting down.")
        if self._change and not self._change.done():
            raise UserError("Another change of scale, or a rollout, is still under way.")
        change = asyncio.create_task(work())
        self._change = change
        await asyncio.wait([change])
        if change.cancelled():
            raise UserError("The server shut down before the change was complete.")
        return change.result()

    async def scale(self, prefill: int | None, decode: int | None) -> None:
        await self.change(lambda: self._scale(prefill, decode))

    async def _scale(self, prefill: int | None, decode: int | None) -> None:
        """Grows first and then shrinks, so that a refusal changes nothing and no request is left without a pipeline."""
        state, options = self.state, self.state.options
        have = {role: state.listed(role) for role in ROLES}
        want = {
            "prefill": len(have["prefill"]) if prefill is None else prefill,
            "decode": len(have["decode"]) if decode is None else decode,
        }
        if not (0 <= want["prefill"] <= MAX_REPLICAS and 1 <= want["decode"] <= MAX_REPLICAS):
            raise UserError(f"A cluster has 0 to {MAX_REPLICAS} prefill and 1 to {MAX_REPLICAS} decode pipelines.")
        if want["prefill"] and not options.prefill_replicas:
            if options.device == "cuda":
                raise UserError("This server started colocated, so its GPUs keep no room for KV in transit.")
            # Colocated mode has not checked the prefill flags.
            with_prefill = options.model_copy(update={"prefill_replicas": 1})
            resolve(with_prefill, state.current.checkpoint.config, gpus=state.spec.gpus)
        missing = {role: max(0, want[role] - len(have[role])) for role in ROLES}
        await self.pipelines.add(missing, state.current_version)
        state.colocated = not want["prefill"]
        self.routers.publish()
        surplus = []
        for role in ROLES:
            # Pipelines that are down serve nobody, so they are the first to go.
            ready_first = sorted(have[role], key=lambda info: info.state != "ready")
            surplus += ready_first[want[role] :]
        await run_all(map(self.pipelines.retire, surplus))

    async def roll_out(self, model: str, revision: str | None) -> str:
        await self.start()
        if self._resumed:  # this may be the very call that began it, made again
            await asyncio.wait([self._resumed])
        return await self.change(lambda: self._rollouts.roll_out(model, revision))

    # The other calls from routers, which `SupervisorCalls` describes

    async def start(self) -> None:
        await asyncio.shield(self.begin())

    async def take_number(self) -> int:
        return self.routers.take_number()

    async def membership(self) -> Membership:
        return self.state.membership()

    async def check_in(self, router_info: RouterInfo) -> None:
        self.routers.check_in(router_info)

    async def leave(self, router: int) -> None:
        self.routers.leave(router)

    async def news(self, router: int, revision: int) -> News:
        return await self.routers.news(router, revision)

    async def ask(self, router: int, question: Question) -> dict[int, Any]:
        return await self.routers.ask(router, question)

    async def answer(self, router: int, number: int, answer: object) -> None:
        self.routers.answer(router, number, answer)
