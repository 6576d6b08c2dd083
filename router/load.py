"""Measures the load that the autoscaler sizes a cluster for. Each reading covers the time since the last."""

from collections import Counter
from dataclasses import dataclass, field, fields

from baton.common.messages import Status
from baton.router.dispatch.dispatcher import Dispatcher
from baton.router.dispatch.outputs import Outputs

_COUNTERS = ("prompt_seconds", "prompt_tokens_computed", "accepted_draft_tokens")


@dataclass
class Traffic:
    """Of one router's requests."""

    prompts: Counter[int] = field(default_factory=Counter)  # with a first token, by about their uncached tokens
    gaps: int = 0  # between two tokens of a stream
    gap_seconds: float = 0.0

    # At the time of the reading
    unread_prompts: int = 0  # with no first token yet
    unread_tokens: int = 0
    granted_tokens: int = 0  # of the requests that hold blocks on decode
    streams: int = 0
    stream_tokens: int = 0
    waiting_for_decode: int = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))


@dataclass(frozen=True)
class Usage:
    """Of all the pipelines, which every router sees alike."""

    prompt_seconds: float  # that the slowest stages have spent on prompts, in the role that reads them
    read_tokens: float
    accepted_tokens: float
    full_pools: float  # decode's held blocks, in pools
    fastest_step: float  # of a decode pipeline; 0 if none has run


@dataclass(frozen=True)
class Reading:
    traffic: Traffic
    usage: Usage


class LoadMeter:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._traffic = Traffic()
        self._last: dict[tuple[str, int], Status] = {}

    def observe(self, outputs: Outputs) -> None:
        traffic = self._traffic
        traffic.gaps += len(outputs.token_gaps)
        traffic.gap_seconds += sum(outputs.token_gaps)
        for trace in outputs.first_tokens:
            if trace.choice == 0:
                traffic.prompts[_rounded(trace.prompt_tokens - trace.cached_tokens)] += 1

    def read(self) -> Reading:
        traffic, self._traffic = self._traffic, Traffic()
        traffic.waiting_for_decode = self._dispatcher.backlog()["decode"].requests
        for request in self._dispatcher.requests():
            is_granted = request.stay is not None and request.stay.granted
            if is_granted:
                traffic.granted_tokens += len(request.tokens)
            if request.trace.first_token is None and request.choice == 0:
                traffic.unread_prompts += 1
                traffic.unread_tokens += len(request.tokens)
            elif request.trace.first_token is not None and is_granted:
                traffic.streams += 1
                traffic.stream_tokens += len(request.tokens)
        return Reading(traffic, self._usage())

    def _usage(self) -> Usage:
        added = {role: dict.fromkeys(_COUNTERS, 0.0) for role in self._dispatcher.pipelines}
        before, self._last = self._last, {}
        for role, pipelines in self._dispatcher.pipelines.items():
            for pipeline in pipelines:
                if not (status := pipeline.status):
                    continue
                self._last[pipeline.layout.identity] = status
                earlier = before.get(pipeline.layout.identity, status)  # it may be older than this router
                for name in _COUNTERS:
                    added[role][name] += status.counters.get(name, 0) - earlier.counters.get(name, 0)
        decodes = [each.status for each in self._dispatcher.pipelines["decode"] if each.status]
        reader = added["decode" if self._dispatcher.fleet.colocated else "prefill"]
        return Usage(
            prompt_seconds=reader["prompt_seconds"],
            read_tokens=reader["prompt_tokens_computed"],
            accepted_tokens=added["decode"]["accepted_draft_tokens"],
            full_pools=sum(each.blocks.held / each.blocks.total for each in decodes),
            fastest_step=min(filter(None, (each.counters.get("fastest_step_seconds") for each in decodes)), default=0),
        )


def _rounded(count: int) -> int:
    """Up to three binary digits, so that few different counts remain."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return max(-(-count // unit) * unit, 1)
