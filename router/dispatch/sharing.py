"""What the prefixes in the cluster mean for one request: where it should go, and where it should fetch from.

A request goes where its prefix is or is being read, unless the queue there costs more than a fetch. A fetch always
brings the prefix to the request's decode pipeline, and prefill then takes it from there as it would any other.

Two routers may send one prefix to two pipelines before either hears of the other. Then the younger request moves.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence

from baton.common import messages as m
from baton.router.dispatch.fleet import Fleet
from baton.router.dispatch.names import PromptNames
from baton.router.dispatch.prefixes import Depths, PrefixIndex, deeper
from baton.router.dispatch.records import Pipeline, Request
from baton.router.dispatch.settings import Settings

_CHUNKS_WORTH_A_MOVE = 2  # those in flight are computed anyway
_MOST_MOVES = 3  # the older request may itself make way for a yet older one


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
            if self._is_foreign(number):  # it knows its own sooner
                names = array("Q", packed)
                self.index.set_claim(pipeline, number, names)
                rivals.update(each for each in self._readers if each.number > number and _is_needed(names, each))
        return sorted(rivals, key=lambda request: request.number)

    def has_foreign_claim(self, news: m.Prefixes) -> bool:
        return any(names and self._is_foreign(number) for number, names in news.claims)

    def _is_foreign(self, request: int) -> bool:
        return request % self._settings.most_routers != self._settings.router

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
        if request.names and request.moves < _MOST_MOVES:
            self._readers[request] = pipeline

    def end_claim(self, request: Request, pipeline: Pipeline) -> None:
        self.index.set_claim(pipeline, request.number, ())
        self._readers.pop(request, None)

    # Decisions

    def held(self, request: Request) -> Depths:
        return self.index.resume_points(request.names) if request.names else {}

    def coming(self, request: Request) -> Depths:
        """What other requests are reading of its prompt."""
        return self._claims(request, lambda number: number != request.number) if request.names else {}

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
        depths = deeper(held, self._claims(request, lambda number: number < request.number))
        enough = known + names.terms.least_tokens
        sources = [each for each, depth in depths.items() if depth >= enough and each in candidates]

        def merit(source: Pipeline) -> tuple[int, int, bool, int]:
            """Only decode has an answer, which may reach beyond the last landmark."""
            return depths[source], held.get(source, 0), source.role == "decode", -source.load - source.others_load

        return max(sources, key=merit, default=None)

    def rival(self, request: Request) -> Pipeline | None:
        """Where the oldest request is that needs what this one is about to compute, if that is another pipeline."""
        reader = self._readers.get(request)
        if reader is None or (at := _next_landmark(request)) is None:
            return None
        assert request.names
        peers = self._fleet.accepting(reader.role, request.prompt.version)
        oldest = self.index.oldest_claimants(request.names.rows[at])
        rival = min((each for each in peers if each in oldest), key=oldest.__getitem__, default=reader)
        if rival is reader or oldest[rival] > oldest.get(reader, request.number):
            return None
        has_it_here = self.index.resume_points(request.names).get(reader, 0) >= request.names.landmarks[at]
        return None if has_it_here else rival

    def _claims(self, request: Request, counts: Callable[[int], bool]) -> Depths:
        """A request that has moved trusts no claim but the one that it made way for. The others are about to move."""
        assert request.names
        claims = self.index.claims(request.names, counts)
        if request.moved_for in claims:
            return {request.moved_for: claims[request.moved_for]}
        return claims


def _next_landmark(request: Request) -> int | None:
    """The index of the first that is far enough ahead for a move to pay."""
    names = request.names
    assert names
    ahead = max(_CHUNKS_WORTH_A_MOVE * names.terms.chunk_tokens, names.terms.least_tokens)
    at = bisect_left(names.landmarks, request.reached + ahead)
    return at if at < len(names.landmarks) else None


def _is_needed(claim: Sequence[int], request: Request) -> bool:
    """A quick test before `rival`."""
    assert request.names
    at = _next_landmark(request)
    return at is not None and at < len(claim) and claim[at] == request.names.rows[at]
