"""All that a supervisor knows. A named cluster saves it in Ray's head, where the next supervisor finds it."""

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
from baton.deploy.cluster.reconciler import ROLES, Reconciler
from baton.deploy.cluster.refits import Refits
from baton.deploy.cluster.shares import Shares
from baton.router.membership import Decision, Desired, Membership, PipelineInfo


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
    chosen_layout: Mapping[str, int | str] = field(default_factory=dict)  # the flags that were picked to fit the GPUs
    whole_stages: bool = False  # each stage waits for one host that has room for all its ranks


@dataclass(frozen=True, eq=False)
class Version:
    """A model that the cluster can load, and the words by which it was asked for."""

    model: str
    revision: str | None
    checkpoint: PinnedCheckpoint


@dataclass
class State:
    spec: ClusterSpec
    versions: dict[str, Version]  # by fingerprint
    models: set[tuple[str, str | None]]  # every model and revision that has served, since routers keep their flags
    shares: Shares
    reconciler: Reconciler
    refits: Refits = field(default_factory=Refits)
    started: bool = False  # it has had all its first pipelines
    revision: int = 0

    groups: dict[str, ActorGroup] = field(default_factory=dict)  # of each pipeline's present epoch
    pinned_versions: set[str] = field(default_factory=set)  # whose stores are kept, though no pipeline has them
    decisions: list[Decision] = field(default_factory=list)  # the autoscaler's last
    pool_tokens: int = 0
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each version, as its first stage computed it
    platforms: set[str] = field(default_factory=set)  # of every stage so far, as the cache key names them
    instruction_sets: dict[str, str] = field(default_factory=dict)  # the first host seen with each
    role_resources: set[str] = field(default_factory=set)  # such as baton_decode, by which hosts are given to a role

    routers: dict[int, str] = field(default_factory=dict)  # the address of each, by its number
    last_router: int = -1
    trial_router: int | None = None

    @classmethod
    def first(cls, spec: ClusterSpec, version: Version) -> Self:
        options, checkpoint = spec.options, version.checkpoint
        fingerprint = checkpoint.fingerprint(options)
        desired = Desired(fingerprint, {role: options.replicas(role) for role in ROLES})
        return cls(
            spec=spec,
            versions={fingerprint: version},
            models={(version.model, version.revision)},
            shares=Shares(checkpoint.config, options, spec.scratch),
            reconciler=Reconciler(desired, options.watchdog_timeout),
        )

    @property
    def options(self) -> ResolvedOptions:
        return self.spec.options

    @property
    def pipeline_infos(self) -> dict[str, PipelineInfo]:
        return self.reconciler.pipelines

    @property
    def serving(self) -> str | None:
        return self.reconciler.serving

    @property
    def current_version(self) -> str:
        """The one that serves, or while calls wait, the one that a failed rollout would go back to."""
        return self.serving or self.reconciler.reached.version

    @property
    def current(self) -> Version:
        return self.versions[self.current_version]

    def membership(self) -> Membership:
        return Membership(
            revision=self.revision,
            pipeline_infos={name: replace(info) for name, info in self.pipeline_infos.items()},
            routers=dict(self.routers),
            colocated=self.reconciler.colocated,
            pool_tokens=self.pool_tokens,
            serving=self.serving,
            models={version: (each.model, each.revision) for version, each in self.versions.items()},
            trial_router=self.trial_router,
            desired=self.reconciler.desired,
            decisions=self.decisions,
            waiting_for=self.reconciler.waiting_for(),
            controls=self.refits.published,
        )
