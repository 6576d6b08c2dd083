"""`baton serve` on whatever GPUs there are, against transformers."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from benchmarks.harness.cluster import Server, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]

FLAGS = ["--chunked-prefill-size", 64, "--max-total-tokens", 4096, "--max-running-requests", 8]
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), head_dim=128)


def generate(server, prompt, count):
    body = {"input_ids": prompt, "return_logprob": True}
    body["sampling_params"] = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
    return server.http.post("/generate", json=body).raise_for_status().json()["meta_info"]["output_token_logprobs"]


def assert_greedy(folder, prompt, outputs, count, tolerance):
    """Rounding may break a near tie the other way, so the oracle follows our tokens."""
    logprobs, tokens, _ = zip(*outputs, strict=True)
    rows = Oracle(folder).distributions([*prompt, *tokens[:-1]])[-count:]
    assert logprobs == pytest.approx(rows[range(count), tokens].tolist(), abs=tolerance)
    assert logprobs == pytest.approx(rows.amax(1).tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        ("bfloat16", "--prefill-replicas 1"),
        ("float32", "--prefill-replicas 0"),
        ("float32", "--prefill-pp 2 --decode-pp 2"),
        ("float32", "--prefill-pp 1 --prefill-tp 2"),
    ],
)
def test_a_layout_matches_transformers(folder, dtype, layout):
    prompts = [random_prompt(length, seed=length) for length in (1, 19, 65, 300, 1000)]
    with Server(folder, *FLAGS, "--dtype", dtype, "--kv-cache-dtype", dtype, *layout.split()) as server:
        with ThreadPoolExecutor(len(prompts)) as threads:
            replies = list(threads.map(lambda prompt: generate(server, prompt, 24), prompts))
        state = server.assert_clean()
    assert {(pipeline["kernels"], pipeline["epoch"]) for pipeline in state["pipelines"]} == {("triton", 1)}
    for prompt, outputs in zip(prompts, replies, strict=True):
        assert_greedy(folder, prompt, outputs, 24, TOLERANCE[dtype])


def test_the_deterministic_mode_gives_the_same_bits_in_every_layout_and_after_a_crash(folder):
    prompts = [random_prompt(length, seed=length) * 2 for length in (1, 19, 65, 300)]
    flags = [*FLAGS[2:], "--enable-deterministic-inference"]
    with Server(folder, *flags, "--prefill-replicas", 0) as server:
        alone = [generate(server, prompt, 600) for prompt in prompts]
    flags += ["--prefill-pp", 2, "--decode-pp", 2, "--chunked-prefill-size", 37, "--speculative-algorithm", "ngram"]
    with Server(folder, *flags) as server, ThreadPoolExecutor(len(prompts)) as threads:
        assert list(threads.map(lambda prompt: generate(server, prompt, 600), prompts)) == alone
        decode = server.process_of("decode-0/0")
        from_the_cache = threads.map(lambda prompt: generate(server, prompt, 600), prompts)
        wait_for(lambda: server.pipeline("decode-0")["blocks"]["held"], "the requests to start")
        decode.kill()
        assert list(from_the_cache) == alone


def test_roles_that_share_a_gpu_pass_kv_on_it_with_the_same_bits_after_either_is_killed(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    flags = ["--prefill-pp", 2, "--kv-transport", "ipc", "--enable-deterministic-inference", "--disable-radix-cache"]
    prompt = random_prompt(1000)
    with Server(folder, *FLAGS, *flags) as server, ThreadPoolExecutor(3) as threads:
        expected = generate(server, prompt, 8)
        for victim in ("prefill-0/1", "decode-0/0"):
            process, before = server.process_of(victim), server.metric("baton_chunks_committed_total")
            replies = threads.map(lambda _: generate(server, prompt, 8), range(60))
            wait_for(lambda before=before: server.metric("baton_chunks_committed_total") > before, "a chunk")
            process.kill()
            assert list(replies) == [expected] * 60
            server.assert_clean()
    assert_greedy(folder, prompt, expected, 8, TOLERANCE["bfloat16"])


def test_a_stream_survives_a_killed_decode_stage(folder):
    prompt, count = random_prompt(100), 3000
    with Server(folder, *FLAGS, "--dtype", "float32", "--kv-cache-dtype", "float32") as server:
        decode = server.process_of("decode-0/0")
        with ThreadPoolExecutor(1) as threads:
            reply = threads.submit(generate, server, prompt, count)
            wait_for(lambda: server.pipeline("decode-0")["blocks"]["held"] > 32, "some hundred tokens")
            decode.kill()
        server.assert_clean()
        assert server.trace(server.get("/admin/requests")["requests"][0]["id"])["attempts"] > 1
    assert_greedy(folder, prompt, reply.result(), count, TOLERANCE["float32"])
