"""Prefill throughput as prefill pipelines are added: on real processes, and then simulated at a larger scale.

python -m benchmarks.scaling

The real server starts with the default flags and is scaled while it runs. Its model is tiny, and each prefill stage
sleeps through a fixed time in every step, so that the machine's cores are not the limit.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from baton.prefill.actor import PrefillActor
from benchmarks import simulated
from benchmarks.control_plane import TINY
from benchmarks.harness.checkpoints import random_prompt, write_checkpoint
from benchmarks.harness.cluster import ROOT, Server

STEP_SECONDS = 0.5
PROMPT_TOKENS = 1025
PROMPTS_PER_PIPELINE = 16


class SlowPrefillActor(PrefillActor):
    def make_model(self, *arguments: Any) -> Any:
        model = super().make_model(*arguments)
        forward = model.forward

        def slow_forward(works: Any, hidden: Any) -> Any:
            until = time.monotonic() + STEP_SECONDS
            result = forward(works, hidden)
            time.sleep(max(0, until - time.monotonic()))
            return result

        model.forward = slow_forward
        return model


def launch() -> None:
    from baton.deploy.command.cli import parse_serve_args
    from baton.deploy.command.serve import serve
    from baton.deploy.engine.engine import ACTORS

    serve(parse_serve_args(sys.argv[1:]), {**ACTORS, "prefill": SlowPrefillActor})


def real_rate(server: Server, pipelines: int) -> float:
    server.http.post("/admin/scale", json={"prefill": pipelines}).raise_for_status()
    prompts = [
        random_prompt(PROMPT_TOKENS, seed=1000 * pipelines + at) for at in range(pipelines * PROMPTS_PER_PIPELINE)
    ]
    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as clients:
        list(clients.map(lambda prompt: server.complete(prompt, 1), prompts))
    return len(prompts) * PROMPT_TOKENS / (time.perf_counter() - began)


def simulated_rate(prefill: int, decode: int) -> float:
    tokens, prompts = 8192, 32 * prefill
    cluster = simulated.llama_cluster({"prefill": prefill, "decode": decode}, pool_tokens=800_000)
    for number in range(prompts):
        cluster.submit(0, lambda number=number: [number] * tokens, 1)
    cluster.run()
    return prompts * tokens / max(trace.ended for trace in cluster.traces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["real", "simulated"])
    only = parser.parse_args().only
    if only != "simulated":
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(folder, **TINY)
            command = sys.executable, "-c", "from benchmarks.scaling import launch; launch()"
            with Server(
                folder, "--speculative-algorithm=none", command=command, env={"PYTHONPATH": str(ROOT)}
            ) as server:
                one, eight = real_rate(server, 1), real_rate(server, 8)
                server.assert_clean()
        print(f"Real, into one decode pipeline: {one:,.0f} tokens/s from 1, {eight:,.0f} from 8: {eight / one:.2f}x")
    if only != "real":
        one, many = simulated_rate(1, 1), simulated_rate(64, 8)
        print(f"Simulated: {one:,.0f} tokens/s from 1 into 1, {many:,.0f} from 64 into 8: {many / one / 64:.1%} of 64x")


if __name__ == "__main__":
    main()
