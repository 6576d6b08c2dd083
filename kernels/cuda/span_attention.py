# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention in which a query's result depends only on that query and the keys that it sees.

A context is cut into spans at fixed positions. Each span gets a softmax of its own, and those are merged in order.
A chunk's program does that for all the spans. A short sequence's are divided among programs, and merged afterwards.
Both cases run the same compiled code, since the order of a sum along a tile's row is the compiler's choice.
Keys that a row does not see add exact zeros to it, so the other rows of its tile cannot change it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import (
    BATCH,
    empty_softmax,
    find_sequence,
    fold,
    initial_softmax,
    key_tiling,
    may_have_short,
    rows_per_tile,
)
from baton.kernels.cuda.fp8 import MANTISSA_BITS, as_stored
from baton.kernels.cuda.scratch import SPAN_UNIT, span_count, split_limits
from baton.kernels.cuda.splits import find_place, first_place, share_among_tiles, share_programs
from baton.kernels.interface import Batch, Pool


@triton.jit
def _span(number, begin, end, UNIT: tl.constexpr):
    """The part of a span that lies between `begin` and `end`."""
    return tl.maximum(number * number * UNIT, begin), tl.minimum((number + 1) * (number + 1) * UNIT, end)


@triton.jit
def _merge(earlier, later):
    """Two softmaxes as one. The multiply-adds are spelt out, so that no kernel's compiler can fuse them differently."""
    peak = tl.maximum(earlier[1], later[1])
    decay, gain = tl.exp2(earlier[1] - peak), tl.exp2(later[1] - peak)
    weighted = tl.fma(later[0], gain[:, None], earlier[0] * decay[:, None])
    return weighted, peak, tl.fma(later[2], gain, earlier[2] * decay)


@triton.jit
def _normalised(state):
    return state[0] * (1 / tl.where(state[2] == 0, 1.0, state[2]))[:, None]


@triton.jit(do_not_specialize=[*BATCH, "spans", "divided"])
def span_attention(
    queries, result, partials, peaks, totals, keys, values, query_starts, context_lengths, tables, table_rows,
    table_stride, sequences, short, wanted, most, window, spans, divided, scale, sinks,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, UNIT: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    """`divided` is 1 in the launch for the short sequences, and 0 in the launch for the others."""
    kv_head, program = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    if divided == 1:
        sharers, programs = share_programs(query_starts, context_lengths, sequences, short, wanted, most)
        sequence = program % sharers
        number = program // sharers
    else:
        tile = tl.num_programs(0) // KV_HEADS - 1 - program  # later tokens see more keys, so they start first
        sequence = find_sequence(query_starts, sequences, tile, GROUP, ROWS)
        number = tile - tl.load(query_starts + sequence) * GROUP // ROWS - sequence
        programs = tl.cdiv((tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence)) * GROUP, ROWS)
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    tiles, parts = share_among_tiles(count, programs, GROUP, ROWS)  # a chunk has a program for each tile
    task = number + tl.program_id(1) * programs
    if ((count <= short) != (divided == 1)) | (number >= programs) | (task >= tiles * parts):
        return
    context = tl.load(context_lengths + sequence)

    features = tl.arange(0, WIDTH)[None, :]
    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    keys += kv_head * SIZE
    values += kv_head * SIZE
    row = task % tiles * ROWS
    rows = row + tl.arange(0, ROWS)
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    at = ((first + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * SIZE + features
    real = (tokens < count)[:, None] & (features < SIZE)
    q = tl.load(queries + at, mask=real, other=0.0)
    own = context - count + tokens
    oldest = tl.maximum(context - count + row // GROUP + 1 - window, 0)
    begin = oldest // KEYS * KEYS
    end = tl.minimum(context - count + (row + ROWS - 1) // GROUP + 1, context)

    merged = initial_softmax(sinks, heads, ROWS, WIDTH)
    for span in range(task // tiles, spans, parts):
        low, high = _span(span, begin, end, UNIT)
        if low < high:
            state = empty_softmax(ROWS, WIDTH)
            for start in range(low, high, KEYS):
                state = fold(state, q, own, keys, values, table, start, oldest, high, window, scale,
                             PAGE_STRIDE, KV_HEADS * SIZE, PAGE, SIZE, KEYS, True, MANTISSA)  # fmt: skip
            if divided == 1:
                stored = (first_place(first, sequence, short).to(tl.int64) * spans + span) * (KV_HEADS * GROUP)
                pairs = tokens * spans * (KV_HEADS * GROUP) + heads
                tl.store(partials + stored * SIZE + (pairs[:, None] * SIZE + features), state[0], mask=real)
                tl.store(peaks + stored + pairs, state[1], mask=tokens < count)
                tl.store(totals + stored + pairs, state[2], mask=tokens < count)
            else:
                merged = _merge(merged, state)
    if divided == 0:
        tl.store(result + at, _normalised(merged), mask=real)


@triton.jit(do_not_specialize=[*BATCH, "spans"])
def merge_spans(
    partials, peaks, totals, result, query_starts, context_lengths, sequences, short, window, spans, sinks,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    UNIT: tl.constexpr,
):  # fmt: skip
    """Each program takes ROWS heads of one place. Its token's spans are among those that its tiles have left."""
    place = tl.program_id(0)
    sequence, first, count, token = find_place(place, query_starts, sequences, short)
    if (count > short) | (token >= count):
        return
    seen = tl.load(context_lengths + sequence) - count + token + 1
    begin = tl.maximum(seen - window, 0) // KEYS * KEYS
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    features = tl.arange(0, WIDTH)[None, :]
    real = (heads < HEADS)[:, None] & (features < SIZE)
    merged = initial_softmax(sinks, tl.minimum(heads, HEADS - 1), ROWS, WIDTH)
    for span in range(spans):
        low, high = _span(span, begin, seen, UNIT)
        if low < high:
            stored = (place.to(tl.int64) * spans + span) * HEADS + heads
            partial = tl.load(partials + stored[:, None] * SIZE + features, mask=real, other=0.0)
            peak = tl.load(peaks + stored, mask=heads < HEADS, other=0.0)
            merged = _merge(merged, (partial, peak, tl.load(totals + stored, mask=heads < HEADS, other=0.0)))
    at = ((first + token).to(tl.int64) * HEADS + heads)[:, None] * SIZE + features
    tl.store(result + at, _normalised(merged), mask=real)


def attend(
    queries: Tensor, window: int, pool: Pool, index: int, batch: Batch, scale: float, sinks: Tensor | None
) -> Tensor:
    tokens, sequences = len(queries), len(batch.context_lengths)
    size, heads = pool.head_size, queries.shape[1] // pool.head_size
    group, width = heads // pool.kv_heads, triton.next_power_of_2(size)
    keys, values, result = as_stored(pool.keys[index]), as_stored(pool.values[index]), torch.empty_like(queries)
    window = min(window or 1 << 30, 1 << 30)
    spans = span_count(batch.max_context)
    limits = split_limits(tokens, sequences, batch.max_query, pool.kv_heads, batch.max_context)
    partials = queries.new_empty((limits.places, spans, heads, size), dtype=torch.float32)
    peaks, totals = (partials.new_empty(limits.places, spans, heads) for _ in range(2))
    lengths = batch.query_starts, batch.context_lengths
    rows = rows_per_tile(queries, width, most=64)
    tile_keys, stages = key_tiling(queries, keys, width)
    shape = {"SIZE": size, "WIDTH": width, "KEYS": tile_keys, "UNIT": SPAN_UNIT}

    def launch(programs: int, rounds: int, *, divided: int) -> None:
        span_attention[programs * pool.kv_heads, rounds](
            queries, result, partials, peaks, totals, keys, values, *lengths, batch.block_tables, batch.table_rows,
            batch.block_tables.stride(0), sequences, limits.short, limits.wanted, limits.most, window, spans, divided,
            scale * math.log2(math.e), sinks,
            **shape, KV_HEADS=pool.kv_heads, GROUP=group, PAGE=pool.page_size, PAGE_STRIDE=keys.stride(0), ROWS=rows,
            MANTISSA=MANTISSA_BITS.get(pool.keys.dtype), num_warps=4, num_stages=stages,
        )  # fmt: skip

    if batch.max_query > limits.short:
        launch(tokens * group // rows + sequences, 1, divided=0)
    if may_have_short(tokens, batch, limits.short):
        launch(limits.programs, limits.rounds(group, rows), divided=1)
        merge_spans[limits.places, triton.cdiv(heads, 4)](
            partials, peaks, totals, result, *lengths, sequences, limits.short, window, spans, sinks,
            **shape, HEADS=heads, ROWS=4, num_stages=1,
        )  # fmt: skip
    return result
