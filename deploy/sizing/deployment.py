"""Turns a layout's flags into what a simulation needs, through the memory plan that a server would make."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from baton.common.messages import Role
from baton.common.models.config import ModelConfig
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.layout import roles, shard_count
from baton.common.plan.limits import scheduler_limits
from baton.common.plan.memory import PipelinePlan, plan_pipeline, share_bytes
from baton.common.plan.resolve import resolve
from baton.common.plan.sharing import all_shards, stored_bytes
from baton.deploy.sizing.profile import Profile
from baton.deploy.sizing.specs import Network, PipelineSpec, RouterCosts
from baton.deploy.sizing.times import StageTimes, network_of, router_costs_of
from baton.kernels.cpu.cores import takes_turns

USUAL_WIDTHS = (1, 2, 4, 8)
_NEVER = 1e9


@dataclass(frozen=True)
class Deployment:
    specs: Mapping[Role, PipelineSpec]  # without prefill's if it is colocated
    counts: Mapping[Role, int]
    network: Network
    router_costs: RouterCosts
    on_one_host: bool = False  # of CPU cores, with one router. Otherwise each rank has a device.
    shared_cores: int | None = None  # if its stages take turns there

    @property
    def devices(self) -> int:
        if self.on_one_host:
            return 1
        return sum(count * self.specs[role].devices for role, count in self.counts.items())

    @property
    def reader(self) -> Role:
        """The role that reads long prompts."""
        return "prefill" if "prefill" in self.specs else "decode"

    def with_count(self, role: Role, count: int) -> Self:
        return replace(self, counts={**self.counts, role: count})


class Planner:
    def __init__(self, config: ModelConfig, profile: Profile) -> None:
        self.config = config
        self.profile = profile
        self._plans: dict[tuple[Role, ResolvedOptions, int], PipelinePlan] = {}

    def resolve(self, flags: Options) -> ResolvedOptions:
        return resolve(flags, self.config, gpus=shard_count(flags) if self.profile.device.kind == "cuda" else 0)

    def deploy(self, options: ResolvedOptions, *, on_one_host: bool) -> Deployment:
        """Raises UserError if it does not fit."""
        profile, shards = self.profile, shard_count(options)
        cores = profile.device.cores
        in_turns = on_one_host and all(
            takes_turns(options.kernels, options.tp(role), cores, shards) for role in roles(options)
        )
        slowdown = 1.0
        if on_one_host and not in_turns:  # each has a fixed part of the cores, and time is taken to follow that
            slowdown = cores / (cores // shards) if cores >= shards else shards
        return Deployment(
            specs={role: self._spec(options, role, on_one_host, slowdown) for role in roles(options)},
            counts={role: options.replicas(role) for role in roles(options)},
            network=network_of(profile),
            router_costs=router_costs_of(profile.python),
            on_one_host=on_one_host,
            shared_cores=cores if in_turns else None,
        )

    def _spec(self, options: ResolvedOptions, role: Role, on_one_host: bool, slowdown: float) -> PipelineSpec:
        tp, config = options.tp(role), self.config
        times = self.profile.rank(tp)
        plan = self._plan(options, role, shard_count(options) if on_one_host else 1)
        stages = [StageTimes(self.profile, config, options, tp, shard.layers, slowdown) for shard in plan.shards[::tp]]
        # How often a draft is right depends on the text, so the prediction has none.
        limits = replace(scheduler_limits(config, options, plan), draft_tokens=0, transfer_timeout=_NEVER)
        return PipelineSpec(tuple(stage.spec() for stage in stages), limits, tp, 1 / times.write_bytes_per_second)

    def _plan(self, options: ResolvedOptions, role: Role, shards_on_device: int) -> PipelinePlan:
        key = role, options.model_copy(update={"decode_replicas": min(options.decode_replicas, 2)}), shards_on_device
        if key not in self._plans:
            share, charge = share_bytes(self.profile.device.nbytes, options, shards_on_device), None
            if shards_on_device > 1:  # they map one copy of the weights
                charge = math.ceil(stored_bytes(self.config, options, all_shards(options)) / shards_on_device)
            self._plans[key] = plan_pipeline(self.config, options, role, share, charge)
        return self._plans[key]
