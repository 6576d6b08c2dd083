"""Where a pipeline's time goes, from the spans that its steps return with."""

import math
from typing import Any

from baton.common.messages import Spans
from baton.common.scheduler.inflight import InflightStep


class StepTimes:
    def __init__(self, stages: int) -> None:
        self._names = [f"busy_seconds_{stage}" for stage in range(stages)]
        self._busy_until = [0.0] * stages
        self._fastest = math.inf
        self.counters = dict.fromkeys([*self._names, "prompt_seconds"], 0.0)

    def add(self, step: InflightStep[Any], spans: Spans) -> None:
        slowest = 0.0
        for stage, (began, ended) in enumerate(spans):
            # With lookahead, a step begins before the one ahead of it has ended.
            busy = max(0.0, ended - max(began, self._busy_until[stage]))
            self.counters[self._names[stage]] += busy
            self._busy_until[stage] = ended
            slowest = max(slowest, busy)
        if not step.works:
            return
        sequence, work = step.works[-1]  # prompts come last in a step
        if work.start < sequence.prompt_end:
            self.counters["prompt_seconds"] += slowest
        elif 0 < (seconds := sum(ended - began for began, ended in spans)) < self._fastest:
            self.counters["fastest_step_seconds"] = self._fastest = seconds
