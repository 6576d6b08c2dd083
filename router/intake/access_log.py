"""What is logged and counted about API calls, on every front. It never includes a request's text."""

import json
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

log = logging.getLogger(__name__)

LONGEST_QUOTE = 200  # characters of a client's id, path or address
_RECENT_REFUSALS = 1024
_LINES = 10
_PERIOD_SECONDS = 10.0


@dataclass(slots=True)
class Caller:
    """Who made an API call, and when. A front sets `CALLER` as the call begins."""

    route: str
    client: str  # its address, or whatever a proxy on loopback passes on in X-Forwarded-For
    client_request_id: str | None  # from X-Request-Id
    began: float = field(default_factory=time.monotonic)
    reason: str = ""  # for which the call is being refused

    def __post_init__(self) -> None:
        self.client_request_id = self.client_request_id and self.client_request_id[:LONGEST_QUOTE]

    def log(self, level: int, sentence: str, **fields: object) -> None:
        """The client can choose its route, its address and its id, so they are cut short and quoted."""
        route, client = self.route[:LONGEST_QUOTE], self.client[:LONGEST_QUOTE]
        sentence += f"; {json.dumps(route)} from {json.dumps(client)}"
        given = self.client_request_id
        if given:
            sentence += f", X-Request-Id {json.dumps(given)}"
        fields |= {"route": route, "client": client, "client_request_id": given}
        log.log(level, "%s", sentence, extra={"fields": fields})


CALLER: ContextVar[Caller] = ContextVar("caller")


def note_reason(reason: str) -> None:
    """Of the error that is about to be sent. The front counts it once it is."""
    if caller := CALLER.get(None):
        caller.reason = reason


def log_end(
    request_id: str, outcome: str, first_token: float | None, prompt_tokens: int, cached_tokens: int, generated: int
) -> None:
    """`first_token` is a time of the monotonic clock."""
    caller = CALLER.get(None)
    if caller is None or not log.isEnabledFor(logging.INFO):
        return
    seconds = round(time.monotonic() - caller.began, 4)
    first_token_seconds = None if first_token is None else round(first_token - caller.began, 4)
    waited = "no token" if first_token_seconds is None else f"first token after {first_token_seconds:.3f} s"
    caller.log(
        logging.INFO,
        f"{request_id} {outcome}: {prompt_tokens} prompt tokens, {generated} generated, {cached_tokens} cached; "
        f"{waited}, {seconds:.3f} s in all",
        request_id=request_id,
        outcome=outcome,
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        completion_tokens=generated,
        first_token_seconds=first_token_seconds,
        seconds=seconds,
    )


class Throttle:
    """Lets a few lines through in each period, and counts the rest."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._period_ends = clock()
        self._lines = 0
        self._left_out = 0

    def admits(self) -> bool:
        if (now := self._clock()) >= self._period_ends:
            self._period_ends = now + _PERIOD_SECONDS
            self._lines = 0
        self._lines += 1
        if self._lines > _LINES:
            self._left_out += 1
        return self._lines <= _LINES

    def take_left_out(self) -> int:
        count, self._left_out = self._left_out, 0
        return count


class Refusal(NamedTuple):
    client_request_id: str
    time: float
    status: int
    reason: str


class Refusals:
    """Each status has its own throttle, so that a flood of one kind hides no other."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        # Prometheus sees no rise in a counter that was absent before.
        self.counts = Counter(dict.fromkeys((400, 401, 404, 408, 413, 429, 500, 503), 0))
        self._throttles: defaultdict[int, Throttle] = defaultdict(lambda: Throttle(clock))
        self.recent: deque[Refusal] = deque(maxlen=_RECENT_REFUSALS)  # of the calls that had an X-Request-Id

    def add(self, status: int, reason: str, caller: Caller) -> None:
        self.counts[status] += 1
        if caller.client_request_id:
            self.recent.append(Refusal(caller.client_request_id, time.time(), status, reason))
        throttle = self._throttles[status]
        if throttle.admits():
            left_out = throttle.take_left_out()
            others = f", after {left_out} more that were not logged" if left_out else ""
            sentence = f"Refused a request with {status}{others}: {json.dumps(reason)}"
            caller.log(logging.WARNING, sentence, status=status, reason=reason, left_out=left_out)
