"""How a reply reaches an HTTP client: whole or as server-sent events, and only while the client is still there."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.router.backend import Prompt
from baton.router.front.fragments import PART_BYTES, encode, encode_in_parts
from baton.router.generate.generation import Delta, Generation
from baton.router.generate.service import Service
from baton.router.intake.access_log import CALLER
from baton.router.intake.budget import Lease
from baton.router.intake.errors import REFUSALS, RequestError, explain
from baton.router.intake.reply_budget import current_reply, replying

log = logging.getLogger(__name__)

BODY_LEASE = "baton.body_lease"  # the key under which a request's scope holds the lease on its body
PING_SECONDS = 10.0  # of silence in a stream. Agents give up after 300, and many proxies after 60.
# Not a comment: SGLang's benchmark would parse that as JSON, and vLLM's would lose the rest of the stream after it.
_EMPTY_EVENT = b"\n\n"

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # asks nginx not to hold events back
]


class Writer(Protocol):
    """One dialect's view of one generation. It must not keep the parsed body, which no budget counts."""

    @property
    def generation(self) -> Generation: ...

    async def add_prompt(self, prompt: Prompt) -> None:
        """Encode what the reply says about a prompt, once for all its choices. Comes before their deltas."""

    # A stream. An event that has a "type" is sent under that name.
    def events(self, delta: Delta) -> Iterable[object]: ...

    def last_events(self, error: RequestError | None) -> Iterable[object]: ...

    # A whole reply
    def add(self, delta: Delta) -> None: ...

    def whole(self) -> object: ...


@runtime_checkable
class PingingWriter(Protocol):
    """The writer of an API whose clients need an event as a sign of life. The others get blank lines."""

    def pings(self) -> Iterable[object]: ...


class StreamedRefusal(NamedTuple):
    """A refusal that its clients understand only as the events of a stream."""

    status: int  # that it would otherwise have had
    events: list[object]


Prepared = Writer | StreamedRefusal | bytes


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_response(error: Exception, path: str) -> Response:
    refusal = explain(error)
    body = refusal.anthropic_body() if path.startswith("/v1/messages") else refusal.body()
    return json_response(body, refusal.status, _ERROR_HEADERS.get(refusal.status))


class Reply(Response):
    """Prepares a request from its body, runs it and writes the result. A hang-up at any point ends all three.

    `prepare` runs on a thread. It returns the writer of a generation, or the JSON of a reply that needs none.
    """

    def __init__(self, service: Service, prepare: Callable[[Service, bytes], Prepared]) -> None:
        super().__init__()
        self._service = service
        self._prepare = partial(prepare, service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await Request(scope, receive).body()
        serving = asyncio.create_task(self._serve(body, scope[BODY_LEASE], send))
        del body

        async def wait_for_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        watching = asyncio.create_task(wait_for_hang_up())
        try:
            await asyncio.wait((serving, watching), return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
        finally:
            serving.cancel()
            watching.cancel()
            del serving  # it holds its error, whose traceback holds this frame: a cycle that would keep the request

    async def _serve(self, body: bytes, body_lease: Lease, send: Send) -> None:
        prepared = await self._service.threads.run(self._prepare, body)
        del body
        body_lease.release()
        if isinstance(prepared, bytes):
            with replying(self._service.replies):
                current_reply().reserve(len(prepared))
                await _send_whole([prepared], [], send)
            return
        if isinstance(prepared, StreamedRefusal):
            await self._send_refusal(prepared, send)
            return
        generation = prepared.generation
        headers = [(b"x-request-id", generation.id.encode())]
        async with self._service.admit(generation):
            with generation:
                if generation.streamed:
                    await _send_stream(prepared, headers, send)
                    return
                async for deltas in _read(prepared):
                    for delta in deltas:
                        prepared.add(delta)
            await _send_whole(encode_in_parts(prepared.whole()), headers, send)

    async def _send_refusal(self, refusal: StreamedRefusal, send: Send) -> None:
        body = _Body(send)
        for event in refusal.events:
            body.add_event(event)
        with replying(self._service.replies):
            current_reply().reserve(body.size)
            self._service.refusals.add(refusal.status, CALLER.get())
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await body.flush(more=False)


class _Body:
    """Gathers bytes, and sends them in writes of a bounded size."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._parts: list[bytes] = []
        self._writing = asyncio.Lock()  # a ping must not come between two writes of one event
        self.size = 0
        self.last_written = time.monotonic()
        self.ended = False

    def add(self, *parts: bytes) -> None:
        self._parts += parts
        self.size += sum(map(len, parts))

    def add_event(self, event: object) -> None:
        if isinstance(event, dict) and "type" in event:
            self.add(b"event: %b\n" % event["type"].encode())
        self.add(b"data: ", *encode_in_parts(event), b"\n\n")

    async def flush(self, more: bool = True) -> None:
        parts, size = self._parts, self.size
        self._parts, self.size = [], 0
        self.ended = not more
        if size:
            self.last_written = time.monotonic()
        async with self._writing:
            rest = b"".join(parts) if size < PART_BYTES else await self._send_full_writes(parts)
            await self._send({"type": "http.response.body", "body": rest, "more_body": more})

    async def _send_full_writes(self, parts: list[bytes]) -> bytes:
        """Other streams get a turn after each. Returns what is left over."""
        pending = bytearray()
        for part in parts:
            for start in range(0, len(part), PART_BYTES):
                pending += part[start : start + PART_BYTES]
                if len(pending) >= PART_BYTES:
                    await self._send({"type": "http.response.body", "body": bytes(pending), "more_body": True})
                    pending.clear()
                    await asyncio.sleep(0)
        return bytes(pending)


async def _read(writer: Writer) -> AsyncIterator[list[Delta]]:
    generation = writer.generation
    while deltas := await generation.read():
        for prompt in generation.take_new_prompts():
            await writer.add_prompt(prompt)
        yield deltas


async def _send_whole(parts: list[bytes], headers: list[tuple[bytes, bytes]], send: Send) -> None:
    length = b"%d" % sum(map(len, parts))
    headers = [(b"content-type", b"application/json"), (b"content-length", length), *headers]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    body = _Body(send)
    body.add(*parts)
    await body.flush(more=False)


async def _ping_while_silent(writer: Writer, body: _Body) -> None:
    """A stream is silent in the queue, during prefill, after a preemption, and while a tool call is held back."""
    while not body.ended:
        wait = body.last_written + PING_SECONDS - time.monotonic()
        if wait > 0:
            await asyncio.sleep(wait)
            continue
        if isinstance(writer, PingingWriter):
            for event in writer.pings():
                body.add_event(event)
        else:
            body.add(_EMPTY_EVENT)
        await body.flush()


async def _send_stream(writer: Writer, headers: list[tuple[bytes, bytes]], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + headers})
    body = _Body(send)
    pinging = asyncio.create_task(_ping_while_silent(writer, body))
    try:
        for event in await _send_until_the_end(writer, body):
            body.add_event(event)
        await body.flush(more=False)
    finally:
        pinging.cancel()  # not before the last write, which waits for a ping that is half sent


async def _send_until_the_end(writer: Writer, body: _Body) -> list[object]:
    """Returns the last events."""
    generation = writer.generation
    try:
        async for deltas in _read(writer):
            for delta in deltas:
                for event in writer.events(delta):
                    body.add_event(event)
                if body.size >= PART_BYTES:
                    await body.flush()
            if not generation.drained:
                await body.flush()
        return list(writer.last_events(None))
    except Exception as error:
        if not isinstance(error, REFUSALS):
            log.exception("%s: the stream failed", generation.id)
        return list(writer.last_events(explain(error)))
