"""Batch files and the Python API.

    python -m benchmarks.offline batch [--vllm PATH] [--flags FLAGS]   `run-batch`, beside vLLM's
    python -m benchmarks.offline api                                   the same prompts from Python and over HTTP
    python -m benchmarks.offline memory [--lines N]                    a long file, on a scripted backend

The chats take turns at four system prompts. Speculation is off, since answers of a forced length loop.
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
import psutil

from baton import LLM, SamplingParams
from baton.common.checkpoints.tokenizer import export
from baton.deploy.command import run_batch
from baton.deploy.config import Config
from benchmarks import servers
from benchmarks.harness.echo import EchoEngine

WORDS = ("river", "stone", "market", "engine", "winter", "garden", "letter", "bridge", "doctor", "music", "table")
SYSTEM_WORDS, QUESTION_WORDS, ANSWER_TOKENS = 128, 24, 32
SAMPLING: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "max_tokens": ANSWER_TOKENS}
CONTEXT = 2048


def chats(count: int, seed: int = 0) -> list[list[dict[str, str]]]:
    draw = random.Random(seed)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=words))}

    systems = [message("system", SYSTEM_WORDS) for _ in range(4)]
    return [[systems[number % 4], message("user", QUESTION_WORDS)] for number in range(count)]


def batch_line(number: int, url: str, body: dict[str, Any]) -> str:
    return json.dumps({"custom_id": f"request-{number}", "method": "POST", "url": url, "body": body}) + "\n"


def time_batch(name: str, launch: servers.Launch, begins: str, requests: Path, count: int) -> None:
    """The run lasts from the line of its log that has `begins` until its last write."""
    results = requests.with_name(f"{name}.jsonl")
    command = [*launch.command, "-i", str(requests), "-o", str(results)]
    command[command.index("serve") : command.index("serve") + 1] = ["run-batch", "--model"]
    launched = time.time()
    environment = os.environ | launch.environment | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        log = [(time.time(), line) for line in run.stdout or ()]
    whole = time.time() - launched
    if run.returncode:
        sys.exit("".join(line for _, line in log))
    seconds = results.stat().st_mtime - next(moment for moment, line in log if begins in line)
    usages = [json.loads(line)["response"]["body"]["usage"] for line in results.read_text().splitlines()]
    tokens = sum(usage["completion_tokens"] for usage in usages)
    assert tokens == count * ANSWER_TOKENS
    prompts = sum(usage["prompt_tokens"] for usage in usages)
    print(f"{name}: {prompts} prompt tokens, {tokens} generated in {seconds:.1f} s, {tokens / seconds:.0f} tokens/s;")
    print(f"  the whole command took {whole:.1f} s", flush=True)
    if details := [usage["prompt_tokens_details"] for usage in usages if usage.get("prompt_tokens_details")]:
        print(f"  {sum(each['cached_tokens'] for each in details)} prompt tokens were cached", flush=True)


def batch(arguments: argparse.Namespace, scratch: Path) -> None:
    folder = servers.model_folder(servers.DEFAULT_MODEL)
    requests = scratch / "requests.jsonl"
    bodies = [{"model": str(folder), "messages": chat, **SAMPLING} for chat in chats(arguments.chats)]
    requests.write_text("".join(batch_line(at, "/v1/chat/completions", body) for at, body in enumerate(bodies)))
    context = ["--max-model-len", str(CONTEXT)]
    launch = servers.baton(str(folder), [*context, *shlex.split(arguments.flags)])
    time_batch("Baton", launch, "INFO Running", requests, arguments.chats)
    if arguments.vllm:
        launch = servers.vllm(arguments.vllm, folder, context, pool_gib=2)
        time_batch("vLLM", launch, "Reading batch from", requests, arguments.chats)


async def over_http(url: str, conversations: list[list[dict[str, str]]]) -> list[str]:
    async def ask(messages: list[dict[str, str]]) -> str:
        async with session.post("/v1/chat/completions", json={"messages": messages, **SAMPLING}) as reply:
            return str((await reply.json())["choices"][0]["message"]["content"])

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*map(ask, conversations))


def api(arguments: argparse.Namespace, _: Path) -> None:
    rounds = [chats(1, seed=1), chats(arguments.chats, seed=2), chats(arguments.chats, seed=3)]  # the first warms up

    def timed(name: str, ask: Any) -> list[list[str]]:
        texts, seconds = [], []
        for conversations in rounds:
            began = time.perf_counter()
            texts.append(ask(conversations))
            seconds.append(time.perf_counter() - began)
        rate = arguments.chats * ANSWER_TOKENS / statistics.mean(seconds[1:])
        print(f"{name}: {rate:.0f} tokens/s, in rounds of {seconds[1]:.1f} and {seconds[2]:.1f} s", flush=True)
        return texts

    with LLM(servers.DEFAULT_MODEL, max_model_len=CONTEXT, speculative_algorithm="none") as llm:
        params = SamplingParams(**SAMPLING)
        ours = timed("Python", lambda some: [each.outputs[0].text for each in llm.chat(some, params, use_tqdm=False)])
    with servers.serving(servers.baton(servers.DEFAULT_MODEL, ["--max-model-len", str(CONTEXT)])) as server:
        theirs = timed("HTTP", lambda some: asyncio.run(over_http(server.url, some)))
    print("The texts are", "equal." if ours == theirs else "NOT equal.")


def memory(arguments: argparse.Namespace, scratch: Path) -> None:
    folder = servers.model_folder(servers.DEFAULT_MODEL)
    model = json.loads((folder / "config.json").read_text())
    engine = EchoEngine(folder, export(folder), model["vocab_size"], model["eos_token_id"])
    requests, results = scratch / "requests.jsonl", scratch / "results.jsonl"
    with requests.open("w") as file:
        for number in range(arguments.lines):
            file.write(batch_line(number, "/v1/completions", {"prompt": f"Line {number}", "max_tokens": 1}))
    samples: list[int] = []

    def watch() -> None:
        process = psutil.Process()
        while True:
            samples.append(process.memory_info().rss >> 20)
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    with mock.patch.object(run_batch, "open_engine", engine.open):
        for name in ("run", "second run, which finds nothing to do,"):
            samples.clear()
            began = time.process_time()
            run_batch.run_batch(Config(), requests, results)
            peaks = [max(samples[: max(len(samples) * tenths // 10, 1)], default=0) for tenths in (1, 2, 5, 10)]
            print(f"The {name} took {time.process_time() - began:.0f} CPU-seconds.")
            print(f"  Peak MiB after 10, 20, 50 and 100% of its time: {peaks}", flush=True)
    with results.open() as file:
        assert sum(line.endswith('"error":null}\n') for line in file) == arguments.lines


def main() -> None:
    modes = {"batch": batch, "api": api, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--chats", type=int, default=96)
    parser.add_argument("--lines", type=int, default=10**6)
    parser.add_argument("--vllm", type=Path, help="the vllm program")
    parser.add_argument("--flags", default="", help="for `baton run-batch`")
    arguments = parser.parse_args()
    print(servers.machine())
    with tempfile.TemporaryDirectory(prefix="baton-benchmark-") as scratch:
        modes[arguments.mode](arguments, Path(scratch))


if __name__ == "__main__":
    main()
