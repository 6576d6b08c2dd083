"""The tests that need a GPU, then a Llama-8B-shaped prefill and decode step beside the card's measured limits.

Run as `python -m benchmarks.gpu`. Weights are random, and nothing uses Ray, ZeroMQ or the network.
Arguments that are not listed go to pytest.
"""

import argparse
import gc
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from baton.common.checkpoints.formats.awq import Awq
from baton.common.checkpoints.weights import torch_dtype
from baton.common.messages import FEED, Extent, Open, Sampling, Work
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.format import Format
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.stage.runner import Runner, release_garbage
from baton.decode.sampling.sampler import TokenSampler
from baton.kernels.select import select_kernels
from benchmarks.harness import synthetic

PAGE = 16
DECODE_AIM, PREFILL_AIM, DETERMINISTIC_AIM = 0.70, 0.55, 0.85


def llama_8b(layers: int) -> ModelConfig:
    return synthetic.config(32, 8, 128, 4096, 14336, windows=[0] * layers, context=8192, vocab_size=128256)


@dataclass(frozen=True)
class Sizes:
    config: ModelConfig
    chunk: int
    streams: int
    context: int
    square: int  # the side of the product that measures the matmul rate
    repeats: int


FULL = Sizes(llama_8b(32), chunk=2048, streams=32, context=1024, square=8192, repeats=10)
TINY = Sizes(synthetic.config(2, 1, 32, 64, 64, vocab_size=99), chunk=4, streams=2, context=16, square=64, repeats=1)


class Bench:
    def __init__(self, sizes: Sizes, device: torch.device, *, deterministic: bool = False) -> None:
        self.sizes, self.device = sizes, device
        head_sizes = {sizes.config.head_size}
        self.kernels = select_kernels(
            "triton", device, torch.bfloat16, head_sizes, threads=1, share=None, deterministic=deterministic
        )

    def seconds(self, run: Callable[[], object], *, graph: bool = False) -> float:
        """The median of several rounds of calls. A graph takes Python's launch time out of a short kernel's."""
        cuda, repeats = self.device.type == "cuda", self.sizes.repeats
        run()

        def one_round() -> None:
            for _ in range(repeats):
                run()

        if graph and cuda:
            gc.collect()  # a dead graph that was collected in mid-capture would spoil it
            with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
                one_round()
            one_round = captured.replay
        wait, rounds = torch.cuda.synchronize if cuda else lambda: None, []
        for _ in range(min(repeats, 5)):
            wait()
            began = time.perf_counter()
            one_round()
            wait()
            rounds.append((time.perf_counter() - began) / repeats)
        return statistics.median(rounds)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.kernels.dtype, device=self.device)

    def limits(self) -> tuple[float, float]:
        """Bytes a second, by the faster of a read and a copy, and operations a second."""
        side = self.sizes.square
        source, target = self.random(8, side, side), self.random(8, side, side)
        read, copy = self.seconds(source.sum), self.seconds(partial(target.copy_, source))
        product = self.seconds(partial(torch.mm, source[0], source[1].T, out=target[0]))
        return source.nbytes / min(read, copy / 2), 2 * side**3 / product

    def attention(self, sequences: int, queries: int, context: int) -> tuple[float, float]:
        """Seconds for ours, on scattered blocks, and for torch's flash attention, on contiguous keys."""
        config, kernels = self.sizes.config, self.kernels
        tables = synthetic.scattered_blocks([context] * sequences, PAGE)
        shape = PAGE, config.kv_heads, config.head_size, kernels.dtype
        pool = synthetic.filled_pool(kernels, 1, [context] * sequences, tables, *shape)
        batch = synthetic.batch([(queries, context)] * sequences, tables, PAGE, self.device)
        q = self.random(sequences, queries, config.heads, config.head_size)
        k, v = self.random(2, sequences, context, config.kv_heads, config.head_size).transpose(2, 3)
        flash = partial(scaled_dot_product_attention, q.transpose(1, 2), k, v, is_causal=queries > 1, enable_gqa=True)
        ours = partial(kernels.attention, q.view(sequences * queries, -1), 0, pool, 0, batch)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return self.seconds(ours, graph=True), self.seconds(flash, graph=True)

    def runner(self, stored: Format) -> Runner:
        sizes, kernels, config = self.sizes, self.kernels, replace(self.sizes.config, format=stored)
        flags = {"chunked_prefill_size": sizes.chunk, "max_running_requests": sizes.streams, "page_size": PAGE}
        flags["max_total_tokens"] = max(sizes.streams * sizes.context, sizes.chunk)
        options = Options(prefill_replicas=0, device=self.device.type, kernels="triton", **flags)
        options = resolve(options, config, gpus=1)
        plan = plan_pipeline(config, options, "decode", 1 << 40)
        weights = synthetic.weights(kernels, config)
        sampler = TokenSampler({}, config.vocab_size, self.device, planned_rows=Options().max_running_requests)
        runner = Runner(config, options, plan, plan.shards[0], kernels, weights, "", sampler, None)
        runner.warm_up()
        runner.pages.memory.view(torch_dtype(options.kv_cache_dtype)).normal_()
        self.begin(runner, Sampling(1 << 20, temperature=0))
        return runner

    def begin(self, runner: Runner, sampling: Sampling) -> None:
        for request in range(self.sizes.streams):
            runner.begin(Open(request, 0, [0], 1, sampling, 0), lambda: None)

    def prefill(self, runner: Runner) -> tuple[float, float]:
        """Seconds and operations of a first chunk. Beyond attention, the last layer runs for one token only."""
        config, chunk, layer = self.sizes.config, self.sizes.chunk, runner.weights.shard.layers[0]
        tokens = torch.randint(config.vocab_size, (chunk,)).tolist()
        work = Work(0, 0, tokens, (Extent(0, 0, chunk, list(range(-(-chunk // PAGE)))),), sample=True)
        qkv, *rest = (math.prod(matrix.shape) for matrix, _ in layer.matrices())
        operations = 2 * chunk * (config.layers * qkv + (config.layers - 1) * sum(rest))
        operations += 2 * config.layers * config.heads * config.head_size * chunk * (chunk + 1)
        runner.extend_tables([work])
        return self.seconds(lambda: runner.forward([work], None).samples()), operations

    def decode(self, runner: Runner, streams: int) -> tuple[float, float]:
        """Seconds and bytes of a step, sampling included. As in a server, each is launched before the last is read."""
        context, weights = self.sizes.context, runner.weights
        tables = torch.randperm(streams * context // PAGE).view(streams, -1).tolist()
        blocks = [(Extent(0, 0, context, pages),) for pages in tables]
        works = [Work(request, context - 1, [FEED], blocks[request], sample=True) for request in range(streams)]
        runner.extend_tables(works)
        launched = [runner.forward(works, None)]

        def step() -> None:
            launched.append(runner.forward(works, None))
            if errors := [sample.error for sample in launched.pop(0).samples() if sample.error]:
                raise RuntimeError(errors[0])

        matrices = [weights.by_name[matrix.name] for matrix in weights.shard.matrices()]
        kv = streams * context // PAGE * runner.pages.memory[0].nbytes
        return self.seconds(step), sum(matrix.nbytes for matrix in (*matrices, weights.head)) + kv

    def steps(self, stored: Format) -> list[float]:
        """Seconds of the prefill and of both greedy decode steps."""
        release_garbage(self.device)
        runner = self.runner(stored)
        return [self.prefill(runner)[0], *(self.decode(runner, streams)[0] for streams in (1, self.sizes.streams))]

    def report(self) -> None:
        sizes = self.sizes
        bandwidth, rate = self.limits()
        print(f"Measured limits: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.1f} TFLOP/s in {self.kernels.dtype}")
        for case in (1, sizes.chunk, sizes.chunk), (sizes.streams, 1, sizes.context), (1, 1, 32 * sizes.context):
            ours, flash = self.attention(*case)
            what = "{} x {} queries at context {}".format(*case)
            print(f"Attention, {what}: {ours * 1e6:.0f} us; flash attention {flash * 1e6:.0f} us")
        runner = self.runner(Dense())
        seconds, operations = self.prefill(runner)
        ordinary = [seconds]
        part = f"{operations / seconds / rate:.0%} of the matmul rate (aim: {PREFILL_AIM:.0%})"
        print(f"Prefill, {sizes.chunk} tokens, {sizes.config.layers} layers: {seconds * 1e3:.2f} ms, {part}")
        for streams in 1, sizes.streams:
            seconds, read = self.decode(runner, streams)
            ordinary.append(seconds)
            part = f"{read / seconds / bandwidth:.0%} of the bandwidth (aim: {DECODE_AIM:.0%})"
            print(f"Decode, batch {streams} at context {sizes.context}: {seconds * 1e3:.2f} ms, {part}")
        self.begin(runner, Sampling(1 << 20, top_p=0.9))
        print(f"Top-p, batch {sizes.streams}: {self.decode(runner, sizes.streams)[0] * 1e3:.2f} ms")
        del runner
        times = self.steps(Awq(min(128, sizes.config.hidden_size)))
        print("AWQ, the prefill and both greedy decode steps: " + ", ".join(f"{each * 1e3:.2f} ms" for each in times))
        times = Bench(sizes, self.device, deterministic=True).steps(Dense())
        ratios = ", ".join(f"{before / after:.0%}" for before, after in zip(ordinary, times, strict=True))
        print(f"Deterministic, the same steps in 16 bits: {ratios} of the throughput (aim: {DETERMINISTIC_AIM:.0%})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layers", type=int, default=32, choices=range(1, 33), metavar="N", help="for a small card")
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    arguments, for_pytest = parser.parse_known_args()
    if os.environ.get("TRITON_INTERPRET") == "1":
        device, sizes, name = torch.device("cpu"), TINY, "Triton's interpreter and tiny shapes: no time means anything"
    elif torch.cuda.is_available():
        device, name = torch.device("cuda", 0), torch.cuda.get_device_name(0)
        sizes = replace(FULL, config=llama_8b(arguments.layers))
    else:
        parser.exit(1, f"torch {torch.__version__} sees no GPU. TRITON_INTERPRET=1 rehearses this command on a CPU.\n")
    failed = 0
    if not arguments.no_tests:
        tests = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir=tests/gpu", "-q", "-rfEs", *for_pytest]
        failed = subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode
    print(f"torch {torch.__version__} on {name}")
    Bench(sizes, device).report()
    return failed


if __name__ == "__main__":
    sys.exit(main())
