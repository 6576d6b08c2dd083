"""Which pipeline gets a request, and what the request then weighs there."""

from collections.abc import Callable, Sequence

from baton.common.scheduler.pool import extend_keys
from baton.common.scheduler.switchboard import decode_load
from baton.router.dispatch.prefixes import STRIDE
from baton.router.dispatch.records import Pipeline, Request, Stay

Policy = Callable[[Sequence[Pipeline], Request], Pipeline]

_MISS_WEIGHT = 4  # a token that must be computed or sent again delays this request, and all that queue behind it


def by_prefix_and_load(candidates: Sequence[Pipeline], request: Request) -> Pipeline:
    """The fewest tokens ahead of the request, less a bonus for those that the pipeline probably has cached."""
    if len(candidates) == 1:
        return candidates[0]
    prompt = request.prompt.tokens
    extend_keys(request.prefix_keys, prompt, STRIDE, len(prompt) // STRIDE, request.call.cache_salt)

    def cost(pipeline: Pipeline) -> tuple[int, int]:
        cached = pipeline.prefixes.tokens_known(request.prefix_keys)
        return pipeline.load + pipeline.others_load - _MISS_WEIGHT * cached, pipeline.last_chosen

    return min(candidates, key=cost)


class Placement:
    """Puts requests on pipelines and takes them off again, and keeps each pipeline's load in step."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._placed = 0
        self._cut_until: dict[tuple[Pipeline, Pipeline], float] = {}  # by prefill and decode pipeline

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

    def join_decode(self, request: Request, candidates: list[Pipeline], *, shares_prompt: bool) -> Pipeline:
        decode = self._choose(request, candidates)
        footprint = request.footprint(shares_prompt=shares_prompt)
        request.stay = Stay(decode, request.attempt.number, decode_load(len(request.tokens)), footprint)
        decode.load += request.stay.load
        decode.backlog += footprint
        decode.prefixes.add(request.prefix_keys)
        return decode

    def note_grant(self, request: Request) -> None:
        assert request.stay
        if not request.stay.granted:
            request.stay.granted = True
            request.decode.backlog -= request.stay.footprint

    def leave_decode(self, request: Request) -> None:
        assert request.stay
        del request.decode.requests[request.number]
        request.decode.load -= request.stay.load
        if not request.stay.granted:
            request.decode.backlog -= request.stay.footprint
        request.stay = None

    def join_prefill(self, request: Request, candidates: list[Pipeline]) -> Pipeline:
        attempt = request.attempt
        linked = [each for each in candidates if (each, request.decode) not in self._cut_until]
        prefill = attempt.prefill = self._choose(request, linked or candidates)
        cached = prefill.prefixes.tokens_known(request.prefix_keys)
        attempt.prefill_load = len(request.tokens) - max(attempt.resume, cached)
        prefill.load += attempt.prefill_load
        prefill.prefixes.add(request.prefix_keys)
        return prefill

    def note_commit(self, request: Request, prefill: Pipeline, end: int) -> None:
        attempt = request.attempt
        left = min(attempt.prefill_load, len(request.tokens) - 1 - end)
        prefill.load -= attempt.prefill_load - left
        attempt.prefill_load = left

    def leave_prefill(self, request: Request, prefill: Pipeline) -> None:
        del prefill.requests[request.number]
        prefill.load -= request.attempt.prefill_load
        request.attempt.prefill = None

    def _choose(self, request: Request, candidates: list[Pipeline]) -> Pipeline:
        preferred = [pipeline for pipeline in candidates if pipeline not in request.failures.avoid]
        pipeline = self._policy(preferred or candidates, request)
        self._placed += 1
        pipeline.last_chosen = self._placed
        pipeline.requests[request.number] = request
        return pipeline
