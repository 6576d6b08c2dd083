import dataclasses
import itertools

import pytest
import torch
from torch.nn.functional import silu

from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.gate import Gate
from benchmarks.harness import synthetic
from tests.support.native import DTYPES, every_isa, needs_native, quiet_torch, random_awq, same_bits

pytestmark = [needs_native, every_isa]


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


def dequantized(weight):
    def nibbles(words):
        return torch.stack([words >> 4 * place & 15 for place in (0, 4, 1, 5, 2, 6, 3, 7)], dim=-1).flatten(1)

    group = len(weight.qweight) // len(weight.scales)
    zeros, scales = (t.repeat_interleave(group, dim=0) for t in (nibbles(weight.qzeros), weight.scales.float()))
    return ((nibbles(weight.qweight) - zeros) * scales).T


def gelu_tanh(x):
    """torch's own form subtracts from 1, which loses the far tail."""
    return x * torch.sigmoid(2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))


def assert_near(actual, exact):
    torch.testing.assert_close(actual, exact.float(), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_and_swiglu_match_float64_at_ragged_shapes(isa, dtype):
    kernels = NativeKernels(2, isa=isa)
    for rows, (inputs, outputs), biased in itertools.product(
        (0, 1, 7, 70), ((1, 2), (37, 34), (64, 96), (300, 202)), (False, True)
    ):
        weight, x = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(rows, inputs)
        bias = torch.randn(outputs).to(dtype) if biased else None
        exact = x.double() @ weight.double().T + (bias.double() if biased else 0)
        gate, up = exact.chunk(2, dim=1)
        assert_near(kernels.linear(x, kernels.pack(weight, bias)), exact)
        assert_near(kernels.linear(x, kernels.pack(weight, bias, gate=Gate.SILU)), silu(gate) * up)


@pytest.mark.parametrize("weight_scale", [1e-6, 1.0, 1e6])
def test_the_error_stays_small_at_any_magnitude_and_beside_outliers(isa, weight_scale):
    kernels = NativeKernels(1, isa=isa)
    weight = torch.randn(64, 576) * torch.logspace(-0.5, 0.5, 64)[:, None] * weight_scale
    x = torch.randn(50, 576) * torch.logspace(-25, 25, 50)[:, None]
    x[::2, 8:10] *= 1000
    x[7] = 0
    error = kernels.linear(x, kernels.pack(weight)) - x.double() @ weight.double().T
    norms = weight.double().norm(dim=1)
    assert (error.abs() <= 3e-6 * torch.outer(x.double().norm(dim=1), norms)).all()


def test_an_infinite_weight_reaches_its_own_column_and_no_other(isa):
    kernels = NativeKernels(1, isa=isa)
    weight, x = torch.randn(40, 20) / 1000, torch.randn(3, 20)
    weight[5, 0] = torch.inf
    result, others = kernels.linear(x, kernels.pack(weight)), torch.arange(40) != 5
    assert not result[:, 5].isfinite().any()
    torch.testing.assert_close(result[:, others], x @ weight[others].T, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize(("gate", "function"), [(Gate.SILU, silu), (Gate.GELU_TANH, gelu_tanh)])
def test_a_gate_is_accurate_far_from_zero(isa, gate, function):
    kernels = NativeKernels(1, isa=isa)
    x = torch.cat([torch.linspace(-200, 200, 4001), torch.tensor([-1e15, 1e15])])[:, None]
    result = kernels.linear(x, kernels.pack(torch.tensor([[1.0], [0.0]]), torch.tensor([0.0, 1.0]), gate=gate))
    torch.testing.assert_close(result, function(x.double()).float(), atol=1e-20, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, dtype, gate):
    weight = torch.randn(208, 96).to(dtype)
    x, bias, expected = torch.randn(140, 96), torch.randn(208), None
    for threads in (1, 3):
        kernels = NativeKernels(threads, isa=isa)
        packed = kernels.pack(weight, bias, gate=gate)
        for rows in (140, 65, *range(1, 14)):
            result = torch.cat([kernels.linear(part, packed) for part in x.split(rows)])
            expected = result if expected is None else expected
            assert same_bits(result, expected), (threads, rows)


@pytest.mark.parametrize("group", [32, 64, 128, 384])
@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_awq_has_the_bits_of_its_dequantized_weights(isa, group, gate, dtype):
    kernels = NativeKernels(2, isa=isa)
    weight, bias, x = random_awq(384, 72, group), torch.randn(72), torch.randn(11, 384)
    weight = dataclasses.replace(weight, scales=weight.scales.to(dtype))
    expected = kernels.linear(x, kernels.pack(dequantized(weight), bias, gate=gate))
    assert same_bits(kernels.linear(x, kernels.pack(weight, bias, gate=gate)), expected)


@pytest.mark.parametrize("group", [32, 128, 336])
@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
def test_fp8_has_the_bits_of_its_dequantized_weights(isa, group, gate):
    kernels = NativeKernels(2, isa=isa)
    weight, bias, x = synthetic.fp8(336, 70, group), torch.randn(70), torch.randn(11, 336)
    expected = kernels.linear(x, kernels.pack(weight.dequantize(), bias, gate=gate))
    assert same_bits(kernels.linear(x, kernels.pack(weight, bias, gate=gate)), expected)


def test_fp8_that_the_panels_cannot_hold_is_refused(isa):
    kernels, weight = NativeKernels(1, isa=isa), synthetic.fp8(64, 40, 32)
    for wrong, cause in [
        (weight.values, "needs its scales"),
        (dataclasses.replace(weight, group=16), "FP8 scales as"),
        (dataclasses.replace(weight, scales=weight.scales + 256), "below 256"),
    ]:
        with pytest.raises(ValueError, match=cause):
            kernels.pack(wrong)


def test_weights_keep_their_width(isa):
    kernels = NativeKernels(1, isa=isa)
    dense = kernels.pack(torch.zeros(192, 576, dtype=torch.bfloat16))
    assert dense.nbytes == 2 * 192 * 576
    for group in (32, 64):
        assert len(kernels.pack(random_awq(576, 192, group)).memory) <= 0.3 * dense.nbytes
    assert len(kernels.pack(synthetic.fp8(576, 192, 128)).memory) <= 0.53 * dense.nbytes


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_returns_exact_rows(isa, dtype):
    kernels = NativeKernels(2, isa=isa)
    table, tokens = torch.randn(101, 37).to(dtype), torch.randperm(101)
    assert same_bits(kernels.embed(kernels.pack(table), tokens), table[tokens].float())


def test_every_float16_is_widened_exactly(isa):
    kernels = NativeKernels(1, isa=isa)
    table = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(256, 256)
    rows = kernels.embed(kernels.pack(table), torch.arange(256))
    torch.testing.assert_close(rows, table.float(), atol=0, rtol=0, equal_nan=True)


def test_a_nan_reaches_its_own_row_and_no_other(isa):
    kernels = NativeKernels(2, isa=isa)
    weight, x = torch.randn(66, 20).bfloat16(), torch.randn(9, 20)
    x[4, 19] = torch.nan
    for result in (
        kernels.linear(x, kernels.pack(weight)),
        kernels.linear(x, kernels.pack(weight, gate=Gate.SILU)),
        kernels.rms_norm(x, torch.ones(20), 1e-5),
    ):
        assert result[4].isnan().all()
        assert result.isnan().sum() == result.shape[1]


def test_rms_norm_adds_the_delta_in_place(isa):
    kernels = NativeKernels(2, isa=isa)
    for rows, size in ((1, 3), (5, 64), (300, 131)):
        hidden, delta, weight = torch.randn(rows, size), torch.randn(rows, size), torch.randn(size)
        total = hidden + delta
        result = kernels.rms_norm(hidden, weight, 1e-2, delta)
        assert same_bits(hidden, total)
        assert_near(result, torch.rms_norm(total.double(), [size], weight.double(), 1e-2))
