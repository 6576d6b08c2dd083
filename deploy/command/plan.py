"""`baton plan`: the memory plan of a layout, from the model's config alone."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.options import ResolvedOptions
from baton.common.plan import host
from baton.common.plan.cards import USUAL_GPUS_PER_HOST, Cards
from baton.common.plan.layout import count, roles, shard_count
from baton.common.plan.memory import (
    PipelinePlan,
    format_bytes,
    plan_pipeline,
    share_bytes,
    short_pool_cure,
)
from baton.common.plan.resolve import resolve
from baton.common.plan.sharing import all_shards, stored_bytes
from baton.common.plan.tiers import host_pages
from baton.common.plan.updates import gpu_room_cure, largest_tensor_bytes, nccl_receiver_bytes
from baton.deploy.config import Config
from baton.deploy.fitting import fit, read_configs

TERMS = {
    "weights": "charged_weight_bytes",
    "step: activations": "activation_bytes",
    "step: attention": "attention_bytes",
    "step: matmul": "matmul_bytes",
    "step: logits": "logit_bytes",
    "step: sampling": "sampling_bytes",
    "staging": "staging_bytes",
    "requests' tokens": "request_bytes",
    "runtime": "runtime_bytes",
    "grammar workers": "grammar_bytes",
    "CUDA graphs": "graph_bytes",
    "margin": "margin_bytes",
    "KV pool": "pool_bytes",
    "cache tiers": "tier_bytes",
    "total": "total_bytes",
    "also, in host memory": "host_bytes",
    "of that, cache tiers": "host_tier_bytes",
}
_JSON_SETTINGS = ("device", "dtype", "kv_cache_dtype", "context_length", "chunked_prefill_size", "page_size")


class Update(NamedTuple):
    """What a trainer's update in place takes beside the shards."""

    store_bytes: int  # in host memory, with all the shards on one host
    receiver_bytes: int  # on each GPU, for one NCCL group
    room_bytes: int  # that the shards leave on a device


def show_plan(
    launch: Config, device_memory: int | None, gpus: int | None, gpus_per_host: int | None, as_json: bool
) -> None:
    """Plans for GPUs of `device_memory` bytes: one for each shard, unless `gpus` says how many there are.

    With `--device cpu` the size is that of the one host, and without a size the host is this machine.
    """
    given = launch.options()
    if device_memory is None and (gpus or gpus_per_host or given.device == "cuda"):
        raise UserError("A plan for GPUs needs --device-memory, such as 24GiB.")
    config = read_configs(launch)
    reasons: list[str] = []
    if device_memory is None:
        options = resolve(given, config, gpus=0)
    else:
        cards = Cards.alike(gpus or shard_count(given), device_memory, gpus_per_host or USUAL_GPUS_PER_HOST)
        options, reasons, _ = fit(launch, config, replace(cards, were_counted=bool(gpus)))
    shards = shard_count(options)
    if options.device == "cpu" and (gpus or gpus_per_host):
        raise UserError("--gpus does not apply to a plan for the CPU, nor does --gpus-per-host.")
    devices = 1 if options.device == "cpu" else min(gpus or shards, shards)
    memory = device_memory or host.memory_bytes()
    share = share_bytes(memory, options, math.ceil(shards / devices))
    stored = stored_bytes(config, options, all_shards(options))
    charge = math.ceil(stored / shards) if options.device == "cpu" else None
    plans = [plan_pipeline(config, options, role, share, charge) for role in roles(options)]
    update = _plan_update(config, options, plans, stored, memory, devices)
    if as_json:
        sizes = {"devices": devices, "device_bytes": memory, "share_bytes": share}
        settings = {name: getattr(options, name) for name in _JSON_SETTINGS}
        pipelines = {plan.role: _as_json(plan, options) for plan in plans}
        print(json.dumps(settings | sizes | {"reasons": reasons, "update": update._asdict()} | pipelines, indent=2))
        return

    where = "one host" if options.device == "cpu" else count(devices, "GPU")
    weights = config.format.describe(options.dtype)
    print(f"{config.model_type}, {config.layers} layers, {weights} weights, {options.kv_cache_dtype} KV")
    print(f"{count(shards, 'shard')} on {where} of {format_bytes(memory)}: a share of {format_bytes(share)} each")
    if charge and shards > 1:
        print(f"they map one copy of the weights, {format_bytes(stored)}, and each is charged an equal part")
    if config.draft:
        print(f"each last stage also holds the drafter's weights and KV ({options.speculative_algorithm})")
    context = options.context_length
    transport = f", transport {options.kv_transport}" if shards > 1 else ""
    print(f"context {context}, chunk {options.chunked_prefill_size}{transport}")
    if gpus or gpus_per_host:
        print("\n".join(reasons))
    print(f"\n{_table(plans)}\n")
    print("\n".join(_describe_update(update, memory)))
    for plan in plans:
        print(_describe_pool(plan))
        if pages := host_pages(plan.tiers):
            size = format_bytes(pages * sum(shard.pages.page_bytes for shard in plan.shards))
            print(f"{plan.role} host tier: {size} for each pipeline, or {pages / plan.pages:.3g} times its pool")
    if (tokens := min(plan.tokens for plan in plans)) < context:
        print(f"That is less than the context, so requests of over {tokens} tokens are refused.")
        print(f"For a larger pool, {short_pool_cure(options)}.")


def _plan_update(
    config: ModelConfig, options: ResolvedOptions, plans: Sequence[PipelinePlan], stored: int, memory: int, devices: int
) -> Update:
    totals = [shard.total_bytes for plan in plans for shard in plan.shards * options.replicas(plan.role)]
    if options.device == "cpu":
        return Update(stored, 0, share_bytes(memory, options, 1) - sum(totals))
    on_the_fullest = sorted(totals, reverse=True)[: math.ceil(len(totals) / devices)]
    return Update(stored, nccl_receiver_bytes(1, largest_tensor_bytes(config)), memory - sum(on_the_fullest))


def _describe_update(update: Update, memory: int) -> list[str]:
    store = f"a trainer's update in place: {format_bytes(update.store_bytes)} of host memory for a second store"
    left = f"of {format_bytes(update.room_bytes)} left"
    if not update.receiver_bytes:
        refusal = ", so it is refused; lower --max-total-tokens" if update.store_bytes > update.room_bytes else ""
        return [f"{store}, {left}{refusal}"]
    receiver = f"a trainer's NCCL group: {format_bytes(update.receiver_bytes)} on each GPU, {left}"
    if update.receiver_bytes > update.room_bytes:
        receiver += f", so it is refused; {gpu_room_cure(update.receiver_bytes, memory)}"
    return [store, receiver]


def _describe_pool(plan: PipelinePlan) -> str:
    size = f"{plan.tokens} tokens in {plan.pages} blocks"
    if len(plan.paging.groups) > 1:
        size = f"{plan.pages} pages, for one request of {plan.tokens} tokens"
    return f"{plan.role} pool: {size}, or {count(plan.typical_requests, 'request')} of {plan.typical_tokens}"


def _as_json(plan: PipelinePlan, options: ResolvedOptions) -> dict[str, Any]:
    fields = ("stage", "rank", "layers", "heads", "experts", *TERMS.values())
    return {
        "replicas": options.replicas(plan.role),
        "pp": options.pp(plan.role),
        "tp": options.tp(plan.role),
        "pool_tokens": plan.tokens,
        "pool_blocks": plan.pages,
        "host_tier_blocks": host_pages(plan.tiers),
        "typical_request_tokens": plan.typical_tokens,
        "typical_requests": plan.typical_requests,
        "shards": [{name.removeprefix("charged_"): getattr(shard, name) for name in fields} for shard in plan.shards],
    }


def _table(plans: Sequence[PipelinePlan]) -> str:
    """One column for each stage, showing the rank that needs the most."""
    rows = [[""], ["layers"], ["KV heads a rank"], ["experts a rank"], *([label] for label in TERMS)]
    for plan in plans:
        for stage in range(plan.shards[-1].stage + 1):
            shard = max((each for each in plan.shards if each.stage == stage), key=lambda each: each.total_bytes)
            cells = [f"{plan.role} {stage}", "[{}, {})".format(*shard.layers), str(shard.heads[1] - shard.heads[0])]
            cells.append(str(shard.experts[1] - shard.experts[0] or "-"))
            sizes = [getattr(shard, term) for term in TERMS.values()]
            cells += [format_bytes(size) if size else "-" for size in sizes]
            for row, cell in zip(rows, cells, strict=True):
                row.append(cell)
    lines = []
    for label, *cells in rows:
        if set(cells) != {"-"}:
            lines.append(f"{label:<20}" + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines)
