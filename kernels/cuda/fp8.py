# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""FP8 weights and KV, held as bytes and converted with integer operations, since Ampere has no FP8 instructions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def as_stored(tensor: Tensor) -> Tensor:
    """As a kernel takes it."""
    return tensor.view(torch.uint8) if tensor.dtype in MANTISSA_BITS else tensor


@triton.jit
def widen(x, MANTISSA: tl.constexpr):
    """Bytes to float16, exactly. A MANTISSA of None leaves what is not FP8 as it is."""
    if MANTISSA == 2:
        x = (x.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif MANTISSA == 3:
        # The sign spreads into float16's top exponent bit. The carry out of NaN's seven ones leaves that bit set.
        bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7
        bits ^= (bits + 0x80) & 0x4000
        x = bits.to(tl.float16, bitcast=True) * 256.0
    return x


@triton.jit
def narrow(x, MANTISSA: tl.constexpr):
    """float32 to bytes, rounding to the nearest even and saturating. A MANTISSA of None leaves it as it is."""
    if MANTISSA is not None:
        BIAS: tl.constexpr = 7 if MANTISSA == 3 else 15
        DROPPED: tl.constexpr = 23 - MANTISSA
        size = tl.minimum(tl.abs(x), 448.0 if MANTISSA == 3 else 57344.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED
        subnormal = (size + (1 << (DROPPED + 1 - BIAS))).to(tl.int32, bitcast=True)  # counts in the sum's last place
        magnitude = tl.where(x != x, 0x7F, tl.where(bits < (128 - BIAS) << 23, subnormal, normal))
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        x = (magnitude & 0x7F | sign).to(tl.uint8)
    return x


@triton.jit
def load_tile(
    values, zeros, scales, k, tile, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """As `Tiles` describes it."""
    columns, inputs = tile * COLUMNS + tl.arange(0, COLUMNS), k + tl.arange(0, DEPTH)
    if INPUTS * OUTPUTS >= 2**31:  # a large head
        columns = columns.to(tl.int64)
    real = (columns < OUTPUTS)[:, None] & (inputs < INPUTS)[None, :]
    stored = tl.load(values + columns[:, None] * INPUTS + inputs[None, :], mask=real, other=0)
    scale = tl.load(scales + k // GROUP * OUTPUTS + columns, mask=columns < OUTPUTS, other=0.0)
    return tl.trans(widen(stored, 3).to(DTYPE)), scale
