"""Whole experts and a divided vocabulary on the ranks of real pipelines."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.checkpoints import Oracle, random_prompt
from benchmarks.harness.cluster import Server, wait_for
from benchmarks.harness.families import WRITERS
from tests.support.faults import FaultyServer

pytestmark = pytest.mark.slow


def scores_of(reply):
    return reply["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.timeout(900)
def test_an_answer_matches_transformers_and_keeps_its_bits_through_a_kill_in_each_role(tmp_path):
    folder, prompt = WRITERS["qwen2-moe"](tmp_path / "model", vocab_size=389), random_prompt(100)
    expected = Oracle(folder).greedy(prompt, 12)
    flags = "--tp 2 --ep-size 2 --prefill-pp 1 --chunked-prefill-size 16 --max-running-requests 4 --disable-radix-cache"
    flags += " --kv-cache-dtype float32"  # the oracle's arithmetic
    with FaultyServer(tmp_path, folder, *flags.split()) as server, ThreadPoolExecutor(1) as client:
        scores = scores_of(server.complete(prompt, 12, echo=True))
        assert scores[1:] == pytest.approx(expected.prompt_logprobs + expected.logprobs, abs=1e-3)

        for name, position in ("prefill-0", 64), ("decode-0", 105):
            victim, epoch = f"{name}/1", server.pipeline(name)["epoch"]
            process = server.process_of(victim)
            server.rules.set("pause", victim, at=position)
            reply = client.submit(server.complete, prompt, 12, echo=True)
            server.rules.struck("pause")
            process.kill()
            server.rules.clear()
            assert scores_of(reply.result()) == scores
            wait_for(lambda name=name, epoch=epoch: server.pipeline(name)["epoch"] == epoch + 1, "one replacement")
            server.assert_clean()


def test_padded_steps_that_are_launched_ahead_match_transformers_under_the_interpreter(tmp_path):
    """Only rank 0 has drawn the token that such a step begins with, and its row may be on the other rank."""
    pytest.importorskip("triton")
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 32, "num_attention_heads": 2}
    folder = WRITERS["qwen2-moe"](
        tmp_path, **shape, mlp_only_layers=[], num_experts=3, num_experts_per_tok=2, vocab_size=389
    )
    flags = "--tp 2 --enable-expert-parallel --prefill-replicas 0 --kernels triton --device cpu --dtype float32"
    prompts = [random_prompt(length, seed=length) for length in (5, 2, 3)]
    with Server(folder, *flags.split(), env={"TRITON_INTERPRET": "1"}) as server, ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda prompt: server.complete(prompt, 5), prompts))
        server.assert_clean()

    oracle = Oracle(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert scores_of(reply) == pytest.approx(oracle.greedy(prompt, 5).logprobs, abs=1e-3)
