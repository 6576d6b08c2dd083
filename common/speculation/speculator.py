"""Runs a drafter after each step: tells it what the step settled, and keeps the guesses that are worth verifying."""

import logging
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from baton.common.messages import Open, Sample, Work
from baton.common.payload import Payload
from baton.common.speculation.drafter import Drafter, Progress
from baton.common.speculation.length import Acceptance, Prices, Timing

log = logging.getLogger(__name__)


class Speculator:
    def __init__(self, drafter: Drafter, prices: Prices, clock: Callable[[], float]) -> None:
        self.drafter = drafter
        self.prices = prices
        self._clock = clock
        self._acceptance: dict[int, Acceptance] = {}
        self._has_failed = False

    def begin(self, opened: Open) -> None:
        self._acceptance[opened.request] = Acceptance()
        self.drafter.begin(opened)

    def end(self, request: int) -> None:
        self._acceptance.pop(request, None)
        self.drafter.end(request)

    def after_step(
        self, works: Sequence[Work], samples: Sequence[Sample], taps: Payload | None, began: float
    ) -> list[Sample]:
        """The samples, one for each work that samples, with their drafts. `began` is when this stage began the step."""
        sample_of = dict(zip([work.request for work in works if work.sample], samples, strict=True))
        for request, sample in sample_of.items():
            self._acceptance[request].score(_drawn_tokens(sample))
        progress = _progress(works, sample_of)
        rooms = {each.request: each.room for each in progress if each.room}
        drafts: dict[int, list[int]] = {request: [] for request in rooms}
        verified = self._clock()
        try:
            self.drafter.follow(progress, taps)
            growing = dict.fromkeys(rooms, 1.0) if rooms and self.prices.allows_drafts(len(rooms)) else {}
            growing = self._extend(drafts, growing, rooms)
            first_guessed = self._clock()
            while growing:
                growing = self._extend(drafts, growing, rooms)
        except Exception:
            if not self._has_failed:
                log.exception("The drafter failed, which costs only speed. Its later failures are not logged.")
            self._has_failed = True
            return list(samples)
        rows = sum(len(work.tokens) for work in works)
        if rows == sum(1 + work.drafted for work in works if work.sample):
            tokens = sum(1 + len(sample.accepted) for sample in samples)
            seconds = verified - began, first_guessed - verified, self._clock() - verified
            self.prices.observe(Timing(len(works), rows, tokens, *seconds))
        return [
            replace(sample, draft=tuple(drafts[request])) if drafts.get(request) else sample
            for request, sample in sample_of.items()
        ]

    def _extend(
        self, drafts: dict[int, list[int]], chances: dict[int, float], rooms: dict[int, int]
    ) -> dict[int, float]:
        """One round of guesses. `chances` are those of the whole drafts so far, for the requests that may still grow.

        Returns the same for the next round, or nothing if that round would cost more than it is likely to gain.
        """
        if not chances:
            return {}
        rows = len(drafts) + sum(map(len, drafts.values()))
        price = self.prices.row(len(rooms), rows)
        growing = {}
        gain = 0.0
        for request, guess in zip(chances, self.drafter.guess(list(chances)), strict=True):
            if guess is None:
                continue
            acceptance = self._acceptance[request]
            acceptance.guesses.append(guess)
            chance = chances[request] * acceptance.chance(guess)
            if chance < price:
                continue
            drafts[request].append(guess.token)
            rows += 1
            price = self.prices.row(len(rooms), rows)
            if len(drafts[request]) < rooms[request]:
                growing[request] = chance
                gain += max(chance * acceptance.usual_chance - price, 0.0)
        return growing if gain >= self.prices.round(len(rooms)) else {}


def _drawn_tokens(sample: Sample) -> list[int]:
    tokens = [each.token for each in sample.accepted]
    if not (sample.late or sample.error):
        tokens.append(sample.token)
    return tokens


def _progress(works: Sequence[Work], sample_of: dict[int, Sample]) -> list[Progress]:
    progress = []
    first_row = 0
    for work in works:
        tokens = work.tokens[: len(work.tokens) - work.drafted]
        room = 0
        if sample := sample_of.get(work.request):
            tokens += _drawn_tokens(sample)
            if not (sample.late or sample.error):
                room = work.draft_room
        else:
            tokens.append(work.following)
        if len(tokens) > 1 and not work.replays:  # a drafter keeps every token, so it has those already
            progress.append(Progress(work.request, work.start, tokens[:-1], tokens[-1], first_row, room))
        first_row += len(work.tokens)
    return progress
