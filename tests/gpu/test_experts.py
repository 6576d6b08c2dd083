"""Triton's experts against the reference, which works in float32 on the same rounded inputs."""

from functools import partial

import pytest
import torch

from baton.kernels.gate import Gate
from baton.kernels.routing import Routing, Scores
from benchmarks.harness import synthetic
from benchmarks.harness.synthetic import RandomExperts
from tests.gpu.test_kernels import close, random, reference
from tests.support.routed_experts import check_stored_experts

pytestmark = pytest.mark.gpu

CASES = {
    # experts, top_k, normalize, tokens, width, inner width, and a quantized matrix
    "one-token": (5, 2, True, 1, 72, 40, None),
    "tiles-of-many-rows": (3, 2, False, 26, 40, 72, None),
    "awq": (3, 2, True, 5, 64, 96, partial(synthetic.awq, group=32)),
    "fp8": (3, 2, True, 5, 80, 48, partial(synthetic.fp8, group=64)),
    "int8": (2, 2, True, 3, 80, 48, partial(synthetic.int8, group=16)),
    "mxfp4": (2, 2, True, 3, 64, 96, synthetic.mxfp4),
    "nvfp4": (2, 2, True, 3, 80, 48, synthetic.nvfp4),
}


@pytest.fixture(autouse=True)
def one_dtype_for_the_interpreter(request, device):
    _, _, parameters = request.node.name.partition("[")
    if device.type == "cpu" and "float32" in parameters:  # test_steps.py runs experts in float32
        pytest.skip("once is enough for the interpreter")


def exact_inputs(kernels, mixture, tokens):
    """The logits are then exact in every dtype, so both kernel sets choose alike, and ties are common."""
    mixture.router = torch.randint(-1, 2, mixture.router.shape) / 4
    return (torch.randint(-2, 3, (tokens, mixture.router.shape[1])) / 2).to(kernels.device, kernels.dtype)


def expected_of(kernels, mixture, x, top_k, normalize):
    plain = reference(kernels)
    return plain.experts(x.float(), mixture.pack(plain), Routing(top_k, normalize))


@pytest.mark.parametrize("case", CASES)
def test_experts_match_the_reference(kernels, case):
    count, top_k, normalize, tokens, width, inner, quantized = CASES[case]
    matrix = quantized or partial(synthetic.dense, dtype=kernels.dtype)
    mixture = RandomExperts(count, width, inner, matrix)
    x = exact_inputs(kernels, mixture, tokens)
    close(
        kernels.experts(x, mixture.pack(kernels), Routing(top_k, normalize)),
        expected_of(kernels, mixture, x, top_k, normalize),
    )


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")  # the gate meets rows that were never written
def test_a_rank_computes_only_its_own_experts(kernels):
    mixture, plain = (
        RandomExperts(5, 32, 32, partial(synthetic.dense, dtype=kernels.dtype), extras=True),
        reference(kernels),
    )
    mixture.correction = None
    x, own = exact_inputs(kernels, mixture, 6), range(2, 4)
    expected = plain.experts(x.float(), mixture.pack(plain, own), Routing(2))
    assert expected.any(1).unique().tolist() == [False, True]  # some tokens choose none of them
    close(kernels.experts(x, mixture.pack(kernels, own), Routing(2)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gate", "routing"),
    [
        (Gate.CLAMPED_SILU, Routing(3, scores=Scores.SIGMOID, groups=3, top_groups=2, scale=2.5)),
        (Gate.RELU_SQUARED, Routing(2, normalize=False, scores=Scores.SIGMOID)),
    ],
    ids=["grouped", "unnormalized"],
)
def test_a_float32_router_with_its_own_input_matches_the_reference(kernels, gate, routing):
    matrix = partial(synthetic.dense, dtype=kernels.dtype)
    mixture, plain = RandomExperts(9, 32, 24, matrix, gate=gate, extras=True, router_width=48), reference(kernels)
    x, router_input = random(kernels, 5, 32), random(kernels, 5, 48)
    expected = plain.experts(x.float(), mixture.pack(plain), routing, router_input=router_input.float())
    close(kernels.experts(x, mixture.pack(kernels), routing, router_input=router_input), expected)


def test_a_float32_router_tells_apart_logits_that_16_bits_would_tie(kernels):
    mixture = RandomExperts(2, 32, 32, partial(synthetic.dense, dtype=kernels.dtype))
    mixture.router[0], mixture.router[1] = 1 / 32, 1.0001 / 32
    mixture.down[0].fill_(torch.nan)
    x = torch.ones(1, 32, dtype=kernels.dtype, device=kernels.device)
    assert kernels.experts(x, mixture.pack(kernels), Routing(1, scores=Scores.SIGMOID)).isfinite().all()


@pytest.mark.parametrize("gate_width", [1, 1100])
def test_a_sigmoid_gate_matches_the_reference(kernels, gate_width):
    x, gates = random(kernels, 3, 1100), random(kernels, 3, gate_width)
    expected = reference(kernels).sigmoid_gate(x.float().clone(), gates.float())
    close(kernels.sigmoid_gate(x, gates), expected)


def test_all_tokens_may_choose_the_same_experts_and_a_tie_goes_to_the_lower_number(kernels):
    mixture = RandomExperts(6, 32, 32, partial(synthetic.dense, dtype=kernels.dtype))
    mixture.tie(winners=2)
    x = random(kernels, 17, 32)
    close(kernels.experts(x, mixture.pack(kernels), Routing(2)), expected_of(kernels, mixture, x, 2, True))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_padding_wakes_no_expert_and_any_logits_choose_distinct_ones(kernels):
    from baton.kernels.cuda.experts import route

    nan, inf = torch.nan, torch.inf
    rows = [[0, 0, 0, 9, 9], [nan] * 5, [-inf] * 5, [nan, 1, inf, 0, 0]]
    logits = torch.tensor(rows, dtype=kernels.dtype, device=kernels.device)
    routing = route(logits, torch.tensor([-1, 0, 1, 2], dtype=torch.int32, device=kernels.device), Routing(2))
    assert routing.experts.tolist() == [[-1, -1], [0, 1], [0, 1], [1, 2]]
    assert routing.sizes.tolist() == [2, 3, 1, 0, 0]


def test_an_experts_choices_are_listed_in_order_across_blocks(device):
    from baton.kernels.cuda.experts import group_by_expert

    chosen = torch.rand(300, 5).argsort()[:, :4].int().contiguous().to(device)
    members, sizes = chosen.new_empty(5, 300), chosen.new_empty(5)
    group_by_expert[(5,)](chosen, members, sizes, 300, TOP_K=4, WIDTH=1024)
    for expert, size in enumerate(sizes.tolist()):
        assert members[expert, :size].tolist() == torch.where(chosen.flatten() == expert)[0].tolist()


@pytest.mark.parametrize(("count", "stored"), [(256, torch.uint8), (300, torch.int16)])
def test_each_tokens_experts_are_stored_at_its_slot(kernels, count, stored):
    check_stored_experts(kernels, count, stored)
