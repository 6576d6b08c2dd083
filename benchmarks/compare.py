"""Runs Baton and its peers in turn on the same workloads, and prints the ratios beside Baton's targets.

python -m benchmarks.compare --llama-server PATH --vllm PATH --weights FOLDER --prompts FILE --trace FILE

Build llama.cpp with -DGGML_NATIVE=ON, since it is several times slower without AVX2, and give it F16 GGUF weights.
Install each other peer in an environment of its own. `cases.py` has the cases and their targets, and `launches.py`
the command that starts each server.

A server is frozen between its turns, so each has all the cores. The trace's rate follows llama.cpp's prefill speed,
which scales the load to the machine.
"""

import argparse
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from rich.console import Console

from baton.common.errors import UserError
from baton.deploy.bench.client import Client
from baton.deploy.bench.prompts import read_prompts
from baton.deploy.bench.results import Result, print_results
from baton.deploy.bench.runner import run
from baton.deploy.bench.workloads import Workload, Workloads
from benchmarks import servers
from benchmarks.cases import CASES, OURS, PEERS, SMALL, TOKENS_PER_TRACE_REQUEST, Case, heats, named
from benchmarks.launches import f16_gguf, launch_of, model_of
from benchmarks.targets import Report, figure_of, tables

MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ANSWER_TOKENS = 160
STREAM_TOKENS = 1280  # so that on a fast processor the streams still last until both long prompts have come
PROGRAM_FLAGS = {"llama.cpp": "llama-server", "vllm": "vllm", "zentorch": "zentorch", "pace": "pace"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    groups = ", ".join(dict.fromkeys(case.weights.name for case in CASES))
    names = f"any of {', '.join(case.name for case in CASES)}; or all the cases of {groups}"
    add("--cases", "--workloads", nargs="+", metavar="NAME", help=f"{names} (default: all whose files are given)")
    add("--servers", nargs="+", choices=PEERS + OURS, help="default: baton and each peer whose path is given")
    add("--model", default=servers.DEFAULT_MODEL, help="hub id or folder, for the small cases")
    add("--large-model", default=servers.LARGE_MODEL, help="for large, fp8, int8, awq and int4")
    add("--moe-model", default=MOE_MODEL, help="for moe, moe-int8 and moe-int4")
    add("--rounds", type=int, default=3, help="turns of each server at each case but the trace (default: 3)")
    add("--repeats", type=int, default=3, help="requests in a round of prefill and single (default: 3)")
    add("--llama-server", type=Path, help="llama.cpp's llama-server program, with llama-quantize beside it")
    add("--weights", type=Path, help="a folder with MODEL-F16.gguf for each model, where other widths are made")
    add(
        "--gguf",
        type=Path,
        help="the small model as F16 GGUF, if it is not in that folder; a BF16 copy may be made beside it",
    )
    add("--large-gguf", type=Path, help="the large model, likewise")
    add("--vllm", type=Path, help="the vllm program")
    add(
        "--vllm-flags", default="", help="for zentorch too; added to --dtype, which is the faster one on this processor"
    )
    add("--zentorch", type=Path, help="the vllm program of an environment that has zentorch too")
    add("--pace", type=Path, help="the pace-server program, for a processor with instructions for bfloat16")
    add("--pace-flags", default="", help="for example its --op_config")
    add("--baton-flags", default="", help="for example --baton-flags='--prefill-pp 1'; the targets are for none")
    add("--prompts", type=Path, help="real prompts for the text case, as in `baton bench text`")
    add("--prompt-count", type=int, default=24, help="how many to send, evenly spread over the file (default: 24)")
    add("--trace", type=Path, help="a Mooncake JSONL file")
    add("--trace-rows", type=int, default=60, help="default: 60")
    add("--trace-rate", type=float, help=f"requests/s (default: llama.cpp's prefill / {TOKENS_PER_TRACE_REQUEST})")
    add("--json", type=Path, default=Path("compare.json"), help="rewritten after each case (default: %(default)s)")
    return parser


def _missing_flag(case: Case, arguments: argparse.Namespace, *, with_llama: bool) -> str | None:
    weights = case.weights
    if case.workload == "trace" and not arguments.trace:
        return "--trace"
    if case.workload == "text" and not arguments.prompts:
        return "--prompts"
    if weights.copy_format and not arguments.weights:
        return "--weights"
    if with_llama and weights.gguf_type != "F16" and not arguments.weights:
        return "--weights"
    if with_llama and not f16_gguf(weights, arguments):
        return {"small": "--weights or --gguf", "large": "--weights or --large-gguf"}.get(weights.model, "--weights")
    return None


def _chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    if arguments.cases:
        return named(arguments.cases)
    # A larger model is a download of gigabytes, so it runs unasked only where its GGUF has been given.
    return [case for case in CASES if not _missing_flag(case, arguments, with_llama=case.weights != SMALL)]


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args(words)
    given = {peer: getattr(arguments, flag.replace("-", "_")) for peer, flag in PROGRAM_FLAGS.items()}
    chosen = arguments.servers or ["baton", *(peer for peer, path in given.items() if path)]
    arguments.servers = [name for name in PEERS + OURS if name in chosen]
    arguments.cases = _chosen_cases(arguments)
    names = [case.name for case in arguments.cases]
    for peer, path in given.items():
        if peer in chosen and not path:
            parser.error(f"{peer} needs --{PROGRAM_FLAGS[peer]}")
    if arguments.weights and not arguments.weights.is_dir():
        parser.error(f"--weights must be a folder, and {arguments.weights} is not")
    for case in arguments.cases:
        if flag := _missing_flag(case, arguments, with_llama="llama.cpp" in chosen):
            parser.error(f"the case {case.name} needs {flag}")
    if "trace" in names and not arguments.trace_rate and not ("llama.cpp" in chosen and "prefill" in names):
        parser.error("the case trace needs --trace-rate, or llama.cpp and the case prefill")
    counts = (arguments.rounds, arguments.repeats, arguments.prompt_count, arguments.trace_rows)
    if min(counts) < 1 or not (arguments.trace_rate is None or arguments.trace_rate > 0):
        parser.error("--rounds, --repeats, --prompt-count, --trace-rows and --trace-rate must be above 0")
    return arguments


def spread_prompts(path: Path, count: int) -> list[str]:
    """Such files are sorted by kind of task, and a drafter's gain depends on the kind."""
    prompts = read_prompts(path)
    count = min(count, len(prompts))
    return [prompts[number * len(prompts) // count] for number in range(count)]


@dataclass(eq=False)
class Entrant:
    """One command, which starts before its first case and stops after its last."""

    name: str
    label: str
    launch: servers.Launch
    cases: list[Case] = field(default_factory=list)  # those still to come
    server: servers.Server | None = None
    stack: ExitStack = field(default_factory=ExitStack)

    def start(self) -> servers.Server:
        self.server = self.stack.enter_context(servers.serving(self.launch))
        self.server.signal_all(signal.SIGSTOP)
        return self.server

    def stop(self) -> None:
        self.server = None
        self.stack.close()

    @contextmanager
    def turn(self) -> Iterator[servers.Server]:
        """An error stops the server, so that its log is kept and its next case has a fresh one."""
        server, self.server = self.server, None
        with self.stack:
            with servers.thawed(server):
                yield server
            self.server, self.stack = server, self.stack.pop_all()


def _entrants(arguments: argparse.Namespace) -> list[Entrant]:
    by_command: dict[str, Entrant] = {}
    for case in arguments.cases:
        for name in case.servers(arguments.servers):
            launch = launch_of(name, case, arguments)
            label = f"{name}, {model_of(case.weights, arguments)}"
            if any(entrant.label == label for entrant in by_command.values()):
                label += f", for {case.name}"
            by_command.setdefault(shlex.join([name, *launch.command]), Entrant(name, label, launch)).cases.append(case)
    return list(by_command.values())


def _check_requests(result: Result) -> None:
    if errors := [outcome.error for outcome in result.requests if outcome.error]:
        raise UserError(f"{len(errors)} of {len(result.requests)} requests failed, the first with: {errors[0]}.")


def print_pipelines(console: Console, server: servers.Server) -> None:
    for pipeline in msgspec.json.decode(servers.get(server.port, "/admin/state") or b"{}").get("pipelines", []):
        tokens, sent = pipeline["prompt_tokens_computed"], sum(pipeline["kv_bytes_sent"].values())
        console.out(f"{pipeline['id']}: {tokens} prompt tokens, {sent >> 20} MiB sent", highlight=False)


class Comparison:
    """Gives the servers their turns. A server that fails loses its own figures, and the others go on."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        """Reads or makes every file now, so that a bad one does not fail minutes later."""
        results = {name: {} for name in arguments.servers}
        self.report = Report(servers.machine(), results, bfloat16=servers.has_bfloat16())
        self._console = Console()
        self._arguments = arguments
        self._make = Workloads(repeats=arguments.repeats)
        workloads = {case.workload for case in arguments.cases}
        if "trace" in workloads:
            self._make.trace(arguments.trace, arguments.trace_rows, None)
        self._prompts = spread_prompts(arguments.prompts, arguments.prompt_count) if "text" in workloads else []
        self._entrants = _entrants(arguments)
        self._save()

    def run(self) -> None:
        with ExitStack() as stack:
            for entrant in self._entrants:
                stack.callback(entrant.stop)
            for heat in heats(self._arguments.cases):
                self._run_heat(heat)

    def _run_heat(self, heat: list[Case]) -> None:
        title = " and ".join(case.name for case in heat)
        self._console.rule(title)
        entrants = [entrant for entrant in self._entrants if set(entrant.cases) & set(heat)]
        with self._surviving("The comparison", title):
            self._measure(title, heat, entrants)
        self.report.finished |= {case.name: model_of(case.weights, self._arguments) for case in heat}
        self._save()
        for entrant in entrants:
            entrant.cases = [case for case in entrant.cases if case not in heat]
            if not entrant.cases:
                self._retire(entrant)

    def _measure(self, title: str, heat: list[Case], entrants: list[Entrant]) -> None:
        rounds = self._rounds(heat[0].workload)
        for entrant in entrants:
            if not entrant.server:
                self._start(entrant)
        done: dict[Entrant, list[Result]] = {entrant: [] for entrant in entrants}
        for number, workload in enumerate(rounds):
            # A shared host's speed drifts within minutes, so what is compared runs back to back, in both orders.
            for entrant in reversed(entrants) if number % 2 else entrants:
                if entrant.server:
                    with self._surviving(entrant.label, title), entrant.turn() as server:
                        done[entrant].append(
                            run(Client(server.url, entrant.launch.model), workload, self._make.warm_up())
                        )
                        _check_requests(done[entrant][-1])
        for entrant, results in done.items():
            if len(results) < len(rounds):
                continue
            self._console.out(entrant.label, highlight=False)
            print_results(self._console, results)
            for case in heat:
                if case in entrant.cases:
                    self.report.results[entrant.name][case.name] = results

    def _start(self, entrant: Entrant) -> None:
        self.report.launches[entrant.label] = entrant.launch
        try:
            seconds = entrant.start().ready_seconds
        except UserError as error:
            self._fail(entrant.label, "its start", error)
            self._entrants.remove(entrant)  # another try could take as long
            return
        self.report.ready_seconds.setdefault(entrant.label, seconds)
        self._console.out(f"Ready in {seconds:.1f} s: {shlex.join(entrant.launch.command)}", highlight=False)

    def _retire(self, entrant: Entrant) -> None:
        if entrant.server and entrant.name in OURS:
            with servers.thawed(entrant.server):
                print_pipelines(self._console, entrant.server)
        entrant.stop()

    def _rounds(self, workload: str) -> list[Workload]:
        """Every server gets the same requests, and no round repeats another's."""
        arguments, make = self._arguments, self._make
        rounds = range(arguments.rounds)
        match workload:
            case "trace":
                return [make.trace(arguments.trace, arguments.trace_rows, self._trace_rate())]
            case "text":
                shares = [self._prompts[number :: arguments.rounds] for number in rounds]
                return [make.text(prompts, ANSWER_TOKENS, temperature=0) for prompts in shares if prompts]
            case "interference":
                return [make.interference(STREAM_TOKENS) for _ in rounds]
            case "long":
                return [make.prompt_and_stream(prompt_tokens=7680, output_tokens=64) for _ in rounds]
            case "prompt":
                return [make.prompt_and_stream(prompt_tokens=512, output_tokens=32) for _ in rounds]
            case "chats":
                return [make.burst(8, prompt_tokens=16, output_tokens=32) for _ in rounds]
        return [make.fixed(workload) for _ in rounds]

    def _trace_rate(self) -> float:
        if self._arguments.trace_rate:
            return self._arguments.trace_rate
        prefill = figure_of(self.report.results, "llama.cpp", "prefill", "tokens_per_s")
        if prefill is None:
            raise UserError("llama.cpp gave no prefill figure, so the trace needs --trace-rate.")
        return prefill / TOKENS_PER_TRACE_REQUEST

    def _save(self) -> None:
        path = self._arguments.json
        try:
            path.write_bytes(msgspec.json.encode(self.report))
        except OSError as error:
            raise UserError(f"Could not write {path}: {error.strerror}.") from None

    def _fail(self, who: str, task: str, cause: object) -> None:
        self.report.failures.append(f"{who} failed at {task}: {cause}")
        self._console.out(self.report.failures[-1], highlight=False)

    @contextmanager
    def _surviving(self, who: str, task: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self._fail(who, task, error)


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or frozen servers would outlive this process
    compared = Comparison(parse_arguments())
    try:
        compared.run()
    finally:
        print(f"\n{tables(compared.report)}")
    return int(bool(compared.report.failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
