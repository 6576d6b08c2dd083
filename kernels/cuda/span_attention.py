# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention in which a query's result depends only on that query and the keys that it sees.

A context is cut into spans at fixed positions. Each span gets a softmax of its own, and those are merged in order.
A chunk's program does that for all the spans. A lone query's spans are divided among programs, and merged afterwards.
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
    rows_per_tile,
)
from baton.kernels.cuda.fp8 import MANTISSA_BITS, as_stored
from baton.kernels.cuda.scratch import SPAN_UNIT, decode_splits, span_count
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


@triton.jit(do_not_specialize=[*BATCH, "spans", "lone"])
def span_attention(
    queries, result, partials, peaks, totals, keys, values, query_starts, context_lengths, tables, table_rows,
    table_stride, sequences, window, spans, lone, scale, sinks,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, UNIT: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    """`lone` is 1 in the launch for the sequences with one query, and 0 in the launch for the others."""
    kv_head = tl.program_id(0)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # later tokens see more keys, so they start first
    if lone == 1:
        sequence = tile % sequences
        row = tile // sequences * ROWS
    else:
        sequence = find_sequence(query_starts, sequences, tile, GROUP, ROWS)
        row = (tile - tl.load(query_starts + sequence) * GROUP // ROWS - sequence) * ROWS
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    if ((count == 1) != (lone == 1)) | (row >= count * GROUP):
        return
    context = tl.load(context_lengths + sequence)

    rows = row + tl.arange(0, ROWS)
    features = tl.arange(0, WIDTH)[None, :]
    heads = kv_head * GROUP + rows % GROUP
    at = ((first + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * SIZE + features
    real = (rows < count * GROUP)[:, None] & (features < SIZE)
    q = tl.load(queries + at, mask=real, other=0.0)
    own = context - count + rows // GROUP
    oldest = tl.maximum(context - count + row // GROUP + 1 - window, 0)
    begin = oldest // KEYS * KEYS
    end = tl.minimum(context - count + (row + ROWS - 1) // GROUP + 1, context)
    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    keys += kv_head * SIZE
    values += kv_head * SIZE

    merged = initial_softmax(sinks, heads, ROWS, WIDTH)
    for span in range(tl.program_id(2), spans, tl.num_programs(2)):
        low, high = _span(span, begin, end, UNIT)
        if low < high:
            state = empty_softmax(ROWS, WIDTH)
            for start in range(low, high, KEYS):
                state = fold(state, q, own, keys, values, table, start, oldest, high, window, scale,
                             PAGE_STRIDE, KV_HEADS * SIZE, PAGE, SIZE, KEYS, True, MANTISSA)  # fmt: skip
            if lone == 1:
                parts = (sequence.to(tl.int64) * (KV_HEADS * GROUP) + heads) * spans + span
                tl.store(partials + parts[:, None] * SIZE + features, state[0], mask=real)
                tl.store(peaks + parts, state[1], mask=rows < GROUP)
                tl.store(totals + parts, state[2], mask=rows < GROUP)
            else:
                merged = _merge(merged, state)
    if lone == 0:
        tl.store(result + at, _normalised(merged), mask=real)


@triton.jit(do_not_specialize=[*BATCH, "spans"])
def merge_spans(
    partials, peaks, totals, result, query_starts, context_lengths, window, spans, sinks,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    UNIT: tl.constexpr,
):  # fmt: skip
    """Each program takes ROWS heads of a lone query."""
    sequence = tl.program_id(0)
    first = tl.load(query_starts + sequence)
    if tl.load(query_starts + sequence + 1) - first != 1:
        return
    context = tl.load(context_lengths + sequence)
    begin = tl.maximum(context - window, 0) // KEYS * KEYS
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    features = tl.arange(0, WIDTH)[None, :]
    real = (heads < HEADS)[:, None] & (features < SIZE)
    merged = initial_softmax(sinks, tl.minimum(heads, HEADS - 1), ROWS, WIDTH)
    for span in range(spans):
        low, high = _span(span, begin, context, UNIT)
        if low < high:
            parts = (sequence.to(tl.int64) * HEADS + heads) * spans + span
            partial = tl.load(partials + parts[:, None] * SIZE + features, mask=real, other=0.0)
            peak = tl.load(peaks + parts, mask=heads < HEADS, other=0.0)
            merged = _merge(merged, (partial, peak, tl.load(totals + parts, mask=heads < HEADS, other=0.0)))
    tl.store(result + (first.to(tl.int64) * HEADS + heads)[:, None] * SIZE + features, _normalised(merged), mask=real)


def attend(
    queries: Tensor, window: int, pool: Pool, index: int, batch: Batch, scale: float, sinks: Tensor | None
) -> Tensor:
    tokens, sequences = len(queries), len(batch.context_lengths)
    size, heads = pool.head_size, queries.shape[1] // pool.head_size
    group, width = heads // pool.kv_heads, triton.next_power_of_2(size)
    keys, values, result = as_stored(pool.keys[index]), as_stored(pool.values[index]), torch.empty_like(queries)
    window = min(window or 1 << 30, 1 << 30)
    spans = span_count(batch.max_context)
    partials = queries.new_empty((sequences, heads, spans, size), dtype=torch.float32)
    peaks, totals = (partials.new_empty(sequences, heads, spans) for _ in range(2))
    lengths = batch.query_starts, batch.context_lengths
    rows = rows_per_tile(queries, width, most=64)
    tile_keys, stages = key_tiling(queries, keys, width)
    shape = {"SIZE": size, "WIDTH": width, "KEYS": tile_keys, "UNIT": SPAN_UNIT}

    def launch(tiles: int, splits: int, *, lone: int) -> None:
        span_attention[pool.kv_heads, tiles, splits](
            queries, result, partials, peaks, totals, keys, values, *lengths, batch.block_tables, batch.table_rows,
            batch.block_tables.stride(0), sequences, window, spans, lone, scale * math.log2(math.e), sinks,
            **shape, KV_HEADS=pool.kv_heads, GROUP=group, PAGE=pool.page_size, PAGE_STRIDE=keys.stride(0), ROWS=rows,
            MANTISSA=MANTISSA_BITS.get(pool.keys.dtype), num_warps=4, num_stages=stages,
        )  # fmt: skip

    if batch.max_query > 1:
        launch(tokens * group // rows + sequences, 1, lone=0)
    if batch.max_query == 1 or tokens < sequences * batch.max_query:
        splits, _ = decode_splits(sequences, pool.kv_heads, batch.max_context)
        launch(sequences * triton.cdiv(group, rows), min(splits, spans), lone=1)
        merge_spans[sequences, triton.cdiv(heads, 4)](
            partials, peaks, totals, result, *lengths, window, spans, sinks,
            **shape, HEADS=heads, ROWS=4, num_stages=1,
        )  # fmt: skip
    return result
