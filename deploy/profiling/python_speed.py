"""Times this host's Python, on the real scheduler and dispatcher."""

import time
from statistics import median

from baton.common.retention import Paging
from baton.common.scheduler.limits import Limits
from baton.deploy.sizing.profile import PythonSpeed
from baton.deploy.sizing.simulation import Simulation
from baton.deploy.sizing.specs import Network, PipelineSpec, StageSpec

_MANY_STREAMS = 64
_STEPS = 64
_LONGEST_ANSWER = 1 << 16  # more steps than a profile has
_LIMITS = Limits(
    pages=1 << 13,
    paging=Paging(16),
    chunk_tokens=256,
    max_running=_MANY_STREAMS,
    sending_bytes=1 << 20,
    staging_bytes=1 << 20,
    transfer_timeout=1e9,
    attention_knee=1e9,
)


class Yardstick:
    def __init__(self) -> None:
        self._lone = _generating(1)
        self._step_seconds: list[float] = []

    def time_a_step(self) -> None:
        """Call it just after a step of the model."""
        self._step_seconds.append(_time_a_step(self._lone))

    def speed(self) -> PythonSpeed:
        self.time_a_step()
        many = _generating(_MANY_STREAMS)
        row_seconds = median(_time_a_step(many) for _ in range(_STEPS)) / _MANY_STREAMS
        return PythonSpeed(median(self._step_seconds), row_seconds)


def _generating(streams: int) -> Simulation:
    """Each of its steps takes a simulated second."""
    stage = StageSpec((0, 1), lambda step: float(bool(step.works)))
    simulation = Simulation({"decode": PipelineSpec((stage,), _LIMITS)}, Network(0, 1))
    simulation.add("decode")
    for _ in range(streams):
        simulation.submit(0, lambda: [1], _LONGEST_ANSWER)
    simulation.run(until=2.5)
    return simulation


def _time_a_step(simulation: Simulation) -> float:
    began = time.perf_counter()
    simulation.run(until=simulation.clock.now + 1)
    return time.perf_counter() - began
