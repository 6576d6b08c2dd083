"""What a shard needs from the place where a tier keeps its part of each block. The simulator fakes exactly this."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.common.messages import Batch, Entry, Range
from baton.common.plan.pages import ShardPages

Rows = NDArray[np.uint8]
"""A row for each block: the shard's sections of it, end to end."""


class Section(NamedTuple):
    """One state's part of a block. Its bytes are the same whichever stage has the layer."""

    name: str
    layer: int
    heads: Range
    nbytes: int


def sections(pages: ShardPages) -> list[list[Section]]:
    """For each group, in the order in which they lie in a row."""
    return [
        [
            Section(state.name, state.layer, heads, sum(cell.count * cell.nbytes for cell in own))
            for (state, heads), own in groupby(cells, key=lambda cell: (cell.state, cell.heads))
        ]
        for cells in pages.cells
    ]


class Store(Protocol):
    """No method waits or raises. Each calls `done` once, on any thread, and a failure is an answer like any other.

    The scheduler bounds the bytes that are in flight, and does not count on an answer coming soon.
    """

    def find(self, entries: list[Entry], done: Callable[[list[bool]], None]) -> None:
        """Which of them it has. Those count as used, the last one latest."""

    def read(self, batch: Batch, done: Callable[[Rows | None], None]) -> None:
        """The blocks up to the first that is missing or fails its checksum."""

    def write(self, batch: Batch, rows: Callable[[], Rows], done: Callable[[bool], None]) -> None:
        """`rows` may wait for a GPU."""

    def flush(self, at: float) -> None:
        """From now on, have nothing that was written before the server's flush of that time."""
