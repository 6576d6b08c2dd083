"""Quantized weights on the native kernels, under both arithmetics."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from baton.common.checkpoints.formats.fp8 import Fp8
from baton.kernels.arithmetic import BLOCK
from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.gate import Gate
from baton.kernels.quantized.awq import AwqWeight
from baton.kernels.quantized.fp8 import Fp8Weight
from baton.kernels.reference.kernels import ReferenceKernels
from baton.kernels.routing import Routing
from benchmarks.harness import synthetic
from benchmarks.harness.synthetic import RandomExperts
from tests.support.native import every_isa, needs_native, quiet_torch, random_awq, same_bits

pytestmark = [needs_native, every_isa]


def bfloat16_awq(inputs, outputs):
    weight = random_awq(inputs, outputs, 48)
    return replace(weight, scales=weight.scales.bfloat16())


def signed_nvfp4(inputs, outputs):
    weight = synthetic.nvfp4(inputs, outputs)
    signs = torch.randint(0, 2, weight.group_scales.shape, dtype=torch.uint8) << 7
    return replace(weight, group_scales=(weight.group_scales.view(torch.uint8) | signs).view(torch.float8_e4m3fn))


FORMATS = {
    "awq-32": partial(synthetic.awq, group=32),
    "awq-48-bfloat16": bfloat16_awq,
    "awq-by-output": lambda inputs, outputs: synthetic.awq(inputs, outputs, inputs),
    "fp8-64": partial(synthetic.fp8, group=64),
    "fp8-256": partial(synthetic.fp8, group=256),
    "int8-32": partial(synthetic.int8, group=32),
    "int8-by-output": lambda inputs, outputs: synthetic.int8(inputs, outputs, inputs),
    "mxfp4": synthetic.mxfp4,
    "nvfp4": signed_nvfp4,
}
every_format = pytest.mark.parametrize("make", FORMATS.values(), ids=FORMATS)
both_fp4 = pytest.mark.parametrize("make", [synthetic.mxfp4, signed_nvfp4])
both_arithmetics = pytest.mark.parametrize("arithmetic", ["int16", "float32"])


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


@pytest.fixture
def kernels(isa):
    return NativeKernels(1, isa=isa, arithmetic="int16")


@every_format
def test_integer_products_are_as_near_to_float64_as_those_of_16_bit_weights(kernels, make):
    for inputs, outputs in ((96, 8), (288, 72)):
        weight, x, bias = make(inputs, outputs), torch.randn(9, inputs), torch.randn(outputs) / 100
        x[::2, 5] *= 1000
        exact = weight.dequantize().double()
        error = kernels.linear(x, kernels.pack(weight, bias)) - (x.double() @ exact.T + bias)
        assert (error.abs() <= 1e-4 * torch.outer(x.norm(dim=1), exact.norm(dim=1))).all()


@every_format
@both_arithmetics
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, make, arithmetic):
    weight, x, bias = make(288, 40), torch.randn(150, 288), torch.randn(40)
    alone, team = (NativeKernels(threads, isa=isa, arithmetic=arithmetic) for threads in (1, 2))
    packed = alone.pack(weight, bias, gate=Gate.SILU)
    expected = team.linear(x, packed)
    for rows in (*range(1, 14), 25):
        assert same_bits(alone.linear(x[-rows:], packed), expected[-rows:]), rows


@both_fp4
def test_fp4_in_float32_has_the_bits_of_its_dequantized_groups(isa, make):
    kernels = NativeKernels(1, isa=isa)
    for inputs, outputs in ((32, 1), (288, 37)):
        weight, bias, x = make(inputs, outputs), torch.randn(outputs), torch.randn(5, inputs)
        groups = replace(weight, output_scales=torch.ones(outputs)).dequantize()
        expected = kernels.linear(x, kernels.pack(groups)) * weight.output_scales + bias
        assert same_bits(kernels.linear(x, kernels.pack(weight, bias)), expected)


@both_arithmetics
def test_an_int8_embedding_gives_its_dequantized_rows(isa, arithmetic):
    kernels, table = NativeKernels(1, isa=isa, arithmetic=arithmetic), synthetic.int8(144, 37, 16)
    tokens = torch.randperm(37)
    assert same_bits(kernels.embed(kernels.pack(table), tokens), table.dequantize()[tokens])


def test_fp8_holds_the_same_integers_as_float16(kernels):
    """Every finite FP8 number, in blocks whose largest number runs from the least subnormal to 448."""
    limits = torch.arange(2, 128).repeat_interleave(2)[:, None]
    magnitudes = (torch.rand(len(limits), BLOCK) * limits).byte()
    magnitudes[::2, 1:] //= 2  # the first stands out, so that the integers reach their largest
    values = (magnitudes | torch.randint_like(magnitudes, 2) << 7).view(torch.float8_e4m3fn)
    weight, x = Fp8Weight(values, torch.ones(1, len(values)), BLOCK), torch.eye(BLOCK)
    assert same_bits(kernels.linear(x, kernels.pack(weight)), kernels.linear(x, kernels.pack(values.half())))


def test_no_sum_overflows_at_the_largest_levels(kernels):
    ones, fp4 = torch.ones(1, 16), [make(BLOCK, 16) for make in (synthetic.mxfp4, synthetic.nvfp4)]
    weights = [
        AwqWeight(torch.full((BLOCK, 2), -1).int(), torch.zeros(1, 2).int(), ones.half()),
        AwqWeight(torch.zeros(BLOCK, 2).int(), torch.full((1, 2), -1).int(), ones.half()),
        Fp8Weight(torch.full((16, BLOCK), 448.0).to(torch.float8_e4m3fn), ones, BLOCK),
        *(replace(weight, values=torch.full_like(weight.values, 0x77)) for weight in fp4),
    ]
    x = (torch.arange(BLOCK) < torch.tensor([4, 16, 32, BLOCK])[:, None]).float()
    for weight in weights:
        exact = x @ weight.dequantize().T
        torch.testing.assert_close(kernels.linear(x, kernels.pack(weight)), exact, atol=0, rtol=2e-4)


@both_arithmetics
def test_a_nan_in_a_weight_or_a_scale_reaches_its_output_alone(isa, arithmetic):
    kernels = NativeKernels(1, isa=isa, arithmetic=arithmetic)
    fp8, mxfp4, nvfp4 = synthetic.fp8(64, 40, 32), synthetic.mxfp4(64, 40), synthetic.nvfp4(64, 40)
    for weight, poisoned in ((fp8, fp8.values), (mxfp4, mxfp4.group_scales), (nvfp4, nvfp4.group_scales)):
        poisoned.view(torch.uint8)[[3, 21], [-1, 0]] = 0xFF
        result = kernels.linear(torch.ones(1, 64), kernels.pack(weight))
        assert result[0].isnan().nonzero().flatten().tolist() == [3, 21]


@pytest.mark.parametrize("name", ["awq-32", "awq-48-bfloat16", "int8-32"])
@both_arithmetics
def test_an_infinite_scale_is_not_hidden(isa, arithmetic, name):
    """Rounding gives one to a group that holds an infinite weight, with zeros for its values."""
    kernels, weight = NativeKernels(1, isa=isa, arithmetic=arithmetic), FORMATS[name](96, 40)
    weight.scales[0, 3], weight.scales[-1, 21] = torch.inf, -torch.inf
    result = kernels.linear(torch.ones(1, 96), kernels.pack(weight))
    assert result[0].isnan().nonzero().flatten().tolist() == [3, 21]


@every_format
@both_arithmetics
def test_experts_with_biases_match_the_reference(isa, make, arithmetic):
    mixture, x = RandomExperts(4, 96, 96, make, gate=Gate.CLAMPED_SILU, extras=True), torch.randn(7, 96)
    actual, expected = (
        each.experts(x, mixture.pack(each), Routing(2))
        for each in (NativeKernels(1, isa=isa, arithmetic=arithmetic), ReferenceKernels())
    )
    torch.testing.assert_close(actual, expected, atol=3e-4 * expected.abs().max(), rtol=0)


def test_experts_of_two_arithmetics_are_refused(kernels):
    mixture = RandomExperts(2, 32, 32, synthetic.mxfp4)
    mixture.down[1] = mixture.down[1].dequantize()
    with pytest.raises(ValueError, match="cannot be mixed"):
        mixture.pack(kernels)


@both_arithmetics
def test_four_bits_take_what_the_checkpoint_stores(isa, arithmetic):
    kernels = NativeKernels(1, isa=isa, arithmetic=arithmetic)
    for weight in (synthetic.awq(576, 64, 64), synthetic.mxfp4(576, 64), synthetic.nvfp4(576, 64)):
        assert kernels.pack(weight).nbytes == weight.nbytes


@pytest.mark.parametrize(("arithmetic", "packed_dtype"), [("int16", "int12"), ("float32", "bfloat16")])
def test_fp8_takes_what_the_plan_counts(isa, arithmetic, packed_dtype):
    kernels = NativeKernels(1, isa=isa, arithmetic=arithmetic)
    for block, group in ((None, 576), ((128, 128), 128), ((1, 32), 32)):
        assert kernels.pack(synthetic.fp8(576, 64, group)).nbytes == Fp8(block).nbytes(64, 576, packed_dtype)
