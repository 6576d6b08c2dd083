"""Each kind of state between real pipelines. Answers are compared, bit for bit, with those of one lone stage."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from baton.common.plan.pages import ALIGNMENT
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import wait_for
from benchmarks.harness.families import WRITERS
from benchmarks.harness.replies import assert_tiles
from tests.support.faults import FaultyServer
from tests.support.generating import Generator, ask
from tests.support.pipelines import LocalPipeline

FLAGS = "--kv-cache-dtype float32 --chunked-prefill-size 16 --local-prefill-tokens 0 --speculative-algorithm ngram"
ANSWER, POOL = 24, 1024
CASES = [  # family, PP of prefill, PP of decode, TP of both, transport
    ("lfm2", 2, 1, 1, "zmq"),
    ("lfm2", 1, 3, 1, "torch"),
    ("glm4-moe", 2, 1, 1, "zmq"),
    ("minimax-m2", 1, 1, 2, "zmq"),
    ("qwen2-moe", 1, 2, 1, "zmq"),
    ("qwen3-next", 1, 1, 2, "zmq"),
    ("qwen3.5", 2, 1, 1, "zmq"),
    ("qwen3.5-moe-multimodal", 1, 2, 1, "zmq"),
    ("deepseek-v3", 2, 1, 1, "zmq"),
    ("glm4-moe-lite", 1, 2, 1, "zmq"),
    ("deepseek-v32", 1, 1, 2, "zmq"),
    ("glm-moe-dsa", 2, 3, 1, "zmq"),
    ("nemotron-h", 1, 2, 1, "zmq"),
    ("gpt-oss", 1, 2, 1, "zmq"),
    ("gemma3", 2, 1, 1, "zmq"),
    ("gemma4", 2, 1, 1, "zmq"),
]


def expected(lone, prompt, count=ANSWER):
    (answer,) = Generator(lone).generate(ask(0, prompt, count))
    return [token for token, _ in answer], [logprob.value for _, logprob in answer]


def answer_of(reply):
    (choice,) = reply["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("family", "prefill_pp", "decode_pp", "tp", "transport"), CASES)
def test_a_chat_keeps_its_bits_through_the_cache_preemption_and_a_kill_of_each_stage(
    tmp_path, family, prefill_pp, decode_pp, tp, transport
):
    folder = WRITERS[family](tmp_path / "model")
    lone = LocalPipeline(folder, tp=tp, kernels="native")
    layout = f"--prefill-pp {prefill_pp} --decode-pp {decode_pp} --prefill-tp {tp} --decode-tp {tp}"
    flags = f"{FLAGS} {layout} --kv-transport {transport} --max-total-tokens {POOL}"
    with FaultyServer(tmp_path, folder, *flags.split()) as server, ThreadPoolExecutor(3) as client:
        complete = partial(server.complete, max_tokens=ANSWER, return_token_ids=True)
        prompt = random_prompt(900)
        tokens, _ = first = answer_of(complete(prompt))
        assert first == expected(lone, prompt)
        server.assert_clean()
        paging = lone.plan.paging
        sent = server.pipeline("prefill-0")["counters"]["kv_bytes_sent"]
        padding = prefill_pp * decode_pp * ALIGNMENT  # of the last chunk's pieces, as it is no whole block
        assert sent <= tp * (899 * paging.token_bytes + 12 * paging.largest_point + padding), (
            "other state goes only at resume points"
        )

        turn = prompt + tokens + random_prompt(40, seed=1)
        reply = complete(turn)
        assert answer_of(reply) == expected(lone, turn)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == (900 + ANSWER - 1) // 16 * 16

        server.rules.set("pause", "decode-*", at=0)
        prompts = [random_prompt(40, seed) for seed in (20, 21, 22)]
        replies = [client.submit(complete, each, max_tokens=POOL // 2) for each in prompts]
        wait_for(
            lambda: sum(server.metric(f"vllm:num_requests_{state}") for state in ("waiting", "running")) == 3, "all"
        )
        server.rules.clear()
        assert [answer_of(each.result()) for each in replies] == [expected(lone, each, POOL // 2) for each in prompts]
        assert server.pipeline("decode-0")["counters"]["preemptions"]

        stages = [(each["id"], stage) for each in server.state()["pipelines"] for stage in range(len(each["stages"]))]
        for seed, (name, stage) in enumerate(stages):
            prompt, victim, epoch = random_prompt(300, seed + 2), f"{name}/{stage}", server.pipeline(name)["epoch"]
            process = server.process_of(victim)
            server.rules.set("pause", victim, at=280 if name == "prefill-0" else 308)
            reply = client.submit(complete, prompt)
            server.rules.struck("pause")
            process.kill()
            server.rules.clear()
            assert answer_of(reply.result()) == expected(lone, prompt)
            if name == "prefill-0":
                assert_tiles(server.trace(reply.result()["id"])["chunks"], 0, 299)
            wait_for(lambda name=name, epoch=epoch: server.pipeline(name)["epoch"] == epoch + 1, "one replacement")
            server.assert_clean()
