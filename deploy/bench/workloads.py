"""The workloads: which requests are sent when, and which figures come of them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Annotated

import msgspec

from baton.common.errors import UserError
from baton.deploy.bench.client import Outcome
from baton.deploy.bench.limits import DEFAULT_LIMITS, Limits

_TRACE_LONGEST_INPUT = 32_768
_TRACE_INPUT_SCALE = 16
_TRACE_OUTPUT_SCALE = 4
_TRACE_BLOCK = 512 // _TRACE_INPUT_SCALE

Figures = dict[str, float]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int
    arrival: float = 0.0


@dataclass(frozen=True)
class Chat:
    text: str
    most_tokens: int
    temperature: float
    seed: int
    arrival: float = 0.0


@dataclass(frozen=True)
class Workload:
    name: str
    requests: Sequence[Request | Chat]
    figures: Callable[[Sequence[Outcome]], Figures] | None = None  # asked only if no request failed
    concurrency: int | None = None  # None: every request is sent when it arrives
    rate: float | None = None  # of Poisson arrivals
    limits: Limits = DEFAULT_LIMITS


def _prefill_figures(outcomes: Sequence[Outcome]) -> Figures:
    return {"tokens_per_s": outcomes[0].prompt_tokens / median(outcome.first_token for outcome in outcomes)}


def _single_figures(outcomes: Sequence[Outcome]) -> Figures:
    seconds = median(outcome.events[-1] - outcome.sent for outcome in outcomes)
    return {"tokens_per_s": outcomes[0].output_tokens / seconds}


def _throughput_figures(outcomes: Sequence[Outcome]) -> Figures:
    seconds = max(outcome.events[-1] for outcome in outcomes)
    return {"tokens_per_s": sum(outcome.output_tokens for outcome in outcomes) / seconds}


def text_figures(outcomes: Sequence[Outcome]) -> Figures:
    """All tokens after the first, over all their time."""
    seconds = sum(outcome.events[-1] - outcome.events[0] for outcome in outcomes)
    tokens = sum(outcome.output_tokens - 1 for outcome in outcomes)
    return {"tokens_per_s": tokens / seconds} if seconds else {}


def _prompt_and_stream_figures(outcomes: Sequence[Outcome]) -> Figures:
    stream = {f"stream_{name}": value for name, value in text_figures(outcomes).items()}
    return _prefill_figures(outcomes) | stream


def _interference_figures(outcomes: Sequence[Outcome]) -> Figures:
    streams = [outcome for outcome in outcomes if outcome.output_tokens > 1]
    prompts = [outcome for outcome in outcomes if outcome.output_tokens == 1]
    streams_end = max(stream.events[-1] for stream in streams)
    return {
        "worst_stall_s": max(max(stream.gaps, default=0.0) for stream in streams),
        "long_first_token_s": mean(prompt.first_token for prompt in prompts),
        # A fast server may finish its streams before a long prompt comes, and then the stall proves nothing.
        "overlapping_prompts": sum(prompt.sent < streams_end for prompt in prompts),
    }


class _TraceRow(msgspec.Struct):
    timestamp: float  # in milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int]


def _read_trace(path: Path, count: int) -> list[_TraceRow]:
    rows = []
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    row = msgspec.json.decode(line, type=_TraceRow)
                    if len(row.hash_ids) * _TRACE_BLOCK * _TRACE_INPUT_SCALE < row.input_length:
                        raise ValueError("its hash_ids do not cover its input_length")
                except ValueError as error:
                    raise UserError(f"Line {number} of {path} is not a trace row: {error}.") from None
                if row.input_length <= _TRACE_LONGEST_INPUT:
                    rows.append(row)
                if len(rows) == count:
                    return rows
    except OSError as error:
        raise UserError(f"Could not read the trace {path}: {error.strerror}.") from None
    raise UserError(f"{path} has {len(rows)} rows of up to {_TRACE_LONGEST_INPUT:,} input tokens, fewer than {count}.")


class Workloads:
    """Makes workloads. Tokens are fresh every time, so no run meets the cache of another; arrivals follow `seed`."""

    def __init__(
        self, vocab_size: int = 32_000, repeats: int = 3, seed: int = 0, concurrency: int | None = None
    ) -> None:
        self._ids = range(min(256, vocab_size // 2), vocab_size)  # special tokens tend to come first
        self._repeats = repeats
        self._seed = seed
        self._concurrency = concurrency
        self._fresh = random.Random()

    def warm_up(self) -> Request:
        return self._request(prompt_tokens=64, output_tokens=8)

    def fixed(self, name: str) -> Workload:
        """One of the workloads that take no settings."""
        match name:
            case "prefill":
                requests = self._requests(self._repeats, prompt_tokens=2048, output_tokens=1)
                return Workload(name, requests, _prefill_figures, concurrency=1)
            case "single":
                requests = self._requests(self._repeats, prompt_tokens=32, output_tokens=128)
                return Workload(name, requests, _single_figures, concurrency=1)
            case "batch":
                at_once = self._concurrency or 16
                requests = self._requests(2 * at_once, prompt_tokens=256, output_tokens=128)
                return Workload(name, requests, _throughput_figures, concurrency=at_once)
            case "interference":
                streams = self._requests(4, prompt_tokens=64, output_tokens=384)
                prompts = [self._request(prompt_tokens=2048, output_tokens=1, arrival=time) for time in (2.0, 4.0)]
                return Workload(name, streams + prompts, _interference_figures)
            case "control-plane":
                requests = self._requests(self._concurrency or 256, prompt_tokens=16, output_tokens=256)
                return Workload(name, requests, _throughput_figures)
        raise ValueError(name)

    def prompt_and_stream(self, prompt_tokens: int, output_tokens: int) -> Workload:
        """One request, which times its prompt and, apart from that, the stream at that context."""
        return Workload("prompt", [self._request(prompt_tokens, output_tokens)], _prompt_and_stream_figures)

    def burst(self, count: int, prompt_tokens: int, output_tokens: int) -> Workload:
        return Workload("burst", self._requests(count, prompt_tokens, output_tokens), _throughput_figures)

    def poisson(self, count: int, rate: float, prompt_tokens: int, output_tokens: int) -> Workload:
        requests = [self._request(prompt_tokens, output_tokens, arrival) for arrival in self._arrivals(count, rate)]
        return Workload("poisson", requests, concurrency=self._concurrency, rate=rate)

    def trace(self, path: Path, count: int, rate: float | None) -> Workload:
        """A Mooncake trace, scaled down with its shared prefixes kept. Without a rate it keeps its own timing."""
        rows = _read_trace(path, count)
        if rate:
            arrivals = self._arrivals(count, rate)
        else:
            first = min(row.timestamp for row in rows)
            arrivals = [(row.timestamp - first) / 1000 for row in rows]
        blocks = {block: self._tokens(_TRACE_BLOCK) for row in rows for block in row.hash_ids}
        requests = []
        for row, arrival in zip(rows, arrivals, strict=True):
            tokens = [token for block in row.hash_ids for token in blocks[block]]
            prompt = tokens[: max(row.input_length // _TRACE_INPUT_SCALE, 1)]
            requests.append(Request(prompt, max(row.output_length // _TRACE_OUTPUT_SCALE, 1), arrival))
        return Workload("trace", requests, concurrency=self._concurrency, rate=rate)

    def text(self, prompts: Sequence[str], most_tokens: int, temperature: float) -> Workload:
        chats = [Chat(text, most_tokens, temperature, self._seed + number) for number, text in enumerate(prompts)]
        return Workload("text", chats, text_figures, concurrency=self._concurrency or 1)

    def _arrivals(self, count: int, rate: float) -> list[float]:
        """A Poisson process given its count, so that even a short run offers the rate that was asked for."""
        generator = random.Random(self._seed)
        return sorted(generator.random() * count / rate for _ in range(count))

    def _tokens(self, count: int) -> list[int]:
        return self._fresh.choices(self._ids, k=count)

    def _request(self, prompt_tokens: int, output_tokens: int, arrival: float = 0.0) -> Request:
        return Request(self._tokens(prompt_tokens), output_tokens, arrival)

    def _requests(self, count: int, prompt_tokens: int, output_tokens: int) -> list[Request]:
        return [self._request(prompt_tokens, output_tokens) for _ in range(count)]
