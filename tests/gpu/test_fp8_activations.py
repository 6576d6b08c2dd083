"""Products on FP8 tensor cores, for the weights that were made for FP8 activations."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from baton.kernels.cuda.scratch import FUSED_ROWS
from baton.kernels.gate import Gate
from baton.kernels.interface import Fp8Activations
from baton.kernels.routing import Routing
from benchmarks.harness import synthetic
from tests.gpu.test_kernels import close, random, reference

pytestmark = pytest.mark.gpu

SCHEMES = {
    # inputs, group, and how activations are rounded
    "tokens": (208, 208, Fp8Activations()),
    "blocks": (320, 128, Fp8Activations()),
    "static": (144, 144, Fp8Activations(scale=0.005)),  # which clips some
    "microscaled": (96, 32, Fp8Activations(powers_of_two=True)),
}


@pytest.fixture
def kernels(kernels):
    if kernels.device.type == "cpu":
        if kernels.dtype != torch.float32:
            pytest.skip("once is enough for the interpreter")
        kernels.fp8_cores = True
    if not kernels.fp8_cores:
        pytest.skip("this card has no FP8 tensor cores")
    return kernels


def matrix(inputs, outputs, group, scheme):
    return replace(synthetic.fp8(inputs, outputs, group), activations=scheme)


def rounded(x, group, scheme):
    from baton.kernels.cuda.fp8 import round_rows

    values, scales = round_rows(x, group, scheme)
    return values.float() * scales.repeat_interleave(group, 1)[:, : x.shape[1]]


def assert_near(actual, expected):
    """An FP8 tensor core keeps only about 14 bits of a sum. Not to round the activations would be off by 2.6%."""
    assert (actual.float() - expected).norm() < (1e-2 if actual.is_cuda else 1e-5) * expected.norm()


@pytest.mark.parametrize("name", SCHEMES)
def test_rows_are_rounded_to_the_nearest_fp8_under_the_scales_of_their_scheme(kernels, name):
    from baton.kernels.cuda.fp8 import round_rows

    inputs, group, scheme = SCHEMES[name]
    x = random(kernels, 4, inputs) * torch.tensor([[1], [1e-3], [300], [0]]).to(kernels.device, kernels.dtype)
    values, scales = round_rows(x, group, scheme)
    expected = functional.pad(x.float(), (0, -inputs % group)).view(4, -1, group).abs().amax(2).clamp(min=1e-10) / 448
    if scheme.scale:
        expected.fill_(scheme.scale)
    if scheme.powers_of_two:
        assert (scales.frexp().mantissa == 0.5).all() and ((expected <= scales) & (scales <= 2 * expected)).all()
    else:
        torch.testing.assert_close(scales, expected, rtol=1e-6, atol=0)
    exact = (x.float() / scales.repeat_interleave(group, 1)[:, :inputs]).clamp(-448, 448)
    nearest = exact.to(values.dtype).float()
    assert ((values.float() - exact).abs() <= (nearest - exact).abs() + 1e-5 * exact.abs()).all()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(kernels):
    x = random(kernels, 3, 64)
    x[0, 5], x[1, 7] = torch.nan, torch.inf
    result = kernels.linear(x, kernels.pack(matrix(64, 24, 64, Fp8Activations())))
    assert result.isfinite().all(1).tolist() == [False, False, True]


@pytest.mark.parametrize("rows", [1, 32, FUSED_ROWS + 1])
@pytest.mark.parametrize("name", SCHEMES)
def test_a_product_is_that_of_the_rounded_rows(kernels, name, rows):
    inputs, group, scheme = SCHEMES[name]
    x, weight, bias = random(kernels, rows, inputs), matrix(inputs, 70, group, scheme), random(kernels, 70)
    expected = rounded(x, group, scheme) @ weight.dequantize().to(x.device).T + bias
    assert_near(kernels.linear(x, kernels.pack(weight, bias.cpu())), expected)


@pytest.mark.parametrize("rows", [1, 32, 100, 700, 2048])
@pytest.mark.parametrize("group", [128, 14336])
def test_a_long_sum_keeps_its_precision_in_every_tiling(gpu, kernels, group, rows):
    x, weight = random(kernels, rows, 14336), matrix(14336, 4096, group, Fp8Activations())
    expected = rounded(x, group, Fp8Activations()) @ weight.to(gpu).dequantize().T
    assert_near(kernels.linear(x, kernels.pack(weight)), expected)


def test_an_older_card_and_a_weight_only_checkpoint_keep_their_activations_wide(kernels):
    x, weight, plain = random(kernels, 3, 64), matrix(64, 24, 32, Fp8Activations()), reference(kernels)
    wide = kernels.linear(x, kernels.pack(replace(weight, activations=None)))
    close(wide, plain.linear(x.float(), plain.pack(weight)))
    packed = kernels.pack(weight)
    assert not torch.equal(kernels.linear(x, packed), wide)
    kernels.fp8_cores = False
    assert torch.equal(kernels.linear(x, packed), wide)


@pytest.mark.parametrize("name", ["tokens", "blocks"])
def test_a_deterministic_product_has_the_same_bits_in_every_tiling_and_row(kernels, name):
    from baton.kernels.cuda.deterministic import DeterministicKernels

    (inputs, group, scheme), tested = SCHEMES[name], DeterministicKernels(kernels.device, kernels.dtype)
    tested.fp8_cores = True
    x, weight = random(kernels, 1030, inputs), matrix(inputs, 40, group, scheme)
    packed = tested.pack(weight)
    whole = tested.linear(x if x.is_cuda else x[:130], packed)
    assert_near(whole[:9], rounded(x[:9], group, scheme) @ weight.dequantize().to(x.device).T)
    for start, end in (129, 130), (3, 19), (60, 85), *[(1, 700)] * x.is_cuda:
        assert torch.equal(tested.linear(x[start:end], packed), whole[start:end])


@pytest.mark.parametrize(("group", "calibrated"), [(32, [0, 0]), (64, [0.01, 0.02]), (64, [0, 0.02])], ids=str)
def test_experts_round_both_their_inputs_alike_in_any_batch(kernels, group, calibrated):
    """They share the largest of their calibrated scales, if all have one."""
    mixture = synthetic.RandomExperts(2, 64, 64, lambda *shape: synthetic.fp8(*shape, group), gate=Gate.RELU_SQUARED)
    mixture.router.zero_()
    for matrices in mixture.gate_up, mixture.down:
        matrices[:] = [replace(w, activations=Fp8Activations(s)) for w, s in zip(matrices, calibrated, strict=True)]
    x, packed, scheme = random(kernels, 17, 64), mixture.pack(kernels), Fp8Activations(0.02 * all(calibrated))
    expected = 0
    for up, down in zip(mixture.gate_up, mixture.down, strict=True):
        inner = kernels.linear(x, kernels.pack(replace(up, activations=scheme), gate=Gate.RELU_SQUARED))
        expected += rounded(inner, group, scheme) @ down.dequantize().to(x.device).T / 2
    result = kernels.experts(x, packed, Routing(2))
    assert_near(result, expected)
    assert torch.equal(kernels.experts(x[5:7], packed, Routing(2)), result[5:7])
