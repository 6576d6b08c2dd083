"""HTTP connections: how many there may be, and how long a client may keep one without using it."""

import asyncio
import resource
import socket
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from baton.router.intake import limits

CHUNKS = "baton.chunks"  # the key under which a request's scope holds its `Chunks`
_KEEP_ALIVE_SECONDS = 75  # longer than proxies and clients keep a connection, so they close first
_ARRIVALS_PER_TURN = 16  # of the loop. Hundreds of requests may arrive at once, and streams must go on meanwhile.
_WRITES_PER_TURN = 256
_SPARED = 32  # so many of the newest connections always get the time to send a request, such as a probe's


def http_config(app: ASGIApp, **settings: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=partial(_Connection, Later(_ARRIVALS_PER_TURN), Later(_WRITES_PER_TURN)),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        **settings,
    )


def most_connections(share: float = 2 / 3) -> int:
    """Clients get only a share of the open files that the process may have: the cluster's links need some too."""
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(int(open_files * share), limits.CONNECTIONS)


class Later:
    """Calls for the loop's next turns, at most so many in each. It costs far less for each than `call_soon`.

    Each call stands for bytes that wait in one connection, so the limits on those also bound this queue.
    """

    def __init__(self, per_turn: int) -> None:
        self._per_turn = per_turn
        self._calls: deque[Callable[[], None]] = deque()
        self._is_due = False

    def add(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._call_some, context=Context())

    def _call_some(self) -> None:
        try:
            for _ in range(min(len(self._calls), self._per_turn)):
                self._calls.popleft()()
        finally:
            self._is_due = bool(self._calls)
            if self._is_due:
                asyncio.get_running_loop().call_soon(self._call_some)


@dataclass(frozen=True, slots=True)
class Chunks:
    """Adds to a reply that has begun and has no stated length. Unlike ASGI's `send`, it needs no task."""

    transport: asyncio.Transport
    flow: FlowControl
    writes: Later  # of all connections

    def write(self, body: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(body), body))


class _Connection(HttpToolsProtocol):
    """uvicorn closes a connection only between two requests, and sets no limit on a request's head."""

    def __init__(self, arrivals: Later, writes: Later, **settings: Any) -> None:
        super().__init__(**settings)
        self._arrivals = arrivals
        self._writes = writes
        self._unparsed = b""  # the start of a request that waits among the arrivals

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._receiving = False  # a request has begun and is not complete
        self._unanswered: deque[RequestResponseCycle] = deque()  # the first runs, and the rest are pipelined
        self._waiting_since = time.monotonic()
        self._recent_bytes = 0
        self._head_bytes = 0  # since the last byte of a body
        self._timer = self.loop.call_later(limits.SENDING_SECONDS, self._check_progress)
        # The kernel then drops a client that stops reading, which frees its reply.
        patience = int(limits.READING_SECONDS * 1000)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
        if len(self.connections) > most_connections():
            self._close_the_longest_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        while self._unanswered:  # uvicorn tells only the last
            cycle = self._unanswered.pop()
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._parse()  # or a request that waits among the arrivals would be closed as an idle connection
        super().shutdown()

    def data_received(self, data: bytes) -> None:
        is_arrival = not (self._receiving or self._unparsed)
        self._unparsed += data
        if is_arrival:
            self._arrivals.add(self._parse)
        else:
            self._parse()

    def eof_received(self) -> None:
        self._parse()

    def _parse(self) -> None:
        data, self._unparsed = self._unparsed, b""
        if not data or self.transport.is_closing():
            return
        self._recent_bytes += len(data)
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > limits.HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's URL and headers are longer than {limits.HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= limits.PIPELINED:
            raise ValueError("too many pipelined requests")  # uvicorn answers 400 and closes
        super().on_message_begin()
        cast(Scope, self.scope)[CHUNKS] = Chunks(self.transport, self.flow, self._writes)
        self._receiving = True
        self._restart_timer()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.HEADERS:
            raise ValueError("too many headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving = False
        self._head_bytes = 0
        self._recent_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        self._waiting_since = time.monotonic()
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # what had arrived of a body that was refused unread
        super().on_response_complete()

    @property
    def _waits_for_client(self) -> bool:
        if self._unparsed or self.flow.read_paused or self.transport.is_closing():
            return False
        return self._receiving or self.cycle is None or self.cycle.response_complete

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(limits.SENDING_SECONDS, self._check_progress)

    def _check_progress(self) -> None:
        between_requests = self.timeout_keep_alive_task is not None and not self._receiving
        if self._waits_for_client and not between_requests and self._recent_bytes < limits.SENDING_BYTES:
            self.transport.close()
            return
        # While the server does not read, the client cannot be blamed for the next period either.
        self._recent_bytes = limits.SENDING_BYTES if self.flow.read_paused else 0
        self._restart_timer()

    def _close_the_longest_waiting(self) -> None:
        waiting = [each for each in self.connections if isinstance(each, _Connection) and each._waits_for_client]
        if len(waiting) > _SPARED:
            min(waiting, key=lambda each: each._waiting_since).transport.close()
