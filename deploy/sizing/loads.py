"""The requests that a cluster is sized for: equal ones that arrive at random, or those of a trace."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

from baton.deploy.bench.traces import BLOCK_TOKENS, TraceRow

_LEAST_SPAN = 1.0  # seconds that requests which arrive together count as spread over


class Arrival(NamedTuple):
    time: float
    input_tokens: int
    output_tokens: int
    blocks: Sequence[int]  # equal numbers stand for equal tokens

    def prompt(self) -> list[int]:
        tokens: list[int] = []
        for block in self.blocks:
            tokens += [block] * BLOCK_TOKENS
        return tokens[: self.input_tokens]


@dataclass(frozen=True)
class Demand:
    """A load in a few numbers. Lengths are in tokens, and are means unless they say otherwise."""

    rate: float  # requests a second
    input: float
    output: float
    uncached: float  # of a prompt, if the cache forgot nothing
    uncached_p50: float
    uncached_p99: float
    context: float  # of a generated token
    longest: int  # request, with its answer


class Load(Protocol):
    @property
    def demand(self) -> Demand: ...

    @property
    def requests(self) -> float:
        """How many it has in all."""

    @property
    def is_one_burst(self) -> bool:
        """Whether they all arrive at once, so that it has no rate to change."""

    def at_rate(self, rate: float) -> Self: ...

    def stretch(self, count: int) -> list[Arrival]:
        """That many requests in a row, from where the load is highest."""


@dataclass(frozen=True)
class SteadyLoad:
    rate: float
    input_tokens: int
    output_tokens: int
    requests = math.inf
    is_one_burst = False

    @property
    def demand(self) -> Demand:
        tokens, output = self.input_tokens, self.output_tokens
        return Demand(self.rate, tokens, output, tokens, tokens, tokens, tokens + output / 2, tokens + output)

    def at_rate(self, rate: float) -> Self:
        return replace(self, rate=rate)

    def stretch(self, count: int) -> list[Arrival]:
        """The gaps are the exponential distribution's quantiles, shuffled, so a short run has no lucky rate."""
        gaps = [-math.log(1 - (number + 0.5) / count) / self.rate for number in range(count)]
        random.Random(0).shuffle(gaps)
        blocks = math.ceil(self.input_tokens / BLOCK_TOKENS)
        return [
            Arrival(time, self.input_tokens, self.output_tokens, [number] * blocks)
            for number, time in enumerate(accumulate(gaps), 1)
        ]


@dataclass(frozen=True)
class TraceLoad:
    arrivals: Sequence[Arrival]  # in order of time
    speed: float = 1.0

    @classmethod
    def of(cls, rows: Sequence[TraceRow]) -> Self:
        rows = sorted(rows, key=lambda row: row.timestamp)
        first = rows[0].timestamp
        return cls(
            [
                Arrival((row.timestamp - first) / 1000, row.input_length, max(row.output_length, 1), row.hash_ids)
                for row in rows
            ]
        )

    @property
    def requests(self) -> float:
        return len(self.arrivals)

    @property
    def is_one_burst(self) -> bool:
        return self.arrivals[0].time == self.arrivals[-1].time

    @cached_property
    def demand(self) -> Demand:
        arrivals, count = self.arrivals, len(self.arrivals)
        uncached = sorted(uncached_tokens(arrivals))
        output = sum(each.output_tokens for each in arrivals)
        return Demand(
            rate=self.speed * count / max(arrivals[-1].time - arrivals[0].time, _LEAST_SPAN),
            input=sum(each.input_tokens for each in arrivals) / count,
            output=output / count,
            uncached=sum(uncached) / count,
            uncached_p50=percentile(uncached, 50),
            uncached_p99=percentile(uncached, 99),
            context=sum((each.input_tokens + each.output_tokens / 2) * each.output_tokens for each in arrivals)
            / output,
            longest=max(each.input_tokens + each.output_tokens for each in arrivals),
        )

    def at_rate(self, rate: float) -> Self:
        return replace(self, speed=self.speed * rate / self.demand.rate)

    def stretch(self, count: int) -> list[Arrival]:
        arrivals = self.arrivals
        count = min(count, len(arrivals))
        before = [0, *accumulate(each.input_tokens + each.output_tokens for each in arrivals)]

        def tokens_per_second(first: int) -> float:
            span = arrivals[first + count - 1].time - arrivals[first].time
            return (before[first + count] - before[first]) / max(span, _LEAST_SPAN)

        first = max(range(len(arrivals) - count + 1), key=tokens_per_second)
        origin = arrivals[first].time
        return [each._replace(time=(each.time - origin) / self.speed) for each in arrivals[first : first + count]]


def uncached_tokens(arrivals: Sequence[Arrival], remembered: float = math.inf) -> list[int]:
    """Of each prompt. The cache forgets a block once `remembered` new tokens have been read since its last use."""
    last_used: dict[int, int] = {}
    tokens, read = [], 0
    for arrival in arrivals:
        cached = 0
        for block in arrival.blocks:
            if block not in last_used or read - last_used[block] >= remembered:
                break
            cached += BLOCK_TOKENS
        tokens.append(max(arrival.input_tokens - cached, 1))
        read += tokens[-1]
        last_used |= dict.fromkeys(arrival.blocks, read)
    return tokens


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Between the two nearest values, so that the 50th is the median. Of no values it is 0."""
    if not ordered:
        return 0.0
    place = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(place)], ordered[math.ceil(place)]
    return below + (above - below) * (place % 1)
