"""Finds the layouts that meet the targets with the fewest devices.

The estimate gives each shape of pipeline the number that it needs. The most promising are then simulated, and gain or
lose pipelines until they are just enough.
"""

import math
import operator
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from baton.common.errors import UserError
from baton.common.messages import Role
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.layout import roles, shard_count
from baton.common.plan.search import with_flags
from baton.deploy.sizing.deployment import Deployment, Planner
from baton.deploy.sizing.estimate import Latencies, estimate
from baton.deploy.sizing.loads import Load
from baton.deploy.sizing.prediction import Prediction, Run, Targets

MOST_REPLICAS = 256
_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_DEPTHS_TRIED = 3  # at each width, from the first that fits
_SHAPES_SIMULATED = 2  # of each role
_HOPEFUL = 1.3  # an estimate that is this far over a target may still be wrong
_BUSY_ON_A_TRACE = 0.65  # at its mean rate, since the simulation is of its busiest stretch
_NEARLY_FULL = 0.85
_NEARLY_IDLE = 0.1


class Shape(NamedTuple):
    tp: int
    pp: int


@dataclass(frozen=True)
class Candidate:
    options: ResolvedOptions
    deployment: Deployment
    prediction: Prediction


class Effort:
    """What is left for simulations, in the unit of `Run.effort`. After that there are only estimates."""

    def __init__(self, allowed: float, deadline: float, requests: int | None = None) -> None:
        """Only a slow machine reaches the `deadline`, on `time.monotonic`."""
        self.left = allowed
        self._deadline = deadline
        self._requests = requests
        # Each simulation's latencies over its estimate's, by the role that read its prompts
        self._corrections: defaultdict[Role, list[list[float]]] = defaultdict(list)

    def predict(self, deployment: Deployment, load: Load, *, keep: float = 0.0) -> Prediction:
        run, corrections = Run(deployment, load, self._requests), self._corrections[deployment.reader]
        if run.effort > min(self.left - keep, self._deadline - time.monotonic()):
            return _corrected(run.estimated(), corrections)
        self.left -= run.effort
        prediction = run.simulated()
        pairs = zip(prediction.latencies, run.estimated().latencies, strict=True)
        corrections.append([simulated / guess if guess else 1.0 for simulated, guess in pairs])
        return prediction


def _corrected(guess: Prediction, corrections: list[list[float]]) -> Prediction:
    """An estimate leaves much out, and would pass layouts like those that have just failed."""
    if not corrections:
        return guess
    factors = [max(median(column), 1.0) for column in zip(*corrections, strict=True)]
    ttft_p50, ttft_p99, tpot_p50, tpot_p99 = map(operator.mul, guess.latencies, factors)
    latencies = Latencies(ttft_p50, max(ttft_p50, ttft_p99), tpot_p50, max(tpot_p50, tpot_p99))
    return replace(guess, latencies=latencies)


def deploy_for(planner: Planner, options: ResolvedOptions, load: Load, *, on_one_host: bool) -> Deployment:
    deployment = planner.deploy(options, on_one_host=on_one_host)
    pool = min(spec.pool_tokens for spec in deployment.specs.values())
    if pool < load.demand.longest:
        raise UserError(f"The pool holds {pool:,} tokens, and the longest request has {load.demand.longest:,}.")
    return deployment


class Search:
    def __init__(
        self, planner: Planner, given: Options, load: Load, targets: Targets, most_devices: int, effort: Effort
    ) -> None:
        self._planner, self._given, self._load, self._targets = planner, given, load, targets
        self._most_devices, self._effort = most_devices, effort
        self._is_cpu = planner.profile.device.kind == "cpu"
        self.tried: list[Candidate] = []
        self.obstacles: dict[int, UserError] = {}  # why a colocated pipeline did not fit, by its devices
        self.was_cut_short = False  # so a layout with fewer pipelines than the best may do

    def run(self) -> list[Candidate]:
        """Best first, with only the smallest of each shape. Estimates count only if no simulation found a layout."""
        found = list(self._on_one_host()) if self._is_cpu else []
        for start in [] if found else self._in_order():
            options, deployment = start
            rivals = [each.deployment.devices for each in found if each.deployment.reader == deployment.reader]
            if deployment.devices <= min(rivals, default=self._most_devices):
                with suppress(UserError):  # more pipelines need more staging, which may not fit
                    found += filter(None, [self._refine(options)])
        simulated = [each for each in found if each.prediction.requests]
        return sorted(simulated or found, key=self._merit)

    def _merit(self, each: Candidate) -> tuple[int, float, float]:
        latencies = each.prediction.latencies
        return each.deployment.devices, self._targets.share_used(latencies), latencies.ttft_p99

    def _on_one_host(self) -> Iterator[Candidate]:
        """More pipelines than these would only share the same cores."""
        tp = self._planner.profile.ranks[0].tp
        for prefill in (None, Shape(tp, 1), Shape(tp, 2)):
            if fitted := self._fit(Shape(tp, 1), prefill, on_one_host=True):
                options, deployment = fitted
                prediction = Run(deployment, self._load).estimated()
                if not self._is_hopeless(prediction):
                    prediction = self._effort.predict(deployment, self._load)
                self.tried.append(Candidate(options, deployment, prediction))
                if prediction.meets(self._targets):
                    yield self.tried[-1]

    def _is_hopeless(self, guess: Prediction) -> bool:
        """A trace ends, so it may be served in time even if it comes faster than it can be."""
        if self._load.requests == math.inf:
            return max(guess.estimate.busy.values()) > _HOPEFUL
        return guess.latencies.ttft_p99 > _HOPEFUL * self._targets.ttft

    # By estimate

    def _in_order(self) -> list[tuple[ResolvedOptions, Deployment]]:
        """By their devices, but the best colocated and the best separate layout first, while there is effort left."""
        starts = sorted(self._starts(), key=lambda start: (start[1].devices, start[1].reader != "prefill"))
        readers = [deployment.reader for _, deployment in starts]
        places = sorted(range(len(starts)), key=lambda place: readers[place] in readers[:place])
        return [starts[place] for place in places]

    def _starts(self) -> Iterator[tuple[ResolvedOptions, Deployment]]:
        """Decode sets TPOT and prefill sets TTFT, nearly apart from one another, so each role is ranked by itself."""
        colocated = self._ranked("decode", list(self._shapes(colocated=True)), self._targets)
        for shape, count in colocated[:_SHAPES_SIMULATED]:
            yield from filter(None, [self._fit(shape, None, decodes=count)])
        split = list(self._shapes(colocated=False))
        prefills = self._ranked("prefill", split, Targets(ttft=self._targets.ttft))[:_SHAPES_SIMULATED]
        decodes = self._ranked("decode", split, Targets(tpot=self._targets.tpot))[:_SHAPES_SIMULATED]
        for prefill, prefill_count in prefills:
            for decode, decode_count in decodes:
                yield from filter(None, [self._fit(decode, prefill, decodes=decode_count, prefills=prefill_count)])

    def _shapes(self, *, colocated: bool) -> Iterator[tuple[Shape, tuple[ResolvedOptions, Deployment]]]:
        """Each that fits, in a layout where both roles have it."""
        for times in self._planner.profile.ranks:
            fitting = 0
            for shape in (Shape(times.tp, pp) for pp in _DEPTHS if times.tp * pp <= self._most_devices):
                if fitted := self._fit(shape, None if colocated else shape):
                    yield shape, fitted
                    fitting += 1
                if fitting == _DEPTHS_TRIED or shape.pp >= self._planner.config.layers:
                    break

    def _ranked(
        self, role: Role, shapes: list[tuple[Shape, tuple[ResolvedOptions, Deployment]]], targets: Targets
    ) -> list[tuple[Shape, int]]:
        """The shapes for that role, each with the number that it needs, by their devices."""
        ranked = []
        most_busy = 1.0 if self._load.requests == math.inf else _BUSY_ON_A_TRACE
        for shape, (options, deployment) in shapes:
            for other in deployment.counts:
                deployment = deployment.with_count(other, MOST_REPLICAS)
            counts = range(1, min(self._most_devices // (shape.tp * shape.pp), MOST_REPLICAS) + 1)

            def share_used(count: int, busy: float, deployment: Deployment = deployment) -> float:
                guess = estimate(deployment.with_count(role, count), self._load.demand)
                return targets.share_used(guess.latencies) if guess.busy[role] < busy else math.inf

            place = bisect_left(counts, True, key=lambda count: share_used(count, most_busy) <= 1)
            count = counts[min(place, len(counts) - 1)]
            used = share_used(count, 1.0)
            if used <= _HOPEFUL:
                ranked.append(((place == len(counts), count * shape.tp * shape.pp, used), shape, count))
            elif not options.prefill_replicas:
                largest = deployment.with_count(role, count)
                options = options.model_copy(update={"decode_replicas": count})
                self.tried.append(Candidate(options, largest, Run(largest, self._load).estimated()))
        return [(shape, count) for _, shape, count in sorted(ranked)]

    def _fit(
        self, decode: Shape, prefill: Shape | None, *, decodes: int = 1, prefills: int = 1, on_one_host: bool = False
    ) -> tuple[ResolvedOptions, Deployment] | None:
        layout = {"decode_tp": decode.tp, "decode_pp": decode.pp, "decode_replicas": decodes, "prefill_replicas": 0}
        if prefill:
            layout |= {"prefill_tp": prefill.tp, "prefill_pp": prefill.pp, "prefill_replicas": prefills}
        try:
            options = self._planner.resolve(with_flags(self._given, **layout))
            return options, deploy_for(self._planner, options, self._load, on_one_host=on_one_host)
        except UserError as error:
            if not prefill:
                self.obstacles[decode.tp * decode.pp] = error
            return None

    # By simulation

    def _refine(self, options: ResolvedOptions) -> Candidate | None:
        keep = self._effort.left / 2 if self._effort.left < math.inf else 0.0  # for the shapes after this one
        too_few = dict.fromkeys(roles(options), 0)
        if self._is_cpu and shard_count(_with_replicas(options, "decode", 1)) == 1:  # which is the one host again
            too_few["decode"] = 1
            options = _with_replicas(options, "decode", max(options.decode_replicas, 2))
        if shard_count(options) > self._most_devices:
            return None
        best, step = self._try(self._with_enough_readers(options)), 1
        while not best.prediction.meets(self._targets):
            role = self._at_fault(best)
            too_few[role] = count = best.options.replicas(role)
            more = min(max(step, count // 8), self._room(best.deployment, role))
            if more < 1:
                return None
            best, step = self._try(_with_replicas(best.options, role, count + more), keep), 2 * step
        for role in too_few:
            best = self._shrink(best, role, too_few[role], keep)
        return best

    def _with_enough_readers(self, options: ResolvedOptions) -> ResolvedOptions:
        """For a trace's bursts. Simulations are too few to spend on layouts that its replay already rules out."""
        if self._load.requests == math.inf:
            return options
        deployment = deploy_for(self._planner, options, self._load, on_one_host=False)
        role = deployment.reader

        def is_enough(count: int) -> bool:
            guess = Run(deployment.with_count(role, count), self._load).estimated()
            return guess.latencies.ttft_p99 <= self._targets.ttft

        fewest = deployment.counts[role]
        counts = range(fewest, fewest + self._room(deployment, role))
        return _with_replicas(options, role, fewest + bisect_left(counts, True, key=is_enough))

    def _room(self, deployment: Deployment, role: Role) -> int:
        """How many more pipelines that role may have."""
        fitting = (self._most_devices - deployment.devices) // deployment.specs[role].devices
        return min(fitting, MOST_REPLICAS - deployment.counts[role])

    def _shrink(self, best: Candidate, role: Role, too_few: int, keep: float) -> Candidate:
        """In steps that double, and then by bisection."""
        step = 1
        while (count := best.options.replicas(role)) > too_few + 1:
            fewer = max(count - step, (count + too_few) // 2)
            guess = estimate(best.deployment.with_count(role, fewer), self._load.demand)
            if not guess.keeps_up and self._load.requests == math.inf:
                too_few = fewer
                continue
            smaller = self._try(_with_replicas(best.options, role, fewer), keep)
            if not smaller.prediction.requests:
                self.was_cut_short = True
                break
            if smaller.prediction.meets(self._targets):
                best, step = smaller, 2 * step
            else:
                too_few = fewer
        return best

    def _try(self, options: ResolvedOptions, keep: float = 0.0) -> Candidate:
        deployment = deploy_for(self._planner, options, self._load, on_one_host=False)
        self.tried.append(Candidate(options, deployment, self._effort.predict(deployment, self._load, keep=keep)))
        return self.tried[-1]

    def _at_fault(self, candidate: Candidate) -> Role:
        """A first token may also be late because decode has no room for the request."""
        prediction = candidate.prediction
        busy = prediction.estimate.busy
        if "prefill" not in busy or prediction.latencies.tpot_p99 > self._targets.tpot:
            return "decode"
        if busy["decode"] > max(busy["prefill"], _NEARLY_FULL) or busy["prefill"] < _NEARLY_IDLE < busy["decode"]:
            return "decode"
        return "prefill"


def _with_replicas(options: ResolvedOptions, role: Role, count: int) -> ResolvedOptions:
    return options.model_copy(update={f"{role}_replicas": count})
