"""Makes the pipelines' processes follow the reconciler's tries, and tells it what comes of each.

    place --> plan --> load --> watch --> killed

`failures.py` reports the tries that fail again and again, and decides when to give up.
"""

import asyncio
import logging
import math
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import ray

from baton.common import messages as m
from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.errors import UserError
from baton.common.plan.layout import shard_count
from baton.common.runtime.actor import Assignment
from baton.deploy.cluster.actor_group import ActorGroup
from baton.deploy.cluster.cache_folder import check_cache_folder
from baton.deploy.cluster.failures import ReplacementFailures
from baton.deploy.cluster.links import LinkBuilder
from baton.deploy.cluster.platforms import announce_platforms
from baton.deploy.cluster.router_table import RouterTable
from baton.deploy.cluster.shares import NoRoomError
from baton.deploy.cluster.state import State, Version
from baton.deploy.cluster.tasks import cancel, first_of
from baton.deploy.cluster.versions import check_shared_memory
from baton.deploy.cluster.workers import nodes_offering
from baton.router.membership import PipelineInfo

log = logging.getLogger(__name__)

_QUIET_WAIT_SECONDS = 1.0  # for room, after which a pipeline says what it lacks
_HOPEFUL_WAIT_SECONDS = 30.0  # after which that counts as a problem of a pipeline that is needed


class _Try(NamedTuple):
    number: int
    info: PipelineInfo
    task: asyncio.Task[None]


async def _kill(group: ActorGroup, pipeline: str) -> None:
    try:
        await asyncio.to_thread(group.kill)
    except Exception as error:
        log.error("Ray could not remove %s: %s: %s", pipeline, type(error).__name__, error)


def _no_room(info: PipelineInfo, seconds: float, shortage: str) -> NoRoomError:
    return NoRoomError(f"Ray found no room for {info.id} in {seconds:g} s: it needs {shortage}; add or free those.")


def _gpu_fraction(ranks: int, gpus: int) -> float:
    """The part of a GPU that each rank asks Ray for, rounded down so that the parts fit."""
    ranks_per_gpu = math.ceil(ranks / gpus)
    return math.floor(1000 / ranks_per_gpu) / 1000


class Pipelines:
    def __init__(self, state: State, routers: RouterTable, progress: Callable[[str], None] = log.info) -> None:
        self._state = state
        self._reconciler = state.reconciler
        self._routers = routers
        self._progress = progress  # of the first start
        self._spec = spec = state.spec
        self._options = options = spec.options
        self.failures = ReplacementFailures(state, spec.replacement_timeout)
        self.stores = spec.mode.stores(options.watchdog_timeout)
        self._links = LinkBuilder(options)
        self._scratch = spec.mode.scratch_keeper(spec.scratch)
        self._gpus_per_rank = _gpu_fraction(shard_count(options), spec.gpus) if options.device == "cuda" else 0
        self._tries: dict[str, _Try] = {}
        self._placing: set[str] = set()  # the new pipelines that others wait for
        self._killings: set[asyncio.Task[None]] = set()
        self._checkpoints_in_ray: dict[Version, ray.ObjectRef[PinnedCheckpoint]] = {}

    async def adopt(self) -> None:
        """Take over from an earlier supervisor. What that was still loading is thrown away, and begins again."""
        state = self._state
        loaded = [info for info in state.pipeline_infos.values() if info.layout]
        state.groups = {info.id: state.groups[info.id] for info in loaded}
        await asyncio.to_thread(self._spec.mode.remove_groups, keep={group.name for group in state.groups.values()})
        for info in loaded:
            self._begin_try(info)

    async def stop(self) -> None:
        await cancel(*(each.task for each in self._tries.values()))
        self._tries.clear()
        for name in list(self._state.groups):
            self._kill_group(name)
        await self.until_killed()
        if self._scratch:
            self._scratch.close()

    async def until_killed(self) -> None:
        if self._killings:
            await asyncio.wait(self._killings)

    # Following the reconciler

    def end_old_tries(self) -> None:
        """The processes are killed only once the caller has had its turn to save the state."""
        for name, each in list(self._tries.items()):
            if each.number != self._reconciler.tries.get(name):
                each.task.cancel()
                self._end_try(each.info)
        self.failures.forget_removed()

    def begin_new_tries(self) -> None:
        reconciler, infos = self._reconciler, self._state.pipeline_infos
        begun = [infos[name] for name in reconciler.tries if name not in self._tries]
        new = [info for info in begun if reconciler.is_new(info)]
        try:
            if new:
                self.check_this_machine([(info.role, info.version) for info in infos.values()])
        except UserError as error:
            for info in new:
                begun.remove(info)
                self._report_failure(info, error)
        for info in begun:
            if info in new:
                self._placing.add(info.id)
            self._begin_try(info)

    def _begin_try(self, info: PipelineInfo) -> None:
        self._tries[info.id] = _Try(self._reconciler.tries[info.id], info, asyncio.create_task(self._run(info)))

    def check_this_machine(self, pipelines: list[tuple[m.Role, str]]) -> None:
        """Of these roles and versions. A plain cluster never grows, so what does not fit is refused without a wait."""
        if self._spec.mode.hosts_may_join:
            return
        if not self._gpus_per_rank:
            self._state.shares.check_this_machine(pipelines)
            return
        ranks = sum(self._options.pp(role) * self._options.tp(role) for role, _ in pipelines)
        room = self._spec.gpus * math.floor(1 / self._gpus_per_rank)
        if ranks > room:
            raise NoRoomError(f"That takes {ranks} stage processes, but this machine's GPUs were divided for {room}.")

    async def _run(self, info: PipelineInfo) -> None:
        if not info.layout:
            try:
                await self._start(info)
            except Exception as error:
                self._end_try(info)
                self._report_failure(info, error)
                return
        self._lose(info, await self._watch(info))

    def replace(self, name: str, reason: str) -> None:
        """A ready pipeline that can no longer be trusted."""
        _, info, watching = self._tries[name]
        watching.cancel()
        self._lose(info, reason)

    def _lose(self, info: PipelineInfo, loss: str) -> None:
        log.error("%s epoch %d is lost and will be replaced: %s", info.id, info.epoch, loss)
        self._end_try(info)
        self._reconciler.lost(info.id, loss)
        self._routers.publish()

    def _report_failure(self, info: PipelineInfo, error: Exception) -> None:
        lacks_room = isinstance(error, NoRoomError)
        reason = str(error)
        if not isinstance(error, UserError):
            reason = f"The supervisor met {type(error).__name__}; see its log."
        if self._reconciler.keeps_trying(info.id):
            self.failures.note(info, error)
        elif not isinstance(error, UserError):
            log.error("%s could not start", info.id, exc_info=error)
        self._reconciler.failed(info.id, reason, lacks_room=lacks_room)
        self._routers.publish()

    def _end_try(self, info: PipelineInfo) -> None:
        """However far it got."""
        del self._tries[info.id]
        self._placing.discard(info.id)
        info.stages, info.layout = [], None
        if info.id in self._state.groups:
            self._kill_group(info.id)

    def _kill_group(self, name: str) -> None:
        """In a task that nothing cancels, since nothing else knows of the group now."""
        killing = asyncio.create_task(_kill(self._state.groups.pop(name), name))
        self._killings.add(killing)
        killing.add_done_callback(self._killings.discard)

    # Starting an epoch

    async def _start(self, info: PipelineInfo) -> None:
        state, is_new = self._state, self._reconciler.is_new(info)
        await self.until_killed()  # their room may be needed
        await self._place(info)
        await check_cache_folder(state, state.groups[info.id])
        if is_new:  # all are placed before any is planned: a share depends on who else is on the device
            self._placing.discard(info.id)
            if not (self._placing or state.started):
                self._progress(f"Loading {sum(len(each.hosts) for each in state.groups.values())} stage processes")
            self._routers.publish()
            await self._routers.until(lambda: not self._placing)
        await self._load(info)
        self.failures.clear(info)
        self._reconciler.started(info.id)
        self._routers.publish()
        if state.started:
            log.info("%s epoch %d is ready", info.id, info.epoch)
        else:
            self._progress(f"{info.id} is ready")

    async def _place(self, info: PipelineInfo) -> None:
        state, spec, options, role = self._state, self._spec, self._options, info.role
        if self._scratch:
            self._scratch.repair()
        bundle: dict[str, float] = {"CPU": spec.mode.cpus_per_rank}
        if self._gpus_per_rank:
            bundle["GPU"] = self._gpus_per_rank
        # Remembered, or a role that lost its only host would move to the hosts of the other role.
        state.role_resources |= {name for name in ray.cluster_resources() if name.startswith("baton_")}
        if f"baton_{role}" in state.role_resources:
            bundle[f"baton_{role}"] = 1
        assignments = [
            Assignment(
                pipeline=info.id,
                index=index,
                config=state.versions[info.version].checkpoint.config,
                options=options,
                credentials=spec.credentials,
                log_level=spec.log_level,
            )
            for index in range(options.pp(role) * options.tp(role))
        ]
        together = options.tp(role) if spec.whole_stages else 1
        avoid = self._retiring_nodes(bundle) if self._reconciler.is_new(info) else set()
        group = state.groups[info.id] = ActorGroup(role, assignments, bundle, spec.mode, info.version, together, avoid)
        await self._find_room(info, group)
        await group.spawn(spec.actors[role], self._checkpoint_in_ray(info.version), spec.placement_timeout)

    def _retiring_nodes(self, bundle: dict[str, float]) -> set[str]:
        """Those of the pipelines that are being retired, unless no other node could take a rank."""
        retired = self._reconciler.desired.retired
        nodes = {host.node for name, group in self._state.groups.items() if name in retired for host in group.hosts}
        return nodes if nodes and nodes_offering(bundle) - nodes else set()

    async def _find_room(self, info: PipelineInfo, group: ActorGroup) -> None:
        """Ray's autoscaler sees what is lacking for as long as this waits."""
        timeout = self._spec.placement_timeout
        quiet, hopeful = min(_QUIET_WAIT_SECONDS, timeout), min(_HOPEFUL_WAIT_SECONDS, timeout)
        if not await group.find_room(quiet):
            shortage = await group.shortage()
            self._reconciler.waits_for_room(info.id, f"It needs {shortage}.")
            if self._state.started:  # its host may be minutes away
                self._placing.discard(info.id)
            self._routers.publish()
            if not await group.find_room(hopeful - quiet):
                if self._reconciler.keeps_trying(info.id):
                    self.failures.note(info, _no_room(info, hopeful, await group.shortage()))
                    self._routers.publish()
                if not await group.find_room(timeout - hopeful):
                    raise _no_room(info, timeout, await group.shortage())
        self._reconciler.found_room(info.id)
        self.failures.found_room(info)
        self._routers.publish()

    def _checkpoint_in_ray(self, name: str) -> "ray.ObjectRef[PinnedCheckpoint]":
        """One copy for all stages, since a tokenizer may take tens of megabytes."""
        versions, copies = self._state.versions, self._checkpoints_in_ray
        for version in copies.keys() - versions.values():
            del copies[version]
        version = versions[name]
        if version not in copies:
            check_shared_memory(len(pickle.dumps(version.checkpoint)), "the supervisor's host")
            copies[version] = ray.put(version.checkpoint)
        return copies[version]

    async def _load(self, info: PipelineInfo) -> None:
        state = self._state
        group = state.groups[info.id]
        plan = state.shares.plan(group, state.groups.values())
        pool_tokens = plan.tokens
        if state.started and pool_tokens < state.pool_tokens:
            del state.shares.plans[info.role]
            raise UserError(
                f"{info.id} would hold {pool_tokens} tokens, but requests of {state.pool_tokens} "
                "have been promised room; start with a smaller --max-total-tokens."
            )
        state.pool_tokens = min(state.pool_tokens or pool_tokens, pool_tokens)
        info.blocks, info.pool_tokens = plan.pages, plan.tokens
        info.stages = [
            {
                "pid": host.pid,
                "host": host.address,
                "layers": list(shard.layers),
                "rank": shard.rank,
                "instruction_set": None,
            }
            for host, shard in zip(group.hosts, plan.shards, strict=True)
        ]
        self._note_planned_bytes()
        self._routers.publish()
        cores = state.shares.cores(group, state.groups.values())
        checkpoint = state.versions[info.version].checkpoint
        stores = [await self.store_on(host.node, info.version, checkpoint) for host in group.hosts]
        layout, loaded, address = await group.start(plan, cores, stores, info.epoch)
        for host, each in zip(group.hosts, loaded, strict=True):
            if each.fingerprint != state.fingerprints.setdefault(info.version, each.fingerprint):
                raise UserError(f"{info.id} on {host.address} has loaded another model than its peers.")
        await announce_platforms(state, loaded)
        await self._links.attach(group, state.groups.values())
        info.kernels = "+".join(sorted({each.kernels for each in loaded}))
        self._note_instruction_sets(info, group.instruction_sets)
        info.layout, info.address = layout, address

    async def store_on(self, node: str, version: str, checkpoint: PinnedCheckpoint) -> Path:
        store = await self.stores.open(node, version)
        if checkpoint.received_end:
            await self.stores.copy_received(node, version, checkpoint.received_end)
        return store

    def _note_planned_bytes(self) -> None:
        """Of every stage, since the first prefill pipeline adds to decode's plan."""
        for info in self._state.pipeline_infos.values():
            if plan := self._state.shares.plans.get(info.role):
                for stage, shard in zip(info.stages, plan.shards, strict=False):
                    stage["planned_bytes"] = shard.resident_bytes

    def _note_instruction_sets(self, info: PipelineInfo, names: Iterable[str | None]) -> None:
        """Warns when hosts differ. Lost hosts count too, since the streams that began there go on elsewhere."""
        seen = self._state.instruction_sets
        for stage, name in zip(info.stages, names, strict=True):
            stage["instruction_set"] = name
            if name and name not in seen:
                seen[name] = stage["host"]
                if len(seen) > 1:
                    log.warning(
                        "Hosts differ in instruction set (%s), so an answer's bits depend on where it is computed.",
                        ", ".join(f"{each} on {host}" for each, host in seen.items()),
                    )

    # Losing an epoch

    async def _watch(self, info: PipelineInfo) -> str:
        """Returns once the pipeline is lost, with the reason."""

        async def hear_stream_failures() -> str:
            identity = info.id, info.epoch
            await self._routers.until(lambda: self._routers.stream_failure(identity))
            return str(self._routers.stream_failure(identity))

        group = self._state.groups[info.id]
        try:
            return await first_of(hear_stream_failures(), group.watch(self._options.watchdog_timeout))
        except Exception as error:  # our own fault, but a fresh epoch is still the way back to a known state
            log.exception("The supervisor failed to watch %s", info.id)
            return f"{type(error).__name__} in the supervisor"
