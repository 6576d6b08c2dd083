"""FP8 weights with an FP8 KV cache, through a real cluster."""

import os
import signal

import pytest

from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import Server
from benchmarks.harness.quantized import write_quantized

pytestmark = pytest.mark.slow

FLAGS = "--kv-cache-dtype fp8_e4m3 --prefill-pp 1 --chunked-prefill-size 37 --local-prefill-tokens 0"
TOKEN_BYTES = 4 * 2 * 2 * 32  # layers, keys and values, KV heads, and one byte a feature


def test_kv_travels_in_8_bits_and_keeps_its_bits_when_decode_is_killed(tiny_model, tmp_path):
    prompt, count = random_prompt(50), 300
    with Server(write_quantized(tiny_model, tmp_path, "fp8-block"), *FLAGS.split()) as server:
        expected = server.complete(prompt, count)["choices"][0]["logprobs"]["token_logprobs"]
        assert server.assert_clean()["pipelines"][0]["kv_bytes_sent"]["zmq"] == 49 * TOKEN_BYTES

        victim = server.pipeline("decode-0")["stages"][0]["pid"]
        events = server.stream(prompt, count)
        first = next(events)
        os.kill(victim, signal.SIGKILL)
        choices = [event["choices"][0] for event in (first, *events)]

        assert server.trace(first["id"])["attempts"] == 2
        assert [value for choice in choices for value in choice["logprobs"]["token_logprobs"]] == expected
