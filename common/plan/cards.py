"""The hardware that a layout must fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from baton.common.messages import Role
from baton.common.options import Options
from baton.common.plan.layout import roles, shard_count

USUAL_GPUS_PER_HOST = 8


@dataclass(frozen=True)
class Hosts:
    """How many ranks each host takes."""

    slots: tuple[int, ...]
    role_slots: Mapping[Role, tuple[int, ...]] = field(default_factory=dict)  # of a role that keeps to certain hosts

    @classmethod
    def alike(cls, gpus: int, per_host: int) -> Self:
        """The last one has what is left over."""
        return cls(tuple(min(per_host, gpus - first) for first in range(0, gpus, per_host)))

    @property
    def widest(self) -> int:
        return max(self.slots, default=0)

    def hold(self, layout: Options) -> bool:
        """Whether every stage finds a host for all its ranks. Each stage counts as wide as the widest."""
        tp = max(map(layout.tp, roles(layout)))
        stages = {role: layout.replicas(role) * layout.pp(role) for role in roles(layout)}

        def room(slots: tuple[int, ...]) -> int:
            return sum(each // tp for each in slots)

        own_hosts_suffice = all(stages[role] <= room(self.role_slots.get(role, self.slots)) for role in stages)
        return own_hosts_suffice and sum(stages.values()) <= room(self.slots)

    def can_keep_stages_whole(self, layout: Options) -> bool:
        """Whether a stage may wait for one host with room for all its ranks, without waiting for ever.

        Narrow stages could take a part of the only host that holds a wide one, so the roles must have one width.
        """
        if len(set(map(layout.tp, roles(layout)))) > 1:
            return False
        slots = [self.role_slots.get(role, self.slots) for role in roles(layout)]
        if any(max(each, default=0) < layout.decode_tp for each in slots):
            return False
        more_must_join = shard_count(layout) > sum(self.slots)
        return more_must_join or self.hold(layout)


@dataclass(frozen=True)
class Cards:
    count: int  # with those whose hosts have yet to join
    nbytes: int  # of the smallest
    hosts: Hosts
    per_host: int  # on any host that is added
    are_alike: bool = True
    were_counted: bool = True  # or else there is simply one for each rank of the flags

    def splits_a_stage(self, layout: Options) -> bool:
        """Whether some stage must have ranks on two hosts."""
        widths = set(map(layout.tp, roles(layout)))
        if self.per_host < max(widths) <= self.count:
            return True
        all_have_joined = shard_count(layout) <= sum(self.hosts.slots)
        return len(widths) == 1 and all_have_joined and not Hosts(self.hosts.slots).hold(layout)

    @classmethod
    def alike(cls, count: int, nbytes: int, per_host: int) -> Self:
        return cls(count, nbytes, Hosts.alike(count, per_host), per_host)

    @classmethod
    def on(cls, hosts: Hosts, sizes: Sequence[int]) -> Self:
        return cls(sum(hosts.slots), min(sizes), hosts, hosts.widest, are_alike=len(set(sizes)) == 1)
