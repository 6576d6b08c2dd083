"""Who owns each chunk. The two halves serve both directions: prompts to decode, and fetches to prefill.

    sender:    issue (takes credit) --> sent (deadline runs) --> release or close (credit comes back)
    receiver:  accept pieces --> take, once they cover every layer and head --> write --> commit

Chunks are taken strictly in order, so what a receiver has committed is always a prefix with no gap or overlap.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from baton.common.messages import Layout, Piece, Range, Scores, Shard, Spans, Ticket
from baton.common.scheduler.pool import AuditError


def _cells(shard: Shard, layers: Range, heads: Range) -> int:
    """One bit for each (layer, head) of the shard that the ranges cover; 0 if they reach outside it."""
    for (start, end), (low, high) in ((layers, shard.layers), (heads, shard.heads)):
        if not low <= start < end <= high:
            return 0
    width = shard.heads[1] - shard.heads[0]
    row = ((1 << heads[1] - heads[0]) - 1) << heads[0] - shard.heads[0]
    return sum(row << (layer - shard.layers[0]) * width for layer in range(*layers))


@dataclass(slots=True)
class Chunk:
    """A chunk as its receiver sees it."""

    attempt: int
    start: int
    end: int
    source: str
    missing: list[int]  # cells, for each shard
    tickets: list[Ticket] = field(default_factory=list)
    scores: Scores = ()
    spans: Spans = ()


class Intake:
    """The tokens that one attempt expects from another pipeline."""

    def __init__(self, attempt: int, start: int, end: int, shards: Sequence[Shard]) -> None:
        self.attempt = attempt
        self.next = start
        self.end = end
        self._shards = shards
        self._chunks: dict[int, Chunk] = {}

    def wants(self, ticket: Ticket, piece: Piece) -> bool:
        """False for a piece that is stale, repeated or out of range."""
        start, end = piece.tokens
        cells = _cells(self._shards[ticket.shard], piece.layers, piece.heads)
        if piece.attempt != self.attempt or not self.next <= start < end <= self.end or not cells:
            return False
        chunk = self._chunks.get(start)
        return chunk is None or (chunk.end == end and chunk.missing[ticket.shard] & cells == cells)

    def accept(self, ticket: Ticket, piece: Piece) -> None:
        start, end = piece.tokens
        if start not in self._chunks:
            missing = [_cells(shard, shard.layers, shard.heads) for shard in self._shards]
            self._chunks[start] = Chunk(piece.attempt, start, end, piece.source, missing)
        chunk = self._chunks[start]
        chunk.missing[ticket.shard] &= ~_cells(self._shards[ticket.shard], piece.layers, piece.heads)
        chunk.tickets.append(ticket)
        chunk.scores = chunk.scores or piece.scores
        chunk.spans = max(chunk.spans, piece.spans, key=len)

    def take(self) -> Chunk | None:
        """Take ownership of the next chunk, if its pieces cover every layer and head. Each is taken once."""
        chunk = self._chunks.get(self.next)
        if chunk is None or any(chunk.missing):
            return None
        self.next = chunk.end
        return self._chunks.pop(chunk.start)

    def abandon(self) -> list[Ticket]:
        """Expect nothing beyond what was taken. Returns the pieces that will never be written."""
        tickets = [ticket for chunk in self._chunks.values() for ticket in chunk.tickets]
        self._chunks.clear()
        self.end = self.next
        return tickets


@dataclass(slots=True, eq=False)
class Outlet:
    """The tokens that one attempt owes another pipeline."""

    request: int
    attempt: int
    to: Layout
    next: int
    end: int
    open: dict[int, int] = field(default_factory=dict)  # start to end, of chunks issued and not yet released


class Credit:
    """Bounds the KV that a pipeline has sent and not seen committed, and times each chunk."""

    def __init__(self, tokens: int, counters: Counter[str], kind: str) -> None:
        self.available = self._total = tokens
        self._counters = counters
        self._kind = kind
        self._deadlines: dict[tuple[Outlet, int], float] = {}  # earliest first

    def issue(self, outlet: Outlet, tokens: int) -> Range:
        start, outlet.next = outlet.next, outlet.next + tokens
        outlet.open[start] = outlet.next
        self.available -= tokens
        self._counters[f"{self._kind}_issued"] += 1
        return start, outlet.next

    def sent(self, outlet: Outlet, start: int, deadline: float) -> None:
        if start in outlet.open:
            self._deadlines[outlet, start] = deadline

    def release(self, outlet: Outlet, start: int) -> None:
        """A repeat changes nothing."""
        if start in outlet.open:
            self.available += outlet.open.pop(start) - start
            self._deadlines.pop((outlet, start), None)
            self._counters[f"{self._kind}_released"] += 1

    def close(self, outlet: Outlet) -> None:
        for start in list(outlet.open):
            self.release(outlet, start)

    def overdue(self, now: float) -> Outlet | None:
        for (outlet, _), deadline in self._deadlines.items():
            return outlet if deadline <= now else None
        return None

    def audit(self, live: Iterable[Outlet]) -> None:
        owed = sum(end - start for outlet in live for start, end in outlet.open.items())
        if self.available < 0 or self.available + owed != self._total:
            raise AuditError(f"{self.available} tokens of credit + {owed} in open chunks are not {self._total}")
