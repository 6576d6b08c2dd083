"""The workloads: which requests are sent when, and which figures come of them."""

import random
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import mean, median

from baton.common.errors import UserError
from baton.deploy.bench.client import Outcome
from baton.deploy.bench.limits import DEFAULT_LIMITS, Limits
from baton.deploy.bench.traces import BLOCK_TOKENS, TraceRow, read_trace

MOST_PROMPT_TOKENS = 100_000_000  # prompts are made beforehand, at about 40 bytes a token
_MOST_TRACE_BLOCKS = 1_000_000  # different ones, at 2 KB each
_TRACE_LONGEST_INPUT = 32_768
_TRACE_INPUT_SCALE = 16
_TRACE_OUTPUT_SCALE = 4

Figures = dict[str, float]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int
    arrival: float = 0.0


@dataclass(frozen=True)
class TraceRequest:
    """Its prompt is joined when it is sent, since those of a long trace would not fit in memory."""

    blocks: Sequence[Sequence[int]]
    prompt_tokens: int
    output_tokens: int
    arrival: float

    @property
    def prompt(self) -> list[int]:
        return list(islice(chain.from_iterable(self.blocks), self.prompt_tokens))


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
    requests: Sequence[Request | TraceRequest | Chat]
    figures: Callable[[Sequence[Outcome]], Figures] | None = None  # asked only if no request failed
    concurrency: int | None = None  # None: every request is sent when it arrives
    rate: float | None = None  # of Poisson arrivals
    limits: Limits = DEFAULT_LIMITS
    note: str | None = None  # what a reader of its figures must know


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


def _rows_to_shrink(path: Path, count: int | None) -> tuple[list[TraceRow], str]:
    """With a note that says what is done to them."""
    rows, skipped = [], 0
    for row in read_trace(path):
        if row.input_length > _TRACE_LONGEST_INPUT:
            skipped += 1
            continue
        rows.append(row)
        if len(rows) == count:
            break
    if len(rows) < (count or 1):
        limit = f"{_TRACE_LONGEST_INPUT:,} input tokens"
        raise UserError(f"{path} has {len(rows)} rows of up to {limit}, fewer than {count or 1}.")
    note = f"shrunk: prompts are cut to 1/{_TRACE_INPUT_SCALE} of their length and answers to 1/{_TRACE_OUTPUT_SCALE}"
    if skipped:
        note += f", and rows of over {_TRACE_LONGEST_INPUT:,} tokens are skipped ({skipped:,})"
    return rows, f"{note}; --as-is replays the trace as it is"


def _rows_as_they_are(path: Path, count: int | None) -> list[TraceRow]:
    rows = list(islice(read_trace(path), count))
    if len(rows) < (count or 1):
        raise UserError(f"{path} has {len(rows)} rows, fewer than {count or 1}.")
    return rows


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
                return self.interference(stream_tokens=384)
            case "control-plane":
                requests = self._requests(self._concurrency or 256, prompt_tokens=16, output_tokens=256)
                return Workload(name, requests, _throughput_figures)
        raise ValueError(name)

    def interference(self, stream_tokens: int) -> Workload:
        streams = self._requests(4, prompt_tokens=64, output_tokens=stream_tokens)
        prompts = [self._request(prompt_tokens=2048, output_tokens=1, arrival=time) for time in (2.0, 4.0)]
        return Workload("interference", streams + prompts, _interference_figures)

    def prompt_and_stream(self, prompt_tokens: int, output_tokens: int) -> Workload:
        """One request, which times its prompt and, apart from that, the stream at that context."""
        return Workload("prompt", [self._request(prompt_tokens, output_tokens)], _prompt_and_stream_figures)

    def burst(self, count: int, prompt_tokens: int, output_tokens: int) -> Workload:
        return Workload("burst", self._requests(count, prompt_tokens, output_tokens), _throughput_figures)

    def poisson(self, count: int, rate: float, prompt_tokens: int, output_tokens: int) -> Workload:
        requests = [self._request(prompt_tokens, output_tokens, arrival) for arrival in self._arrivals(count, rate)]
        return Workload("poisson", requests, concurrency=self._concurrency, rate=rate)

    def trace(self, path: Path, count: int | None, rate: float | None, *, as_is: bool = False) -> Workload:
        """A Mooncake trace, shrunk unless `as_is`, with its shared prefixes. Without a rate it keeps its own timing."""
        if as_is:
            rows, note, input_scale, output_scale = _rows_as_they_are(path, count), None, 1, 1
        else:
            rows, note = _rows_to_shrink(path, count)
            input_scale, output_scale = _TRACE_INPUT_SCALE, _TRACE_OUTPUT_SCALE
        if rate:
            arrivals = self._arrivals(len(rows), rate)
        else:
            first = min(row.timestamp for row in rows)
            arrivals = [(row.timestamp - first) / 1000 for row in rows]
        distinct = {block for row in rows for block in row.hash_ids}
        if len(distinct) > _MOST_TRACE_BLOCKS:
            raise UserError(f"A run takes at most {_MOST_TRACE_BLOCKS:,} different blocks; give fewer --requests.")
        blocks = {block: array("I", self._tokens(BLOCK_TOKENS // input_scale)) for block in distinct}
        requests = []
        for row, arrival in zip(rows, arrivals, strict=True):
            lengths = max(row.input_length // input_scale, 1), max(row.output_length // output_scale, 1)
            requests.append(TraceRequest([blocks[block] for block in row.hash_ids], *lengths, arrival))
        return Workload("trace", requests, concurrency=self._concurrency, rate=rate, note=note)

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
