"""Runs a cluster's reconciler, takes the operator's wishes, and tells the routers. No request passes through it.

`modes.py` says where it runs. `reconciler.py` decides, `pipelines.py` starts and watches the processes, `versions.py`
keeps the weights, and `router_table.py` keeps track of the routers.
"""

import asyncio
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from baton.common.errors import UserError
from baton.common.options import MAX_REPLICAS
from baton.common.plan.resolve import resolve
from baton.common.runtime.clock import running_time
from baton.deploy.cluster.autoscaler import Counts
from baton.deploy.cluster.autoscaling import Autoscaling
from baton.deploy.cluster.pipelines import Pipelines
from baton.deploy.cluster.reconciler import ROLES
from baton.deploy.cluster.router_table import RouterTable
from baton.deploy.cluster.state import State, Version
from baton.deploy.cluster.tasks import cancel
from baton.deploy.cluster.training import Training
from baton.deploy.cluster.versions import Versions
from baton.router.controls import Control, LoadFolder
from baton.router.membership import Desired, Membership, News, PipelineInfo, Question, RouterInfo

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_REPLACED = "A later call has replaced this one; `baton status` shows what is wanted now."


class Supervisor:
    def __init__(
        self,
        state: State,
        progress: Callable[[str], None] = log.info,
        save: Callable[[State], None] = lambda _: None,
        clock: Callable[[], float] = running_time,
    ) -> None:
        self.state = state
        self.routers = RouterTable(state, save, clock)
        self.pipelines = Pipelines(state, self.routers, progress)
        self.versions = Versions(state, self.pipelines.stores)
        self._training = Training(state, self.routers, self.pipelines, self.swap_version)
        self._reconciler = state.reconciler
        self._clock = clock
        self._clock_offset = state.reconciler.now - clock()  # its time goes on from where the last supervisor left it
        self._stopped = False
        self._loops: list[asyncio.Task[None]] = []
        self._has_adopted = False
        self._rollouts_asked = self._last_rollout_taken = 0

    def begin(self) -> None:
        """Start the first pipelines, or take over those of an earlier supervisor."""
        if self._loops or self._stopped:
            return
        self._loops.append(asyncio.create_task(self._reconcile()))
        if self.state.options.autoscales:
            autoscaling = Autoscaling(self.state, self.routers, self.pipelines.stores, self._resize)
            self._loops.append(asyncio.create_task(autoscaling.run()))

    async def stop(self) -> None:
        self._stopped = True
        await cancel(*self._loops)
        await self._training.stop()
        await self.pipelines.stop()

    # The loop

    async def _reconcile(self) -> None:
        if self._reconciler.epochs:
            log.warning("The last supervisor died, and this one takes over.")
        while True:
            try:
                if not self._has_adopted:
                    await self.pipelines.adopt()
                    self._has_adopted = True
                    self.routers.publish()
                self._step()
                while self._training.step():
                    pass
            except Exception:  # such as a head that does not answer. Each step compares whole states, so none is lost.
                log.exception("The supervisor failed, and will try again")
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await self.routers.next_change(self._reconciler.wake_at - self._reconciler.now)

    def _step(self) -> None:
        state, reconciler = self.state, self._reconciler
        before = self._view()
        reconciler.step(self.routers.infos(), state.revision, self._now())
        state.started |= reconciler.reached.pipelines["decode"] > 0
        self.pipelines.end_old_tries()
        self.versions.forget_unused()
        if self._view() != before:
            self.routers.publish()
        self.versions.release_unused()
        self.pipelines.begin_new_tries()

    def _now(self) -> float:
        return self._clock() + self._clock_offset

    def _view(self) -> object:
        """All that routers or waiting callers act on."""
        return self.state.membership(), self._reconciler.reached, self._reconciler.refusal

    # Wishes. Each replaces the last one about the same thing, and holds even if whoever made it has gone.

    def wish(self, *, insist: bool = False, can_reread_old: bool | None = None, **changes: Any) -> None:
        """Edit these fields of the desired state."""
        if self._stopped:  # a call that was on its way would start pipelines that nobody stops
            raise UserError("The server is shutting down.")
        desired = replace(self._reconciler.desired, **changes)
        self._reconciler.wish(desired, self._now(), insist=insist, can_reread_old=can_reread_old)
        self.routers.publish()
        self._step()

    async def scale(self, prefill: int | None, decode: int | None) -> None:
        await self.start()
        reconciler = self._reconciler
        asked = {role: count for role, count in zip(ROLES, (prefill, decode), strict=True) if count is not None}
        counts = {**reconciler.desired.pipelines, **asked}
        self._check_scale(counts)
        self.wish(pipelines=counts)

        def is_wanted(desired: Desired) -> bool:
            return asked.items() <= desired.pipelines.items()

        def is_done() -> bool:
            return len(self._of_desired_version()) == sum(reconciler.desired.pipelines.values())

        if reason := await self._outcome(is_wanted, is_done):
            raise UserError(reason)

    def _resize(self, counts: Counts) -> None:
        """Nobody would hear of a refusal, so the pipelines are tried for as long as they are wanted."""
        self._check_scale(counts)
        self.wish(pipelines=dict(counts), insist=True)

    def _check_scale(self, counts: Counts) -> None:
        """What can never be met is refused before any pipeline is drained for it."""
        state, options = self.state, self.state.options
        if not (0 <= counts["prefill"] <= MAX_REPLICAS and 1 <= counts["decode"] <= MAX_REPLICAS):
            raise UserError(f"A cluster has 0 to {MAX_REPLICAS} prefill and 1 to {MAX_REPLICAS} decode pipelines.")
        if counts["prefill"] and not options.prefill_replicas:
            if options.device == "cuda":
                raise UserError(
                    "This server started colocated, so its GPUs keep no room for KV in transit; "
                    "start it with --prefill-replicas 1."
                )
            # Colocated mode has not checked the prefill flags.
            with_prefill = options.model_copy(update={"prefill_replicas": 1})
            resolve(with_prefill, state.current.checkpoint.config, gpus=state.spec.gpus)
        desired = self._reconciler.desired
        if any(counts[role] > desired.pipelines[role] for role in ROLES):
            self.pipelines.check_this_machine([(role, desired.version) for role in ROLES for _ in range(counts[role])])

    async def roll_out(
        self, model: str, revision: str | None, drain_timeout: float | None, weight_version: str | None = None
    ) -> str:
        await self.start()
        state, reconciler = self.state, self._reconciler
        self._rollouts_asked += 1
        number, old = self._rollouts_asked, state.current_version
        model = state.spec.mode.name_for_stages(model)
        checkpoint, old_is_intact = await self.versions.read(model, revision)
        if number < self._last_rollout_taken:  # whose checkpoint was quicker to read
            raise UserError(_REPLACED)
        self._last_rollout_taken = number
        version = checkpoint.fingerprint(state.options)
        log.info("Rolling out %s as version %s", model, version)
        self.versions.add(version, Version(model, revision, checkpoint))
        for info in state.pipeline_infos.values():
            if info.version == version and info.problem:  # the files that it lacked may be these
                self.pipelines.failures.clear(info)
                reconciler.try_afresh(info.id)
        state.refits.name(version, weight_version, state.versions)
        can_reread_old = old_is_intact and old == reconciler.reached.version and state.options.device == "cpu"
        self.wish(version=version, drain_timeout=drain_timeout, can_reread_old=can_reread_old)

        def is_done() -> bool:
            return not (reconciler.is_rolling_out and self._decodes_can_start())

        if reason := await self._outcome(lambda desired: desired.version == version, is_done):
            raise UserError(f"The rollout failed, and the server stays on its old weights. {reason}")
        if not self._decodes_can_start():
            problem = next(filter(None, (each.problem for each in self._of_desired_version())), "")
            raise UserError(f"Version {version} does not serve yet, and Baton keeps trying. {problem}")
        log.info("Version %s serves, on %s", version, ", ".join(state.pipeline_infos))
        return version

    async def retire(self, pipeline: str) -> None:
        await self.start()
        infos = self.state.pipeline_infos
        info = infos.get(pipeline)
        if info is None:
            raise UserError(f"There is no pipeline {pipeline} any more.")
        log.info("Retiring %s", pipeline)
        self.wish(retired=self._reconciler.desired.retired | {pipeline})

        def is_wanted(desired: Desired) -> bool:
            return pipeline in desired.retired or infos.get(pipeline) is not info

        if reason := await self._outcome(is_wanted, lambda: pipeline not in self._reconciler.desired.retired):
            raise UserError(f"{pipeline} stays, because its replacement could not start. {reason}")

    async def control(self, control: Control) -> str:
        await self.start()
        if isinstance(control, LoadFolder) and not self.state.refits.wanted.holds_calls:
            return f"Now serving version {await self.roll_out(control.model, None, None, control.weight_version)}."
        return await self._training.obey(control)

    def swap_version(self, name: str, version: Version, switched: Collection[str]) -> None:
        """The `switched` pipelines have taken these weights in place. Any other, and every later one, loads them."""
        state = self.state
        if self._reconciler.is_rolling_out:
            raise UserError("A rollout is under way; wait for it, or cancel it by rolling out the old weights.")
        state.shares.rename(state.current_version, name)
        self.versions.add(name, version)
        self._reconciler.swap_version(name, switched)
        for group in state.groups.values():
            group.version = name
        self.pipelines.end_old_tries()
        self.wish()

    # Waiting for a wish

    async def _outcome(self, is_wanted: Callable[[Desired], bool], is_done: Callable[[], bool]) -> str | None:
        """None once the wish is met, or the reason once the cluster is back. Raises UserError if it is replaced."""
        reconciler = self._reconciler

        def is_over() -> bool:
            return self._stopped or (self._is_at_rest() and is_done())

        await self.routers.until(lambda: is_over() or not is_wanted(reconciler.desired))
        refusal = None
        if not is_wanted(reconciler.desired):
            refusal = reconciler.refusal
            if not (refusal and is_wanted(refusal.desired)):
                raise UserError(_REPLACED)
            await self.routers.until(lambda: is_over() or reconciler.refusal is None)
        if self._stopped:
            raise UserError("The server shut down before the change was complete.")
        await self.pipelines.until_killed()
        await self.routers.until_all_have_heard()
        return refusal.reason if refusal else None

    def _is_at_rest(self) -> bool:
        """Each desired pipeline is ready, or says why it is not."""
        infos = self._of_desired_version()
        return self._reconciler.is_filled and all(each.state == "ready" or each.problem for each in infos)

    def _decodes_can_start(self) -> bool:
        return any(each.role == "decode" and not each.problem for each in self._of_desired_version())

    def _of_desired_version(self) -> list[PipelineInfo]:
        version = self._reconciler.desired.version
        return [each for each in self.state.pipeline_infos.values() if each.version == version]

    # The other calls from routers, which `SupervisorCalls` describes

    async def start(self) -> None:
        self.begin()
        state, reconciler = self.state, self._reconciler
        await self.routers.until(lambda: self._stopped or (self._has_adopted and (state.started or reconciler.refusal)))
        if self._stopped:
            raise UserError("The server is shutting down.")
        if reconciler.refusal and not state.started:
            raise UserError(reconciler.refusal.reason)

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
