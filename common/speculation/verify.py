"""Checks drafts against the sampler's own draws.

A draw depends only on its row of logits, its position and the tokens before it. A row's draw counts only if all the
draft before it has equalled the draws, so each is the one that a step without a draft would make. No rejected token
enters a request's history, so its penalties and grammars have nothing to roll back.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from msgspec.structs import replace

from baton.common.messages import Sample, Work

DrawRows = Callable[[list[int], list[int], list[int]], Sequence[Sample]]
"""Takes rising rows of the step's logits, their requests, and the positions of the tokens to draw."""


def verify(works: Sequence[Work], draw: DrawRows) -> list[Sample]:
    """One sample for each work. A work's logits are a row for its last known token, then one for each drafted."""
    first_rows = [0, *accumulate(1 + work.drafted for work in works)]
    drawn: list[list[Sample]] = [[] for _ in works]
    pending = list(range(len(works)))
    depth = 0
    while pending:
        rows = [first_rows[index] + depth for index in pending]
        requests = [works[index].request for index in pending]
        positions = [works[index].known_end + depth for index in pending]
        for index, sample in zip(pending, draw(rows, requests, positions), strict=True):
            drawn[index].append(sample)
        pending = [index for index in pending if _equals_draft(drawn[index][-1], works[index], depth)]
        depth += 1
    return [replace(last, accepted=tuple(accepted)) if accepted else last for *accepted, last in drawn]


def _equals_draft(sample: Sample, work: Work, depth: int) -> bool:
    if depth == work.drafted or sample.late or sample.error:
        return False
    return sample.token == work.tokens[depth - work.drafted]
