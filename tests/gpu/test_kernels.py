"""Each Triton kernel against the reference, which works in float32 on the same rounded inputs."""

import dataclasses

import pytest
import torch

from baton.kernels.cuda import scratch
from baton.kernels.gate import Gate
from baton.kernels.reference.kernels import ReferenceKernels
from benchmarks.harness import synthetic
from tests.support.state_kernels import (
    RECURRENCES,
    check_gated_norm,
    check_recurrence,
    check_short_conv,
    check_window_is_all_that_is_read,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_chunks")]

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def close(actual, expected, dtype=None):
    tolerance = TOLERANCE[dtype or actual.dtype]
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance, equal_nan=False)


def random(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def reference(kernels):
    return ReferenceKernels(kernels.device, torch.float32)


ATTENTION = {
    # heads, KV heads, head size, page size, window, and each sequence's (queries, context)
    "ragged": (4, 2, 64, 16, 0, [(5, 5), (1, 17), (16, 32), (1, 1), (33, 161), (2, 16), (1, 64)]),
    "page-edges": (2, 1, 128, 16, 0, [(1, 15), (1, 16), (1, 17), (15, 15), (16, 16), (17, 17), (3, 65)]),
    "odd-group-and-page": (7, 1, 96, 5, 0, [(41, 110), (1, 131), (2, 2)]),
    "page-of-one": (2, 2, 32, 1, 0, [(140, 140), (1, 70)]),
    "page-of-256": (3, 1, 64, 256, 0, [(4, 258), (1, 257)]),
    "narrow-window": (2, 1, 32, 16, 7, [(70, 150), (1, 200), (1, 3), (9, 9)]),
    "wide-window": (8, 1, 32, 16, 200, [(20, 420), (1, 420), (17, 205)]),
    "padding": (2, 1, 32, 16, 0, [(1, 0), (3, 20), (4, 0), (1, 9), (1, 0)]),
    "equal-chunks": (2, 1, 32, 16, 0, [(4, 9), (4, 4)]),
    "head-of-256": (2, 1, 256, 16, 0, [(35, 40), (1, 40)]),
    "head-of-16": (2, 1, 16, 16, 0, [(3, 9), (1, 9)]),
    "many-splits": (20, 1, 32, 16, 0, [(1, 2200), (1, 0)]),
}


def check_attention(kernels, case, kv_dtype, scale=None):
    heads, kv_heads, size, page_size, window, spans = case
    contexts = [context for _, context in spans]
    tables = synthetic.scattered_blocks(contexts, page_size)
    pool = synthetic.filled_pool(kernels, 2, contexts, tables, page_size, kv_heads, size, kv_dtype)
    batch = synthetic.batch(spans, tables, page_size, kernels.device)
    queries = random(kernels, len(batch.positions), heads * size)
    expected = reference(kernels).attention(queries.float(), window, pool, 1, batch, scale)
    close(kernels.attention(queries, window, pool, 1, batch, scale), expected)


@pytest.mark.parametrize("case", ATTENTION)
def test_attention_matches_the_reference(kernels, case):
    check_attention(kernels, ATTENTION[case], kernels.dtype)


def test_attention_reads_a_pool_of_another_dtype_at_another_scale(kernels):
    other = torch.float16 if kernels.dtype == torch.float32 else torch.float32
    check_attention(kernels, (2, 1, 128, 16, 0, [(3, 70), (1, 40)]), other, scale=0.02)


def test_attention_finds_a_chunk_behind_hundreds_of_sequences(kernels):
    if kernels.device.type == "cpu" and kernels.dtype != torch.float16:
        pytest.skip("once is enough for the interpreter")
    check_attention(kernels, (1, 1, 32, 16, 0, [(0, 0)] * 258 + [(3, 20)]), kernels.dtype)


def test_offsets_beyond_32_bits_reach_the_right_slots(kernels):
    """On the CPU the pool is only address space: the few pages that are touched become real."""
    kv_heads, size, page_size = 1, 128, 16
    first = 2**31 // (page_size * size) + 1
    keys = torch.empty(1, first + 4, page_size, kv_heads, size, dtype=torch.float16, device=kernels.device)
    # The values share the keys' address space, two blocks further on.
    pool = kernels.new_pool(1, 1, page_size, kv_heads, size, torch.float16)
    pool = dataclasses.replace(pool, keys=keys[:, :-2], values=keys[:, 2:])
    batch = synthetic.batch([(5, 5), (1, 1)], [[first], [first + 1]], page_size, kernels.device)
    qkv = random(kernels, 6, 4 * size)
    queries = kernels.rope_write(qkv, synthetic.rope_table(size, kernels.device), pool, 0, batch)
    close(pool.values[0, first, :5, 0], qkv[:5, -size:].half())
    expected = reference(kernels).attention(queries.float(), 0, pool, 0, batch)
    close(kernels.attention(queries, 0, pool, 0, batch), expected)
    assert torch.equal(kernels.gather(pool, (0, 1), (0, 1), batch.slots)[0, 1, :, 0], qkv[:, -size:].half())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rotary", "qk_norm"),
    [
        (4, 2, 32, 32, True),
        (9, 3, 64, 64, False),
        (14, 7, 96, 96, True),
        (2, 1, 128, 128, False),
        (2, 1, 48, 36, True),
        (2, 1, 32, 0, False),
    ],
)
def test_rope_write_rotates_and_stores_all_but_padding(kernels, heads, kv_heads, size, rotary, qk_norm):
    table = synthetic.rope_table(rotary, kernels.device) if rotary else None
    norms = (*(torch.rand(2, size, device=kernels.device) + 0.5), 1e-5) if qk_norm else ()
    batch = synthetic.batch([(3, 9), (1, 0), (1, 4)], [[3, 1, 2], [], [4]], 4, kernels.device)
    qkv = random(kernels, 5, (heads + 2 * kv_heads) * size)
    pool, expected = (kernels.new_pool(2, 5, 4, kv_heads, size, torch.float16) for _ in range(2))
    for store in (pool.keys, pool.values, expected.keys, expected.values):
        store.fill_(7)
    queries = kernels.rope_write(qkv, table, pool, 1, batch, *norms)
    close(queries, reference(kernels).rope_write(qkv.float(), table, expected, 1, batch, *norms))
    close(pool.keys, expected.keys)
    assert torch.equal(pool.values, expected.values)


@pytest.mark.parametrize("features", [64, 576, 4096])
def test_rms_norm_adds_the_residual_in_place(kernels, features):
    hidden, delta = random(kernels, 3, features) * 100, random(kernels, 3, features) * 30
    weight = torch.rand(features, device=kernels.device) + 0.5
    close(kernels.rms_norm(hidden, weight, 1e-5), reference(kernels).rms_norm(hidden.float(), weight, 1e-5))
    total = hidden + delta
    close(kernels.rms_norm(hidden, weight, 1e-5, delta), reference(kernels).rms_norm(total.float(), weight, 1e-5))
    assert torch.equal(hidden, total)


def test_a_joint_norm_matches_the_reference(kernels):
    qkv, plain = random(kernels, 3, 1200) * 100, reference(kernels)
    norms = torch.rand(1100, device=kernels.device), torch.rand(40, device=kernels.device)
    squares = plain.joint_squares(qkv.float(), norms, 2)
    torch.testing.assert_close(kernels.joint_squares(qkv, norms, 2), squares)
    expected = plain.joint_norm(qkv.float().clone(), norms, squares, 1e-5)
    close(kernels.joint_norm(qkv, norms, squares, 1e-5), expected)


@pytest.mark.parametrize("gate", [gate for gate in Gate if gate])
def test_a_gate_matches_the_reference(kernels, gate):
    x, weight = random(kernels, 3, 32), synthetic.dense(32, 2 * 1100, kernels.dtype)
    if gate == Gate.CLAMPED_SILU:
        weight *= 8  # beyond its limit
    plain = reference(kernels)
    expected = plain.linear(x.float(), plain.pack(weight, gate=gate))
    close(kernels.linear(x, kernels.pack(weight, gate=gate)), expected)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_dense_weight_keeps_its_width(kernels, stored, monkeypatch):
    monkeypatch.setattr("baton.kernels.cuda.kernels.WIDEN_ELEMENTS", 32 * 16)
    x, weight, bias = random(kernels, 3, 32), synthetic.dense(32, 40, stored), random(kernels, 40).cpu()
    packed, plain = kernels.pack(weight, bias), reference(kernels)
    assert packed.nbytes == weight.nbytes + bias.nbytes
    close(kernels.linear(x, packed), plain.linear(x.float(), plain.pack(weight, bias)))
    close(kernels.embed(packed, torch.tensor([39, 0], device=kernels.device)).cpu(), weight[[39, 0]])


@pytest.mark.parametrize("rows", [1, 32, 33, scratch.FUSED_ROWS + 1])
@pytest.mark.parametrize(("inputs", "outputs", "group"), [(640, 136, 128), (96, 264, 32), (48, 8, 16)])
def test_awq_matches_its_dequantized_weight(kernels, rows, inputs, outputs, group, monkeypatch):
    monkeypatch.setattr(scratch, "SLAB_BYTES", 1)  # several slabs, the last one short
    x, weight = random(kernels, rows, inputs), synthetic.awq(inputs, outputs, group)
    bias = None
    if group == 32:
        bias, weight = random(kernels, outputs).cpu(), dataclasses.replace(weight, scales=weight.scales.bfloat16())
    packed, plain = kernels.pack(weight, bias), reference(kernels)
    assert packed.nbytes - weight.nbytes == 32 + (0 if bias is None else bias.nbytes)
    close(kernels.linear(x, packed), plain.linear(x.float(), plain.pack(weight, bias)))


def test_every_4_bit_level_and_zero_point_is_unpacked_exactly(kernels, monkeypatch):
    monkeypatch.setattr("baton.kernels.quantized.awq.BAND_WORDS", 1)
    weight = synthetic.awq(128, 256, 128)
    weight.scales.fill_(1)
    packed, expected = kernels.pack(weight), weight.dequantize().to(kernels.device, kernels.dtype)
    assert torch.equal(kernels.linear(torch.eye(128).to(expected), packed), expected.T)
    assert torch.equal(kernels.embed(packed, torch.tensor([255, 2], device=kernels.device)), expected[[255, 2]])


@pytest.mark.parametrize("rows", [1, scratch.FUSED_ROWS + 1])
@pytest.mark.parametrize(("inputs", "outputs", "group"), [(320, 70, 128), (96, 136, 96)])
def test_fp8_matches_its_dequantized_weight(kernels, rows, inputs, outputs, group, monkeypatch):
    monkeypatch.setattr(scratch, "SLAB_BYTES", 1)
    x, weight = random(kernels, rows, inputs), synthetic.fp8(inputs, outputs, group)
    packed, plain = kernels.pack(weight), reference(kernels)
    assert packed.nbytes < 1.05 * inputs * outputs
    close(kernels.linear(x, packed), plain.linear(x.float(), plain.pack(weight)))


@pytest.mark.parametrize("rows", [1, scratch.FUSED_ROWS + 1])
@pytest.mark.parametrize(("matrix", "inputs"), [(synthetic.mxfp4, 192), (synthetic.nvfp4, 48)])
def test_fp4_matches_its_dequantized_weight(kernels, rows, matrix, inputs):
    x, weight, bias = random(kernels, rows, inputs), matrix(inputs, 70), torch.randn(70)
    packed, plain = kernels.pack(weight, bias), reference(kernels)
    assert packed.nbytes < 0.75 * inputs * 70
    close(kernels.linear(x, packed), plain.linear(x.float(), plain.pack(weight, bias)))


@pytest.mark.parametrize("rows", [1, scratch.FUSED_ROWS + 1])
def test_int8_multiplies_and_embeds_as_its_dequantized_weight(kernels, rows):
    x, weight, tokens = random(kernels, rows, 192), synthetic.int8(192, 70, 64), torch.randint(70, (rows,))
    packed, plain = kernels.pack(weight), reference(kernels)
    close(kernels.linear(x, packed), plain.linear(x.float(), plain.pack(weight)))
    close(kernels.embed(packed, tokens.to(kernels.device)).cpu(), weight.dequantize()[tokens])


@pytest.mark.parametrize("kv_dtype", FP8)
def test_fp8_kv_rounds_to_nearest_even_saturates_and_keeps_nan(kernels, kv_dtype):
    pool = kernels.new_pool(1, 1, 8, 1, 256, kv_dtype)
    batch = synthetic.batch([(8, 8)], [[0]], 8, kernels.device)
    values = torch.randn(8, 256) * 2.0 ** torch.randint(-20, 18, (8, 256))
    values[4:] = (values[4:].view(torch.int32) & -(1 << 19)).view(torch.float32)  # many exact ties
    values[0, 0] = torch.nan
    values = values.to(kernels.device, kernels.dtype)
    kernels.rope_write(values.repeat(1, 3), None, pool, 0, batch)
    stored, most = kernels.gather(pool, (0, 1), (0, 1), batch.slots)[0, :, :, 0], torch.finfo(kv_dtype).max
    expected = values.float().clamp(-most, most).to(kv_dtype).float().expand(2, -1, -1)
    torch.testing.assert_close(stored.float(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kv_dtype", FP8)
def test_attention_reads_fp8_kv(kernels, kv_dtype):
    check_attention(kernels, (2, 1, 48, 16, 0, [(3, 70), (1, 40)]), kv_dtype)
    pool = kernels.new_pool(1, 1, 1, 1, 256, kv_dtype)
    kv = torch.stack([torch.zeros(256), torch.arange(256)]).byte().view(kv_dtype).to(kernels.device)
    batch = synthetic.batch([(1, 1)], [[0]], 1, kernels.device)
    kernels.scatter(pool, (0, 1), (0, 1), batch.slots, kv.view(1, 2, 1, 1, 256))
    result = kernels.attention(random(kernels, 1, 256), 0, pool, 0, batch)
    torch.testing.assert_close(result.float(), kv[1:].float(), atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_attention_reads_nothing_that_has_left_its_window(kernels, deterministic):
    from baton.kernels.cuda.deterministic import DeterministicKernels

    tested = DeterministicKernels(kernels.device, kernels.dtype) if deterministic else kernels
    check_window_is_all_that_is_read(tested, kernels.dtype, page=4)


@pytest.mark.parametrize("gated", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_short_convolution_matches_torch_in_any_chunks_and_after_rejected_tokens(kernels, gated):
    check_short_conv(kernels, tolerance=1e-5 if kernels.dtype == torch.float32 else 0.1, gated=gated)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENCES)
def test_a_recurrence_has_the_same_bits_in_any_steps_and_after_rejected_tokens(kernels, name):
    check_recurrence(kernels, RECURRENCES[name], tolerance=2e-5 if kernels.dtype == torch.float32 else 0.02)


def test_a_gated_norm_gates_before_or_after_it_normalises(kernels):
    check_gated_norm(kernels, tolerance=1e-5 if kernels.dtype == torch.float32 else 0.02)


def test_scatter_undoes_gather_and_touches_nothing_else(kernels):
    pool, target, expected = (kernels.new_pool(4, 9, 5, 4, 96, kernels.dtype) for _ in range(3))
    for store in (pool.keys, pool.values):
        store.copy_(random(kernels, *store.shape))
    for store in (target.keys, target.values, expected.keys, expected.values):
        store.zero_()
    part = (1, 3), (1, 3), torch.randperm(45, device=kernels.device)[:37]
    piece = kernels.gather(pool, *part)
    assert torch.equal(piece, reference(kernels).gather(pool, *part))
    kernels.scatter(target, *part, piece)
    reference(kernels).scatter(expected, *part, piece)
    assert torch.equal(target.keys, expected.keys)
    assert torch.equal(target.values, expected.values)


def test_a_piece_that_does_not_fit_is_refused(kernels):
    pool = kernels.new_pool(2, 2, 4, 2, 32, kernels.dtype)
    slots = torch.arange(3, device=kernels.device)
    piece = kernels.gather(pool, (0, 2), (0, 2), slots)
    with pytest.raises(ValueError, match="does not fit"):
        kernels.scatter(pool, (0, 2), (0, 2), slots[:2], piece)
    with pytest.raises(ValueError, match="not all in this pool"):
        kernels.scatter(pool, (1, 3), (0, 2), slots, piece)
