"""The replies of /admin/requests. They hold counts and times, never text or tokens."""

import heapq
from collections.abc import Iterable
from typing import Any, Literal

from baton.router.dispatch.traces import ORIGINS, Trace, TraceLog
from baton.router.intake.access_log import LONGEST_QUOTE, Refusal
from baton.router.intake.errors import RequestError
from baton.router.ops import phases
from baton.router.ops.verdict import verdict

Order = Literal["newest", "slowest"]
MOST_LISTED = 200
SHORT_ID_LENGTH = 8


class UnknownRequestError(RequestError):
    def __init__(self) -> None:
        super().__init__("No running or recent request has this id.", status=404)


class Requests:
    def __init__(self, trace_log: TraceLog, refusals: Iterable[Refusal] = ()) -> None:
        self._trace_log = trace_log
        self._refusals = refusals
        # The page asks for the same listing every second, and the row of an ended request never changes.
        self._ended_rows: dict[str, dict[str, Any]] = {}

    def listing(self, order: Order, limit: int, now: float) -> list[dict[str, Any]]:
        """A batch is listed once, by its slowest prompt."""

        def sort_key(traces: list[Trace]) -> float:
            if order == "newest":
                return traces[0].arrived
            return max(_seconds(trace, now) for trace in traces)

        recent = self._trace_log.recent
        rows = []
        for traces in heapq.nlargest(limit, [*self._trace_log.live.values(), *recent.values()], key=sort_key):
            row = self._ended_rows.get(traces[0].id)
            if row is None:
                index = _slowest(traces, now)
                row = _summary(traces, index, phases.course(traces[index], now), now)
            rows.append(row)
        self._ended_rows = {row["id"]: row for row in rows if row["id"] in recent}
        return rows

    def detail(self, request_id: str, index: int | None, now: float) -> dict[str, Any]:
        """By the id of a reply, its short id, or a client's X-Request-Id. Without `index`, of the slowest prompt."""
        found = (
            self._trace_log.traces(request_id)
            or self._find_by_short_id(request_id)
            or self._find_by_clients_id(request_id[:LONGEST_QUOTE])
        )
        if isinstance(found, Refusal):
            return _refused(found)
        traces = found
        if index is None:
            index = _slowest(traces, now)
        if index >= len(traces):
            raise RequestError(f"The last prompt of this request has index {len(traces) - 1}.", "index", status=404)
        trace = traces[index]
        course = phases.course(trace, now)
        waits = phases.seconds_by_cause(course)
        return _summary(traces, index, course, now) | {
            "waits": {cause: round(seconds, 6) for cause, seconds in waits.items()},
            "chunks": [{"start": start, "end": end, "computed_by": source} for start, end, source in trace.chunks],
            "verdict": verdict(trace, course),
            "course": [_since_arrival(span._asdict(), trace) for span in course],
            "timeline": [_since_arrival(mark, trace) for mark in _timeline(trace)],
            "timeline_truncated": phases.truncated(trace),
        }

    def _find_by_short_id(self, short_id: str) -> list[Trace]:
        """The short id that the page shows is the start of what follows an id's last hyphen."""
        ids = [*self._trace_log.live, *self._trace_log.recent]
        found = [each for each in ids if each.rpartition("-")[2][:SHORT_ID_LENGTH] == short_id]
        if not found:
            return []
        if len(found) > 1:
            raise RequestError(f"Several requests have this short id: {', '.join(found)}.", status=409)
        return self._trace_log.traces(found[0])

    def _find_by_clients_id(self, given: str) -> list[Trace] | Refusal:
        """A client may send an id again, as when it retries, so the newest call counts."""
        calls = [*self._trace_log.recent.values(), *self._trace_log.live.values()]
        by_time: dict[float, list[Trace] | Refusal] = {}
        by_time |= {each.time: each for each in self._refusals if each.client_request_id == given}
        by_time |= {traces[0].arrived: traces for traces in calls if traces[0].client_request_id == given}
        if not by_time:
            raise UnknownRequestError
        return by_time[max(by_time)]


def _refused(refusal: Refusal) -> dict[str, Any]:
    return {
        "id": None,
        "client_request_id": refusal.client_request_id,
        "outcome": "refused",
        "arrived": refusal.time,
        "status": refusal.status,
        "verdict": f"It was refused with {refusal.status}: {refusal.reason}",
    }


def _slowest(traces: list[Trace], now: float) -> int:
    durations = [_seconds(trace, now) for trace in traces]
    return durations.index(max(durations))


def _timeline(trace: Trace) -> list[phases.Mark]:
    marks = list(phases.numbered(trace.timeline))
    marks += list(phases.transfers(marks))
    marks.sort(key=lambda mark: mark["time"])
    if trace.ended is not None:
        marks.append({"time": trace.ended, "event": "ended", "pipeline": None, "outcome": trace.outcome})
    return marks


def _seconds(trace: Trace, now: float) -> float:
    return phases.end_time(trace, now) - trace.arrived


def _summary(traces: list[Trace], index: int, course: list[phases.Span], now: float) -> dict[str, Any]:
    trace = traces[index]
    first_token_seconds = None
    if trace.first_token is not None:
        first_token_seconds = round(trace.first_token - trace.arrived, 6)
    return {
        "id": trace.id,
        "client_request_id": trace.client_request_id,
        "prompts": len(traces),
        "index": index,
        "outcome": trace.outcome,
        "attempts": trace.attempts,
        "prompt_tokens": trace.prompt_tokens,
        "cached_tokens": trace.cached_tokens,
        "cached_from": {origin: trace.cached_from.get(origin, 0) for origin in ORIGINS},
        "completion_tokens": trace.completion_tokens,
        "arrived": trace.arrived,
        "first_token_seconds": first_token_seconds,
        "seconds": round(_seconds(trace, now), 6),
        "phases": {phase: round(seconds, 6) for phase, seconds in phases.seconds_by_phase(course).items()},
    }


def _since_arrival(mark: phases.Mark, trace: Trace) -> phases.Mark:
    times = {key: mark[key] for key in ("time", "until", "last_token") if mark.get(key) is not None}
    return mark | {key: round(time - trace.arrived, 6) for key, time in times.items()}
