"""Measures speculative decoding on real prompts, beside no speculation and beside llama.cpp.

python -m benchmarks.speculation PROMPTS [--cases lookup draft streams sampled] [--llama-server PATH --gguf FILE ...]

PROMPTS is a file for `baton bench text`. Each setting has a fresh server, and gets each prompt once. The servers of a
case take turns, a few prompts at a time, so that the machine's drift reaches all of them alike.
"""

import argparse
import shlex
import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec

from baton.common.errors import UserError
from baton.deploy.bench.client import Client
from baton.deploy.bench.prompts import read_prompts
from baton.deploy.bench.results import Result
from baton.deploy.bench.runner import run
from baton.deploy.bench.workloads import Workloads
from benchmarks import servers
from benchmarks.servers import LARGE_MODEL, LLAMA_LOOKUP, thawed

ANSWER_TOKENS = 160


@dataclass(frozen=True)
class Case:
    targets: dict[str, float]  # the least ratio of Baton's speed to each other setting's
    every: int = 3  # which of the prompts it sends
    turn: int = 4  # prompts in each turn
    streams: int = 1
    temperature: float = 0.0


CASES = {
    "lookup": Case({"off": 1.35, "llama.cpp": 1.8, "llama.cpp-drafting": 1.6}),
    "draft": Case({"off": 1.6, "llama.cpp-drafting": 1.0}, every=6, turn=2),
    "streams": Case({"off": 0.97}, turn=40, streams=16),
    "sampled": Case({"off": 0.97}, temperature=1.0),
}
SETTINGS = ("baton", "off", "llama.cpp", "llama.cpp-drafting")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("prompts", type=Path)
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    add("--settings", nargs="+", choices=SETTINGS, help="default: all, but llama.cpp only with --llama-server")
    add("--every", type=int, help="send every Nth prompt (default: 3, and 6 in the draft case)")
    add("--model", default=servers.DEFAULT_MODEL, help="also the draft model of the draft case")
    add("--large-model", default=LARGE_MODEL, help="the model of the draft case")
    add("--llama-server", type=Path, help="llama.cpp's llama-server program")
    add("--gguf", type=Path, help="the model as F16 GGUF")
    add("--large-gguf", type=Path, help="the large model as F16 GGUF")
    add("--llama-lookup-flags", default=LLAMA_LOOKUP, help="default: %(default)s")
    add("--llama-draft-flags", default="--spec-type draft-simple", help="default: %(default)s")
    add("--baton-flags", default="", help="for Baton with and without speculation; the targets are for none")
    arguments = parser.parse_args()
    arguments.settings = arguments.settings or (SETTINGS if arguments.llama_server else SETTINGS[:2])
    if any(name.startswith("llama.cpp") for name in arguments.settings):
        if not (arguments.llama_server and arguments.gguf):
            parser.error("llama.cpp needs --llama-server and --gguf")
        if "draft" in arguments.cases and not arguments.large_gguf:
            parser.error("llama.cpp needs --large-gguf for the draft case")
    if arguments.every is not None and arguments.every < 1:
        parser.error("--every must be above 0")
    return arguments


def launch_of(setting: str, arguments: argparse.Namespace, *, large: bool) -> servers.Launch:
    if setting == "llama.cpp":
        return servers.llama_cpp(arguments.llama_server, arguments.gguf, slots=1)
    if setting == "llama.cpp-drafting" and large:
        flags = [*shlex.split(arguments.llama_draft_flags), "-md", str(arguments.gguf)]
        return servers.llama_cpp(arguments.llama_server, arguments.large_gguf, flags, slots=1)
    if setting == "llama.cpp-drafting":
        flags = shlex.split(arguments.llama_lookup_flags)
        return servers.llama_cpp(arguments.llama_server, arguments.gguf, flags, slots=1)
    small = str(servers.model_folder(arguments.model))
    flags = ["--watchdog-timeout", "3600", *shlex.split(arguments.baton_flags)]  # it is frozen between its turns
    flags += ["--speculative-algorithm", "auto" if setting == "baton" else "none"]
    if not large:
        return servers.baton(small, flags)
    flags += ["--context-length", "4096", "--max-total-tokens", "4096"]  # all the servers are in memory at once
    if setting == "baton":
        flags += ["--speculative-draft-model-path", small]
    return servers.baton(str(servers.model_folder(arguments.large_model)), flags)


def speed(results: list[Result]) -> float:
    """All tokens after the first, over all their time."""
    outcomes = [outcome for result in results for outcome in result.requests]
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        raise UserError(f"A request failed: {error}.")
    seconds = sum(outcome.events[-1] - outcome.events[0] for outcome in outcomes)
    return sum(outcome.output_tokens - 1 for outcome in outcomes) / seconds


def describe_drafts(server: servers.Server) -> str:
    pipelines = msgspec.json.decode(servers.get(server.port, "/admin/state") or b"{}")["pipelines"]
    counters = next(each["counters"] for each in pipelines if each["role"] == "decode")
    drafted, accepted = (counters.get(name, 0) for name in ("draft_tokens", "accepted_draft_tokens"))
    return f"{accepted:,.0f} of {drafted:,.0f} drafted tokens were accepted, in {counters['steps']:,.0f} steps"


def measure(name: str, prompts: list[str], arguments: argparse.Namespace) -> None:
    case = CASES[name]
    prompts = prompts[:: arguments.every or case.every]
    settings = [each for each in ("baton", *case.targets) if each in arguments.settings]
    results: dict[str, list[Result]] = {setting: [] for setting in settings}
    print(f"{name}: {len(prompts)} prompts, {case.streams} at a time, at temperature {case.temperature:g}", flush=True)
    with ExitStack() as stack:
        running = {}
        for setting in settings:
            launch = launch_of(setting, arguments, large=name == "draft")
            running[setting] = stack.enter_context(servers.serving(launch))
            running[setting].signal_all(signal.SIGSTOP)
        for first in range(0, len(prompts), case.turn):
            make = Workloads(seed=first, concurrency=case.streams)
            workload = make.text(prompts[first : first + case.turn], ANSWER_TOKENS, case.temperature)
            for setting in reversed(settings) if first // case.turn % 2 else settings:
                with thawed(running[setting]):
                    results[setting].append(run(Client(running[setting].url), workload, make.warm_up()))
        if "baton" in running:
            with thawed(running["baton"]):
                print(f"  {describe_drafts(running['baton'])}")
    for setting, done in results.items():
        line = (
            f"  {setting:<20}{speed(done):8.1f} tokens/s a stream, {sum(each.seconds for each in done):6.1f} s in all"
        )
        if setting in case.targets and "baton" in results:
            line += f"; Baton is {speed(results['baton']) / speed(done):.2f}x (target {case.targets[setting]:g}x)"
        print(line, flush=True)


def main() -> None:
    arguments = parse_arguments()
    prompts = read_prompts(arguments.prompts)
    print(servers.machine())
    for name in arguments.cases:
        measure(name, prompts, arguments)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
