"""Decides how many pipelines each role should have. It is pure, and only edits what the reconciler desires.

A role grows at once when the last --scale-down-delay needed more pipelines, or when the last tenth of it was busier
than chance explains. It gives pipelines up only if a clearly higher load would not have needed them at any time during
that delay. The gap between the two keeps it from oscillating. Pipelines that are still starting count as had.
"""

import itertools
from collections import deque
from collections.abc import Mapping

from baton.common.messages import Role
from baton.common.options import Options
from baton.deploy.cluster.demand import Demand, Need, Sample
from baton.router.membership import Decision

Counts = Mapping[Role, int]

SAMPLES = 60  # in one --scale-down-delay
_RECENT_SAMPLES = 6
_SURGE_SIGMAS = 4.5
_BURST_SIGMAS = 3
_USUAL_SIGMAS = 1.5
_MOST_DOUBT = 0.15  # of the load
_SPARE = 0.1
_SIZES_FADE = 1 - 1 / (6 * SAMPLES)  # long prompts are rare, so their share takes long to learn


class Autoscaler:
    def __init__(self, options: Options) -> None:
        self.interval = options.scale_down_delay / SAMPLES
        self._options = options
        self._samples: deque[Sample] = deque(maxlen=SAMPLES + 1)
        self._sizes: dict[int, float] = {}  # of prompts, each with its weight
        self._kept: deque[Counts] = deque(maxlen=SAMPLES)  # what each of the last samples would not have given up
        self._decided: Counts | None = None

    def decide(self, sample: Sample, wanted: Counts, now: float) -> Decision | None:
        """Call once in each `interval`."""
        self._samples.append(sample)
        sizes = self._sizes.keys() | sample.traffic.prompts.keys()
        self._sizes = {size: _SIZES_FADE * self._sizes.get(size, 0) + sample.traffic.prompts[size] for size in sizes}
        if len(self._samples) <= _RECENT_SAMPLES:
            return None
        needs, ample = self._needs(wanted)
        self._kept.append({**ample, **self._raised_by_hand(wanted, ample)})
        least = {role: self._bounded(role, needs[role].pipelines) for role in needs}
        kept = {role: self._bounded(role, max(each[role] for each in self._kept)) for role in needs}
        if self._options.fixed_devices:
            counts = self._moved(wanted, least, kept)
        else:
            counts = {role: self._resized(role, wanted[role], least[role], kept[role]) for role in needs}
        self._decided = counts
        if counts == wanted:
            return None
        changes = [self._explain(role, wanted[role], counts[role], needs[role]) for role in needs]
        return Decision(now, counts["prefill"], counts["decode"], "; ".join(filter(None, changes)))

    def _needs(self, wanted: Counts) -> tuple[dict[Role, Need], Counts]:
        """What each role should grow to, and how many it could use."""
        samples = list(self._samples)
        usual = Demand(samples, self._sizes, self._options)
        recent = Demand(samples[-_RECENT_SAMPLES - 1 :], self._sizes, self._options)
        doubt = min(_USUAL_SIGMAS * usual.noise, _MOST_DOUBT)
        # Counting requests finds a burst soonest. One of long prompts or answers shows only in the work.
        surge = recent.surge_over(usual, _SURGE_SIGMAS)
        at_least, needs, ample = (usual.needs(surge * factor) for factor in (1, 1 + doubt, 1 + _SPARE + 2 * doubt))
        for role, certain in recent.needs(max(1 - _BURST_SIGMAS * recent.noise, 0)).items():
            if certain.pipelines > needs[role].pipelines:
                needs[role], at_least[role] = recent.needs()[role], certain
                ample[role] = max(ample[role], recent.needs(1 + _SPARE + min(recent.noise, _MOST_DOUBT))[role])
            elif surge > 1:
                needs[role] = needs[role]._replace(reason=f"{needs[role].reason}, and {surge:.1f} times as many arrive")
            if at_least[role].pipelines <= wanted[role] < needs[role].pipelines:  # there is only less to spare
                needs[role] = needs[role]._replace(pipelines=wanted[role])
        return needs, {role: need.pipelines for role, need in ample.items()}

    def _raised_by_hand(self, wanted: Counts, ample: Counts) -> Counts:
        """An operator's pipelines count as needed now, or they would be removed before they had even started."""
        before = self._decided or wanted
        return {role: count for role, count in wanted.items() if count > max(before[role], ample[role])}

    def _resized(self, role: Role, count: int, least: int, kept: int) -> int:
        if len(self._kept) == SAMPLES:
            count = min(count, kept)
        return self._bounded(role, max(count, least))

    def _moved(self, wanted: Counts, least: Counts, kept: Counts) -> Counts:
        """A role that is short takes idle devices, and the other's while that keeps the larger share of its need."""
        options, counts = self._options, dict(wanted)
        size = {role: options.pp(role) * options.tp(role) for role in counts}
        devices = sum(options.replicas(role) * size[role] for role in counts)
        neediest_first = sorted(counts, key=lambda role: counts[role] / least[role])
        for taker, giver in itertools.permutations(neediest_first):
            while counts[taker] < least[taker]:
                left = min((devices - (counts[taker] + 1) * size[taker]) // size[giver], counts[giver])
                is_fair = left >= self._bounded(giver, 0) and left / kept[giver] > counts[taker] / least[taker]
                if left < counts[giver] and not is_fair:
                    break
                counts = {taker: counts[taker] + 1, giver: left}
        return counts

    def _bounded(self, role: Role, count: int) -> int:
        fewest, most = self._options.replica_bounds(role)
        return min(max(count, fewest), most)

    @staticmethod
    def _explain(role: Role, before: int, after: int, need: Need) -> str:
        if before == after:
            return ""
        return f"{role} from {before} to {after}, as {need.reason}, which needs {need.pipelines}"
