"""The process of one decode shard."""

from typing import TYPE_CHECKING

from baton.common.messages import Layout
from baton.common.runtime.actor import StageActor
from baton.common.scheduler.limits import Limits
from baton.decode.scheduler import DecodeScheduler

if TYPE_CHECKING:
    import torch

    from baton.common.stage.sampler import Sampler


class DecodeActor(StageActor):
    def make_scheduler(self, layout: Layout, limits: Limits) -> DecodeScheduler:
        return DecodeScheduler(layout, limits)

    def make_sampler(self, device: "torch.device") -> "Sampler":
        from baton.decode.sampling.sampler import TokenSampler

        vocab_size = self.assignment.config.vocab_size
        max_running = self.assignment.options.max_running_requests
        return TokenSampler(self.checkpoint.files, vocab_size, device, planned_rows=max_running)
