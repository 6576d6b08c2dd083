"""How many pipelines a measured load needs, to keep the limits on latency.

The costs come from the running cluster, so no profile is needed. Work is counted in pipelines that it would keep busy,
which does not depend on how many there are. That is what keeps the autoscaler from chasing its own changes.

- Prompts on one pipeline take turns, so a prompt is late if it meets too many others. A long one can bear few.
- A decode step has a fixed part, and a part that grows with its streams. A stream lasts longer as steps slow down, so
  a token takes `fixed / (1 - u)`, where `u` is the share of the time that goes to the growing part.
- Streams also need room in decode's pools.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from baton.common.messages import Role
from baton.common.options import Options
from baton.router.load import Reading, Traffic, Usage

_LATE_PROMPTS = 0.01  # the share that may miss --ttft because of others
_SHARE_OF_TPOT = 0.55  # for the mean token, as pipelines and moments differ
_MOST_UTILIZATION = 0.9
_MOST_FILL = 0.7
_MOST_OTHERS = 100  # beyond which no chance is left


@dataclass(frozen=True)
class Sample:
    """The whole cluster's load over a few seconds."""

    seconds: float
    decodes: int  # the pipelines that served it
    traffic: Traffic
    usage: Usage

    @classmethod
    def of(cls, readings: Collection[Reading], seconds: float, decodes: int) -> Self:
        traffic = sum((each.traffic for each in readings), Traffic())
        usage = max((each.usage for each in readings), key=lambda usage: usage.prompt_seconds)
        return cls(seconds, decodes, traffic, usage)


class Need(NamedTuple):
    pipelines: int
    reason: str


class Demand:
    """Over the samples after the first, which tells only what was waiting when they began."""

    def __init__(self, samples: Sequence[Sample], sizes: Mapping[int, float], options: Options) -> None:
        """`sizes` weighs the sizes of prompts."""
        self._sizes = sizes
        self._options = options
        first, *self._samples = samples
        self._seconds = sum(each.seconds for each in self._samples)
        self._total = sum((each.traffic for each in self._samples), Traffic())
        read_tokens = sum(each.usage.read_tokens for each in self._samples)
        self._token_seconds = sum(each.usage.prompt_seconds for each in self._samples) / max(read_tokens, 1)
        # Pipelines that are always busy show too little, so the growth of their queue counts too.
        arrived_tokens = read_tokens + samples[-1].traffic.unread_tokens - first.traffic.unread_tokens
        self._reading = max(arrived_tokens, 0) * self._token_seconds / self._seconds
        self._arrivals = self._total.prompts.total() + samples[-1].traffic.unread_prompts - first.traffic.unread_prompts

    def surge_over(self, usual: "Demand", sigmas: float) -> float:
        """How many times the usual number of requests have arrived, or 1 if that may be chance."""
        expected = usual._arrivals * self._seconds / usual._seconds
        if expected <= 0 or self._arrivals < expected + sigmas * math.sqrt(expected + 1):
            return 1.0
        return self._arrivals / expected

    @property
    def noise(self) -> float:
        """The relative error that chance alone gives a window with these few prompts."""
        prompts = self._total.prompts.items()
        tokens = sum(size * count for size, count in prompts)
        return math.sqrt(sum(size**2 * count for size, count in prompts)) / tokens if tokens else 1.0

    def needs(self, factor: float = 1.0) -> dict[Role, Need]:
        """For that many times the load."""
        prompts = self._for_prompts(factor)
        streams = max(self._for_steps(factor), self._for_pools(factor))
        if self._options.prefill_replicas:
            return {"prefill": prompts, "decode": streams}
        return {"prefill": Need(0, "the cluster is colocated"), "decode": max(prompts, streams)}

    def _for_prompts(self, factor: float) -> Need:
        busy = factor * self._reading
        for_work = max(math.ceil(busy / _MOST_UTILIZATION), 1)
        counts = itertools.count(for_work)
        pipelines = next(count for count in counts if self._late_share(busy / count, count) <= _LATE_PROMPTS)
        reason = f"prompts keep {self._reading:.1f} pipelines busy"
        if pipelines > for_work:
            reason += " and --ttft leaves them little time to wait"
        return Need(pipelines, reason)

    def _late_share(self, utilization: float, pipelines: int) -> float:
        """Not counting the prompts that would be late even alone.

        Routers weigh the cache as well as the load, and in simulation do about as well as taking the shortest of three
        queues. A prompt then meets k others with a chance of u ** (3 + 9 + ... + 3 ** k), or of all pipelines having k.
        """
        ttft = self._options.ttft
        assert ttft
        late = 0.0
        for size, count in self._sizes.items():
            if 0 < (seconds := size * self._token_seconds) < ttft:
                others = min(max(ttft / seconds - 1, 1), _MOST_OTHERS)
                late += count * utilization ** min((3 ** (others + 1) - 3) / 2, pipelines * others)
        return late / (sum(self._sizes.values()) or 1)

    def _for_steps(self, factor: float) -> Need:
        total, tpot = self._total, self._options.tpot
        assert tpot
        if not total.gap_seconds:
            return Need(1, "no stream runs")
        accepted = sum(each.usage.accepted_tokens for each in self._samples)
        steps_per_token = max(1 - accepted / total.gaps, 1 / (1 + self._options.draft_tokens))
        fastest_step = self._samples[-1].usage.fastest_step or math.inf
        fixed = min(fastest_step * steps_per_token, _SHARE_OF_TPOT * tpot / 2)
        busy = 0.0
        for each in self._samples:
            if each.traffic.gap_seconds:
                utilization = 1 - fixed * each.traffic.gaps / each.traffic.gap_seconds
                busy += max(utilization, 0) * each.decodes * each.seconds / self._seconds
        allowed = min(1 - fixed / (_SHARE_OF_TPOT * tpot), _MOST_UTILIZATION)
        streams = total.gap_seconds / self._seconds
        pipelines = min(math.ceil(factor * busy / allowed), round(streams))  # no pipeline helps a lone stream
        return Need(pipelines, f"{streams:.0f} streams take {1000 * total.gap_seconds / total.gaps:.1f} ms a token")

    def _for_pools(self, factor: float) -> Need:
        pools = sum(self._pools_filled(each) * each.seconds for each in self._samples) / self._seconds
        return Need(math.ceil(factor * pools / _MOST_FILL), f"streams fill {pools:.1f} pipelines")

    def _pools_filled(self, sample: Sample) -> float:
        """Prompts that wait for prefill hold blocks too, but more decode pipelines would not help those."""
        traffic = sample.traffic
        if not traffic.streams:
            return 0.0
        memory = sample.usage.full_pools * traffic.stream_tokens / traffic.granted_tokens
        places = traffic.streams / self._options.max_running_requests
        return max(memory, places) * (1 + min(traffic.waiting_for_decode / traffic.streams, 1))
