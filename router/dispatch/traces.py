"""What happened to each running or recent request, for the operator. It holds counts and times, never text."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from baton.common import messages as m

RECENT_PROMPTS = 1024
MAX_TIMELINE_MARKS = 1024
ORIGINS: tuple[m.Origin, ...] = get_args(m.Origin)

Outcome = Literal["stop", "length", "error", "aborted"]


@dataclass(slots=True)
class Trace:
    """The story of one request. Times are seconds of wall clock."""

    id: str  # of its API call
    prompt_tokens: int
    arrived: float
    choice: int = 0
    client_request_id: str | None = None  # from X-Request-Id
    attempts: int = 0
    cached_tokens: int = 0
    cached_from: dict[m.Origin, int] = field(default_factory=dict)  # they add up to `cached_tokens`
    accounted: int = 0  # the prompt's tokens before this one were cached, or computed before a move
    completion_tokens: int = 0
    chunks: list[tuple[int, int, str]] = field(default_factory=list)  # what its present decode pipeline committed
    timeline: list[dict[str, Any]] = field(default_factory=list)
    first_token: float | None = None
    last_token: float | None = None
    ended: float | None = None
    outcome: Outcome | None = None

    def mark(self, time: float, event: str, pipeline: str, **details: Any) -> None:
        if len(self.timeline) < MAX_TIMELINE_MARKS:
            self.timeline.append({"time": time, "event": event, "pipeline": pipeline, **details})

    def reuse(self, time: float, pipeline: str, end: int, origins: Mapping[m.Origin, int]) -> None:
        """A pipeline has the tokens before `end`. What is new of those came from `origins`, and the rest from its pool.

        Only a first attempt counts: a later one may find its own work in a cache.
        """
        end = min(end, self.prompt_tokens - 1)  # decode may have run on, if a fetch ended just as it was given up
        new, self.accounted = end - self.accounted, max(end, self.accounted)
        if new <= 0 or self.attempts > 1:
            return
        self.cached_tokens += new
        parts: list[tuple[m.Origin, int]] = [*origins.items(), ("pool", new)]
        for origin, most in parts:
            if tokens := min(most, new):
                new -= tokens
                self.cached_from[origin] = self.cached_from.get(origin, 0) + tokens
                self.mark(time, "reused", pipeline, origin=origin, tokens=tokens)

    def commit(self, time: float, pipeline: str, chunk: m.Committed) -> None:
        self.chunks.append((chunk.start, chunk.end, chunk.source))
        for stage, (began, ended) in enumerate(chunk.spans):
            self.mark(began, "computed", chunk.source, stage=stage, until=ended, start=chunk.start, end=chunk.end)
        self.mark(time, "committed", pipeline, start=chunk.start, end=chunk.end)

    def commit_point(self, time: float, pipeline: str, position: int) -> None:
        """Only a point that follows its rows is marked. The wait for any other is computing, and no transfer."""
        if self.chunks and self.chunks[-1][1] == position:
            self.mark(time, "resumable", pipeline, end=position)


class TraceLog:
    """For each API call, the trace of each prompt's first choice."""

    def __init__(self) -> None:
        self.live: dict[str, list[Trace]] = {}
        self.recent: OrderedDict[str, list[Trace]] = OrderedDict()
        self._recent_prompts = 0

    def traces(self, call_id: str) -> list[Trace]:
        return self.live.get(call_id) or self.recent.get(call_id, [])

    def add(self, trace: Trace) -> None:
        self.live.setdefault(trace.id, []).append(trace)

    def archive(self, call_id: str) -> None:
        """A call has ended. The oldest are forgotten to make room, but the newest is kept whatever its size."""
        self.recent[call_id] = self.live.pop(call_id)
        self._recent_prompts += len(self.recent[call_id])
        while self._recent_prompts > RECENT_PROMPTS and len(self.recent) > 1:
            _, forgotten = self.recent.popitem(last=False)
            self._recent_prompts -= len(forgotten)
