"""Keeps the wanted pipelines alive.

place --> plan --> load --> ready --lost--> killed, and placed again under the next epoch
                              `--scaled away--> draining --> gone

A replacement that fails is tried again after a pause. `failures.py` reports it, and decides when to give up.
"""

import asyncio
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import ray

from baton.common import messages as m
from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.errors import UserError
from baton.common.plan.layout import shard_count
from baton.common.runtime.actor import Assignment
from baton.deploy.cluster.actor_group import ActorGroup
from baton.deploy.cluster.failures import ReplacementFailures
from baton.deploy.cluster.links import LinkBuilder
from baton.deploy.cluster.router_table import RouterTable
from baton.deploy.cluster.shares import NoRoomError
from baton.deploy.cluster.state import State
from baton.deploy.cluster.tasks import cancel, first_of, run_all
from baton.router.membership import PipelineInfo

log = logging.getLogger(__name__)

ROLES: tuple[m.Role, ...] = ("prefill", "decode")
_DRAIN_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 1.0  # between tries at a replacement; it doubles each time
_LONGEST_PAUSE_SECONDS = 30.0
_SILENT_WAIT_SECONDS = 30.0  # for room, after which a replacement reports what it lacks and goes on waiting


async def _kill(group: ActorGroup, pipeline: str) -> None:
    try:
        await asyncio.to_thread(group.kill)
    except Exception as error:
        log.error("Ray could not remove %s: %s: %s", pipeline, type(error).__name__, error)


def _gpu_fraction(ranks: int, gpus: int) -> float:
    """The part of a GPU that each rank asks Ray for, rounded down so that the parts fit."""
    ranks_per_gpu = math.ceil(ranks / gpus)
    return math.floor(1000 / ranks_per_gpu) / 1000


class Pipelines:
    def __init__(self, state: State, routers: RouterTable) -> None:
        self._state = state
        self._routers = routers
        self._spec = spec = state.spec
        self._options = options = spec.options
        self.failures = ReplacementFailures(state, spec.replacement_timeout)
        self.stores = spec.mode.stores()
        self._links = LinkBuilder(options)
        self._scratch = spec.mode.scratch_keeper(spec.scratch)
        self._gpus_per_rank = _gpu_fraction(shard_count(options), spec.gpus) if options.device == "cuda" else 0
        self._keepers: dict[str, asyncio.Task[None]] = {}  # the task that watches and replaces each pipeline
        self._killings: set[asyncio.Task[None]] = set()
        self._checkpoints_in_ray: dict[str, ray.ObjectRef[PinnedCheckpoint]] = {}  # by version

    async def adopt(self) -> None:
        """Take over from an earlier supervisor. What that was still loading is thrown away."""
        state = self._state
        state.groups = {name: group for name, group in state.groups.items() if state.pipeline_infos[name].layout}
        await asyncio.to_thread(self._spec.mode.remove_groups, keep={group.name for group in state.groups.values()})
        for info in list(state.pipeline_infos.values()):
            if info.layout or info.restarts:
                self._keepers[info.id] = asyncio.create_task(self._keep_alive(info))
            else:  # whoever asked for it asks again
                del state.pipeline_infos[info.id]
        self._routers.publish()

    async def stop(self) -> None:
        await cancel(*self._keepers.values())
        for pipeline in list(self._state.groups):
            await self._end_epoch(self._state.pipeline_infos[pipeline])
        await asyncio.gather(*self._killings)
        if self._scratch:
            self._scratch.close()

    # Adding and retiring

    async def add(
        self,
        counts: Mapping[m.Role, int],
        version: str,
        progress: Callable[[str], None] = log.info,
        patience: float | None = None,
    ) -> list[PipelineInfo]:
        """All of them, or none. `patience` is how long to wait for room, in place of --placement-timeout."""
        if any(counts.values()) and not self._spec.mode.hosts_may_join:
            have = [(info.role, info.version) for info in self._state.pipeline_infos.values()]
            self._check_this_machine(have + [(role, version) for role in Counter(counts).elements()])
        added = self._list(counts, version)
        for info in added:
            self._begin_epoch(info)

        async def bring_up(info: PipelineInfo) -> None:
            await self._load(info)
            progress(f"{info.id} is ready")
            self._keepers[info.id] = asyncio.create_task(self._keep_alive(info))

        try:
            # All are placed before any is planned: a share depends on who else is on the device.
            await run_all(self._place(info, patience=patience) for info in added)
            if added:
                processes = sum(len(self._state.groups[info.id].hosts) for info in added)
                progress(f"Loading {processes} stage processes")
            await run_all(map(bring_up, added))
        except BaseException:
            for info in added:
                await self._remove(info)
            raise
        return added

    def add_as_lost(self, counts: Mapping[m.Role, int], version: str) -> None:
        """Returns at once. They are tried again and again, as any replacement is."""
        for info in self._list(counts, version):
            info.restarts, info.loss = 1, "a rollout could not bring it back"
            self._keepers[info.id] = asyncio.create_task(self._keep_alive(info))

    def _list(self, counts: Mapping[m.Role, int], version: str) -> list[PipelineInfo]:
        pipeline_infos, added = self._state.pipeline_infos, []
        for role, count in counts.items():
            names = (f"{role}-{number}" for number in itertools.count())
            free = (name for name in names if name not in pipeline_infos)
            added += [PipelineInfo(name, role, version=version) for name in itertools.islice(free, count)]
        pipeline_infos.update((info.id, info) for info in added)
        return added

    def _check_this_machine(self, pipelines: list[tuple[m.Role, str]]) -> None:
        """Of these roles and versions. A plain cluster never grows, so what does not fit is refused without a wait."""
        if not self._gpus_per_rank:
            self._state.shares.check_this_machine(pipelines)
            return
        ranks = sum(self._options.pp(role) * self._options.tp(role) for role, _ in pipelines)
        room = self._spec.gpus * math.floor(1 / self._gpus_per_rank)
        if ranks > room:
            raise NoRoomError(f"That takes {ranks} stage processes, but this machine's GPUs were divided for {room}.")

    async def retire(self, info: PipelineInfo) -> None:
        """Give its requests, on every router, a while to finish. The routers then move those that have not."""
        if info.layout:
            info.state = "draining"
            self._routers.publish()
            await self._routers.until_all(lambda router: info.id not in router.busy, _DRAIN_SECONDS)
        await self._remove(info)

    async def _remove(self, info: PipelineInfo) -> None:
        if keeper := self._keepers.pop(info.id, None):
            await cancel(keeper)
        self.failures.clear(info)
        del self._state.pipeline_infos[info.id]
        await self._end_epoch(info)

    # Starting an epoch

    def _begin_epoch(self, info: PipelineInfo) -> None:
        """Starts that fail share one number, since no router has heard of them."""
        self._state.epochs[info.id] += 1
        info.epoch = self._state.epochs[info.id]
        self._routers.publish()

    async def _place(self, info: PipelineInfo, *, replacing: bool = False, patience: float | None = None) -> None:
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
        group = state.groups[info.id] = ActorGroup(role, assignments, bundle, spec.mode, info.version, together)
        timeout = spec.placement_timeout if patience is None else patience
        silent_wait = min(_SILENT_WAIT_SECONDS, timeout)
        if not await group.find_room(silent_wait):
            if replacing:
                self._note_failure(info, NoRoomError(group.shortage(silent_wait)))
            if not await group.find_room(timeout - silent_wait):
                raise NoRoomError(group.shortage(timeout))
        self.failures.found_room(info)
        self._routers.publish()
        await group.spawn(spec.actors[role], self._checkpoint_in_ray(info.version), spec.placement_timeout)

    def _checkpoint_in_ray(self, version: str) -> "ray.ObjectRef[PinnedCheckpoint]":
        """One copy for all stages, since a tokenizer may take tens of megabytes."""
        versions = self._state.versions
        self._checkpoints_in_ray = {key: each for key, each in self._checkpoints_in_ray.items() if key in versions}
        if version not in self._checkpoints_in_ray:
            self._checkpoints_in_ray[version] = ray.put(versions[version].checkpoint)
        return self._checkpoints_in_ray[version]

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
                "planned_bytes": shard.resident_bytes,
                "instruction_set": None,
            }
            for host, shard in zip(group.hosts, plan.shards, strict=True)
        ]
        self._routers.publish()
        cores = state.shares.cores(group, state.groups.values())
        stores = [await self.stores.open(host.node, info.version) for host in group.hosts]
        layout, loaded, address = await group.start(plan, cores, stores, info.epoch)
        for host, each in zip(group.hosts, loaded, strict=True):
            if each.fingerprint != state.fingerprints.setdefault(info.version, each.fingerprint):
                raise UserError(f"{info.id} on {host.address} has loaded another model than its peers.")
        await self._links.attach(group, state.groups.values())
        info.kernels = "+".join(sorted({each.kernels for each in loaded}))
        self._note_instruction_sets(info, group.instruction_sets)
        info.state, info.layout, info.address, info.problem = "ready", layout, address, None
        self._routers.publish()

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

    async def _keep_alive(self, info: PipelineInfo) -> None:
        while True:
            if info.layout:
                info.loss = await self._watch(info)
                log.error("%s epoch %d is lost and will be replaced: %s", info.id, info.epoch, info.loss)
                info.restarts += 1
                await self._end_epoch(info)
            if info.state == "draining":
                return
            await self._replace(info)
            log.info("%s epoch %d is ready", info.id, info.epoch)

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

    async def _replace(self, info: PipelineInfo) -> None:
        """Tries until the pipeline is ready. Meanwhile, `info.problem` says what is in the way."""
        self._begin_epoch(info)
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                await self._place(info, replacing=True)
                await self._load(info)
            except Exception as error:
                self._note_failure(info, error)
                await self._end_epoch(info)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self.failures.clear(info)
                return

    def _note_failure(self, info: PipelineInfo, error: Exception) -> None:
        self.failures.note(info, error)
        self._routers.publish()

    async def _end_epoch(self, info: PipelineInfo) -> None:
        """End the present epoch, however far it got. Faults are only logged, so that its keeper lives on."""
        group = self._state.groups.pop(info.id, None)
        info.stages, info.layout = [], None
        if info.state == "ready":
            info.state = "starting"
        self._routers.publish()
        if group:
            # Nothing else knows of the group now, so it must be killed even if this task is cancelled.
            killing = asyncio.create_task(_kill(group, info.id))
            self._killings.add(killing)
            killing.add_done_callback(self._killings.discard)
            await asyncio.shield(killing)
