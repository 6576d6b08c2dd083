"""From a step's logits to its samples, and to where it leaves each request on the device."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from baton.common.batching.unread import filled
from baton.common.batching.upload import take_rows, upload
from baton.common.messages import Sample, Work
from baton.common.speculation.drafter import Unread
from baton.common.speculation.verify import verify
from baton.common.stage.feed import LeftOff
from baton.common.stage.model import always
from baton.common.stage.sampler import Sampler
from baton.common.tokens import stand_in


class Draws(NamedTuple):
    left_off: LeftOff | None
    unread: Unread | None
    samples: Callable[[], Sequence[Sample]]  # one for each work; waits for the device
    is_ready: Callable[[], bool]


NO_DRAWS = Draws(None, None, tuple, always)


def draw(sampler: Sampler, works: Sequence[Work], logits: Tensor) -> Draws:
    """All the works sample. It waits for the device only if a draft must be verified in turn."""
    drafted = [work for work in works if work.drafted]
    if not drafted:
        return _draw_one_each(sampler, works, logits)
    if all(sampler.can_assume(work.request) for work in drafted):
        return _verify_at_once(sampler, works, logits)
    return _uploaded(works, verify_in_turn(sampler, works, logits), logits)


def verify_in_turn(sampler: Sampler, works: Sequence[Work], logits: Tensor) -> list[Sample]:
    """It waits for each depth's tokens, and draws from no row that a rejection has spoilt."""

    def draw_rows(rows: list[int], requests: list[int], positions: list[int]) -> Sequence[Sample]:
        return sampler.draw(take_rows(logits, rows), requests, positions).result()

    return verify(works, draw_rows)


def _draw_one_each(sampler: Sampler, works: Sequence[Work], logits: Tensor) -> Draws:
    requests = [work.request for work in works]
    drawn = sampler.draw(logits, requests, [work.known_end for work in works])
    left_off = _with_reruns(LeftOff(requests, drawn.tokens), works, drawn.late)
    return Draws(left_off, Unread(drawn.tokens, requests, left_off.lags, drawn.late), drawn.result, drawn.is_ready)


def _verify_at_once(sampler: Sampler, works: Sequence[Work], logits: Tensor) -> Draws:
    """Each row is drawn from as if the draft before it were right. The device then counts how far it was."""
    rows = [(work, depth) for work in works for depth in range(1 + work.drafted)]
    requests = [work.request for work, _ in rows]
    positions = [work.known_end + depth for work, depth in rows]
    drawn = sampler.draw(logits, requests, positions, [work.draft[:depth] for work, depth in rows])

    # A line for each work. No token equals the padding, so each line has a first difference.
    shape = len(works), 1 + max(work.drafted for work in works)
    places, drafts = np.zeros(shape, np.int64), np.full(shape, -1, np.int64)
    first_rows = accumulate((1 + work.drafted for work in works), initial=0)
    for line, (work, first_row) in enumerate(zip(works, first_rows, strict=False)):
        places[line, : 1 + work.drafted] = range(first_row, first_row + 1 + work.drafted)
        drafts[line, : work.drafted] = work.draft
    lines = drawn.tokens[upload(places, logits.device)]
    accepted = (lines == upload(drafts, logits.device)).long().cumprod(dim=1).sum(dim=1)
    tokens = lines.gather(1, accepted[:, None])[:, 0]
    lags = upload([work.drafted for work in works], logits.device) - accepted

    def samples() -> list[Sample]:
        of_rows = drawn.result()
        return verify(works, lambda rows, *_: [of_rows[row] for row in rows])

    left_off = _with_reruns(LeftOff([work.request for work in works], tokens, lags), works, drawn.late)
    unread = Unread(drawn.tokens, left_off.requests, left_off.lags, drawn.late)
    return Draws(left_off, unread, samples, drawn.is_ready)


def _with_reruns(left_off: LeftOff, works: Sequence[Work], late: Collection[int]) -> LeftOff:
    """A late request, which has no draft here, stays where it was."""
    if not late:
        return left_off
    tokens = [work.tokens[-1] if work.request in late else stand_in(index) for index, work in enumerate(works)]
    lags = upload([int(work.request in late) for work in works], left_off.tokens.device)
    if left_off.lags is not None:
        lags += left_off.lags
    return LeftOff(left_off.requests, filled(tokens, left_off.tokens), lags)


def _uploaded(works: Sequence[Work], samples: list[Sample], logits: Tensor) -> Draws:
    of_rows, tokens, lags = [], [], []
    for work, sample in zip(works, samples, strict=True):
        drawn = sample.tokens
        lags.append(1 + work.drafted - len(drawn))
        of_rows += drawn + [0] * lags[-1]
        tokens.append(drawn[-1] if drawn else work.tokens[-1 - work.drafted])
    requests = [work.request for work in works]
    left_off = LeftOff(requests, upload(tokens, logits.device), upload(lags, logits.device))
    late = {work.request for work, sample in zip(works, samples, strict=True) if sample.late}
    unread = Unread(upload(of_rows, logits.device), requests, left_off.lags, late)
    return Draws(left_off, unread, lambda: samples, always)
