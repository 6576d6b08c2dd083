"""What the prefixes in the cluster mean for one request: where it should go, and where it should fetch from.

A request goes where its prefix is or is being read, unless the queue there costs more than a fetch. A fetch always
brings the prefix to the request's decode pipeline, and prefill then takes it from there as it would any other.

Two routers may send one prefix to two pipelines before either hears of the other. Then the younger request moves.
"""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Sequence

from baton.common import messages as m
from baton.router.dispatch.fleet import Fleet
from baton.router.dispatch.names import PromptNames
from baton.router.dispatch.prefixes import Depths, PrefixIndex
from baton.router.dispatch.records import Pipeline, Request
from baton.router.dispatch.settings import Settings

_CHUNKS_WORTH_A_MOVE = 2  # those in flight are computed anyway


class Sharing:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self.index = PrefixIndex()
        self._settings = settings
        self._fleet = fleet
        self._readers: dict[Request, Pipeline] = {}  # those whose prompt is being computed there, and that may move

    # From the pipelines

    def take_news(self, pipeline: Pipeline, news: m.Prefixes) -> list[Request]:
        """Returns the requests that should make way for another router's."""
        pipeline.terms = news.terms or pipeline.terms
        self.index.note_holdings(pipeline, news)
        rivals: set[Request] = set()
        for number, packed in news.claims:
            if number % self._settings.most_routers != self._settings.router:  # it knows its own sooner
                names = array("Q", packed)
                self.index.set_claim(pipeline, number, names)
                rivals.update(each for each in self._readers if each.number > number and _is_needed(names, each))
        return sorted(rivals, key=lambda request: request.number)

    # This router's claims

    def name(self, request: Request, pipelines: Sequence[Pipeline]) -> None:
        """Hashing is worth its time only if there is a choice, and the cache holds no logprobs."""
        first = request.first_choice or request
        has_choice = any(len(each) > 1 for each in self._fleet.pipelines.values())
        terms = next((each.terms for each in pipelines if each.terms), None)
        if terms and has_choice and not first.names and request.top_logprobs is None:
            first.names = PromptNames(request.prompt.tokens, request.call.cache_salt, terms)
        request.names = first.names

    def claim(self, request: Request, pipeline: Pipeline) -> bytes:
        """Returns it for the pipeline, which tells the other routers."""
        if not (request.names and pipeline.terms):
            return b""
        self.index.set_claim(pipeline, request.number, request.names.rows)
        return request.names.rows.tobytes()

    def note_reading(self, request: Request, pipeline: Pipeline) -> None:
        if request.names and not request.has_moved:
            self._readers[request] = pipeline

    def end_claim(self, request: Request, pipeline: Pipeline) -> None:
        self.index.set_claim(pipeline, request.number, ())
        self._readers.pop(request, None)

    # Decisions

    def hits(self, request: Request) -> Depths:
        """How much of the prompt each pipeline would not have to compute."""
        if not request.names:
            return {}
        coming = self.index.claims(request.names, lambda number: number != request.number)
        return _deeper(self.index.resume_points(request.names), coming)

    def parted_rows(self, request: Request) -> Depths:
        """Rows without a resume point save no computing. But there the prompt would leave a point for the next."""
        if request.names and request.names.terms.has_points:
            return self.index.rows(request.names)
        return {}

    def source(self, request: Request, known: int, candidates: Collection[Pipeline]) -> Pipeline | None:
        """The candidate that has the most of the prompt, if that is worth a fetch to one that has `known` tokens."""
        names = request.names
        if not names or len(request.tokens) - known <= names.terms.least_tokens:
            return None
        held = self.index.resume_points(names)
        depths = _deeper(held, self._older_claims(request))
        enough = known + names.terms.least_tokens
        sources = [each for each, depth in depths.items() if depth >= enough and each in candidates]

        def merit(source: Pipeline) -> tuple[int, int, bool, int]:
            """Only decode has an answer, which may reach beyond the last landmark."""
            return depths[source], held.get(source, 0), source.role == "decode", -source.load - source.others_load

        return max(sources, key=merit, default=None)

    def should_move(self, request: Request) -> bool:
        """Whether an older request is reading much of the same on another pipeline."""
        reader = self._readers.get(request)
        if reader is None:
            return False
        assert request.names
        claims = self._older_claims(request)
        here = _deeper(self.index.resume_points(request.names), claims).get(reader, 0)
        rivals = self._fleet.accepting(reader.role, request.prompt.version)
        elsewhere = max((claims.get(each, 0) for each in rivals), default=0)
        return elsewhere >= max(here, request.reached) + _least_for_a_move(request.names)

    def _older_claims(self, request: Request) -> Depths:
        assert request.names
        return self.index.claims(request.names, lambda number: number < request.number)


def _least_for_a_move(names: PromptNames) -> int:
    return max(_CHUNKS_WORTH_A_MOVE * names.terms.chunk_tokens, names.terms.least_tokens)


def _is_needed(claim: Sequence[int], request: Request) -> bool:
    """Whether the claim has enough that the request has not reached. It is a quick test before `should_move`."""
    names = request.names
    assert names
    at = bisect_left(names.landmarks, request.reached + _least_for_a_move(names))
    return at < min(len(claim), len(names.rows)) and claim[at] == names.rows[at]


def _deeper(first: Depths, second: Depths) -> Depths:
    return first | {each: depth for each, depth in second.items() if depth > first.get(each, 0)}
