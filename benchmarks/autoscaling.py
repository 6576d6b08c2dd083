"""Simulated: a day of a Mooncake trace's requests, on an autoscaled cluster and on one that is fixed at its peak.

python -m benchmarks.autoscaling TRACE.jsonl

The rate swings 5:1 over the day, and is half as high again for ten minutes in each of four bursts. A pipeline takes
five minutes to start, and is paid for from when it is asked for. Routers, schedulers, autoscaler and reconciler are the
real ones.

To simulate a day in minutes, steps take 8 times Llama-8B's, so that fewer requests fill a cluster, and a simulated
token stands for 32. Before its first token a request waits for about four decode steps, which thus take 32 times too
long. That excess is taken off.
"""

import argparse
import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from baton.common import messages as m
from baton.common.options import Options
from baton.common.retention import Group, Paging
from baton.deploy.cluster.autoscaler import Autoscaler
from baton.deploy.cluster.demand import Sample
from baton.deploy.cluster.reconciler import ROLES, Reconciler
from baton.deploy.sizing.pipeline import SimulatedPipeline
from baton.deploy.sizing.simulation import Simulation
from baton.deploy.sizing.specs import PipelineSpec, StageSpec
from baton.router.dispatch.traces import Trace
from baton.router.membership import Desired
from benchmarks import simulated
from benchmarks.routing import TOKENS_PER_HASH

HOUR, DAY = 3600, 86400
NOON_RATE = 2
AT_THE_PEAK = {"prefill": 13, "decode": 15}  # about what the highest burst needs
SWING, BURST_HOURS, BURST_SECONDS = 5, (3, 8, 15, 20), 600
START_SECONDS = 300
POOL_TOKENS = 400_000
SLOWDOWN, GRAIN = 8, 32
STEPS_TO_A_FIRST_TOKEN = 4  # for its grant, its loan, its commit, and its own
TTFT, TPOT = 30.0, 0.15


def step_seconds(step: m.Step) -> float:
    """For the whole model. A decode step stands for `GRAIN` of them."""
    works = step.works
    tokens = sum(len(work.tokens) * (1 + GRAIN * work.start / simulated.KNEE) for work in works)
    reads = simulated.WEIGHTS_SECONDS + GRAIN * sum(work.start for work in works) * simulated.CONTEXT_SECONDS
    steps = GRAIN if any(work.sample for work in works) else bool(works)
    return SLOWDOWN * max(GRAIN * tokens * simulated.TOKEN_SECONDS, steps * reads)


def pipeline_spec(role: m.Role) -> PipelineSpec:
    spec = simulated.llama_pipeline(role, POOL_TOKENS, running=256)
    page = TOKENS_PER_HASH // GRAIN
    limits = replace(
        spec.limits,
        pages=POOL_TOKENS // TOKENS_PER_HASH,
        paging=Paging(page, (Group(nbytes=GRAIN * simulated.KV_BYTES),)),
        chunk_tokens=4 * simulated.CHUNK // GRAIN,
        attention_knee=simulated.KNEE // GRAIN,
        local_tokens=0,
    )
    stage = StageSpec((0, simulated.LAYERS), lambda step: step_seconds(step) / spec.devices)
    return PipelineSpec((stage,), limits, tp=spec.devices)


def arrivals(burst: float) -> Iterator[float]:
    """Random, at a rate that is lowest at midnight."""
    rng, now = random.Random(0), 0.0
    while (now := now + rng.expovariate(burst * NOON_RATE)) < DAY:
        share = (1 + (SWING - 1) * math.sin(math.pi * now / DAY) ** 2) / SWING
        in_burst = any(0 <= now - hour * HOUR < BURST_SECONDS for hour in BURST_HOURS)
        if rng.random() < share * (1 if in_burst else 1 / burst):
            yield now


def prompt_of(row: dict, lap: int) -> list[int]:
    """Each lap of the trace has other prompts."""
    tokens = [token for block in row["hash_ids"] for token in [block + lap * 2**17] * (TOKENS_PER_HASH // GRAIN)]
    return tokens[: math.ceil(row["input_length"] / GRAIN)]


def missed_limit(trace: Trace) -> str | None:
    step = (trace.last_token - trace.first_token) / (trace.completion_tokens - 1)
    ttft = trace.first_token - trace.arrived - STEPS_TO_A_FIRST_TOKEN * (step - step / GRAIN)
    if ttft > TTFT:
        return "--ttft"
    return "--tpot" if step / GRAIN > TPOT else None


class Day:
    def __init__(self, counts: dict[m.Role, int], autoscaler: Autoscaler | None) -> None:
        self.specs = {role: pipeline_spec(role) for role in ROLES}
        self.cluster = Simulation(self.specs, simulated.NETWORK)
        self.history: list[Mapping[m.Role, int]] = []
        self.device_seconds = 0.0
        self.missed = Counter[str | None]()
        self._autoscaler = autoscaler
        self._reconciler = Reconciler(Desired("weights", counts), watchdog_timeout=math.inf)
        self._ready: dict[str, SimulatedPipeline] = {}
        self._ready_at: dict[int, float] = {}  # for each try
        self._reconcile(start_seconds=0)

    @property
    def wanted(self) -> Mapping[m.Role, int]:
        return self._reconciler.desired.pipelines

    def run(self, rows: list[dict], burst: float) -> None:
        cluster, interval = self.cluster, self._autoscaler.interval if self._autoscaler else 10
        for number, arrival in enumerate(arrivals(burst)):
            lap, place = divmod(number, len(rows))
            tokens = 1 + math.ceil(rows[place]["output_length"] / GRAIN)
            cluster.submit(arrival, partial(prompt_of, rows[place], lap), tokens)
        while cluster.clock.now < DAY:
            cluster.run(cluster.clock.now + interval)
            starting = [each.role for each in self._reconciler.pipelines.values() if each.state == "starting"]
            roles = starting + [each.role for each in cluster.pipelines]
            self.device_seconds += interval * sum(self.specs[role].devices for role in roles)
            self.history.append(self.wanted)
            if self._autoscaler:
                self._autoscale(self._autoscaler)
            self._count_ended()
        cluster.run()
        self._count_ended()

    def _count_ended(self) -> None:
        self.missed.update(map(missed_limit, self.cluster.traces))
        self.cluster.traces.clear()

    def _autoscale(self, autoscaler: Autoscaler) -> None:
        now = self.cluster.clock.now
        readings = [router.meter.read() for router in self.cluster.routers]
        decodes = sum(each.role == "decode" for each in self._ready.values())
        if decision := autoscaler.decide(Sample.of(readings, autoscaler.interval, decodes), self.wanted, now):
            print(f"{now / HOUR:5.2f} h: {decision.reason}", flush=True)
            counts = {"prefill": decision.prefill, "decode": decision.decode}
            self._reconciler.wish(replace(self._reconciler.desired, pipelines=counts), now)
        self._reconcile(START_SECONDS)

    def _reconcile(self, start_seconds: float) -> None:
        """A pipeline that leaves is paid for until its last request has ended."""
        reconciler, now = self._reconciler, self.cluster.clock.now
        reconciler.step(routers=(), revision=0, now=now)
        for name, number in reconciler.tries.items():
            if self._ready_at.setdefault(number, now + start_seconds) <= now and name not in self._ready:
                self._ready[name] = self.cluster.add(reconciler.pipelines[name].role)
                reconciler.started(name)
        for name in list(self._ready):
            if reconciler.pipelines[name].state == "draining":
                self.cluster.drain(self._ready.pop(name))

    def reversals(self, role: m.Role) -> int:
        """How often its count turned from rising to falling, or back."""
        counts = [count for count, _ in itertools.groupby(wanted[role] for wanted in self.history)]
        rises = [earlier < later for earlier, later in itertools.pairwise(counts)]
        return sum(first != second for first, second in itertools.pairwise(rises))

    def report(self, name: str) -> None:
        total, hours = self.missed.total(), self.device_seconds / HOUR
        share = self.missed[None] / total
        print(f"{name}: {share:.1%} of {total:,} requests within the limits, on {hours:.0f} device-hours")
        print(*(f"{self.missed[limit] / total:.1%} miss {limit}" for limit in ("--ttft", "--tpot")), sep=", and ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--burst", type=float, default=1.5, help="times the rate (default: 1.5)")
    parser.add_argument("--only", choices=("autoscaled", "fixed"), help="each takes about ten minutes")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.trace.read_text().splitlines()]
    if arguments.only != "fixed":
        options = Options(ttft=TTFT, tpot=TPOT * GRAIN, max_prefill_replicas=64, max_decode_replicas=64)
        scaled = Day({"prefill": 3, "decode": 3}, Autoscaler(options))
        scaled.run(rows, arguments.burst)
        scaled.report("Autoscaled")
        turns = ", ".join(f"{role} {scaled.reversals(role)}" for role in ROLES)
        print(f"Changes of direction: {turns}. The day and its bursts alone make {1 + 2 * len(BURST_HOURS)}.")
    if arguments.only != "autoscaled":
        fixed = Day(AT_THE_PEAK, None)
        fixed.run(rows, arguments.burst)
        fixed.report(f"Fixed at {AT_THE_PEAK}")


if __name__ == "__main__":
    main()
