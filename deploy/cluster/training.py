"""Takes a trainer's controls, and carries out the tasks that `refits.py` decides on."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.successor import take_successor
from baton.common.errors import UserError
from baton.common.runtime.actor import StageActor
from baton.deploy.cluster.actor_group import ActorGroup
from baton.deploy.cluster.broadcasts import Broadcasts
from baton.deploy.cluster.pipelines import Pipelines
from baton.deploy.cluster.refits import Commit, Epoch, Fill, Refit
from baton.deploy.cluster.router_table import RouterTable
from baton.deploy.cluster.state import State, Version
from baton.deploy.cluster.tasks import cancel
from baton.router import controls

log = logging.getLogger(__name__)

SwapVersion = Callable[[str, Version, Collection[str]], None]


class _NewWeights(NamedTuple):
    version: Version
    weight_version: str | None  # the trainer's name for them


def _read_folder(actor: StageActor, serving: PinnedCheckpoint, model: str) -> PinnedCheckpoint:
    return take_successor(serving, model, None)


class Training:
    def __init__(self, state: State, routers: RouterTable, pipelines: Pipelines, swap_version: SwapVersion) -> None:
        self._state = state
        self._refits = state.refits
        self._routers = routers
        self._pipelines = pipelines
        self._swap_version = swap_version
        self._broadcasts = Broadcasts(state, pipelines.stores)
        self._changing = asyncio.Lock()  # one change at a time, in the order of the calls
        self._new: _NewWeights | None = None  # of the update under way
        self._tasks: set[asyncio.Task[None]] = set()
        self._refits.take_over()
        state.pinned_versions.clear()

    # The trainer's calls. Each returns the message of its reply, or raises UserError.

    async def obey(self, control: controls.Control) -> str:
        match control:
            case controls.JoinGroup():
                await self._any_group()
                return f"Baton has joined the group with {await self._broadcasts.join(control)} ranks."
            case controls.LeaveGroup(group):
                self._broadcasts.leave(group)
                return "Baton has left the group."
        async with self._changing:
            return await self._change(control)

    async def _change(self, control: controls.Control) -> str:
        released = self._refits.wanted.released
        match control:
            case controls.Pause(aborts):
                self._broadcasts.discard()  # of a trainer that died before its last bucket
                await self._wish(paused=True, aborts=self._refits.wanted.aborts + aborts)
                return "Generation is paused."
            case controls.Continue():
                await self._let_go(paused=False)
                return "Generation goes on."
            case controls.Release(memory):
                await self._wish(released=released | memory)
                return "The memory is released."
            case controls.Resume(memory):
                await self._let_go(released=released - memory)
                return "The memory is taken back."
            case controls.LoadFolder():
                return await self._load_folder(control)
            case controls.ReceiveBucket():
                return await self._receive(control)
        raise AssertionError(control)

    async def _wish(self, **changes: Any) -> None:
        self._refits.wish(replace(self._refits.wanted, **changes))
        await self._settle()

    async def _settle(self) -> None:
        self._routers.publish()
        await self._routers.until(lambda: self._refits.is_settled)

    async def _let_go(self, **changes: Any) -> None:
        """An update that is not whole by now never will be."""
        missing = self._broadcasts.discard()
        await self._wish(**changes)
        if missing:
            lack = f"The update lacked {len(missing)} of the model's tensors, such as {min(missing)}"
            raise UserError(f"{lack}, so Baton goes on with the old weights.")

    async def _load_folder(self, wish: controls.LoadFolder) -> str:
        state = self._state
        self._broadcasts.discard()
        self._check_can_update()
        model = state.spec.mode.name_for_stages(wish.model)
        group = await self._any_group()  # a stage has the imports and needs the files, and it has nothing else to do
        checkpoint = await group.call(0, _read_folder, state.current.checkpoint, model)
        version = checkpoint.fingerprint(state.options)
        if version != state.current_version:
            state.shares.room_for_update(state.groups.values())
        return await self._update(version, Version(model, None, checkpoint), wish.weight_version)

    async def _receive(self, bucket: controls.ReceiveBucket) -> str:
        whole = await self._broadcasts.receive(bucket, self._check_can_update)
        if whole is None:
            return "The bucket is received."
        current = self._state.current
        return await self._update(whole.version, replace(current, checkpoint=whole.checkpoint), whole.weight_version)

    def _check_can_update(self) -> None:
        if not self._refits.wanted.holds_calls:
            raise UserError("Weights change in place only during a pause; call /pause_generation first.")
        if self._state.reconciler.is_rolling_out:
            raise UserError("A rollout is under way; wait for it, or cancel it by rolling out the old weights.")

    async def _update(self, version: str, new: Version, weight_version: str | None) -> str:
        state, refits = self._state, self._refits
        state.pinned_versions.add(version)
        try:
            if version == state.current_version:
                refits.name(version, weight_version, state.versions)
                await self._settle()
                return f"Now serving version {version}."
            await self._any_group()
            self._new = _NewWeights(new, weight_version)
            update = refits.begin_update(version)
            await self._settle()
        finally:
            self._new = None
            state.pinned_versions.discard(version)
            self._routers.publish()
        if update.failure:
            raise UserError(f"The update failed, and the server stays on its old weights. {update.failure}")
        log.info("Version %s has taken over in place", version)
        return f"Now serving version {version}."

    def _ready(self) -> list[str]:
        return [name for name, info in self._state.pipeline_infos.items() if info.state == "ready"]

    async def _any_group(self) -> ActorGroup:
        """Waits for a replacement, if every pipeline is lost."""
        if not await self._routers.until(self._ready, self._state.spec.placement_timeout):
            raise UserError("No pipeline is running; see `baton status`.")
        return self._state.groups[self._ready()[0]]

    # For the supervisor's loop

    async def stop(self) -> None:
        self._broadcasts.close()
        await cancel(*self._tasks)

    def step(self) -> bool:
        """Returns whether it has changed anything, which may allow another step."""
        state, refits = self._state, self._refits
        before = refits.published, refits.is_settled
        heard = [each.revision for each in self._routers.infos()]
        tasks = refits.step(state.pipeline_infos.values(), heard, state.revision)
        for task in tasks:
            if isinstance(task, Commit):
                self._commit(task)
            else:  # it begins only after the state has been saved
                running = asyncio.create_task(self._fill(task) if isinstance(task, Fill) else self._refit(task))
                self._tasks.add(running)
                running.add_done_callback(self._tasks.discard)
        has_changed = bool(tasks) or before != (refits.published, refits.is_settled)
        if has_changed:
            self._routers.publish()
        return has_changed

    def _commit(self, commit: Commit) -> None:
        assert self._new
        new, weight_version = self._new
        version = commit.update.version
        self._refits.name(version, weight_version, self._state.versions)
        self._state.shares.received[version] = new.checkpoint.received_end
        try:
            self._swap_version(version, new, self._ready())
        except UserError as error:  # a rollout has begun meanwhile
            commit.update.failure = str(error)

    async def _fill(self, task: Fill) -> None:
        assert self._new
        failure = None
        try:
            group = await self._close(task.epoch)
            calls = await self._call_stages(group, StageActor.fill_store, task.version, self._new.version.checkpoint)
            for outcome in await asyncio.gather(*calls, return_exceptions=True):  # no stage may be left at work
                if isinstance(outcome, BaseException):
                    raise outcome
        except Exception as error:
            failure = _explain(error)
        self._refits.filled(task, failure)
        self._routers.publish()

    async def _refit(self, task: Refit) -> None:
        version, released = task.fit
        try:
            checkpoint = self._state.versions[version].checkpoint
            group = await self._close(task.epoch)
            calls = await self._call_stages(group, StageActor.refit, version, checkpoint, released)
            await asyncio.gather(*calls)  # ranks may wait for one that has failed, until the pipeline is killed
            if not released:
                await group.call(0, StageActor.open, version)
        except Exception as error:
            if self._group_of(task.epoch):
                self._pipelines.replace(task.epoch[0], f"it could not take its weights or memory. {_explain(error)}")
        self._refits.refitted(task)
        self._routers.publish()

    def _group_of(self, epoch: Epoch) -> ActorGroup | None:
        name, number = epoch
        info = self._state.pipeline_infos.get(name)
        return self._state.groups.get(name) if info and info.layout and info.epoch == number else None

    async def _close(self, epoch: Epoch) -> ActorGroup:
        group = self._group_of(epoch)
        if group is None:
            raise UserError(f"{epoch[0]} has been lost.")
        await group.call(0, StageActor.close)
        return group

    async def _call_stages(
        self, group: ActorGroup, method: Callable[..., None], version: str, checkpoint: PinnedCheckpoint, *more: object
    ) -> list[Awaitable[None]]:
        """A call for each stage, with the checkpoint and its host's store. Await them together."""
        stores = [await self._pipelines.store_on(host.node, version, checkpoint) for host in group.hosts]
        in_ray = ray.put(checkpoint)
        return [group.call(index, method, in_ray, store, *more) for index, store in enumerate(stores)]


def _explain(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    log.error("The supervisor failed to change a pipeline", exc_info=error)
    return f"The supervisor met {type(error).__name__}; see its log."
