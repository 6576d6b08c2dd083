"""What several routers cost, and how soon a killed one is back.

python -m benchmarks.routers restart
python -m benchmarks.routers alone
python -m benchmarks.routers tokens
python -m benchmarks.routers plain --baseline ../other-checkout/.venv/bin/baton

restart  kills a router of a named cluster, and times a new one from its start to its first answer
alone    gives bursts of 256 streams to a router with scripted pipelines: its time for a token, and its longest stall
tokens   spreads 256 streams over 1, 2 and 4 routers, and takes the routers' processor time for each token
plain    compares a plain `baton serve` with that of another installation, in alternating runs
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import httpx

from baton.common.errors import UserError
from baton.deploy.bench.client import Client
from baton.deploy.bench.runner import run
from baton.deploy.bench.workloads import Workloads
from benchmarks import servers
from benchmarks.control_plane import TINY
from benchmarks.harness.checkpoints import VOCAB_SIZE, random_prompt, write_checkpoint
from benchmarks.harness.lone_router import lone_router
from benchmarks.harness.named import NamedCluster, named_cluster

RESTART_TARGET_SECONDS = 5.0
TOKEN_TARGET_US = 25
STALL_TARGET_MS = 20
EVERY_PROMPT_IS_SENT = ["--local-prefill-tokens", "0"]


class Speed(NamedTuple):
    tokens_per_s: float
    router_us_per_token: float


def router_launch(cluster: NamedCluster, model: str, flags: Sequence[str] = ()) -> servers.Launch:
    return replace(servers.baton(model, [*flags, *cluster.flags]), environment=cluster.environment)


def cached_tokens(router: servers.Server, prompt: list[int]) -> int:
    reply = httpx.post(
        f"{router.url}/v1/completions", json={"prompt": prompt, "max_tokens": 1}, trust_env=False, timeout=60
    )
    cached: int = reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    return cached


def restart(model: str, repeats: int) -> None:
    prompt, seconds, cached = random_prompt(1024), [], []
    with named_cluster() as cluster:
        launch = router_launch(cluster, str(servers.model_folder(model)), ["--max-total-tokens", "8192"])
        for _ in range(1 + repeats):  # the first starts the cluster
            began = time.perf_counter()
            with servers.serving(launch) as router:
                cached.append(cached_tokens(router, prompt))
                seconds.append(time.perf_counter() - began)
                router.process.kill()
    print(f"The first router answered after {seconds[0]:.1f} s.")
    for took, tokens in zip(seconds[1:], cached[1:], strict=True):
        print(f"A restarted router answered after {took:.2f} s, with {tokens:,} of {len(prompt):,} tokens cached.")
    is_met = max(seconds[1:]) <= RESTART_TARGET_SECONDS and min(cached[1:]) > 0
    print(f"target ≤ {RESTART_TARGET_SECONDS:g} s, with warm caches: {'met' if is_met else 'MISSED'}")


def measure(routers: Sequence[servers.Server], make: Workloads) -> Speed:
    whole = make.fixed("control-plane")
    shares = [replace(whole, requests=whole.requests[index :: len(routers)]) for index in range(len(routers))]

    def processor_seconds() -> float:
        return sum(sum(router.process.cpu_times()[:2]) for router in routers)

    used, began = processor_seconds(), time.perf_counter()
    with ThreadPoolExecutor(len(routers)) as clients:
        warm_ups = [make.warm_up() for _ in routers]
        results = list(clients.map(run, [Client(router.url) for router in routers], shares, warm_ups))
    if any(result.failed for result in results):
        raise UserError("A request failed.")
    tokens = sum(outcome.output_tokens for result in results for outcome in result.requests)
    return Speed(tokens / (time.perf_counter() - began), (processor_seconds() - used) / tokens * 1e6)


def show(speeds: dict[str, list[Speed]]) -> None:
    """Medians, each with its ratio to the first row's."""
    medians = {name: Speed(*map(median, zip(*runs, strict=True))) for name, runs in speeds.items()}
    first = next(iter(medians.values()))
    for name, (rate, cost) in medians.items():
        print(f"{name:>10}: {rate:7,.0f} tokens/s ({rate / first.tokens_per_s:.2f}x),", end=" ")
        print(f"{cost:5.1f} µs of router time a token ({cost / first.router_us_per_token:.2f}x)")


def alone(model: str, repeats: int) -> None:
    make, costs, stalls = Workloads(VOCAB_SIZE), [], []
    with lone_router(servers.model_folder(model)) as router:
        router.pipelines.script = range(1000, 1256)
        for _ in range(repeats):
            costs.append(measure([router.server], make).router_us_per_token)
            router.read_meter(then_watch_stalls=True)
            measure([router.server], make)
            stalls.append(router.read_meter())
    cost, turn = median(costs), max(each.longest_turn for each in stalls) * 1e3
    print(f"{cost:.1f} µs of router time a token, target < {TOKEN_TARGET_US}:", end=" ")
    print("met" if cost < TOKEN_TARGET_US else "MISSED")
    print(f"{turn:.1f} ms of processor time in the loop's longest turn, target < {STALL_TARGET_MS}:", end=" ")
    print("met" if turn < STALL_TARGET_MS else "MISSED")
    print(f"{max(each.longest_wait for each in stalls) * 1e3:.1f} ms by the clock, which includes waits for a core")


def tokens(folder: str, repeats: int) -> None:
    make, speeds = Workloads(VOCAB_SIZE), dict[str, list[Speed]]()
    with (
        named_cluster() as cluster,
        servers.serving(launch := router_launch(cluster, folder, EVERY_PROMPT_IS_SENT)) as first,
    ):
        measure([first], make)
        for _ in range(repeats):
            with ExitStack() as stack:
                routers = [first]
                for count in (1, 2, 4):
                    routers += [stack.enter_context(servers.serving(launch)) for _ in range(count - len(routers))]
                    speeds.setdefault(f"{count} router{'s' * (count > 1)}", []).append(measure(routers, make))
    show(speeds)


def plain(folder: str, baseline: str, repeats: int) -> None:
    ours = servers.baton(folder, EVERY_PROMPT_IS_SENT)
    theirs = servers.Launch([baseline, "serve", folder, *EVERY_PROMPT_IS_SENT], "/ready")
    make, speeds = Workloads(VOCAB_SIZE), dict[str, list[Speed]]()
    with servers.serving(theirs) as old, servers.serving(ours) as new:
        print(f"Ready after {old.ready_seconds:.1f} s (baseline) and {new.ready_seconds:.1f} s (this).")
        for _ in range(repeats):
            for name, server in (("baseline", old), ("this", new)):
                speeds.setdefault(name, []).append(measure([server], make))
    show(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("restart", "alone", "tokens", "plain"))
    parser.add_argument("--model", default=servers.DEFAULT_MODEL, help="for restart and alone (default: %(default)s)")
    parser.add_argument("--baseline", metavar="BATON", help="for plain: the `baton` command of the other installation")
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be above 0")
    if arguments.part == "plain" and not arguments.baseline:
        parser.error("plain needs --baseline")
    print(servers.machine())
    if arguments.part == "restart":
        restart(arguments.model, arguments.repeats)
        return
    if arguments.part == "alone":
        alone(arguments.model, arguments.repeats)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, **TINY)
        if arguments.part == "tokens":
            tokens(folder, arguments.repeats)
        else:
            plain(folder, arguments.baseline, arguments.repeats)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
