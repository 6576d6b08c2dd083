"""Divides a model among a pipeline's shards and sizes their pool.

    pool = share - weights - worst step - staging - requests - runtime - grammar workers - tiers - margin

On a CPU, the shards of a host map one copy of the weights, and each is charged an equal part of it. Beside a GPU, the
tiers are in host memory, and no part of the share.

Nothing here measures free memory, so the same flags give the same pool whatever else has happened.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from baton.common.errors import UserError
from baton.common.messages import Range, Role
from baton.common.models.blocks import kv_heads_of
from baton.common.models.config import ModelConfig
from baton.common.models.shard import kv_states, model_shard
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.costs import MIB, Costs
from baton.common.plan.pages import ShardPages, lay_out, query_heads
from baton.common.plan.split import split_by_bytes, split_layers
from baton.common.plan.tiers import copying_bytes, host_tier_flag, tier_bytes, tier_limits
from baton.common.retention import Paging
from baton.common.scheduler.limits import TierLimits

MARGIN = 256 * MIB
GPU_MARGIN_FRACTION = 0.03  # for the caching allocator's fragments
CPU_POOL_TOKENS = 1 << 16
CPU_POOL_BYTES = 1536 * MIB
CPU_POOL_FRACTION = 0.5  # of the room that a share leaves: a pool is claimed at start, and a host runs other programs
GPU_POOL_TOKENS = 1 << 22  # the scheduler keeps a record of every block
MAX_POOL_TOKENS = 1 << 30  # slots are int32
MIN_POOL_TOKENS = 256
TYPICAL_TOKENS = 4096  # of a request, with its answer
AMPLE_REQUESTS: dict[Role, int] = {"prefill": 16, "decode": 256}
_WORTHWHILE_GAIN = 1.1  # in the size of the pool, for which stages may be uneven in time


@dataclass(frozen=True)
class ShardPlan:
    """One rank of one stage. Layers and heads are global."""

    stage: int
    rank: int
    layers: Range
    heads: Range  # of keys and values, in the layers that have the most
    queries: Range  # the query heads
    experts: Range  # that it has of each mixture, whole or in slices
    pages: ShardPages
    weight_bytes: int  # that it uses
    charged_weight_bytes: int  # against its share: the same on a GPU, and its part of the host's copy on a CPU
    activation_bytes: int
    attention_bytes: int
    matmul_bytes: int
    logit_bytes: int
    sampling_bytes: int
    staging_bytes: int
    runtime_bytes: int  # the process on CPU; the CUDA context and NCCL on GPU; and its links' windows
    grammar_bytes: int  # on CPU
    request_bytes: int  # on CPU: the tokens and block lists of the running requests
    graph_bytes: int
    margin_bytes: int
    pool_bytes: int
    tier_bytes: int  # on CPU: the host tier, and the blocks on their way to and from any tier
    host_tier_bytes: int  # the same beside a GPU
    host_staging_bytes: int
    host_grammar_bytes: int
    host_request_bytes: int

    @property
    def host_bytes(self) -> int:
        """Beside a GPU, and not in the total."""
        return self.host_staging_bytes + self.host_grammar_bytes + self.host_request_bytes + self.host_tier_bytes

    @property
    def step_bytes(self) -> int:
        return self.activation_bytes + self.attention_bytes + self.matmul_bytes + self.logit_bytes + self.sampling_bytes

    @property
    def bytes_beside_weights(self) -> int:
        fixed = self.staging_bytes + self.runtime_bytes + self.graph_bytes + self.margin_bytes
        return fixed + self.grammar_bytes + self.request_bytes + self.step_bytes + self.tier_bytes + self.pool_bytes

    @property
    def total_bytes(self) -> int:
        """What must fit its share."""
        return self.charged_weight_bytes + self.bytes_beside_weights

    @property
    def resident_bytes(self) -> int:
        """The most that the process may hold, with the pages that it shares."""
        return self.weight_bytes + self.bytes_beside_weights


@dataclass(frozen=True)
class PipelinePlan:
    role: Role
    pages: int  # of every shard's pool
    paging: Paging
    share_bytes: int  # of each shard
    shards: tuple[ShardPlan, ...]  # by stage, then by rank
    attention_knee: float  # the context at which a token's attention costs as much as its linear layers
    tiers: tuple[TierLimits, ...] = ()
    token_flops: float = 0.0  # of its linear layers

    @property
    def tokens(self) -> int:
        """No request may be longer."""
        return self.paging.pool_tokens(self.pages)

    def requests_that_fit(self, tokens: int) -> int:
        """Of that length, while they generate and share nothing."""
        return self.pages // self.paging.pages_while_generating(tokens)

    @property
    def typical_tokens(self) -> int:
        return min(TYPICAL_TOKENS, self.paging.context, self.tokens)

    @property
    def typical_requests(self) -> int:
        return self.requests_that_fit(self.typical_tokens)


def is_ample(plan: PipelinePlan, options: ResolvedOptions) -> bool:
    """Whether a larger pool would gain little."""
    if options.max_total_tokens is not None:
        return True
    requests = min(AMPLE_REQUESTS[plan.role], options.max_running_requests)
    return plan.tokens >= options.context_length and plan.typical_requests >= requests


def share_bytes(device_bytes: int, options: Options, shards_on_device: int) -> int:
    return int(device_bytes * options.mem_fraction_static) // shards_on_device


def format_bytes(count: int) -> str:
    return f"{count / (1024 * MIB):.2f} GiB" if count >= 1024 * MIB else f"{math.ceil(count / MIB)} MiB"


def plan_pipeline(
    config: ModelConfig, options: ResolvedOptions, role: Role, share_bytes: int, weight_charge: int | None = None
) -> PipelinePlan:
    """Each shard may use `share_bytes`. Shards that share weights are each charged `weight_charge` for them.

    Stages are even in time. On GPUs they are even in bytes instead, if the pool is short and that makes it much larger.
    """
    plan_with = partial(_plan_stages, config, options, role, share_bytes, weight_charge)
    by_time = split_layers(config, options, role)
    if options.device == "cpu" or (by_bytes := split_by_bytes(config, options, role, share_bytes)) == by_time:
        return plan_with(by_time)
    try:
        plan = plan_with(by_time)
    except UserError:
        return plan_with(by_bytes)
    if not is_ample(plan, options):
        with suppress(UserError):
            if (roomier := plan_with(by_bytes)).tokens > _WORTHWHILE_GAIN * plan.tokens:
                return roomier
    return plan


def _plan_stages(
    config: ModelConfig,
    options: ResolvedOptions,
    role: Role,
    share_bytes: int,
    weight_charge: int | None,
    stages: list[Range],
) -> PipelinePlan:
    margin = max(MARGIN, int(share_bytes * GPU_MARGIN_FRACTION)) if options.device == "cuda" else MARGIN
    tp = options.tp(role)
    places = [(layers, rank) for layers in stages for rank in range(tp)]
    paging, layouts = lay_out(
        config, options, role, [(layers, query_heads(config, tp, rank)) for layers, rank in places]
    )
    tiers = partial(tier_limits, options, role, paging, layouts)
    costs = [Costs(config, options, role, *place, paging, own) for place, own in zip(places, layouts, strict=True)]
    shards = [partial(_shard_plan, each, index // tp, margin, weight_charge, tiers) for index, each in enumerate(costs)]
    least, pages = _wanted_pages(options, paging, sum(layout.page_bytes for layout in layouts))
    for with_pages in shards:
        pages = _room(with_pages, share_bytes, pages)
        if options.device == "cpu" and options.max_total_tokens is None:
            spare = max(share_bytes - with_pages(least).total_bytes, 0)
            modest = _room(with_pages, share_bytes - int(spare * (1 - CPU_POOL_FRACTION)), pages)
            pages = min(pages, max(modest, paging.pool_pages(options.context_length)))
    if pages < least:
        largest = max((with_pages(least) for with_pages in shards), key=lambda shard: shard.total_bytes)
        wanted, room = paging.pool_tokens(least), paging.pool_tokens(pages)
        raise UserError(_shortage(options, role, share_bytes, largest, wanted, room))
    plans = tuple(with_pages(pages) for with_pages in shards)
    weights, knee = _linear_weights_and_knee(config)
    return PipelinePlan(role, pages, paging, share_bytes, plans, knee, tiers(pages), token_flops=2 * weights)


def _linear_weights_and_knee(config: ModelConfig) -> tuple[float, float]:
    layers = model_shard(config, (0, config.layers)).layers
    weights = sum(count * math.prod(matrix.shape) for layer in layers for matrix, count in layer.matrices())
    return weights, weights / max(sum(layer.attention_cost for layer in layers), 1)


def short_pool_cure(options: ResolvedOptions) -> str:
    """What to change when a pool holds less than the context."""
    if options.max_total_tokens is not None:
        return "raise --max-total-tokens"
    cures = ["set --max-total-tokens"] if options.device == "cpu" else []
    cures += _without_prefill(options)
    if options.mem_fraction_static < 1:
        cures.append("raise --mem-fraction-static")
    cures.append("lower --max-running-requests")
    return ", or ".join(cures)


def _without_prefill(options: ResolvedOptions) -> list[str]:
    """That cure, if it is one. Shards that each have a GPU would gain no share, and only they default to torch."""
    if options.prefill_replicas and options.device == "cpu":
        return ["run fewer stages with --prefill-replicas 0"]
    if options.prefill_replicas and options.kv_transport != "torch":
        return ["keep one copy of the weights with --prefill-replicas 0"]
    return []


def _room(with_pages: Callable[[int], ShardPlan], share: int, most: int) -> int:
    """The most pages that fit. It is a search because scratch and staging may grow with the pool."""
    if with_pages(most).total_bytes <= share:
        return most
    return bisect_right(range(1, most), share, key=lambda pages: with_pages(pages).total_bytes)


def _shard_plan(
    costs: Costs,
    stage: int,
    margin: int,
    weight_charge: int | None,
    tiers_beside: Callable[[int], tuple[TierLimits, ...]],
    pages: int,
) -> ShardPlan:
    tiers = tiers_beside(pages)
    of_tiers = tier_bytes(tiers, costs.paging, costs.pages)
    tokens, tp = costs.paging.pool_tokens(pages), costs.options.tp(costs.role)
    on_gpu = costs.options.device == "cuda"
    kv_heads = max((state.heads for state in kv_states(costs.config)), default=1)
    return ShardPlan(
        stage=stage,
        rank=costs.rank,
        layers=costs.layers,
        heads=kv_heads_of(kv_heads, tp, costs.rank),
        queries=query_heads(costs.config, tp, costs.rank),
        experts=costs.experts,
        pages=costs.pages,
        weight_bytes=costs.weights(),
        charged_weight_bytes=costs.weights() if weight_charge is None else weight_charge,
        activation_bytes=costs.activations(),
        attention_bytes=costs.attention(tokens),
        matmul_bytes=costs.matmul(),
        logit_bytes=costs.logits(),
        sampling_bytes=costs.sampling(),
        staging_bytes=costs.staging(tokens) + copying_bytes(tiers, costs.options, costs.paging, costs.pages),
        runtime_bytes=costs.runtime(),
        grammar_bytes=0 if on_gpu else costs.grammar_workers(),
        request_bytes=0 if on_gpu else costs.requests(tokens),
        graph_bytes=costs.graphs(),
        margin_bytes=margin,
        pool_bytes=pages * costs.pages.page_bytes,
        tier_bytes=0 if on_gpu else of_tiers,
        host_tier_bytes=of_tiers if on_gpu else 0,
        host_staging_bytes=costs.host_staging(tokens),
        host_grammar_bytes=costs.grammar_workers() if on_gpu else 0,
        host_request_bytes=costs.requests(tokens) if on_gpu else 0,
    )


def _wanted_pages(options: ResolvedOptions, paging: Paging, page_bytes: int) -> tuple[int, int]:
    """The smallest pool worth starting with, and the largest worth having. `page_bytes` are of all shards together."""
    page, context = options.page_size, options.context_length
    if options.max_total_tokens is not None:
        pages = paging.pool_pages(options.max_total_tokens // page * page)
        if max(options.max_total_tokens, pages * page) > MAX_POOL_TOKENS:
            raise UserError(f"--max-total-tokens is at most {paging.pool_tokens(MAX_POOL_TOKENS // page)}.")
        return pages, pages
    tokens = GPU_POOL_TOKENS if options.device == "cuda" else CPU_POOL_TOKENS
    enough = paging.blocks_for(tokens) * paging.row_pages + options.max_running_requests * paging.snapshot_pages
    if options.device == "cpu":
        enough = min(enough, math.ceil(CPU_POOL_BYTES / page_bytes))
    most = min(max(enough, paging.pool_pages(context)), MAX_POOL_TOKENS // page)
    return paging.pool_pages(min(context, MIN_POOL_TOKENS)), most


def _shortage(options: ResolvedOptions, role: Role, share: int, shard: ShardPlan, tokens: int, room: int) -> str:
    """`shard` has a pool of `tokens`, but there is room for one of `room`."""
    terms = {
        "weights": shard.charged_weight_bytes,
        "worst step": shard.step_bytes,
        "staging": shard.staging_bytes,
        "runtime": shard.runtime_bytes + shard.grammar_bytes + shard.request_bytes + shard.graph_bytes,
        "margin": shard.margin_bytes,
        f"a pool of {tokens} tokens": shard.pool_bytes,
    }
    cures = []
    if shard.tier_bytes:
        terms["cache tiers"] = shard.tier_bytes
        if flag := host_tier_flag(options):
            cures.append(f"lower {flag}")
    need = sum(terms.values())
    if room:
        cures.append(f"set --max-total-tokens to {room} or less")
    if need * options.mem_fraction_static < share:
        cures.append("raise that fraction")
    if not room:
        if need - shard.step_bytes - shard.staging_bytes < share:
            cures.append("lower --chunked-prefill-size, --max-running-requests or --context-length")
        if options.dtype == "float32":
            cures.append("halve the weights with --dtype bfloat16")
        cures += _without_prefill(options)
        cures.append(f"spread the weights over more devices with --{role}-pp or --{role}-tp")
    arithmetic = " + ".join(f"{name} {format_bytes(size)}" for name, size in terms.items())
    return (
        f"Stage {shard.stage} of {role} needs {format_bytes(need)} ({arithmetic}), "
        f"but its share of memory is {format_bytes(share)} at --mem-fraction-static {options.mem_fraction_static:g}; "
        f"{', or '.join(cures)}."
    )
