"""A few sentences that say where a request's time went, why, and what went wrong on the way."""

from collections import Counter

from baton.common.messages import Origin
from baton.router.dispatch.traces import Trace
from baton.router.ops import phases
from baton.router.ops.phases import Cause, Mark, Phase, Span

_WAITS: dict[Cause, str] = {
    "prefill": "waiting for prefill, which was busy with other prompts",
    "decode_memory": "waiting for room in decode's KV pool",
    "link": "waiting for a link that could take no more KV",
    "prefix": "waiting for a prefix that was being computed or loaded",
    "down": "waiting for a pipeline that was down",
    "queue": "waiting for its turn",
    "retry": "waiting for its turn to retry after failures",
}
_ORIGINS: dict[Origin, str] = {
    "pool": "its own pipelines' pools",
    "pipeline": "another pipeline",
    "waited": "a request that it waited for",
    "host": "host memory",
    "folder": "the cache folder",
}
_ENDINGS = {"aborted": "Its client aborted it", "error": "It ended in an error"}


def verdict(trace: Trace, course: list[Span]) -> str:
    seconds = phases.seconds_by_phase(course)
    total = sum(seconds.values())
    phase = max(seconds, key=seconds.__getitem__)
    lead = "Mostly" if seconds[phase] >= total / 2 else "The largest part is"
    so_far = " so far" if trace.ended is None else ""
    reason = _reason(trace, phase, course)
    sentences = [f"{lead} {phase}: {_duration(seconds[phase])} of {_duration(total)}{so_far}, {reason}."]
    if phase == "decode":
        sentences.append(_first_token(trace))
    if trace.cached_from.keys() - {"pool"}:
        parts = [f"{_ORIGINS[origin]} ({_count(tokens, 'token')})" for origin, tokens in trace.cached_from.items()]
        sentences.append(f"Its prefix came from {' and '.join(parts)}.")

    failures = _failures(trace)
    if phase == "retry":
        failures.pop()  # the reason has named it
    if failures:
        sentences.append(_list_failures(failures))

    if trace.outcome in _ENDINGS:
        when = "before its first token" if trace.first_token is None else "before its answer was complete"
        sentences.append(f"{_ENDINGS[trace.outcome]} {when}.")
    return " ".join(sentences)


def _reason(trace: Trace, phase: Phase, course: list[Span]) -> str:
    match phase:
        case "queue":
            waits = phases.seconds_by_cause(course)
            cause = max(waits, key=waits.__getitem__) if course else "queue"
            if waits[cause] < 0.9 * sum(waits.values()):
                return f"{_duration(waits[cause])} of it {_WAITS[cause]}"
            return _WAITS[cause]
        case "prefill":
            if trace.cached_tokens:
                return f"reading {_tokens_read(trace)} ({trace.cached_tokens:,} more were cached)"
            return f"reading {_tokens_read(trace)}, none cached"
        case "transfer":
            return "moving KV between pipelines and waiting for its commit"
        case "decode":
            return f"writing {_count(trace.completion_tokens, 'token')}"
        case "preemption":
            preemptions = [mark for mark in trace.timeline if _is_preemption(mark)]
            pipeline = preemptions[-1]["pipeline"]
            return f"after {_count(len(preemptions), 'preemption')} for lack of blocks on {pipeline}"
        case "retry":
            failure = _failures(trace)[-1]
            if trace.attempts > 1:
                failure += f" ({trace.attempts} attempts)"
            return f"recovering after {failure}"


def _tokens_read(trace: Trace) -> str:
    uncached = _count(trace.prompt_tokens - trace.cached_tokens, "prompt token")
    if trace.first_token is not None:
        return uncached
    # `chunks` outlasts the timeline's limit, and the timeline outlasts a decode pipeline.
    ends = [end for _, end, _ in trace.chunks]
    ends += [mark["end"] for mark in trace.timeline if mark["event"] == "committed"]
    read = max([trace.cached_tokens, *ends]) - trace.cached_tokens
    return f"{read:,} of {uncached}"


def _first_token(trace: Trace) -> str:
    spans = phases.to_first_token(trace)
    seconds = phases.seconds_by_phase(spans)
    parts = {"in prefill": seconds["prefill"], "in transfer": seconds["transfer"]}
    parts |= {_WAITS[cause]: waited for cause, waited in phases.seconds_by_cause(spans).items()}
    longest = max(parts, key=parts.__getitem__)
    return f"The first token took {_duration(sum(seconds.values()))}, {_duration(parts[longest])} {longest}."


def _is_preemption(mark: Mark) -> bool:
    return mark.get("cause") == "preempted"


def _failures(trace: Trace) -> list[str]:
    """What ended each attempt that was not preempted."""
    return [_failure(mark) for mark in trace.timeline if phases.ends_attempt(mark) and not _is_preemption(mark)]


def _failure(mark: Mark) -> str:
    pipeline = mark["pipeline"]
    if phases.is_crash(mark):
        return f"{pipeline} crashed"
    if mark["event"] == "lost":
        return f"{pipeline} was retired"
    if mark["cause"] == "outgrown":
        return "it passed LongRoPE's original context"
    if mark["cause"] == "transfer":
        return f"a transfer failed at {pipeline}"
    if mark["cause"] == "missing":
        return f"{pipeline} lost track of it"
    return f"a step failed on {pipeline}"


def _list_failures(failures: list[str]) -> str:
    clauses = [failure if times == 1 else f"{failure} {times} times" for failure, times in Counter(failures).items()]
    return f"On the way, {' and '.join(clauses)}."


def _count(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def _duration(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:.1f} s"
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    if seconds >= 0.01:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds * 1000:.1f} ms"
