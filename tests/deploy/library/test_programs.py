"""Whole programs on real engines."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import is_alive, wait_for

pytestmark = pytest.mark.slow

OPENING = """
import json, os, signal, subprocess, sys
import psutil
from baton import LLM, SamplingParams, StructuredOutputsParams

def start():
    return LLM(sys.argv[1], device="cpu", prefill_replicas=0, max_total_tokens=4096, kv_cache_dtype="float32")

def settings():
    return dict(os.environ), [signal.getsignal(number) for number in signal.Signals]
"""
CARELESS = """
signal.signal(signal.SIGINT, signal.default_int_handler)
before = settings()
llm = start()
assert [each for each in psutil.Process().net_connections() if each.status == "LISTEN"] == []
sides = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["port", "starboard"]))
assert llm.chat([{"role": "user", "content": "Hi"}], sides, use_tqdm=False)[0].outputs[0].text in ("port", "starboard")
try:
    print("busy", flush=True)
    llm.generate(["Hi"] * 500, SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
except KeyboardInterrupt:
    params = SamplingParams(max_tokens=8, seed=3, logprobs=0, ignore_eos=True)
    answer = llm.generate(json.loads(sys.argv[2]), params, use_tqdm=False)[0].outputs[0]
    print(json.dumps([scores[token].logprob for token, scores in zip(answer.token_ids, answer.logprobs)]))
assert settings() == before
"""
BESIDE_RAY = """
from baton.deploy.cluster.ray_session import local_ray

with local_ray(1, 0):  # so that this Ray too contacts nobody
    import ray

    kept, before, child = ray.put("mine"), settings(), subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with start() as llm:
        assert llm.generate("Hi", SamplingParams(min_tokens=16))[0].outputs[0].finish_reason == "length"
    assert (ray.get(kept), settings(), child.poll()) == ("mine", before, None)
"""


@contextmanager
def program(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, *map(str, arguments)], process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def test_a_careless_script_survives_ctrl_c_gets_the_servers_bits_and_leaves_nothing(tiny_model, cluster, tmp_path):
    prompt = random_prompt(40)
    (script := tmp_path / "script.py").write_text(OPENING + CARELESS)
    with program(script, tiny_model, json.dumps(prompt)) as process:
        assert process.stdout.readline() == "busy\n", process.communicate()
        family = process.children(recursive=True)
        expected = cluster.complete(prompt, temperature=1, seed=3, logprobs=0, ignore_eos=True)
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert json.loads(output) == expected["choices"][0]["logprobs"]["token_logprobs"]
    assert not any(map(is_alive, family))


def test_a_program_keeps_its_own_ray_and_children(tiny_model):
    with program("-c", OPENING + BESIDE_RAY, tiny_model) as process:
        _, errors = process.communicate()
    assert process.returncode == 0, errors


def test_a_killed_batch_leaves_no_process_and_resumes(tiny_model, tmp_path):
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    with requests.open("w") as file:
        for number in range(200):
            body = {"prompt": random_prompt(8, number), "max_tokens": 32, "ignore_eos": True}
            print(
                json.dumps({"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body}),
                file=file,
            )
    command = ["-m", "baton.deploy.command.cli", "run-batch", tiny_model, "-i", requests, "-o", results]
    command += ["--device=cpu", "--prefill-replicas=0", "--max-total-tokens=4096"]
    with program(*command, "--max-num-seqs=1") as process:
        wait_for(lambda: results.exists() and results.stat().st_size, "a result")
        family = process.children(recursive=True)
        process.kill()
    wait_for(lambda: not any(map(is_alive, family)), "the end of its processes")
    before = results.read_text()
    with program(*command) as process:
        _, log = process.communicate()
    assert process.returncode == 0 and f"Running {200 - len(before.splitlines())} of 200" in log, log
    assert results.read_text().startswith(before)
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    assert sorted(int(line["custom_id"]) for line in lines if not line["error"]) == list(range(200))
