# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Multiplication by a quantized matrix of any format, through the function that loads its tiles.

Few rows are bound by reading the weight, so it is unpacked in registers. Many rows are bound by arithmetic,
so a slab of it at a time is widened for cuBLAS.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.scratch import FUSED_ROWS, MATMUL_SPLITS, fused_tiling, slab_columns
from baton.kernels.interface import Tiles

MIN_DEPTH, MAX_DEPTH = 16, 128
"""A tile's inputs lie in one group, and tensor cores want at least 16 of them."""

SLAB_DEPTH, SLAB_COLUMNS = 64, 128


@triton.jit(do_not_specialize=["count", "depth"])
def fused_matmul(
    x, values, zeros, scales, parts, count, depth, LOAD: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each program multiplies `depth` tiles of inputs, and leaves its part of the sum in `parts`.

    The weight is the left operand, where a tensor core is widest. Scales apply to a tile's sums, not to its weights.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[None, :]
    tile, split = tl.program_id(1), tl.program_id(2)
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in tl.range(split * depth, tl.minimum((split + 1) * depth, INPUTS // DEPTH), num_stages=3):
        k = step * DEPTH
        right = tl.load(x + rows * INPUTS + k + tl.arange(0, DEPTH)[:, None], mask=rows < count, other=0.0)
        levels, scale = LOAD(values, zeros, scales, k, tile, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, right.dtype)
        total += tl.dot(tl.trans(levels), right, input_precision="ieee") * scale[:, None]
    columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    real = (rows < count) & (columns < OUTPUTS)
    tl.store(parts + (split * count + rows) * OUTPUTS + columns, total, mask=real)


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
def widen_slab(
    values, zeros, scales, slab, first_tile, width, LOAD: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tile, k = tl.program_id(0), tl.program_id(1) * DEPTH
    levels, scale = LOAD(
        values, zeros, scales, k, first_tile + tile, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, tl.float32
    )
    wide = levels * scale[None, :]
    columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    tl.store(slab + (k + tl.arange(0, DEPTH))[:, None] * width + columns, wide, mask=columns < width)


def multiply(x: Tensor, weight: Tiles, outputs: int, bias: Tensor | None) -> Tensor:
    count, inputs = x.shape
    tensors = weight.values, weight.zeros, weight.scales
    layout = {"LOAD": weight.load, "INPUTS": inputs, "OUTPUTS": outputs, "GROUP": weight.group}
    result = x.new_empty(count, outputs)

    if count <= FUSED_ROWS:
        rows, columns, splits = fused_tiling(count, inputs, outputs)
        depth = math.gcd(inputs, weight.group, MAX_DEPTH if x.itemsize == 2 else 32)  # float32 has no tensor cores
        tiles = triton.cdiv(inputs // depth, splits)
        splits = triton.cdiv(inputs // depth, tiles)
        parts = x.new_empty((splits, count, outputs), dtype=torch.float32)
        fused_matmul[triton.cdiv(count, rows), triton.cdiv(outputs, columns), splits](
            x, *tensors, parts, count, tiles, **layout, ROWS=rows, DEPTH=depth, COLUMNS=columns
        )
        sum_parts[count, triton.cdiv(outputs, 256)](
            parts, bias, result, outputs, splits, SPLITS=MATMUL_SPLITS, WIDTH=256
        )
        return result

    width, depth = slab_columns(inputs, outputs, x.itemsize), math.gcd(inputs, weight.group, SLAB_DEPTH)
    slab = x.new_empty(inputs, width)
    for start in range(0, outputs, width):
        end = min(start + width, outputs)
        widen_slab[triton.cdiv(end - start, SLAB_COLUMNS), inputs // depth](
            *tensors, slab, start // SLAB_COLUMNS, width, **layout, DEPTH=depth, COLUMNS=SLAB_COLUMNS
        )
        torch.mm(x, slab[:, : end - start], out=result[:, start:end])
    return result if bias is None else result.add_(bias)
