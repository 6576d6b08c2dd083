# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""FP8 weights, KV and activations, converted with integer operations.

Ampere has no instructions for that, and on Ada, Triton rounds twice on the way from float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Fp8Activations

MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}

OLDEST_FP8_CORES = (8, 9)
ROUNDED_TOGETHER = 2048
"""One program rounds this many inputs of a row, or one group if that is more."""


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
    at = columns[:, None] * INPUTS + inputs[None, :]
    if DTYPE.is_fp8():  # then the tensor core reads them as they lie in shared memory
        weights = tl.load(values.to(tl.pointer_type(DTYPE)) + at, mask=real, other=0.0)
    else:
        weights = widen(tl.load(values + at, mask=real, other=0), 3).to(DTYPE)
    scale = tl.load(scales + k // GROUP * OUTPUTS + columns, mask=columns < OUTPUTS, other=0.0)
    return tl.trans(weights), scale


@triton.jit
def round_groups(
    x, values, scales, calibrated,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, POWERS_OF_TWO: tl.constexpr,
):  # fmt: skip
    """Each program rounds GROUPS groups of one row. WIDTH is the power of two that holds a group."""
    row = tl.program_id(0).to(tl.int64)
    groups, places = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS), tl.arange(0, WIDTH)[None, :]
    inputs = groups[:, None] * GROUP + places
    real = (places < GROUP) & (inputs < INPUTS)
    wide = tl.load(x + row * INPUTS + inputs, mask=real, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1), 1e-10) * (1 / 448)
    if POWERS_OF_TWO:
        scale = (scale.to(tl.int32, bitcast=True) + 0x007FFFFF & 0x7F800000).to(tl.float32, bitcast=True)
    scale = tl.where(calibrated > 0, calibrated, scale)
    tl.store(values + row * INPUTS + inputs, narrow(wide * (1 / scale)[:, None], 3), mask=real)
    count: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    tl.store(scales + row * count + groups, scale, mask=groups < count)


def round_rows(x: Tensor, group: int, scheme: Fp8Activations) -> tuple[Tensor, Tensor]:
    """FP8 values, and float32 scales of [rows, groups]. No row's depend on another row."""
    count, inputs = x.shape
    groups, width = triton.cdiv(inputs, group), triton.next_power_of_2(group)
    together = min(max(ROUNDED_TOGETHER // width, 1), triton.next_power_of_2(groups))
    values, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty((count, groups), dtype=torch.float32)
    round_groups[count, triton.cdiv(groups, together)](
        x, values, scales, scheme.scale, INPUTS=inputs, GROUP=group, GROUPS=together, WIDTH=width,
        POWERS_OF_TWO=scheme.powers_of_two, num_warps=min(max(width // 512, 4), 16),
    )  # fmt: skip
    return values.view(torch.float8_e4m3fn), scales
