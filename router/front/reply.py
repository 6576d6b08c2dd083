"""How a reply reaches an HTTP client: whole or as server-sent events, and only while the client is still there."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import closing
from contextvars import copy_context
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.router.backend import Prompt
from baton.router.front.connection import CHUNKS
from baton.router.front.fragments import PART_BYTES, encode, encode_in_parts
from baton.router.front.reply_body import Body, StreamedBody
from baton.router.generate.generation import Delta, Generation
from baton.router.generate.service import Service
from baton.router.intake.access_log import CALLER, note_reason
from baton.router.intake.errors import REFUSALS, RequestError, explain
from baton.router.intake.reply_budget import current_reply, replying

log = logging.getLogger(__name__)

BODY_LEASE = "baton.body_lease"  # the key under which a request's scope holds the lease on its body
PING_SECONDS = 10.0  # of silence in a stream. Agents give up after 300, and many proxies after 60.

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

    error: RequestError  # that would otherwise have been the reply
    events: list[object]


Prepared = Writer | StreamedRefusal | bytes


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_response(error: Exception, path: str) -> Response:
    refusal = explain(error)
    note_reason(refusal.reason)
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
        serving = asyncio.create_task(self._serve(body, scope, send))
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

    async def _serve(self, body: bytes, scope: Scope, send: Send) -> None:
        prepared = await self._service.threads.run(self._prepare, body)
        del body
        scope[BODY_LEASE].release()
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
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + headers})
                    await _Stream(prepared, StreamedBody(send, scope[CHUNKS])).run()
                    return
                await gather(prepared)
            await _send_whole(encode_in_parts(prepared.whole()), headers, send)

    async def _send_refusal(self, refusal: StreamedRefusal, send: Send) -> None:
        body = Body(send)
        body.add_events(refusal.events)
        with replying(self._service.replies):
            current_reply().reserve(body.size)
            self._service.refusals.add(refusal.error.status, refusal.error.reason, CALLER.get())
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await body.flush(more=False)


async def _send_whole(parts: list[bytes], headers: list[tuple[bytes, bytes]], send: Send) -> None:
    body = Body(send)
    body.add(parts)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % body.size), *headers]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await body.flush(more=False)


async def _add_new_prompts(writer: Writer) -> None:
    for prompt in writer.generation.take_new_prompts():
        await writer.add_prompt(prompt)


async def gather(writer: Writer) -> None:
    """Gives it every delta, for a reply that is not streamed."""
    while deltas := await writer.generation.read():
        await _add_new_prompts(writer)
        for delta in deltas:
            writer.add(delta)


class _Stream:
    """Its task sends the first and last deltas, and all while the client is behind. The rest go as they arrive."""

    def __init__(self, writer: Writer, body: StreamedBody) -> None:
        self._writer = writer
        self._body = body

    async def run(self) -> None:
        writer, body = self._writer, self._body
        with closing(body):
            body.ping_while_silent(PING_SECONDS, writer.pings if isinstance(writer, PingingWriter) else None)
            try:
                await self._send_deltas()
                last_events = list(writer.last_events(None))
            except Exception as error:
                last_events = list(writer.last_events(self._explain(error)))
            body.add_events(last_events)
            await body.flush(more=False)

    async def _send_deltas(self) -> None:
        writer, body, generation = self._writer, self._body, self._writer.generation
        context = copy_context()  # it holds the reply's lease
        while deltas := await generation.read(shortcut=lambda delta: context.run(self._send_now, delta)):
            await _add_new_prompts(writer)
            for delta in deltas:
                body.add_events(writer.events(delta))
                if body.size >= PART_BYTES:
                    await body.flush()
            if not generation.drained:
                await body.flush()

    def _send_now(self, delta: Delta) -> bool:
        body = self._body
        if not body.is_free:
            return False
        try:
            body.add_events(self._writer.events(delta))
        except Exception as error:
            self._writer.generation.fail(self._explain(error).with_traceback(None))
        body.flush_soon()
        return True

    def _explain(self, error: Exception) -> RequestError:
        if not isinstance(error, REFUSALS):
            log.error("%s: the stream failed", self._writer.generation.id, exc_info=error)
        return explain(error)
