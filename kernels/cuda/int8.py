# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Tiles of a matrix of signed bytes, each of which is exact in bfloat16 and float16."""

import triton
import triton.language as tl


@triton.jit
def load_tile(
    values, zeros, scales, k, tile, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """As `Tiles` describes it. DEPTH divides the group, and so the inputs."""
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    if INPUTS * OUTPUTS >= 2**31:  # a large head
        columns = columns.to(tl.int64)
    real = columns < OUTPUTS
    stored = tl.load(values + columns[:, None] * INPUTS + k + tl.arange(0, DEPTH)[None, :], mask=real[:, None], other=0)
    scale = tl.load(scales + k // GROUP * OUTPUTS + columns, mask=real, other=0.0)
    return tl.trans(stored.to(tl.float32).to(DTYPE)), scale.to(tl.float32)
