"""What a pipeline's plan and the flags allow its scheduler."""

from baton.common.models.config import ModelConfig
from baton.common.models.rope import short_context
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import sampled_rows
from baton.common.plan.flow import sending_bytes, staging_bytes, tokens_between_points
from baton.common.plan.memory import PipelinePlan
from baton.common.scheduler.limits import Limits

_USUAL_FLOPS = {"cpu": 1e11, "cuda": 2e14}  # on the low side, so that a tier gets a try before any step has been timed


def scheduler_limits(config: ModelConfig, options: ResolvedOptions, plan: PipelinePlan) -> Limits:
    # On a CPU the step and the scheduler want the same cores, so there is nothing to overlap.
    can_overlap = options.device == "cuda" or options.kernels == "triton"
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
        # After a draft, nobody knows where the next step starts until this one has returned.
        lookahead=can_overlap and plan.role == "decode" and len(plan.shards) == 1 and not draft_tokens,
        tokens_between_points=tokens_between_points(plan.paging, options),
        draft_tokens=draft_tokens,
        sampled_rows=sampled_rows(options),
        key_overlap=1 if config.taps else 0,
        short_context=short_context(config.ropes, options.context_length),
        short_rope_offset=options.context_length,
        tiers=plan.tiers,
        token_seconds=plan.token_flops / (_USUAL_FLOPS[options.device] * len(plan.shards)),
    )
