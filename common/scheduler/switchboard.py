"""Stands between a pipeline's scheduler and the routers, so that the scheduler hears one stream of commands.

A request belongs to the stream that opened it. Its events go to that stream alone, and it is dropped when that stream
ends or goes silent. A router that comes back opens a new stream, and then its requests again.

Every stream hears what prefixes the pipeline has: all of them at first, and then the changes.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from baton.common import messages as m
from baton.common.scheduler.holdings import Holdings

TIMEOUTS_OF_SILENCE = 3
"""A router sends something at least once in each watchdog timeout. Either end gives a stream up after this many."""

_TOKENS_PER_STREAM = 256


def decode_load(tokens: int) -> int:
    """What a request with that much context weighs on a decode pipeline, when routers compare them."""
    return tokens + _TOKENS_PER_STREAM


class Stream(Protocol):
    """The pipeline's end of one router's stream."""

    @property
    def router(self) -> int: ...

    def send(self, report: m.Report) -> None: ...

    def drop(self) -> None:
        """Tell the router, if it ever listens again, that its requests here are gone."""


@dataclass(slots=True, eq=False)
class _Line:
    stream: Stream
    last_heard: float
    requests: dict[int, int] = field(default_factory=dict)  # the load of each, in tokens
    load: int = 0
    prompt_lengths: dict[int, int] = field(default_factory=dict)  # of those that prefill reads
    events: list[m.Event] = field(default_factory=list)
    must_report: bool = False
    reported: tuple[m.Status, int] | None = None


class Switchboard:
    def __init__(self, obey: Callable[[m.Command], None], timeout: float, holdings: Holdings) -> None:
        self._obey = obey
        self._holdings = holdings
        self._longest_silence = TIMEOUTS_OF_SILENCE * timeout
        self._lines: dict[Stream, _Line] = {}
        self._owners: dict[int, _Line] = {}  # by request, until its router aborts it, which it does at every ending
        self._askers: deque[_Line] = deque()  # the scheduler answers queries in order
        self._version: str | None = None  # None while the weights are those with which the epoch began

    # From the routers

    def connect(self, stream: Stream, now: float) -> None:
        """A router may know that its old stream is broken before the pipeline does."""
        for old in [each for each in self._lines if each.router == stream.router]:
            self.disconnect(old)
        self._spread_news()
        self._lines[stream] = _Line(stream, last_heard=now, events=[self._holdings.everything()])

    def disconnect(self, stream: Stream) -> None:
        if line := self._lines.pop(stream, None):
            stream.drop()
            for request in line.requests:
                del self._owners[request]
                self._holdings.end_claim(request)
                self._obey(m.Abort(request))

    def drop_silent(self, now: float) -> None:
        for line in [each for each in self._lines.values() if now >= each.last_heard + self._longest_silence]:
            self.disconnect(line.stream)

    def take_only(self, version: str) -> None:
        """From now on, requests must name this version. Routers have taken theirs back, unless they are cut off."""
        self._version = version
        for line in [each for each in self._lines.values() if each.requests]:
            self.disconnect(line.stream)

    def commands(self, stream: Stream, commands: list[m.Command], now: float) -> None:
        line = self._lines.get(stream)
        if line is None:
            return  # they were on their way when the stream was dropped
        line.last_heard = now
        for command in commands:
            match command:
                case m.Open() | m.Read() if self._version not in (None, command.version):
                    self.disconnect(stream)  # its router has missed a pause
                    return
                case m.Open():
                    self._add(line, command.request, decode_load(len(command.tokens)), command.claim)
                case m.Read(cached_only=True):
                    self._add(line, command.request, 0, b"")
                case m.Read():
                    unread = len(command.tokens) - max(command.start, command.expected)
                    self._add(line, command.request, unread, command.claim)
                    line.prompt_lengths[command.request] = len(command.tokens)
                case m.Abort() if command.request in line.requests:
                    line.load -= line.requests.pop(command.request)
                    line.prompt_lengths.pop(command.request, None)
                    del self._owners[command.request]
                    self._holdings.end_claim(command.request)
                case m.Flush():
                    self._holdings.is_urgent = True
                case m.Query():
                    self._askers.append(line)
            self._obey(command)

    def _add(self, line: _Line, request: int, load: int, claim: bytes) -> None:
        self._owners[request] = line
        self._holdings.claim(request, claim)
        line.requests[request] = load
        line.load += load

    # To the routers

    def insist(self, request: int) -> None:
        """The next `report` sends the status to this request's router, even with no event."""
        if line := self._owners.get(request):
            line.must_report = True

    def note_progress(self, request: int, position: int) -> None:
        """A prompt weighs on prefill only by what has yet to be sent."""
        line = self._owners.get(request)
        if line and request in line.prompt_lengths:
            left = min(line.requests[request], line.prompt_lengths[request] - position)
            line.load -= line.requests[request] - left
            line.requests[request] = left

    def report(self, events: list[m.Event], read_status: Callable[[], m.Status], *, to_all: bool) -> None:
        """Send each router its own events. The others hear nothing, unless it is `to_all` and something has changed."""
        if self._holdings.claims:
            for event in events:
                if isinstance(event, m.Generated):
                    self._holdings.end_claim(event.request)
        if to_all or self._holdings.is_urgent:
            self._spread_news()  # before the events, so that a router never loses sight of a prefix that has been read
        self._sort(events)
        lines = [line for line in self._lines.values() if to_all or line.events or line.must_report]
        if not lines:
            return
        status = read_status()
        load = sum(line.load for line in self._lines.values())
        for line in lines:
            others_load = load - line.load
            if line.events or line.reported != (status, others_load):
                line.stream.send(m.Report(line.events, status, others_load))
                line.events, line.reported = [], (status, others_load)
            line.must_report = False

    def _spread_news(self) -> None:
        if news := self._holdings.take_news():
            for line in self._lines.values():
                line.events.append(news)

    def _sort(self, events: list[m.Event]) -> None:
        for event in events:
            if isinstance(event, m.Answered):
                self._askers.popleft().events.append(event)
            elif isinstance(event, m.Broken | m.Prefixes):
                for line in self._lines.values():
                    line.events.append(event)
            elif owner := self._owners.get(event.request):
                owner.events.append(event)
