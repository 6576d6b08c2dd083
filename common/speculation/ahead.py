"""Drafting under lookahead, where the next step has been launched by the time that a step's samples are read.

So a sample's draft is for the step after that one. A drafter on the host guesses what the launched step will draw, and
then goes on. A drafter with weights runs on the device straight after each step, and the draft is only its stand-ins.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count

from msgspec.structs import replace

from baton.common.messages import FEED, Sample, Work
from baton.common.payload import Payload
from baton.common.speculation.drafter import DeviceDrafter, Guess, Guesses, Unread
from baton.common.speculation.speculator import Speculator, progress_of
from baton.common.tokens import stand_in

Samples = Callable[[], Sequence[Sample]]
"""Waits for a step's samples, one for each work that samples."""

_AddDrafts = Callable[[list[Work], list[Sample], Mapping[int, Work], float], list[Sample]]


class AheadSpeculator(Speculator):
    """For a drafter on the host."""

    _launched: Sequence[Work] = ()  # the latest step's
    _last_read = 0.0

    def launch(self, works: Sequence[Work], samples: Samples, began: float) -> Samples:
        """The result adds the drafts. It is called once, in step order, with at most one later step launched."""
        return self._when_read(works, samples, began, self._draft_on_host)

    def _draft_on_host(
        self, works: list[Work], samples: list[Sample], launched: Mapping[int, Work], began: float
    ) -> list[Sample]:
        in_flight = {request: work.draft for request, work in launched.items()}
        return self.after_step(works, samples, None, began, in_flight)

    def _when_read(self, works: Sequence[Work], samples: Samples, began: float, add_drafts: _AddDrafts) -> Samples:
        self._launched = works
        stays = {work.request: self._acceptance.get(work.request) for work in works}

        def read() -> list[Sample]:
            sample_of = dict(zip([work.request for work in works if work.sample], samples(), strict=True))
            launched = {work.request: work for work in self._launched if work.sample and self._launched is not works}
            # The device began this step only when it was done with the one before.
            start, self._last_read = max(began, self._last_read), self._clock()
            # A request may have ended meanwhile, or even begun anew.
            if live := [work for work in works if self._acceptance.get(work.request) is stays[work.request]]:
                requests = [work.request for work in live if work.sample]
                drafted = add_drafts(live, [sample_of[request] for request in requests], launched, start)
                sample_of.update(zip(requests, drafted, strict=True))
            return list(sample_of.values())

        return read


class DeviceSpeculator(AheadSpeculator):
    """The host sees no guess before the next is made, so a draft's length follows the request's usual chance alone."""

    drafter: DeviceDrafter
    _lengths: Mapping[int, int] = {}  # of the drafts that the latest step has left on the device

    def launch_guesses(
        self, works: Sequence[Work], samples: Samples, began: float, unread: Unread | None, taps: Payload | None
    ) -> tuple[Guesses | None, Samples]:
        """Like `launch`. `unread` is None if no work samples."""
        late = unread.late if unread else ()
        rooms = {work.request: work.draft_room for work in works if work.draft_room and work.request not in late}
        lengths = self._choose_lengths(rooms)
        # A guess that is not worth a row still meets the next token, so a request that has no drafts can earn them.
        counts = {request: max(length, 1) for request, length in lengths.items()}
        guesses = None
        try:
            guesses = self.drafter.guess_unread(progress_of(works, _stand_ins(works), counts), taps, unread)
        except Exception:
            self._note_failure()
        self._lengths = lengths = lengths if guesses else {}
        return guesses, self._when_read(works, samples, began, partial(self._add_drafts, guesses, lengths))

    def _choose_lengths(self, rooms: Mapping[int, int]) -> dict[int, int]:
        if not (rooms and self.prices.allows_drafts(len(rooms))):
            return {}
        lengths = dict.fromkeys(rooms, 0)
        rows = len(rooms)
        for length in range(1, max(rooms.values()) + 1):
            for request in [each for each in rooms if lengths[each] == length - 1 < rooms[each]]:
                if self._acceptance[request].usual_chance ** length >= self.prices.row(len(rooms), rows):
                    lengths[request] = length
                    rows += 1
        return lengths

    def _add_drafts(
        self,
        guesses: Guesses | None,
        lengths: Mapping[int, int],
        works: list[Work],
        samples: list[Sample],
        launched: Mapping[int, Work],
        began: float,
    ) -> list[Sample]:
        guessed = guesses.read() if guesses else []
        drafted = []
        for request, sample in zip([work.request for work in works if work.sample], samples, strict=True):
            own = [guessed[place] for place in guesses.places.get(request, ())] if guesses else []
            acceptance = self._acceptance[request]
            acceptance.score(sample.tokens)
            acceptance.guesses = [Guess(token, acceptance.usual_chance) for token in own]
            draft = own[: lengths.get(request, 0)]
            if request in launched:
                draft = [FEED] * self._lengths.get(request, 0)
            drafted.append(replace(sample, draft=tuple(draft)) if draft else sample)
        # The rounds of guesses cannot be timed apart. There is one for each depth, so they count as a cost of rows.
        self._observe(works, samples, self._clock() - began, 0.0, 0.0)
        return drafted


def _stand_ins(works: Sequence[Work]) -> dict[int, list[int]]:
    """For the draw from each row, which is the draft's next token as far as the draft is accepted."""
    rows = count()
    return {work.request: [stand_in(next(rows)) for _ in range(1 + work.drafted)] for work in works if work.sample}
