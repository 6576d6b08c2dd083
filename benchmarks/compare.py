"""Runs Baton and its peers in turn on the same workloads, and prints the ratios beside Baton's targets.

python -m benchmarks.compare --llama-server PATH --gguf FILE --large-gguf FILE --vllm PATH --trace FILE

Build llama.cpp with -DGGML_NATIVE=ON, since it is several times slower without AVX2, and give it F16 GGUF weights.
Install vLLM's CPU build in an environment of its own. `servers.py` has the command that starts each.

A server is frozen between its turns, so each has all the cores. The trace's rate follows llama.cpp's prefill speed,
which scales the load to the machine.
"""

import argparse
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import msgspec
from rich.console import Console

from baton.common.errors import UserError
from baton.deploy.bench.client import Client
from baton.deploy.bench.results import Result, print_results
from baton.deploy.bench.runner import run
from baton.deploy.bench.workloads import Workload, Workloads
from benchmarks import servers
from benchmarks.targets import PEERS, Results, comparison, figure_of

OURS = ("baton", "colocated")
WORKLOADS = ("prefill", "single", "batch", "interference", "trace", "large-prefill")
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LARGE_PROMPT_TOKENS = 512
TOKENS_PER_TRACE_REQUEST = 430
"""The trace arrives at llama.cpp's prefill rate divided by this, so that its load follows the machine."""
THAW_SECONDS = 1  # for the timers that fell due while a server was frozen


@dataclass
class Report:
    """What the JSON file holds."""

    machine: str
    results: Results
    launches: dict[str, servers.Launch] = field(default_factory=dict)
    ready_seconds: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=servers.DEFAULT_MODEL, help="hub id or folder")
    add("--large-model", default=LARGE_MODEL, help="for large-prefill, which is a prompt of 512 tokens")
    add("--servers", nargs="+", choices=PEERS + OURS, help="default: baton and each peer whose path is given")
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: all whose files are given")
    add("--rounds", type=int, default=3, help="turns of each server at each workload but the trace (default: 3)")
    add("--repeats", type=int, default=3, help="requests in a round of prefill and single (default: 3)")
    add("--llama-server", type=Path, help="llama.cpp's llama-server program")
    add("--gguf", type=Path, help="the same weights as F16 GGUF")
    add("--large-gguf", type=Path, help="the large model as F16 GGUF")
    add("--vllm", type=Path, help="the vllm program")
    add("--vllm-flags", default="", help="added to --dtype, which is the faster one on this processor")
    add("--baton-flags", default="", help="for example --baton-flags='--prefill-pp 1'; the targets are for none")
    add("--trace", type=Path, help="a Mooncake JSONL file")
    add("--trace-rows", type=int, default=60, help="default: 60")
    add("--trace-rate", type=float, help=f"requests/s (default: llama.cpp's prefill / {TOKENS_PER_TRACE_REQUEST})")
    add("--json", type=Path, default=Path("compare.json"), help="rewritten after each workload (default: %(default)s)")
    arguments = parser.parse_args()

    given = {"llama.cpp": arguments.llama_server, "vllm": arguments.vllm, "baton": True}
    chosen = arguments.servers or [name for name, path in given.items() if path]
    files = {"trace": arguments.trace, "large-prefill": arguments.large_gguf}
    wanted = arguments.workloads or [name for name in WORKLOADS if files.get(name, True)]
    arguments.servers = [name for name in PEERS + OURS if name in chosen]
    # In this order, llama.cpp's prefill is known before the trace needs it.
    arguments.workloads = [name for name in WORKLOADS if name in wanted]
    if "llama.cpp" in chosen and not (arguments.llama_server and arguments.gguf):
        parser.error("llama.cpp needs --llama-server and --gguf")
    if "llama.cpp" in chosen and "large-prefill" in wanted and not arguments.large_gguf:
        parser.error("llama.cpp needs --large-gguf for the large-prefill workload")
    if "vllm" in chosen and not arguments.vllm:
        parser.error("vllm needs --vllm")
    if "trace" in wanted and not arguments.trace:
        parser.error("the trace workload needs --trace")
    if "trace" in wanted and not arguments.trace_rate and not ("llama.cpp" in chosen and "prefill" in wanted):
        parser.error("the trace workload needs --trace-rate, or llama.cpp and the prefill workload")
    if min(arguments.rounds, arguments.repeats, arguments.trace_rows) < 1 or not (arguments.trace_rate or 1) > 0:
        parser.error("--rounds, --repeats, --trace-rows and --trace-rate must be above 0")
    return arguments


def launch_of(name: str, arguments: argparse.Namespace, *, large: bool) -> servers.Launch:
    if name == "llama.cpp" and large:
        return servers.llama_cpp(arguments.llama_server, arguments.large_gguf, slots=1)
    if name == "llama.cpp":
        return servers.llama_cpp(arguments.llama_server, arguments.gguf)
    folder = servers.model_folder(arguments.large_model if large else arguments.model)
    # All the servers are in memory at once.
    if name == "vllm":
        small_pool = ["--max-model-len", "2048"] if large else []
        flags = [*small_pool, *shlex.split(arguments.vllm_flags)]
        return servers.vllm(arguments.vllm, folder, flags, pool_gib=1 if large else 4)
    small_pool = ["--context-length", "2048", "--max-total-tokens", "4096"] if large else []
    layout = ["--prefill-replicas", "0"] if name == "colocated" else []
    patience = ["--watchdog-timeout", "3600"]  # or it would replace the stages that were frozen between its turns
    return servers.baton(str(folder), [*patience, *small_pool, *shlex.split(arguments.baton_flags), *layout])


def trace_rate(results: Results) -> float:
    prefill = figure_of(results, "llama.cpp", "prefill", "tokens_per_s")
    if prefill is None:
        raise UserError("llama.cpp gave no prefill figure, so the trace needs --trace-rate.")
    return prefill / TOKENS_PER_TRACE_REQUEST


def turns(names: list[str], rounds: int) -> Iterator[str]:
    """A shared host's speed drifts within minutes, so what is compared runs back to back."""
    for number in range(rounds):
        yield from reversed(names) if number % 2 else names


@contextmanager
def thawed(server: servers.Server) -> Iterator[None]:
    """Servers are frozen outside their turns, since even an idle one interrupts the threads of another."""
    server.signal_all(signal.SIGCONT)
    time.sleep(THAW_SECONDS)
    try:
        yield
    finally:
        server.signal_all(signal.SIGSTOP)


def print_pipelines(console: Console, server: servers.Server) -> None:
    for pipeline in msgspec.json.decode(servers.get(server.port, "/admin/state") or b"{}")["pipelines"]:
        tokens, sent = pipeline["prompt_tokens_computed"], sum(pipeline["kv_bytes_sent"].values())
        console.out(f"{pipeline['id']}: {tokens} prompt tokens, {sent >> 20} MiB sent", highlight=False)


class Comparison:
    """Gives the servers their turns. A server that fails loses its own figures, and the others go on."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.report = Report(servers.machine(), {name: {} for name in arguments.servers})
        self.console = Console()
        self._arguments = arguments
        self._make = Workloads(repeats=arguments.repeats)

    def run(self, launches: dict[str, servers.Launch], workloads: list[str], model: str) -> None:
        with ExitStack() as stack:
            running = {}
            for name, launch in launches.items():
                with self._surviving(name, "its start"):
                    running[name] = self._start(stack, f"{name}, {model}", launch)
            for workload in workloads:
                self._measure(workload, running)
            for name, server in running.items():
                self.console.rule(f"{name}, {model}")
                done = self.report.results[name]
                print_results(self.console, [result for workload in workloads for result in done.get(workload, [])])
                if name in OURS:
                    with thawed(server):
                        print_pipelines(self.console, server)

    def _start(self, stack: ExitStack, label: str, launch: servers.Launch) -> servers.Server:
        self.report.launches[label] = launch
        server = stack.enter_context(servers.serving(launch))
        server.signal_all(signal.SIGSTOP)
        self.report.ready_seconds[label] = server.ready_seconds
        self.console.out(f"Ready in {server.ready_seconds:.1f} s: {shlex.join(launch.command)}", highlight=False)
        return server

    def _measure(self, workload: str, running: dict[str, servers.Server]) -> None:
        rounds = 1 if workload == "trace" else self._arguments.rounds
        done: dict[str, list[Result]] = {name: [] for name in running}
        for name in turns(list(running), rounds):
            with self._surviving(name, workload), thawed(running[name]):
                done[name].append(run(Client(running[name].url), self._requests(workload), self._make.warm_up()))
        for name, results in done.items():
            if len(results) == rounds:
                self.report.results[name][workload] = results
        self._arguments.json.write_bytes(msgspec.json.encode(self.report))

    def _requests(self, workload: str) -> Workload:
        arguments = self._arguments
        if workload == "trace":
            rate = arguments.trace_rate or trace_rate(self.report.results)
            return self._make.trace(arguments.trace, arguments.trace_rows, rate)
        if workload == "large-prefill":
            prefill = self._make.fixed("prefill")
            shorter = [replace(request, prompt=request.prompt[:LARGE_PROMPT_TOKENS]) for request in prefill.requests]
            return replace(prefill, name=workload, requests=shorter)
        return self._make.fixed(workload)

    @contextmanager
    def _surviving(self, name: str, task: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.report.failures.append(f"{name} failed at {task}: {error}")
            self.console.out(self.report.failures[-1], highlight=False)


def main() -> int:
    arguments = parse_arguments()
    if "trace" in arguments.workloads:
        Workloads().trace(arguments.trace, arguments.trace_rows, None)  # a bad file fails now, not minutes later
    compared = Comparison(arguments)
    report = compared.report
    arguments.json.write_bytes(msgspec.json.encode(report))
    for large, model in ((False, arguments.model), (True, arguments.large_model)):
        if workloads := [name for name in arguments.workloads if (name == "large-prefill") == large]:
            compared.run(
                {name: launch_of(name, arguments, large=large) for name in arguments.servers}, workloads, model
            )

    compared.console.rule(report.machine)
    compared.console.print(comparison(report.results, arguments.workloads, servers.has_bfloat16()))
    results = [result for done in report.results.values() for result in chain(*done.values())]
    return int(bool(report.failures) or any(result.failed for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
