"""Processor time per step in the schedulers and the router, at ten times the requests, pool and prompt length.

python -m benchmarks.growth
"""

import gc
from dataclasses import dataclass, replace

from benchmarks.simulated import llama_cluster


@dataclass(frozen=True)
class Load:
    """For two pipelines of each role. Every load overflows its pools, so eviction is timed too."""

    requests: int = 256  # all arrive at once, in eight families that share the first quarter of their prompts
    running: int = 16
    pool: int = 16_384
    prompt: int = 512


BASE = Load()
LOADS = {
    "base": BASE,
    "10x queued": replace(BASE, requests=10 * BASE.requests),
    "10x running": replace(BASE, requests=10 * BASE.requests, running=10 * BASE.running, pool=10 * BASE.pool),
    "10x pool": replace(BASE, requests=10 * BASE.requests, pool=10 * BASE.pool),
    "10x prompt": replace(BASE, prompt=10 * BASE.prompt, pool=10 * BASE.pool),
}
OUTPUT_TOKENS = 256


def measure(load: Load) -> dict[str, float]:
    cluster, shared = llama_cluster({"prefill": 2, "decode": 2}, load.pool, load.running), load.prompt // 4
    for number in range(load.requests):
        cluster.submit(0, lambda at=number: [at % 8] * shared + [at] * (load.prompt - shared), OUTPUT_TOKENS)
    gc.collect()
    gc.freeze()  # as a server does once it is ready
    cluster.run()
    steps = {role: cluster.steps(role) for role in ("prefill", "decode")}
    steps["router"] = sum(steps.values())
    figures = {f"{part} µs": cluster.clock.processor_seconds[part] / count * 1e6 for part, count in steps.items()}
    return figures | {"decode rows": cluster.rows("decode") / steps["decode"]}


def main() -> None:
    base = None
    for name, load in LOADS.items():
        runs = [measure(load) for _ in range(3)]
        best = {figure: min(run[figure] for run in runs) for figure in runs[0]}
        base = base or best
        print(f"{name:12}", *(f"{key} {value:6.1f} (x{value / base[key]:4.1f}) " for key, value in best.items()))


if __name__ == "__main__":
    main()
