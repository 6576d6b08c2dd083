"""Where a request's time went. Every moment of its life belongs to exactly one phase.

    queue --> prefill <--> transfer --> first token --> decode
       `--------- retry or preemption, until it is back where it was ---------'

A moment in `queue` also has a cause, which is what the request was waiting for.

The router learns a chunk's times at its commit, so time since the last commit shows as `prefill` until the next.
After a crash, all the time since the last progress becomes `retry`.

Stages stamp their work with their own clocks, so nothing here trusts times to be in order or inside the request's life.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from baton.router.dispatch.traces import MAX_TIMELINE_MARKS, Trace

Phase = Literal["queue", "prefill", "transfer", "decode", "retry", "preemption"]
PHASES: tuple[Phase, ...] = ("queue", "prefill", "transfer", "decode", "retry", "preemption")
FIRST_TOKEN_PHASES = PHASES[:3]
Cause = Literal["prefill", "decode_memory", "link", "prefix", "down", "queue", "retry"]
CAUSES: tuple[Cause, ...] = ("prefill", "decode_memory", "link", "prefix", "down", "queue", "retry")
Mark = dict[str, Any]

# Where claims overlap, the first of these wins: a transfer that hides behind computing has cost nothing.
_PRECEDENCE: tuple[Phase, ...] = ("retry", "preemption", "decode", "prefill", "transfer", "queue")
_COMMITS = ("committed", "fetched", "resumable")


class Span(NamedTuple):
    phase: Phase
    time: float
    until: float
    cause: Cause | None = None  # of a span in `queue`


def course(trace: Trace, now: float) -> list[Span]:
    """Spans that tile the request's life."""
    end = end_time(trace, now)
    claims = [*_work(trace, end), *_recoveries(trace, end)]
    if trace.first_token is not None:
        claims.append(Span("decode", trace.first_token, end))
    return _with_causes(_tile(claims, trace.arrived, end), trace)


def to_first_token(trace: Trace) -> list[Span]:
    """Spans of `FIRST_TOKEN_PHASES` up to the first token, or to an end without one. A retry shows as more of each."""
    end = trace.ended if trace.first_token is None else trace.first_token
    assert end is not None
    return _with_causes(_tile(_work(trace, end), trace.arrived, end), trace)


def seconds_by_phase(spans: Iterable[Span]) -> dict[Phase, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    for span in spans:
        seconds[span.phase] += span.until - span.time
    return seconds


def seconds_by_cause(spans: Iterable[Span]) -> dict[Cause, float]:
    """They add up to the seconds in `queue`."""
    seconds = dict.fromkeys(CAUSES, 0.0)
    for span in spans:
        if span.cause is not None:
            seconds[span.cause] += span.until - span.time
    return seconds


def end_time(trace: Trace, now: float) -> float:
    """When the request ended, or `now` while it runs. Never before its arrival."""
    end = now if trace.ended is None else trace.ended
    return max(trace.arrived, end)


def truncated(trace: Trace) -> bool:
    return len(trace.timeline) >= MAX_TIMELINE_MARKS


def ends_attempt(mark: Mark) -> bool:
    return mark["event"] in ("lost", "closed")


def is_crash(mark: Mark) -> bool:
    """Whether the mark is of a pipeline that failed, and was not retired on purpose."""
    return mark["event"] == "lost" and bool(mark["crashed"])


def numbered(timeline: Iterable[Mark]) -> Iterator[Mark]:
    """The marks, with a `chunk` number on those of a chunk. Numbers count commits, so a redone chunk has a new one."""
    number = 1
    for mark in timeline:
        if mark["event"] == "computed":  # a chunk's stages are marked just before its commit
            yield mark | {"chunk": number}
        elif mark["event"] in _COMMITS:
            yield mark | {"chunk": number}
            number += 1
        else:
            yield mark


def transfers(timeline: Iterable[Mark]) -> Iterator[Mark]:
    """For each chunk that changed pipelines, a mark from when it could leave until its commit."""
    for previous, mark in pairwise(timeline):
        if mark["event"] not in _COMMITS:
            continue
        if previous["event"] == "waiting":
            ready = mark["time"]  # the time before has its own cause
        elif previous["event"] != "computed":
            ready = previous["time"]  # it came from a cache, so it waited only for what went before
        elif previous["pipeline"] != mark["pipeline"]:
            ready = previous["until"]  # of its last stage
        else:
            continue
        yield mark | {"event": "transfer", "time": min(ready, mark["time"]), "until": mark["time"]}


def _work(trace: Trace, end: float) -> Iterator[Span]:
    """The claims of `prefill` and `transfer`."""
    for mark in trace.timeline:
        if mark["event"] == "computed":
            yield Span("prefill", mark["time"], mark["until"])
    for mark in transfers(trace.timeline):
        yield Span("transfer", mark["time"], mark["until"])
    for mark, following in pairwise(trace.timeline):
        if mark["event"] == "reading":
            yield Span("prefill", mark["time"], following["time"])

    # Some reading leaves no mark: a chunk that has not committed yet, the last prompt token, which decode runs, and
    # everything beyond the timeline's limit.
    answered = end if trace.first_token is None else trace.first_token
    marks = [mark for mark in trace.timeline if mark["time"] <= answered]
    if truncated(trace) or _is_reading(marks, answered=trace.first_token is not None):
        last_progress = max((mark["time"] for mark in marks if not ends_attempt(mark)), default=trace.arrived)
        yield Span("prefill", last_progress, answered)


def _is_reading(marks: list[Mark], answered: bool) -> bool:
    """Whether a pipeline was running the prompt's tokens after the last of these marks."""
    if marks and marks[-1]["event"] == "waiting":
        return False
    if answered:
        return True
    for mark in reversed(marks):
        if mark["event"] in ("reading", "computed"):
            return True
        if ends_attempt(mark):
            return False
    return False


def _recoveries(trace: Trace, end: float) -> Iterator[Span]:
    """The claims of `retry` and `preemption`: one for each attempt that was cut short."""
    marks = trace.timeline
    positions = [position for position, mark in enumerate(marks) if ends_attempt(mark)]
    for position, next_position in pairwise([*positions, len(marks)]):
        closing = marks[position]
        before = marks[:position]
        after = marks[position + 1 : next_position]
        recovered = _recovered(trace, closing, before, after)
        if recovered is None:
            recovered = marks[next_position]["time"] if next_position < len(marks) else end
        phase: Phase = "preemption" if closing.get("cause") == "preempted" else "retry"
        yield Span(phase, _last_sign_of_life(trace, closing, before), recovered)


def _finish_time(mark: Mark) -> float:
    return float(mark["until"] if "until" in mark else mark["time"])


def _last_sign_of_life(trace: Trace, closing: Mark, before: list[Mark]) -> float:
    """A frozen stage is noticed late, so the loss began at the request's last progress."""
    if before and before[-1]["event"] == "waiting" and not is_crash(closing) and closing["last_token"] is None:
        return float(closing["time"])  # nothing froze, so that wait keeps its cause
    # The router marks an outage just before it marks the loss that began it. That is no progress.
    signs: list[float] = [trace.arrived, *(_finish_time(mark) for mark in before if mark.get("cause") != "down")]
    if closing["last_token"] is not None:
        signs.append(closing["last_token"])
    return min(max(signs), float(closing["time"]))


def _recovered(trace: Trace, closing: Mark, before: list[Mark], after: list[Mark]) -> float | None:
    """When the next attempt was back where the closed one had been. None if it never got there."""
    was_streaming = closing["last_token"] is not None
    furthest = max((mark["end"] for mark in before if mark["event"] == "committed"), default=0)
    new_chunks = [mark for mark in after if mark["event"] == "computed" and mark["end"] > furthest]
    if new_chunks and not was_streaming:
        return float(min(mark["time"] for mark in new_chunks))
    streamed_afterwards = trace.last_token is not None and trace.last_token > closing["time"]
    if after and streamed_afterwards:
        return float(max(mark["time"] for mark in after))
    return None


def _tile(claims: Iterable[Span], start: float, end: float) -> list[Span]:
    """Give each moment to its strongest claim. A moment that nothing claims was spent in a queue."""
    # An edge is a time, a phase, and the change in the number of that phase's claims.
    edges: list[tuple[float, Phase, int]] = [(start, "queue", +1), (max(start, end), "queue", 0)]
    for claim in claims:
        low = max(claim.time, start)
        high = min(claim.until, end)
        if low < high:
            edges += [(low, claim.phase, +1), (high, claim.phase, -1)]
    edges.sort()

    active: Counter[Phase] = Counter()
    spans: list[Span] = []
    for (time, phase, change), (until, _, _) in pairwise(edges):
        active[phase] += change
        if time == until:
            continue
        winner = next(each for each in _PRECEDENCE if active[each])
        if spans and spans[-1].phase == winner:
            spans[-1] = spans[-1]._replace(until=until)
        else:
            spans.append(Span(winner, time, until))
    return spans


def _cause_changes(trace: Trace) -> list[tuple[float, Cause]]:
    """From when on each cause explains a moment in `queue`, in order of time."""
    changes: list[tuple[float, Cause]] = [(-math.inf, "queue")]
    unmarked: Cause = "queue"  # the cause of a pause that has no `waiting` mark, as between two chunks
    for mark in trace.timeline:
        if mark["event"] == "computed":
            continue  # its time is by another clock, and its commit follows
        if mark["event"] == "admitted":
            unmarked = "prefill"
        elif mark["event"] == "granted" or ends_attempt(mark):
            unmarked = "queue"
        cause = mark["cause"] if mark["event"] == "waiting" else unmarked
        time = max(mark["time"], changes[-1][0])
        if time == changes[-1][0]:
            changes.pop()  # that cause lasted no time
        if cause != changes[-1][1]:
            changes.append((time, cause))
    return changes


def _with_causes(spans: list[Span], trace: Trace) -> list[Span]:
    """Split each span in `queue` where its cause changes."""
    changes = _cause_changes(trace)
    times = [time for time, _ in changes]
    split = []
    for span in spans:
        if span.phase != "queue":
            split.append(span)
            continue
        inside = times[bisect_right(times, span.time) : bisect_right(times, span.until)]
        for time, until in pairwise([span.time, *inside, span.until]):
            if time < until:
                _, cause = changes[bisect_right(times, time) - 1]
                split.append(Span("queue", time, until, cause))
    return split
