"""A step's tokens on the first stage. Each FEED is filled in on the device, so that the host need not wait for it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from baton.common.batching.unread import filled, read_later
from baton.common.batching.upload import upload
from baton.common.messages import FEED, Work
from baton.common.speculation.drafter import Guesses
from baton.common.tokens import stand_in
from baton.common.transfer.groups import TensorGroup


class LeftOff(NamedTuple):
    """Where a step leaves the requests that it sampled. The tensors are on the device, with a number for each."""

    requests: list[int]
    tokens: Tensor  # the next to run
    lags: Tensor | None = None  # None if all are 0. `decode/lookahead.py` explains them.
    guesses: Guesses | None = None


class Inputs(NamedTuple):
    rows: Tensor  # tokens, or on a later stage activations
    lags: Tensor | None = None  # for each work
    real_works: Callable[[], list[Work]] | None = None  # with no FEED and no slack; waits for the step before


def step_inputs(
    works: Sequence[Work], left_off: LeftOff | None, device: torch.device, group: TensorGroup | None, *, read: bool
) -> Inputs:
    """Only rank 0 has `left_off`. There are `real_works` if a work has slack, or has FEED and they are to be `read`."""
    tokens: list[int] = []
    fed = []
    for work in works:
        tokens += work.tokens
        if work.tokens[0] == FEED:
            fed.append(work.request)
    if not fed:
        return Inputs(upload(tokens, device))
    count = len(tokens)
    has_slack = any(work.slack for work in works)
    has_lags = has_slack and (group is not None or (left_off is not None and left_off.lags is not None))
    if group is not None and group.rank != 0:  # it gets rank 0's by adding zeros
        numbers = torch.zeros(count + has_lags * len(works), dtype=torch.int64, device=device)
    elif left_off is None:  # the step before has failed, and the requests that were to go on from it are lost
        numbers = upload([max(token, 0) for token in tokens] + [0] * (has_lags * len(works)), device)
    elif len(fed) == count and fed == left_off.requests and not has_lags:
        numbers = left_off.tokens
    else:
        numbers = _gathered(works, left_off, has_lags=has_lags)
    if group is not None:
        numbers = group.sum(numbers)
    real_works = None
    if (read or has_slack) and (group is None or group.rank == 0):
        real_works = partial(_real_works, works, read_later(numbers))
    if has_lags:
        return Inputs(numbers[:count], numbers[count:], real_works)
    return Inputs(numbers, None, real_works)


def _gathered(works: Sequence[Work], left_off: LeftOff, *, has_lags: bool) -> Tensor:
    """All the tokens, and then each work's lag."""
    places = {request: place for place, request in enumerate(left_off.requests)}
    parts = [left_off.tokens]
    first_lag = len(places)
    if left_off.lags is not None:
        parts.append(left_off.lags)
    first_guess = len(places) * len(parts)
    guessed: Mapping[int, list[int]] = {}
    if left_off.guesses:
        parts.append(left_off.guesses.tokens)
        guessed = left_off.guesses.places

    tokens, lags = [], []
    for work in works:
        lag = 0
        own = [max(token, 0) for token in work.tokens]  # any token will do for a guess that was not made
        if work.tokens[0] == FEED and work.request in places:
            own[0] = stand_in(places[work.request])
            for row, place in zip(range(1, len(own)), guessed.get(work.request, ()), strict=False):
                own[row] = stand_in(first_guess + place)
            if left_off.lags is not None:
                lag = stand_in(first_lag + places[work.request])
        tokens += own
        lags.append(lag)
    return filled(tokens + lags if has_lags else tokens, torch.cat(parts))


def _real_works(works: Sequence[Work], read: Callable[[], list[int]]) -> list[Work]:
    numbers = read()
    lags = numbers[sum(len(work.tokens) for work in works) :] or [0] * len(works)
    real, row = [], 0
    for work, lag in zip(works, lags, strict=True):
        tokens = numbers[row : row + len(work.tokens)]
        real.append(replace(work, start=work.start - lag, tokens=tokens, slack=0))
        row += len(tokens)
    return real
