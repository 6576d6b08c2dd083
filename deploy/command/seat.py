"""How `baton serve` comes by its cluster: it starts one of its own, or joins a named one, founding it if need be."""

import asyncio
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from baton.common.checkpoints.snapshot import Snapshot, take_snapshot, with_tokenizer
from baton.common.checkpoints.source import is_folder
from baton.common.checkpoints.tokenizer import Exported, export
from baton.common.messages import Role
from baton.common.options import ResolvedOptions
from baton.common.plan.layout import explain_layout, shard_count
from baton.common.plan.resolve import resolve
from baton.common.runtime.actor import StageActor
from baton.common.transfer.credentials import Credentials, between_hosts
from baton.deploy.cluster.ray_session import joined_ray, local_gpus, local_ray
from baton.deploy.command.signals import Signals
from baton.deploy.config import Config
from baton.router.membership import SupervisorCalls

if TYPE_CHECKING:  # these import Ray, which reads its environment at that moment
    from baton.deploy.cluster.registry import Registry
    from baton.deploy.cluster.state import State
    from baton.deploy.cluster.supervisor import Supervisor

Actors = Mapping[Role, type[StageActor]]


@dataclass(frozen=True)
class Seat:
    """A router's place in its cluster."""

    router: int
    options: ResolvedOptions
    credentials: Credentials
    snapshot: Snapshot
    has_folder: bool  # this host has the snapshot's small files, in its folder
    supervisor: SupervisorCalls
    own_supervisor: "Supervisor | None" = None  # the same, if the cluster ends with this router
    registry: "Registry | None" = None  # if it does not

    @contextmanager
    def small_files(self) -> Iterator[Path]:
        """A folder that holds them. A copy lasts only for the start, so a router that is killed leaves none behind."""
        if self.has_folder:
            yield self.snapshot.folder
            self.snapshot.check_unchanged()
            return
        with tempfile.TemporaryDirectory(prefix="baton-router-") as folder:
            for name, content in self.snapshot.files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content)
            yield Path(folder)

    def tokenizer(self, folder: Path) -> Exported:
        if self.registry and (shared := self.registry.tokenizer()):
            return shared
        exported = export(folder)
        if self.registry:
            self.registry.share_tokenizer(exported)
        return exported


def take_seat(config: Config, actors: Actors, stack: ExitStack, signals: Signals, say: Callable[[str], None]) -> Seat:
    if config.cluster_name:
        return _join_named_cluster(config, config.cluster_name, actors, stack, say)
    if config.ray_address:
        say(f"Joining Ray at {config.ray_address}")
        scratch = stack.enter_context(joined_ray(config.ray_address))
        snapshot = _open_model(config, say)
        gpus = _cluster_gpus(config, snapshot)
    else:
        snapshot = stack.enter_context(_open_model(config, say).with_weights_held())
        gpus = 0 if config.device == "cpu" else local_gpus()
    options = _resolve(config, snapshot, gpus, say)
    signals.defer()
    if not config.ray_address:
        say("Starting Ray on this machine")
        scratch = stack.enter_context(local_ray(shard_count(options), gpus))
    from baton.deploy.cluster.supervisor import Supervisor

    state = first_state(config, actors, snapshot, options, scratch, gpus)
    supervisor = Supervisor(state, progress=say)
    has_folder = not (config.ray_address or config.tokenizer)
    return Seat(0, options, state.charter.credentials, snapshot, has_folder, supervisor, own_supervisor=supervisor)


def _join_named_cluster(
    config: Config, name: str, actors: Actors, stack: ExitStack, say: Callable[[str], None]
) -> Seat:
    assert config.ray_address
    say(f"Joining Ray at {config.ray_address}")
    scratch = stack.enter_context(joined_ray(config.ray_address, name))
    from baton.deploy.cluster.named import RemoteSupervisor, check_agreement
    from baton.deploy.cluster.registry import Registry

    registry = Registry(name)
    while (state := registry.load()) is None:
        say(f"Starting the cluster {name}")
        snapshot = _open_model(config, say)
        gpus = _cluster_gpus(config, snapshot)
        registry.found(first_state(config, actors, snapshot, _resolve(config, snapshot, gpus, say), scratch, gpus))
    check_agreement(config, state)
    supervisor = RemoteSupervisor(name)
    router = asyncio.run(supervisor.take_number())
    say(f"This is router {router} of the cluster {name}")
    credentials, snapshot = state.charter.credentials, state.current.snapshot
    return Seat(
        router, state.options, credentials, snapshot, has_folder=False, supervisor=supervisor, registry=registry
    )


def _open_model(config: Config, say: Callable[[str], None]) -> Snapshot:
    say(f"Opening {config.model}")
    read = partial(take_snapshot, config.model, config.revision, *config.draft)
    if config.ray_address and not is_folder(config.model):
        from baton.deploy.cluster.workers import on_a_worker

        snapshot = on_a_worker(read, config.placement_timeout)
    else:
        snapshot = read()
    return snapshot if config.tokenizer in (None, config.model) else with_tokenizer(snapshot, str(config.tokenizer))


def _resolve(config: Config, snapshot: Snapshot, gpus: int, say: Callable[[str], None]) -> ResolvedOptions:
    options = resolve(config.options(), snapshot.config, gpus=gpus)
    if options.device == "cuda":
        say(" ".join(explain_layout(config.options(), options, snapshot.config.layers, gpus)))
    return options


def _cluster_gpus(config: Config, snapshot: Snapshot) -> int:
    import ray

    from baton.deploy.cluster.workers import expected_gpus

    return expected_gpus(config.options(), snapshot.config.layers, ray.cluster_resources())


def first_state(
    config: Config, actors: Actors, snapshot: Snapshot, options: ResolvedOptions, scratch: Path, gpus: int
) -> "State":
    from baton.deploy.cluster.state import Charter, State, Version

    secret = config.cluster_secret or secrets.token_hex(32)
    charter = Charter(
        name=config.cluster_name,
        local=not config.ray_address,
        options=options,
        draft=config.draft,
        credentials=between_hosts(secret) if config.ray_address else Credentials(secret),
        actors=actors,
        scratch=scratch,
        gpus=gpus,
        placement_timeout=config.placement_timeout,
        replacement_timeout=config.replacement_timeout,
        log_level=config.log_level,
    )
    return State.first(charter, Version(config.model, config.revision, snapshot))
