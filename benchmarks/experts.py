"""A mixture of experts beside a dense model, with real weights on the native kernels, in one process.

python -m benchmarks.experts

Only active weights count. The models take turns, and each figure is the median of its rounds.
"""

import argparse
import math
import os
import statistics
import sys
import time

import torch
from transformers import AutoTokenizer

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.source import locate
from baton.common.checkpoints.tensors import checked_tensors
from baton.common.checkpoints.weights import load_weights
from baton.common.models.shard import model_shard
from baton.kernels.cpu.kernels import NativeKernels
from benchmarks.harness import synthetic
from benchmarks.harness.cluster import ROOT

MIXTURE, DENSE = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHUNK, STEPS, PAGE = 256, 16, 16
READ_TARGET, ARITHMETIC_TARGET = 0.8, 0.7


class Model:
    """It reads English text, so that the experts are as unevenly loaded as in use."""

    def __init__(self, name, kernels, store=None):
        folder = locate(name)
        self.config = config = read_config(folder)
        self.kernels = kernels
        shard = model_shard(config, (0, config.layers), CHUNK + STEPS)
        self.weights = load_weights(shard, checked_tensors(folder, config), kernels, config.dtype, store)
        self.blocks = list(range(math.ceil((CHUNK + STEPS) / PAGE)))
        pool = kernels.new_pool(config.layers, len(self.blocks), PAGE, config.kv_heads, config.head_size, torch.float16)
        self.program = synthetic.program(kernels, self.weights, pool)
        text = " ".join((ROOT / "LICENSE").read_text().split()[: CHUNK + STEPS])
        self.tokens = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text))

        self.step_bytes = sum(layer.cost(config.dtype) for layer in shard.layers) + shard.head.nbytes(config.dtype)
        active = sum(count * math.prod(matrix.shape) for layer in shard.layers for matrix, count in layer.matrices())
        attention = config.layers * config.heads * config.head_size * (CHUNK + 1)
        self.chunk_flops = 2 * CHUNK * (active + attention)

    def run(self, start, end):
        hidden = self.kernels.embed(self.weights.embedding, self.tokens[start:end])
        hidden *= self.config.embedding_scale
        return self.program.run(hidden, [synthetic.batch([(end - start, end)], [self.blocks], PAGE, "cpu")])

    def measure(self):
        """The seconds of one chunk, and of one decode step after it."""
        began = time.perf_counter()
        self.run(0, CHUNK)
        prefilled = time.perf_counter()
        for position in range(CHUNK, CHUNK + STEPS):
            hidden = self.kernels.rms_norm(self.run(position, position + 1), self.weights.norm, self.config.eps)
            self.kernels.linear(hidden, self.weights.head)
        return prefilled - began, (time.perf_counter() - prefilled) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be above 0")
    torch.set_num_threads(1)
    kernels = NativeKernels(options.threads)
    models = {name: Model(name, kernels) for name in (MIXTURE, DENSE)}
    rounds = [{name: model.measure() for name, model in models.items()} for _ in range(options.rounds)]

    print(f"{kernels.isa}, {options.threads} threads")
    reads, arithmetic = {}, {}
    for name, model in models.items():
        chunk, step = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        reads[name], arithmetic[name] = model.step_bytes / step, model.chunk_flops / chunk
        print(
            f"{name}: one stream {1 / step:.1f} tokens/s, {model.step_bytes / 1e9:.2f} GB a token, "
            f"{reads[name] / 1e9:.1f} GB/s; prefill {CHUNK / chunk:.0f} tokens/s, {arithmetic[name] / 1e9:.0f} GFLOP/s"
        )
    missed = False
    for what, rates, target in (("Reading", reads, READ_TARGET), ("Arithmetic", arithmetic, ARITHMETIC_TARGET)):
        ratio = rates[MIXTURE] / rates[DENSE]
        missed |= ratio < target
        print(f"{what}: {ratio:.2f} of the dense rate, target {target}: {'MISSED' if ratio < target else 'met'}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
