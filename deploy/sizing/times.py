"""From a profile's few steps to the time of any step, on a stage that has any of the layers."""

from bisect import bisect_left
from collections.abc import Sequence

from baton.common import messages as m
from baton.common.models.config import ModelConfig
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.models.shard import model_shard
from baton.common.options import ResolvedOptions
from baton.deploy.sizing.profile import Curve, Profile, PythonSpeed
from baton.deploy.sizing.specs import Network, RouterCosts, StageSpec
from baton.kernels.operations import AllReduce

# A profile runs no server, so it times only the scheduler and the dispatcher. The rest of the Python is taken to be
# these multiples of that, which `python -m benchmarks.sizing` checks. First of `PythonSpeed.step_seconds`:
_FORWARD_STEP = 2.0
_OTHER_STEP = 1.0
_REPORT = 2.7
_MESSAGE = 1.0
# And of `PythonSpeed.row_seconds`:
_ROW = 1.0
_EVENT = 5.0
_REQUEST = 260.0
_PROMPT_TOKEN = 0.02


def network_of(profile: Profile) -> Network:
    link = profile.link
    return Network(link.seconds + _MESSAGE * profile.python.step_seconds, link.bytes_per_second, link.seconds)


def router_costs_of(python: PythonSpeed) -> RouterCosts:
    row = python.row_seconds
    return RouterCosts(_REQUEST * row, _PROMPT_TOKEN * row, _REPORT * python.step_seconds, _EVENT * row)


def between(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    """On straight lines through the points. Beyond the last it goes on as before, but does not fall."""
    after = min(bisect_left(xs, x), len(xs) - 1)
    if after == 0:
        return ys[0] * max(x / xs[0], 1) if xs[0] else ys[0]
    slope = (ys[after] - ys[after - 1]) / (xs[after] - xs[after - 1])
    if x > xs[after]:
        slope = max(slope, 0.0)
    return ys[after] + slope * (x - xs[after])


class Surface:
    """A step's time by its rows and their context: the first curve, and what the others add to it."""

    def __init__(self, curves: Sequence[Curve]) -> None:
        self._first = curves[0]
        self._contexts = [curve.context for curve in curves]
        self._added = []
        for curve in curves:
            added = [max(time - self.base(rows), 0.0) for rows, time in zip(curve.rows, curve.seconds, strict=True)]
            self._added.append((curve.rows, added))

    def base(self, rows: float) -> float:
        return between(self._first.rows, self._first.seconds, rows)

    def added(self, rows: float, context: float) -> float:
        after = min(bisect_left(self._contexts, context), len(self._contexts) - 1)
        if after == 0:
            return 0.0
        near = slice(after - 1, after + 1)
        return between(self._contexts[near], [between(*curve, rows) for curve in self._added[near]], context)


class StageTimes:
    """A step that mixes prompts and streams reads the weights once, and then pays for what each of them adds."""

    def __init__(
        self, profile: Profile, config: ModelConfig, options: ResolvedOptions, tp: int, layers: m.Range, slowdown: float
    ) -> None:
        """A stage that has only some of the profiled cores has a `slowdown`."""
        self._times = times = profile.rank(tp)
        self._python = profile.python
        self._layers = layers
        self._slowdown = slowdown
        self._share_of_state = (layers[1] - layers[0]) / (config.layers * tp)
        itemsize = DTYPE_BYTES[options.dtype] if options.device == "cuda" else 4
        self._row_bytes = config.activation_width(layers[0]) * itemsize
        self._summed_bytes = config.hidden_size * itemsize
        own = model_shard(config, layers, tp=tp).layers
        self._sums = sum(isinstance(operation, AllReduce) for layer in own for operation in layer.operations)
        self._is_last = layers[1] == config.layers
        self._kinds = []
        for kind in times.kinds:
            count = prompt_count = float(sum(layers[0] <= index < layers[1] for index in kind.layers))
            if self._is_last and config.layers - 1 in kind.layers:  # which only stores a prompt's state
                last = own[-1]
                prompt_count -= 1 - last.cost(options.dtype, kv_only=True) / last.cost(options.dtype)
            if count:
                self._kinds.append((Surface(kind.chunks), prompt_count, Surface(kind.streams), count))

    def spec(self) -> StageSpec:
        return StageSpec(self._layers, self.kernel_seconds, self.python_seconds, self._row_bytes)

    def kernel_seconds(self, step: m.Step) -> float:
        if not step.works:
            return 0.0
        chunks = [(len(work.tokens), work.start) for work in step.works if len(work.tokens) > 1]
        streams = len(step.works) - len(chunks)
        rows = streams + sum(tokens for tokens, _ in chunks)
        context = sum(work.start for work in step.works if len(work.tokens) == 1) / max(streams, 1)
        seconds = 0.0
        for of_chunks, prompt_count, of_streams, count in self._kinds:
            if streams:
                seconds += count * (of_streams.base(streams) + of_streams.added(streams, context))
            if chunks:
                matrices = of_chunks.base(rows) - (of_chunks.base(streams) if streams else 0.0)
                seconds += prompt_count * (max(matrices, 0.0) + sum(of_chunks.added(*chunk) for chunk in chunks))
        if self._is_last and (sampled := sum(work.sample for work in step.works)):
            seconds += between(self._times.head.rows, self._times.head.seconds, sampled)
        seconds *= self._slowdown
        if sums := self._times.sums:
            seconds += self._sums * (sums.seconds + rows * self._summed_bytes / sums.bytes_per_second)
        return seconds

    def python_seconds(self, step: m.Step) -> float:
        sent_bytes = self._share_of_state * sum(send.nbytes for send in step.sends)
        seconds = sent_bytes / self._times.read_bytes_per_second
        if not step.works:
            return seconds + _OTHER_STEP * self._python.step_seconds
        batch, works = self._times.python, len(step.works)
        seconds += between(batch.rows, batch.seconds, works)
        return seconds + _FORWARD_STEP * self._python.step_seconds + _ROW * self._python.row_seconds * works
