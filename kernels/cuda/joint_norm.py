# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""An RMSNorm over all the heads of the queries together, and another over those of the keys, in two halves."""

import torch
import triton
import triton.language as tl
from torch import Tensor

WIDTH = 1024


@triton.jit
def _sum_squares(start, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    sums = tl.zeros((WIDTH,), tl.float32)
    for first in range(0, SIZE, WIDTH):
        features = first + tl.arange(0, WIDTH)
        x = tl.load(start + features, mask=features < SIZE, other=0.0).to(tl.float32)
        sums += x * x
    return tl.sum(sums)


@triton.jit
def mean_squares(
    qkv, squares,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr, RANKS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    queries = qkv + row * FEATURES
    tl.store(squares + 2 * row, _sum_squares(queries, QUERIES, WIDTH) / (QUERIES * RANKS))
    tl.store(squares + 2 * row + 1, _sum_squares(queries + QUERIES, KEYS, WIDTH) / (KEYS * RANKS))


@triton.jit
def divide_by_roots(
    qkv, q_norm, k_norm, squares, eps,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real, is_key = features < QUERIES + KEYS, features >= QUERIES
    query_gain = tl.load(q_norm + features, mask=features < QUERIES, other=0.0)
    key_gain = tl.load(k_norm + features - QUERIES, mask=real & is_key, other=0.0)
    mean = tl.where(is_key, tl.load(squares + 2 * row + 1), tl.load(squares + 2 * row))
    at = qkv + row * FEATURES + features
    x = tl.load(at, mask=real, other=0.0).to(tl.float32)
    tl.store(at, x * tl.rsqrt(mean + eps) * tl.where(is_key, key_gain, query_gain), mask=real)


def joint_squares(qkv: Tensor, norms: tuple[Tensor, Tensor], ranks: int) -> Tensor:
    (count, features), (queries, keys) = qkv.shape, map(len, norms)
    squares = qkv.new_empty((count, 2), dtype=torch.float32)
    mean_squares[(count,)](qkv, squares, QUERIES=queries, KEYS=keys, FEATURES=features, RANKS=ranks, WIDTH=WIDTH)
    return squares


def joint_norm(qkv: Tensor, norms: tuple[Tensor, Tensor], squares: Tensor, eps: float) -> Tensor:
    (count, features), (queries, keys) = qkv.shape, map(len, norms)
    divide_by_roots[count, triton.cdiv(queries + keys, WIDTH)](
        qkv, *norms, squares, eps, QUERIES=queries, KEYS=keys, FEATURES=features, WIDTH=WIDTH
    )
    return qkv
