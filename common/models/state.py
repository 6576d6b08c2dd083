"""What a layer declares that it keeps of earlier tokens. The plan, the pool and the pieces all work from this."""

from dataclasses import dataclass

from baton.common.messages import Range
from baton.common.retention import Keeps, Retention


@dataclass(frozen=True)
class State:
    """Rows of `heads` equal parts. TP ranks divide the heads, and repeat one if there are more ranks than heads.

    With a snapshot they are float32, so that nothing rounds them on their way to a cache or a link. Otherwise a row is
    one token's keys and values, or its plain row, in the KV type.
    """

    name: str  # by which operations find it
    layer: int  # the stage that has this layer of the model holds it
    retention: Retention
    heads: int
    head_size: int
    settled_rows: int = 0  # of a snapshot
    on_first_rank: bool = False  # whole, and not divided
    is_plain: bool = False  # one row for each token, with one head and no values of its own
    integer_bytes: int = 0  # of each number in a plain row of integers; 0: it has the KV type
    tentative_rows: int = 1  # that a snapshot has besides, for each token that a step may have to take back
    heads_apart: bool = False  # each head of a snapshot has rows of its own, so that no row is large

    @property
    def is_snapshot(self) -> bool:
        return self.retention.keeps is Keeps.SNAPSHOT

    def rows(self, tentative_tokens: int) -> int:
        """Of a snapshot."""
        return self.settled_rows + self.tentative_rows * tentative_tokens

    def heads_on_a_rank(self, tp: int) -> int:
        return max(self.heads // tp, 1)

    def head_bytes(self, kv_itemsize: int) -> int:
        """Of one head in one row."""
        if self.is_snapshot:
            return 4 * self.head_size
        if self.integer_bytes:
            return self.integer_bytes * self.head_size
        return self.head_size * kv_itemsize * (1 if self.is_plain else 2)

    def heads_for(self, queries: Range, all_queries: int, *, with_shared: bool = True) -> Range:
        """The heads that go with a range of the model's query heads.

        Without `with_shared`, one that also goes with earlier queries is left out. So a receiver gets each head once,
        however many senders hold it.
        """
        low, high = queries
        if self.on_first_rank:
            return (0, self.heads) if low == 0 else (0, 0)
        rounding = 0 if with_shared else all_queries - 1
        return (low * self.heads + rounding) // all_queries, (high * self.heads + all_queries - 1) // all_queries
