# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Multiplication by a matrix of any format, in which a row's result depends on that row alone.

One program adds up all the inputs of its outputs, in rising order, and in steps whose size depends only on the weight.
The tile of rows and outputs changes with the batch, which changes no sum.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Tiles


class Rows(NamedTuple):
    """What a matrix multiplies: activations as they are, or rounded to FP8."""

    dtype: torch.dtype  # of the result
    values: Tensor
    scales: Tensor | None = None  # with FP8: float32 [rows, the weight's groups]


class Tiling(NamedTuple):
    """Every tiling has 16 outputs for each warp, so that all of them use the same kind of tensor-core instruction."""

    most_rows: float  # of a batch that takes this tiling
    rows: int
    columns: int
    stages: int


TILINGS = (Tiling(16, 16, 64, 8), Tiling(128, 64, 64, 5), Tiling(math.inf, 128, 128, 3))
"""Few rows make few programs, and each of those must load far ahead to use the card's bandwidth."""

FP8_TILINGS = (*TILINGS[:2], Tiling(1024, 128, 128, 3), Tiling(math.inf, 256, 128, 3))
"""Where one scale covers all the inputs, no registers hold a group's sums, and the tile can be twice as large."""

DEPTH_BYTES = 128


@triton.jit
def load_dense_tile(
    values, zeros, scales, k, tile, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """As `Tiles` describes it."""
    inputs = (k + tl.arange(0, DEPTH))[:, None]
    outputs = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = (inputs < INPUTS) & (outputs < OUTPUTS)
    weights = tl.load(values + outputs.to(tl.int64) * INPUTS + inputs, mask=real, other=0.0)
    return weights.to(DTYPE), tl.full((COLUMNS,), 1.0, tl.float32)


@triton.jit
def multiply_tile(
    x, x_scales, rows, real, values, zeros, scales, tile, first, end,
    LOAD: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """float32 [COLUMNS, rows]: the steps `first` to `end` of the sum, for the [1, rows] numbers of rows of `x`.

    The weight is the left operand, where a tensor core is widest. Scales apply to a step's sums, not to its weights.
    """
    SCALED_LAST: tl.constexpr = x_scales is not None and GROUP >= INPUTS
    total = tl.zeros((COLUMNS, rows.shape[1]), tl.float32)
    for step in tl.range(first, end, num_stages=STAGES):
        k = step * DEPTH
        inputs = (k + tl.arange(0, DEPTH))[:, None]
        held = real if INPUTS % DEPTH == 0 else real & (inputs < INPUTS)
        right = tl.load(x + rows * INPUTS + inputs, mask=held, other=0.0)
        levels, scale = LOAD(values, zeros, scales, k, tile, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, right.dtype)
        if scales is None or SCALED_LAST:
            total = tl.dot(tl.trans(levels), right, total, input_precision="ieee")
        else:
            sums = tl.dot(tl.trans(levels), right, input_precision="ieee")
            if x_scales is not None:
                sums *= tl.load(x_scales + rows * ((INPUTS + GROUP - 1) // GROUP) + k // GROUP, mask=real, other=0.0)
            total = tl.fma(sums, scale[:, None], total)
    if SCALED_LAST:
        _, whole = LOAD(values, zeros, scales, 0, tile, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, x.dtype.element_ty)
        total = total * tl.load(x_scales + rows, mask=real, other=0.0) * whole[:, None]
    return total


@triton.jit(do_not_specialize=["count"])
def whole_matmul(
    x, x_scales, values, zeros, scales, bias, result, count,
    LOAD: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    tile = tl.program_id(1)
    total = multiply_tile(
        x, x_scales, rows, rows < count, values, zeros, scales, tile, 0, (INPUTS + DEPTH - 1) // DEPTH,
        LOAD, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, STAGES,
    )  # fmt: skip
    columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < OUTPUTS, other=0.0).to(tl.float32)
    tl.store(result + rows * OUTPUTS + columns, total, mask=(rows < count) & (columns < OUTPUTS))


def _has_one_fp8_scale(x: Rows) -> bool:
    return x.scales is not None and x.scales.shape[1] == 1


def depth_of(x: Rows, weight: Tiles) -> int:
    """The inputs of one step of the sum. They lie in one group."""
    if _has_one_fp8_scale(x):
        return DEPTH_BYTES
    widest = max(x.values.itemsize, weight.values.itemsize if weight.scales is None else 0)
    return math.gcd(weight.group, DEPTH_BYTES // widest)


def tilings_of(x: Rows) -> tuple[Tiling, ...]:
    return FP8_TILINGS if _has_one_fp8_scale(x) else TILINGS


def multiply(x: Rows, weight: Tiles, outputs: int, bias: Tensor | None, tiling: Tiling | None = None) -> Tensor:
    count, inputs = x.values.shape
    tiling = tiling or next(each for each in tilings_of(x) if count <= each.most_rows)
    result = x.values.new_empty((count, outputs), dtype=x.dtype)
    whole_matmul[triton.cdiv(count, tiling.rows), triton.cdiv(outputs, tiling.columns)](
        x.values, x.scales, weight.values, weight.zeros, weight.scales, bias, result, count,
        LOAD=weight.load, INPUTS=inputs, OUTPUTS=outputs, GROUP=weight.group, ROWS=tiling.rows,
        DEPTH=depth_of(x, weight), COLUMNS=tiling.columns, STAGES=tiling.stages, num_warps=tiling.columns // 16,
    )  # fmt: skip
    return result
