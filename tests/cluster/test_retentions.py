"""Windows and snapshots between real pipelines. Answers are compared, bit for bit, with those of one lone stage."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import wait_for
from benchmarks.harness.families import WRITERS
from benchmarks.harness.replies import assert_tiles
from tests.support.faults import FaultyServer
from tests.support.generating import Generator, ask
from tests.support.pipelines import LocalPipeline

FLAGS = "--kv-cache-dtype float32 --chunked-prefill-size 16 --local-prefill-tokens 0 --speculative-algorithm ngram"
ANSWER = 24


def expected(folder, prompt):
    (answer,) = Generator(LocalPipeline(folder, kernels="native")).generate(ask(0, prompt, ANSWER))
    return [token for token, _ in answer], [logprob.value for _, logprob in answer]


def answer_of(reply):
    (choice,) = reply["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("lfm2", "--prefill-pp 2 --decode-pp 1"),
        pytest.param("lfm2", "--prefill-pp 1 --decode-pp 3 --kv-transport torch", marks=pytest.mark.slow),
        pytest.param("glm4-moe", "--prefill-pp 2 --decode-pp 1", marks=pytest.mark.slow),
        pytest.param("deepseek-v3", "--prefill-pp 2 --decode-pp 1", marks=pytest.mark.slow),
        pytest.param("glm-moe-dsa", "--prefill-pp 2 --decode-pp 3", marks=pytest.mark.slow),
        pytest.param("qwen3.5", "--prefill-pp 2 --decode-pp 1", marks=pytest.mark.slow),
        pytest.param("nemotron-h", "--prefill-pp 1 --decode-pp 2", marks=pytest.mark.slow),
        pytest.param("gemma3", "--prefill-pp 2 --decode-pp 1", marks=pytest.mark.slow),
        pytest.param("gemma4", "--prefill-pp 2 --decode-pp 1", marks=pytest.mark.slow),
        pytest.param("gpt-oss", "--prefill-pp 1 --decode-pp 2", marks=pytest.mark.slow),
    ],
)
def test_a_chat_keeps_its_bits_through_the_cache_and_a_kill_of_each_stage(tmp_path, family, layout):
    folder = WRITERS[family](tmp_path / "model")
    with FaultyServer(tmp_path, folder, *FLAGS.split(), *layout.split()) as server, ThreadPoolExecutor(1) as client:
        complete = partial(server.complete, max_tokens=ANSWER, return_token_ids=True)
        prompt = random_prompt(900)
        tokens, _ = first = answer_of(complete(prompt))
        assert first == expected(folder, prompt)
        server.assert_clean()
        paging = LocalPipeline(folder).plan.paging
        sent = server.pipeline("prefill-0")["counters"]["kv_bytes_sent"]
        assert sent <= 899 * paging.token_bytes + 12 * paging.largest_point, "other state goes only at resume points"

        turn = prompt + tokens + random_prompt(40, seed=1)
        reply = complete(turn)
        assert answer_of(reply) == expected(folder, turn)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == (900 + ANSWER - 1) // 16 * 16

        stages = [(each["id"], stage) for each in server.state()["pipelines"] for stage in range(len(each["stages"]))]
        for seed, (name, stage) in enumerate(stages):
            prompt, victim, epoch = random_prompt(300, seed + 2), f"{name}/{stage}", server.pipeline(name)["epoch"]
            process = server.process_of(victim)
            server.rules.set("pause", victim, at=280 if name == "prefill-0" else 308)
            reply = client.submit(complete, prompt)
            server.rules.struck("pause")
            process.kill()
            server.rules.clear()
            assert answer_of(reply.result()) == expected(folder, prompt)
            if name == "prefill-0":
                assert_tiles(server.trace(reply.result()["id"])["chunks"], 0, 299)
            wait_for(lambda name=name, epoch=epoch: server.pipeline(name)["epoch"] == epoch + 1, "one replacement")
            server.assert_clean()
