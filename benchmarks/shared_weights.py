"""What a host's one copy of the weights saves, and whether a stream reads it as fast as private memory.

python -m benchmarks.shared_weights memory
python -m benchmarks.shared_weights speed
"""

import argparse
import os
import sys
import time
from pathlib import Path
from statistics import median

import psutil
import torch

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.source import locate
from baton.common.options import Options
from baton.common.plan.layout import roles
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.kernels.cpu.kernels import NativeKernels
from benchmarks.experts import DENSE, Model
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import Server, wait_for
from benchmarks.servers import machine

GIB = 1 << 30
MEMORY_TARGET = 5 * GIB
POOL_TOKENS = 1024


def pool_bytes(model: str) -> int:
    config = read_config(locate(model))
    options = resolve(Options(max_total_tokens=POOL_TOKENS), config, gpus=0)
    plans = [plan_pipeline(config, options, role, share_bytes=1 << 50) for role in roles(options)]
    return sum(shard.pool_bytes for plan in plans for shard in plan.shards)


def memory(model: str) -> bool:
    """The router, Ray and the default three stages. PSS divides each shared page among those that map it."""
    with Server(model, "--device", "cpu", "--max-total-tokens", POOL_TOKENS) as server:
        server.complete(random_prompt(300, seed=1), 4)
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        used = sum(process.memory_full_info().pss for process in processes) - pool_bytes(model)
        print(f"All {len(processes)} processes, KV pools aside: {used / GIB:.2f} GiB")

        began = time.perf_counter()
        server.process_of("decode-0/0").kill()
        wait_for(lambda: server.pipeline("decode-0")["epoch"] > 1, "the loss to be noticed")
        server.assert_clean()
        read = server.process_of("decode-0/0").io_counters().read_chars
        print(f"Decode was replaced in {time.perf_counter() - began:.1f} s, and read {read / GIB:.2f} GiB of files")
    return used < MEMORY_TARGET


def speed(model: str, rounds: int) -> None:
    torch.set_num_threads(1)
    kernels = NativeKernels(len(os.sched_getaffinity(0)))
    store = Path(f"/proc/self/fd/{os.memfd_create('weights')}")
    models = {"private": Model(model, kernels), "shared": Model(model, kernels, store)}
    steps = [{name: each.measure()[1] for name, each in models.items()} for _ in range(rounds)]
    for name in models:
        print(f"One stream on {name} weights: {1 / median(each[name] for each in steps):.1f} tokens/s")
    print(f"Shared over private: {median(each['private'] / each['shared'] for each in steps):.3f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "speed"])
    parser.add_argument("--model", default=DENSE, help=f"default: {DENSE}")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    arguments = parser.parse_args()
    print(machine())
    if arguments.what == "memory":
        return int(not memory(arguments.model))
    speed(arguments.model, arguments.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
