"""Latencies by queueing formulas, in about a millisecond. They are rough: they say what is worth simulating.

Prompts wait as in an M/D/c queue. Streams settle at the number at which as many end as begin.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from baton.common import messages as m
from baton.deploy.sizing.deployment import Deployment
from baton.deploy.sizing.loads import Demand
from baton.deploy.sizing.specs import PipelineSpec

_ROUTER_BUSY = 0.6  # the share of its time that a router is sized to work
_MOST_BUSY = 0.99
_NORMAL_P99 = 2.33
_CHUNKS_TIMED = 3


class Latencies(NamedTuple):
    """In seconds, over requests. A request's TPOT is the mean time between its tokens."""

    ttft_p50: float
    ttft_p99: float
    tpot_p50: float
    tpot_p99: float


@dataclass(frozen=True)
class Estimate:
    latencies: Latencies  # if it does not keep up, those of the highest rate at which it would
    busy: Mapping[m.Role, float]  # the load on each role, as a share of the most that it can serve
    streams: float  # in a step of decode
    routers: int

    @property
    def keeps_up(self) -> bool:
        return max(self.busy.values()) < 1


class Reading(NamedTuple):
    """Of one prompt."""

    seconds: float  # from its first chunk to its last
    busy_seconds: float  # in which it keeps another from being read


def estimate(deployment: Deployment, demand: Demand) -> Estimate:
    decode, reader = deployment.specs["decode"], deployment.specs[deployment.reader]
    in_turns = deployment.shared_cores is not None
    readers = 1 if in_turns else deployment.counts[deployment.reader]
    decodes = deployment.counts["decode"]
    tokens = demand.uncached if reader.limits.prefix_cache else demand.input
    service = _service_seconds(reader, tokens, demand.input - tokens, in_turns)
    reading = demand.rate * service / readers

    def step(streams: float) -> float:
        return _token_seconds(decode, streams, demand.context, in_turns) * (decodes if in_turns else 1)

    limits = decode.limits
    most_streams = max(min(limits.max_running, limits.pages / limits.paging.pages_for(math.ceil(demand.context))), 1)
    token_rate = demand.rate * demand.output / decodes
    generating = token_rate * step(most_streams) / most_streams
    costs = deployment.router_costs
    routing = demand.rate * (costs.request + demand.input * costs.prompt_token + demand.output * costs.event)
    busy: dict[m.Role, float] = {"prefill": reading, "decode": generating}
    taken = 0.0  # from decode's time
    if in_turns or deployment.reader == "decode":
        taken = reading + routing / deployment.shared_cores if deployment.shared_cores else reading
        busy = dict.fromkeys(deployment.counts, generating + taken)

    served = min(1, _MOST_BUSY / max(busy.values()))
    free = 1 - served * taken
    streams = most_streams
    for halving in range(1, 13):  # bisects for Little's law
        is_too_many = streams >= served * token_rate * step(streams) / free
        streams += most_streams / 2**halving * (-1 if is_too_many else 1)
        streams = min(streams, most_streams)
    tpot = step(streams) / free
    crowded = step(min(streams + _NORMAL_P99 * math.sqrt(streams / decodes), most_streams)) / free
    # A short answer may meet a prompt in every step.
    met = _NORMAL_P99 * service * math.sqrt(served * demand.rate / readers * tpot / demand.output) if taken else 0.0

    def ttft(prompt: float, chance: float) -> float:
        wait = _wait_seconds(readers, served * reading, service, chance)
        sending = min(prompt, limits.chunk_tokens) * limits.paging.token_bytes + limits.paging.largest_point
        transfer = sending / deployment.network.bytes_per_second if deployment.reader == "prefill" else 0.0
        read = read_prompt(reader, prompt, 0, in_turns).seconds
        return costs.request + wait + read + transfer + 2 * step(streams)

    tpots = (tpot, crowded + met) if demand.output > 1 else (0.0, 0.0)
    latencies = Latencies(ttft(demand.uncached_p50, 0.5), ttft(demand.uncached_p99, 0.01), *tpots)
    routing += min(demand.rate * demand.output, decodes * len(decode.stages) / tpot) * costs.report
    routers = 1 if deployment.on_one_host else max(math.ceil(routing / _ROUTER_BUSY), 1)
    return Estimate(latencies, busy, streams / len(decode.stages), routers)


def capacity(deployment: Deployment, demand: Demand) -> float:
    """The highest rate that it keeps up with."""
    return demand.rate / max(estimate(deployment, demand).busy.values())


def _stage_seconds(spec: PipelineSpec, works: tuple[m.Work, ...]) -> list[float]:
    step = m.Step(0, works=works)
    join = max if spec.launches_ahead else math.fsum
    return [join((stage.step_seconds(step), stage.python_seconds(step))) for stage in spec.stages]


def _token_seconds(spec: PipelineSpec, streams: float, context: float, in_turns: bool) -> float:
    """The stages divide the streams among as many steps."""
    depth = len(spec.stages)
    work = m.Work(0, round(context), [0], sample=True)
    stages = _stage_seconds(spec, (work,) * max(round(streams / depth), 1))
    steps = min(max(streams, 1), depth)
    return sum(stages) * steps if in_turns else max(sum(stages), max(stages) * steps)


def read_prompt(spec: PipelineSpec, tokens: float, cached: float, in_turns: bool) -> Reading:
    chunk = max(min(round(tokens), spec.limits.chunk_tokens), 1)
    chunks = max(tokens / chunk, 1)
    starts = [cached + (tokens - chunk) * (place + 0.5) / _CHUNKS_TIMED for place in range(_CHUNKS_TIMED)]
    timed = [_stage_seconds(spec, (m.Work(0, max(round(start), 0), [0] * chunk),)) for start in starts]
    stages = [sum(times) / _CHUNKS_TIMED for times in zip(*timed, strict=True)]
    pace = sum(stages) if in_turns else max(stages)
    return Reading(sum(stages) + (chunks - 1) * pace, chunks * pace)


def _service_seconds(spec: PipelineSpec, tokens: float, cached: float, in_turns: bool) -> float:
    """Short prompts that wait go into one step together."""
    together = max(spec.limits.chunk_tokens / tokens, 1)
    return read_prompt(spec, together * tokens, cached, in_turns).busy_seconds / together


def _wait_seconds(servers: int, busy: float, service: float, chance: float) -> float:
    """The wait that is exceeded with that chance: by Erlang's C formula, halved for equal services."""
    blocked = 1.0
    for count in range(1, servers + 1):
        blocked = servers * busy * blocked / (count + servers * busy * blocked)
    waits = blocked / (1 - busy * (1 - blocked))
    return math.log(max(waits / chance, 1)) * service / (2 * servers * (1 - busy))
