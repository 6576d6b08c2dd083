"""Who owns each chunk. The two halves serve both directions: prompts to decode, and fetches to prefill.

    sender:    issue chunks in order, each under a loan (`links.py`)
    receiver:  accept pieces --> take the chunk, once they cover every layer and head --> write --> commit

A receiver takes only the chunk that starts at `next`, and taking it moves `next` to its end. It refuses every piece
before `next`. So what it has committed is always a prefix of the prompt, with no gap and no overlap.
"""

from dataclasses import dataclass, field

from baton.common.messages import Committed, Logprobs, Piece, Range, Shard, Spans, Ticket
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

    def committed(self, request: int) -> Committed:
        return Committed(request, self.attempt, self.start, self.end, self.source, self.prompt_logprobs, self.spans)


class KvReceiver:
    """The tokens that one attempt expects from another pipeline."""

    def __init__(self, attempt: int, start: int, end: int, shards: tuple[Shard, ...]) -> None:
        self.attempt = attempt
        self.next = start
        self.end = end
        self._abandoned = False
        self._shards = shards
        self._chunks: dict[int, Chunk] = {}  # by start; those with a piece that have not been taken

    def wants(self, ticket: Ticket, piece: Piece) -> bool:
        """False for a piece that is stale, out of range or repeated."""
        start, end = piece.tokens
        if self._abandoned or piece.attempt != self.attempt or not self.next <= start < end <= self.end:
            return False
        covered = cells(self._shards[ticket.shard], piece.layers, piece.heads)
        if not covered:
            return False
        chunk = self._chunks.get(start)
        if chunk is None:
            return True
        all_missing = (chunk.missing[ticket.shard] & covered) == covered
        return chunk.end == end and all_missing

    def accept(self, ticket: Ticket, piece: Piece) -> None:
        start, end = piece.tokens
        if start not in self._chunks:
            missing = all_cells(self._shards)
            self._chunks[start] = Chunk(piece.attempt, start, end, piece.source, missing=missing, loan=piece.loan)
        chunk = self._chunks[start]
        chunk.missing[ticket.shard] &= ~cells(self._shards[ticket.shard], piece.layers, piece.heads)
        chunk.tickets.append(ticket)
        # Only the sender's last stage has the logprobs, and the times of all the stages.
        chunk.prompt_logprobs = chunk.prompt_logprobs or piece.prompt_logprobs
        chunk.spans = max(chunk.spans, piece.spans, key=len)

    @property
    def next_tokens(self) -> int:
        """The length of the next chunk, or 0 until a piece of it has come."""
        chunk = self._chunks.get(self.next)
        return chunk.end - chunk.start if chunk else 0

    def take(self) -> Chunk | None:
        """Take ownership of the next chunk, if its pieces cover every layer and head. Each is taken once."""
        chunk = self._chunks.get(self.next)
        if chunk is None or any(chunk.missing):
            return None
        self.next = chunk.end
        return self._chunks.pop(chunk.start)

    def has_pieces_of(self, loan: int) -> bool:
        return any(chunk.loan == loan for chunk in self._chunks.values())

    def abandon(self) -> list[Ticket]:
        """Accept no more pieces. Returns the pieces that will never be written."""
        tickets = [ticket for chunk in self._chunks.values() for ticket in chunk.tickets]
        self._chunks.clear()
        self._abandoned = True
        return tickets


@dataclass(slots=True, eq=False)
class KvSender:
    """The tokens that one attempt owes another pipeline."""

    attempt: int
    link: Link
    next: int
    end: int

    def unsent_before(self, position: int) -> int:
        return max(0, min(self.end, position) - self.next)
