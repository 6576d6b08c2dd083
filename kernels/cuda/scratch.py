"""How the Triton kernels divide their work, and the scratch that follows. The memory plan reads this, without torch."""

import math
from typing import NamedTuple

HEAD_SIZES = range(16, 513, 16)
"""The native kernels take the same. The reference takes any."""

PROGRAMS = 512
"""Enough programs to fill an A100 or H100 a few times over."""

MIN_SPLITS, MAX_SPLITS = 4, 64
"""Even a large batch splits, or one long context among short ones would run alone at the end."""

SPLIT_KEYS, CROWDED_SPLIT_KEYS = 128, 512
"""The fewest positions that are worth a part, and the fewest once the sequences alone fill the card."""

SHORT_QUERY = 65
"""A sequence of up to this many tokens is short, and its context is split: a token with the longest draft."""

SHORT_ROWS = 320
"""The most tokens of a step whose contexts are split, unless it has more sequences. Each takes scratch."""

SPLIT_ROOM = 8
"""The tokens for which each of PROGRAMS has scratch. A longer sequence may be cut into fewer parts."""

SPAN_UNIT = 64
"""Deterministic attention's span i starts at position i * i * SPAN_UNIT, so a long context still has few spans."""

LATENT_SPLIT_HEADS = 2048
"""Up to this many heads in all of a step's tokens, latent attention divides their spans among programs."""

INDEX_SCORES = 1 << 25
"""The most scores that an indexer holds at a time, unless one token has more."""

FUSED_PROGRAMS = {16: 528, 32: 396, 64: 264}
"""By the rows of the fused kernel's tile: how many programs the registers of an H100's 132 processors hold."""

FUSED_COLUMNS = 128
"""With half as many, the rows would be read twice as often, and outweigh a 4-bit weight."""

FUSED_ROWS = 128
"""Beyond this many rows, widening a quantized weight once costs less than unpacking it for each tile of rows."""

MATMUL_SPLITS = 16
SLAB_BYTES = 128 << 20


class SplitLimits(NamedTuple):
    """What holds for any batch of some sizes. `splits.py` divides the work within these."""

    short: int  # the most tokens of a short sequence
    places: int  # the most tokens of all of them
    wanted: int  # the programs that fill the card. This and the next count for one KV head.
    programs: int
    most: int  # the most programs of one sequence
    room: int  # the most parts of all the places

    def rounds(self, group: int, rows: int) -> int:
        """How often the programs are started, since a sequence may have more tiles of `rows` than programs."""
        return math.ceil(self.short * group / (rows * min(MIN_SPLITS, self.most)))


def split_limits(tokens: int, sequences: int, max_query: int, kv_heads: int, max_context: int) -> SplitLimits:
    short = min(max_query, SHORT_QUERY)
    if tokens > SHORT_ROWS:
        short = min(short, max(SHORT_ROWS // sequences, 1))
    places = sequences if short == 1 else min(tokens, sequences * short)
    wanted, most = PROGRAMS // kv_heads, min(max(math.ceil(max_context / SPLIT_KEYS), 1), MAX_SPLITS)
    programs = _parts(sequences, wanted, most)
    return SplitLimits(short, places, wanted, programs, most, _parts(places, SPLIT_ROOM * wanted, most))


def _parts(count: int, wanted: int, most: int) -> int:
    """Of up to `count` things that share `wanted` parts."""
    return min(max(count * MIN_SPLITS, wanted), count * most)


def most_places(tokens: int, sequences: int) -> int:
    """Of any step with up to this many of each."""
    return max(min(tokens, sequences * SHORT_QUERY, SHORT_ROWS), sequences)


def attention_scratch_bytes(places: int, heads: int, kv_heads: int, head_size: int) -> int:
    """For a step of up to this many places, whatever its contexts."""
    return _parts(places, SPLIT_ROOM * (PROGRAMS // kv_heads), MAX_SPLITS) * heads * (head_size + 1) * 4


def span_count(context: int) -> int:
    return math.isqrt(max(context - 1, 0) // SPAN_UNIT) + 1


def span_scratch_bytes(places: int, heads: int, head_size: int, context: int) -> int:
    """Of deterministic attention, for a step of up to this many places."""
    return places * heads * span_count(context) * (head_size + 2) * 4


def latent_scratch_bytes(rank: int, context: int) -> int:
    """For any step. `context` is the most rows that a token meets."""
    return span_scratch_bytes(1, LATENT_SPLIT_HEADS, rank, context)


def indexer_scratch_bytes(rows: int, context: int) -> int:
    return 4 * min(rows * context, max(INDEX_SCORES, context))


def slab_columns(inputs: int, outputs: int, itemsize: int) -> int:
    """How many outputs are widened at a time."""
    return min(max(SLAB_BYTES // (inputs * itemsize) // 128, 1) * 128, outputs)


def fused_tiling(rows: int, inputs: int, outputs: int) -> tuple[int, int]:
    """The rows of the fused kernel's tile, and the parts that the inputs are cut into to fill the card."""
    height = next((each for each in FUSED_PROGRAMS if rows <= each), max(FUSED_PROGRAMS))
    wanted = FUSED_PROGRAMS[height] * FUSED_COLUMNS // (outputs * math.ceil(rows / height))
    return height, max(min(wanted, inputs // 256, MATMUL_SPLITS), 1)


def quantized_scratch_bytes(inputs: int, outputs: int, itemsize: int) -> int:
    """For one multiplication by a quantized matrix, of any number of rows."""
    slab = inputs * slab_columns(inputs, outputs, itemsize) * itemsize
    parts = max(rows * fused_tiling(rows, inputs, outputs)[1] for rows in range(16, FUSED_ROWS + 1, 16))
    return max(slab, parts * outputs * 4)
