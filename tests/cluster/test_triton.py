"""The GPU's code path through a real cluster, on a CPU: Triton's interpreter, padded steps and gloo in NCCL's place."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from benchmarks.harness.cluster import Server
from tests.support.faults import FaultyServer, Rules

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def test_the_interpreted_kernels_match_transformers_through_the_whole_cluster(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=2)
    flags = ["--device", "cpu", "--kernels", "triton", "--dtype", "float32"]
    flags += ["--kv-transport", "torch", "--chunked-prefill-size", 16, "--local-prefill-tokens", 4]
    prompts = [random_prompt(length, seed=length) for length in (19, 3, 9)]
    with Server(folder, *flags, env={"TRITON_INTERPRET": "1"}) as server, ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda prompt: server.complete(prompt, 4), prompts))
        state = server.assert_clean()

    oracle = Oracle(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert logprobs == pytest.approx(oracle.greedy(prompt, 4).logprobs, abs=1e-3)
    assert {pipeline["kernels"] for pipeline in state["pipelines"]} == {"triton"}
    (prefill,) = (pipeline for pipeline in state["pipelines"] if pipeline["role"] == "prefill")
    assert prefill["kv_bytes_sent"]["torch"] == (18 + 8) * 2 * 2 * 2 * 32 * 4


def test_the_deterministic_mode_keeps_its_bits_across_chunks_layouts_and_batch_mates(tmp_path, monkeypatch):
    """The links of the second prefill stage fail their tests, so half of the KV goes by ZeroMQ."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = write_checkpoint(tmp_path / "model", num_hidden_layers=2, **shape)
    Rules(tmp_path).set("test", "prefill-0/1")
    flags = ["--device", "cpu", "--kernels", "triton", "--dtype", "float32", "--enable-deterministic-inference"]
    flags += ["--chunked-prefill-size", 12, "--local-prefill-tokens", 0, "--page-size", 4, "--max-running-requests", 2]
    flags += ["--speculative-algorithm", "ngram"]
    prompt = random_prompt(6) * 3

    with FaultyServer(tmp_path, folder, *flags) as server, ThreadPoolExecutor(1) as threads:

        def answer():
            return server.complete(prompt, 3, temperature=0.8, seed=1, logprobs=3)["choices"][0]["logprobs"]

        def flush():
            server.assert_clean()
            server.http.post("/flush_cache").raise_for_status()

        in_two_stages = answer()
        assert "The link from prefill-0/1 to decode-0/0 failed its test (planted), so it falls back" in server.log
        assert server.log.count("failed its test") == 1
        flush()
        server.http.post("/admin/scale", json={"prefill": 0}).raise_for_status()
        server.complete(prompt[:5], 1)  # its cached block moves the edges of the chunks
        mate = threads.submit(server.complete, random_prompt(3, seed=1), 6)
        assert answer() == in_two_stages
        mate.result()
        server.assert_clean()
