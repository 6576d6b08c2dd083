# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The recurrence that `kernels/recurrence.py` defines. A program holds one strip in registers, token after token.

Chunks and lone tokens run the same binary, so this is also the deterministic form.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import BATCH
from baton.kernels.cuda.convolution import snapshot_row
from baton.kernels.interface import Batch, SnapshotPlace
from baton.kernels.recurrence import KEY_NORM_EPS, Recurrence

PER_STEP = [*BATCH, "tentative"]


@triton.jit
def _softplus(x):
    """log(1 + t) is twice the inverse hyperbolic tangent of t / (2 + t). A long memory's t is too small to add to 1."""
    t = tl.exp(-tl.abs(x))
    ratio = t / (2 + t)
    series = tl.zeros_like(x)
    for term in tl.static_range(8):
        series = series * ratio * ratio + 2.0 / (15 - 2 * term)
    return series * ratio + tl.maximum(x, 0.0)


@triton.jit
def prepare_tokens(
    x, controls, weights, prepared,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr, DELTA_RULE: tl.constexpr,
    FEATURES: tl.constexpr, HEAD_LANES: tl.constexpr, QUERY_SCALE: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """Each program gives one group's query, key, decays and rates for one token."""
    at = tl.program_id(0).to(tl.int64)
    features, heads = tl.arange(0, FEATURES), tl.arange(0, HEAD_LANES)
    in_key, real = features < SIZE, heads < HEADS
    source, target = x + at * (2 * SIZE + VALUES), prepared + at * 2 * (SIZE + HEADS)
    query = tl.load(source + features, mask=in_key, other=0.0).to(tl.float32)
    key = tl.load(source + SIZE + features, mask=in_key, other=0.0).to(tl.float32)
    own = controls + at * HEADS * (1 + DELTA_RULE) + heads
    slopes = weights + at % GROUPS * HEADS + heads
    a = tl.load(own + HEADS * DELTA_RULE, mask=real, other=0.0).to(tl.float32)
    rate = _softplus(a + tl.load(slopes + GROUPS * HEADS, mask=real, other=0.0))
    decay = tl.exp(rate * tl.load(slopes, mask=real, other=0.0))
    if DELTA_RULE:
        query *= tl.rsqrt(tl.sum(query * query) + EPS) * QUERY_SCALE
        key *= tl.rsqrt(tl.sum(key * key) + EPS)
        rate = tl.sigmoid(tl.load(own, mask=real, other=0.0).to(tl.float32))
    tl.store(target + features, query, mask=in_key)
    tl.store(target + SIZE + features, key, mask=in_key)
    tl.store(target + 2 * SIZE + heads, decay, mask=real)
    tl.store(target + 2 * SIZE + HEADS + heads, rate, mask=real)


@triton.jit
def _fold(state, key, update, decay):
    return tl.fma(key[:, None], update[None, :], state * decay)


@triton.jit(do_not_specialize=PER_STEP)
def recur_strips(
    x, weights, result, tile_places,
    prepared, pages, pending_places, query_starts, context_lengths, tentative, tables, table_rows, table_stride,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr, DELTA_RULE: tl.constexpr,
    FEATURES: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, PENDING: tl.constexpr, PAGE_STRIDE: tl.constexpr,
):  # fmt: skip
    sequence, group, strip = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    context = tl.load(context_lengths + sequence)
    if context > 0:
        first, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        start, settled = context - (end - first), end - tl.load(tentative + sequence)
        table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
        features, columns = tl.arange(0, FEATURES), strip * WIDTH + tl.arange(0, WIDTH)
        in_key, head = features < SIZE, strip * WIDTH // (VALUES // HEADS)
        tiles = (group * (VALUES // WIDTH) + strip) * (SIZE // HEIGHT) + tl.where(in_key, features // HEIGHT, 0)
        lines = snapshot_row(pages, tile_places, table, tiles, PAGE_STRIDE) + features % HEIGHT * WIDTH
        stored = lines[:, None] + tl.arange(0, WIDTH)[None, :]
        state = tl.load(stored, mask=in_key[:, None] & (start > 0), other=0.0)

        oldest = snapshot_row(pages, pending_places, table, group * PENDING, PAGE_STRIDE)
        reached = tl.load(oldest + SIZE + VALUES + HEADS).to(tl.int32, bitcast=True)
        for token in range(tl.where(start > 0, tl.minimum(start - reached, PENDING), 0)):
            pending = snapshot_row(pages, pending_places, table, group * PENDING + token, PAGE_STRIDE)
            key = tl.load(pending + features, mask=in_key, other=0.0)
            state = _fold(state, key, tl.load(pending + SIZE + columns), tl.load(pending + SIZE + VALUES + head))
        tl.debug_barrier()  # several threads read each of the updates that one of them will replace

        skip = tl.load(weights + (2 * GROUPS + group) * HEADS + head)
        for row in range(first, end):
            if row == settled:
                tl.store(stored, state, mask=in_key[:, None])
            at = tl.cast(row, tl.int64) * GROUPS + group
            own = prepared + at * 2 * (SIZE + HEADS)
            query = tl.load(own + features, mask=in_key, other=0.0)
            key = tl.load(own + SIZE + features, mask=in_key, other=0.0)
            decay, rate = tl.load(own + 2 * SIZE + head), tl.load(own + 2 * SIZE + HEADS + head)
            value = tl.load(x + at * (2 * SIZE + VALUES) + 2 * SIZE + columns).to(tl.float32)
            update = value
            if DELTA_RULE:
                update -= tl.sum(key[:, None] * state, 0) * decay
            update *= rate
            state = _fold(state, key, update, decay)
            tl.store(result + at * VALUES + columns, tl.sum(query[:, None] * state, 0) + skip * value)
            if row >= settled:
                pending = snapshot_row(pages, pending_places, table, group * PENDING + row - settled, PAGE_STRIDE)
                tl.store(pending + SIZE + columns, update)
        if settled == end:
            tl.store(stored, state, mask=in_key[:, None])


@triton.jit(do_not_specialize=PER_STEP)
def keep_pending(
    prepared, pages, pending_places, query_starts, context_lengths, tentative, tables, table_rows, table_stride,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, VALUES: tl.constexpr,
    FEATURES: tl.constexpr, HEAD_LANES: tl.constexpr, PENDING: tl.constexpr, PAGE_STRIDE: tl.constexpr,
):  # fmt: skip
    """What a group's strips share can be replaced only when all have read it."""
    sequence, group, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    context, count = tl.load(context_lengths + sequence), tl.load(tentative + sequence)
    if context > 0:
        table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
        pending = snapshot_row(pages, pending_places, table, group * PENDING + token, PAGE_STRIDE)
        if token == 0:
            tl.store(pending + SIZE + VALUES + HEADS, (context - count).to(tl.float32, bitcast=True))
        if token < count:
            row = tl.load(query_starts + sequence + 1) - count + token
            key = prepared + (row.to(tl.int64) * GROUPS + group) * 2 * (SIZE + HEADS) + SIZE
            features, heads = tl.arange(0, FEATURES), tl.arange(0, HEAD_LANES)
            in_key, real = features < SIZE, heads < HEADS
            tl.store(pending + features, tl.load(key + features, mask=in_key), mask=in_key)
            tl.store(pending + SIZE + VALUES + heads, tl.load(key + SIZE + heads, mask=real), mask=real)


def recur(
    x: Tensor,
    controls: Tensor,
    weights: Tensor,
    shape: Recurrence,
    states: SnapshotPlace,
    pending: SnapshotPlace,
    batch: Batch,
) -> Tensor:
    sequences, (groups, pending_rows, _) = len(batch.context_lengths), pending.rows.shape
    prepared = x.new_empty(len(x), groups * shape.prepared_floats, dtype=torch.float32)
    result = x.new_zeros(len(x), groups * shape.values)  # which padding keeps
    sizes = {"GROUPS": groups, "HEADS": shape.heads, "SIZE": shape.key_size, "VALUES": shape.values}
    sizes["FEATURES"] = triton.next_power_of_2(shape.key_size)
    head_lanes, delta_rule = triton.next_power_of_2(shape.heads), int(shape.delta_rule)
    tables = batch.block_tables, batch.table_rows, batch.block_tables.stride(0)
    where = prepared, pending.pages, pending.rows, batch.query_starts, batch.context_lengths, batch.tentative, *tables
    paging = {"PENDING": pending_rows, "PAGE_STRIDE": pending.pages.stride(0)}
    prepare_tokens[(len(x) * groups,)](
        x, controls, weights, prepared, **sizes,
        DELTA_RULE=delta_rule, HEAD_LANES=head_lanes, QUERY_SCALE=shape.key_size**-0.5, EPS=KEY_NORM_EPS, num_warps=1,
    )  # fmt: skip
    recur_strips[sequences, groups, shape.strips](
        x, weights, result, states.rows, *where, **sizes, **paging,
        DELTA_RULE=delta_rule, WIDTH=shape.strip_width, HEIGHT=shape.tile_height,
    )  # fmt: skip
    keep_pending[sequences, groups, pending_rows](*where, **sizes, **paging, HEAD_LANES=head_lanes, num_warps=1)
    return result


@triton.jit
def normalise_gated(
    x, gates, weight, eps, RUNS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, GATE_FIRST: tl.constexpr
):
    run, features = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    real, at = features < SIZE, run * SIZE + features
    wide = tl.load(x + at, mask=real, other=0.0).to(tl.float32)
    gate = tl.load(gates + at, mask=real, other=0.0).to(tl.float32)
    gate *= tl.sigmoid(gate)
    if GATE_FIRST:
        wide *= gate
    wide *= tl.rsqrt(tl.sum(wide * wide) / SIZE + eps) * tl.load(weight + run % RUNS * SIZE + features, mask=real)
    tl.store(x + at, wide if GATE_FIRST else wide * gate, mask=real)


def gated_norm(x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, *, gate_first: bool) -> Tensor:
    runs, width = x.shape[1] // size, triton.next_power_of_2(size)
    warps = min(max(width // 256, 1), 16)
    normalise_gated[(len(x) * runs,)](
        x, gates, weight, eps, RUNS=runs, SIZE=size, WIDTH=width, GATE_FIRST=gate_first, num_warps=warps
    )
    return x
