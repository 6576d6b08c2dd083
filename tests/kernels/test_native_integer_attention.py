"""Attention over KV that is kept as 16-bit integers."""

import pytest
import torch

from baton.kernels.cpu.kernels import NativeKernels
from tests.kernels.test_native_attention import exact_attention
from tests.support.native import (
    batch_of,
    every_isa,
    model_config,
    needs_native,
    poisoned_pool,
    quiet_torch,
    shuffled_tables,
)

pytestmark = [needs_native, every_isa]


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


def attend(isa, queries, kv, *, page=16, window=0):
    """`queries` are those of the last tokens of `kv`, which is [2, tokens, KV heads, head size]."""
    kernels, (_, length, kv_heads, size) = NativeKernels(2, isa=isa), kv.shape
    shape = model_config(queries.shape[1] // size, kv_heads, size)
    pool = poisoned_pool(kernels, shape, tokens=length, page=page, dtype=torch.int16)
    (table,) = shuffled_tables(pool, [length])
    qkv = torch.cat([torch.zeros(length, queries.shape[1]), *kv.flatten(2)], dim=1)
    kernels.rope_write(qkv, None, pool, 1, batch_of(pool, [(table, 0, length)]))
    return kernels.attention(queries, window, pool, 1, batch_of(pool, [(table, length - len(queries), length)]))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page", "window"),
    [(9, 3, 64, 16, 0), (2, 2, 16, 1, 0), (7, 1, 48, 5, 1), (4, 2, 96, 8, 7), (1, 1, 256, 48, 270)],
)
def test_it_matches_float64_with_nan_in_every_unused_slot(isa, heads, kv_heads, size, page, window):
    for count, length in ((19, 19), (1, 257), (41, 531), (1, 1)):
        queries, kv = 2 * torch.randn(count, heads * size), torch.randn(2, length, kv_heads, size)
        result = attend(isa, queries, kv, page=page, window=window)
        torch.testing.assert_close(result, exact_attention(queries, kv, window), atol=2e-3, rtol=0)


@pytest.mark.parametrize("size", [16, 64, 256, 512])
def test_no_score_overflows_when_a_query_is_parallel_to_a_key(isa, size):
    """The last key then takes all the weight. If its score wrapped around, it would take none."""
    for length in torch.linspace(1, 2, 24):  # some come just below the limit on a key's norm
        kv = torch.randn(2, 5, 1, size)
        kv[0, -1] = kv[0, -1].sign() * length
        result = attend(isa, 100 * kv[0, -1], kv)
        torch.testing.assert_close(result, kv[1, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("value", [1.0, -1.0, 1e30, 1e-25])
def test_no_output_overflows_when_a_whole_span_holds_the_largest_value(isa, value):
    kv = torch.stack([torch.zeros(512, 1, 16), torch.full((512, 1, 16), value)])
    torch.testing.assert_close(attend(isa, torch.zeros(512, 16), kv), kv[1, :, 0], atol=0, rtol=1.1e-3)


def test_outliers_in_one_token_cost_the_others_no_precision(isa):
    queries, kv = torch.randn(40, 64), torch.randn(2, 300, 1, 64)
    queries[:, 3], kv[0, :, 0, 3] = 1, 0
    kv[0, 7, 0, 3], kv[1, 7] = -1e6, 1e9  # no query attends to this token
    kv[1, -1] *= 1e9  # and only the last one to this
    result, expected = attend(isa, queries, kv), exact_attention(queries, kv, 0)
    torch.testing.assert_close(result[:-1], expected[:-1], atol=3e-4, rtol=0)


@pytest.mark.parametrize("plane", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize(("window", "poison"), [(0, torch.nan), (3, torch.inf), (21, -torch.inf)])
def test_what_is_not_finite_reaches_exactly_the_queries_that_may_see_it(isa, plane, window, poison):
    for position in (0, 9, 255, 256):
        kv = torch.randn(2, 300, 1, 32)
        kv[plane, position, 0, 5] = poison
        tainted = attend(isa, torch.randn(300, 32), kv, window=window).isnan().any(dim=1).nonzero().flatten().tolist()
        assert tainted == list(range(position, min(300, position + (window or 300))))


@pytest.mark.parametrize("page", [1, 7, 16])
def test_gather_returns_what_scatter_stored_and_nothing_else_changes(isa, page):
    kernels = NativeKernels(1, isa=isa)
    pool = poisoned_pool(kernels, model_config(4, 4, 32), tokens=128, page=page, dtype=torch.int16)
    slots, kv = torch.randperm(128)[:70], torch.randint(0, 1 << 15, (1, 2, 70, 3, 32), dtype=torch.int16)
    kernels.scatter(pool, (1, 2), (1, 4), slots, kv)
    assert torch.equal(kernels.gather(pool, (1, 2), (1, 4), slots), kv)
    assert (pool.keys != -1).sum() + (pool.values != -1).sum() == kv.numel()
