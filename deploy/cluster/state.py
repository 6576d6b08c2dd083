"""All that a supervisor knows. A named cluster saves it in Ray's head, where the next supervisor finds it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from baton.common import messages as m
from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.options import ResolvedOptions
from baton.common.runtime.actor import StageActor
from baton.common.transfer.credentials import Credentials
from baton.deploy.cluster.actor_group import ActorGroup
from baton.deploy.cluster.modes import Mode
from baton.deploy.cluster.rollout import Rollout
from baton.deploy.cluster.shares import Shares
from baton.router.membership import Membership, PipelineInfo


@dataclass(frozen=True)
class ClusterSpec:
    """What is fixed when a cluster starts."""

    mode: Mode
    options: ResolvedOptions
    draft: tuple[str | None, str | None]  # the drafter's name and revision
    credentials: Credentials
    actors: Mapping[m.Role, type[StageActor]]
    scratch: Path
    gpus: int
    placement_timeout: float
    replacement_timeout: float
    log_level: str
    chosen_layout: Mapping[str, int] = field(default_factory=dict)  # the flags that were picked to fit the GPUs
    whole_stages: bool = False  # each stage waits for one host that has room for all its ranks


@dataclass(frozen=True)
class Version:
    """A model that the cluster can load, and the words by which it was asked for."""

    model: str
    revision: str | None
    checkpoint: PinnedCheckpoint


@dataclass
class State:
    spec: ClusterSpec
    versions: dict[str, Version]  # by fingerprint
    serving: str | None  # the version that new calls take; none while a rollout makes them wait
    models: set[tuple[str, str | None]]  # every model and revision that has served, since routers keep their flags
    shares: Shares
    colocated: bool
    rollout: Rollout | None = None  # that is under way
    started: bool = False  # it has had all its first pipelines
    revision: int = 0

    pipeline_infos: dict[str, PipelineInfo] = field(default_factory=dict)
    groups: dict[str, ActorGroup] = field(default_factory=dict)  # of each pipeline's present epoch
    epochs: Counter[str] = field(default_factory=Counter)  # kept after a pipeline is gone, as its name may come back
    pool_tokens: int = 0
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each version, as its first stage computed it
    instruction_sets: dict[str, str] = field(default_factory=dict)  # the first host seen with each
    role_resources: set[str] = field(default_factory=set)  # such as baton_decode, by which hosts are given to a role

    routers: dict[int, str] = field(default_factory=dict)  # the address of each, by its number
    last_router: int = -1
    trial_router: int | None = None

    @classmethod
    def first(cls, spec: ClusterSpec, version: Version) -> Self:
        options, checkpoint = spec.options, version.checkpoint
        fingerprint = checkpoint.fingerprint(options)
        return cls(
            spec=spec,
            versions={fingerprint: version},
            serving=fingerprint,
            models={(version.model, version.revision)},
            shares=Shares(checkpoint.config, options, spec.scratch),
            colocated=not options.prefill_replicas,
        )

    @property
    def options(self) -> ResolvedOptions:
        return self.spec.options

    @property
    def current_version(self) -> str:
        """The one that serves, or that did before the rollout that is under way."""
        version = self.rollout.old if self.rollout else self.serving
        assert version, "only a rollout makes calls wait"
        return version

    @property
    def current(self) -> Version:
        return self.versions[self.current_version]

    def listed(self, role: m.Role) -> list[PipelineInfo]:
        """Those that are meant to stay."""
        return [each for each in self.pipeline_infos.values() if each.role == role and each.state != "draining"]

    def membership(self) -> Membership:
        return Membership(
            revision=self.revision,
            pipeline_infos={name: replace(info) for name, info in self.pipeline_infos.items()},
            routers=dict(self.routers),
            colocated=self.colocated,
            pool_tokens=self.pool_tokens,
            serving=self.serving,
            models={version: (each.model, each.revision) for version, each in self.versions.items()},
            trial_router=self.trial_router,
        )
