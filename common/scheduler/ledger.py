"""Who owns each chunk. The two halves serve both directions: prompts to decode, and fetches to prefill.

    sender:    issue chunks in order, each under a loan (`links.py`)
    receiver:  accept pieces --> take the chunk, once they cover every layer and head --> write --> commit

A receiver takes only the chunk that starts at `next`, and taking it moves `next` to its end. It refuses every piece
before `next`. So what it has committed is always a prefix of the prompt, with no gap and no overlap.

Windows and snapshots travel as a second series of chunks, each from one resume point to the next. Such a chunk is
taken whole, and only after the rows of every token before it.
"""

from dataclasses import dataclass, field

from baton.common.messages import Committed, Logprobs, Piece, Range, Resumable, Shard, Spans, Ticket
from baton.common.retention import Paging
from baton.common.scheduler.links import Link


def cells(shard: Shard, layers: Range, heads: Range) -> int:
    """A bit set, with one bit for each (layer, head) of the shard that the ranges cover. 0 if they reach outside it."""
    for (start, end), (low, high) in ((layers, shard.layers), (heads, shard.heads)):
        if not low <= start < end <= high:
            return 0
    heads_per_layer = shard.heads[1] - shard.heads[0]
    ones = (1 << (heads[1] - heads[0])) - 1
    one_layer = ones << (heads[0] - shard.heads[0])
    return sum(one_layer << ((layer - shard.layers[0]) * heads_per_layer) for layer in range(*layers))


def all_cells(shards: tuple[Shard, ...]) -> list[int]:
    return [cells(shard, shard.layers, shard.heads) for shard in shards]


@dataclass(slots=True)
class Chunk:
    """A chunk as its receiver sees it."""

    attempt: int
    start: int
    end: int
    source: str
    prompt_logprobs: Logprobs = ()
    spans: Spans = ()
    missing: list[int] = field(default_factory=list)  # for each shard, the cells that no piece has covered yet
    tickets: list[Ticket] = field(default_factory=list)  # of its pieces
    loan: int = 0
    is_point: bool = False

    def committed(self, request: int, paging: Paging) -> Committed | Resumable:
        if self.is_point:
            return Resumable(request, self.attempt, self.end)
        what = self.start, self.end, self.source, self.prompt_logprobs, self.spans
        return Committed(request, self.attempt, *what, resumable=not paging.has_points)


@dataclass(slots=True)
class _Series:
    """Chunks that must tile a range, in order."""

    next: int
    end: int
    chunks: dict[int, Chunk] = field(default_factory=dict)  # by start; those with a piece that have not been taken

    def take(self, limit: int) -> Chunk | None:
        """Take ownership of the next chunk, if its pieces cover every layer and head. Each is taken once."""
        chunk = self.chunks.get(self.next)
        if chunk is None or any(chunk.missing) or chunk.end > limit:
            return None
        self.next = chunk.end
        return self.chunks.pop(chunk.start)


class KvReceiver:
    """What one attempt expects from another pipeline."""

    def __init__(self, attempt: int, rows: Range, points: Range, shards: tuple[Shard, ...]) -> None:
        self.attempt = attempt
        self._rows, self._points = _Series(*rows), _Series(*points)
        self._abandoned = False
        self._shards = shards

    def _series(self, piece: Piece) -> _Series:
        return self._points if piece.is_point else self._rows

    def wants(self, ticket: Ticket, piece: Piece) -> bool:
        """False for a piece that is stale, out of range or repeated."""
        series, (start, end) = self._series(piece), piece.tokens
        if self._abandoned or piece.attempt != self.attempt or not series.next <= start < end <= series.end:
            return False
        covered = cells(self._shards[ticket.shard], piece.layers, piece.heads)
        if not covered:
            return False
        chunk = series.chunks.get(start)
        if chunk is None:
            return True
        all_missing = (chunk.missing[ticket.shard] & covered) == covered
        return chunk.end == end and all_missing

    def accept(self, ticket: Ticket, piece: Piece) -> None:
        chunks, (start, end) = self._series(piece).chunks, piece.tokens
        if start not in chunks:
            chunks[start] = Chunk(piece.attempt, start, end, piece.source, loan=piece.loan, is_point=piece.is_point)
            chunks[start].missing = all_cells(self._shards)
        chunk = chunks[start]
        chunk.missing[ticket.shard] &= ~cells(self._shards[ticket.shard], piece.layers, piece.heads)
        chunk.tickets.append(ticket)
        # Only the sender's last stage has the logprobs, and the times of all the stages.
        chunk.prompt_logprobs = chunk.prompt_logprobs or piece.prompt_logprobs
        chunk.spans = max(chunk.spans, piece.spans, key=len)

    def take_rows(self, room: int) -> Chunk | None:
        """`room` is the position that the sequence's blocks reach."""
        return self._rows.take(room)

    def take_point(self) -> Chunk | None:
        return self._points.take(self._rows.next)

    @property
    def next_end(self) -> int:
        """Where the next chunk of rows ends, or 0 until a piece of it has come."""
        chunk = self._rows.chunks.get(self._rows.next)
        return chunk.end if chunk else 0

    @property
    def has_taken_all(self) -> bool:
        return self._rows.next >= self._rows.end and self._points.next >= self._points.end

    def expect_no_more(self) -> None:
        self._rows.end, self._points.end = self._rows.next, self._points.next

    def _waiting(self) -> list[Chunk]:
        return [*self._rows.chunks.values(), *self._points.chunks.values()]

    def has_pieces_of(self, loan: int) -> bool:
        return any(chunk.loan == loan for chunk in self._waiting())

    def abandon(self) -> list[Ticket]:
        """Accept no more pieces. Returns the pieces that will never be written."""
        tickets = [ticket for chunk in self._waiting() for ticket in chunk.tickets]
        self._rows.chunks.clear()
        self._points.chunks.clear()
        self._abandoned = True
        return tickets


@dataclass(slots=True, eq=False)
class KvSender:
    """What one attempt owes another pipeline: the rows of every token from `next` to `end`, and some resume points."""

    attempt: int
    link: Link
    next: int
    end: int
    last_point: int  # that the receiver has, or has been sent
    points: list[int] = field(default_factory=list)  # rising. The sequence waits at each until it has been sent.
    point_at_each_chunk: bool = False

    @property
    def has_sent_all(self) -> bool:
        return self.next >= self.end and not self.points

    def unsent_before(self, position: int) -> int:
        return max(0, min(self.end, position) - self.next)

    def owes_point_at(self, position: int) -> bool:
        return bool(self.points) and self.points[0] == position

    def bytes_before(self, position: int, paging: Paging) -> int:
        """Of the rows up to that position, and of the first resume point on the way."""
        nbytes = self.unsent_before(position) * paging.token_bytes
        if self.points and (self.points[0] <= position or self.point_at_each_chunk):
            nbytes += paging.point_bytes(self.last_point, min(self.points[0], position))
        return nbytes
