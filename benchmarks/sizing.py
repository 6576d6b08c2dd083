"""`baton size` beside a real server: six layouts of a dense model and a hybrid, each under two loads.

python -m benchmarks.sizing [--seed N] [--only dense|hybrid]

The seed draws the loads. The server and the simulation get the same arrivals, so short runs suffice. A load is given as
a share of the capacity that `baton size` estimates. It takes under 7 minutes, and needs an idle machine.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import psutil

from baton.deploy.bench.client import Client
from baton.deploy.bench.runner import run
from baton.deploy.bench.traces import read_trace
from baton.deploy.bench.workloads import Workloads
from baton.deploy.command.cli import parse_serve_args
from baton.deploy.config import DEFAULT_MODEL
from baton.deploy.fitting import read_configs
from baton.deploy.sizing.deployment import Planner
from baton.deploy.sizing.estimate import capacity
from baton.deploy.sizing.loads import SteadyLoad, TraceLoad
from baton.deploy.sizing.prediction import Run, latencies_from
from baton.deploy.sizing.profile import read_profile
from benchmarks import servers
from benchmarks.harness.cluster import BATON, Server

TARGET = 0.1
RUN_SECONDS = 15
VOCABULARY = 32_768
COMMON = ["--context-length=1024", "--speculative-algorithm=none"]
HYBRID = {  # three layers of Gated DeltaNet to one of attention, and 140 million random weights
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 2560,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
}
LAYOUTS = {
    "dense": ["--prefill-replicas=0", "--prefill-pp=2", "--prefill-pp=1 --decode-replicas=2"],
    "hybrid": ["--prefill-replicas=0 --decode-pp=2", "--prefill-pp=1", "--prefill-pp=1 --prefill-replicas=2"],
}
SHARES = [(0.3, 0.8), (0.5, 0.8), (0.4, 0.65)]  # of each layout's capacity


def write_hybrid(folder: Path) -> str:
    from benchmarks.harness.checkpoints import write_checkpoint  # imports transformers

    return str(write_checkpoint(folder / "hybrid", "qwen3_5_text", **HYBRID))


def deployment_of(model, flags, profile):
    launch = parse_serve_args([model, *COMMON, *flags.split()])
    planner = Planner(read_configs(launch), read_profile(profile))
    return planner.deploy(planner.resolve(launch.options()), on_one_host=True)


def write_trace(path, deployment, share, generator):
    """Poisson arrivals, whose lengths lie within a half of their means. Returns a description."""
    prompt, answer = generator.choice([96, 128, 192, 256, 320]), generator.choice([24, 32, 48])
    rate = share * capacity(deployment, SteadyLoad(1, prompt, answer).demand)
    times = sorted(generator.uniform(0, 1000 * RUN_SECONDS) for _ in range(round(rate * RUN_SECONDS)))
    with path.open("w") as file:
        for time in times:
            lengths = (generator.randint(each // 2, each * 3 // 2) for each in (prompt, answer))
            row = {"timestamp": time} | dict(zip(("input_length", "output_length"), lengths, strict=True))
            print(json.dumps(row), file=file)
    return f"{len(times)} of {prompt}/{answer} at {share:.0%}"


def predicted(deployment, trace):
    load = TraceLoad.of(list(read_trace(trace)))
    return Run(deployment, load, requests=load.requests).simulated().latencies


def measured(server, trace):
    make = Workloads(VOCABULARY)
    result = run(Client(server.url), make.trace(trace, None, None, as_is=True), make.warm_up())
    assert not result.failed, [outcome.error for outcome in result.requests]
    tpots = [(each.events[-1] - each.events[0]) / (each.output_tokens - 1) for each in result.requests]
    return latencies_from([each.first_token for each in result.requests], tpots)


def seconds_of_others():
    """The processor time that the machine has spent on anything but this benchmark, give or take a constant."""
    machine, own = psutil.cpu_times(), psutil.Process()
    ours = sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))
    return machine.user + machine.nice + machine.system + machine.steal - ours


def compare(name, model, folder, seed):
    """Prints a row for each pair, and yields the errors of its medians."""
    profile, generator = folder / f"{name}.json", random.Random(f"{name} {seed}")
    subprocess.run([*BATON[:-1], "profile", model, *COMMON, "--output", profile], check=True, stdout=sys.stderr)
    for place, (flags, shares) in enumerate(zip(LAYOUTS[name], SHARES, strict=True)):
        deployment = deployment_of(model, flags, profile)
        with Server(model, *COMMON, *flags.split()) as server:
            server.complete(list(range(300, 900)), 4)
            for share in shares:
                trace = folder / f"{name}-{place}-{share}.jsonl"
                load = write_trace(trace, deployment, share, generator)
                ours, others_before = predicted(deployment, trace), seconds_of_others()
                real = measured(server, trace)
                others = (seconds_of_others() - others_before) / RUN_SECONDS
                cells = [f"{1000 * guess:.1f} / {1000 * truth:.1f}" for guess, truth in zip(ours, real, strict=True)]
                print(f"| {name} | `{flags}` | {load} | {' | '.join(cells)} | {others:.2f} |", flush=True)
                yield abs(ours.ttft_p50 / real.ttft_p50 - 1), abs(ours.tpot_p50 / real.tpot_p50 - 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=LAYOUTS)
    parser.add_argument("--keep", type=Path, help="a folder for the profiles and the traces")
    arguments = parser.parse_args()
    print(servers.machine(), "\nMilliseconds, predicted / real")
    print(
        "| Model | Layout | Requests | TTFT p50 | p99 | TPOT p50 | p99 | Cores taken by others |\n" + "|---" * 8 + "|"
    )
    errors = []
    with tempfile.TemporaryDirectory(prefix="baton-sizing-") as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in [arguments.only] if arguments.only else LAYOUTS:
            model = DEFAULT_MODEL if name == "dense" else write_hybrid(folder)
            errors += compare(name, model, folder, arguments.seed)
    ttft, tpot = map(mean, zip(*errors, strict=True))
    error = (ttft + tpot) / 2
    verdict = "met" if error < TARGET else "MISSED"
    print(
        f"Mean error of the medians: {error:.1%} (TTFT {ttft:.1%}, TPOT {tpot:.1%}), target < {TARGET:.0%}: {verdict}"
    )
    return int(error >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
