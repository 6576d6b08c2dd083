"""How the shards on a host divide its memory and its cores."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from baton.common import messages as m
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import CPU_PROCESS
from baton.common.plan.host import memory_bytes
from baton.common.plan.memory import PipelinePlan, ShardPlan, format_bytes, plan_pipeline, share_bytes
from baton.common.plan.sharing import GPU_HOST_FRACTION_FOR_RECEIVED, stored_bytes, uses_store
from baton.common.plan.tiers import host_tier_flag
from baton.common.plan.updates import gpu_room_cure, nccl_receiver_bytes
from baton.common.runtime.actor import Host
from baton.deploy.cluster.actor_group import ActorGroup, Cores
from baton.deploy.cluster.scratch import CORES_FILE
from baton.kernels.cpu import cores


class NoRoomError(UserError):
    """No host has room for a pipeline. Starting Baton again would not help, so the server waits for one."""


class Resident(NamedTuple):
    """A shard on a device."""

    role: m.Role
    shard: int
    version: str


class Share(NamedTuple):
    """What each shard on a device may use."""

    nbytes: int
    weight_charge: int | None  # on a CPU, its part of the host's one copy of the weights

    @property
    def room(self) -> int:
        return self.nbytes - (self.weight_charge or 0)


def _residents(groups: Collection[ActorGroup]) -> defaultdict[str, list[Resident]]:
    """By device."""
    residents = defaultdict(list)
    for each in groups:
        for index, host in enumerate(each.hosts):
            residents[host.device].append(Resident(each.role, index, each.version))
    return residents


class Shares:
    def __init__(self, config: ModelConfig, options: ResolvedOptions, scratch: Path) -> None:
        self.plans: dict[m.Role, PipelinePlan] = {}
        self.received: dict[str, int] = {}  # by version: the bytes that a trainer has sent, which each host keeps too
        self._config = config
        self._options = options
        self._scratch = scratch
        self._slots: defaultdict[str, dict[tuple[str, int], int]] = defaultdict(dict)  # by host
        self._usual_shards: dict[str, int] = {}  # on each host, when it last ran one version
        self._stored: defaultdict[str, set[Resident]] = defaultdict(set)  # by device: those whose weights it has kept

    def plan(self, group: ActorGroup, groups: Collection[ActorGroup]) -> PipelinePlan:
        """A role's first plan stays for good, so that a request which was accepted fits every later pipeline."""
        residents = _residents(groups)
        if group.role not in self.plans:
            devices = {
                host.device: host.device_bytes for each in groups if each.role == group.role for host in each.hosts
            }
            shares = [self._share(size, residents[device]) for device, size in devices.items()]
            self.plans[group.role] = self._plan(group.role, min(shares, key=lambda share: share.room))
        plans = self._with_staging(self.plans) if group.role == "prefill" else self.plans
        grown = [group] if plans is self.plans else groups
        for host in {host.device: host for each in grown for host in each.hosts}.values():
            who = f"With {group.pipeline}, the stages on {host.address}"
            self._check(who, residents[host.device], self._stored[host.device], plans, host.device_bytes)
        for host in {host.address: host for host in group.hosts}.values():
            self._check_tiers_beside_gpus(host, groups)
        self.plans = plans
        for index, host in enumerate(group.hosts):
            self._stored[host.device].add(Resident(group.role, index, group.version))
        return self.plans[group.role]

    def _check_tiers_beside_gpus(self, host: Host, groups: Collection[ActorGroup]) -> None:
        """They are in no GPU's share, and the system would kill a stage for them."""
        planned = sum(shard.host_tier_bytes for other, shard in self._planned(groups) if other.address == host.address)
        budget = share_bytes(host.memory_bytes, self._options, 1)
        if planned > budget and (flag := host_tier_flag(self._options)):
            raise NoRoomError(
                f"The cache tiers on {host.address} would need {format_bytes(planned)} of {format_bytes(budget)} "
                f"of host memory; lower {flag}."
            )

    def _planned(self, groups: Collection[ActorGroup]) -> list[tuple[Host, ShardPlan]]:
        """Each shard that has been placed, if its role has a plan."""
        planned = (each for each in groups if each.role in self.plans)
        return [pair for each in planned for pair in zip(each.hosts, self.plans[each.role].shards, strict=False)]

    def keep_only(self, versions: set[str]) -> None:
        """The hosts are about to drop their stores of all other versions."""
        for stored in self._stored.values():
            stored -= {each for each in stored if each.version not in versions}
        self.received = {version: nbytes for version, nbytes in self.received.items() if version in versions}

    def room_for_update(self, groups: Collection[ActorGroup]) -> int:
        """Raises NoRoomError unless each host can hold a second store. Returns what is left for tensors as sent."""
        hosts = {host.device: host for group in groups for host in group.hosts}
        if self._options.device != "cpu":
            by_address = {host.address: host for host in hosts.values()}
            return min(self._room_beside_gpus(host, groups) for host in by_address.values())
        left = []
        for device, residents in _residents(groups).items():
            stored = self._stored[device] | {each._replace(version="the next") for each in residents}
            who = f"With a second copy of the weights, the stages on {hosts[device].address}"
            left.append(self._check(who, residents, stored, self.plans, hosts[device].device_bytes))
        return max(min(left) - CPU_PROCESS, 0)  # which receives them

    def _room_beside_gpus(self, host: Host, groups: Collection[ActorGroup]) -> int:
        planned = sum(shard.host_bytes for other, shard in self._planned(groups) if other.address == host.address)
        planned += sum(self.received.values())
        if uses_store(self._config, self._options, host.memory_bytes):
            places = ((each.role, *place) for each in groups for place in enumerate(each.hosts))
            own = [(role, index) for role, index, other in places if other.address == host.address]
            planned += 2 * stored_bytes(self._config, self._options, own)
        if planned > host.memory_bytes:
            flag = host_tier_flag(self._options) or "--max-running-requests"
            raise NoRoomError(
                f"With a second copy of the weights, {host.address} would need {format_bytes(planned)} of "
                f"{format_bytes(host.memory_bytes)} of host memory; lower {flag}."
            )
        return min(host.memory_bytes - planned, int(GPU_HOST_FRACTION_FOR_RECEIVED * host.memory_bytes))

    def check_nccl_receivers(
        self, groups: Collection[ActorGroup], receivers: Mapping[str, int], tensor_bytes: int
    ) -> None:
        """Raises NoRoomError unless each of those GPUs has room for that many receivers, and for one such tensor."""
        left: dict[str, int] = {}
        planned = self._planned(groups)
        for host, shard in planned:
            left[host.device] = left.get(host.device, host.device_bytes) - shard.total_bytes
        for host, _ in planned:
            needed = nccl_receiver_bytes(receivers.get(host.device, 0), tensor_bytes)
            if host.device in receivers and needed > left[host.device]:
                raise NoRoomError(
                    f"To receive over NCCL takes {format_bytes(needed)} of a GPU on {host.address}, where the stages "
                    f"leave {format_bytes(left[host.device])}; {gpu_room_cure(needed, host.device_bytes)}."
                )

    def rename(self, old: str, new: str) -> None:
        """The shards have taken other weights in place."""
        for stored in self._stored.values():
            stored |= {each._replace(version=new) for each in stored if each.version == old}

    def check_this_machine(self, pipelines: Collection[tuple[m.Role, str]]) -> None:
        """Refuse roles and versions that do not fit this machine. Starting their processes could already exhaust it."""
        options, memory = self._options, memory_bytes()
        residents = [
            Resident(role, index, version)
            for role, version in pipelines
            for index in range(options.pp(role) * options.tp(role))
        ]
        share = self._share(memory, residents)
        plans = {role: self.plans.get(role) or self._plan(role, share) for role in dict(pipelines)}
        if "prefill" in plans:
            plans = self._with_staging(plans)
        self._check(f"{len(residents)} stage processes", residents, set().union(*self._stored.values()), plans, memory)

    def _with_staging(self, plans: dict[m.Role, PipelinePlan]) -> dict[m.Role, PipelinePlan]:
        """Decode's plan from a colocated start has no memory for the KV that prefill will send it."""
        if self._options.prefill_replicas or "decode" not in plans:
            return plans
        decode = plans["decode"]
        options = self._options.model_copy(update={"prefill_replicas": 1, "max_total_tokens": decode.tokens})
        receiving = plan_pipeline(self._config, options, "decode", sys.maxsize)
        shards = tuple(
            replace(shard, staging_bytes=other.staging_bytes)
            for shard, other in zip(decode.shards, receiving.shards, strict=True)
        )
        return plans | {"decode": replace(decode, shards=shards)}

    def _share(self, device_bytes: int, residents: Collection[Resident]) -> Share:
        on_cpu = self._options.device == "cpu"
        charge = math.ceil(self._stored_bytes(residents) / len(residents)) if on_cpu else None
        return Share(share_bytes(device_bytes, self._options, len(residents)), charge)

    def _stored_bytes(self, residents: Collection[Resident]) -> int:
        """One copy of each version."""
        shards = defaultdict(list)
        for role, index, version in residents:
            shards[version].append((role, index))
        return sum(stored_bytes(self._config, self._options, each) for each in shards.values())

    def _plan(self, role: m.Role, share: Share) -> PipelinePlan:
        options = self._options
        if not options.replicas(role):  # a server that started colocated, whose options plan for no transfers
            options = options.model_copy(update={"prefill_replicas": 1})
        return plan_pipeline(self._config, options, role, share.nbytes, share.weight_charge)

    def _check(
        self,
        who: str,
        residents: Collection[Resident],
        stored: set[Resident],
        plans: Mapping[m.Role, PipelinePlan],
        device_bytes: int,
    ) -> int:
        """Returns the bytes that are left."""
        shards = [plans[role].shards[index] for role, index, _ in residents if role in plans]
        on_cpu = self._options.device == "cpu"
        weights = self._stored_bytes({*residents, *stored}) if on_cpu else sum(shard.weight_bytes for shard in shards)
        if on_cpu:
            weights += sum(self.received.values())
        planned = weights + sum(shard.bytes_beside_weights for shard in shards)
        budget = share_bytes(device_bytes, self._options, 1)
        if planned > budget:
            raise NoRoomError(
                f"{who} would need {format_bytes(planned)} of {format_bytes(budget)}; "
                "ask for fewer pipelines, or start with a smaller --max-total-tokens."
            )
        return budget - planned

    def cores(self, group: ActorGroup, groups: Collection[ActorGroup]) -> list[Cores]:
        """Threads for each shard, and its place in the host's turns if the shards there take turns."""
        sharing = self._lasting_shards(group.version, groups)
        # Later stages get lower slots, which win ties, so that chunks finish in order.
        for index, host in reversed(list(enumerate(group.hosts))):
            slots = self._slots[host.address]
            slots.setdefault((group.pipeline, index), len(slots))
        kernels, tp = self._options.kernels, self._options.tp(group.role)
        divided: list[Cores] = []
        for index, host in enumerate(group.hosts):
            slot = self._slots[host.address][group.pipeline, index]
            shards = sharing[host.address]
            if cores.takes_turns(kernels, tp, host.cpus, shards) and slot < cores.SLOTS:
                share = cores.CoreShare(str(self._scratch / CORES_FILE), slot, urgent=group.role == "decode")
                divided.append(Cores(threads=host.cpus, share=share))
            else:
                divided.append(Cores(threads=max(1, host.cpus // shards), share=None))
        return divided

    def _lasting_shards(self, version: str, groups: Collection[ActorGroup]) -> Counter[str]:
        """On each host. A shard keeps its threads for life, so it counts those that a rollout will leave."""
        own = Counter(host.address for each in groups if each.version == version for host in each.hosts)
        if any(each.version != version for each in groups):
            return own | Counter(self._usual_shards)
        self._usual_shards = dict(own)
        return own
