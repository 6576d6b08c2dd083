"""Builds one shard's runner from a checkpoint and the plan."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.stored import Stored
from baton.common.checkpoints.weights import Weights, load_weights, store_weights
from baton.common.models.parameters import Parameter
from baton.common.models.shard import ModelShard, draft_shard
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import shard_of
from baton.common.plan.memory import PipelinePlan
from baton.common.stage.kernels import kernels_for
from baton.common.stage.runner import Runner, gpu_shortage_explained
from baton.common.stage.sampler import Sampler
from baton.common.transfer.groups import TensorGroup
from baton.kernels.cpu.cores import CoreShare
from baton.kernels.interface import Kernels


@dataclass(frozen=True)
class ShardSource:
    """Where one shard finds one version's weights, and its drafter's."""

    checkpoint: PinnedCheckpoint
    options: ResolvedOptions
    plan: PipelinePlan
    shard_index: int
    store: Path | None
    threads: int

    def load(
        self, kernels: Kernels, on_loaded: Callable[[Parameter], object] = lambda _: None
    ) -> tuple[Weights, Weights | None]:
        weights, *of_draft = (
            load_weights(shard, tensors, kernels, self.options.dtype, self.store, on_loaded, threads=self.threads)
            for shard, tensors in self._parts()
        )
        return weights, next(iter(of_draft), None)

    def fill_store(self, kernels: Kernels) -> None:
        if self.store:
            for shard, tensors in self._parts():
                store_weights(shard, tensors, kernels, self.options.dtype, self.store, threads=self.threads)

    def _parts(self) -> Iterator[tuple[ModelShard, Mapping[str, Stored]]]:
        checkpoint, role, shard = self.checkpoint, self.plan.role, self.plan.shards[self.shard_index]
        own = shard_of(checkpoint.config, self.options, role, shard.layers, shard.rank)
        yield own, checkpoint.tensors
        if checkpoint.draft and own.gathers_logits:
            yield draft_shard(checkpoint.draft.config, self.options.context_length, role), checkpoint.draft.tensors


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
    kernels = kernels_for(config, options, threads=threads, share=share)
    device = kernels.device
    if group is not None:
        group = replace(group, deterministic=options.enable_deterministic_inference)

    if device.type == "cuda":
        # Without a ceiling, what one shard's allocator caches could starve another shard on the same GPU.
        ceiling = plan.share_bytes / options.mem_fraction_static - shard.runtime_bytes
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(ceiling / total, 1.0), device)
    with gpu_shortage_explained(plan):
        source = ShardSource(checkpoint, options, plan, shard_index, store, threads)
        weights, draft_weights = source.load(kernels, on_loaded)
        samples = sampler is not None and plan.role == "decode" and weights.shard.gathers_logits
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
