"""Carries out the actions that `rollout.py` decides on."""

import logging
from contextlib import ExitStack, suppress

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.errors import UserError
from baton.deploy.cluster.pipelines import ROLES, Pipelines
from baton.deploy.cluster.rollout import Abandon, Action, Done, Drain, Retire, Rollout, Serve, Start
from baton.deploy.cluster.router_table import RouterTable
from baton.deploy.cluster.shares import NoRoomError
from baton.deploy.cluster.state import State, Version
from baton.deploy.cluster.tasks import run_all

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5.0  # for Ray to find room, before an old pipeline is retired to make some


def _read_checkpoints(serving: PinnedCheckpoint, model: str, revision: str | None) -> tuple[PinnedCheckpoint, bool]:
    """The new one, and whether the files of the serving one are intact."""
    from baton.common.checkpoints.successor import take_successor  # imports numpy, which a router does without

    new = take_successor(serving, model, revision)
    with suppress(UserError, OSError):
        if serving.hub_id is None:
            serving.check_unchanged()
        return new, True
    return new, False


class Rollouts:
    def __init__(self, state: State, routers: RouterTable, pipelines: Pipelines) -> None:
        self._state = state
        self._routers = routers
        self._pipelines = pipelines
        self._held_files: dict[str, ExitStack] = {}  # by version

    async def roll_out(self, model: str, revision: str | None) -> str:
        """Returns the version that now serves, or raises UserError with the old one serving."""
        state = self._state
        model = state.spec.mode.name_for_stages(model)
        checkpoint, old_is_intact = await self._read(model, revision)
        old, new = state.current_version, checkpoint.fingerprint(state.options)
        if new == old:
            state.models.add((model, revision))
            self._routers.publish()
            return old
        self._held_files[new] = ExitStack()
        with suppress(OSError):  # a file has gone, which the load will report
            checkpoint = self._held_files[new].enter_context(state.spec.mode.hold_weights(checkpoint))
        log.info("Rolling out %s as version %s", model, new)
        state.versions[new] = Version(model, revision, checkpoint)
        wanted = {role: len(state.listed(role)) for role in ROLES}
        state.rollout = Rollout(old, new, wanted, can_reread_old=old_is_intact and state.options.device == "cpu")
        if failure := await self.finish():
            raise UserError(f"The rollout failed, and the server stays on its old weights. {failure}")
        return new

    async def _read(self, model: str, revision: str | None) -> tuple[PinnedCheckpoint, bool]:
        """On a stage's host, which needs the files anyway, and in a process that no stream waits for."""
        nodes = [host.node for group in self._state.groups.values() for host in group.hosts]
        strategy = NodeAffinitySchedulingStrategy(nodes[0], soft=True) if nodes else None
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_read_checkpoints)
        try:
            call = task.options(scheduling_strategy=strategy).remote(self._state.current.checkpoint, model, revision)
            result: tuple[PinnedCheckpoint, bool] = await call
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, UserError):
                raise UserError(*cause.args) from None
            log.error("Reading %s failed: %s", model, str(error).strip())
            raise UserError(f"Reading {model} failed with {type(cause).__name__}; see the server's log.") from None
        return result

    async def finish(self) -> str | None:
        """Take the rollout that is under way to its end. Returns why it went back, if it did."""
        state, rollout = self._state, self._state.rollout
        assert rollout
        while True:
            self._keep_weights_of(rollout.versions_to_keep(state.pipeline_infos.values()))
            action = rollout.next_action(state.pipeline_infos.values(), state.serving)
            if isinstance(action, Done):
                break
            await self._take(action, rollout)
        state.rollout = None
        state.versions = {action.version: state.versions[action.version]}
        state.models.add((state.current.model, state.current.revision))
        state.fingerprints = {
            version: each for version, each in state.fingerprints.items() if version == action.version
        }
        for version in self._held_files.keys() - {action.version}:
            self._held_files.pop(version).close()
        self._keep_weights_of({action.version})
        await self._routers.until_all(lambda _: True)
        log.info("Version %s serves, on %s", action.version, ", ".join(state.pipeline_infos))
        return rollout.failure

    def _keep_weights_of(self, versions: set[str]) -> None:
        """Saves the state first, so that no later supervisor counts on weights that are gone."""
        self._state.shares.keep_only(versions)
        self._routers.publish()
        self._pipelines.stores.keep_only(versions)

    async def _take(self, action: Action, rollout: Rollout) -> None:
        state, pipelines = self._state, self._pipelines
        match action:
            case Start():
                await self._start(action, rollout)
            case Serve():
                state.serving = action.version
            case Retire():
                info = state.pipeline_infos[action.pipeline]
                log.info("Retiring %s to make room", info.id)
                rollout.expect_room_of(info.role)
                await pipelines.retire(info)
            case Drain():
                rollout.expect_all_room()
                await self._drain(action)
            case Abandon():
                pipelines.add_as_lost(action.counts, action.version)

    async def _drain(self, drain: Drain) -> None:
        """Routers see no outage on a version that is leaving, so its calls would wait for a lost pipeline for ever.

        One that cannot be replaced is therefore retired early. Decode then reads the prompts, or the calls fail.
        """
        state, timeout = self._state, self._state.options.watchdog_timeout
        waiting = "" if state.serving else "; new ones wait"
        log.info("Waiting for the last calls on version %s%s", drain.version, waiting)
        left, stuck = list(drain.pipelines), set[str]()
        while not await self._routers.until_all(lambda router: drain.version not in router.versions, timeout):
            was_stuck, stuck = stuck, {name for name in left if state.pipeline_infos[name].problem}
            for name in sorted(stuck & was_stuck):
                log.warning("Retiring %s before its last call, since it cannot be replaced", name)
                left.remove(name)
                await self._pipelines.retire(state.pipeline_infos[name])
        await run_all(self._pipelines.retire(state.pipeline_infos[name]) for name in left)

    async def _start(self, start: Start, rollout: Rollout) -> None:
        patience = None if start.waits_for_room else _PATIENCE_SECONDS
        try:
            await self._pipelines.add(start.counts, start.version, patience=patience)
        except NoRoomError as error:
            log.info("No room for version %s yet: %s", start.version, error)
            rollout.found_no_room(start, str(error))
        except UserError as error:
            log.error("Version %s could not start: %s", start.version, error)
            rollout.failed(str(error))
        except Exception as error:  # our own fault, but one whole version must serve all the same
            log.exception("Version %s could not start", start.version)
            rollout.failed(f"The supervisor met {type(error).__name__}; see its log.")
        else:
            rollout.started()
