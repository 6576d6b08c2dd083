"""Rollouts under load: whether a request fails or mixes versions, and how long clients wait.

python -m benchmarks.rollout
python -m benchmarks.rollout --no-room

It writes a second checkpoint, the model with a little noise, rolls that out, and rolls the first one out again.
"""

import argparse
import itertools
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.source import locate
from baton.common.options import Options
from baton.common.plan import host
from baton.common.plan.layout import roles
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.plan.sharing import all_shards, stored_bytes
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import Server
from benchmarks.harness.replies import bits
from benchmarks.servers import DEFAULT_MODEL, machine

POOL_TOKENS, OUTPUT_TOKENS = 4096, 32
PROMPTS = [random_prompt(128, seed) for seed in range(6)]


class Answer(NamedTuple):
    prompt: int
    version: str | None  # None if it failed
    bits: Any
    longest_wait: float  # for the first token, or between two


def write_successor(model: Path, folder: Path) -> Path:
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    noise = torch.Generator().manual_seed(0)
    for path in model.glob("*.safetensors"):
        tensors = load_file(path)
        for tensor in tensors.values():
            tensor.mul_(1 + 0.02 * torch.randn(tensor.shape, generator=noise))
        save_file(tensors, folder / path.name)
    return folder


def fraction_for_one_set_of_stages(model: Path) -> float:
    """Of this host's memory. It has room for both versions' weights, and for no other stage."""
    config = read_config(model)
    options = resolve(Options(max_total_tokens=POOL_TOKENS), config, gpus=0)
    shards = [shard for role in roles(options) for shard in plan_pipeline(config, options, role, 1 << 50).shards]
    largest = max(shard.bytes_beside_weights for shard in shards)  # shares are equal
    return (len(shards) * largest + 2 * stored_bytes(config, options, all_shards(options))) / host.memory_bytes()


def ask(server: Server, prompt: int) -> Answer:
    events, times = [], [time.perf_counter()]
    try:
        for event in server.stream(PROMPTS[prompt], OUTPUT_TOKENS):
            events.append(event)
            times.append(time.perf_counter())
        (version,) = {event["system_fingerprint"] for event in events}
        assert len(events) == OUTPUT_TOKENS
    except Exception as error:
        print(f"A request failed: {error!r}")
        return Answer(prompt, None, None, 0.0)
    return Answer(prompt, version, bits(*events), max(later - earlier for earlier, later in itertools.pairwise(times)))


def roll_out_under_load(server: Server, model: Path, clients: int) -> list[Answer]:
    done = threading.Event()

    def keep_asking(client: int) -> list[Answer]:
        numbers = itertools.takewhile(lambda _: not done.is_set(), itertools.count(client))
        return [ask(server, number % len(PROMPTS)) for number in numbers]

    with ThreadPoolExecutor(clients) as threads:
        asking = [threads.submit(keep_asking, client) for client in range(clients)]
        began = time.perf_counter()
        try:
            server.http.post("/admin/rollout", json={"model": str(model)}, timeout=None).raise_for_status()
        finally:
            done.set()
        seconds = time.perf_counter() - began
    answers = [answer for each in asking for answer in each.result()]
    longest = max(answer.longest_wait for answer in answers)
    print(f"Rollout in {seconds:.1f} s, with {len(answers)} requests; the longest wait for a token was {longest:.1f} s")
    return answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="hub id or folder")
    parser.add_argument("--clients", type=int, default=4, help="default: 4")
    parser.add_argument("--no-room", action="store_true", help="leave no memory for a second set of pipelines")
    arguments = parser.parse_args()
    print(machine())
    first = locate(arguments.model)
    flags = ["--device", "cpu", "--max-total-tokens", POOL_TOKENS]
    if arguments.no_room:
        flags += ["--mem-fraction-static", fraction_for_one_set_of_stages(first)]
    with tempfile.TemporaryDirectory() as scratch, Server(first, *flags) as server:
        second = write_successor(first, Path(scratch, "second"))
        expected, answers = {}, []
        for model in (second, first):
            idle = [ask(server, prompt) for prompt in range(len(PROMPTS))]
            expected |= {(answer.version, answer.prompt): answer.bits for answer in idle}
            answers += roll_out_under_load(server, model, arguments.clients)
        server.assert_clean()
        assert ("new ones wait" in server.log) == arguments.no_room, "the rollout took the other way"
    assert len({repr(each) for each in expected.values()}) == 2 * len(PROMPTS), "the versions answer alike"
    served = Counter(answer.version for answer in answers)
    failed = served.pop(None, 0)
    mixed = sum(answer.bits != expected[answer.version, answer.prompt] for answer in answers if answer.version)
    print(f"By version: {list(served.values())}. Failed: {failed}. With other bits than on an idle server: {mixed}.")
    return int(bool(failed or mixed))


if __name__ == "__main__":
    sys.exit(main())
