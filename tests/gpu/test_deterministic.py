"""The deterministic kernels: right by the reference, and the same bits whatever else a step holds."""

import itertools
from functools import partial

import pytest
import torch

from baton.common.messages import Open, Sampling
from baton.decode.sampling.sampler import TokenSampler
from baton.kernels.routing import Routing
from benchmarks.harness import synthetic
from tests.gpu.test_kernels import ATTENTION, check_attention, close, random, reference

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_chunks")]


@pytest.fixture
def kernels(device, dtype):
    from baton.kernels.cuda.deterministic import DeterministicKernels

    torch.manual_seed(0)
    return DeterministicKernels(device, dtype)


def on_a_gpu(kernels, large, small):
    """The interpreter takes the small case, and once: in float32, where no rounding to 16 bits hides a difference."""
    if kernels.device.type == "cuda":
        return large
    if kernels.dtype != torch.float32:
        pytest.skip("once is enough for the interpreter")
    return small


def matrix_maker(kernels, name):
    if name == "dense":
        return partial(synthetic.dense, dtype=kernels.dtype)
    return partial(getattr(synthetic, name), group=32 if name == "awq" else 64)


@pytest.mark.parametrize("case", ATTENTION)
def test_span_attention_matches_the_reference(kernels, case):
    if kernels.device.type == "cpu" and kernels.dtype != torch.float16:
        pytest.skip("once is enough for the interpreter")
    check_attention(kernels, ATTENTION[case], kernels.dtype)


@pytest.mark.parametrize(("window", "kv_dtype"), [(0, None), (197, torch.float8_e4m3fn)])
def test_a_query_gets_the_same_bits_alone_in_a_draft_and_anywhere_in_a_chunk(kernels, monkeypatch, window, kv_dtype):
    """The queries lie on both sides of a span's edge. The window's start crosses another edge."""
    heads, kv_heads, size, context, count = on_a_gpu(kernels, (32, 8, 128, 4200, 300), (18, 1, 16, 261, 7))
    tables = synthetic.scattered_blocks([context], 16)
    pool = synthetic.filled_pool(kernels, 1, [context], tables, 16, kv_heads, size, kv_dtype or kernels.dtype)
    queries = random(kernels, count, heads * size)

    def attend(*cuts):
        """The pieces between the cuts, as the sequences of one batch."""
        spans = [(end - start, context - count + end) for start, end in itertools.pairwise(cuts)]
        batch = synthetic.batch(spans, tables * len(spans), 16, kernels.device)
        return kernels.attention(queries[cuts[0] : cuts[-1]], window, pool, 0, batch)

    whole = attend(0, count)
    batch = synthetic.batch([(count, context)], tables, 16, kernels.device)
    close(whole, reference(kernels).attention(queries.float(), window, pool, 0, batch))
    assert torch.equal(attend(*range(count + 1)), whole)
    assert torch.equal(attend(1, 4, 5), whole[1:5])
    assert torch.equal(attend(count - 1, count), whole[-1:])
    monkeypatch.setattr("baton.kernels.cuda.scratch.SHORT_QUERY", count)
    assert torch.equal(attend(0, 1, count), whole)  # as speculation verifies a draft


@pytest.mark.parametrize("name", ["dense", "awq", "fp8"])
def test_a_product_has_the_same_bits_in_every_tiling_and_row(kernels, name):
    inputs, outputs = on_a_gpu(kernels, (4096, 6152), (96, 72))
    x, bias = random(kernels, 130, inputs), random(kernels, outputs).cpu()
    weight = matrix_maker(kernels, name)(inputs, outputs)
    packed, plain = kernels.pack(weight, bias), reference(kernels)
    whole = kernels.linear(x, packed)
    close(whole, plain.linear(x.float(), plain.pack(weight, bias)))
    for start, end in (129, 130), (3, 19), (60, 125):
        assert torch.equal(kernels.linear(x[start:end], packed), whole[start:end])


@pytest.mark.parametrize("name", ["dense", "awq", "fp8"])
def test_experts_give_a_token_the_same_bits_in_any_batch(kernels, name):
    experts, width, tokens = on_a_gpu(kernels, (16, 1024, 400), (2, 64, 17))
    mixture = synthetic.RandomExperts(experts, width, width // 2, matrix_maker(kernels, name)).pack(kernels)
    x = random(kernels, tokens, width)
    assert torch.equal(kernels.experts(x[5:7], mixture, Routing(2)), kernels.experts(x, mixture, Routing(2))[5:7])


def test_a_norm_has_the_same_bits_whether_or_not_a_stage_ends_before_it(kernels):
    width = on_a_gpu(kernels, 4096, 96)
    hidden, delta = random(kernels, 2, 3, width)
    weight = torch.rand(width, device=kernels.device)
    after_a_stage = kernels.rms_norm(hidden + delta, weight, 1e-5)
    assert torch.equal(kernels.rms_norm(hidden, weight, 1e-5, delta), after_a_stage)


@pytest.mark.parametrize("vocabulary", [49_155, 128_256])
def test_a_draw_and_its_logprobs_do_not_depend_on_the_other_rows(gpu, vocabulary):
    """torch picks its algorithms by the number of rows and their addresses, and bfloat16 logits have many ties."""
    sampler = TokenSampler({}, vocabulary, gpu, planned_rows=1024)
    logits = torch.randn(230, vocabulary, device=gpu).bfloat16().float()
    for request in range(len(logits)):
        sampling = Sampling(9, top_k=request % 2 * 50, top_p=0.9, logprobs=20, seed=request)
        sampler.begin(Open(request, 0, [0], 1, sampling, 0), lambda: None)

    def draw(start, end):
        return sampler.draw(logits[start:end].clone(), range(start, end), [1] * (end - start)).result()

    whole = draw(0, len(logits))
    for start, end in (1, 2), (2, 3), (3, 33):
        assert draw(start, end) == whole[start:end]
