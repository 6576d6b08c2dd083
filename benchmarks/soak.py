"""Minutes of traffic on a tiny model and two routers, with faults and rollouts. Exits with 1 if anything is wrong.

python -m benchmarks.soak

First each router, the supervisor and a stage of each role are killed in turn, and two versions are rolled out. Then
come --minutes of random kills and freezes, during which the footprint of the spared processes must not grow.

Run it on an idle machine: it also fails if the death of a router or the supervisor pauses another stream for over 1 s.
"""

import argparse
import itertools
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil

from benchmarks.harness.checkpoints import random_prompt, write_checkpoint
from benchmarks.harness.cluster import Server, wait_for
from benchmarks.harness.named import NamedCluster, named_cluster
from benchmarks.harness.replies import bits

FLAGS = """--prefill-replicas 2 --decode-replicas 2 --chunked-prefill-size 64 --max-total-tokens 1024
    --watchdog-timeout 5 --log-level error"""
CLIENTS = 12
LONGEST_PAUSE_SECONDS = 1.0  # of a stream, when another router or the supervisor dies
WATCHED_SECONDS = 3.0  # after such a death
MOST_MEMORY_GROWTH = 0.03
MOST_DESCRIPTOR_GROWTH = 8  # of several hundred; links to a pipeline come and go with it

Request = tuple[list[int], int, dict[str, Any]]
Footprint = tuple[int, int]  # resident bytes, and descriptors


def make_requests(rng: random.Random) -> list[Request]:
    requests = []
    for number in range(100):
        prompt = random_prompt(rng.choice((0, 40, 200)), seed=number % 5) + random_prompt(rng.randint(1, 400), number)
        sampled = {"temperature": 1.0, "seed": number}
        fields = rng.choice(({}, sampled, sampled | {"n": 2, "frequency_penalty": 0.5}, {"echo": True}))
        requests.append((prompt, rng.randint(1, 200), fields))
    return requests


def is_log_monitor(process: psutil.Process) -> bool:
    """Ray's log monitor holds up to 200 dead workers' logs, then closes all. That would mimic a leak, or hide one."""
    return any(argument.endswith("log_monitor.py") for argument in process.cmdline())


class Soak:
    def __init__(self, cluster: NamedCluster, models: list[Path], rng: random.Random) -> None:
        self.cluster, self.models, self.rng = cluster, models, rng
        self.routers: list[Server] = [self.start_router(), self.start_router()]
        self.requests = make_requests(rng)
        self.answers: dict[str, list[Any]] = {}  # by version
        self.seen = Counter[str]()
        self.killed: set[Server] = set()
        self.deaths: list[float] = []  # when a router or the supervisor was killed
        self.pauses: list[float] = []  # the longest of each stream that ran at such a time
        self.done = threading.Event()

    def start_router(self) -> Any:
        return self.cluster.ready_router(self.models[0], *FLAGS.split())

    # Clients

    def learn_answers(self) -> None:
        """Those of the version that is being served, with nothing else going on."""
        replies = [self.routers[0].complete(prompt, tokens, **fields) for prompt, tokens, fields in self.requests]
        self.answers[replies[0]["system_fingerprint"]] = [bits(reply) for reply in replies]

    def run_client(self, seed: float) -> Counter[str]:
        rng, seen = random.Random(seed), Counter[str]()
        while not self.done.is_set():
            router = rng.choice([router for router in self.routers if router not in self.killed])
            try:
                self.send(router, rng, seen)
            except httpx.TransportError:
                seen["calls lost with their router" if router in self.killed else "errors"] += 1
        return seen

    def send(self, router: Server, rng: random.Random, seen: Counter[str]) -> None:
        number = rng.randrange(len(self.requests))
        prompt, tokens, fields = self.requests[number]
        hang_up_after = rng.randint(1, tokens) if rng.random() < 0.2 else None
        with closing(router.stream(prompt, tokens, **fields)) as stream:
            timed = [(time.monotonic(), event) for event in itertools.islice(stream, hang_up_after)]
        events = [event for _, event in timed]
        if "error" in events[-1]:
            print(events[-1], file=sys.stderr)
            seen["errors"] += 1
            return
        seen["hang-ups" if hang_up_after else "whole answers"] += 1
        heard = bits(*events)
        for choice, expected in self.answers[events[0]["system_fingerprint"]][number].items():
            got = heard.get(choice, [])
            pairs = itertools.zip_longest(got, expected[: len(got)] if hang_up_after else expected)
            seen["wrong tokens"] += sum(ours != theirs for ours, theirs in pairs)
            seen["tokens checked"] += len(got)
        if "n" not in fields:  # the router traces only the first choice
            self.note_pauses(router, events[0]["id"], [at for at, _ in timed])

    def note_pauses(self, router: Server, request_id: str, times: list[float]) -> None:
        """The pools are small on purpose, so a stream that was preempted does not count."""
        gaps = [
            later - earlier
            for death in self.deaths
            for earlier, later in itertools.pairwise(times)
            if later > death and earlier < death + WATCHED_SECONDS
        ]
        if gaps and not router.trace(request_id)["phases"]["preemption"]:
            self.pauses.append(max(gaps))

    # Faults

    def settled_pipelines(self) -> list[dict[str, Any]]:
        def ready() -> Any:
            pipelines = self.routers[0].state()["pipelines"]
            return all(pipeline["state"] == "ready" for pipeline in pipelines) and pipelines

        wait_for(ready, "every pipeline to be ready")
        time.sleep(self.rng.uniform(1, 4))
        pipelines: list[dict[str, Any]] = wait_for(ready, "every pipeline to be ready")
        return pipelines

    def epochs(self) -> dict[str, int]:
        return {pipeline["id"]: pipeline["epoch"] for pipeline in self.routers[0].state()["pipelines"]}

    def kill_router(self, index: int) -> None:
        before = self.epochs()
        self.killed.add(self.routers[index])
        self.deaths.append(time.monotonic())
        self.routers[index].process.kill()
        self.routers[index] = self.start_router()
        self.note_death("a router", before)

    def kill_supervisor(self) -> None:
        before, supervisor = self.epochs(), self.cluster.supervisor()
        self.deaths.append(time.monotonic())
        supervisor.kill()
        wait_for(lambda: self.cluster.supervisor() != supervisor, "the next supervisor")
        self.note_death("the supervisor", before)

    def note_death(self, who: str, epochs_before: dict[str, int]) -> None:
        time.sleep(WATCHED_SECONDS)
        self.seen[f"SIGKILL of {who}"] += 1
        self.seen["needless restarts"] += self.epochs() != epochs_before

    def strike_stage(self, pipeline: dict[str, Any], number: signal.Signals) -> None:
        self.cluster.stage(pipeline, self.rng.randrange(len(pipeline["stages"]))).send_signal(number)
        self.seen[f"{number.name} of {pipeline['role']}"] += 1
        wait_for(lambda: self.epochs()[pipeline["id"]] > pipeline["epoch"], "a replacement")

    def roll_out(self, router: int, model: Path) -> None:
        self.routers[router].http.post("/admin/rollout", json={"model": str(model)}, timeout=600).raise_for_status()

    def each_fault_in_turn(self) -> None:
        for index in (0, 1):
            self.settled_pipelines()
            self.kill_router(index)
        self.kill_supervisor()
        for index in (0, -1):
            self.strike_stage(self.settled_pipelines()[index], signal.SIGKILL)
        for index, model in enumerate(self.models):
            self.settled_pipelines()
            self.roll_out(index, model)
            self.seen["rollouts"] += 1

    def random_faults(self, seconds: float) -> list[Footprint]:
        """Returns the footprint before each. A process that is replaced cannot show a slow leak, so some are spared."""
        spared = {pipeline["role"]: pipeline["id"] for pipeline in self.settled_pipelines()}.values()
        footprints, until = [], time.monotonic() + seconds
        while time.monotonic() < until:
            targets = [pipeline for pipeline in self.settled_pipelines() if pipeline["id"] not in spared]
            footprints.append(self.footprint({stage["pid"] for each in targets for stage in each["stages"]}))
            match self.rng.choice(("router", "supervisor", *[signal.SIGKILL] * 3, signal.SIGSTOP)):
                case "router":
                    self.kill_router(1)
                case "supervisor":
                    self.kill_supervisor()
                case signal.Signals() as number:
                    self.strike_stage(self.rng.choice(targets), number)
        return footprints

    def footprint(self, targeted: set[int]) -> Footprint:
        """Of the first router, Ray and the spared stages."""
        memory = descriptors = 0
        for process in [psutil.Process(self.routers[0].process.pid), *self.cluster.processes()]:
            with suppress(psutil.NoSuchProcess):
                if process.pid not in targeted and not process.name().startswith(("ray::IDLE", "ray::Supervisor")):
                    memory += process.memory_info().rss
                    descriptors += 0 if is_log_monitor(process) else process.num_fds()
        return memory, descriptors

    def run(self, seconds: float) -> list[Footprint]:
        self.learn_answers()
        self.roll_out(0, self.models[1])
        self.learn_answers()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self.run_client, self.rng.random()) for _ in range(CLIENTS)]
            try:
                self.each_fault_in_turn()
                footprints = self.random_faults(seconds)
            finally:
                self.done.set()
        for client in clients:
            self.seen.update(client.result())
        pools = [pipeline["blocks"] for pipeline in self.routers[0].assert_clean()["pipelines"]]
        self.seen["leaked blocks"] = sum(pool["total"] - pool["free"] - pool["cached"] for pool in pools)
        stages = sum(len(pipeline["stages"]) for pipeline in self.settled_pipelines())
        processes = [each for each in self.cluster.processes() if each.name().startswith(("ray::Pre", "ray::Dec"))]
        self.seen["leaked stages"] = len(processes) - stages
        for name in ("preemptions", "restarts", "audit_failures"):
            self.seen[name.replace("_", " ")] = int(self.routers[0].metric(f"baton_{name}_total"))
        return footprints


def has_grown(footprints: list[Footprint]) -> bool:
    def medians(some: list[Footprint]) -> tuple[float, float]:
        memory, descriptors = zip(*some, strict=True)
        return median(memory), median(descriptors)

    # The first quarter fills the pools and the list of recent requests.
    quarter = max(len(footprints) // 4, 1)
    early_memory, early_descriptors = medians(footprints[quarter : 2 * quarter] or footprints)
    late_memory, late_descriptors = medians(footprints[-quarter:])
    print(f"second and last quarter: {early_memory / 2**20:,.0f} and {late_memory / 2**20:,.0f} MiB,", end=" ")
    print(f"{early_descriptors:.0f} and {late_descriptors:.0f} descriptors")
    return (
        late_memory > early_memory * (1 + MOST_MEMORY_GROWTH)
        or late_descriptors > early_descriptors + MOST_DESCRIPTOR_GROWTH
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="default: 10")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.minutes < 1:
        parser.error("--minutes must be at least 1")
    with tempfile.TemporaryDirectory() as folder, named_cluster() as cluster:
        models = [write_checkpoint(Path(folder, str(seed)), seed=seed) for seed in (0, 1)]
        soak = Soak(cluster, models, random.Random(arguments.seed))
        footprints = soak.run(60 * arguments.minutes)
    for name in sorted({*soak.seen, "errors"}):
        print(f"{soak.seen[name]:>12,}  {name}")
    pause = max(soak.pauses)
    print(f"longest pause of {len(soak.pauses):,} streams when a router or the supervisor died: {pause:.2f} s")
    wrongs = ("wrong tokens", "errors", "leaked blocks", "leaked stages", "audit failures", "needless restarts")
    return int(has_grown(footprints) or pause > LONGEST_PAUSE_SECONDS or any(soak.seen[name] for name in wrongs))


if __name__ == "__main__":
    sys.exit(main())
