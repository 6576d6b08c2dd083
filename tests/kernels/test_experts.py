"""The reference's experts against a token-by-token sum in float64, and the native ones against the reference."""

import pytest
import torch

from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.gate import Gate
from baton.kernels.reference.kernels import ReferenceKernels
from baton.kernels.routing import Routing, Scores
from benchmarks.harness import synthetic
from benchmarks.harness.synthetic import RandomExperts
from tests.support.native import every_isa, needs_native, quiet_torch, same_bits
from tests.support.routed_experts import check_stored_experts

COUNT, WIDTH, INNER = 7, 44, 52
KERNELS = [ReferenceKernels, pytest.param(lambda: NativeKernels(2), marks=needs_native, id="native")]


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


def clamped_silu(y):
    gate, up = y.chunk(2, -1)
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


GATES = {
    Gate.SILU: lambda y: torch.nn.functional.silu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1],
    Gate.CLAMPED_SILU: clamped_silu,
    Gate.RELU_SQUARED: lambda y: y.clamp(min=0) ** 2,
}
GROUPED = Routing(3, scores=Scores.SIGMOID, groups=4, top_groups=2, scale=2.5)


def weights_by_definition(logits, mixture, routing):
    scores = logits.softmax(0) if routing.scores == Scores.SOFTMAX else logits.sigmoid()
    ranks = scores if mixture.correction is None else scores + mixture.correction
    groups = [group.tolist() for group in torch.arange(len(ranks)).chunk(routing.groups)]
    groups.sort(key=lambda group: -sum(sorted(ranks[group])[-2:]))
    candidates = sorted(expert for group in groups[: routing.top_groups] for expert in group)
    chosen = sorted(candidates, key=lambda expert: -ranks[expert])[: routing.top_k]
    weights = routing.scale * scores / (scores[chosen].sum() if routing.normalize else 1)
    if mixture.scales is not None:
        weights *= mixture.scales
    return {expert: weights[expert] for expert in chosen}


def by_definition(x, mixture, routing, router_input=None):
    def affine(row, matrix, bias):
        return matrix.double() @ row + (0 if bias is None else bias)

    rows = []
    for row, routed in zip(x.double(), x if router_input is None else router_input, strict=True):
        total = 0
        logits = mixture.router.double() @ routed.double()
        for expert, weight in weights_by_definition(logits, mixture, routing).items():
            inner = GATES[mixture.gate](affine(row, mixture.gate_up[expert], mixture.gate_up_bias[expert]))
            total = total + weight * affine(inner, mixture.down[expert], mixture.down_bias[expert])
        rows.append(total)
    return torch.stack(rows).float()


@pytest.mark.parametrize("make", KERNELS)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("routing", [GROUPED, Routing(4, False, Scores.SIGMOID)], ids=["grouped", "unnormalized"])
def test_a_correction_and_groups_decide_the_choice_but_not_the_weights(make, gate, routing):
    """Every rank is negative, so a group that lost must not count as zeros. The inputs reach the gate's limit."""
    kernels, mixture = make(), RandomExperts(12, WIDTH, INNER, gate=gate, extras=True, router_width=20)
    x, router_input = 5 * torch.randn(24, WIDTH), torch.randn(24, 20)
    actual = kernels.experts(x, mixture.pack(kernels), routing, router_input=router_input)
    torch.testing.assert_close(actual, by_definition(x, mixture, routing, router_input), rtol=2e-5, atol=2e-4)


@pytest.mark.parametrize("make", KERNELS)
@pytest.mark.parametrize("gate_width", [1, 4, WIDTH])
def test_each_sigmoid_gate_covers_an_equal_run_of_its_row(make, gate_width):
    x, gates = torch.randn(200, WIDTH), 30 * torch.randn(200, gate_width)
    expected = x * gates.sigmoid().repeat_interleave(WIDTH // gate_width, 1)
    assert make().sigmoid_gate(x, gates) is x
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("make", KERNELS)
@pytest.mark.parametrize(("top_k", "normalize"), [(1, False), (3, True), (3, False), (COUNT, True)])
def test_a_token_gets_the_weighted_sum_of_its_experts(make, top_k, normalize):
    kernels, mixture, x = make(), RandomExperts(COUNT, WIDTH, INNER), torch.randn(40, WIDTH)
    actual = kernels.experts(x, mixture.pack(kernels), Routing(top_k, normalize))
    torch.testing.assert_close(actual, by_definition(x, mixture, Routing(top_k, normalize)), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("make", KERNELS)
@pytest.mark.parametrize("routing", [Routing(3), GROUPED], ids=["softmax", "grouped"])
def test_a_tie_goes_to_the_lower_number_and_an_idle_expert_never_reaches_the_result(make, routing):
    kernels, mixture, x = make(), RandomExperts(8, WIDTH, INNER), torch.randn(9, WIDTH)
    mixture.tie(winners=3)
    actual = kernels.experts(x, mixture.pack(kernels), routing)
    torch.testing.assert_close(actual, by_definition(x, mixture, routing), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("make", KERNELS)
@pytest.mark.parametrize("routing", [Routing(3), GROUPED], ids=["softmax", "grouped"])
def test_a_row_that_is_not_finite_spoils_no_other(make, routing):
    kernels, x = make(), torch.randn(9, WIDTH)
    weights = RandomExperts(8, WIDTH, INNER).pack(kernels)
    expected = kernels.experts(x, weights, routing)
    x[0], x[1, 0], x[2, 5] = torch.nan, torch.inf, -torch.inf
    actual = kernels.experts(x, weights, routing)
    assert not actual[:3].isfinite().any()
    torch.testing.assert_close(actual[3:], expected[3:])


@pytest.mark.parametrize("make", KERNELS)
@pytest.mark.parametrize("routing", [Routing(3), GROUPED], ids=["softmax", "grouped"])
def test_ranks_with_whole_experts_add_up_to_the_mixture(make, routing):
    kernels, mixture, x = make(), RandomExperts(12, WIDTH, INNER, extras=True), torch.randn(24, WIDTH)
    mixture.correction = None
    parts = [kernels.experts(x, mixture.pack(kernels, own), routing) for own in (range(5), range(5, 6), range(6, 12))]
    torch.testing.assert_close(sum(parts), by_definition(x, mixture, routing), rtol=2e-5, atol=2e-4)
    mixture.tie(winners=3)
    assert not kernels.experts(x, mixture.pack(kernels, range(3, 12)), routing).any()


@needs_native
@every_isa
@pytest.mark.parametrize("awq", [False, True], ids=["dense", "awq"])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(isa, awq):
    mixture = RandomExperts(COUNT, 64, 96, **{"matrix": lambda *shape: synthetic.awq(*shape, 32)} if awq else {})
    x, reference = torch.randn(300, 64), ReferenceKernels()
    one, three = NativeKernels(1, isa=isa), NativeKernels(3, isa=isa)
    weights = mixture.pack(one)
    whole = three.experts(x, weights, Routing(3))
    torch.testing.assert_close(whole, reference.experts(x, mixture.pack(reference), Routing(3)), rtol=1e-4, atol=1e-4)
    for size in (1, 7, 64):
        assert same_bits(torch.cat([one.experts(part, weights, Routing(3)) for part in x.split(size)]), whole)
    assert one.experts(x[:0], weights, Routing(3)).shape == (0, 64)


@needs_native
def test_experts_are_summed_in_order_of_their_numbers_and_not_of_their_logits():
    """The results of experts 0 and 1 are huge and cancel. In any other order, they would swallow that of expert 2."""
    kernels, mixture, x = NativeKernels(1), RandomExperts(3, WIDTH, INNER), torch.rand(5, WIDTH)
    mixture.router[:2], mixture.router[2] = 0, 0.01
    mixture.gate_up[1] = mixture.gate_up[0]
    huge = mixture.down[0] * 2**40
    mixture.down[:2] = torch.zeros_like(huge), torch.zeros_like(huge)
    expected = by_definition(x, mixture, Routing(3))
    mixture.down[:2] = huge, -huge
    torch.testing.assert_close(kernels.experts(x, mixture.pack(kernels), Routing(3)), expected, rtol=1e-4, atol=1e-4)


@needs_native
def test_experts_that_do_not_fit_together_are_refused():
    kernels, mixture, x = NativeKernels(1), RandomExperts(COUNT, WIDTH, INNER), torch.randn(2, WIDTH)
    weights = mixture.pack(kernels)
    for top_k in (0, COUNT + 1):
        with pytest.raises(ValueError, match="Cannot choose"):
            kernels.experts(x, weights, Routing(top_k))
    with pytest.raises(ValueError, match="experts for 40 features"):
        kernels.experts(torch.randn(2, 40), weights, Routing(2))
    with pytest.raises(ValueError, match="router for 40 features"):
        kernels.experts(x, weights, Routing(2), router_input=torch.randn(2, 40))
    with pytest.raises(ValueError, match="4 equal groups"):
        kernels.experts(x, weights, GROUPED)
    mixture.down[3] = torch.randn(WIDTH + 1, INNER)
    with pytest.raises(ValueError, match="every expert"):
        mixture.pack(kernels)
    mixture.down.pop(3)
    with pytest.raises(ValueError, match="two matrices for each"):
        mixture.pack(kernels)


@pytest.mark.parametrize("make", KERNELS)
@pytest.mark.parametrize(("count", "dtype"), [(256, torch.uint8), (300, torch.int16)])
def test_each_tokens_experts_are_stored_at_its_slot(make, count, dtype):
    check_stored_experts(make(), count, dtype)
