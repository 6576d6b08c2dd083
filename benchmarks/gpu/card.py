"""The card under test, the sizes that it is given, and how a call on it is timed."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version

import torch

from baton.common.models.config import ModelConfig
from baton.common.models.families.qwen_moe import Qwen3Moe
from baton.kernels.select import select_kernels
from benchmarks.gpu.jobs import Measurements, Settings
from benchmarks.harness import synthetic

PAGE = 16


@dataclass(frozen=True)
class Sizes:
    dense: ModelConfig
    mixture: ModelConfig
    chunk: int
    short: int  # tokens of a short prompt
    streams: int
    context: int
    answer: int  # tokens that a server is asked for
    square: int  # the side of the product that measures the matmul rate
    repeats: int


def sizes_of(settings: Settings) -> Sizes:
    if settings.is_rehearsal:
        dense = synthetic.config(2, 1, 32, 64, 64, windows=[0] * 2, vocab_size=400)
        mixture = replace(dense, family=Qwen3Moe(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32))
        return Sizes(dense, mixture, chunk=8, short=2, streams=2, context=16, answer=8, square=64, repeats=1)
    layers = [0] * settings.layers
    dense = synthetic.config(32, 8, 128, 4096, 14336, windows=layers, context=8192, vocab_size=128256)
    as_many_bytes = layers[: max(len(layers) * 3 // 8, 2)]
    mixture = synthetic.config(32, 4, 128, 2048, 6144, windows=as_many_bytes, vocab_size=151936, family=Qwen3Moe())
    return Sizes(dense, mixture, chunk=2048, short=32, streams=32, context=1024, answer=256, square=8192, repeats=10)


class Card:
    def __init__(self, settings: Settings, *, deterministic: bool = False) -> None:
        if not (settings.is_rehearsal or torch.cuda.is_available()):
            raise RuntimeError(f"torch {torch.__version__} sees no GPU. TRITON_INTERPRET=1 rehearses this on a CPU.")
        self.sizes = sizes_of(settings)
        self.device = torch.device("cpu") if settings.is_rehearsal else torch.device("cuda", 0)
        self.kernels = select_kernels(
            "triton", self.device, torch.bfloat16, set(), threads=1, share=None, deterministic=deterministic
        )
        self.kernels.fp8_cores |= settings.is_rehearsal

    def seconds(self, run: Callable[[], object], *, graph: bool = False) -> float:
        """The median of several rounds of calls. A graph takes Python's launch time out of a short kernel's."""
        cuda, repeats = self.device.type == "cuda", self.sizes.repeats
        if cuda:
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

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second, by the faster of a read and a copy."""
        source, target = self.random(2, 8, self.sizes.square, self.sizes.square)
        read, copy = self.seconds(source.sum), self.seconds(partial(target.copy_, source))
        return source.nbytes / min(read, copy / 2)

    @cached_property
    def matmul_rate(self) -> float:
        """Operations a second."""
        left, right, result = self.random(3, self.sizes.square, self.sizes.square)
        return 2 * self.sizes.square**3 / self.seconds(partial(torch.mm, left, right.T, out=result))


def describe(settings: Settings) -> Measurements:
    card = Card(settings)
    name = "**A rehearsal on a CPU, with tiny shapes: no time means anything**"
    if not settings.is_rehearsal:
        name = torch.cuda.get_device_name(card.device)
    layers = f"{card.sizes.dense.layers} dense layers or {card.sizes.mixture.layers} with experts"
    yield "name", lambda: f"{name}; torch {torch.__version__}, Triton {version('triton')}; {layers}"
    yield "limits", lambda: f"Measured: {card.bandwidth / 1e9:,.0f} GB/s, {card.matmul_rate / 1e12:.0f} TFLOP/s"
