# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Splits the contexts of short sequences among programs. A lone query, or one with its draft, cannot fill the card.

A launch's sizes are only bounds (`SplitLimits`), since a graph is replayed for many steps. Each program works out its
share from the batch on the device, so one request in a graph for many is split as finely as if it had its own.

Each token of a short sequence has a *place* in the scratch that holds its parts.
"""

import triton
import triton.language as tl

from baton.kernels.cuda import scratch

MIN_SPLITS = tl.constexpr(scratch.MIN_SPLITS)


@triton.jit
def first_place(first, sequence, short):
    """Neither bound rises by less than a short sequence's tokens, so no two tokens share a place."""
    return tl.where(short == 1, sequence, tl.minimum(first, sequence * short))


@triton.jit
def find_place(place, query_starts, sequences, short):
    """The sequence that may own a place, its first row, its count of rows, and which of them has the place."""
    sequence = place
    if short > 1:
        sequence = -1
        for base in range(0, sequences, 256):
            i = base + tl.arange(0, 256)
            starts = tl.load(query_starts + i, mask=i < sequences, other=0)
            sequence += tl.sum(((i < sequences) & (first_place(starts, i, short) <= place)).to(tl.int32))
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    return sequence, first, count, place - first_place(first, sequence, short)


@triton.jit
def share_programs(query_starts, context_lengths, sequences, short, wanted, most):
    """How many leading sequences share the programs, and how many each gets. The rest are long, or padding."""
    sharers = sequences
    if short > 1:  # a graph of lone queries has little padding, and no time to count it
        sharers = 1
        for base in range(0, sequences, 256):
            i = base + tl.arange(0, 256)
            starts = tl.load(query_starts + i, mask=i < sequences, other=0)
            ends = tl.load(query_starts + i + 1, mask=i < sequences, other=0)
            contexts = tl.load(context_lengths + i, mask=i < sequences, other=0)
            sharers = tl.maximum(sharers, tl.max(tl.where((ends - starts <= short) & (contexts > 0), i + 1, 0)))
    return sharers, tl.minimum(tl.maximum(wanted // sharers, MIN_SPLITS), most)


@triton.jit
def share_among_tiles(count, splits, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """A sequence's tiles of (token, head) pairs, and the parts that its programs can cut each tile's context into."""
    tiles = tl.maximum(tl.cdiv(count * GROUP, ROWS), 1)
    return tiles, tl.maximum(splits // tiles, 1)
