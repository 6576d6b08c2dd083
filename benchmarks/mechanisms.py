"""One layer of each mechanism at a published model's shape, with random weights, on the native kernels.

python -m benchmarks.mechanisms [NAME ...]

A dense layer, in the same arithmetic and taking turns with it, sets two rates: of arithmetic, in a chunk, and of
reading, for one stream. A figure is the time that a step would take at the rate that bounds it, over its best time.
"""

import argparse
import os
import sys
import time

import torch

from baton.deploy.sizing.kinds import StepShape
from benchmarks.harness.one_layer import MOST_STREAMS, Mechanism, OneLayer

TARGET = 0.7
CHUNK, SHORT, LONG = 256, 512, 32768
CACHE_BYTES = 256 << 20
ROUND_SECONDS = 1.0  # a step that takes longer is timed only once


def shape(model_type, hidden, inner, heads, kv_heads, head_size, **fields):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": head_size}
    return {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | sizes | fields


DENSE = Mechanism("Qwen3-4B", shape("qwen3", 2560, 9728, 32, 8, 128))
GEMMA4 = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
# Only the experts that one token uses, so that attention shows.
DEEPSEEK = shape(
    "deepseek_v3", 7168, 18432, 128, 128, 64, first_k_dense_replace=0, n_routed_experts=8, n_group=1, topk_group=1
)
MECHANISMS = {
    "dense": DENSE,
    "shared-expert": Mechanism("Qwen1.5-MoE-A2.7B", shape("qwen2_moe", 2048, 5632, 16, 16, 128)),
    "sinks": Mechanism(
        "gpt-oss-20b",
        shape("gpt_oss", 2880, 2880, 64, 8, 64, num_local_experts=32, layer_types=["full_attention"]),
        tp=2,
    ),
    "heads-of-512": Mechanism("Gemma 4 26B-A4B", shape("gemma4_text", 2816, 2112, 16, 8, 256, **GEMMA4)),
    "delta-net": Mechanism("Qwen3.5-4B", shape("qwen3_5_text", 2560, 9216, 16, 4, 256)),
    "gated-attention": Mechanism(
        "Qwen3.5-4B", shape("qwen3_5_text", 2560, 9216, 16, 4, 256, full_attention_interval=1)
    ),
    "mamba": Mechanism(
        "Nemotron 3 Nano", shape("nemotron_h", 2688, 1856, 32, 2, 128, hybrid_override_pattern="M", mamba_num_heads=64)
    ),
    "sigmoid-routing": Mechanism(
        "GLM-4.5-Air", shape("glm4_moe", 4096, 10944, 96, 8, 128, first_k_dense_replace=0, attention_bias=True), tp=4
    ),
    "latent": Mechanism("DeepSeek-V3 with 8 experts", DEEPSEEK, tp=8),
    "sparse": Mechanism("DeepSeek-V3.2 with 8 experts", DEEPSEEK | {"model_type": "deepseek_v32"}, tp=8),
}


class Stopwatch:
    def __init__(self, clock):
        self._clock = clock
        self._sweep = torch.ones(CACHE_BYTES // 4)

    def seconds(self, layer, step):
        run = layer.prepare(step)
        self._sweep.sum()  # as the other layers of a model would, this pushes the layer out of the caches
        began = self._clock()
        run()
        return self._clock() - began


def measure(layer, dense, steps, stopwatch, rounds):
    """For each step: its seconds, its fraction of the dense rate, and what bounds it."""
    computing, reading = StepShape(1, CHUNK, SHORT), StepShape(1, 1, SHORT)
    cases = [(dense, computing), (dense, reading), *((layer, step) for step in steps)]
    best = [stopwatch.seconds(*case) for case in cases]
    for _ in range(rounds - 1):
        for place, case in enumerate(cases):
            if best[place] < ROUND_SECONDS or case[0] is dense:
                best[place] = min(best[place], stopwatch.seconds(*case))
    flops_rate, byte_rate = dense.need(computing).flops / best[0], dense.need(reading).nbytes / best[1]
    for step, seconds in zip(steps, best[2:], strict=True):
        need = layer.need(step)
        least, bound = max((need.flops / flops_rate, "arithmetic"), (need.nbytes / byte_rate, "memory"))
        yield seconds, least / seconds, bound


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MECHANISMS)} (default: all)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contexts", type=int, nargs="+", default=[SHORT, LONG])
    parser.add_argument("--cpu-arithmetic", choices=["auto", "int16", "float32"], default="auto")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - MECHANISMS.keys():
        parser.error(f"there is no mechanism {min(unknown)}")
    if min(options.threads, options.rounds) < 1 or min(options.contexts) < CHUNK:
        parser.error(f"--threads and --rounds must be above 0, and --contexts at least {CHUNK}")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    stopwatch = Stopwatch(time.process_time if options.cpu_time else time.perf_counter)
    kinds = {"chunk": (1, CHUNK), "1 stream": (1, 1), f"{MOST_STREAMS} streams": (MOST_STREAMS, 1)}
    steps = {(kind, context): StepShape(*kinds[kind], context) for context in options.contexts for kind in kinds}
    dense_layers, missed = {}, False
    for name in options.names or MECHANISMS:
        mechanism = MECHANISMS[name]
        layer = OneLayer(
            mechanism, context=max(options.contexts), cpu_arithmetic=options.cpu_arithmetic, threads=options.threads
        )
        arithmetic, kv_dtype = layer.options.arithmetic, layer.options.kv_cache_dtype
        if arithmetic not in dense_layers:
            dense_layers[arithmetic] = OneLayer(
                DENSE, context=SHORT, cpu_arithmetic=arithmetic, threads=options.threads
            )
        share = f", one of {mechanism.tp} ranks" if mechanism.tp > 1 else ""
        print(f"{name}: {mechanism.model}{share}; {layer.kernels.isa}, {arithmetic} arithmetic, {kv_dtype} KV")
        figures = measure(layer, dense_layers[arithmetic], steps.values(), stopwatch, options.rounds)
        for (kind, context), (seconds, fraction, bound) in zip(steps, figures, strict=True):
            missed |= fraction < TARGET
            verdict = "MISSED" if fraction < TARGET else "met"
            print(f"  {kind:>10} at {context:>6,}: {seconds * 1e3:9.2f} ms, {fraction:5.0%} of {bound:<10} {verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
