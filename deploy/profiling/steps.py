"""Times one rank's steps. A model that is larger than the caches is stood in for by a few layers of each kind."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
import xxhash
from rich.progress import Progress

from baton.common import messages as m
from baton.common.batching.shapes import MOST_ROWS
from baton.common.checkpoints.weights import Weights
from baton.common.models.config import ModelConfig
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import shard_of
from baton.common.plan.packing import packed_dtype
from baton.common.stage.payloads import Payloads
from baton.common.stage.vocabulary import Vocabulary
from baton.decode.sampling.sampler import TokenSampler
from baton.deploy.profiling.layers import RandomLayers, works_of
from baton.deploy.profiling.python_speed import Yardstick
from baton.deploy.profiling.random_weights import RepeatingReader
from baton.deploy.sizing.kinds import Series, StepShape, chunk_series, kinds_of, stream_series
from baton.deploy.sizing.profile import Curve, KindTimes, RankTimes
from baton.kernels.program import KernelSet

_SAMPLE_BYTES = {"cpu": 256 << 20, "cuda": 2 << 30}  # of weights, and of state: enough to push itself out of the caches
_LONGEST_CONTEXT = {"cpu": 16384, "cuda": 131072}
_MOST_ROUNDS = 15
_SECONDS_FOR_A_STEP = 1.5  # over all its rounds
_SLOW_SECONDS = 2.0  # after such a step, larger ones are left to be extrapolated
_QUICK_SECONDS = 0.025


class Timing(NamedTuple):
    """Of one step."""

    python: float
    head: float
    programs: list[float]

    @property
    def total(self) -> float:
        return self.python + self.head + sum(self.programs)


def time_rank(
    config: ModelConfig,
    options: ResolvedOptions,
    kernels: KernelSet,
    threads: int,
    yardstick: Yardstick,
    progress: Progress,
) -> RankTimes:
    """At the width `options.decode_tp`."""
    context = min(options.context_length, _LONGEST_CONTEXT[options.device])
    options = options.model_copy(update={"context_length": context})
    kinds = kinds_of(config)
    sampled = _sample(config, options, kinds)
    label = f", TP {options.decode_tp}" if options.decode_tp > 1 else ""
    advance = partial(progress.update, advance=1, refresh=True)
    loading = progress.add_task(f"Making weights{label}", total=sum(map(len, sampled)) + 1)
    timer = _Timer(config, options, kernels, sampled, threads, partial(advance, loading))

    chunks = chunk_series(options.chunked_prefill_size, context)
    streams = stream_series(timer.layers.streams, context)
    timings: defaultdict[StepShape, list[Timing]] = defaultdict(list)
    steps = sum(map(len, chunks + streams))
    timing = progress.add_task(f"Timing steps{label}", total=2 * steps)
    for all_series in (chunks, streams):
        _drop_slow_steps(all_series, timer.time, timings, partial(advance, timing))
    progress.update(timing, completed=steps)
    for _ in range(_MOST_ROUNDS):  # in turns, so that a slow spell of the machine touches every step alike
        for step, earlier in timings.items():
            if sum(each.total for each in earlier) < _SECONDS_FOR_A_STEP:
                if step.tokens == 1 and earlier[-1].total < _QUICK_SECONDS:
                    timer.time(step)  # in decode, a step follows one like it
                earlier.append(timer.time(step))
                yardstick.time_a_step()
        advance(timing, advance=steps / _MOST_ROUNDS)
    progress.update(timing, completed=2 * steps)

    def curve(series: Series, part: Callable[[Timing], float]) -> Curve:
        seconds = [median(map(part, timings[step][1:] or timings[step])) for step in series]  # the first warms up
        return Curve(series[0].start, [step.rows for step in series], seconds)

    def kind_times(place: int) -> KindTimes:
        of_a_layer = partial(curve, part=lambda timing: timing.programs[place] / len(sampled[place]))
        return KindTimes(kinds[place], list(map(of_a_layer, chunks)), list(map(of_a_layer, streams)))

    head, python = curve(streams[0], lambda timing: timing.head), curve(streams[0], lambda timing: timing.python)
    moves = timer.move_rates(min(options.chunked_prefill_size, context))
    return RankTimes(options.decode_tp, list(map(kind_times, range(len(kinds)))), head, python, *moves)


def _sample(config: ModelConfig, options: ResolvedOptions, kinds: list[list[int]]) -> list[list[int]]:
    """The same share of each kind, and at least one layer."""
    weight_bytes = shard_of(config, options, "decode", (0, config.layers), 0).nbytes(packed_dtype(options))
    share = _SAMPLE_BYTES[options.device] / weight_bytes
    return [layers[: math.ceil(share * len(layers))] for layers in kinds]


def _drop_slow_steps(
    all_series: list[Series],
    run: Callable[[StepShape], Timing],
    timings: defaultdict[StepShape, list[Timing]],
    advance: Callable[[], None],
) -> None:
    """Runs each step once. A series ends at a slow step, but the first two keep enough to extrapolate from."""
    most_rows = math.inf
    for place, series in enumerate(all_series):
        series[:] = [step for step in series if step.rows <= most_rows]
        for count, step in enumerate(series, 1):
            timings[step].append(run(step))
            advance()
            if timings[step][-1].total > _SLOW_SECONDS and (place or count > 1):
                del series[count:]
                most_rows = step.rows - 1 if place else step.rows
                break
    all_series[:] = filter(None, all_series)


class _Timer:
    def __init__(
        self,
        config: ModelConfig,
        options: ResolvedOptions,
        kernels: KernelSet,
        sampled: list[list[int]],
        threads: int,
        on_loaded: Callable[[], None],
    ) -> None:
        reader = RepeatingReader(options.dtype, threads)
        state_bytes = _SAMPLE_BYTES[options.device]
        self.layers = RandomLayers(
            config, options, kernels, sampled, state_bytes=state_bytes, reader=reader, on_loaded=on_loaded
        )
        shard = self.layers.shard
        assert shard.head and shard.norm
        ends = {end.name: end.load(reader, kernels) for end in (shard.head, shard.norm)}
        on_loaded()
        self._vocabulary = Vocabulary(config, Weights(shard, ends), kernels, None)
        self._sampler = TokenSampler({}, shard.head.shape[0], kernels.device, planned_rows=self.layers.streams)
        for stream in range(self.layers.streams):
            self._sampler.begin(m.Open(stream, 0, [0], 1, m.Sampling(1, temperature=0)), lambda: None)
        self._device = kernels.device
        self._payloads = Payloads(kernels.device, through_host=options.kv_transport == "zmq")
        self._has_graphs = options.device == "cuda" and kernels.name == "triton" and not options.enforce_eager
        self._compiled: set[StepShape] = set()

    @torch.inference_mode()
    def time(self, step: StepShape) -> Timing:
        """Its parts run in the order of a real step, so each finds the caches as it would there."""
        if self._device.type == "cuda" and step not in self._compiled:
            self._compiled.add(step)
            self._time(step, use_graphs=False)
        return self._time(step, use_graphs=self._has_graphs and step.rows <= MOST_ROWS)

    def _time(self, step: StepShape, *, use_graphs: bool) -> Timing:
        works, hidden = works_of(step), self.layers.hidden(step.rows)
        began = self._now()
        batches = self.layers.batches(works)
        python = self._now() - began
        programs = []
        for program in self.layers.programs:
            run: Callable[[], object] = partial(program.run, hidden.clone(), batches)
            programs.append(self._seconds(_captured(run) if use_graphs else run))
        if step.tokens > 1:
            return Timing(python, 0.0, programs)
        began = self._now()
        logits = self._vocabulary.logits(hidden)
        scored = self._now()
        self._sampler.draw(logits, range(step.sequences), [step.context] * step.sequences).result()
        return Timing(python + self._now() - scored, scored - began, programs)

    def move_rates(self, tokens: int) -> tuple[float, float]:
        """The bytes of state that a stage takes out of its pool in a second, and that it puts in."""
        extents = self.layers.extents(0, tokens)
        pieces = self.layers.read(extents)
        joined = torch.cat(pieces)

        def check(piece: torch.Tensor) -> None:
            xxhash.xxh3_64(self._payloads.checksum_input(piece))

        def write() -> None:
            check(joined)
            self.layers.write(extents, pieces)

        def rate(move: Callable[[], None]) -> float:
            return joined.nbytes / median(self._seconds(move) for _ in range(_MOST_ROUNDS))

        return rate(lambda: check(torch.cat(self.layers.read(extents)))), rate(write)

    def _seconds(self, run: Callable[[], object]) -> float:
        began = self._now()
        run()
        return self._now() - began

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def _captured(run: Callable[[], object]) -> Callable[[], None]:
    """As a stage runs its small steps on a GPU."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    graph.replay()  # the first replay also uploads it

    def replay(captured: Callable[[], object] = run) -> None:  # which keeps its tensors alive
        graph.replay()

    return replay
