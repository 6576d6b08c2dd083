# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Sparse attention's indexer. One launch scores the contexts of a slice of the tokens, and a second chooses.

A score is stored as an unsigned integer that orders as it does. No token's result depends on the rest of its step.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import BATCH
from baton.kernels.cuda.fp8 import as_stored, widen
from baton.kernels.cuda.latent import constants, find_rows, locate, rotated_heads
from baton.kernels.cuda.scratch import INDEX_SCORES, PROGRAMS
from baton.kernels.interface import Batch, RowPlace
from baton.kernels.latent import Rotation

KEYS = 64
"""The positions that a program scores at a time."""

RUN = 2048
"""The scores that are read at a time to choose among them."""


@triton.jit(do_not_specialize=[*BATCH, "positions", "first", "pitch"])
def score_tokens(
    head_weights, queries, scores, rows, angles, positions, query_starts, context_lengths, tables, table_rows,
    table_stride, sequences, first, pitch,
    HEADS: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, START: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, TOP_K: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    token = first + tl.program_id(0)
    sequence, seen = locate(token, query_starts, context_lengths, sequences)
    if seen > TOP_K:  # otherwise all are chosen
        table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
        heads, features = tl.arange(0, ROWS), tl.arange(0, WIDTH)
        own = token.to(tl.int64) * HEADS + heads
        weights = tl.load(head_weights + own, mask=heads < HEADS, other=0.0).to(tl.float32)
        rotated = rotated_heads(
            queries + own * SIZE, (heads < HEADS)[:, None] & (features < SIZE)[None, :], features,
            angles + tl.load(positions + token).to(tl.int64) * ROTARY, START, ROTARY, INTERLEAVED,
        )  # fmt: skip
        scores += tl.program_id(0).to(tl.int64) * pitch
        for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
            places = start + tl.arange(0, KEYS)
            at = find_rows(rows, table, places, places < seen, PAGE, PAGE_STRIDE, SIZE)
            keys = tl.load(at + features[None, :], mask=(places < seen)[:, None] & (features < SIZE), other=0)
            products = tl.dot(widen(keys, MANTISSA).to(rotated.dtype), tl.trans(rotated), input_precision="ieee")
            score = tl.sum(tl.maximum(products, 0.0) * weights[None, :], 1)
            bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # the two zeros tie
            tl.store(scores + places, bits ^ (bits >> 31 | -(1 << 31)), mask=places < seen)


@triton.jit(do_not_specialize=[*BATCH, "first", "pitch"])
def choose_largest(
    scores, chosen, query_starts, context_lengths, sequences, first, pitch, TOP_K: tl.constexpr, RUN: tl.constexpr
):  # fmt: skip
    """Finds the least score that is chosen, byte by byte, and then lists the positions in order."""
    token = first + tl.program_id(0)
    _, seen = locate(token, query_starts, context_lengths, sequences)
    scores += tl.program_id(0).to(tl.int64) * pitch
    chosen += token.to(tl.int64) * TOP_K
    run, digits = tl.arange(0, RUN), tl.arange(0, 256)
    if seen <= TOP_K:
        for start in range(0, TOP_K, RUN):
            tl.store(chosen + start + run, start + run, mask=start + run < TOP_K)
    else:
        least = tl.zeros((), tl.int64)  # its bytes so far
        ties = tl.full((), TOP_K, tl.int32)  # how many are still to be taken from the scores that begin with them
        for shift in tl.static_range(24, -8, -8):
            counts = tl.zeros((256,), tl.int32)
            for start in range(0, seen, RUN):
                leading = _unsigned(scores, start + run, seen) >> shift
                counts += tl.histogram((leading & 255).to(tl.int32), 256, mask=leading >> 8 == least)
            digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= ties, digits, 0))
            ties -= tl.sum(tl.where(digits > digit, counts, 0))
            least = least << 8 | digit
        for start in range(0, seen, RUN):
            score = _unsigned(scores, start + run, seen)
            tied = (score == least).to(tl.int32)
            taken = ((score > least) | ((tied == 1) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
            tl.store(chosen + tl.cumsum(taken, 0) - 1, start + run, mask=taken == 1)
            chosen += tl.sum(taken)
            ties -= tl.sum(tied)


@triton.jit
def _unsigned(scores, places, seen):
    """Beyond the context, less than any score."""
    return tl.where(places < seen, tl.load(scores + places, mask=places < seen, other=0).to(tl.int64) & 0xFFFFFFFF, -1)


def choose_tokens(
    rotation: Rotation,
    head_weights: Tensor,
    queries: Tensor,
    weights: Mapping[str, Any],
    place: RowPlace,
    batch: Batch,
) -> None:
    assert batch.chosen is not None
    (tokens, heads), size, top_k = head_weights.shape, place.rows.shape[2], batch.chosen.shape[1]
    pitch, sequences = batch.max_context, len(batch.context_lengths)
    scores = batch.chosen.new_empty(min(max(INDEX_SCORES // pitch, 1), tokens), pitch)
    lengths = batch.query_starts, batch.context_lengths
    for first in range(0, tokens, len(scores)):
        count = min(len(scores), tokens - first)
        score_tokens[count, min(triton.cdiv(4 * PROGRAMS, count), triton.cdiv(pitch, 4 * KEYS))](
            head_weights, queries, scores, as_stored(place.rows), weights[rotation.table], batch.positions,
            *lengths, batch.block_tables, batch.table_rows, batch.block_tables.stride(0), sequences, first, pitch,
            HEADS=heads, ROWS=max(triton.next_power_of_2(heads), 16), SIZE=size, WIDTH=triton.next_power_of_2(size),
            TOP_K=top_k, KEYS=KEYS, **constants(rotation, weights, place), num_stages=2,
        )  # fmt: skip
        choose_largest[(count,)](
            scores, batch.chosen, *lengths, sequences, first, pitch, TOP_K=top_k, RUN=RUN, num_warps=8
        )
