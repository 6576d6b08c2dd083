import dataclasses
import itertools

import pytest
import torch

from baton.kernels.cpu.kernels import NativeKernels
from benchmarks.harness import synthetic
from tests.support.native import (
    KV_DTYPES,
    batch_of,
    every_isa,
    ints,
    model_config,
    needs_native,
    poisoned_pool,
    quiet_torch,
    same_bits,
    shuffled_tables,
)

pytestmark = [needs_native, every_isa]


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


def exact_attention(queries, kv, window):
    """Of the last tokens of `kv`, which is [2, tokens, KV heads, head size]."""
    _, length, kv_heads, size = kv.shape
    q = queries.double().view(len(queries), kv_heads, -1, size)
    age = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
    scores = torch.einsum("qhgd,khd->hgqk", q, kv[0].double()) / size**0.5
    weights = scores.masked_fill((age < 0) | (age >= (window or length)), -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, kv[1].double()).flatten(1).float()


def fill(kernels, pool, table, kv):
    slots = batch_of(pool, [(table, 0, kv.shape[1])]).slots
    kernels.scatter(pool, (1, 2), (0, pool.kv_heads), slots, kv[None])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "page", "window", "dtype"),
    [
        (9, 3, 64, 16, 0, torch.float16),
        (2, 2, 16, 1, 0, torch.float32),
        (7, 1, 32, 5, 1, torch.bfloat16),
        (4, 2, 96, 8, 7, torch.float16),
        (4, 1, 128, 256, 270, torch.bfloat16),
        (1, 1, 256, 48, 40, torch.float32),
        (50, 1, 48, 100, 0, torch.float16),
        (32, 4, 48, 16, 0, torch.float32),
        (32, 4, 32, 16, 9, torch.float8_e4m3fn),
        (9, 3, 48, 16, 0, torch.float8_e4m3fn),
        (2, 1, 16, 5, 9, torch.float8_e4m3fn),
        (4, 2, 128, 32, 0, torch.float8_e5m2),
    ],
)
def test_attention_matches_float64_with_nan_in_every_unused_slot(isa, heads, kv_heads, head_size, page, window, dtype):
    kernels = NativeKernels(2, isa=isa)
    pool = poisoned_pool(kernels, model_config(heads, kv_heads, head_size), tokens=1400, page=page, dtype=dtype)
    ranges = [(0, 19), (256, 257), (490, 531), (0, 1)]
    tables = shuffled_tables(pool, [end for _, end in ranges])
    kvs = [torch.randn(2, end, kv_heads, head_size).to(dtype) for _, end in ranges]
    queries = [2 * torch.randn(end - start, heads * head_size) for start, end in ranges]
    for table, kv in zip(tables, kvs, strict=True):
        fill(kernels, pool, table, kv)
    batch = batch_of(pool, [(table, *bounds) for table, bounds in zip(tables, ranges, strict=True)])
    expected = torch.cat([exact_attention(q, kv, window) for q, kv in zip(queries, kvs, strict=True)])
    result = kernels.attention(torch.cat(queries), window, pool, 1, batch)
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("plane", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("window", [0, 3, 21])
def test_a_nan_reaches_exactly_the_queries_that_may_see_it(isa, plane, window):
    kernels = NativeKernels(2, isa=isa)
    pool = poisoned_pool(kernels, model_config(1, 1, 32))
    (table,) = shuffled_tables(pool, [300])
    for position in (0, 9, 255, 256):
        kv = torch.randn(2, 300, 1, 32).half()
        kv[plane, position, 0, 5] = torch.nan
        fill(kernels, pool, table, kv)
        result = kernels.attention(torch.randn(300, 32), window, pool, 1, batch_of(pool, [(table, 0, 300)]))
        tainted = result.isnan().any(dim=1).nonzero().flatten().tolist()
        assert tainted == list(range(position, min(300, position + (window or 300))))


def test_padding_writes_no_kv_and_attends_to_zeros(isa):
    kernels, shape = NativeKernels(2, isa=isa), model_config()
    pool = poisoned_pool(kernels, shape)
    batch = batch_of(pool, [([2], 0, 3), ([0], 0, 1)])
    batch = dataclasses.replace(
        batch, positions=ints([0, 1, 2, 0, 0]), slots=ints([32, 33, 34, -1, -1]), context_lengths=ints([3, 0])
    )
    queries = kernels.rope_write(torch.randn(5, 10 * 32), synthetic.rope_table(32), pool, 0, batch)
    result = kernels.attention(queries, 0, pool, 0, batch)
    assert pool.keys.isfinite().sum() == pool.values.isfinite().sum() == 3 * shape.kv_heads * shape.head_size
    assert result[:3].isfinite().all()
    assert result[:3].ne(0).all()
    assert result[3:].eq(0).all()


@pytest.mark.parametrize("dtype", KV_DTYPES[1:])
def test_stored_kv_rounds_to_nearest_even_saturates_and_keeps_nan(isa, dtype):
    kernels, shape = NativeKernels(1, isa=isa), model_config(1, 1, 256)
    pool = poisoned_pool(kernels, shape, dtype=dtype)
    values = torch.randn(64, 256) * 2.0 ** torch.randint(-28, 20, (64, 256))
    last_bit = 1 << 12 if dtype.itemsize == 2 else 1 << 19
    values[32:] = (values[32:].view(torch.int32) & -last_bit).view(torch.float32)  # many exact ties
    values[0, :6] = torch.tensor([torch.nan, 3.4e38, -3.4e38, 65520.0, 0.0, 2.0**-25])
    batch = batch_of(pool, [([0, 1, 2, 3], 0, 64)])
    kernels.rope_write(torch.cat([torch.zeros(64, 512), values], dim=1), None, pool, 0, batch)
    stored, most = kernels.gather(pool, (0, 1), (0, 1), batch.slots)[0, 1, :, 0], torch.finfo(dtype).max
    torch.testing.assert_close(
        stored.float(), values.clamp(-most, most).to(dtype).float(), atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", KV_DTYPES[3:])
def test_every_fp8_value_is_read_exactly(isa, dtype):
    kernels = NativeKernels(1, isa=isa)
    pool = poisoned_pool(kernels, model_config(1, 1, 256), dtype=dtype)
    kv = torch.stack([torch.zeros(256), torch.arange(256)]).byte().view(dtype).view(2, 1, 1, 256)
    fill(kernels, pool, [0], kv)
    result = kernels.attention(torch.zeros(1, 256), 0, pool, 1, batch_of(pool, [([0], 0, 1)]))
    torch.testing.assert_close(result, kv[1, 0].float(), atol=0, rtol=0, equal_nan=True)


def test_gather_returns_what_scatter_stored_and_nothing_else_changes(isa):
    kernels = NativeKernels(1, isa=isa)
    for dtype, page in itertools.product(KV_DTYPES, (1, 7, 16, 64)):
        pool = poisoned_pool(kernels, model_config(4, 4, 32), layers=4, tokens=128, page=page, dtype=dtype)
        slots, kv = torch.cat([torch.arange(60, 110), torch.randperm(60)[:20]]), torch.randn(2, 2, 70, 3, 32).to(dtype)
        kernels.scatter(pool, (1, 3), (1, 4), slots, kv)
        assert same_bits(kernels.gather(pool, (1, 3), (1, 4), slots), kv)
        assert same_bits(kernels.gather(pool, (2, 3), (2, 3), slots.flip(0)), kv[1:, :, :, 1:2].flip(2))
        assert pool.keys.float().isfinite().sum() + pool.values.float().isfinite().sum() == kv.numel()
