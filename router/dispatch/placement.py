"""Which pipeline gets a request, and what the request then weighs there."""

from collections.abc import Callable, Collection, Mapping, Sequence

from baton.common.scheduler.switchboard import decode_load
from baton.router.dispatch.prefixes import deeper
from baton.router.dispatch.records import Pipeline, Request, Stay
from baton.router.dispatch.sharing import Sharing

Policy = Callable[[Sequence[Pipeline], Mapping[Pipeline, float]], Pipeline]
"""Chooses among the candidates, given what the prefix that each has is worth, in tokens of load."""

_WORTH_OF_A_HIT = {"prefill": 0.5, "decode": 4.0}
"""For each token. Elsewhere it would cost a fetch, and room in one more cache."""

_MOST_WORTH_OF_OURS = 2048  # in tokens of load: see `divide_among_routers`
_ROUNDS_ALONE = 4  # of choices, after which a router takes the others to be idle, and uses all pipelines alike
_MOST_FETCHES = 2  # of one stay: the first source may turn out to have less than it said


def by_prefix_and_load(candidates: Sequence[Pipeline], worth: Mapping[Pipeline, float]) -> Pipeline:
    """The fewest tokens ahead of the request, less the worth of its prefix. Among equals, they take turns."""

    def cost(pipeline: Pipeline) -> tuple[float, int]:
        load = pipeline.load + pipeline.others_load
        return load - worth.get(pipeline, 0), pipeline.last_chosen

    return min(candidates, key=cost)


def divide_among_routers(pipelines: Sequence[Pipeline], router: int, routers: Collection[int]) -> None:
    """Routers that choose at the same moment would all take the same idle pipeline. So each prefers some of its own."""
    rank = sorted(routers).index(router)
    for index, pipeline in enumerate(sorted(pipelines, key=lambda each: each.id)):
        pipeline.is_ours = len(routers) > 1 and index % len(routers) == rank


class Placement:
    """Puts requests on pipelines and takes them off again, and keeps each pipeline's load in step."""

    def __init__(self, policy: Policy, sharing: Sharing) -> None:
        self._policy = policy
        self._sharing = sharing
        self._placed = 0
        self._last_foreign_choice = 0
        self._cut_until: dict[tuple[Pipeline, Pipeline], float] = {}  # by sender and decode pipeline

    def note_cut(self, prefill: Pipeline, decode: Pipeline, until: float) -> None:
        """Their link has timed out. Requests avoid it for a while, if they have another way."""
        self._cut_until[prefill, decode] = until

    def forget_old_cuts(self, now: float) -> None:
        if self._cut_until:
            self._cut_until = {pair: until for pair, until in self._cut_until.items() if now < until}

    def reachable(self, decodes: list[Pipeline], prefills: list[Pipeline]) -> list[Pipeline]:
        """Those of `decodes` that some prefill pipeline can send to, as far as the router knows."""
        if not self._cut_until:
            return decodes
        return [decode for decode in decodes if any((each, decode) not in self._cut_until for each in prefills)]

    def join_decode(self, request: Request, candidates: list[Pipeline], *, shares_prompt: bool) -> int:
        """Returns how much of the prompt its pipeline has."""
        self._sharing.name(request, candidates)
        decode, cached = self._choose(request, candidates)
        self._join(request, decode)
        footprint = request.footprint(shares_prompt=shares_prompt)
        request.stay = Stay(decode, request.attempt.number, decode_load(len(request.tokens)), footprint)
        decode.load += request.stay.load
        decode.backlog += footprint
        return cached

    def note_grant(self, request: Request) -> None:
        assert request.stay
        if not request.stay.granted:
            request.stay.granted = True
            request.decode.backlog -= request.stay.footprint

    def leave_decode(self, request: Request) -> None:
        assert request.stay
        self._sharing.end_claim(request, request.decode)
        del request.decode.requests[request.number]
        request.decode.load -= request.stay.load
        if not request.stay.granted:
            request.decode.backlog -= request.stay.footprint
        request.stay = None

    def choose_prefill(self, request: Request, candidates: list[Pipeline]) -> tuple[Pipeline, int]:
        """With how much of the prompt it has."""
        linked = [each for each in candidates if (each, request.decode) not in self._cut_until]
        return self._choose(request, linked or candidates)

    def choose_source(self, request: Request, known: int, pipelines: list[Pipeline]) -> Pipeline | None:
        """To fetch from, if the request would otherwise have `known` tokens. One that keeps failing takes no risk."""
        stay = request.stay
        assert stay
        if not stay.decode.has_links or len(stay.sources) == _MOST_FETCHES or request.failures.count > 1:
            return None
        if request.top_logprobs is not None:
            return None
        candidates = {
            each
            for each in pipelines
            if each.has_links and each.is_answering and (each, stay.decode) not in self._cut_until
        }
        return self._sharing.source(request, known, candidates - {stay.decode, *stay.sources})

    def join_prefill(self, request: Request, prefill: Pipeline, cached: int) -> None:
        attempt = request.attempt
        self._join(request, prefill)
        attempt.prefill = prefill
        attempt.prefill_load = len(request.tokens) - max(attempt.resume, cached)
        prefill.load += attempt.prefill_load

    def note_commit(self, request: Request, prefill: Pipeline, end: int) -> None:
        attempt = request.attempt
        left = min(attempt.prefill_load, len(request.tokens) - 1 - end)
        prefill.load -= attempt.prefill_load - left
        attempt.prefill_load = left

    def leave_prefill(self, request: Request, prefill: Pipeline) -> None:
        self._sharing.end_claim(request, prefill)
        del prefill.requests[request.number]
        prefill.load -= request.attempt.prefill_load
        request.attempt.prefill = None

    def _choose(self, request: Request, candidates: list[Pipeline]) -> tuple[Pipeline, int]:
        preferred = [pipeline for pipeline in candidates if pipeline not in request.failures.avoid]
        held, coming = self._sharing.held(request), self._sharing.coming(request)
        hits = deeper(held, coming)
        weight = _WORTH_OF_A_HIT[candidates[0].role]
        worth = {each: weight * rows / 2 for each, rows in self._sharing.parted_rows(request).items()}
        for each, hit in hits.items():
            # What it has yet to read is part of its load, but the request would wait for that anywhere.
            worth[each] = max(worth.get(each, 0), weight * hit + hit - held.get(each, 0))
        if self._placed - self._last_foreign_choice < _ROUNDS_ALONE * len(candidates):
            unread = len(request.tokens) - max(hits.values(), default=0)
            for each in candidates:
                if each.is_ours:
                    worth[each] = worth.get(each, 0) + min(unread / 2, _MOST_WORTH_OF_OURS)
        pipeline = self._policy(preferred or candidates, worth)
        return pipeline, hits.get(pipeline, 0)

    def note_foreign_choice(self, pipeline: Pipeline) -> None:
        self._note_choice(pipeline)
        self._last_foreign_choice = self._placed

    def _note_choice(self, pipeline: Pipeline) -> None:
        self._placed += 1
        pipeline.last_chosen = self._placed

    def _join(self, request: Request, pipeline: Pipeline) -> None:
        self._note_choice(pipeline)
        pipeline.requests[request.number] = request
