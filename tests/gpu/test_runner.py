"""Checkpoints through the loader, warm-up, pieces, graphs and the sampler, against transformers."""

import gc
from functools import partial

import pytest
import torch

from baton.common.messages import FEED, Copy, Sampling
from baton.common.plan.resolve import resolve
from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from benchmarks.harness.families import GEMMA4_EXPERTS, INDEXER, LATENT, write_gemma4, write_gpt_oss
from benchmarks.harness.quantized import write_quantized
from tests.support import pipelines

pytestmark = pytest.mark.gpu

TOLERANCE = {"float32": 1e-3, "float16": 3e-2, "bfloat16": 0.25}
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "qwen3": partial(write_checkpoint, family="qwen3", head_dim=128, **SMALL),
    "mistral": partial(write_checkpoint, family="mistral", head_dim=96, sliding_window=5, **SMALL),
    "lfm2": partial(write_checkpoint, family="lfm2", full_attn_idxs=[0], conv_bias=True, **SMALL),
    "qwen2-awq": partial(write_checkpoint, family="qwen2", head_dim=64, **SMALL),
}
WINDOWED = SMALL | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SLOW_MODELS = {
    "gemma4": partial(write_gemma4, **GEMMA4_EXPERTS | WINDOWED),
    "gpt-oss": partial(write_gpt_oss, **WINDOWED),
}
PROMPT = random_prompt(11)


@pytest.fixture
def start(device, monkeypatch):
    """Pipelines whose stages all lie on `device`, whatever the transport."""
    monkeypatch.setattr(pipelines, "resolve", lambda options, config, gpus: resolve(options, config, gpus=8))
    sizes = {"chunked_prefill_size": 128, "max_running_requests": 4, "page_size": 4}
    if device.type == "cpu":  # a graph starts programs for the longest context, and the interpreter pays for each
        sizes["context_length"] = 128

    def start(folder, dtype, **flags):
        flags |= {"device": device.type, "kernels": "triton", "dtype": dtype, "kv_cache_dtype": dtype}
        pipeline = pipelines.LocalPipeline(folder, **sizes, **flags)
        for runner in pipeline.runners:
            runner.warm_up()
            assert (runner.kernels_name, runner.device) == ("triton", device)
        return pipeline

    return start


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(("model", "transport"), list(zip(MODELS, ["zmq", "torch", "torch", "zmq"], strict=True)))
def test_prefill_then_decode_matches_transformers(device, start, tmp_path, model, transport, precision):
    if device.type == "cpu" and precision != "float32":
        pytest.skip("a CPU's activations are float32")
    folder = truth = MODELS[model](tmp_path / "dense")
    if model.endswith("awq"):
        folder, truth = (
            write_quantized(folder, tmp_path / "awq", "awq"),
            write_quantized(folder, tmp_path / "wide", "awq", dequantized=True),
        )
    check_prefill_then_decode(start, folder, truth, transport, precision)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", SLOW_MODELS)
def test_sinks_and_heads_that_differ_by_layer_match_transformers(device, start, tmp_path, model, precision):
    if device.type == "cpu" and precision != "float32":
        pytest.skip("a CPU's activations are float32")
    folder = SLOW_MODELS[model](tmp_path)
    check_prefill_then_decode(start, folder, folder, "zmq", precision)


def check_prefill_then_decode(start, folder, truth, transport, precision):
    prefill = start(folder, precision, role="prefill", pp=2, kv_transport=transport)
    decode = start(folder, precision, kv_transport=transport)

    scores = prefill.read(0, PROMPT, chunk=9)
    prefill.send(decode, 0, len(PROMPT) - 1)
    samples = decode.decode(0, PROMPT, 2)

    # Rounding may break a near tie the other way, so the oracle follows our tokens.
    tokens = PROMPT + [sample.token for sample in samples]
    rows = Oracle(truth).distributions(tokens[:-1])
    actual = [logprob.value for logprob in scores + [sample.logprob for sample in samples]]
    assert actual == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=TOLERANCE[precision])
    assert actual[-2:] == pytest.approx(rows[-2:].amax(1).tolist(), abs=TOLERANCE[precision])


@pytest.mark.slow
def test_sparse_attention_shares_its_choice_between_stages_in_decode_graphs(start, tmp_path):
    sizes = LATENT | INDEXER | {"index_topk": 6, "num_hidden_layers": 2, "index_topk_pattern": "FS"}
    folder = write_checkpoint(tmp_path, "glm_moe_dsa", **sizes)
    prefill, decode = start(folder, "float32", role="prefill"), start(folder, "float32", pp=2)
    scores = prefill.read(0, PROMPT, chunk=9)
    prefill.send(decode, 0, len(PROMPT) - 1)
    pipelines.assert_close(pipelines.outcome(decode.decode(0, PROMPT, 2), scores), Oracle(folder).greedy(PROMPT, 2))


def test_steps_launched_ahead_wait_for_nothing_and_draw_the_same_tokens(gpu, start, tmp_path):
    pipeline = start(MODELS["qwen3"](tmp_path), "bfloat16")
    samplings = [Sampling(9, temperature=0), Sampling(9, top_k=9, top_p=0.9, logprobs=2), Sampling(9, min_p=0.1)]
    for request, sampling in enumerate(samplings):
        pipeline.begin(request, [5], sampling)

    def launch(position, tokens):
        return pipeline.step([pipeline.work(r, position, [token], sample=True) for r, token in enumerate(tokens)])

    torch.cuda.set_sync_debug_mode("error")
    try:
        ahead = [launch(0, [5] * 3), launch(1, [FEED] * 3), launch(2, [FEED] * 2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    drawn = [[sample.token for sample in step.samples()] for step in ahead]
    for position, tokens in enumerate([[5] * 3, drawn[0], drawn[1][:2]]):
        assert [sample.token for sample in launch(position, tokens).samples()] == drawn[position]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_recurrent_model_matches_transformers_through_pieces_and_padded_graphs(start, tmp_path, family):
    delta_net = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 32}
    fields = {
        "qwen3_5_text": delta_net | {"full_attention_interval": 2},
        "nemotron_h": {"hybrid_override_pattern": "M*-", "mamba_num_heads": 2, "mamba_head_dim": 32, "n_groups": 1},
    }
    folder = write_checkpoint(tmp_path, family, **fields[family], **SMALL)
    prefill, decode = start(folder, "float32", role="prefill", pp=2), start(folder, "float32")
    prefill.read(0, PROMPT, chunk=9)
    expected = Oracle(folder).greedy(PROMPT, 2)
    for request in range(3):  # which a graph pads to four
        for source, target in zip(prefill.blocks(0, 10), prefill.blocks(request, 10), strict=True):
            for runner in prefill.runners:
                runner.copy(Copy(source.pages, target.pages))
        prefill.send(decode, request, 10)
        decode.begin(request, PROMPT)
    # The first of these is taken back, as after a late grammar mask.
    steps = [(10, 5, None), (10, PROMPT[-1], expected.logprobs[0]), (11, expected.tokens[0], expected.logprobs[1])]
    for position, token, logprob in steps:
        samples = decode.step([decode.work(request, position, [token], sample=True) for request in range(3)]).samples()
        if logprob is not None:
            assert [sample.logprob.value for sample in samples] == pytest.approx([logprob] * 3, abs=1e-3)


def test_a_runner_goes_on_after_the_gpu_ran_out_of_memory(gpu, start, tmp_path):
    pipeline = start(MODELS["qwen3"](tmp_path), "bfloat16")
    expected = pipeline.greedy(PROMPT, 3)
    work = pipeline.work(1, 0, random_prompt(4000))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError) as raised:
            pipeline.step([work] * 64)  # more than any free fragment holds
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert pipeline.runners[0].recover(raised.value)
    assert pipeline.greedy(PROMPT, 3) == expected
