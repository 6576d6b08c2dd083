"""How an engine comes by its cluster. This is the one place that picks a mode, and so who owns the supervisor.

It runs in the Ray driver. Ray reads its environment when it is imported, so whatever imports Ray is imported only once
`ray_session.py` has set that.
"""

import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from baton.common.checkpoints.pinned import PinnedCheckpoint, pin_checkpoint, with_tokenizer
from baton.common.checkpoints.source import is_folder
from baton.common.checkpoints.tokenizer import Exported
from baton.common.models.config import ModelConfig
from baton.common.options import ResolvedOptions
from baton.common.plan.cards import Cards, Hosts
from baton.common.plan.layout import explain_layout, shard_count
from baton.common.plan.resolve import resolve
from baton.deploy.cluster.ray_session import head_address, joined_ray, local_gpu_bytes, local_gpus, local_ray
from baton.deploy.config import Config
from baton.deploy.engine.channel import Actors, ClusterAccess, Saved
from baton.deploy.fitting import Fitted, fit, read_configs
from baton.router.membership import StoppedError

if TYPE_CHECKING:
    from baton.deploy.cluster.modes import Mode
    from baton.deploy.cluster.state import State


class SupervisorHandle(Protocol):
    async def call(self, method: str, *arguments: object) -> Any:
        """One of `SupervisorCalls`."""

    async def gave_up(self) -> str:
        """Returns the reason, once the cluster cannot serve and a new start might."""

    def share_tokenizer(self, exported: Exported) -> None:
        """With the routers that join later."""

    async def close(self) -> None: ...


class OwnSupervisor:
    """It runs on this process's event loop, and its cluster ends with it."""

    def __init__(self, state: "State", say: Callable[[str], None], save: Callable[["State"], None]) -> None:
        from baton.deploy.cluster.supervisor import Supervisor

        save(state)
        self._supervisor = Supervisor(state, progress=say, save=save)

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._supervisor, method)(*arguments)

    async def gave_up(self) -> str:
        return await self._supervisor.pipelines.failures.gave_up()

    def share_tokenizer(self, exported: Exported) -> None:
        """No other router can join."""

    async def close(self) -> None:
        await self._supervisor.stop()


Joined = tuple[ClusterAccess, SupervisorHandle]


@dataclass(frozen=True)
class Joining:
    config: Config
    stack: ExitStack  # holds Ray for as long as the driver runs
    say: Callable[[str], None]
    send: Callable[[Saved], None]
    before_ray_starts: Callable[[], object]

    async def join(self, actors: Actors) -> Joined:
        """It blocks the event loop, which has nothing else to do yet."""
        address, name = self.config.ray_address, self.config.cluster_name
        if address is None:
            return self._plain(actors)
        self.say(f"Joining Ray at {address}")
        scratch = self.stack.enter_context(joined_ray(address, name))
        if name is None:
            return self._on_ray(actors, scratch)
        return await self._named(name, actors, scratch)

    def take_over(self, options: ResolvedOptions, saved: Mapping[str, bytes]) -> SupervisorHandle:
        """From a driver that has frozen, and is not yet dead. It had `saved` these with the engine."""
        address, name = self.config.ray_address, self.config.cluster_name
        if address is None:
            self.before_ray_starts()
            gpus = 0 if self.config.device == "cpu" else local_gpus()
            scratch = self.stack.enter_context(local_ray(shard_count(options), gpus))
        else:
            scratch = self.stack.enter_context(joined_ray(address, name))
        from baton.deploy.cluster.named import RemoteSupervisor
        from baton.deploy.cluster.registry import Registry
        from baton.deploy.engine.takeover import EnginesRegistry, hold_weights_again, move_scratch

        if name:
            if Registry(name).load() is None:
                raise StoppedError(f"The cluster {name} has been stopped.")
            return RemoteSupervisor(name)
        registry = EnginesRegistry(self.send, saved)
        state = registry.load()
        assert state, "a driver saves its state before it has joined"
        hold_weights_again(state, self.stack)
        move_scratch(state, scratch)
        return OwnSupervisor(state, self.say, registry.save)

    def _own_supervisor(self, state: "State") -> OwnSupervisor:
        from baton.deploy.engine.takeover import EnginesRegistry

        return OwnSupervisor(state, self.say, EnginesRegistry(self.send, {}).save)

    def _plain(self, actors: Actors) -> Joined:
        sizes = [] if self.config.device == "cpu" else local_gpu_bytes()
        gpus = len(sizes)
        cards = Cards.on(Hosts((gpus,)), sizes) if sizes else None
        if cards:  # what cannot fit is refused before its weights are downloaded and read
            fit(self.config, read_configs(self.config), cards)
        checkpoint = self.stack.enter_context(self._open_model(lambda read: read()).with_weights_held())
        options = self._fit(checkpoint.config, gpus, cards).options
        self.before_ray_starts()
        self.say("Starting Ray on this machine")
        scratch = self.stack.enter_context(local_ray(shard_count(options), gpus))
        from baton.deploy.cluster.modes import Plain

        state = first_state(Plain(), self.config, actors, checkpoint, options, scratch, gpus)
        return _access(state, router=0, has_folder=not self.config.tokenizer), self._own_supervisor(state)

    def _on_ray(self, actors: Actors, scratch: Path) -> Joined:
        from baton.deploy.cluster.modes import OnRay

        state = self._first_state_on_ray(OnRay(), actors, scratch)
        return _access(state, router=0), self._own_supervisor(state)

    async def _named(self, name: str, actors: Actors, scratch: Path) -> Joined:
        from baton.deploy.cluster.modes import Named
        from baton.deploy.cluster.named import RemoteSupervisor, check_agreement
        from baton.deploy.cluster.registry import Registry

        registry = Registry(name)
        while (state := registry.load()) is None:
            self.say(f"Starting the cluster {name}")
            registry.found(self._first_state_on_ray(Named(name), actors, scratch))
        check_agreement(self.config, state)
        supervisor = RemoteSupervisor(name)
        router = await supervisor.call("take_number")
        self.say(f"This is router {router} of the cluster {name}")
        return _access(state, router, tokenizer=registry.tokenizer()), supervisor

    def _first_state_on_ray(self, mode: "Mode", actors: Actors, scratch: Path) -> "State":
        import ray

        from baton.deploy.cluster.workers import cluster_cards, cluster_hosts, expected_gpus, on_a_worker

        config = self.config
        checkpoint = self._open_model(partial(on_a_worker, timeout=config.placement_timeout))
        gpus = expected_gpus(config.options(), checkpoint.config.layers, ray.cluster_resources())
        cards = None if config.device == "cpu" else cluster_cards()
        options, _, chosen = self._fit(checkpoint.config, gpus, cards)
        on_gpus = options.device == "cuda"
        shares_gpus = on_gpus and shard_count(options) > gpus
        whole_stages = not shares_gpus and cluster_hosts("GPU" if on_gpus else "CPU").can_keep_stages_whole(options)
        return first_state(mode, config, actors, checkpoint, options, scratch, gpus, chosen, whole_stages)

    def _open_model(self, download: Callable[[Callable[[], PinnedCheckpoint]], PinnedCheckpoint]) -> PinnedCheckpoint:
        """`download` runs the reading of a hub model, on a host that needs its weights."""
        config = self.config
        self.say(f"Opening {config.model}")
        names = config.model, config.revision, *config.draft
        read = partial(pin_checkpoint, *names, mtp=config.drafts_with_mtp, quantization=config.quantization)
        checkpoint = read() if is_folder(config.model) else download(read)
        if config.tokenizer in (None, config.model):
            checkpoint.check_has_tokenizer()
            return checkpoint
        return with_tokenizer(checkpoint, str(config.tokenizer))

    def _fit(self, model: ModelConfig, gpus: int, cards: Cards | None) -> Fitted:
        """Without `cards`, their size is not known until the stages have started."""
        if cards:
            fitted = fit(self.config, model, replace(cards, count=gpus))
        else:
            given = self.config.options()
            options = resolve(given, model, gpus=gpus)
            fitted = Fitted(options, explain_layout(given, options, model.layers, gpus), {})
        if fitted.options.device == "cuda":
            self.say(" ".join(fitted.reasons))
        return fitted


def _access(
    state: "State", router: int, *, has_folder: bool = False, tokenizer: Exported | None = None
) -> ClusterAccess:
    credentials, checkpoint = state.spec.credentials, state.current.checkpoint
    return ClusterAccess(router, state.options, credentials, checkpoint, has_folder, tokenizer, head_address())


def first_state(
    mode: "Mode",
    config: Config,
    actors: Actors,
    checkpoint: PinnedCheckpoint,
    options: ResolvedOptions,
    scratch: Path,
    gpus: int,
    chosen_layout: Mapping[str, int | str] | None = None,
    whole_stages: bool = False,
) -> "State":
    from baton.deploy.cluster.state import ClusterSpec, State, Version

    spec = ClusterSpec(
        mode=mode,
        options=options,
        draft=config.draft,
        credentials=mode.credentials(config.cluster_secret or secrets.token_hex(32)),
        actors=actors,
        scratch=scratch,
        gpus=gpus,
        placement_timeout=config.placement_timeout,
        replacement_timeout=config.replacement_timeout,
        log_level=config.log_level,
        chosen_layout=chosen_layout or {},
        whole_stages=whole_stages,
    )
    return State.first(spec, Version(config.model, config.revision, checkpoint))
