"""What a pipeline's plan and the flags allow its scheduler."""

from baton.common.messages import Role
from baton.common.models.config import ModelConfig
from baton.common.models.rope import short_context
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import sampled_rows
from baton.common.plan.flow import sending_bytes, staging_bytes, tokens_between_points
from baton.common.plan.memory import PipelinePlan
from baton.common.scheduler.limits import Limits

_USUAL_FLOPS = {"cpu": 1e11, "cuda": 2e14}  # on the low side, so that a tier gets a try before any step has been timed


def can_overlap(options: ResolvedOptions) -> bool:
    """On a CPU the step and the scheduler want the same cores, so there is nothing to overlap."""
    return options.device == "cuda" or options.kernels == "triton"


def launches_ahead(options: ResolvedOptions, role: Role) -> bool:
    """Whether a step is launched before the one ahead of it is read. For that, the first stage must draw."""
    return can_overlap(options) and role == "decode" and options.pp(role) == 1


def scheduler_limits(config: ModelConfig, options: ResolvedOptions, plan: PipelinePlan) -> Limits:
    draft_tokens = options.draft_tokens if plan.role == "decode" else 0
    return Limits(
        pages=plan.pages,
        paging=plan.paging,
        chunk_tokens=options.chunked_prefill_size,
        max_running=options.max_running_requests,
        sending_bytes=sending_bytes(plan.paging, options, plan.role),
        staging_bytes=staging_bytes(plan.paging, options, plan.role, plan.tokens),
        transfer_timeout=options.watchdog_timeout,
        attention_knee=plan.attention_knee,
        prefix_cache=not options.disable_radix_cache,
        has_links=options.moves_kv,
        local_tokens=options.local_prefill_tokens,
        lookahead=can_overlap(options) and plan.role == "decode",
        tokens_between_points=tokens_between_points(plan.paging, options),
        draft_tokens=draft_tokens,
        sampled_rows=sampled_rows(options),
        key_overlap=1 if config.taps else 0,
        short_context=short_context(config.ropes, options.context_length),
        short_rope_offset=options.context_length,
        tiers=plan.tiers,
        token_seconds=plan.token_flops / (_USUAL_FLOPS[options.device] * len(plan.shards)),
    )
