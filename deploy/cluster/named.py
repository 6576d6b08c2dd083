"""A named cluster outlives its routers. Its supervisor is a detached Ray actor on Ray's head.

If that dies, Ray starts another, which reads the state from the registry and finds its stages by name. Routers' calls
wait meanwhile, and are then made again, so each of them must be safe to repeat. If it freezes, `deadman.py` kills it.
"""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from baton.common.checkpoints.tokenizer import Exported
from baton.common.errors import UserError
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.resolve import resolve
from baton.deploy.cluster.actor_group import wait_for_writes
from baton.deploy.cluster.deadman import be_watched, frozen_after
from baton.deploy.cluster.modes import Named
from baton.deploy.cluster.ray_session import head_address
from baton.deploy.cluster.registry import Registry
from baton.deploy.cluster.state import State
from baton.deploy.cluster.supervisor import Supervisor
from baton.deploy.config import Config
from baton.router.membership import StoppedError

_SUPERVISOR = "supervisor"
_ON_THE_HEAD = {"node:__internal_head__": 0.001}  # the one node that the cluster cannot lose anyway
_KILL_SECONDS = 30.0
_MOST_CALLS = 10_000  # at a time; each router always has one waiting for news


class _Relay(logging.Handler):
    """Operators read a router's log, so the supervisor's lines appear in each."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self._routers = supervisor.routers
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._routers.relay_log, record.levelno, self.format(record))


class SupervisorActor:
    async def __init__(self, cluster: str) -> None:  # type: ignore[misc]  # Ray runs it on the actor's event loop
        registry = Registry(cluster)
        state = registry.load()
        assert state, "the cluster was stopped"
        self._supervisor = Supervisor(state, save=registry.save)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logger = logging.getLogger("baton")
        logger.setLevel(state.spec.log_level.upper())
        logger.addHandler(_Relay(self._supervisor))
        self._watched = asyncio.create_task(be_watched(head_address(), frozen_after(state.options.watchdog_timeout)))
        self._supervisor.begin()

    async def call(self, method: str, *arguments: object) -> object:
        return await getattr(self._supervisor, method)(*arguments)


class RemoteSupervisor:
    """A router's handle on the supervisor of a named cluster. The first router to make one starts the actor."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        options = ray.remote(SupervisorActor).options(
            name=_SUPERVISOR,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            resources=_ON_THE_HEAD,
            max_restarts=-1,
            max_task_retries=-1,
            max_concurrency=_MOST_CALLS,
            enable_task_events=False,
        )
        self._actor: Any = options.remote(cluster)

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            return await self._call(method, *arguments)
        except StoppedError:
            raise
        except UserError:
            if method == "start":
                self._forget_unless_started()
            raise

    def _forget_unless_started(self) -> None:
        """So that the next router, perhaps with better flags, starts afresh."""
        state = Registry(self._cluster).load()
        if state and not state.started:
            stop_cluster(self._cluster)

    async def _call(self, method: str, *arguments: object) -> Any:
        try:
            return await self._actor.call.remote(method, *arguments)
        except RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise UserError(*error.cause.args) from None
            raise
        except ActorDiedError as error:
            if not error.actor_init_failed:  # Ray restarts it after any other death but `stop_cluster`
                raise StoppedError(f"The cluster {self._cluster} has been stopped.") from None
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(f"The supervisor of {self._cluster} cannot start on Ray's head: {cause}") from None

    async def gave_up(self) -> str:
        """Never, since a new router would find the cluster no different."""
        return await asyncio.Future[str]()

    def share_tokenizer(self, exported: Exported) -> None:
        Registry(self._cluster).share_tokenizer(exported)

    async def close(self) -> None:
        """The cluster lives on."""


def stop_cluster(cluster: str) -> bool:
    """Ends all its processes, whichever release started them. Returns whether there was such a cluster."""
    registry = Registry(cluster)
    existed = registry.erase()  # first, so that no router joins meanwhile
    existed |= _kill_supervisor()
    actors = []
    for name in ray.util.list_named_actors():
        with suppress(ValueError):  # it has just died
            actors.append(ray.get_actor(name))
    wait_for_writes([actor for actor in actors if hasattr(actor, "has_unwritten")])
    for actor in actors:
        ray.kill(actor)
    Named(cluster).remove_groups()
    registry.erase()  # what the supervisor saved meanwhile
    return existed


def _kill_supervisor() -> bool:
    """Returns once it is dead, since until then it could start a pipeline. False if there is none."""
    try:
        actor = ray.get_actor(_SUPERVISOR)
    except ValueError:
        return False
    ray.kill(actor)
    with suppress(RayError):  # which is the answer that we wait for
        while True:
            ray.get(actor.__ray_ready__.remote(), timeout=_KILL_SECONDS)
    return True


def check_agreement(config: Config, state: State) -> None:
    """Raises UserError unless a router with this config would have started the same cluster."""
    if difference := _difference(config, state):
        theirs, ours = difference
        raise UserError(
            f"The cluster {config.cluster_name} has {theirs}, but this router has {ours}; "
            "give it the same, or another --cluster-name."
        )


def _difference(config: Config, state: State) -> tuple[str, str] | None:
    current = state.current
    if (config.model, config.revision) not in state.models:
        return f"the model {_model(current.model, current.revision)}", _model(config.model, config.revision)
    if config.draft != state.spec.draft:
        return _drafter(*state.spec.draft), _drafter(*config.draft)
    if config.drafts_with_mtp != (state.options.speculative_algorithm == "mtp"):
        name = "speculative_algorithm"
        return _setting(name, state.options.speculative_algorithm), _setting(name, config.speculative_algorithm)
    if config.quantization != state.options.quantization:
        return _setting("quantization", state.options.quantization), _setting("quantization", config.quantization)
    if config.cluster_secret not in (None, state.spec.credentials.secret):
        return "one --cluster-secret", "another"
    flags = {name: value for name, value in config.options().model_dump(exclude_unset=True).items() if value != "auto"}
    given = Options(**{**state.spec.chosen_layout, **flags})
    options = resolve(given, current.checkpoint.config, gpus=state.spec.gpus)
    scaled_to = {f"{role}_replicas": count for role, count in state.reconciler.desired.pipelines.items()}
    given_first = sorted(ResolvedOptions.model_fields, key=lambda name: name not in config.model_fields_set)
    for name in given_first:
        theirs, ours = getattr(state.options, name), getattr(options, name)
        if ours in (theirs, scaled_to.get(name, theirs)):
            continue
        if name == "links_fall_back":
            return _transport(state.options), _transport(options)
        return _setting(name, theirs), _setting(name, ours)
    return None


def _model(model: str, revision: str | None) -> str:
    return f"{model} at {revision}" if revision else model


def _drafter(model: str | None, revision: str | None) -> str:
    return _setting("speculative_draft_model_path", model and _model(model, revision))


def _transport(options: ResolvedOptions) -> str:
    """That links fall back is all that is left of "auto" once the transport is settled."""
    return _setting("kv_transport", "auto" if options.links_fall_back else options.kv_transport)


def _setting(name: str, value: object) -> str:
    if name == "kernels_fall_back":
        return "--kernels auto" if value else "--kernels triton"
    flag = "--" + name.replace("_", "-")
    if value is None or value is False:
        return f"no {flag}"
    return flag if value is True else f"{flag} {value}"
