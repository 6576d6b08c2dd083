"""Whole steps of a runner, sampling included, with no server around it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from baton.common.checkpoints.formats.awq import Awq
from baton.common.checkpoints.formats.fp8 import Fp8
from baton.common.checkpoints.weights import Weights, torch_dtype
from baton.common.messages import FEED, Extent, Open, Sampling, Work
from baton.common.models.config import ModelConfig
from baton.common.models.experts import Experts
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.stage.runner import Runner, release_garbage
from baton.decode.sampling.sampler import TokenSampler
from baton.kernels.cuda import experts
from baton.kernels.cuda.fp8 import round_rows
from baton.kernels.interface import Fp8Activations
from benchmarks.gpu.card import PAGE, Card
from benchmarks.gpu.jobs import Measurements, Settings, UnavailableError
from benchmarks.harness import synthetic

ENDLESS = 1 << 20
GREEDY = Sampling(ENDLESS, temperature=0)


class Model:
    def __init__(self, card: Card, config: ModelConfig, weights: Weights | None = None, *, eager: bool = False) -> None:
        self._card, self._config, sizes = card, config, card.sizes
        flags = {"chunked_prefill_size": sizes.chunk, "max_running_requests": sizes.streams, "page_size": PAGE}
        flags |= {"max_total_tokens": max(sizes.streams * sizes.context, sizes.chunk), "enforce_eager": eager}
        flags |= {"prefill_replicas": 0, "speculative_algorithm": "none"}
        options = resolve(Options(device=card.device.type, kernels="triton", **flags), config, gpus=1)
        plan = plan_pipeline(config, options, "decode", 1 << 40)
        self._weights = weights or synthetic.weights(card.kernels, config)
        sampler = TokenSampler({}, config.vocab_size, card.device, planned_rows=Options().max_running_requests)
        self._runner = Runner(config, options, plan, plan.shards[0], card.kernels, self._weights, "", sampler, None)
        if card.device.type == "cuda":
            self._runner.warm_up()
        self._runner.pages.memory.view(torch_dtype(options.kv_cache_dtype)).normal_()

    def steps(self, name: str) -> Iterator[tuple[str, partial[float]]]:
        yield f"{name} one", partial(self.decode, 1)
        yield f"{name} many", partial(self.decode, self._card.sizes.streams)
        yield f"{name} prefill", partial(self.prefill, self._card.sizes.chunk)

    def limits(self, name: str) -> Iterator[tuple[str, partial[float]]]:
        yield f"{name} one limit", partial(self._reading, 1)
        yield f"{name} many limit", partial(self._reading, self._card.sizes.streams)
        yield f"{name} prefill limit", partial(self._computing, self._card.sizes.chunk)

    def prefill(self, count: int) -> float:
        self._begin(1, GREEDY)
        tokens = torch.randint(self._config.vocab_size, (count,)).tolist()
        works = [Work(0, 0, tokens, (Extent(0, 0, count, list(range(-(-count // PAGE)))),), sample=True)]
        self._runner.extend_tables(works)
        return self._card.seconds(lambda: _check(self._runner.forward(works, None)))

    def decode(self, streams: int, sampling: Sampling = GREEDY) -> float:
        """As in a server, each step is launched before the last one is read."""
        first = self._streams(streams, sampling)
        works = [Work(each.request, each.start, [FEED], sample=True) for each in first]
        launched = [self._runner.forward(first, None)]

        def step() -> None:
            launched.append(self._runner.forward(works, None))
            _check(launched.pop(0))

        seconds = self._card.seconds(step)
        _check(launched.pop())
        return seconds

    def _begin(self, streams: int, sampling: Sampling) -> None:
        for request in range(streams):
            self._runner.end(request)
            self._runner.begin(Open(request, 0, [0], 1, sampling, 0), lambda: None)

    def _streams(self, streams: int, sampling: Sampling) -> list[Work]:
        self._begin(streams, sampling)
        context = self._card.sizes.context
        tables = torch.randperm(streams * context // PAGE).view(streams, -1).tolist()
        works = [
            Work(request, context - 1, [request], (Extent(0, 0, context, pages),), sample=True)
            for request, pages in enumerate(tables)
        ]
        self._runner.extend_tables(works)
        return works

    def _computing(self, count: int) -> float:
        """A first chunk's seconds at the matmul rate. Beyond its first product, the last layer runs for one token."""
        config, layer = self._config, self._weights.shard.layers[0]
        qkv, *rest = (used * math.prod(matrix.shape) for matrix, used in layer.matrices())
        operations = 2 * count * (config.layers * qkv + (config.layers - 1) * sum(rest))
        operations += 2 * config.layers * config.heads * config.head_size * count * (count + 1)
        return operations / self._card.matmul_rate

    def _reading(self, streams: int) -> float:
        """A decode step's seconds at the bandwidth."""
        shard, dtype = self._weights.shard, self._config.dtype
        nbytes = streams * self._card.sizes.context // PAGE * self._runner.pages.memory[0].nbytes
        nbytes += shard.head.nbytes(dtype) + sum(layer.cost(dtype) for layer in shard.layers)
        if mixtures := [each for each in shard.parameters.values() if isinstance(each, Experts)]:
            beyond_one_token = self._woken_experts(streams) - sum(each.top_k for each in mixtures)
            nbytes += beyond_one_token * (mixtures[0].gate_up.nbytes(dtype) + mixtures[0].down.nbytes(dtype))
        return nbytes / self._card.bandwidth

    def _woken_experts(self, streams: int) -> int:
        """Counted in a step without graphs, since a random router need not spread the tokens evenly."""
        twin, route, sizes = Model(self._card, self._config, self._weights, eager=True), experts.route, []

        def counted(*arguments: object) -> experts.Choices:
            choices = route(*arguments)
            sizes.append(choices.sizes)
            return choices

        with patch.object(experts, "route", counted):
            _check(twin._runner.forward(twin._streams(streams, GREEDY), None))
        return int(torch.cat(sizes).count_nonzero())


def _check(launched) -> None:
    if errors := [sample.error for sample in launched.samples() if sample.error]:
        raise RuntimeError(errors[0])


def dense(settings: Settings) -> Measurements:
    card = Card(settings)
    model, streams = Model(card, card.sizes.dense), card.sizes.streams
    yield from model.limits("dense")
    yield from model.steps("dense")
    yield "dense short", partial(model.prefill, card.sizes.short)
    yield "top-p", partial(model.decode, streams, Sampling(ENDLESS, top_p=0.9))
    yield "top-k", partial(model.decode, streams, Sampling(ENDLESS, top_k=20, top_p=0.9))


def mixture(settings: Settings) -> Measurements:
    card = Card(settings)
    model = Model(card, card.sizes.mixture)
    yield from model.limits("experts")
    yield from model.steps("experts")


def deterministic(settings: Settings) -> Measurements:
    card = Card(settings, deterministic=True)
    yield from Model(card, card.sizes.dense).steps("deterministic")


def four_bits(settings: Settings) -> Measurements:
    card = Card(settings)
    config = card.sizes.dense
    yield from Model(card, replace(config, format=Awq(min(128, config.hidden_size)))).steps("int4")


def fp8(settings: Settings) -> Measurements:
    card = Card(settings)
    if not card.kernels.fp8_cores:
        raise UnavailableError("this card has no FP8 tensor cores")
    config = card.sizes.dense
    for name, block in ("channels", None), ("blocks", (128, 128)):
        yield from Model(card, replace(config, format=Fp8(block, activations="dynamic"))).steps(name)
        release_garbage(card.device)

    inputs, scheme = config.hidden_size, Fp8Activations()
    x, weight = card.random(card.sizes.chunk, inputs), synthetic.fp8(inputs, config.intermediate_size, inputs)
    weight = replace(weight.to(card.device), activations=scheme)

    def with_torch() -> torch.Tensor:
        values, scales = round_rows(x, inputs, scheme)
        return torch._scaled_mm(values, weight.values.T, scales, weight.scales, out_dtype=x.dtype, use_fast_accum=True)

    yield "fp8 product", partial(card.seconds, partial(card.kernels.linear, x, card.kernels.pack(weight)), graph=True)
    yield "torch fp8 product", partial(card.seconds, with_torch, graph=True)
