"""A long prompt takes all its blocks at once, and needs the last of them only much later. So when the pool is full, it
is the *donor*: it gives up blocks that it has not reached, and short requests run in them meanwhile.

The donor takes back blocks as they come free, before any request is admitted. If it reaches its last block first, it
is *stalled*, and its scheduler preempts. There is one donor at a time, so no two prompts wait for each other.
"""

import math
from collections.abc import Collection
from typing import Generic

from baton.common.scheduler.limits import Limits
from baton.common.scheduler.pool import BlockPool
from baton.common.scheduler.sequence import S
from baton.common.scheduler.tables import Table

TIMES_LONGER = 4
"""A prompt makes way only for requests that need this many times fewer blocks. Its equals wait for their turn."""

_FEWEST_CHUNKS = 2  # a prompt with less left to read would want its blocks back at once


class Donor(Generic[S]):
    """Only the blocks of every token are given. A window is soon read through, and a snapshot is in use at once."""

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.sequence: S | None = None
        self._pool = pool
        self._limits = limits
        self._paging = limits.paging

    def give(self, pages: int, candidates: Collection[S], *, to_a_batch: bool = False) -> bool:
        """Free that many pages, or none. A batch gets fewer in all, which leaves some for other calls."""
        if not self._paging.keeps_every_token:
            return False
        count = math.ceil(pages / self._paging.groups[0].pages)
        donor = self.sequence or max(candidates, key=self._unreached, default=None)
        if donor is None or donor not in candidates or donor.closed or self.is_stalled:
            return False
        if donor.unread < _FEWEST_CHUNKS * self._limits.chunk_tokens or self._needed(donor) < TIMES_LONGER * count:
            return False
        # It keeps half, so it always gets further before it stalls again.
        most_missing = self._unreached(donor) // (4 if to_a_batch else 2)
        if self._missing(donor) + count > most_missing:
            return False
        _table(donor).shrink(count)
        self.sequence = donor
        return True

    def take_back(self) -> None:
        """As many as the pool has. With all of them, it is the donor no longer."""
        donor = self.sequence
        assert donor
        if not donor.closed and self._missing(donor) > 0:
            table = _table(donor)
            table.grow(min(self._missing(donor), self._pool.available // table.group.pages))
            if self._missing(donor):
                return
        self.sequence = None

    @property
    def is_stalled(self) -> bool:
        donor = self.sequence
        if donor is None:
            return False
        if donor.receiver:
            return donor.receiver.next_end > donor.tables.rows_reach
        return donor.cursor == donor.tables.rows_reach

    def _needed(self, sequence: S) -> int:
        return self._paging.blocks_for(sequence.cursor + sequence.unread)

    def _missing(self, sequence: S) -> int:
        return self._needed(sequence) - _table(sequence).end

    def _unreached(self, sequence: S) -> int:
        return self._needed(sequence) - self._paging.blocks_for(sequence.rows_end)


def _table(sequence: S) -> Table:
    assert sequence.tables.every_token
    return sequence.tables.every_token
