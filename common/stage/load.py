"""Builds one shard's runner from a checkpoint and the plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.weights import load_weights, torch_dtype
from baton.common.errors import UserError
from baton.common.models.parameters import Parameter
from baton.common.models.shard import draft_shard, head_sizes
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import shard_of
from baton.common.plan.memory import PipelinePlan
from baton.common.stage.runner import Runner, gpu_shortage_explained
from baton.common.stage.sampler import Sampler
from baton.common.transfer.groups import TensorGroup
from baton.kernels.cpu.cores import CoreShare
from baton.kernels.select import KernelsUnavailableError, select_kernels


def load_model(
    checkpoint: PinnedCheckpoint,
    options: ResolvedOptions,
    plan: PipelinePlan,
    shard_index: int,
    *,
    threads: int,
    share: CoreShare | None = None,
    sampler: Callable[[torch.device], Sampler] | None = None,
    group: TensorGroup | None = None,
    store: Path | None = None,
    on_loaded: Callable[[Parameter], object] = lambda _: None,
) -> Runner:
    """`sampler` is called only on the shard that samples. A GPU shard uses torch's current device."""
    config = checkpoint.config
    shard = plan.shards[shard_index]
    tp = options.tp(plan.role)
    assert (group.rank, group.size) == (shard.rank, tp) if group else tp == 1, "a stage's ranks form one group"
    device = torch.device("cuda", torch.cuda.current_device()) if options.device == "cuda" else torch.device("cpu")
    dtype = torch_dtype(options.dtype)
    try:
        kernels = select_kernels(
            options.kernels,
            device,
            dtype,
            head_sizes(config),
            threads=threads,
            share=share,
            arithmetic=options.arithmetic,
            deterministic=options.enable_deterministic_inference,
            fall_back=options.kernels_fall_back,
        )
    except KernelsUnavailableError as error:
        if options.enable_deterministic_inference:
            raise UserError(f"The kernels of --enable-deterministic-inference cannot be used: {error}.") from None
        raise UserError(f"--kernels {options.kernels} cannot be used: {error}; use --kernels reference.") from None
    if group is not None:
        group = replace(group, deterministic=options.enable_deterministic_inference)
    # Beside kernels with threads of their own, torch's pool would only spin on their cores.
    torch.set_num_threads(threads if kernels.name == "reference" and device.type == "cpu" else 1)

    if device.type == "cuda":
        # Without a ceiling, what one shard's allocator caches could starve another shard on the same GPU.
        ceiling = plan.share_bytes / options.mem_fraction_static - shard.runtime_bytes
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(ceiling / total, 1.0), device)
    with gpu_shortage_explained(plan):
        own = shard_of(config, options, plan.role, shard.layers, shard.rank)
        load = partial(load_weights, store=store, on_loaded=on_loaded, threads=threads)
        weights = load(own, checkpoint.tensors, kernels, options.dtype)
        draft_weights = None
        if checkpoint.draft and own.gathers_logits:
            of_draft = draft_shard(checkpoint.draft.config, options.context_length, plan.role)
            draft_weights = load(of_draft, checkpoint.draft.tensors, kernels, options.dtype)
        samples = sampler is not None and plan.role == "decode" and own.gathers_logits
        return Runner(
            config,
            options,
            plan,
            shard,
            kernels,
            weights,
            checkpoint.fingerprint(options),
            sampler(device) if sampler is not None and samples else None,
            group,
            draft_weights,
        )
