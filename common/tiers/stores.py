"""Opens a shard's store for each tier of its plan."""

from baton.common.messages import TierName
from baton.common.options import ResolvedOptions
from baton.common.plan.memory import PipelinePlan
from baton.common.tiers.host import HostStore
from baton.common.tiers.store import Store


def open_stores(options: ResolvedOptions, plan: PipelinePlan, index: int) -> dict[TierName, Store]:
    stores: dict[TierName, Store] = {}
    for tier in plan.tiers:
        if tier.name == "host":
            stores[tier.name] = HostStore(tier.pages, plan.shards[index].pages)
    return stores
