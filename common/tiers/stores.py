"""Opens a shard's store for each tier of its plan."""

from collections.abc import Callable

from baton.common.messages import TierName
from baton.common.options import ResolvedOptions
from baton.common.plan.memory import PipelinePlan, ShardPlan
from baton.common.tiers.folder.files import Folder
from baton.common.tiers.folder.names import Part
from baton.common.tiers.folder.store import FolderStore
from baton.common.tiers.host import HostStore
from baton.common.tiers.store import Store, sections


def open_stores(
    options: ResolvedOptions, plan: PipelinePlan, index: int, cache_key: Callable[[], str]
) -> dict[TierName, Store]:
    stores: dict[TierName, Store] = {}
    for tier in plan.tiers:
        if tier.name == "host":
            stores[tier.name] = HostStore(tier.pages, plan.shards[index].pages)
        else:
            stores[tier.name] = FolderStore(folder_of(options, plan.shards[index]), cache_key)
    return stores


def folder_of(options: ResolvedOptions, shard: ShardPlan) -> Folder:
    gib = options.kv_cache_dir_size
    return Folder(
        path=str(options.kv_cache_dir),
        size=None if gib is None else int(gib * 2**30),
        part=Part(shard.layers, shard.queries),
        sections=[[(each.name, each.layer, each.nbytes) for each in group] for group in sections(shard.pages)],
    )
