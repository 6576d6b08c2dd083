"""The body of an HTTP reply, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Iterable

import msgspec
from starlette.types import Send

from baton.router.front.connection import Chunks
from baton.router.front.fragments import PART_BYTES, encode, encode_in_parts

# Not a comment: SGLang's benchmark would parse that as JSON, and vLLM's would lose the rest of the stream after it.
_EMPTY_EVENT = b"\n\n"

Pings = Callable[[], Iterable[object]]


class Stencil:
    """An event without a name, encoded once for all the tokens that change only its text."""

    __slots__ = ("_form",)
    TEXT = msgspec.Raw(b"\0")  # stands for the text; JSON never holds this byte

    def __init__(self, event: object) -> None:
        self._form = b"data: %b\n\n" % encode(event).replace(b"%", b"%%").replace(b"\0", b"%b")

    def fill(self, text: str) -> bytes:
        return self._form % encode(text)


class Body:
    """Gathers bytes, and sends them in writes of a bounded size."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._parts: list[bytes] = []
        self.size = 0

    def add(self, parts: list[bytes]) -> None:
        self._parts += parts
        self.size += sum(map(len, parts))

    def add_events(self, events: Iterable[object]) -> None:
        """Those that are bytes have been framed already."""
        for event in events:
            if type(event) is bytes:
                self._parts.append(event)
                self.size += len(event)
                continue
            head = b"data: "
            if isinstance(event, dict) and "type" in event:
                head = b"event: %b\ndata: " % event["type"].encode()
            self.add([head, *encode_in_parts(event), b"\n\n"])

    async def flush(self, more: bool = True) -> None:
        parts, size = self._parts, self.size
        self._parts, self.size = [], 0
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


class StreamedBody(Body):
    """While its client keeps up, a callback may write to it too. That spares most tokens the waking of a task."""

    def __init__(self, send: Send, chunks: Chunks) -> None:
        super().__init__(send)
        self._chunks = chunks
        self._flushes = 0  # that are under way. The last one counts for good, and so does `close`.
        self._last_written = time.monotonic()
        self._ping_timer: asyncio.TimerHandle | None = None
        self._long_write: asyncio.Task[None] | None = None

    @property
    def is_free(self) -> bool:
        """Whether a callback may add to it, and then call `flush_soon`."""
        return not (self._flushes or self._chunks.flow.write_paused) and self.size < PART_BYTES

    def flush_soon(self) -> None:
        """Once the present callback is over, so that the tokens of one step share a write."""
        self._chunks.writes.add(self._write)

    def _write(self) -> None:
        if self._flushes or not self.size:
            return
        if self.size < PART_BYTES:
            self._chunks.write(b"".join(self._parts))
            self._parts, self.size = [], 0
            self._last_written = time.monotonic()
        else:
            self._flushes += 1
            self._long_write = asyncio.create_task(self._flush(more=True))

    async def flush(self, more: bool = True) -> None:
        self._flushes += 1
        if self._long_write:
            await self._long_write
        await self._flush(more)

    async def _flush(self, more: bool) -> None:
        has_bytes = self.size > 0
        await super().flush(more)
        if more:
            self._flushes -= 1
        if has_bytes:
            self._last_written = time.monotonic()

    def ping_while_silent(self, seconds: float, pings: Pings | None) -> None:
        """A stream is silent in the queue, during prefill, after a preemption, and while a tool call is held back."""
        wait = self._last_written + seconds - time.monotonic()
        if wait <= 0:
            wait = seconds
            self._ping(pings)
        self._ping_timer = asyncio.get_running_loop().call_later(wait, self.ping_while_silent, seconds, pings)

    def _ping(self, pings: Pings | None) -> None:
        if not self.is_free:
            return
        if pings:
            self.add_events(pings())
        else:
            self.add([_EMPTY_EVENT])
        self.flush_soon()

    def close(self) -> None:
        self._flushes += 1
        for pending in (self._ping_timer, self._long_write):
            if pending:
                pending.cancel()
