"""Baton through HTTP beside transformers' `generate` in float32 on the same cores, with start-up time and memory.

python -m benchmarks.versus_transformers
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.common.errors import UserError
from baton.deploy.bench.client import Client
from baton.deploy.bench.runner import run
from baton.deploy.bench.workloads import Request, Workloads
from benchmarks import servers

WORKLOADS = ("single", "prefill")
PAGE_SIZE = 16
SMALL_POOL = ["--max-total-tokens", "2304", "--page-size", str(PAGE_SIZE)]
GIB = 1 << 30


def served_speeds(server: servers.Server, make: Workloads) -> dict[str, float]:
    results = [run(Client(server.url), make.fixed(name), make.warm_up()) for name in WORKLOADS]
    if errors := [outcome.error for result in results for outcome in result.requests if outcome.error]:
        raise UserError(f"A request failed: {errors[0]}.")
    return {result.workload: result.figures["tokens_per_s"] for result in results}


def baton_memory(folder: Path) -> tuple[int, int]:
    """The PSS of all processes after both workloads, and the part of it that is KV.

    An untouched page of a pool is not resident, so the pools are small and only blocks in use count as KV.
    """
    config = AutoConfig.from_pretrained(folder)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    block_bytes = PAGE_SIZE * config.num_hidden_layers * config.num_key_value_heads * head_size * 2 * 2
    with servers.serving(servers.baton(str(folder), SMALL_POOL)) as server:
        served_speeds(server, Workloads(config.vocab_size, repeats=1))
        state = servers.get(server.port, "/admin/state")
        if state is None:
            raise UserError("/admin/state did not answer.")
        total = sum(process.memory_full_info().pss for process in servers.process_family(server.process))
    pools = [pipeline["blocks"] for pipeline in json.loads(state)["pipelines"]]
    return total, block_bytes * sum(pool["total"] - pool["free"] for pool in pools)


def transformers_speeds(folder: Path, make: Workloads) -> dict[str, float]:
    torch.set_num_threads(len(servers.CORES))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    def seconds(request: Request) -> float:
        prompt, count = torch.tensor([request.prompt]), request.output_tokens
        began = time.perf_counter()
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, min_new_tokens=count, max_new_tokens=count
        )
        assert output.shape[1] == len(request.prompt) + count
        return time.perf_counter() - began

    seconds(make.warm_up())
    single, prefill = make.fixed("single").requests, make.fixed("prefill").requests
    return {
        "single": single[0].output_tokens / median(map(seconds, single)),
        "prefill": len(prefill[0].prompt) / median(map(seconds, prefill)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL, help="hub id or folder")
    parser.add_argument("--repeats", type=int, default=3, help="requests in each workload (default: 3)")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be above 0")
    folder = servers.model_folder(arguments.model)
    make = Workloads(AutoConfig.from_pretrained(folder).vocab_size, arguments.repeats)

    with servers.serving(servers.baton(str(folder))) as server:
        ours = served_speeds(server, make)
    total, kv = baton_memory(folder)
    # Last, so that no server's PSS shares pages with a loaded model, and no idle thread pool spins beside it.
    theirs = transformers_speeds(folder, make)

    def report(text: str, met: bool) -> None:
        print(f"{text}: {'met' if met else 'MISSED'}")

    print(servers.machine())
    for name, target in zip(WORKLOADS, (2, 1), strict=True):
        ratio = ours[name] / theirs[name]
        speeds = f"Baton {ours[name]:.1f} tokens/s, transformers {theirs[name]:.1f}"
        report(f"{name}: {speeds}, ratio {ratio:.2f}, target ≥ {target}", ratio >= target)
    report(f"ready: {server.ready_seconds:.1f} s, target ≤ 30", server.ready_seconds <= 30)
    report(f"memory: {(total - kv) / GIB:.2f} GiB besides {kv / GIB:.2f} of KV, target < 3", total - kv < 3 * GIB)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
