"""Simulated: a Mooncake trace on 32 prefill and 32 decode pipelines, through four routers.

python -m benchmarks.routing TRACE.jsonl
python -m benchmarks.routing TRACE.jsonl --pool-tokens 40000 --host-tokens 400000
"""

import argparse
import gc
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import mean, quantiles

from baton.router.dispatch.placement import by_prefix_and_load
from baton.router.dispatch.records import Pipeline
from benchmarks.simulated import PAGE, llama_cluster

TOKENS_PER_HASH = 512


def round_robin(candidates: Sequence[Pipeline], worth: Mapping[Pipeline, float]) -> Pipeline:
    return min(candidates, key=lambda pipeline: pipeline.last_chosen)


def least_load(candidates: Sequence[Pipeline], worth: Mapping[Pipeline, float]) -> Pipeline:
    return min(candidates, key=lambda pipeline: (pipeline.load + pipeline.others_load, pipeline.last_chosen))


POLICIES = {policy.__name__: policy for policy in (by_prefix_and_load, least_load, round_robin)}


def prompt_of(hash_ids: list[int], length: int) -> list[int]:
    return [token for block in hash_ids for token in [block + 1] * TOKENS_PER_HASH][:length]


def least_computed(rows: list[dict]) -> float:
    """The share of prompt tokens that one cache without a limit would compute."""
    seen, cached = set(), 0
    for row in rows:
        known = next((at for at, block in enumerate(row["hash_ids"]) if block not in seen), len(row["hash_ids"]))
        cached += min(known * TOKENS_PER_HASH, row["input_length"])
        seen.update(row["hash_ids"])
    return 1 - cached / sum(row["input_length"] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--speed", type=float, default=16, help="times the trace's own rate (default: 16)")
    parser.add_argument("--routers", type=int, default=4)
    parser.add_argument("--pipelines", type=int, default=32, help="of each role (default: 32)")
    parser.add_argument("--pool-tokens", type=int, default=400_000, help="of each pipeline (default: 400,000)")
    parser.add_argument("--host-tokens", type=int, default=0, help="of each pipeline's tier in host memory")
    parser.add_argument("--policy", choices=POLICIES, default="by_prefix_and_load")
    arguments = parser.parse_args()
    given = [json.loads(line) for line in arguments.trace.read_text().splitlines()]
    rows = [row for row in given if row["input_length"] + row["output_length"] <= arguments.pool_tokens - PAGE]
    rate = len(rows) * 1000 * arguments.speed / rows[-1]["timestamp"]
    print(f"Simulated: {len(rows):,} requests at {rate:.0f}/s, without {len(given) - len(rows)} that fit no pool")

    pipelines = dict.fromkeys(("prefill", "decode"), arguments.pipelines)
    settings = {"routers": arguments.routers, "policy": POLICIES[arguments.policy]}
    cluster = llama_cluster(pipelines, arguments.pool_tokens, host_tokens=arguments.host_tokens, **settings)
    for row in rows:
        prompt = partial(prompt_of, row["hash_ids"], row["input_length"])
        cluster.submit(row["timestamp"] / 1000 / arguments.speed, prompt, max(row["output_length"], 1))
    gc.disable()  # it would spend much of the run looking through the pools of every pipeline
    cluster.run()

    tokens = sum(trace.prompt_tokens for trace in cluster.traces)
    computed = sum(each.scheduler.counters["prompt_tokens_computed"] for each in cluster.pipelines)
    print(f"Computed: {computed / tokens:.2%} of prompt tokens; one cache without a limit, {least_computed(rows):.2%}")
    origins = sum((Counter(trace.cached_from) for trace in cluster.traces), Counter())
    print("Cached:", ", ".join(f"{count / tokens:.1%} {origin}" for origin, count in origins.most_common()))
    waits = [trace.first_token - trace.arrived for trace in cluster.traces]
    percentiles = quantiles(waits, n=100)
    print(f"First token: mean {mean(waits):.3f} s, p50 {percentiles[49]:.3f} s, p99 {percentiles[98]:.2f} s")
    seconds, names = cluster.clock.processor_seconds["router"], len(cluster.routers[0].dispatcher.prefixes)
    print(f"Routers: {1000 * seconds / len(rows):.1f} ms of real processor time a request; {names:,} names in each")


if __name__ == "__main__":
    main()
