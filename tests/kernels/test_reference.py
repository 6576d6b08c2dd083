"""The reference against formulas that share no code with it. Whole models are compared in tests/common/models."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from baton.kernels import select
from baton.kernels.cpu import kernels as native
from baton.kernels.gate import Gate
from baton.kernels.interface import Batch
from baton.kernels.quantized.awq import AwqWeight
from baton.kernels.reference import kernels as reference

KERNELS = reference.ReferenceKernels()


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(reference, "SLICE", 512)
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def test_awq_is_read_as_autoawq_packs_it():
    packed = json.loads(Path(__file__).with_name("autoawq_packed.json").read_text())
    levels, zeros = (ints([[int(digit, 16) for digit in row] for row in packed[key]]) for key in ("levels", "zeros"))
    scales = torch.tensor(packed["scales"])
    expected = (levels - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
    weight = AwqWeight(ints(packed["qweight"]), ints(packed["qzeros"]), scales.half())
    assert torch.equal(weight.dequantize(), expected.T)
    assert torch.equal(KERNELS.linear(torch.eye(64), KERNELS.pack(weight)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_weight_keeps_its_width_and_multiplies_in_float32(dtype):
    weight, bias, x = torch.randn(44, 48).to(dtype), torch.randn(44), torch.randn(5, 48)
    packed = KERNELS.pack(weight, bias, gate=Gate.SILU)
    assert packed.nbytes == weight.nbytes + bias.nbytes
    gate, up = (x.double() @ weight.double().T + bias).chunk(2, 1)
    assert_close(KERNELS.linear(x, packed), (gate * gate.sigmoid() * up).float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("window", [0, 5])
def test_attention_sees_its_context_and_nothing_else(window):
    pool = KERNELS.new_pool(1, 8, 4, 2, 32, torch.float32)
    pool.keys.fill_(torch.nan)
    pool.values.fill_(torch.nan)
    table = [5, 1, 6, 3, 0]
    kv = torch.randn(1, 2, 14, 2, 32)
    KERNELS.scatter(pool, (0, 1), (0, 2), ints([table[at // 4] * 4 + at % 4 for at in range(14)]), kv)
    queries = torch.randn(12, 6 * 32)
    batch = Batch(ints([]), ints([]), ints([0, 11, 12]), ints([14, 0]), ints([[7] * 5, table]), ints([1, 0]), 11, 14)

    result = KERNELS.attention(queries, window, pool, 0, batch)

    distance = torch.arange(3, 14)[:, None] - torch.arange(14)
    heads = [part.transpose(0, 1) for part in (queries[:11].view(11, 6, 32), *kv[0])]
    seen = (distance >= 0) & (distance < (window or 14))
    expected = functional.scaled_dot_product_attention(*heads, attn_mask=seen, enable_gqa=True)
    assert_close(result[:11], expected.transpose(0, 1).flatten(1))
    assert not result[11].any()


def test_padding_writes_no_kv():
    pool = KERNELS.new_pool(1, 2, 4, 1, 32, torch.float16)
    pool.keys.zero_()
    pool.values.zero_()
    batch = Batch(ints([0, 0]), ints([2, -1]), ints([0, 1, 2]), ints([1, 0]), ints([[0]]), ints([0, 0]), 1, 1)
    KERNELS.rope_write(torch.randn(2, 96), torch.ones(1, 32), pool, 0, batch)
    for store in (pool.keys, pool.values):
        assert store.reshape(8, 32).any(1).nonzero().tolist() == [[2]]


@pytest.mark.parametrize(("built", "head_size", "reason"), [(False, 64, "compiler"), (True, 40, "head size, 40")])
def test_the_reference_takes_over_only_where_that_is_allowed(monkeypatch, built, head_size, reason):
    monkeypatch.setattr(native, "available", lambda: built)
    arguments = torch.device("cpu"), torch.bfloat16, {32, head_size}
    chosen = select.select_kernels("native", *arguments, threads=1, share=None, fall_back=True)
    assert (chosen.name, chosen.dtype) == ("reference", torch.float32)
    with pytest.raises(select.KernelsUnavailableError, match=reason):
        select.select_kernels("native", *arguments, threads=1, share=None)
