"""Verification and the drafters with weights, in graphs, beside the reference kernels on the CPU."""

import pytest
import torch

from baton.common.plan.resolve import resolve
from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from benchmarks.harness.eagle3 import Head
from benchmarks.harness.mtp import Mtp
from benchmarks.harness.quantized import write_quantized
from tests.support import pipelines
from tests.support.drafts import assert_plain_logits_after_transfer
from tests.support.generating import Generator, ask

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("drafter", ["standalone", "eagle3"])
def test_triton_drafts_and_verifies_what_the_reference_does(device, monkeypatch, tmp_path, caplog, drafter):
    monkeypatch.setattr(pipelines, "resolve", lambda options, config, gpus: resolve(options, config, gpus=8))
    shape = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    draft = model = write_checkpoint(tmp_path / "model", intermediate_size=64, **shape)
    if drafter == "eagle3":
        torch.manual_seed(0)
        draft = Head(Oracle(model).model, range(3, 67), taps=[1], heads=2).save(tmp_path / "head")

    def generate(**flags):
        sizes = {"max_running_requests": 2, "speculative_num_draft_tokens": 2, "chunked_prefill_size": 16}
        pipeline = pipelines.LocalPipeline(model, draft=draft, dtype="float32", page_size=4, **sizes, **flags)
        if flags["device"] == "cuda":
            pipeline.runners[0].warm_up()
        run = Generator(pipeline)
        (answer,) = run.generate(ask(0, random_prompt(5), 5))
        assert run.counters["draft_tokens"] >= 2
        return [work.tokens for work in run.works], [logprob.value for _, logprob in answer]

    works, logprobs = generate(device=device.type, kernels="triton")
    expected_works, expected_logprobs = generate(device="cpu", kernels="reference")
    assert works == expected_works
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert "The drafter failed" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("qwen3.5", {"layer_types": ["full_attention"]}), ("glm-5.2", {"index_topk_pattern": "F", "index_topk": 3})],
)
def test_mtp_layers_give_the_logits_of_plain_torch_on_triton(device, monkeypatch, tmp_path, kind, sizes):
    monkeypatch.setattr(pipelines, "resolve", lambda options, config, gpus: resolve(options, config, gpus=8))
    plain = Mtp(tmp_path, kind, num_hidden_layers=1, hidden_size=64, intermediate_size=64, **sizes)
    flags = {"device": device.type, "kernels": "triton", "dtype": "float32", "max_running_requests": 2}
    flags |= {"speculative_algorithm": "mtp", "speculative_num_draft_tokens": 3, "page_size": 4}
    prefill, decode = (pipelines.LocalPipeline(plain.folder, role, **flags) for role in ("prefill", "decode"))
    if device.type == "cuda":
        decode.runners[0].warm_up()
    assert_plain_logits_after_transfer(plain, prefill, decode, random_prompt(6))


@pytest.mark.parametrize(("drafter", "scheme"), [("standalone", "awq"), ("eagle3", "fp8-block")])
def test_a_drafter_changes_no_bit_of_quantized_experts_in_the_deterministic_mode(
    device, monkeypatch, tmp_path, caplog, drafter, scheme
):
    monkeypatch.setattr(pipelines, "resolve", lambda options, config, gpus: resolve(options, config, gpus=8))
    shape = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    dense = write_checkpoint(tmp_path / "dense", "mixtral", intermediate_size=32, num_local_experts=2, **shape)
    draft = model = write_quantized(dense, tmp_path / "model", scheme)
    if drafter == "eagle3":
        torch.manual_seed(0)
        draft = Head(Oracle(dense).model, range(3, 67), taps=[1], heads=2).save(tmp_path / "head")

    def generate(**flags):
        mode = {"device": device.type, "kernels": "triton", "enable_deterministic_inference": True}
        dtype = "bfloat16" if device.type == "cuda" else "float32"
        pipeline = pipelines.LocalPipeline(model, dtype=dtype, page_size=4, max_running_requests=2, **mode, **flags)
        if device.type == "cuda":
            pipeline.runners[0].warm_up()
        run = Generator(pipeline)
        return run.generate(ask(0, random_prompt(3), 4)), run.counters["draft_tokens"]

    answers, drafted = generate(draft=draft, speculative_num_draft_tokens=2)
    assert drafted >= 2 and "The drafter failed" not in caplog.text
    assert (answers, 0) == generate()


@pytest.mark.slow
def test_steps_that_are_launched_ahead_of_a_draft_give_the_tokens_of_the_reference(
    device, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(pipelines, "resolve", lambda options, config, gpus: resolve(options, config, gpus=8))
    shape = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = write_checkpoint(tmp_path, intermediate_size=64, **shape)
    flags = {"dtype": "float32", "page_size": 4, "max_running_requests": 2, "chunked_prefill_size": 16}
    opened = ask(0, random_prompt(5), 9, repetition_penalty=1.5, logit_bias=((9, 0.5),))
    (expected,) = Generator(pipelines.LocalPipeline(model, device="cpu", kernels="reference", **flags)).generate(opened)

    flags |= {"device": device.type, "kernels": "triton", "speculative_num_draft_tokens": 2}
    pipeline = pipelines.LocalPipeline(model, draft=model, **flags)
    if device.type == "cuda":
        pipeline.runners[0].warm_up()
    run = Generator(pipeline, lookahead=True)
    (answer,) = run.generate(opened)
    assert [token for token, _ in answer] == [token for token, _ in expected]
    assert [each.value for _, each in answer] == pytest.approx([each.value for _, each in expected], abs=1e-3)
    assert any(work.slack for work in run.ahead) and "The drafter failed" not in caplog.text
    assert run.counters["accepted_draft_tokens"] < run.counters["draft_tokens"]
