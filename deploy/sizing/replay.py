"""Times to first token for thousands of a trace's requests, by a plain queue, in a fraction of a second.

A simulation has time for only a short stretch of a long trace, and formulas know nothing of its bursts. This has both
the length and the bursts, but it leaves out decode's work and the links.
"""

import heapq
import math
from collections.abc import Sequence
from functools import cache, partial

from baton.deploy.sizing.deployment import Deployment
from baton.deploy.sizing.estimate import read_prompt
from baton.deploy.sizing.loads import Arrival, uncached_tokens


class _Reader:
    """A pipeline that shares its time equally among its prompts, which is near to what the scheduler's turns do."""

    def __init__(self, ends: list[float]) -> None:
        """It writes to `ends` when each prompt was read."""
        self.free_at = 0.0
        self._ends = ends
        self._now = 0.0
        self._given = 0.0  # the seconds that a prompt would have had, if it had been here from the start
        self._prompts: list[tuple[float, int]] = []  # the `_given` at which each ends, and its number

    def add(self, time: float, seconds: float, number: int) -> None:
        self.work_until(time)
        heapq.heappush(self._prompts, (self._given + seconds, number))
        self.free_at = max(self.free_at, time) + seconds

    def work_until(self, time: float) -> None:
        while prompts := len(self._prompts):
            needed, number = self._prompts[0]
            end = self._now + (needed - self._given) * prompts
            if end > time:
                self._given += (time - self._now) / prompts
                break
            heapq.heappop(self._prompts)
            self._now = self._ends[number] = end
            self._given = needed
        self._now = time


def reading_seconds(deployment: Deployment, pipelines: int, arrivals: Sequence[Arrival]) -> list[float]:
    """From each arrival until its prompt has been read, on that many pipelines whose caches start empty."""
    spec, in_turns = deployment.specs[deployment.reader], deployment.shared_cores is not None
    read = cache(partial(read_prompt, spec, in_turns=in_turns))
    remembered = pipelines * spec.pool_tokens if spec.limits.prefix_cache else 0
    ends = [0.0] * len(arrivals)
    readers = [_Reader(ends) for _ in range(1 if in_turns else pipelines)]
    later_stages = []
    for number, (arrival, tokens) in enumerate(zip(arrivals, uncached_tokens(arrivals, remembered), strict=True)):
        timed = _rounded(tokens)
        reading = read(timed, _rounded(arrival.input_tokens - tokens))
        reader = min(readers, key=lambda each: each.free_at)
        reader.add(arrival.time, reading.busy_seconds * tokens / timed, number)
        later_stages.append(reading.seconds - reading.busy_seconds)
    for reader in readers:
        reader.work_until(math.inf)
    return [end + later - arrival.time for end, later, arrival in zip(ends, later_stages, arrivals, strict=True)]


def _rounded(tokens: int) -> int:
    """To a power of the square root of 2, so that few prompts need timing."""
    return round(2 ** (round(2 * math.log2(tokens)) / 2)) if tokens else 0
