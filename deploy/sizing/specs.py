"""What a simulation is told about the pipelines, the routers and the links between them. Times are in seconds."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.common import messages as m
from baton.common.scheduler.limits import Limits


@dataclass(frozen=True)
class StageSpec:
    """The ranks of a stage move in step, so one stands for all."""

    layers: m.Range
    step_seconds: Callable[[m.Step], float]  # in the kernels
    python_seconds: Callable[[m.Step], float] = lambda step: 0.0
    row_bytes: int = 0  # of the activations that it takes from the stage before


@dataclass(frozen=True)
class PipelineSpec:
    stages: tuple[StageSpec, ...]
    limits: Limits
    tp: int = 1
    seconds_per_byte_received: float = 0.0  # in which a stage checks a piece and writes it to its pool
    host_bytes_per_second: float = 10e9  # between one rank and its host tier, checksums included

    @property
    def devices(self) -> int:
        return len(self.stages) * self.tp

    @property
    def launches_ahead(self) -> bool:
        """Whether a step is prepared while the one before it runs. With more stages, it waits for their tokens."""
        return self.limits.lookahead and len(self.stages) == 1

    @property
    def pool_tokens(self) -> int:
        return self.limits.paging.pool_tokens(self.limits.pages)


@dataclass(frozen=True)
class Network:
    """Links have no queue."""

    message_seconds: float  # between a router and a pipeline, or two pipelines
    bytes_per_second: float  # between two ranks
    hop_seconds: float = 0.0  # between two stages of a pipeline


@dataclass(frozen=True)
class RouterCosts:
    """Its processor time for each of these."""

    request: float = 0.0
    prompt_token: float = 0.0
    report: float = 0.0
    event: float = 0.0
