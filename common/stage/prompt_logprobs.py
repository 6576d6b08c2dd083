"""Prompt logprobs. A row's result depends on that row alone, not on the slice that it is computed in."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby, islice

from torch import Tensor

from baton.common.batching.upload import upload
from baton.common.messages import Logprob, Work
from baton.common.stage.softmax import log_softmax


def score_works(
    works: Sequence[Work], hidden: Tensor, logits_of: Callable[[Tensor], Tensor], slice_rows: int
) -> tuple[tuple[Logprob, ...], ...]:
    """`hidden` has one row for each target. The logits of at most `slice_rows` of them exist at a time."""
    targets = [target for work in works for target in work.targets]
    tops = [work.top_logprobs for work in works for _ in work.targets]
    scores: list[Logprob] = []
    for start in range(0, len(targets), slice_rows):
        rows = slice(start, start + slice_rows)
        scores += score(logits_of(hidden[rows]), targets[rows], tops[rows])
    remaining = iter(scores)
    return tuple(tuple(islice(remaining, len(work.targets))) for work in works if work.targets)


def score(logits: Tensor, targets: Sequence[int], tops: Sequence[int]) -> list[Logprob]:
    """The logprob of each target, with `tops[i]` alternatives. A row that is not finite gives NaN."""
    logprobs = log_softmax(logits)
    values = logprobs.gather(1, upload(targets, logits.device)[:, None])[:, 0].tolist()
    finite = logprobs.amin(-1).isfinite().tolist()
    alternatives: list[tuple[tuple[int, float], ...]] = []
    for count, run in groupby(tops):  # one top-k for all would let a batch mate's k decide the order of ties
        start = len(alternatives)
        best = logprobs[start : start + len(list(run))].topk(min(count, logits.shape[1]))
        for tokens, numbers in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            alternatives.append(tuple(zip(tokens, numbers, strict=True)))
    return [
        Logprob(value, top) if sound else Logprob(math.nan)
        for value, top, sound in zip(values, alternatives, finite, strict=True)
    ]
