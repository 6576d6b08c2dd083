"""Simulated: a Mooncake trace on 32 prefill and 32 decode pipelines, under three routing policies.

python -m benchmarks.routing TRACE.jsonl
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean, quantiles

from baton.router.dispatch.placement import by_prefix_and_load
from baton.router.dispatch.records import Pipeline, Request
from benchmarks.simulated import llama_cluster

TOKENS_PER_HASH = 512
POOL_TOKENS = 400_000


def round_robin(candidates: Sequence[Pipeline], request: Request) -> Pipeline:
    return min(candidates, key=lambda pipeline: pipeline.last_chosen)


def least_load(candidates: Sequence[Pipeline], request: Request) -> Pipeline:
    return min(candidates, key=lambda pipeline: (pipeline.load, pipeline.last_chosen))


def prompt_of(hash_ids: list[int], length: int) -> list[int]:
    return [token for block in hash_ids for token in [block + 1] * TOKENS_PER_HASH][:length]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--speed", type=float, default=16, help="times the trace's own rate (default: 16)")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.trace.read_text().splitlines()]
    print(f"Simulated: {len(rows):,} requests at {len(rows) * 1000 * arguments.speed / rows[-1]['timestamp']:.0f}/s")
    for policy in (round_robin, least_load, by_prefix_and_load):
        cluster = llama_cluster({"prefill": 32, "decode": 32}, POOL_TOKENS, policy=policy)
        for row in rows:
            prompt = partial(prompt_of, row["hash_ids"], row["input_length"])
            cluster.submit(row["timestamp"] / 1000 / arguments.speed, prompt, max(row["output_length"], 1))
        cluster.run()
        waits = [trace.first_token - trace.arrived for trace in cluster.traces]
        percentiles = quantiles(waits, n=100)
        computed = cluster.rows("prefill") / sum(trace.prompt_tokens for trace in cluster.traces)
        print(
            f"{policy.__name__}: {computed:.1%} of prompt tokens computed; first token after {mean(waits):.2f} s "
            f"on average, p50 {percentiles[49]:.2f} s, p99 {percentiles[98]:.2f} s"
        )


if __name__ == "__main__":
    main()
