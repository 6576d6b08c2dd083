"""Each family, AWQ and tensor parallelism through a real cluster, against transformers in float32.

A server is slow to start, so each one combines a family with a layout. tests/common/models crosses them in full.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from benchmarks.harness.checkpoints import (
    EOS,
    VOCAB_SIZE,
    Oracle,
    edit_config,
    random_prompt,
    write_checkpoint,
)
from benchmarks.harness.cluster import Server, is_alive, wait_for
from benchmarks.harness.quantized import write_quantized

pytestmark = pytest.mark.slow

SHORT = {"original_max_position_embeddings": 64, "rope_theta": 10000.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
WINDOWED = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2}
FLAGS = "--kv-cache-dtype float32 --chunked-prefill-size 37 --local-prefill-tokens 0 --max-running-requests 8"


@dataclass(frozen=True)
class Case:
    family: str
    overrides: dict
    flags: str
    shards: tuple[int, int]  # of prefill and of decode
    awq_group: int | None = None


CASES = {
    "mistral PP2 to TP2": Case("mistral", {"sliding_window": 24}, "--prefill-pp 2 --decode-tp 2", (2, 2)),
    "qwen3 TP2 PP2 to one stage": Case(
        "qwen3", WINDOWED | {"head_dim": 128, "attention_bias": True}, "--prefill-tp 2 --prefill-pp 2", (4, 1)
    ),
    # Two KV heads, so each lies on two of the four ranks.
    "llama3 TP4 to TP2": Case(
        "llama",
        {"head_dim": 64, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
        "--prefill-tp 4 --prefill-pp 1 --decode-tp 2",
        (4, 2),
    ),
    "qwen2 on the reference kernels": Case(
        "qwen2",
        WINDOWED
        | {"rope_parameters": {"rope_type": "yarn", "factor": 64.0} | SHORT}
        | {"tie_word_embeddings": True, "vocab_size": VOCAB_SIZE + 128, "max_shard_size": "400KB"},
        "--prefill-pp 1 --kernels reference",
        (1, 1),
    ),
    "llama2 AWQ": Case(
        "llama",
        {"num_key_value_heads": 4, "head_dim": 96}
        | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}},
        "--prefill-pp 1",
        (1, 1),
        awq_group=128,
    ),
}
SECOND_EOS_PROMPT = random_prompt(30, seed=9)


@dataclass(frozen=True)
class Served:
    case: Case
    server: Server
    oracle: Oracle

    def assert_greedy(self, prompt, tokens, logprobs):
        """The oracle reads our own tokens, so that a near tie cannot send the two apart."""
        tolerance = 2e-3 if self.case.awq_group else 1e-3
        rows = self.oracle.distributions(prompt + tokens)[:-1]
        expected = rows[torch.arange(len(rows)), (prompt + tokens)[1:]]
        assert len(logprobs) in (len(tokens), len(rows))
        assert logprobs == pytest.approx(expected[-len(logprobs) :].tolist(), abs=tolerance)
        assert (rows.amax(1) - expected)[-len(tokens) :].max() < tolerance

    def answer(self, prompt, count, echo=False):
        """Checks the reply, and returns its id and its tokens."""
        reply = self.server.complete(prompt, count, echo=echo, return_token_ids=True)
        tokens, logprobs = reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["token_logprobs"][echo:]
        assert (len(tokens), len(logprobs)) == (count, count + echo * (len(prompt) - 1))
        self.assert_greedy(prompt, tokens, logprobs)
        return reply["id"], tokens


@pytest.fixture(scope="module", params=list(CASES))
def served(request, tmp_path_factory):
    case = CASES[request.param]
    folder = reference = write_checkpoint(tmp_path_factory.mktemp("model"), case.family, **case.overrides)
    if case.awq_group:
        reference = write_quantized(
            folder, tmp_path_factory.mktemp("dequantized"), "awq", case.awq_group, dequantized=True
        )
        folder = write_quantized(folder, tmp_path_factory.mktemp("awq"), "awq", case.awq_group)
    oracle = Oracle(reference)
    second_eos = oracle.greedy(SECOND_EOS_PROMPT, 1).tokens[0]
    edit_config(folder, file="generation_config.json", eos_token_id=[EOS, second_eos])
    with Server(folder, *FLAGS.split(), *case.flags.split()) as server:
        yield Served(case, server, oracle)


def test_prompts_longer_than_the_window_match_transformers(served):
    server = served.server
    assert tuple(len(server.pipeline(name)["stages"]) for name in ("prefill-0", "decode-0")) == served.case.shards
    prompts = [random_prompt(length, seed=length) for length in (150, 75, 38, 2)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(lambda prompt: served.answer(prompt, 12, echo=True), prompts))
    for prompt, (request, _) in zip(prompts, answers, strict=True):
        chunks = server.trace(request)["chunks"]
        assert {chunk["computed_by"] for chunk in chunks} == {"prefill-0"}
        assert sum(chunk["end"] - chunk["start"] for chunk in chunks) == len(prompt) - 1
    server.assert_clean()


def test_a_second_turn_fetches_its_kv_back_across_the_layouts(served):
    first = random_prompt(40, seed=1)
    _, reply = served.answer(first, 60)
    served.server.assert_clean()
    before = served.server.pipeline("prefill-0")["prompt_tokens_computed"]
    served.answer(first + reply + random_prompt(30, seed=2), 8)
    served.server.assert_clean()
    # Decode has six full blocks of the 129 tokens, and prefill only two of them.
    assert served.server.pipeline("prefill-0")["prompt_tokens_computed"] - before == 129 - 6 * 16


def test_any_of_the_eos_ids_ends_an_answer(served):
    reply = served.server.complete(SECOND_EOS_PROMPT, 8, ignore_eos=False)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


# pytest shares a server between tests by its place in their lists, so this one is the first of CASES.
@pytest.mark.parametrize("served", ["mistral PP2 to TP2"], indirect=True)
def test_a_killed_rank_replaces_its_pipeline_and_the_stream_goes_on(served):
    server, prompt, count = served.server, random_prompt(50, seed=3), 300
    old = server.pipeline("decode-0")
    events = server.stream(prompt, count, return_token_ids=True)
    first = next(events)
    os.kill(old["stages"][1]["pid"], signal.SIGKILL)
    choices = [event["choices"][0] for event in (first, *events)]

    tokens = [token for choice in choices for token in choice["token_ids"]]
    assert len(tokens) == count
    served.assert_greedy(prompt, tokens, [value for each in choices for value in each["logprobs"]["token_logprobs"]])
    assert server.trace(first["id"])["attempts"] == 2
    server.assert_clean()
    assert (server.pipeline("prefill-0")["epoch"], server.pipeline("decode-0")["epoch"]) == (1, old["epoch"] + 1)
    survivor = old["stages"][0]["pid"]
    wait_for(lambda: survivor not in [each.pid for each in server.descendants() if is_alive(each)], "rank 0 to end")


@pytest.mark.parametrize(
    ("flags", "lost_bytes", "cause"),
    [("", 1, "model.safetensors is truncated"), ("--decode-tp 3", 0, "--decode-tp 3 does not divide")],
)
def test_a_model_that_cannot_be_served_is_refused_before_ray_starts(tmp_path, flags, lost_bytes, cause):
    weights = write_checkpoint(tmp_path) / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - lost_bytes)
    server = Server(tmp_path, *flags.split())
    try:
        assert server.process.wait(120) == 1
    finally:
        server.stop()
    _opening, sentence = server.log.splitlines()
    assert cause in sentence
