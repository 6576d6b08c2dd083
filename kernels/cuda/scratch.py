"""How the Triton kernels divide their work, and the scratch that follows. The memory plan reads this, without torch."""

import math

HEAD_SIZES = range(16, 513, 16)
"""The native kernels take the same. The reference takes any."""

PROGRAMS = 512
"""Enough programs to fill an A100 or H100 a few times over."""

MIN_SPLITS, MAX_SPLITS = 4, 64
"""Even a large batch splits, or one long context among short ones would run alone at the end."""

SPAN_UNIT = 64
"""Deterministic attention's span i starts at position i * i * SPAN_UNIT, so a long context still has few spans."""

LATENT_SPLIT_HEADS = 2048
"""Up to this many heads in all of a step's tokens, latent attention divides their spans among programs."""

INDEX_SCORES = 1 << 25
"""The most scores that an indexer holds at a time, unless one token has more."""

FEW_ROWS = 16
FUSED_ROWS = 128
"""Beyond this many rows, widening a quantized weight once costs less than unpacking it for each tile of rows."""

MATMUL_SPLITS = 16
SLAB_BYTES = 128 << 20


def decode_splits(sequences: int, kv_heads: int, max_context: int) -> tuple[int, int]:
    """The most parts that a context is cut into, and the fewest positions that are worth a part."""
    wanted = PROGRAMS // (sequences * kv_heads)
    min_keys = 128 if wanted >= MIN_SPLITS else 512
    splits = min(max(wanted, MIN_SPLITS), MAX_SPLITS, math.ceil(max_context / min_keys))
    return max(splits, 1), min_keys


def attention_scratch_bytes(sequences: int, heads: int, kv_heads: int, head_size: int) -> int:
    """For a step of up to this many sequences, whatever their lengths."""
    parts = max(sequences * MIN_SPLITS, min(PROGRAMS // kv_heads, sequences * MAX_SPLITS))
    return parts * heads * (head_size + 1) * 4


def span_count(context: int) -> int:
    return math.isqrt(max(context - 1, 0) // SPAN_UNIT) + 1


def span_scratch_bytes(sequences: int, heads: int, head_size: int, context: int) -> int:
    """Of deterministic attention, for a step of up to this many sequences."""
    return sequences * heads * span_count(context) * (head_size + 2) * 4


def latent_scratch_bytes(rank: int, context: int) -> int:
    """For any step. `context` is the most rows that a token meets."""
    return span_scratch_bytes(1, LATENT_SPLIT_HEADS, rank, context)


def indexer_scratch_bytes(rows: int, context: int) -> int:
    return 4 * min(rows * context, max(INDEX_SCORES, context))


def slab_columns(inputs: int, outputs: int, itemsize: int) -> int:
    """How many outputs are widened at a time."""
    return min(max(SLAB_BYTES // (inputs * itemsize) // 128, 1) * 128, outputs)


def fused_tiling(rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
    """The fused kernel's tile of rows and outputs, and the parts that the inputs are cut into to fill the card."""
    if rows <= FEW_ROWS:
        height, width, programs = FEW_ROWS, 64, 1056  # both tilings were the best for AWQ on an H100
    else:
        height, width, programs = 64, 128, 264
    wanted = programs * width // (outputs * math.ceil(rows / height))
    return height, width, max(min(wanted, inputs // 256, MATMUL_SPLITS), 1)


def quantized_scratch_bytes(inputs: int, outputs: int, itemsize: int) -> int:
    """For one multiplication by a quantized matrix, of any number of rows."""
    slab = inputs * slab_columns(inputs, outputs, itemsize) * itemsize
    parts = max(rows * fused_tiling(rows, inputs, outputs)[2] for rows in range(16, FUSED_ROWS + 1, 16))
    return max(slab, parts * outputs * 4)
