"""Which pieces a shard sends, so that any layout feeds any other."""

from collections.abc import Iterator
from typing import NamedTuple

from baton.common.messages import Layout, Range, Shard


class Overlap(NamedTuple):
    """The layers and query heads that a sender and a receiver have in common."""

    layers: Range
    heads: Range
    is_first: bool = True  # of the receiver's heads. State that its first heads share with others' comes in this piece.


def overlap_for(receiver: Shard, layers: Range, heads: Range) -> Overlap:
    return Overlap(layers, heads, is_first=heads[0] == receiver.heads[0])


def _common(first: Range, second: Range) -> Range | None:
    start = max(first[0], second[0])
    end = min(first[1], second[1])
    return (start, end) if start < end else None


def routes(source: Layout, index: int, target: Layout) -> Iterator[tuple[Shard, Overlap]]:
    """The receiver and the content of each piece that the shard at `index` sends for one chunk."""
    sender = source.shards[index]
    for receiver in target.shards:
        layers = _common(sender.layers, receiver.layers)
        heads = _common(sender.heads, receiver.heads)
        if layers and heads:
            yield receiver, overlap_for(receiver, layers, heads)
