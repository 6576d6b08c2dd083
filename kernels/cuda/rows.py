# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernels that pass over each token's row once. They compute in float32 and round when they store."""

import triton
import triton.language as tl

from baton.kernels.cuda.fp8 import narrow


@triton.jit
def rms_norm(hidden, delta, weight, result, eps, FEATURES: tl.constexpr, WIDTH: tl.constexpr):
    features = tl.arange(0, WIDTH)
    real = features < FEATURES
    at = tl.program_id(0).to(tl.int64) * FEATURES + features
    x = tl.load(hidden + at, mask=real, other=0.0)
    gain = tl.load(weight + features, mask=real)
    if delta is not None:
        # The rounded sum is what gets normalised, so a layer gives the same whether or not a stage ends before it.
        x = (x.to(tl.float32) + tl.load(delta + at, mask=real, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(hidden + at, x, mask=real)
    wide = x.to(tl.float32)
    tl.store(result + at, wide * tl.rsqrt(tl.sum(wide * wide) / FEATURES + eps) * gain, mask=real)


@triton.jit
def _norm_heads(low, high, chosen, weight, pairs, real, eps, SIZE: tl.constexpr):
    inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
    low_gain = tl.load(weight + pairs[0], mask=real, other=0.0)
    high_gain = tl.load(weight + pairs[1], mask=real, other=0.0)
    return tl.where(chosen, low * inverse * low_gain, low), tl.where(chosen, high * inverse * high_gain, high)


@triton.jit
def _store_pairs(head, pairs, low, high, mask):
    tl.store(head + pairs[0], low, mask=mask)
    tl.store(head + pairs[1], high, mask=mask)


@triton.jit(do_not_specialize=["positions", "slots"])
def rope_write(
    qkv, queries, keys, values, q_norm, k_norm, v_norm, rope, query_scales, positions, slots, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr,
    WHOLE_HEAD: tl.constexpr, KEYS_AS_VALUES: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    """Each program takes TILE heads of one token, whether they are queries, keys or values.

    A lane holds a pair of features. Those that do not rotate are paired too, and turn by an angle of 0.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    lanes = tl.arange(0, HALF)[None, :]
    in_head, turns = lanes < SIZE // 2, lanes < ROTARY // 2
    if WHOLE_HEAD or ROTARY == SIZE:
        pairs = lanes, lanes + SIZE // 2
    else:
        pairs = lanes + tl.where(turns, 0, ROTARY // 2), lanes + tl.where(turns, ROTARY // 2, SIZE // 2)
    real = (heads < HEADS + 2 * KV_HEADS) & in_head
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)

    if KEYS_AS_VALUES:
        source = qkv + (token * (HEADS + KV_HEADS) + tl.where(is_value, heads - KV_HEADS, heads)) * SIZE
    else:
        source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE
    low = tl.load(source + pairs[0], mask=real, other=0.0).to(tl.float32)
    high = tl.load(source + pairs[1], mask=real, other=0.0).to(tl.float32)
    if q_norm is not None:
        low, high = _norm_heads(low, high, is_query, q_norm, pairs, in_head, eps, SIZE)
    if k_norm is not None:
        low, high = _norm_heads(low, high, is_key, k_norm, pairs, in_head, eps, SIZE)
    if v_norm is not None:
        low, high = _norm_heads(low, high, is_value, v_norm, pairs, in_head, eps, SIZE)
    turned_low, turned_high = low, high
    if rope is not None:
        angles = rope + tl.load(positions + token).to(tl.int64) * ROTARY + lanes
        cos = tl.load(angles, mask=turns, other=1.0)
        sin = tl.load(angles + ROTARY // 2, mask=turns, other=0.0)
        turned_low, turned_high = low * cos - high * sin, high * cos + low * sin
    if query_scales is not None:
        scale = tl.where(is_query, tl.load(query_scales + tl.load(positions + token)), 1.0)
        turned_low, turned_high = turned_low * scale, turned_high * scale

    _store_pairs(queries + (token * HEADS + heads) * SIZE, pairs, turned_low, turned_high, real & is_query)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        at = slot // PAGE * PAGE_STRIDE + (slot % PAGE * KV_HEADS + heads - HEADS) * SIZE
        _store_pairs(keys + at, pairs, narrow(turned_low, MANTISSA), narrow(turned_high, MANTISSA), real & is_key)
        _store_pairs(
            values + at - KV_HEADS * SIZE, pairs, narrow(low, MANTISSA), narrow(high, MANTISSA), real & is_value
        )


@triton.jit(do_not_specialize=["slots", "count"])
def move_piece(
    keys, values, piece, slots, count, width,
    LAYER_STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, PAGE: tl.constexpr,
    SLOTS: tl.constexpr, WIDTH: tl.constexpr, GATHER: tl.constexpr,
):  # fmt: skip
    """Copy between a piece and the pool, where `keys` and `values` point at the piece's first layer and head."""
    rows = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    features = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    layer = tl.program_id(2).to(tl.int64)
    real = (rows < count)[:, None] & (features < width)
    slot = tl.load(slots + rows, mask=rows < count, other=0).to(tl.int64)
    in_pool = layer * LAYER_STRIDE + (slot // PAGE * PAGE_STRIDE + slot % PAGE * SLOT_STRIDE)[:, None] + features
    piece_keys = piece + (layer * 2 * count + rows)[:, None] * width + features
    piece_values = piece + ((layer * 2 + 1) * count + rows)[:, None] * width + features
    if GATHER:
        tl.store(piece_keys, tl.load(keys + in_pool, mask=real), mask=real)
        tl.store(piece_values, tl.load(values + in_pool, mask=real), mask=real)
    else:
        tl.store(keys + in_pool, tl.load(piece_keys, mask=real), mask=real)
        tl.store(values + in_pool, tl.load(piece_values, mask=real), mask=real)
