"""The native CPU kernels against the machine's limits, on random weights of SmolLM2-135M's shapes.

Run as `python -m benchmarks.kernels`. The cases and both arithmetics take turns, and each figure is its case's
best time, because on a shared host the limits themselves come and go.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial

import torch

from baton.common.checkpoints.formats.awq import Awq
from baton.common.models.dense import Dense
from baton.common.models.format import Format
from baton.kernels.cpu import _native
from baton.kernels.cpu.cores import CoreShare
from baton.kernels.cpu.kernels import NativeKernels, isas
from baton.kernels.cpu.memory import mapped_bytes
from baton.kernels.interface import Batch
from benchmarks.harness import synthetic

LAYERS, HIDDEN, INNER, VOCABULARY, HEADS, KV_HEADS, HEAD_SIZE, PAGE = 30, 576, 1536, 49152, 9, 3, 64, 16
SHAPES = [((HEADS + 2 * KV_HEADS) * HEAD_SIZE, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
PARAMETERS = LAYERS * sum(outputs * inputs for outputs, inputs in SHAPES)
BLOCKS, GROUP, PROMPT, CHUNK = 512, 64, 2048, 256
KV_BYTES = LAYERS * 2 * KV_HEADS * HEAD_SIZE * 2  # of one token
PAIR_FLOPS = LAYERS * 4 * HEADS * HEAD_SIZE  # of one query token and one key token

KV_DTYPES = {"int16": torch.int16, "float32": torch.float16}  # for each arithmetic

Run = Callable[[], object]
Works = list[tuple[int, int]]  # for each sequence, its queries and its context with them
CHUNKS: list[Works] = [[(CHUNK, end)] for end in range(CHUNK, PROMPT + 1, CHUNK)]


def batch_of(works: Works) -> Batch:
    """On pages in random order."""
    queries, contexts = zip(*works, strict=True)
    tables = torch.randperm(BLOCKS).int()[: len(works) * -(-max(contexts) // PAGE)].view(len(works), -1)
    positions = [torch.arange(end - count, end).int() for count, end in works]
    slots = torch.cat([table[at // PAGE] * PAGE + at % PAGE for table, at in zip(tables, positions, strict=True)])
    starts, lengths = torch.tensor([0, *itertools.accumulate(queries)]).int(), torch.tensor(contexts).int()
    rows = torch.arange(len(works)).int()
    return Batch(torch.cat(positions), slots, starts, lengths, tables, rows, max(queries), max(contexts))


class Model:
    def __init__(self, kernels: NativeKernels, stored: Format) -> None:
        shape = HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, INNER
        config = synthetic.config(*shape, windows=[0] * LAYERS, vocab_size=VOCABULARY, tied=True, format=stored)
        self.kernels, self.weights = kernels, synthetic.weights(kernels, config)
        self.head = self.weights.head
        self.layers = [
            [self.weights.by_name[matrix.name] for matrix, _ in layer.matrices()] for layer in self.weights.shard.layers
        ]
        self.bytes = sum(matrix.nbytes for matrix in itertools.chain(*self.layers))
        self.pool = kernels.new_pool(LAYERS, BLOCKS, PAGE, KV_HEADS, HEAD_SIZE, KV_DTYPES[kernels.arithmetic])
        everything = batch_of([(BLOCKS * PAGE, BLOCKS * PAGE)])
        kernels.rope_write(torch.randn(BLOCKS * PAGE, SHAPES[0][0]), None, self.pool, 0, everything)
        for plane in (self.pool.keys, self.pool.values):
            plane[1:] = plane[0]
        self.program = synthetic.program(kernels, self.weights, self.pool)
        self.rows = torch.randn(CHUNK, HIDDEN)

    def linears(self, rows: int) -> None:
        x = self.rows[:rows]
        for qkv, out, gate_up, down in self.layers:
            self.kernels.linear(x, qkv)
            self.kernels.linear(x, out)
            self.kernels.linear(self.kernels.linear(x, gate_up), down)

    def attention(self, batches: list[Batch]) -> None:
        for batch, index in itertools.product(batches, range(LAYERS)):
            self.kernels.attention(self.rows[: len(batch.slots)], 0, self.pool, index, batch)

    def steps(self, batches: list[Batch], sampled: int) -> None:
        for batch in batches:
            x = self.rows[: len(batch.slots)].clone()
            hidden = self.program.run(x, [batch])
            if sampled:
                self.kernels.linear(self.kernels.rms_norm(hidden[:sampled], self.weights.norm, 1e-5), self.head)


def cases_of(model: Model, small: Model) -> list[tuple[str, Run, float, float]]:
    """Each with its name, its FLOPs and the bytes that it must read."""

    def attending(steps: list[Works]) -> tuple[float, int]:
        works = list(itertools.chain(*steps))
        pairs = sum(queries * (context - (queries - 1) / 2) for queries, context in works)
        return pairs * PAIR_FLOPS, sum(context for _, context in works) * KV_BYTES

    def whole(name: str, one: Model, steps: list[Works], sampled: int) -> tuple[str, Run, float, float]:
        flops, size = attending(steps)
        flops += 2 * (PARAMETERS * sum(rows for rows, _ in itertools.chain(*steps)) + sampled * VOCABULARY * HIDDEN)
        size += len(steps) * one.bytes + bool(sampled) * one.head.nbytes
        return name, partial(one.steps, [*map(batch_of, steps)], sampled), flops, size

    streams = [(1, 320)]
    return [
        whole("prompt of 2,048", model, CHUNKS, 0),
        ("  linear layers, one chunk", partial(model.linears, CHUNK), 2 * CHUNK * PARAMETERS, model.bytes),
        ("  attention, all chunks", partial(model.attention, [*map(batch_of, CHUNKS)]), *attending(CHUNKS)),
        whole("decode step, 1 at 96", model, [[(1, 96)]], 1),
        whole("decode step, 4 rows of 1 at 320", model, [[(4, 320)]], 4),
        whole("decode step, 8 rows of 1 at 320", model, [[(8, 320)]], 8),
        whole("decode step, 4 at 320", model, [streams * 4], 4),
        whole("decode step, 16 at 320", model, [streams * 16], 16),
        ("  linear layers", partial(model.linears, 16), 2 * 16 * PARAMETERS, model.bytes),
        ("  attention", partial(model.attention, [batch_of(streams * 16)]), *attending([streams * 16])),
        whole("15 at 320 and a chunk of 64", model, [[*streams * 15, (64, 256)]], 15),
        whole("AWQ decode step, 1 at 96", small, [[(1, 96)]], 1),
        whole("AWQ decode step, 16 at 320", small, [streams * 16], 16),
        whole("AWQ chunk of 256", small, CHUNKS[:1], 0),
    ]


def waits_for_the_turn(threads: int, isa: str) -> list[float]:
    """How long a rested urgent stage takes over two empty tasks, while another stage reads a prompt."""
    with tempfile.NamedTemporaryFile() as board:
        prefill = Model(NativeKernels(threads, isa=isa, share=CoreShare(board.name, 0, False)), Dense())
        urgent = _native.new_engine(isa, threads, board.name, 1, True)
        reading = threading.Thread(target=prefill.steps, args=([*map(batch_of, CHUNKS)], 0))
        reading.start()
        waits = []
        while reading.is_alive():
            time.sleep(0.01)
            waits.append(seconds(partial(_native.multiply_adds, urgent, 2, 1)))
    return waits


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--isa", choices=isas(), default=isas()[0])
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose names hold this text")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be above 0")
    torch.set_num_threads(1)
    sets = [NativeKernels(options.threads, isa=options.isa, arithmetic=name) for name in ("int16", "float32")]
    both = zip(*(cases_of(Model(kernels, Dense()), Model(kernels, Awq(GROUP))) for kernels in sets), strict=True)
    cases = [(case, plain) for case, (_, plain, _, _) in both if options.only in case[0]]
    if not cases:
        parser.error(f"no case has {options.only!r} in its name")

    engine = _native.new_engine(options.isa, options.threads, None, 0, False)
    memory = mapped_bytes(256 << 20).fill_(1)
    tasks, repeats = 64 * options.threads, 50_000
    limits: list[Run] = [
        partial(_native.multiply_adds, engine, tasks, repeats),
        partial(_native.read_memory, engine, memory.data_ptr(), len(memory)),
    ]
    rounds = [[[*map(seconds, (*limits, case[1], plain))] for case, plain in cases] for _ in range(options.rounds)]
    best = torch.tensor(rounds).amin(dim=0)
    (compute, read), times = best[:, :2].amin(dim=0).tolist(), best[:, 2:].tolist()
    peak, bandwidth = tasks * repeats * 24 * _native.isas()[options.isa] / compute, len(memory) / read
    print(f"{options.isa}, {options.threads} threads. Limits: {peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s")
    print(f"{'':32}{'ms':>8}{'GOP/s':>9}{'GB/s':>7}{'float32, ms':>13}{'speed-up':>10}")
    for ((name, _, flops, size), _), (taken, plain) in zip(cases, times, strict=True):
        rates = f"{flops / taken / 1e9:9.0f}{size / taken / 1e9:7.1f}"
        print(f"{name:32}{taken * 1e3:8.2f}{rates}{plain * 1e3:13.2f}{plain / taken:10.2f}")
    waits = waits_for_the_turn(options.threads, options.isa)
    median, longest = statistics.median(waits) * 1e3, max(waits) * 1e3
    print(f"Wait for the turn: median {median:.2f} ms, longest {longest:.2f} ms of {len(waits)}")


if __name__ == "__main__":
    main()
