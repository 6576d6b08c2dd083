"""Divides a model's layers among a pipeline's stages, so that the slowest stage is as fast as it can be.

A layer costs the bytes of weights that one token passes through. On a GPU's decode stage it costs those that a
full step reads, with tokens spread evenly over the experts. Where memory is short, it costs the bytes that it
holds instead.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from baton.common.messages import Range, Role
from baton.common.models.config import ModelConfig
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.models.shard import ModelShard, draft_shard
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import shard_of
from baton.common.retention import Keeps

_USABLE_SHARE = 0.85  # roughly what steps, staging and the runtime leave


def split_layers(config: ModelConfig, options: ResolvedOptions, role: Role) -> list[Range]:
    whole = _largest_rank(config, options, role)
    # Decode on a GPU is bound by reading weights, and a full step reads more experts than one token does. Everywhere
    # else a full step is bound by arithmetic, which follows the weights of one token.
    reads_bind = role == "decode" and options.device == "cuda"
    rows = math.ceil(options.max_running_requests / options.pp(role)) if reads_bind else 1
    costs = [layer.cost(options.dtype, rows=rows) for layer in whole.layers]
    if role == "decode":  # its last stage runs the LM head as well
        assert whole.head is not None
        costs[-1] += whole.head.nbytes(options.dtype)
    elif not config.taps:  # prefill's last layer only has to store its KV, unless a drafter reads its result
        costs[-1] = whole.layers[-1].cost(options.dtype, kv_only=True)
    if config.draft:  # the last stage runs it too
        of_draft = draft_shard(config.draft, options.context_length, role)
        costs[-1] += sum(layer.cost(options.dtype, rows=rows) for layer in of_draft.layers)
    return split_by_cost(costs, options.pp(role))


def split_by_bytes(config: ModelConfig, options: ResolvedOptions, role: Role, share_bytes: int) -> list[Range]:
    """A layer holds its weights, and its part of the pool that the stages' shares leave room for."""
    tp, dtype, context = options.tp(role), options.dtype, options.context_length
    whole = _largest_rank(config, options, role)
    # A table that many layers declare, such as RoPE's, is on every stage wherever the cuts are.
    declared = Counter(name for layer in whole.layers for name in layer.parameters)
    weights = [
        sum(each.nbytes(dtype) for name, each in layer.parameters.items() if declared[name] == 1)
        for layer in whole.layers
    ]
    assert whole.embedding and whole.head
    weights[0] += whole.embedding.nbytes(dtype)
    weights[-1] += whole.head.nbytes(dtype)
    if config.draft:
        weights[-1] += sum(each.nbytes(dtype) for each in draft_shard(config.draft, context, role).parameters.values())
    itemsize = DTYPE_BYTES[options.kv_cache_dtype]
    rows = [
        sum(
            state.heads_on_a_rank(tp) * state.head_bytes(itemsize)
            for state in layer.states
            if state.retention.keeps is Keeps.EVERY_TOKEN
        )
        for layer in whole.layers
    ]
    room = int(_USABLE_SHARE * share_bytes) * options.pp(role) - sum(weights)
    tokens = max(room, 0) // max(sum(rows), 1)
    return split_by_cost([held + tokens * row for held, row in zip(weights, rows, strict=True)], options.pp(role))


def _largest_rank(config: ModelConfig, options: ResolvedOptions, role: Role) -> ModelShard:
    """With all the layers. Where the ranks' shares of a layer differ, the last rank has one of the largest."""
    return shard_of(config, options, role, (0, config.layers), options.tp(role) - 1)


def split_by_cost(costs: Sequence[int], stages: int) -> list[Range]:
    """Runs of at least one layer each, as even as the slowest allows. A spare layer goes to a later stage."""
    before = [0, *accumulate(costs)]

    def fewest_stages(limit: int) -> list[int]:
        """For each count of layers from the first: the stages that they need, if none may cost more than `limit`."""
        needed, start = [0, 1], 0
        for end in range(2, len(before)):
            full = before[end] - before[start] > limit
            needed.append(needed[-1] + full)
            if full:
                start = end - 1
        return needed

    limits = range(max(costs), before[-1] + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: fewest_stages(limit)[-1] <= stages)]
    needed = fewest_stages(limit)

    runs: list[Range] = []
    end = len(costs)
    for earlier in reversed(range(1, stages)):
        starts = [at for at in range(earlier, end) if needed[at] <= earlier and before[end] - before[at] <= limit]
        # The latest start that still gives this stage its even share of what is left, or else the earliest.
        start = max((at for at in starts if before[at] * (earlier + 1) <= before[end] * earlier), default=starts[0])
        runs.append((start, end))
        end = start
    return [(0, end), *reversed(runs)]
