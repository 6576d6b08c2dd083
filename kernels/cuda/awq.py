# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Multiplication by a 4-bit matrix that stays in AWQ's GEMM layout.

Few rows are bound by reading the weight, so it is unpacked in registers. Many rows are bound by arithmetic,
so a slab of it at a time is widened for cuBLAS.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.scratch import AWQ_FUSED_ROWS, AWQ_MAX_SPLITS, awq_slab_columns, awq_splits
from baton.kernels.interface import AwqWeight

ROWS, COLUMNS = 32, 128
MIN_DEPTH, MAX_DEPTH = 16, 64
"""A tile's inputs lie in one group, and tensor cores want at least 16 of them."""


@triton.jit
def _levels(words):
    """int32 [n, m] to [n, 8 * m]: each 4-bit number plus 2**23, which makes it a float32 without a conversion."""
    column = tl.arange(0, 8)
    shifts = (column // 2 + column % 2 * 4) * 4  # the even outputs fill the low half of a word
    bits = ((words[:, :, None] >> shifts[None, None, :]) & 15) | 0x4B000000
    return tl.reshape(bits, (words.shape[0], words.shape[1] * 8)).to(tl.float32, bitcast=True)


@triton.jit
def _tile(qweight, qzeros, scales, k, tile, words, GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr):
    """DEPTH inputs from `k`, of one tile of outputs, in float32. A row of the matrix has `words` words."""
    word = (tile * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8))[None, :]
    column = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    packed = tl.load(qweight + (k + tl.arange(0, DEPTH))[:, None] * words + word, mask=word < words, other=0)
    zeros = tl.load(qzeros + k // GROUP * words + word, mask=word < words, other=0)
    scale = tl.load(scales + k // GROUP * words * 8 + column, mask=column < words * 8, other=0.0)
    return (_levels(packed) - _levels(zeros)) * scale.to(tl.float32)


@triton.jit(do_not_specialize=["count", "depth"])
def fused_awq(
    x, qweight, qzeros, scales, parts, count, inputs, words, depth,
    GROUP: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each program multiplies `depth` tiles of inputs, and leaves its part of the sum in `parts`."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    tile, split = tl.program_id(1), tl.program_id(2)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(split * depth, tl.minimum((split + 1) * depth, inputs // DEPTH)):
        k = step * DEPTH
        a = tl.load(x + rows * inputs + k + tl.arange(0, DEPTH)[None, :], mask=rows < count, other=0.0)
        b = _tile(qweight, qzeros, scales, k, tile, words, GROUP, DEPTH, COLUMNS)
        total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
    columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = (rows < count) & (columns < words * 8)
    tl.store(parts + (split * count + rows) * words * 8 + columns, total, mask=real)


@triton.jit(do_not_specialize=["splits"])
def sum_parts(parts, bias, result, outputs, splits, SPLITS: tl.constexpr, WIDTH: tl.constexpr):
    """Adds in a fixed order. Atomic adds would make the result vary from run to run."""
    row, count = tl.program_id(0), tl.num_programs(0)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    split = tl.arange(0, SPLITS)[:, None]
    real = (split < splits) & (columns < outputs)[None, :]
    total = tl.sum(tl.load(parts + (split * count + row) * outputs + columns[None, :], mask=real, other=0.0), 0)
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < outputs).to(tl.float32)
    tl.store(result + row * outputs + columns, total, mask=columns < outputs)


@triton.jit(do_not_specialize=["first_tile"])
def widen_awq(
    qweight, qzeros, scales, slab, words, first_tile, width,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tile, k = tl.program_id(0), tl.program_id(1) * DEPTH
    wide = _tile(qweight, qzeros, scales, k, first_tile + tile, words, GROUP, DEPTH, COLUMNS)
    columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    tl.store(slab + (k + tl.arange(0, DEPTH))[:, None] * width + columns, wide, mask=columns < width)


def multiply(x: Tensor, weight: AwqWeight, bias: Tensor | None) -> Tensor:
    (count, inputs), outputs = x.shape, weight.scales.shape[1]
    group = inputs // len(weight.scales)
    depth = math.gcd(group, MAX_DEPTH)
    matrix = weight.qweight, weight.qzeros, weight.scales
    shape = {"GROUP": group, "DEPTH": depth, "COLUMNS": COLUMNS}
    result = x.new_empty(count, outputs)

    if count <= AWQ_FUSED_ROWS:
        tiles = triton.cdiv(inputs // depth, awq_splits(inputs, outputs))
        splits = triton.cdiv(inputs // depth, tiles)
        parts = x.new_empty((splits, count, outputs), dtype=torch.float32)
        fused_awq[triton.cdiv(count, ROWS), triton.cdiv(outputs, COLUMNS), splits](
            x, *matrix, parts, count, inputs, outputs // 8, tiles, **shape, ROWS=ROWS, num_warps=4, num_stages=4
        )
        sum_parts[count, triton.cdiv(outputs, 256)](
            parts, bias, result, outputs, splits, SPLITS=AWQ_MAX_SPLITS, WIDTH=256
        )
        return result

    width = awq_slab_columns(inputs, outputs, x.itemsize)
    slab = x.new_empty(inputs, width)
    for start in range(0, outputs, width):
        end = min(start + width, outputs)
        widen_awq[triton.cdiv(end - start, COLUMNS), inputs // depth](
            *matrix, slab, outputs // 8, start // COLUMNS, width, **shape, num_warps=4
        )
        torch.mm(x, slab[:, : end - start], out=result[:, start:end])
    return result if bias is None else result.add_(bias)
