"""Runs a drafter after each step: tells it what the step settled, and keeps the guesses that are worth verifying."""

import logging
from collections.abc import Callable, Mapping, Sequence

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
        self,
        works: Sequence[Work],
        samples: Sequence[Sample],
        taps: Payload | None,
        began: float,
        in_flight: Mapping[int, list[int]] | None = None,
    ) -> list[Sample]:
        """The samples, one for each work that samples, with their drafts. `began` is when this stage began the step.

        If a request's next work is `in_flight`, with that draft, the new draft goes on from what that work will draw.
        """
        sample_of = dict(zip([work.request for work in works if work.sample], samples, strict=True))
        drawn = {request: sample.tokens for request, sample in sample_of.items()}
        rooms = {}
        for work in works:
            if sample := sample_of.get(work.request):
                self._acceptance[work.request].score(drawn[work.request])
                if work.draft_room and not (sample.late or sample.error):
                    rooms[work.request] = work.draft_room
        progress = progress_of(works, drawn, rooms)
        to_pass = dict(in_flight or ())
        drafts: dict[int, list[int]] = {request: [] for request in rooms}
        verified = self._clock()
        try:
            self.drafter.follow(progress, taps)
            growing = dict.fromkeys(rooms, 1.0) if rooms and self.prices.allows_drafts(len(rooms)) else {}
            growing = self._extend(drafts, growing, rooms, to_pass)
            first_guessed = self._clock()
            while growing:
                growing = self._extend(drafts, growing, rooms, to_pass)
        except Exception:
            self._note_failure()
            return list(samples)
        self._observe(works, samples, verified - began, first_guessed - verified, self._clock() - verified)
        return [
            replace(sample, draft=tuple(drafts[request])) if drafts.get(request) else sample
            for request, sample in sample_of.items()
        ]

    def _note_failure(self) -> None:
        if not self._has_failed:
            log.exception("The drafter failed, which costs only speed. Its later failures are not logged.")
        self._has_failed = True

    def _observe(self, works: Sequence[Work], samples: Sequence[Sample], *seconds: float) -> None:
        rows = sum(len(work.tokens) for work in works)
        if rows == sum(1 + work.drafted for work in works if work.sample):
            tokens = sum(1 + len(sample.accepted) for sample in samples)
            self.prices.observe(Timing(len(works), rows, tokens, *seconds))

    def _extend(
        self,
        drafts: dict[int, list[int]],
        chances: dict[int, float],
        rooms: dict[int, int],
        to_pass: dict[int, list[int]],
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
            if request not in to_pass:
                drafts[request].append(guess.token)
                rows += 1
                price = self.prices.row(len(rooms), rows)
            elif to_pass[request][:1] == [guess.token]:
                to_pass[request] = to_pass[request][1:]
            else:  # the work in flight will stop at this token
                del to_pass[request]
            if len(drafts[request]) < rooms[request]:
                growing[request] = chance
                gain += max(chance * acceptance.usual_chance - price, 0.0)
        return growing if gain >= self.prices.round(len(rooms)) else {}


def progress_of(works: Sequence[Work], drawn: Mapping[int, list[int]], rooms: Mapping[int, int]) -> list[Progress]:
    """`drawn` has the tokens of each work that samples."""
    progress = []
    first_row = 0
    for work in works:
        tokens = work.tokens[: len(work.tokens) - work.drafted]
        tokens += drawn[work.request] if work.sample else [work.following]
        if len(tokens) > 1 and not work.replays:  # a drafter keeps every token, so it has those already
            room = rooms.get(work.request, 0)
            progress.append(Progress(work.request, work.start, tokens[:-1], tokens[-1], first_row, room))
        first_row += len(work.tokens)
    return progress
