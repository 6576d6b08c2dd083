"""Drafters with weights through a real cluster. Every other test of a default server runs the lookup drafter."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.harness.checkpoints import Oracle, random_prompt
from benchmarks.harness.eagle3 import Head
from benchmarks.harness.mtp import Mtp
from benchmarks.harness.replies import bits
from tests.support.faults import FaultyServer
from tests.support.generating import Generator, ask
from tests.support.pipelines import LocalPipeline

FLAGS = "--kv-cache-dtype float32 --chunked-prefill-size 24 --local-prefill-tokens 0 --max-total-tokens 320"
LAYOUTS = {
    "standalone": "--prefill-pp 1 --decode-pp 2",
    "eagle3": "--prefill-pp 2 --decode-pp 1 --kv-transport torch",
}
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 20}
ASKS = [
    {},
    {"temperature": 0.3, "seed": 3, "n": 2},
    {"presence_penalty": 0.4, "repetition_penalty": 1.1, "logprobs": 3},
    {"stop": ["e", "a"]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "numbers", "schema": SCHEMA}}},
]


def drafter_for(algorithm, model, folder):
    """A drafter, and the fields of a request about which it is often right."""
    if algorithm == "standalone":
        return model, {}
    torch.manual_seed(0)
    head = Head(Oracle(model).model, tokens=[40, 50], taps=[1, 2, 3])
    return head.save(folder, speculators=True), {"logit_bias": {"40": 100, "50": 100}}


def drafts(server):
    server.assert_clean()
    return server.metric("baton_draft_tokens_total"), server.metric("baton_accepted_draft_tokens_total")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("algorithm", [pytest.param("standalone", marks=pytest.mark.slow), "eagle3"])
def test_a_drafter_changes_no_bit_through_transfers_a_tiny_pool_and_a_kill_in_mid_draft(
    algorithm, cluster, tiny_model, tmp_path
):
    drafter, easy = drafter_for(algorithm, tiny_model, tmp_path / "head")
    flags = [*FLAGS.split(), *LAYOUTS[algorithm].split(), "--speculative-algorithm", algorithm.upper()]
    server = FaultyServer(tmp_path, tiny_model, *flags, "--speculative-draft-model-path", drafter)
    with server, ThreadPoolExecutor(len(ASKS)) as clients:
        prompt = random_prompt(60, seed=70)
        for turn in (prompt, prompt + random_prompt(30, seed=71)):
            events = list(server.stream(turn, 100, **easy))
            assert len(events) == 100
            assert bits(*events) == bits(cluster.complete(turn, 100, **easy))
        drafted, accepted = drafts(server)
        assert accepted > 10
        assert accepted == drafted or algorithm == "eagle3"

        def answers(of):
            prompts = [random_prompt(40, seed) for seed in range(len(ASKS))]
            return list(clients.map(lambda prompt, fields: bits(of.complete(prompt, 60, **fields)), prompts, ASKS))

        assert answers(server) == answers(cluster)

        victim = f"decode-0/{len(server.pipeline('decode-0')['stages']) - 1}"
        process = server.process_of(victim)
        server.rules.set("pause", victim, at=len(prompt) + 10, drafted=1)
        reply = clients.submit(server.complete, prompt, 100, **easy)
        server.rules.struck("pause")
        process.send_signal(signal.SIGKILL)
        server.rules.clear()
        assert bits(reply.result()) == bits(cluster.complete(prompt, 100, **easy))
        assert server.pipeline("decode-0")["epoch"] == 2
        server.assert_clean()
        assert "The drafter failed" not in server.log


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hybrids_own_drafter_changes_no_bit_under_tp_through_the_cache_and_a_kill_in_mid_draft(tmp_path):
    plain = Mtp(tmp_path, "qwen3.5-moe")
    tokens = plain.limit_to_two_tokens()
    lone = LocalPipeline(plain.folder, tp=2, kernels="native")

    def expected(prompt):
        (answer,) = Generator(lone).generate(ask(0, prompt, 60, logit_bias=tuple((token, 100.0) for token in tokens)))
        return [token for token, _ in answer], [logprob.value for _, logprob in answer]

    def served(prompt):
        bias = {str(token): 100 for token in tokens}
        (choice,) = server.complete(prompt, 60, logit_bias=bias, return_token_ids=True)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    flags = f"{FLAGS} --pp-size 1 --tp-size 2 --speculative-algorithm NEXTN --speculative-num-draft-tokens 3"
    with FaultyServer(tmp_path, plain.folder, *flags.split()) as server, ThreadPoolExecutor(1) as client:
        prompt = random_prompt(60, seed=70)
        answer = served(prompt)
        assert answer == expected(prompt)
        turn = prompt + answer[0] + random_prompt(30, seed=71)
        assert served(turn) == expected(turn)
        drafted, accepted = drafts(server)
        assert drafted > accepted > 0
        assert server.pipeline("decode-0")["counters"]["cached_tokens"] > len(prompt)

        victim = "decode-0/0"
        process = server.process_of(victim)
        server.rules.set("pause", victim, at=len(prompt), drafted=1)
        reply = client.submit(served, prompt)
        server.rules.struck("pause")
        process.send_signal(signal.SIGKILL)
        server.rules.clear()
        assert reply.result() == answer
        assert server.pipeline("decode-0")["epoch"] == 2
        server.assert_clean()
        assert "The drafter failed" not in server.log
