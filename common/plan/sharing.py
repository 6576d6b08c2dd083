"""The weights that a host keeps once for all its stages, in the store of `common/checkpoints/store.py`."""

from collections.abc import Iterable

from baton.common.messages import Role
from baton.common.models.config import ModelConfig
from baton.common.models.parameters import Parameter
from baton.common.models.shard import draft_shard
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import shard_of
from baton.common.plan.layout import roles
from baton.common.plan.packing import packed_dtype
from baton.common.plan.split import split_layers

GPU_HOST_FRACTION = 0.25
"""Of a GPU host's memory, for one version. A rollout holds two."""
GPU_HOST_FRACTION_FOR_RECEIVED = 0.2
"""Likewise, for one version's tensors as a trainer has sent them. An update holds two."""


def stored_bytes(config: ModelConfig, options: ResolvedOptions, shards: Iterable[tuple[Role, int]]) -> int:
    """Of the shards with these roles and indices. Each weight counts once, but each TP width cuts its own."""
    shards = set(shards)
    stages = {role: split_layers(config, options, role) for role in {role for role, _ in shards}}
    parameters: set[Parameter] = set()
    of_draft: set[Parameter] = set()
    for role, index in shards:
        stage, rank = divmod(index, options.tp(role))
        shard = shard_of(config, options, role, stages[role][stage], rank)
        parameters.update(shard.parameters.values())
        if config.draft and shard.gathers_logits:
            of_draft.update(draft_shard(config.draft, options.context_length, role).parameters.values())
    return sum(parameter.nbytes(packed_dtype(options)) for parameter in (*parameters, *of_draft))


def all_shards(options: ResolvedOptions) -> list[tuple[Role, int]]:
    """Those of one pipeline of each role."""
    return [(role, index) for role in roles(options) for index in range(options.pp(role) * options.tp(role))]


def uses_store(config: ModelConfig, options: ResolvedOptions, host_bytes: int) -> bool:
    """Beside a GPU the store is a spare copy, which a host with little memory does without."""
    if options.device == "cpu":
        return True
    return stored_bytes(config, options, all_shards(options)) <= GPU_HOST_FRACTION * host_bytes
