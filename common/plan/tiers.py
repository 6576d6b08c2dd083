"""Which tiers a pipeline has, and the memory that they take on each of its shards."""

import math
from collections.abc import Sequence

from baton.common.errors import UserError
from baton.common.messages import Role
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.pages import ShardPages, part_of_transfers
from baton.common.retention import Paging
from baton.common.scheduler.limits import TierLimits

_BATCHES_IN_FLIGHT = 4  # each way: enough to keep a tier busy while a step runs
_COPIES_OF_A_BATCH = 3  # on the device: as a piece, as rows, and the rows of the save before it

FOLDER_BUFFER_BYTES = 4 << 20
"""What crosses to one of the folder's processes at a time, unless a block is larger."""
FOLDER_PROCESS_BYTES = 32 << 20
_FOLDER_PROCESSES = 2  # of each shard


def tier_limits(
    options: ResolvedOptions, role: Role, paging: Paging, shards: Sequence[ShardPages], pool_pages: int
) -> tuple[TierLimits, ...]:
    """Nearest first."""
    if options.disable_radix_cache:
        return ()
    in_flight = _BATCHES_IN_FLIGHT * paging.batch_bytes(options.chunked_prefill_size)
    tiers = []
    if host_tier_flag(options):
        pages = max(_host_pages(options, shards, pool_pages), *(group.pages for group in paging.groups))
        tiers.append(TierLimits("host", in_flight, in_flight, pages))
    if options.kv_cache_dir and role == "decode":  # it sees each prompt first, and holds all its KV in the end
        tiers.append(TierLimits("folder", in_flight, in_flight))
    return tuple(tiers)


def host_tier_flag(options: Options) -> str | None:
    """The one that sizes the host tier, if there is a host tier."""
    if options.kv_offloading_size and options.enable_hierarchical_cache:
        raise UserError("--kv-offloading-size and --enable-hierarchical-cache both size the host's cache; give one.")
    if options.kv_offloading_size:
        return "--kv-offloading-size"
    if options.enable_hierarchical_cache:
        return "--hicache-size" if options.hicache_size else "--hicache-ratio"
    return None


def _host_pages(options: Options, shards: Sequence[ShardPages], pool_pages: int) -> int:
    """vLLM's size is in GiB for all the ranks together, and SGLang's in GB for each."""
    page_bytes = [shard.page_bytes for shard in shards]
    if options.kv_offloading_size:
        return int(options.kv_offloading_size * 2**30 / sum(page_bytes))
    if options.hicache_size:
        return int(options.hicache_size * 1e9 / max(page_bytes))
    return int(options.hicache_ratio * pool_pages)


def host_pages(tiers: Sequence[TierLimits]) -> int:
    return sum(tier.pages for tier in tiers)


def tier_bytes(tiers: Sequence[TierLimits], paging: Paging, shard: ShardPages) -> int:
    """In host memory."""
    in_flight = sum(tier.read_bytes + tier.write_bytes for tier in tiers)
    nbytes = host_pages(tiers) * shard.page_bytes + _part_of(in_flight, paging, shard)
    if any(tier.name == "folder" for tier in tiers):
        buffer = max(FOLDER_BUFFER_BYTES, *map(shard.block_bytes, range(len(paging.groups))))
        nbytes += _FOLDER_PROCESSES * (FOLDER_PROCESS_BYTES + buffer)
    return nbytes


def copying_bytes(tiers: Sequence[TierLimits], options: ResolvedOptions, paging: Paging, shard: ShardPages) -> int:
    """On the device."""
    copies = _COPIES_OF_A_BATCH * len(tiers)
    return _part_of(copies * paging.batch_bytes(options.chunked_prefill_size), paging, shard)


def _part_of(nbytes: int, paging: Paging, shard: ShardPages) -> int:
    return math.ceil(nbytes * part_of_transfers(paging, shard)) if nbytes else 0
