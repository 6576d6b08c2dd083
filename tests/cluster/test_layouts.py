"""Any layout gives the answer of transformers, and the same bits as any other."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.checkpoints import Oracle, random_prompt
from benchmarks.harness.cluster import BATON, Server
from benchmarks.harness.replies import assert_tiles, bits
from tests.support.faults import FaultyServer

LENGTHS = (1, 2, 15, 16, 17, 18, 33, 200, 2000)
PROMPTS = [random_prompt(length, seed=length) for length in LENGTHS]
SEEDED = {"temperature": 1.0, "top_p": 0.95, "top_k": 50, "seed": 5}
ASKS = [(prompt, fields) for prompt in PROMPTS for fields in ({}, SEEDED, {"echo": True})]
ONE_CORE = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *BATON)
LAYOUTS = {
    "1 to 1 on one thread": "--prefill-pp 1 --chunked-prefill-size 512 --page-size 32",
    "3 to 2": "--prefill-pp 3 --decode-pp 2 --chunked-prefill-size 23 --page-size 5",
    "2 to 4 over ipc": "--decode-pp 4 --chunked-prefill-size 100 --local-prefill-tokens 20 --kv-transport ipc",
    "4 to 3 over torch": "--prefill-pp 4 --decode-pp 3 --chunked-prefill-size 256 --kv-transport torch",
    "colocated": "--prefill-replicas 0 --decode-pp 2 --chunked-prefill-size 48 --disable-radix-cache",
}


def flush(server):
    server.http.post("/flush_cache").raise_for_status()


@pytest.fixture(scope="module")
def expected(cluster):
    """From two stages into one: each request by itself, on a cold cache."""
    answers = []
    for prompt, fields in ASKS:
        flush(cluster)
        answers.append(bits(cluster.complete(prompt, **fields)))
    return answers


@pytest.fixture(scope="module")
def oracle(tiny_model):
    oracle = Oracle(tiny_model)
    return [oracle.greedy(prompt, 8) for prompt in PROMPTS]


def assert_matches(server, oracle):
    for prompt, wanted in zip(PROMPTS, oracle, strict=True):
        greedy = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
        reply = server.http.post("/generate", json={"input_ids": prompt, "sampling_params": greedy})
        assert reply.json()["output_ids"] == wanted.tokens
        logprobs = [logprob for _, logprob in bits(server.complete(prompt, echo=True))[0]]
        assert logprobs[1:] == pytest.approx(wanted.prompt_logprobs + wanted.logprobs, abs=1e-3)


def assert_same_bits(server, expected):
    with ThreadPoolExecutor(len(ASKS)) as clients:
        for _ in ("cold", "warm"):
            assert list(clients.map(lambda ask: bits(server.complete(ask[0], **ask[1])), ASKS)) == expected


def test_two_stages_into_one_match_transformers_whatever_the_batch_mates_and_the_cache(cluster, expected, oracle):
    flush(cluster)
    assert_same_bits(cluster, expected)
    assert_matches(cluster, oracle)
    cluster.assert_clean()


def assert_stages_overlap(server):
    """A slot is a step that began only after the slot before it had ended."""
    server.rules.take_steps()
    server.rules.set("slow", "prefill-*", seconds=0.25)
    server.complete(random_prompt(1184 + 1, seed=99), 1)  # eight chunks, which shrink as they go
    server.rules.clear()
    steps = [step for step in server.rules.take_steps() if step["shard"].startswith("prefill")]
    slot_of, slots = {}, 0
    for step in steps:
        if "begins" in step:
            slot_of[step["shard"]] = slots + 1
        else:
            slots = max(slots, slot_of[step["shard"]])
    assert len(steps) == 2 * 32
    assert 11 <= slots <= 13


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.slow] if "4" in name else []) for name in LAYOUTS]
)
def test_a_layout_matches_transformers_with_the_same_bits(layout, tiny_model, tmp_path, expected, oracle):
    flags = ["--kv-cache-dtype", "float32", *LAYOUTS[layout].split()]
    if "torch" in layout:
        server = FaultyServer(tmp_path, tiny_model, *flags)
    else:
        server = Server(tiny_model, *flags, command=ONE_CORE if "one thread" in layout else BATON)
    with server:
        assert_same_bits(server, expected)
        assert_matches(server, oracle)
        if "torch" in layout:
            assert_stages_overlap(server)
        first, *_ = pipelines = server.assert_clean()["pipelines"]
        assert {(each["kernels"], each["epoch"]) for each in pipelines} == {("native", 1)}
        assert len({stage["pid"] for each in pipelines for stage in each["stages"]}) == sum(
            len(each["stages"]) for each in pipelines
        )
        sent = first["kv_bytes_sent"][layout.partition(" over ")[2] or "zmq"]
        assert (sent > 0) == (layout != "colocated")


def test_decode_is_sent_only_what_it_lacks(cluster):
    prompt = random_prompt(100, seed=41)
    cluster.complete(prompt[:70], 1)
    before = cluster.pipeline("prefill-0")
    reply = cluster.complete(prompt, 1)
    after = cluster.pipeline("prefill-0")
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    assert_tiles(cluster.trace(reply["id"])["chunks"], 64, 99)
    assert after["prompt_tokens_computed"] - before["prompt_tokens_computed"] == 35
    assert after["kv_bytes_sent"]["zmq"] - before["kv_bytes_sent"]["zmq"] == 35 * (4 * 2 * 2 * 32 * 4)


def test_a_second_turn_fetches_the_first_answer_from_decode(cluster):
    prompt = random_prompt(20, seed=42)
    greedy = {"max_new_tokens": 61, "temperature": 0, "ignore_eos": True}
    answer = cluster.http.post("/generate", json={"input_ids": prompt, "sampling_params": greedy}).json()["output_ids"]
    second = prompt + answer + random_prompt(10, seed=43)
    before = cluster.pipeline("prefill-0")["prompt_tokens_computed"]
    fetched = bits(cluster.complete(second))
    assert cluster.pipeline("prefill-0")["prompt_tokens_computed"] - before == 10
    flush(cluster)
    assert bits(cluster.complete(second)) == fetched


def test_stages_run_at_the_priority_of_the_command_that_started_them(cluster):
    priorities = {cluster.process_of(shard).nice() for shard in ("prefill-0/0", "prefill-0/1", "decode-0/0")}
    assert priorities == {os.nice(0)}
