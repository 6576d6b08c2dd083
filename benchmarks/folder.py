"""Times --kv-cache-dir: a first token from the folder after a restart, and what its writes cost cold traffic.

python -m benchmarks.folder [--llama-server PROGRAM --gguf FILE] [--vllm PROGRAM]

llama.cpp keeps a prompt across a restart only if the client saves its slot and restores it, so its time includes that
restore. vLLM's offloading is to host memory, so its prompts are pushed out of a small pool in place of a restart.
"""

import argparse
import os
import random
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

import httpx

from baton.common.errors import UserError
from benchmarks import servers

LEAST_SPEED_UP = 20
MOST_LOSS = 0.03
TURN_PROMPTS = 4  # which together have --tokens

Times = dict[str, list[float]]
COLD, CACHED, ON_DISK = "cold", "from files in the page cache", "from the disk"


class Prompts:
    def __init__(self) -> None:
        self._random = random.Random(0)

    def new(self, count: int, tokens: int) -> list[list[int]]:
        return [self._random.choices(range(10, 300), k=tokens) for _ in range(count)]


def post(server: servers.Server, path: str, body: object) -> float:
    """Returns its seconds."""
    with httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client:
        began = time.perf_counter()
        reply = client.post(path, json=body)
        seconds = time.perf_counter() - began
    if reply.status_code != 200:
        raise UserError(f"{path} answered {reply.status_code}: {reply.text[:200]}")
    return seconds


def first_token(server: servers.Server, prompt: list[int]) -> float:
    return post(server, "/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0})


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_hits(folder: Path, count: int, hit: Callable[[int], float]) -> Times:
    """Each prompt is used once, since the pool has it afterwards."""
    times = {CACHED: [hit(index) for index in range(count // 2)], ON_DISK: []}
    for index in range(count // 2, count):
        drop_from_page_cache(folder)
        times[ON_DISK].append(hit(index))
    return times


def time_baton(launch: servers.Launch, folder: Path, prompts: list[list[int]], warm_up: list[int]) -> Times:
    with servers.serving(launch) as server:
        first_token(server, warm_up)
        cold = [first_token(server, prompt) for prompt in prompts]
    with servers.serving(launch) as server:
        first_token(server, warm_up[::-1])
        return {COLD: cold} | time_hits(folder, len(prompts), lambda index: first_token(server, prompts[index]))


def time_llama(launch: servers.Launch, folder: Path, prompts: list[list[int]], warm_up: list[int]) -> Times:
    cold = []
    with servers.serving(launch) as server:
        first_token(server, warm_up)
        for index, prompt in enumerate(prompts):
            cold.append(first_token(server, prompt))
            post(server, "/slots/0?action=save", {"filename": str(index)})
    with servers.serving(launch) as server:
        first_token(server, warm_up)

        def hit(index: int) -> float:
            restoring = post(server, "/slots/0?action=restore", {"filename": str(index)})
            return restoring + first_token(server, prompts[index])

        return {COLD: cold} | time_hits(folder, len(prompts), hit)


def time_vllm(program: Path, model: str, prompts: list[list[int]], warm_up: list[int]) -> Times:
    context = len(prompts[0]) + 128
    flags = ["--kv-offloading-size", "2", "--enforce-eager", "--max-model-len", str(context)]
    flags += ["--block-size", "128", "--num-gpu-blocks-override", str(context // 128 + 2)]
    with servers.serving(servers.vllm(program, servers.model_folder(model), flags, pool_gib=1)) as server:
        first_token(server, warm_up)
        return {name: [first_token(server, prompt) for prompt in prompts] for name in (COLD, "from host memory")}


def losses(plain: servers.Launch, writing: servers.Launch, turns: Iterable[list[list[int]]]) -> list[float]:
    """For each turn of cold prompts, the part of its throughput that the server with the folder loses."""
    with servers.serving(plain) as without, servers.serving(writing) as with_folder:
        order, lost = [without, with_folder], []
        for server in order:
            first_token(server, [10] * 300)
            server.signal_all(signal.SIGSTOP)
        for leader, *turn in turns:
            seconds = {}
            for server in order:
                with servers.thawed(server):
                    first_token(server, leader)  # each prompt meets the writes of the one before it
                    seconds[server] = sum(first_token(server, prompt) for prompt in turn)
            lost.append(1 - seconds[without] / seconds[with_folder])
            order.reverse()
        return lost


def show(name: str, times: Times) -> None:
    for source, seconds in times.items():
        each = ", ".join(f"{1000 * value:,.0f}" for value in seconds)
        gain = "" if source == COLD else f": {median(times[COLD]) / median(seconds):.1f} times sooner"
        print(f"{name}, {source}: {each} ms{gain}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=servers.DEFAULT_MODEL)
    add("--tokens", type=int, default=4096, help="in a prompt (default: %(default)s)")
    add("--prompts", type=int, default=4, help="half come from the page cache, and half from the disk (default: 4)")
    add("--turns", type=int, default=8, help="of cold traffic, with the folder and without; 0 skips it (default: 8)")
    add("--baton-flags", default="", help="for example --baton-flags='--prefill-replicas 0'")
    add("--llama-server", type=Path, help="llama.cpp's llama-server program")
    add("--gguf", type=Path, help="the model as F16 GGUF")
    add("--vllm", type=Path, help="the vllm program")
    arguments = parser.parse_args()
    if arguments.prompts < 2 or arguments.tokens < 64 or arguments.turns < 0:
        parser.error("--prompts must be at least 2, --tokens 64 and --turns 0")
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("--llama-server and --gguf go together")
    return arguments


def main() -> int:
    arguments, make = parse_arguments(), Prompts()
    prompts, (warm_up,) = make.new(arguments.prompts, arguments.tokens), make.new(1, 64)
    flags = shlex.split(arguments.baton_flags)
    print(servers.machine())
    with tempfile.TemporaryDirectory(prefix="baton-folder-") as scratch:
        folder = Path(scratch)
        writing = servers.baton(arguments.model, [*flags, "--kv-cache-dir", scratch])
        ours = time_baton(writing, folder, prompts, warm_up)
        show("Baton", ours)
        met = all(median(ours[COLD]) >= LEAST_SPEED_UP * median(ours[source]) for source in (CACHED, ON_DISK))
        if arguments.turns:
            turns = [make.new(1 + TURN_PROMPTS, arguments.tokens // TURN_PROMPTS) for _ in range(arguments.turns)]
            lost = losses(servers.baton(arguments.model, flags), writing, turns)
            print(f"Cold traffic loses {median(lost):.1%} to the writes ({min(lost):.1%} to {max(lost):.1%})")
            met &= median(lost) < MOST_LOSS
        if arguments.llama_server:
            saving = ["--slot-save-path", scratch]
            launch = servers.llama_cpp(arguments.llama_server, arguments.gguf, saving, 1, arguments.tokens + 256)
            show("llama.cpp", time_llama(launch, folder, prompts, warm_up))
    if arguments.vllm:
        try:
            show("vLLM", time_vllm(arguments.vllm, arguments.model, prompts, warm_up))
        except UserError as error:
            print(f"vLLM is left out. {error}")
    print(f"Targets, {LEAST_SPEED_UP} times sooner and a loss under {MOST_LOSS:.0%}: {'met' if met else 'MISSED'}")
    return int(not met)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
