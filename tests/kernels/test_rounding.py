import pytest
import torch
import xxhash

from baton.common.checkpoints.formats.rounded import GROUPS
from baton.kernels.quantized import rounding
from baton.kernels.quantized.rounding import Levels, round_into

every_kind = pytest.mark.parametrize("kind", GROUPS)


def rounded(weights, kind, threads=1):
    levels = Levels.empty(kind, *weights.shape, GROUPS[kind])
    round_into(levels, weights, kind, GROUPS[kind], threads=threads)
    return levels


def restored(weights, kind, threads=1):
    values, scales, zeros = rounded(weights, kind, threads)
    return ((values.float().unflatten(1, (-1, GROUPS[kind])) - zeros[..., None]) * scales[..., None]).flatten(1)


def bell():
    """With heavier tails than a normal distribution's, as trained weights have. Integers make it the same anywhere."""
    draws = torch.randint(-99, 100, (5, 96, 256), generator=torch.Generator().manual_seed(0))
    return (draws[:4].sum(0) * (draws[4] + 200) / 2**20).bfloat16()


@pytest.mark.parametrize(("kind", "peak_level", "highest"), [("int8", 127, 127), ("int4", 8, 7)])
def test_integers_err_less_than_q8_0_and_q4_0(kind, peak_level, highest):
    weights = bell()
    blocks = weights.float().view(-1, 32)
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -peak_level
    theirs = (blocks / scales).round().clamp(max=highest) * scales.half()
    assert (restored(weights, kind) - weights).norm() < 0.97 * (theirs - blocks).norm()


def test_fp8_keeps_four_significant_bits():
    weights = bell()
    torch.testing.assert_close(restored(weights, "fp8"), weights.float(), rtol=2**-4, atol=1e-6)


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.008), ("int4", 0.1), ("fp8", 0.07)])
def test_zeros_constants_one_sign_and_extreme_sizes_are_rounded_as_closely(kind, error):
    row = bell()[0].float()
    spike = row.index_fill(0, torch.arange(0, 256, 32), 900.0)
    weights = torch.stack([0 * row, 0 * row + 3, 0 * row - 3, row.abs(), -row.abs(), row * 1e-6, row * 1e5, spike])
    misses = (restored(weights, kind) - weights).abs().amax(1)
    assert misses[0] == 0 and (misses <= error * weights.abs().amax(1) + rounding.LEAST_SCALE).all()
    if kind == "int4":
        levels, _, zeros = rounded(weights, kind)
        assert (levels.min(), levels.max(), zeros.min(), zeros.max()) == (0, 15, 0, 15)


@every_kind
def test_a_weight_that_is_not_finite_is_not_hidden(kind):
    weights = bell()[:4]
    weights[1, 7], weights[2, 200] = torch.nan, torch.inf
    assert restored(weights, kind).isfinite().all(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize(("kind", "digest"), [("int8", "b2ca4860"), ("int4", "7c11b482"), ("fp8", "6f3aac0f")])
@pytest.mark.parametrize(("threads", "band"), [(1, rounding.BAND), (3, 700)])
def test_the_bits_are_the_same_on_any_host_and_any_threads(kind, digest, threads, band, monkeypatch):
    """Stages that round differently must not share a version: a new digest needs a new PROTOCOL_VERSION."""
    monkeypatch.setattr(rounding, "BAND", band)
    assert xxhash.xxh32_hexdigest(restored(bell(), kind, threads).numpy().tobytes()) == digest
