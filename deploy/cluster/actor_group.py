"""The Ray actors of one epoch of one pipeline: placed together, watched together and killed together."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.common import messages as m
from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.progress import Progress
from baton.common.errors import UserError
from baton.common.plan.memory import PipelinePlan
from baton.common.release import PACKAGE, release
from baton.common.runtime.actor import Assignment, Host, Loaded, StageActor
from baton.common.runtime.clock import running_time
from baton.common.runtime.worker import Pulse
from baton.deploy.cluster.modes import Mode
from baton.deploy.cluster.tasks import first_of
from baton.kernels.cpu.cores import CoreShare

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_PROCESS_START_SECONDS = 120.0
"""Added to timeouts during a start, because Python cannot answer while it maps a large library from a cold disk."""
_WRITE_SECONDS = 12.0  # well within the time that a router gives its driver to exit
_ANSWER_SECONDS = 3.0
_POLL_SECONDS = 0.05
_SLOW_STEP_CURE = "if steps are that slow here, raise --watchdog-timeout or lower --chunked-prefill-size"


class Cores(NamedTuple):
    """One shard's part of its host's processor."""

    threads: int
    share: CoreShare | None  # set if the shards on that host take turns on all its cores


class Started(NamedTuple):
    layout: m.Layout
    loaded: list[Loaded]  # one for each shard
    control_address: str  # where routers reach the pipeline


def _find_host(actor: StageActor, cluster_release: str) -> Host:
    """The first call to a stage. It refuses one that runs other code."""
    address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if release() != cluster_release:
        raise UserError(
            f"{actor.assignment.name} on {address} found Baton {release()} in {PACKAGE}, but the cluster runs "
            f"{cluster_release}. Install that code there, or start Baton again if you have changed its files."
        )
    host = actor.host(address)
    return replace(host, node=ray.get_runtime_context().get_node_id())


def _find_instruction_set(actor: StageActor) -> str | None:
    if actor.model.kernels_name != "native":
        return None
    from baton.kernels.cpu.kernels import isas  # imports torch, which only a stage may

    return isas()[0]


async def _gather_replies(calls: Sequence[Awaitable[Result]], task: str = "start") -> list[Result]:
    """Waits for calls to stages. Whatever goes wrong in one is raised as a UserError."""
    try:
        return list(await asyncio.gather(*calls))
    except RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise UserError(*error.cause.args) from None
        log.error("A stage failed to %s: %s", task, str(error).strip())  # with the stage's own traceback
        cause = " ".join(f"{type(error.cause).__name__}: {error.cause}".split())
        raise UserError(f"A stage could not {task}: {cause}") from None
    except RayError as error:
        log.error("A stage died before it could %s: %s", task, str(error).strip())
        if isinstance(error, ActorDiedError) and error.actor_init_failed:  # it could not even read its assignment
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(
                f"A stage could not be made ({cause}); check that its host has Baton {release()}."
            ) from None
        cure = "check its host's free memory, and the router's log"
        raise UserError(f"A stage died before it could {task}; {cure}.") from None


def _abandonable(call: Awaitable[Result]) -> asyncio.Future[Result]:
    """A call to a frozen stage fails once the stage is killed. By then nobody waits, and asyncio would log that."""
    future = asyncio.ensure_future(call)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


def wait_for_writes(actors: Sequence[Any]) -> None:
    """Before a planned kill, so that the cache folder has every prompt that was answered."""
    deadline = running_time() + _WRITE_SECONDS
    for actor in actors:
        with suppress(RayError):  # it is dead or frozen
            while running_time() < deadline and ray.get(actor.has_unwritten.remote(), timeout=_ANSWER_SECONDS):
                time.sleep(_POLL_SECONDS)
    if running_time() >= deadline:
        log.warning("Writes to the cache folder have not ended, so it may lack some of the latest prompts.")


def _heartbeat_period(timeout: float) -> float:
    return min(1.0, timeout / 4)


class ActorGroup:
    """In a named cluster, it outlives the supervisor. A copy from the saved state finds its actors again by name."""

    def __init__(
        self,
        role: m.Role,
        assignments: Sequence[Assignment],
        bundle: dict[str, float],
        mode: Mode,
        version: str = "",
        together: int = 1,
        avoid: Collection[str] = (),
    ) -> None:
        """`bundle` is what one rank needs. Each run of `together` ranks is placed on one host, not among `avoid`."""
        self.role = role
        self.version = version
        self.pipeline = assignments[0].pipeline
        self.name = mode.group_name(self.pipeline)
        self.layout: m.Layout | None = None  # once it has started
        self.hosts: list[Host] = []
        self.instruction_sets: list[str | None] = []  # of each shard that has loaded native kernels
        self._assignments = assignments
        self._bundle = bundle
        self._mode = mode
        self._actors: list[Any] = []
        self._alive: set[int] = set()  # indices of the shards whose processes are not known to have ended
        self._is_lost = False
        self._together = together
        bundles = [{name: amount * together for name, amount in bundle.items()}] * (len(assignments) // together)
        options = mode.lifetime(self.name)
        if avoid:
            options["bundle_label_selector"] = [{"ray.io/node-id": f"!in({','.join(avoid)})"}] * len(bundles)
        self._placement = placement_group(bundles, strategy="PACK", **options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_actors": []}

    def _actor(self, index: int) -> Any:
        """Raises ValueError if one has died since the state was saved, or the group has been killed."""
        if not self._actors:
            self._actors = [ray.get_actor(f"{self.name}/{each}") for each in range(len(self._assignments))]
        return self._actors[index]

    async def call(self, index: int, function: Callable[..., Result], *arguments: object) -> Result:
        """Run `function(actor, *arguments)` in a shard's process."""
        try:
            actor = self._actor(index)
        except ValueError:
            raise UserError(f"{self.pipeline} has been lost.") from None
        (result,) = await _gather_replies([actor.__ray_call__.remote(function, *arguments)], "answer")
        return result  # type: ignore[no-any-return]

    async def find_room(self, seconds: float) -> bool:
        """Whether Ray has reserved the shards' resources by then. It goes on trying afterwards."""
        deadline = running_time() + seconds
        # Not `ready()`, which runs a task and so starts one more process.
        while not await asyncio.to_thread(self._placement.wait, 0.5):
            if running_time() > deadline:
                return False
        return True

    async def spawn(
        self, actor_class: type[StageActor], checkpoint: "ray.ObjectRef[PinnedCheckpoint]", timeout: float
    ) -> None:
        """Start a process for each shard, in the room that was found."""
        remote = ray.remote(actor_class)
        custom = {name: amount for name, amount in self._bundle.items() if name not in ("CPU", "GPU")}
        for index, assignment in enumerate(self._assignments):
            options = remote.options(
                num_cpus=self._bundle["CPU"],
                num_gpus=self._bundle.get("GPU", 0),
                resources=custom,
                max_concurrency=2,  # so that it answers heartbeats while it loads
                max_restarts=0,
                max_task_retries=0,
                enable_task_events=False,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, index // self._together),
                **self._mode.lifetime(f"{self.name}/{index}"),
            )
            self._actors.append(options.remote(assignment, checkpoint))
        try:
            # If a host was lost just now, Ray waits for another without end.
            async with asyncio.timeout(timeout + _PROCESS_START_SECONDS):
                calls = [actor.__ray_call__.remote(_find_host, release()) for actor in self._actors]
                self.hosts = await _gather_replies(calls)
        except TimeoutError:
            raise UserError(f"Ray found room for {self.pipeline}, but did not start its processes.") from None
        self._alive = set(range(len(self.hosts)))

    async def shortage(self) -> str:
        """What it needs, and how much of that is free."""
        free = await asyncio.to_thread(ray.available_resources)
        ranks = len(self._assignments)
        needs = ", ".join(
            f"{amount * ranks:g} {name} ({free.get(name, 0):g} free)" for name, amount in self._bundle.items()
        )
        if self._together > 1:
            needs += f", with each stage's {self._together} ranks on one host"
        return needs

    async def start(self, plan: PipelinePlan, cores: Sequence[Cores], stores: Sequence[Path], epoch: int) -> Started:
        """Load every shard and start its loop.

        A load may take any time, for as long as every shard answers heartbeats.
        """
        timeout = self._assignments[0].options.watchdog_timeout
        starting = _abandonable(self._start(plan, cores, stores, epoch))
        progress = Progress(f"Loading {self.pipeline}", sum(shard.weight_bytes for shard in plan.shards))
        loaded = [0] * len(self._actors)

        def note_loaded(index: int, nbytes: int) -> None:
            loaded[index] = nbytes
            progress.reach(sum(loaded))

        watchers = [_abandonable(self._watch_load(index, timeout, note_loaded)) for index in range(len(loaded))]
        tasks: list[asyncio.Future[Any]] = [starting, *watchers]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if starting in done:
                return starting.result()
            raise UserError(next(watcher.result() for watcher in watchers if watcher in done))
        finally:
            for task in tasks:
                task.cancel()

    async def _watch_load(self, index: int, timeout: float, note_loaded: Callable[[int, int], None]) -> str:
        """Returns only if the shard stops answering, with the reason."""
        period = _heartbeat_period(timeout)
        pid = self.hosts[index].pid
        silence = 0.0
        call = _abandonable(self._actors[index].loaded_bytes.remote())
        while silence < timeout + (0 if self._mode.is_stopped(pid) else _PROCESS_START_SECONDS):
            await asyncio.sleep(period)
            silence += period
            if call.done():
                if call.exception() is None:
                    silence = 0.0
                    note_loaded(index, call.result())
                call = _abandonable(self._actors[index].loaded_bytes.remote())
        return f"{self._assignments[index].name} froze while it loaded: it has not answered for {silence:.0f} s."

    async def _start(self, plan: PipelinePlan, cores: Sequence[Cores], stores: Sequence[Path], epoch: int) -> Started:
        tp = self._assignments[0].options.tp(self.role)
        rendezvous: Sequence[str | None] = [None] * len(self._actors)  # for each stage, where its ranks meet
        if tp > 1:
            rendezvous = await _gather_replies([actor.rendezvous.remote() for actor in self._actors[::tp]])
        loads = [
            actor.load.remote(plan, cores[index].threads, cores[index].share, rendezvous[index // tp], stores[index])
            for index, actor in enumerate(self._actors)
        ]
        loaded: list[Loaded] = await _gather_replies(loads)
        self.instruction_sets = await _gather_replies(
            [actor.__ray_call__.remote(_find_instruction_set) for actor in self._actors]
        )
        shards = tuple(
            m.Shard(assignment.name, each.address, shard.layers, shard.queries)
            for assignment, each, shard in zip(self._assignments, loaded, plan.shards, strict=True)
        )
        layout = m.Layout(self.pipeline, epoch, tp, shards)
        addresses: list[str] = await _gather_replies([actor.start.remote(layout) for actor in self._actors])
        self.layout = layout
        return Started(layout, loaded, control_address=addresses[0])

    async def watch(self, timeout: float) -> str:
        """Returns once the pipeline is lost, with the reason."""
        period = _heartbeat_period(timeout)
        try:
            self._actor(0)
        except ValueError:
            return "a stage died while the supervisor was away"
        pulses: dict[int, Pulse] = {}
        reason = await first_of(*(self._watch(index, timeout, period, pulses) for index in sorted(self._alive)))
        self._is_lost = True
        return reason

    async def _watch(self, index: int, timeout: float, period: float, pulses: dict[int, Pulse]) -> str:
        name = self._assignments[index].name
        silence = 0.0  # seconds since this shard last answered
        stalled = 0.0  # seconds for which its scheduler has waited for a step that no shard is running
        call = None
        while silence < timeout:
            call = call or _abandonable(self._actors[index].pulse.remote())
            # Time is counted in periods of this loop, so a supervisor that was itself held up blames no stage.
            await asyncio.wait([call], timeout=period)
            if not call.done():
                silence += period
                continue
            answered, call = call, None
            try:
                pulse = pulses[index] = answered.result()
            except ActorDiedError:
                self._alive.discard(index)
                return f"{name} died"
            except RayError:  # Ray cannot reach it, which does not mean that it is dead
                silence += period
            else:
                silence = 0.0
                if pulse.error:
                    return f"{name} gave up: {pulse.error}"
                if pulse.busy_for > timeout:
                    return f"{name} has been inside one step for {pulse.busy_for:.0f} s; {_SLOW_STEP_CURE}"
                all_idle = all(not each.busy_for and each.idle_for > period for each in pulses.values())
                stalled = stalled + period if pulse.awaits_step and all_idle else 0.0
                if stalled > timeout + 2 * period:
                    return "a step was lost between its stages"
            await asyncio.sleep(period)
        return f"{name} has not answered for {silence:.0f} s"

    def kill(self) -> None:
        """Unless it is lost, it first finishes its writes to the cache folder."""
        if self.layout and self._assignments[0].options.kv_cache_dir and not self._is_lost:
            with suppress(ValueError):
                wait_for_writes([self._actor(0)])
        for index in self._alive:
            self._mode.kill(self.hosts[index].pid)
        self._alive = set()
        for actor in self._actors:
            ray.kill(actor)
        self._actors = []
        remove_placement_group(self._placement)
