"""The matmul on 16-bit integers."""

import itertools

import pytest
import torch
from torch.nn.functional import silu

from baton.kernels.arithmetic import BLOCK, integer_bytes
from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.gate import Gate
from tests.support.native import every_isa, needs_native, quiet_torch, same_bits

pytestmark = [needs_native, every_isa]
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


@pytest.fixture
def kernels(isa):
    return NativeKernels(2, isa=isa, arithmetic="int16")


def norm_products(x, weight):
    """For each output, the sum over the blocks of the product of their norms. Its error is a fraction of that."""
    pairs = zip(x.double().split(BLOCK, dim=1), weight.double().split(BLOCK, dim=1), strict=True)
    return sum(torch.outer(rows.norm(dim=1), columns.norm(dim=1)) for rows, columns in pairs)


def assert_near(kernels, x, weight, fraction=1.5e-4):
    error = kernels.linear(x, kernels.pack(weight)) - x.double() @ weight.double().T
    assert (error.abs() <= fraction * norm_products(x, weight)).all()


@both_types
def test_biases_and_gates_match_float64_at_ragged_shapes(kernels, dtype):
    shapes = (1, 2), (37, 34), (128, 96), (130, 6), (300, 202)
    for rows, (inputs, outputs) in itertools.product((0, 1, 7, 150), shapes):
        weight, x = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(rows, inputs)
        bias = torch.randn(outputs)
        exact = (x.double() @ weight.double().T + bias).float()
        gate, up = exact.chunk(2, dim=1)
        torch.testing.assert_close(kernels.linear(x, kernels.pack(weight, bias)), exact, atol=8e-4, rtol=0)
        gated = kernels.linear(x, kernels.pack(weight, bias, gate=Gate.SILU))
        torch.testing.assert_close(gated, silu(gate) * up, atol=3e-3, rtol=0)


@both_types
def test_no_sum_overflows_when_the_inputs_are_parallel_to_the_weights(kernels, dtype):
    """That is the worst case of Cauchy-Schwarz. A sum that wrapped around would be wrong by twice its size."""
    sizes = torch.linspace(1, 2, 128)[:, None, None]  # some come just below the limit on a norm
    filled = torch.arange(BLOCK) < torch.tensor([1, 2, 3, 4, 5, 8, 16, 17, 63, 64, 100, 127, 128])[:, None]
    even = (sizes * filled).view(-1, BLOCK)
    for weight in (even, even * torch.randn(BLOCK).sign(), torch.randn(512, BLOCK)):
        weight = weight.to(dtype)
        x = weight[:: len(weight) // 100].float()
        assert_near(kernels, torch.cat([x, -x]), weight, 2e-4)


@pytest.mark.parametrize("weight_scale", [1e-9, 1.0, 1e9])
def test_the_error_follows_each_blocks_own_size_beside_outliers(kernels, weight_scale):
    weight = torch.randn(64, 576) * torch.logspace(-3, 3, 64)[:, None] * weight_scale
    weight[::3, 200] *= 1e4
    x = torch.randn(50, 576) * torch.logspace(-15, 15, 50)[:, None]
    x[::2, 8:10] *= 1e5
    x[7], x[9, :BLOCK], weight[5], weight[6, :BLOCK] = 0, 0, 0, 0
    assert_near(kernels, x, weight.bfloat16())


def test_the_inputs_beside_an_outlier_are_rounded_to_sixteen_bits(kernels):
    x = torch.randn(20, BLOCK)
    x[:, 3] = 1000
    error = kernels.linear(x, kernels.pack(torch.eye(BLOCK).bfloat16())) - x
    assert error.abs().max() <= 0.51 * 1000 / 2**15


def test_the_ends_of_float32s_range_are_scaled_without_overflow(kernels):
    huge, tiny = torch.rand(4, 200) * 3e38, torch.rand(4, 200) * 1e-29
    assert_near(kernels, huge, (torch.randn(8, 200) * 1e-20).bfloat16())
    assert_near(kernels, tiny, (torch.randn(8, 200) * 1e20).bfloat16())


@both_types
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_gives_nan_in_its_own_row_or_column(kernels, dtype, poison):
    weight, x = torch.randn(40, 150).to(dtype), torch.randn(9, 150)
    weight[5, 0] = x[4, 149] = poison
    result = kernels.linear(x, kernels.pack(weight))
    assert torch.equal(result.isnan(), (torch.arange(9) == 4)[:, None] | (torch.arange(40) == 5))
    assert not result.isinf().any()


@both_types
@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, dtype, gate):
    weight, x, bias = torch.randn(72, 270).to(dtype), torch.randn(300, 270), torch.randn(72)
    results = []
    for threads in (1, 3):
        kernels = NativeKernels(threads, isa=isa, arithmetic="int16")
        packed = kernels.pack(weight, bias, gate=gate)
        for rows in (300, 145, *range(1, 14)):
            results.append(torch.cat([kernels.linear(part, packed) for part in x.split(rows)]))
    assert all(same_bits(result, results[0]) for result in results)


def test_twelve_bits_hold_the_same_integers_as_sixteen(kernels):
    """Every bfloat16 number over 20 octaves, each of which float16 holds too."""
    numbers = torch.arange(117 << 7, 137 << 7).short().view(torch.bfloat16)
    numbers = torch.cat([numbers, -numbers])
    for table in (numbers.view(-1, BLOCK), numbers[torch.randperm(len(numbers))].view(-1, BLOCK)):
        tokens, x = torch.arange(len(table)), torch.randn(5, BLOCK)
        twelve, sixteen = kernels.pack(table), kernels.pack(table.half())
        assert same_bits(kernels.embed(twelve, tokens), kernels.embed(sixteen, tokens))
        assert same_bits(kernels.linear(x, twelve), kernels.linear(x, sixteen))


def test_an_embedding_is_exact_but_for_its_smallest_entries(kernels):
    table, tokens = torch.randn(101, 301).bfloat16(), torch.randperm(101)
    rows, exact = kernels.embed(kernels.pack(table), tokens), table[tokens].float()
    assert torch.equal(rows[exact.abs() > 0.2], exact[exact.abs() > 0.2])
    torch.testing.assert_close(rows, exact, atol=2**-11, rtol=0)


@pytest.mark.parametrize(("dtype", "packed_as"), [(torch.bfloat16, "int12"), (torch.float16, "int16")])
def test_a_matrix_takes_what_the_plan_counts(kernels, dtype, packed_as):
    for inputs in (64, 132, 576):
        assert kernels.pack(torch.zeros(192, inputs, dtype=dtype)).nbytes == integer_bytes(192, inputs, packed_as)


def test_a_float32_weight_keeps_its_width_and_its_arithmetic(kernels, isa):
    plain, x, weight = NativeKernels(1, isa=isa), torch.randn(3, 128), torch.randn(64, 128)
    own, expected = kernels.pack(weight), plain.pack(weight)
    assert own.nbytes == expected.nbytes
    assert same_bits(kernels.linear(x, own), plain.linear(x, expected))
