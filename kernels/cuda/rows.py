# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernels that pass over each token's row once. They compute in float32 and round when they store."""

import triton
import triton.language as tl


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
def swiglu(gate_up, result, FEATURES: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = features < FEATURES
    gate = tl.load(gate_up + row * 2 * FEATURES + features, mask=real).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * FEATURES + features, mask=real).to(tl.float32)
    tl.store(result + row * FEATURES + features, gate * tl.sigmoid(gate) * up, mask=real)


@triton.jit
def _norm_heads(low, high, chosen, weight, features, eps, SIZE: tl.constexpr):
    inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
    low_gain = tl.load(weight + features, mask=features < SIZE // 2, other=0.0)
    high_gain = tl.load(weight + SIZE // 2 + features, mask=features < SIZE // 2, other=0.0)
    return tl.where(chosen, low * inverse * low_gain, low), tl.where(chosen, high * inverse * high_gain, high)


@triton.jit
def _store_halves(target, low, high, mask, SIZE: tl.constexpr):
    tl.store(target, low, mask=mask)
    tl.store(target + SIZE // 2, high, mask=mask)


@triton.jit(do_not_specialize=["positions", "slots"])
def rope_write(
    qkv, queries, keys, values, q_norm, k_norm, rope, positions, slots, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each program takes TILE heads of one token, whether they are queries, keys or values."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    features = tl.arange(0, HALF)[None, :]
    real = (heads < HEADS + 2 * KV_HEADS) & (features < SIZE // 2)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE + features
    low = tl.load(source, mask=real, other=0.0).to(tl.float32)
    high = tl.load(source + SIZE // 2, mask=real, other=0.0).to(tl.float32)
    if q_norm is not None:
        low, high = _norm_heads(low, high, is_query, q_norm, features, eps, SIZE)
    if k_norm is not None:
        low, high = _norm_heads(low, high, is_key, k_norm, features, eps, SIZE)
    angles = rope + tl.load(positions + token).to(tl.int64) * SIZE + features
    cos = tl.load(angles, mask=features < SIZE // 2, other=0.0)
    sin = tl.load(angles + SIZE // 2, mask=features < SIZE // 2, other=0.0)
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin

    _store_halves(queries + (token * HEADS + heads) * SIZE + features, turned_low, turned_high, real & is_query, SIZE)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        at = (slot * KV_HEADS + heads - HEADS) * SIZE + features
        _store_halves(keys + at, turned_low, turned_high, real & is_key, SIZE)
        _store_halves(values + at - KV_HEADS * SIZE, low, high, real & is_value, SIZE)


@triton.jit(do_not_specialize=["slots", "count"])
def move_piece(
    keys, values, piece, slots, count, width,
    LAYER_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
    GATHER: tl.constexpr,
):  # fmt: skip
    """Copy between a piece and the pool, where `keys` and `values` point at the piece's first layer and head."""
    rows = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    features = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    layer = tl.program_id(2).to(tl.int64)
    real = (rows < count)[:, None] & (features < width)
    slot = tl.load(slots + rows, mask=rows < count, other=0).to(tl.int64)
    in_pool = layer * LAYER_STRIDE + slot[:, None] * SLOT_STRIDE + features
    piece_keys = piece + (layer * 2 * count + rows)[:, None] * width + features
    piece_values = piece + ((layer * 2 + 1) * count + rows)[:, None] * width + features
    if GATHER:
        tl.store(piece_keys, tl.load(keys + in_pool, mask=real), mask=real)
        tl.store(piece_values, tl.load(values + in_pool, mask=real), mask=real)
    else:
        tl.store(keys + in_pool, tl.load(piece_keys, mask=real), mask=real)
        tl.store(values + in_pool, tl.load(piece_values, mask=real), mask=real)
