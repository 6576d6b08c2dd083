# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Multiplication by a quantized matrix of any format, through the function that loads its tiles.

Few rows are bound by reading the weight, so it is unpacked in registers, and its inputs are divided among programs.
Many rows are bound by arithmetic, so a slab of it at a time is widened for cuBLAS.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.matmul import Rows, depth_of, multiply_tile
from baton.kernels.cuda.scratch import FUSED_COLUMNS, MATMUL_SPLITS, fused_tiling, slab_columns
from baton.kernels.interface import Tiles

MIN_DEPTH, MAX_DEPTH = 16, 128
"""A tile's inputs lie in one group, and tensor cores want at least 16 of them."""

SLAB_DEPTH, SLAB_COLUMNS = 64, 128


@triton.jit(do_not_specialize=["count", "steps"])
def fused_matmul(
    x, x_scales, values, zeros, scales, parts, count, steps,
    LOAD: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each program takes that many `steps` of the sum, and leaves its part of it in `parts`."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[None, :]
    tile, split = tl.program_id(1), tl.program_id(2)
    end = tl.minimum((split + 1) * steps, (INPUTS + DEPTH - 1) // DEPTH)
    total = multiply_tile(
        x, x_scales, rows, rows < count, values, zeros, scales, tile, split * steps, end,
        LOAD, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, STAGES,
    )  # fmt: skip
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


@triton.jit(do_not_specialize=["tokens"])
def widen_rows(
    tokens, values, zeros, scales, result,
    LOAD: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH
    levels, scale = LOAD(values, zeros, scales, k, tl.load(tokens + row), INPUTS, OUTPUTS, GROUP, DEPTH, 1, tl.float32)
    tl.store(result + row * INPUTS + k + tl.arange(0, DEPTH)[:, None], levels * scale[None, :])


def _layout(weight: Tiles, inputs: int, outputs: int) -> dict[str, object]:
    return {"LOAD": weight.load, "INPUTS": inputs, "OUTPUTS": outputs, "GROUP": weight.group}


def multiply_few(x: Rows, weight: Tiles, outputs: int, bias: Tensor | None) -> Tensor:
    """For up to FUSED_ROWS rows."""
    count, inputs = x.values.shape
    rows, splits = fused_tiling(count, inputs, outputs)
    if x.scales is None:
        deepest = MAX_DEPTH if x.dtype.itemsize == 2 else 32  # float32 has no tensor cores
        depth = math.gcd(inputs, weight.group, deepest)
    else:
        depth = depth_of(x, weight)
    steps = triton.cdiv(inputs, depth * splits)
    splits = triton.cdiv(inputs, depth * steps)
    parts = x.values.new_empty((splits, count, outputs), dtype=torch.float32)
    fused_matmul[triton.cdiv(count, rows), triton.cdiv(outputs, FUSED_COLUMNS), splits](
        x.values, x.scales, weight.values, weight.zeros, weight.scales, parts, count, steps,
        **_layout(weight, inputs, outputs), ROWS=rows, DEPTH=depth, COLUMNS=FUSED_COLUMNS, STAGES=3,
    )  # fmt: skip
    result = parts.new_empty((count, outputs), dtype=x.dtype)
    sum_parts[count, triton.cdiv(outputs, 256)](parts, bias, result, outputs, splits, SPLITS=MATMUL_SPLITS, WIDTH=256)
    return result


def multiply_widened(x: Tensor, weight: Tiles, outputs: int, bias: Tensor | None) -> Tensor:
    count, inputs = x.shape
    width, depth = slab_columns(inputs, outputs, x.itemsize), math.gcd(inputs, weight.group, SLAB_DEPTH)
    result, slab = x.new_empty(count, outputs), x.new_empty(inputs, width)
    for start in range(0, outputs, width):
        end = min(start + width, outputs)
        widen_slab[triton.cdiv(end - start, SLAB_COLUMNS), inputs // depth](
            weight.values, weight.zeros, weight.scales, slab, start // SLAB_COLUMNS, width,
            **_layout(weight, inputs, outputs), DEPTH=depth, COLUMNS=SLAB_COLUMNS,
        )  # fmt: skip
        torch.mm(x, slab[:, : end - start], out=result[:, start:end])
    return result if bias is None else result.add_(bias)


def embed(tokens: Tensor, table: Tiles, inputs: int, outputs: int, dtype: torch.dtype) -> Tensor:
    result, depth = tokens.new_empty((len(tokens), inputs), dtype=dtype), math.gcd(inputs, table.group, MAX_DEPTH)
    widen_rows[len(tokens), inputs // depth](
        tokens.contiguous(), table.values, table.zeros, table.scales, result,
        **_layout(table, inputs, outputs), DEPTH=depth, num_warps=1,
    )  # fmt: skip
    return result
