"""Predicts a deployment's latencies by simulating it, with a bounded effort.

Simulating a token takes about as long as a real scheduler takes over it, so a large cluster is stood in for by a few of
its pipelines, with their share of the requests. Effort is counted and not timed, so answers repeat.

Of a long trace, the busiest stretch is simulated. Its first tokens come far later than most of the trace's, so it only
says by how much to correct a `replay` of the whole.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from baton.common.messages import Role
from baton.deploy.sizing.deployment import Deployment
from baton.deploy.sizing.estimate import Estimate, Latencies, estimate
from baton.deploy.sizing.loads import Arrival, Load, percentile
from baton.deploy.sizing.replay import reading_seconds
from baton.deploy.sizing.simulation import Simulation
from baton.router.dispatch.traces import Trace

# Effort, in seconds of a core that is a few years old.
_REQUEST, _PROMPT_TOKEN, _TOKEN, _STEP = 1.3e-3, 1.2e-6, 15e-6, 110e-6
_ON_SHARED_CORES = 2  # times as much for a step
_USUAL_EFFORT = 1.6
_LONG_EFFORT = 4.0  # for a trace, whose requests differ, and for one host, which has few layouts
_MOST_REQUESTS = 4000
_MOST_REPLAYED = 5000

# In lifetimes of a request: the run before the first request that counts, and after the last.
_LEAD_IN, _TAIL = 1.5, 1.0
_FEWEST_COUNTED = 30


class Targets(NamedTuple):
    """For the 99th percentiles, in seconds."""

    ttft: float = math.inf
    tpot: float = math.inf

    def share_used(self, latencies: Latencies) -> float:
        return max(latencies.ttft_p99 / self.ttft, latencies.tpot_p99 / self.tpot)


@dataclass(frozen=True)
class Prediction:
    latencies: Latencies
    estimate: Estimate
    keeps_up: bool  # or else the latencies grow for as long as the load lasts
    requests: int  # that were simulated; with 0, the latencies are only the estimate's
    share: float = 1.0  # of the pipelines, that was simulated

    def meets(self, targets: Targets) -> bool:
        return self.keeps_up and targets.share_used(self.latencies) <= 1


class Run:
    """A simulation that has been planned. `requests` asks for that many on all the pipelines, whatever the effort."""

    def __init__(self, deployment: Deployment, load: Load, requests: int | None = None) -> None:
        self._deployment, self._load = deployment, load
        self._estimate = guess = estimate(deployment, load.demand)
        demand, latencies = load.demand, guess.latencies
        self._lifetime = latencies.ttft_p50 + demand.output * latencies.tpot_p50
        in_flight = demand.rate / max(1, *guess.busy.values()) * self._lifetime
        steps = len(deployment.specs["decode"].stages) / max(guess.streams, 1)
        step = _STEP * (_ON_SHARED_CORES if deployment.shared_cores else 1)
        each = _REQUEST + demand.input * _PROMPT_TOKEN + demand.output * (_TOKEN + steps * step)
        is_long = deployment.on_one_host or load.requests < math.inf
        affordable = requests or min((_LONG_EFFORT if is_long else _USUAL_EFFORT) / each, _MOST_REQUESTS)

        self._is_whole = load.requests <= affordable
        share = 1.0
        if not (self._is_whole or requests or deployment.on_one_host):
            share = min(affordable / (2 * (_LEAD_IN + _TAIL) * in_flight), 1)  # so that half of them count
        self._counts = {role: max(round(share * count), 1) for role, count in deployment.counts.items()}
        self._shares = {role: self._counts[role] / count for role, count in deployment.counts.items()}
        self._share = self._shares[deployment.reader]
        in_flight *= self._shares["decode"]
        self._uncounted = math.ceil(_LEAD_IN * in_flight), math.ceil(_TAIL * in_flight)
        self._requests = round(max(affordable, sum(self._uncounted) + _FEWEST_COUNTED))
        if self._requests >= self._share * load.requests:
            self._requests, self._uncounted = math.ceil(self._share * load.requests), (0, 0)
            self._is_whole = True
        self.effort = self._requests * each

    def estimated(self) -> Prediction:
        latencies = self._estimate.latencies
        if self._load.requests < math.inf:
            whole = self._replay_of_the_trace
            latencies = latencies._replace(ttft_p50=percentile(whole, 50), ttft_p99=percentile(whole, 99))
        return Prediction(latencies, self._estimate, self._estimate.keeps_up, requests=0)

    def simulated(self) -> Prediction:
        arrivals = self._arrivals()
        routers = math.ceil(self._estimate.routers * self._share)
        traces = simulate(self._deployment, self._counts, routers, arrivals)
        lead_in, tail = self._uncounted
        # A first token does not depend on later requests, nor much on how full decode is if prefill reads the prompt.
        first = lead_in // 4 if "prefill" in self._counts else lead_in
        ttfts = list(map(_ttft, traces[first:]))
        tpots = [_tpot(trace) for trace in traces[lead_in : len(traces) - tail] if trace.completion_tokens > 1]
        latencies = latencies_from(ttfts, tpots)
        if len(arrivals) < self._load.requests < math.inf:
            p50, p99 = self._of_the_trace(sorted(ttfts), sorted(self._replay(self._counts, arrivals)[first:]))
            latencies = latencies._replace(ttft_p50=p50, ttft_p99=p99)
        keeps_up = self._is_whole or self._estimate.keeps_up
        return Prediction(latencies, self._estimate, keeps_up, len(traces), self._share)

    def _of_the_trace(self, simulated: list[float], replayed: list[float]) -> tuple[float, float]:
        """The median TTFT and the 99th percentile, given a stretch's times both ways, in order of size."""
        # A stretch has few requests, which may be lucky at one percentile.
        least = max(fmean(simulated) / fmean(replayed), 1)

        def corrected(percent: float) -> float:
            factor = max(percentile(simulated, percent) / percentile(replayed, percent), least)
            return factor * percentile(self._replay_of_the_trace, percent)

        return corrected(50), max(corrected(50), corrected(99))

    @cached_property
    def _replay_of_the_trace(self) -> list[float]:
        return sorted(self._replay(self._deployment.counts, self._load.stretch(max(_MOST_REPLAYED, self._requests))))

    def _replay(self, counts: Mapping[Role, int], arrivals: Sequence[Arrival]) -> list[float]:
        """The TTFT of each."""
        deployment = self._deployment
        rest = deployment.router_costs.request + 2 * self._estimate.latencies.tpot_p50  # as in the estimate
        return [seconds + rest for seconds in reading_seconds(deployment, counts[deployment.reader], arrivals)]

    def _arrivals(self) -> list[Arrival]:
        """The roles' shares differ by rounding. Answers are stretched by as much, so that each role has its load."""
        stretch = self._shares["decode"] / self._share
        whole = self._load.stretch(math.ceil(self._requests / self._share))
        own = [whole[min(int(number / self._share), len(whole) - 1)] for number in range(self._requests)]
        limits = self._deployment.specs["decode"].limits
        longest = min(limits.paging.context, self._deployment.specs["decode"].pool_tokens)
        return [
            each._replace(output_tokens=min(1 + round((each.output_tokens - 1) * stretch), longest - each.input_tokens))
            for each in own
        ]


def simulate(
    deployment: Deployment, counts: Mapping[Role, int], routers: int, arrivals: Sequence[Arrival]
) -> list[Trace]:
    """A trace for each arrival, in their order."""
    simulation = Simulation(
        deployment.specs,
        deployment.network,
        routers=routers,
        router_costs=deployment.router_costs,
        shared_cores=deployment.shared_cores,
    )
    for role, count in counts.items():
        for _ in range(count):
            simulation.add(role)
    for arrival in arrivals:
        simulation.submit(arrival.time, arrival.prompt, arrival.output_tokens)
    simulation.run()
    return sorted(simulation.traces, key=lambda trace: int(trace.id))


def _ttft(trace: Trace) -> float:
    assert trace.first_token is not None, f"a request ended with {trace.outcome}"
    return trace.first_token - trace.arrived


def _tpot(trace: Trace) -> float:
    assert trace.first_token is not None and trace.last_token is not None
    return (trace.last_token - trace.first_token) / (trace.completion_tokens - 1)


def latencies_from(ttfts: list[float], tpots: list[float]) -> Latencies:
    return Latencies(*(percentile(sorted(values), percent) for values in (ttfts, tpots) for percent in (50, 99)))
