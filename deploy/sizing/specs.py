"""What a simulation is told about the pipelines, and about the links between them."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.common import messages as m
from baton.common.scheduler.limits import Limits


@dataclass(frozen=True)
class StageSpec:
    """The ranks of a stage move in step, so one stands for all."""

    layers: m.Range
    step_seconds: Callable[[m.Step], float]


@dataclass(frozen=True)
class PipelineSpec:
    stages: tuple[StageSpec, ...]
    limits: Limits
    tp: int = 1

    @property
    def devices(self) -> int:
        return len(self.stages) * self.tp

    @property
    def pool_tokens(self) -> int:
        return self.limits.paging.pool_tokens(self.limits.pages)


@dataclass(frozen=True)
class Network:
    """Links have no queue."""

    message_seconds: float
    bytes_per_second: float  # between two ranks
