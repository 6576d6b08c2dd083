# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Tiles of a matrix of 4-bit floats, widened with integer operations, since only Blackwell has instructions for them.

A value times its group's scale has at most six significant bits, so a tile holds those products, and spans groups.
"""

import triton
import triton.language as tl

from baton.kernels.cuda.fp8 import widen


@triton.jit
def _bytes(matrix, start, columns, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, COUNT: tl.constexpr):
    """COUNT from each of these outputs' rows, with zeros beyond the matrix."""
    places = (start + tl.arange(0, COUNT))[None, :]
    real = (columns < OUTPUTS)[:, None] & (places < WIDTH)
    return tl.load(matrix + columns[:, None] * WIDTH + places, mask=real, other=0)


@triton.jit
def _load_tile(
    values, group_scales, output_scales, k, tile, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    pairs = _bytes(values, k // 2, columns, INPUTS // 2, OUTPUTS, DEPTH // 2).to(tl.int16)
    nibbles = tl.reshape(tl.join(pairs, pairs >> 4), (COLUMNS, DEPTH // GROUP, GROUP))
    # In float16's places, the bits stand for 2 ** -14 of their number, 0.5 included.
    bits = (nibbles & 7) << 9 | (nibbles & 8) << 12
    numbers = bits.to(tl.float16, bitcast=True) * 16384.0

    stored = _bytes(group_scales, k // GROUP, columns, INPUTS // GROUP, OUTPUTS, DEPTH // GROUP)
    if GROUP == 16:  # noqa: SIM108
        scales = widen(stored, 3)
    else:
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    products = tl.reshape(numbers * scales[:, :, None], (COLUMNS, DEPTH))
    return tl.trans(products.to(DTYPE)), tl.load(output_scales + columns, mask=columns < OUTPUTS, other=0.0)


@triton.jit
def load_mxfp4_tile(
    values, zeros, scales, k, tile, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """As `Tiles` describes it."""
    return _load_tile(values, zeros, scales, k, tile, INPUTS, OUTPUTS, 32, DEPTH, COLUMNS, DTYPE)


@triton.jit
def load_nvfp4_tile(
    values, zeros, scales, k, tile, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """As `Tiles` describes it."""
    return _load_tile(values, zeros, scales, k, tile, INPUTS, OUTPUTS, 16, DEPTH, COLUMNS, DTYPE)
