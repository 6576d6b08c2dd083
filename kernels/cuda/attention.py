# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Paged grouped-query attention.

A program takes a tile of a sequence's (token, head) pairs that share one KV head, so a token and its draft read their
keys together. A long sequence is a chunk, whose tiles fill the card. A short one has too few, so its context is split
among programs and their parts are merged. Each kernel skips the other's sequences, so a batch may mix them freely.
A part leaves its partial output and its log-sum-exp (`lse`). Scores are in base 2 throughout.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import scratch
from baton.kernels.cuda.fp8 import MANTISSA_BITS, as_stored, widen
from baton.kernels.cuda.splits import MIN_SPLITS, find_place, first_place, share_among_tiles, share_programs
from baton.kernels.interface import Batch, Pool

# A batch's tensors are views at any offset and its sizes change with every step. Neither may cause a compilation.
BATCH = [
    "query_starts", "context_lengths", "tables", "table_rows", "table_stride", "sequences", "window", "short", "wanted",
    "most", "room",
]  # fmt: skip

SPLIT_KEYS, CROWDED_SPLIT_KEYS = tl.constexpr(scratch.SPLIT_KEYS), tl.constexpr(scratch.CROWDED_SPLIT_KEYS)

STAGES = 5
"""Keys are found through the block table, and Triton shares its stages between the two loads: 5 buffers each twice."""


@triton.jit
def fold(
    state, q, own, keys, values, table, start, oldest, end, window, scale,
    PAGE_STRIDE: tl.constexpr, STRIDE: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    """Fold the KEYS positions from `start` into a running softmax.

    Nothing before `oldest`, or at or after `end`, is loaded: those pages may be another request's.
    """
    weighted, peak, total = state
    positions = start + tl.arange(0, KEYS)
    features = tl.arange(0, q.shape[1])[None, :]
    if MASKED:
        held = (oldest <= positions) & (positions < end)
        blocks = tl.load(table + positions // PAGE, mask=held, other=0)
        real = held[:, None] & (features < SIZE)
    else:
        blocks = tl.load(table + positions // PAGE)
        real = features < SIZE
    at = (blocks.to(tl.int64) * PAGE_STRIDE + positions % PAGE * STRIDE)[:, None] + features
    k = widen(tl.load(keys + at, mask=real, other=0), MANTISSA).to(q.dtype)
    v = widen(tl.load(values + at, mask=real, other=0), MANTISSA).to(q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if MASKED:
        distance = own[:, None] - positions[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    weighted = tl.dot(weights.to(q.dtype), v, weighted * decay[:, None], input_precision="ieee")
    return weighted, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    # The peak is finite so that a row which sees nothing of a tile gets weights of 0, not NaN.
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def sink_score(sinks):
    """In base 2, and finite like any peak."""
    return tl.maximum(tl.load(sinks) * 1.4426950408889634, -1e30)


@triton.jit
def initial_softmax(sinks, heads, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """A sink is a score with no value, which the softmax has met before the first key."""
    weighted, peak, total = empty_softmax(ROWS, WIDTH)
    if sinks is not None:
        peak, total = sink_score(sinks + heads), total + 1
    return weighted, peak, total


@triton.jit
def find_sequence(query_starts, sequences, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Sequence i owns the tiles from query_starts[i] * GROUP // ROWS + i on, which always leaves it enough."""
    sequence = -1
    for base in range(0, sequences, 256):
        i = base + tl.arange(0, 256)
        starts = tl.load(query_starts + i, mask=i < sequences, other=0)
        sequence += tl.sum(((i < sequences) & (starts * GROUP // ROWS + i <= tile)).to(tl.int32))
    return sequence


@triton.jit(do_not_specialize=BATCH)
def chunk_attention(
    queries, result, keys, values, query_starts, context_lengths, tables, table_rows, table_stride,
    sequences, short, window, scale, sinks,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # later tokens see more keys, so they start first
    sequence = find_sequence(query_starts, sequences, tile, GROUP, ROWS)
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    row = (tile - first * GROUP // ROWS - sequence) * ROWS
    if (count <= short) | (row >= count * GROUP):
        return
    context = tl.load(context_lengths + sequence)

    rows = row + tl.arange(0, ROWS)
    features = tl.arange(0, WIDTH)[None, :]
    heads = (first + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + kv_head * GROUP + rows % GROUP
    at = heads[:, None] * SIZE + features
    real = (rows < count * GROUP)[:, None] & (features < SIZE)
    q = tl.load(queries + at, mask=real, other=0.0)
    own = context - count + rows // GROUP

    # Every row sees all of [inner, outer), which needs no mask. The window's edge and the diagonal do.
    earliest = context - count + row // GROUP
    end = tl.maximum(tl.minimum(context - count + (row + ROWS - 1) // GROUP + 1, context), 0)
    oldest = tl.maximum(earliest + 1 - window, 0)
    begin = oldest // KEYS * KEYS
    inner = tl.cdiv(tl.maximum(end - window, 0), KEYS) * KEYS
    outer = tl.maximum(tl.maximum(earliest + 1, 0) // KEYS * KEYS, inner)
    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    keys += kv_head * SIZE
    values += kv_head * SIZE
    state = initial_softmax(sinks, kv_head * GROUP + rows % GROUP, ROWS, WIDTH)
    for start in range(inner, outer, KEYS):
        state = fold(state, q, own, keys, values, table, start, oldest, end, window, scale,
                     PAGE_STRIDE, KV_HEADS * SIZE, PAGE, SIZE, KEYS, False, MANTISSA)  # fmt: skip
    for edge in range(begin, end - (outer - inner), KEYS):
        past = edge + tl.where(edge < inner, 0, outer - inner)
        state = fold(state, q, own, keys, values, table, past, oldest, end, window, scale,
                     PAGE_STRIDE, KV_HEADS * SIZE, PAGE, SIZE, KEYS, True, MANTISSA)  # fmt: skip
    weighted, _, total = state
    tl.store(result + at, weighted * (1 / tl.where(total == 0, 1.0, total))[:, None], mask=real)


@triton.jit
def _parts_of_a_place(query_starts, sharers, splits, short, room):
    places = first_place(tl.load(query_starts + sharers), sharers, short)
    return tl.minimum(splits, room // tl.maximum(places, 1))


@triton.jit
def _cut_context(context, count, window, parts, sharers, wanted, KEYS: tl.constexpr):
    """The first position that a sequence's queries see, the length of each part, and how many parts there are."""
    begin = tl.maximum(context - count + 1 - window, 0)
    min_keys = tl.where(sharers * MIN_SPLITS <= wanted, SPLIT_KEYS, CROWDED_SPLIT_KEYS)
    length = tl.cdiv(tl.maximum(tl.cdiv(context - begin, parts), min_keys), KEYS) * KEYS
    return begin, length, tl.cdiv(context - begin, length)


@triton.jit(do_not_specialize=BATCH)
def split_attention(
    queries, partials, lses, keys, values, query_starts, context_lengths, tables, table_rows, table_stride,
    sequences, short, wanted, most, room, window, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    kv_head, program = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    sharers, splits = share_programs(query_starts, context_lengths, sequences, short, wanted, most)
    sequence, split = program % sharers, program // sharers
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    context = tl.load(context_lengths + sequence)
    pitch = _parts_of_a_place(query_starts, sharers, splits, short, room)
    tiles, parts = share_among_tiles(count, splits, GROUP, ROWS)
    oldest, length, used = _cut_context(context, count, window, tl.minimum(parts, pitch), sharers, wanted, KEYS)
    task = split + tl.program_id(1) * splits
    if (count > short) | (split >= splits) | (task >= tiles * used):
        return

    features = tl.arange(0, WIDTH)[None, :]
    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    keys += kv_head * SIZE
    values += kv_head * SIZE
    rows, part = task % tiles * ROWS + tl.arange(0, ROWS), task // tiles
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    real = (tokens < count)[:, None] & (features < SIZE)
    at = ((first + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * SIZE + features
    q = tl.load(queries + at, mask=real, other=0.0)
    begin = oldest + part * length
    end = tl.minimum(begin + length, context)
    state = empty_softmax(ROWS, WIDTH)
    for start in range(begin, end, KEYS):
        state = fold(state, q, context - count + tokens, keys, values, table, start, begin, end, window, scale,
                     PAGE_STRIDE, KV_HEADS * SIZE, PAGE, SIZE, KEYS, True, MANTISSA)  # fmt: skip
    weighted, peak, total = state
    total = tl.where(total == 0, 1.0, total)  # a token may see nothing of a part, whose peak then says so
    places = (first_place(first, sequence, short) + tokens).to(tl.int64)
    stored = (places * (KV_HEADS * GROUP) + heads) * pitch + part
    tl.store(partials + stored[:, None] * SIZE + features, weighted / total[:, None], mask=real)
    tl.store(lses + stored, peak + tl.log2(total), mask=tokens < count)


@triton.jit(do_not_specialize=BATCH)
def merge_splits(
    partials, lses, result, query_starts, context_lengths, sequences, short, wanted, most, room, window, sinks,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Each program takes one head of one place. GROUP, ROWS and KEYS are those of `split_attention`."""
    place, head = tl.program_id(0), tl.program_id(1)
    sequence, first, count, token = find_place(place, query_starts, sequences, short)
    if (count > short) | (token >= count):
        return
    context = tl.load(context_lengths + sequence)
    sharers, splits = share_programs(query_starts, context_lengths, sequences, short, wanted, most)
    pitch = _parts_of_a_place(query_starts, sharers, splits, short, room)
    parts = share_among_tiles(count, splits, GROUP, ROWS)[1]
    used = _cut_context(context, count, window, tl.minimum(parts, pitch), sharers, wanted, KEYS)[2]
    features = tl.arange(0, WIDTH)
    weighted = tl.zeros((WIDTH,), tl.float32)
    peak, total = -1e30, 0.0
    if sinks is not None:
        peak, total = sink_score(sinks + head), 1.0
    for base in range(0, used, PARTS):
        part = base + tl.arange(0, PARTS)
        stored = (place.to(tl.int64) * HEADS + head) * pitch + part
        lse = tl.load(lses + stored, mask=part < used, other=float("-inf"))
        real = (part < used)[:, None] & (features < SIZE)[None, :]
        partial = tl.load(partials + stored[:, None] * SIZE + features[None, :], mask=real, other=0.0)
        new_peak = tl.maximum(peak, tl.max(lse))
        weights, decay = tl.exp2(lse - new_peak), tl.exp2(peak - new_peak)
        weighted = weighted * decay + tl.sum(partial * weights[:, None], 0)
        total = total * decay + tl.sum(weights)
        peak = new_peak
    at = ((first + token).to(tl.int64) * HEADS + head) * SIZE + features
    tl.store(result + at, weighted / tl.where(total == 0, 1.0, total), mask=features < SIZE)


def key_tiling(queries: Tensor, keys: Tensor, width: int) -> tuple[int, int]:
    """The keys in a tile, and the stages that load them.

    Tiles shrink as a head's bytes grow, to stay within the 99 KiB of the smallest cards. A product needs 16 keys,
    and where even those are too many, none are loaded ahead.
    """
    fitting = (16 << 10) // (width * max(queries.itemsize, keys.itemsize))
    return (min(fitting, 64), STAGES) if fitting >= 16 else (16, 1)


def rows_per_tile(queries: Tensor, width: int, most: int) -> int:
    if queries.itemsize == 4 or width > 256:  # float32 has no tensor cores, and wide rows fill the registers
        return 16
    return most if width <= 128 else 32


def may_have_short(tokens: int, batch: Batch, short: int) -> bool:
    """Whether the other sequences could hold all the tokens that a short one leaves."""
    return tokens <= short + (len(batch.context_lengths) - 1) * batch.max_query


def attend(
    queries: Tensor, window: int, pool: Pool, index: int, batch: Batch, scale: float, sinks: Tensor | None
) -> Tensor:
    tokens, sequences = len(queries), len(batch.context_lengths)
    size, heads = pool.head_size, queries.shape[1] // pool.head_size
    group, width = heads // pool.kv_heads, triton.next_power_of_2(size)
    keys, values, result = as_stored(pool.keys[index]), as_stored(pool.values[index]), torch.empty_like(queries)
    window = min(window or 1 << 30, 1 << 30)
    scale *= math.log2(math.e)
    spans = batch.query_starts, batch.context_lengths
    tables = batch.block_tables, batch.table_rows, batch.block_tables.stride(0)
    shape = {"KV_HEADS": pool.kv_heads, "GROUP": group, "PAGE": pool.page_size, "SIZE": size, "WIDTH": width}
    shape["PAGE_STRIDE"] = pool.keys.stride(1)
    mantissa = MANTISSA_BITS.get(pool.keys.dtype)
    tile_keys, stages = key_tiling(queries, keys, width)
    limits = scratch.split_limits(tokens, sequences, batch.max_query, pool.kv_heads, min(batch.max_context, window))

    if batch.max_query > limits.short:
        rows = rows_per_tile(queries, width, most=128)
        chunk_attention[pool.kv_heads, tokens * group // rows + sequences](
            queries, result, keys, values, *spans, *tables, sequences, limits.short, window, scale, sinks,
            **shape, ROWS=rows, KEYS=tile_keys, MANTISSA=mantissa,
            num_warps=8 if width == 128 else 4, num_stages=stages,
        )  # fmt: skip
    if may_have_short(tokens, batch, limits.short):
        rows = max(triton.next_power_of_2(group), 16)
        if limits.short > 1:
            rows = max(rows, rows_per_tile(queries, width, most=64))
        partials = queries.new_empty((limits.room, heads, size), dtype=torch.float32)
        lses = queries.new_empty((limits.room, heads), dtype=torch.float32)
        bounds = sequences, limits.short, limits.wanted, limits.most, limits.room, window
        split_attention[limits.programs * pool.kv_heads, limits.rounds(group, rows)](
            queries, partials, lses, keys, values, *spans, *tables, *bounds, scale,
            **shape, ROWS=rows, KEYS=tile_keys, MANTISSA=mantissa, num_warps=4, num_stages=stages,
        )  # fmt: skip
        merge_splits[limits.places, heads](
            partials, lses, result, *spans, *bounds, sinks,
            HEADS=heads, GROUP=group, SIZE=size, WIDTH=width, ROWS=rows, KEYS=tile_keys, PARTS=16,
            num_warps=2, num_stages=1,
        )  # fmt: skip
    return result
