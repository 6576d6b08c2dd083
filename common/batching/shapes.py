"""The sizes that steps are padded to, each of which is one CUDA graph. The memory plan reads this, without torch."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

MOST_ROWS = 512
"""A larger step is long enough to hide its launches."""

LONE_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
RAGGED_ROWS = (8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
CROWDED_ROWS = range(64, MOST_ROWS + 1, 64)

FEW_SEQUENCES = 32
"""Kernels start programs for the sequences of padding too. So only a step with more takes a graph that has more."""


class Shape(NamedTuple):
    """Bounds on a step. With a `max_query` of 1, each row is a sequence. Otherwise one sequence owns the spare rows."""

    rows: int
    sequences: int
    max_query: int

    def holds(self, step: "Shape") -> bool:
        if self.max_query == 1:
            return step.max_query == 1 and step.rows <= self.rows
        return step.rows <= self.rows and step.sequences < self.sequences


@cache  # the search for a layout asks for every shard
def step_shapes(*, requests: int, sampled: int, chunk: int) -> Sequence[Shape]:
    """For steps of that many requests, sampled rows and prompt tokens at most. The first that holds a step is best."""
    lone = [Shape(rows, rows, 1) for rows in _up_to(LONE_ROWS, min(requests, sampled))]
    most_rows = sampled + chunk
    ragged = {_ragged(rows, min(requests, FEW_SEQUENCES)) for rows in _up_to(RAGGED_ROWS, most_rows)}
    if sampled and requests > FEW_SEQUENCES:  # a full batch, with a short prompt beside it
        last = min(sampled + CROWDED_ROWS.step, most_rows)
        ragged |= {_ragged(rows, requests) for rows in _up_to(CROWDED_ROWS, last)}
    return (*lone, *sorted(ragged))


def _ragged(rows: int, requests: int) -> Shape:
    return Shape(rows, min(rows, requests + 1), rows)


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    if not most:
        return []
    return [size for size in sizes if size < min(most, MOST_ROWS)] + [min(most, MOST_ROWS)]
