# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Latent attention, dense or sparse. It has only a deterministic form.

A program takes a tile of (token, head) pairs: some heads of one token, or of few heads, all those of several tokens,
which then read their rows together. Rows that a token does not see add exact zeros, so no other token can change its
result. The rows that it meets are cut into spans at fixed counts, as in span_attention.py. A step of few tokens divides
the spans among programs and merges them afterwards, and a larger one merges them as it goes, in the same compiled code.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import BATCH, empty_softmax
from baton.kernels.cuda.fp8 import MANTISSA_BITS, as_stored, narrow, widen
from baton.kernels.cuda.scratch import LATENT_SPLIT_HEADS, SPAN_UNIT, span_count
from baton.kernels.cuda.span_attention import _merge, _normalised
from baton.kernels.interface import Batch, RowPlace
from baton.kernels.latent import LatentHeads, Rotation, RowForm


@triton.jit
def locate(token, query_starts, context_lengths, sequences):
    """A token's sequence, and how many positions it sees: none, if it is padding."""
    sequence = -1
    for base in range(0, sequences, 256):
        i = base + tl.arange(0, 256)
        starts = tl.load(query_starts + i, mask=i < sequences, other=0)
        sequence += tl.sum(((i < sequences) & (starts <= token)).to(tl.int32))
    context, later = tl.load(context_lengths + sequence), tl.load(query_starts + sequence + 1) - 1 - token
    return sequence, tl.where((context > 0) & (later >= 0), context - later, 0)


@triton.jit
def turn(features, angles, START: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr):
    """A rotated feature is itself times the cosine, plus its partner times the sine, which has its sign already."""
    place = features - START
    rotates = (place >= 0) & (place < ROTARY)
    if INTERLEAVED:
        pair, is_high, apart = place // 2, place % 2 == 1, 1
    else:
        pair, is_high, apart = place % (ROTARY // 2), place >= ROTARY // 2, ROTARY // 2
    cosine = tl.load(angles + pair, mask=rotates, other=1.0)
    sine = tl.load(angles + ROTARY // 2 + pair, mask=rotates, other=0.0)
    partners = tl.where(rotates, tl.where(is_high, features - apart, features + apart), features)
    return partners, cosine, tl.where(is_high, sine, -sine)


@triton.jit
def rotated_heads(
    heads, real, features, angles, START: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr
):  # fmt: skip
    """`heads` points at the first feature of each. `angles` is one pointer, or a column with one for each head."""
    partners, cosine, sine = turn(features[None, :], angles, START, ROTARY, INTERLEAVED)
    own = tl.load(heads[:, None] + features[None, :], mask=real, other=0.0)
    other = tl.load(heads[:, None] + partners, mask=real, other=0.0)
    return (own.to(tl.float32) * cosine + other.to(tl.float32) * sine).to(own.dtype)


@triton.jit
def find_rows(rows, table, positions, real, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, SIZE: tl.constexpr):
    pages = tl.load(table + positions // PAGE, mask=real, other=0)
    return rows + (pages.to(tl.int64) * PAGE_STRIDE + positions % PAGE * SIZE)[:, None]


@triton.jit
def _normed(x, features, mean, factor, norm, bias, SIZE: tl.constexpr, NORMED: tl.constexpr):
    plain = tl.load(x + features, mask=features < SIZE, other=0.0).to(tl.float32)
    normed = (plain - mean) * factor * tl.load(norm + features, mask=features < NORMED, other=0.0)
    if bias is not None:
        normed += tl.load(bias + features, mask=features < NORMED, other=0.0)
    return tl.where(features < NORMED, normed, plain)


@triton.jit(do_not_specialize=["positions", "slots"])
def write_row(
    x, rows, norm, bias, angles, positions, slots, eps,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, NORMED: tl.constexpr, START: tl.constexpr, ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    slot = tl.load(slots + token)
    if slot >= 0:
        features = tl.arange(0, WIDTH)
        x += token.to(tl.int64) * SIZE
        inputs = tl.load(x + features, mask=features < NORMED, other=0.0).to(tl.float32)
        mean = 0.0
        if bias is not None:
            mean = tl.sum(inputs) / NORMED
        centred = tl.where(features < NORMED, inputs - mean, 0.0)
        factor = tl.rsqrt(tl.sum(centred * centred) / NORMED + eps)
        angles += tl.load(positions + token).to(tl.int64) * ROTARY
        partners, cosine, sine = turn(features, angles, START, ROTARY, INTERLEAVED)
        row = _normed(x, features, mean, factor, norm, bias, SIZE, NORMED) * cosine
        row += _normed(x, partners, mean, factor, norm, bias, SIZE, NORMED) * sine
        at = (slot // PAGE).to(tl.int64) * PAGE_STRIDE + slot % PAGE * SIZE
        tl.store(rows + at + features, narrow(row, MANTISSA), mask=features < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def multiply_heads(
    x, matrices, result, tokens, HEADS: tl.constexpr, PITCH: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The first INPUTS of each head's PITCH features, through that head's matrix."""
    rows, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    heads, real = (rows.to(tl.int64) * HEADS + head)[:, None], (rows < tokens)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, INPUTS, DEPTH):
        inputs = k + tl.arange(0, DEPTH)
        left = tl.load(x + heads * PITCH + inputs[None, :], mask=real & (inputs < INPUTS)[None, :], other=0.0)
        held = (inputs < INPUTS)[:, None] & (columns < OUTPUTS)
        right = tl.load(matrices + (head * OUTPUTS + columns) * INPUTS + inputs[:, None], mask=held, other=0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    tl.store(result + heads * OUTPUTS + columns, total, mask=real & (columns < OUTPUTS))


@triton.jit(do_not_specialize=[*BATCH, "positions", "spans", "split"])
def attend_to_latents(
    queries, latents, result, partials, peaks, totals, rows, chosen, angles, positions, query_starts, context_lengths,
    tables, table_rows, table_stride, sequences, spans, split, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, START: tl.constexpr, ROTARY: tl.constexpr,
    ROTARY_WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, TOP_K: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr, UNIT: tl.constexpr,
    MANTISSA: tl.constexpr,
):  # fmt: skip
    """A tile holds up to TOKENS tokens. With a `split` of 1, each span's softmax is left for `merge_latents`."""
    tiles: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token, pairs = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    sequence, seen = locate(token, query_starts, context_lengths, sequences)
    if (token - tl.load(query_starts + sequence)) % TOKENS != 0:  # it is in an earlier token's tile
        return
    tokens = tl.minimum(tl.load(query_starts + sequence + 1) - token, TOKENS)
    in_tile = pairs < tokens * HEADS
    later = tl.minimum(pairs // HEADS, tokens - 1)[:, None] if TOKENS > 1 else 0  # each pair's token, from the first
    count = tl.where(seen > 0, seen + tokens - 1, 0)
    if TOP_K:
        count = tl.minimum(seen, TOP_K)
        chosen += token.to(tl.int64) * TOP_K
    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    features, rotating = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROTARY_WIDTH)
    own, real = token.to(tl.int64) * HEADS + pairs, in_tile[:, None] & (features < RANK)
    latent = tl.load(latents + own[:, None] * RANK + features, mask=real, other=0.0)
    rotated = rotated_heads(
        queries + own * (START + ROTARY) + START, in_tile[:, None] & (rotating < ROTARY)[None, :], rotating,
        angles + tl.load(positions + token + later).to(tl.int64) * ROTARY, 0, ROTARY, INTERLEAVED,
    )  # fmt: skip

    merged = empty_softmax(ROWS, WIDTH)
    for span in range(tl.program_id(1), spans, tl.num_programs(1)):
        low, high = span * span * UNIT, tl.minimum((span + 1) * (span + 1) * UNIT, count)
        if low < high:
            weighted, peak, total = empty_softmax(ROWS, WIDTH)
            for start in range(low, high, KEYS):
                places = start + tl.arange(0, KEYS)
                held = places < high
                if TOP_K:  # a choice may come from another process, so it is held to the positions that exist
                    places = tl.minimum(tl.maximum(tl.load(chosen + places, mask=held, other=0), 0), seen - 1)
                at = find_rows(rows, table, places, held, PAGE, PAGE_STRIDE, RANK + ROTARY)
                stored = tl.load(at + features, mask=held[:, None] & (features < RANK), other=0)
                keys = tl.load(at + RANK + rotating[None, :], mask=held[:, None] & (rotating < ROTARY), other=0)
                stored, keys = widen(stored, MANTISSA).to(latent.dtype), widen(keys, MANTISSA).to(latent.dtype)
                scores = tl.dot(rotated, tl.trans(keys), input_precision="ieee")
                scores = tl.dot(latent, tl.trans(stored), scores, input_precision="ieee")
                scores = tl.where(held[None, :], scores * scale, float("-inf"))
                if TOKENS > 1:
                    scores = tl.where(places[None, :] < seen + later, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                weighted = tl.dot(weights.to(latent.dtype), stored, weighted * decay[:, None], input_precision="ieee")
                peak, total = new_peak, total * decay + tl.sum(weights, 1)
            if split == 1:
                parts = own * spans + span
                tl.store(partials + parts[:, None] * RANK + features, weighted, mask=real)
                tl.store(peaks + parts, peak, mask=in_tile)
                tl.store(totals + parts, total, mask=in_tile)
            else:
                merged = _merge(merged, (weighted, peak, total))
    if split == 0:
        tl.store(result + own[:, None] * RANK + features, _normalised(merged), mask=real)


@triton.jit(do_not_specialize=[*BATCH, "spans"])
def merge_latents(
    partials, peaks, totals, result, query_starts, context_lengths, sequences, spans,
    HEADS: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    token, heads = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    _, seen = locate(token, query_starts, context_lengths, sequences)
    features = tl.arange(0, WIDTH)[None, :]
    own, real = token.to(tl.int64) * HEADS + heads, (heads < HEADS)[:, None] & (features < RANK)
    merged = empty_softmax(ROWS, WIDTH)
    for span in range(spans):
        if span * span * UNIT < seen:
            parts = own * spans + span
            partial = tl.load(partials + parts[:, None] * RANK + features, mask=real, other=0.0)
            peak = tl.load(peaks + parts, mask=heads < HEADS, other=0.0)
            merged = _merge(merged, (partial, peak, tl.load(totals + parts, mask=heads < HEADS, other=0.0)))
    tl.store(result + own[:, None] * RANK + features, _normalised(merged), mask=real)


def constants(rotation: Rotation, weights: Mapping[str, Any], place: RowPlace) -> dict[str, Any]:
    """Those of every kernel that rotates, and reads or writes stored rows."""
    return {
        "START": rotation.start,
        "ROTARY": weights[rotation.table].shape[1],
        "INTERLEAVED": rotation.interleaved,
        "PAGE": place.page_size,
        "PAGE_STRIDE": place.rows.stride(0),
        "MANTISSA": MANTISSA_BITS.get(place.rows.dtype),
    }


def write_rows(form: RowForm, x: Tensor, weights: Mapping[str, Any], place: RowPlace, batch: Batch) -> None:
    norm, bias = weights[form.norm], weights[form.bias] if form.bias else None
    tokens, size = x.shape
    write_row[(tokens,)](
        x, as_stored(place.rows), norm, bias, weights[form.rotation.table], batch.positions, batch.slots,
        form.eps, SIZE=size, WIDTH=triton.next_power_of_2(size), NORMED=len(norm),
        **constants(form.rotation, weights, place),
    )  # fmt: skip


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    heads, outputs, inputs = matrices.shape
    result = x.new_empty(len(x), heads * outputs)
    multiply_heads[triton.cdiv(len(x), 32), triton.cdiv(outputs, 64), heads](
        x, matrices, result, len(x), HEADS=heads, PITCH=x.shape[1] // heads, INPUTS=inputs, OUTPUTS=outputs,
        ROWS=32, COLUMNS=64, DEPTH=64,
    )  # fmt: skip
    return result


def attend(
    attention: LatentHeads, queries: Tensor, weights: Mapping[str, Any], place: RowPlace, batch: Batch
) -> Tensor:
    into_latent, out_of_latent = weights[attention.matrices]
    heads, rank, _ = into_latent.shape
    tokens, sequences, angles = len(queries), len(batch.context_lengths), weights[attention.rotation.table]
    latents = _by_head(queries, into_latent)
    sums = torch.empty_like(latents)
    spans = span_count(min(batch.max_context, attention.top_k or batch.max_context))
    split = tokens * heads <= LATENT_SPLIT_HEADS
    partials = queries.new_empty((tokens * heads * spans if split else 1, rank), dtype=torch.float32)
    parts = partials, partials.new_empty(len(partials)), partials.new_empty(len(partials))
    lengths = batch.query_starts, batch.context_lengths
    shape = {"HEADS": heads, "RANK": rank, "WIDTH": triton.next_power_of_2(rank), "UNIT": SPAN_UNIT}
    is_wide = max(queries.itemsize, place.rows.itemsize) == 4  # tiles of float32 must still fit in shared memory
    tile = 16 if is_wide or heads <= 16 else 32
    together = 1 if attention.top_k else max(tile // heads, 1)  # sparse tokens each have rows of their own
    attend_to_latents[tokens * triton.cdiv(heads, tile), spans if split else 1](
        queries, latents, sums, *parts, as_stored(place.rows), batch.chosen if attention.top_k else None, angles,
        batch.positions, *lengths, batch.block_tables, batch.table_rows, batch.block_tables.stride(0), sequences,
        spans, int(split), attention.scale * math.log2(math.e),
        **shape, **constants(attention.rotation, weights, place), ROTARY_WIDTH=triton.next_power_of_2(angles.shape[1]),
        TOP_K=attention.top_k, ROWS=tile, TOKENS=together, KEYS=16 if is_wide else 32,
        num_warps=8, num_stages=1 if is_wide else 2,
    )  # fmt: skip
    if split:
        merge_latents[tokens, triton.cdiv(heads, 4)](
            *parts, sums, *lengths, sequences, spans, **shape, ROWS=4, num_stages=1
        )
    return _by_head(sums, out_of_latent)
