"""JSON that is encoded as it grows. A long reply then costs only its bytes, and no single call has to encode it all."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

import msgspec

from baton.router.intake.reply_budget import current_reply

T = TypeVar("T")
Fields = Mapping[str, str | list[Any]]

PART_BYTES = 2**16
_SPARE_BYTES = 256  # that a growing value reserves beyond what it has
_EMPTY_BYTES = 1024  # with that spare room, and the objects of a block or a tool call around it
_ITEMS_AT_ONCE = 2**12
_GAP = b"\0"  # JSON never holds this byte


class Growing:
    """A JSON string or array. Making or extending one raises if its reply has no room left."""

    __slots__ = ("_is_array", "_parts", "_room", "_tail")

    def __init__(self, is_array: bool) -> None:
        current_reply().reserve(_EMPTY_BYTES)
        self._room = _SPARE_BYTES
        self._is_array = is_array
        self._parts: list[bytes] = []
        self._tail = bytearray()

    def extend(self, more: str | list[Any]) -> None:
        if not more:
            return
        inside = encode(more)[1:-1]
        self._room -= len(inside) + self._is_array
        if self._room < 0:
            current_reply().reserve(_SPARE_BYTES - self._room)
            self._room = _SPARE_BYTES
        if self._is_array and (self._parts or self._tail):
            self._tail += b","
        self._tail += inside
        if len(self._tail) >= PART_BYTES:
            self._seal()

    def fork(self) -> "Growing":
        """A copy that shares the bytes so far."""
        self._seal()
        copy = Growing(self._is_array)
        copy._parts = list(self._parts)
        return copy

    def parts(self) -> list[bytes]:
        opening, closing = (b"[", b"]") if self._is_array else (b'"', b'"')
        return [opening, *self._parts, bytes(self._tail), closing]

    def decode(self) -> Any:
        return msgspec.json.decode(b"".join(self.parts()))

    def _seal(self) -> None:
        if self._tail:
            self._parts.append(bytes(self._tail))
            self._tail = bytearray()


class Encoded:
    """A value that is encoded once, on the thread that prepares the request, however often a reply repeats it."""

    __slots__ = ("_raw", "size")

    def __init__(self, value: object) -> None:
        self._raw = bytes(memoryview(encode(value)))  # a copy, as msgspec's own has up to half as much room to spare
        self.size = len(self._raw)

    def parts(self) -> list[bytes]:
        return [self._raw]


class GrowingFields(dict[str, Growing]):
    """The strings and arrays of one choice, by name."""

    def extend(self, fields: Fields) -> None:
        for name, more in fields.items():
            if name not in self:
                self[name] = Growing(isinstance(more, list))
            self[name].extend(more)

    def fork(self) -> "GrowingFields":
        return GrowingFields({name: field.fork() for name, field in self.items()})


def encode(value: object, enc_hook: Callable[[Any], object] | None = None) -> bytes:
    raw = msgspec.json.encode(value, enc_hook=enc_hook)
    if not raw.isascii():  # clients that split lines as Python does would cut an event at these
        for separator in "\x85\u2028\u2029":
            raw = raw.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return raw


def encode_in_parts(value: object) -> list[bytes]:
    """The JSON of a value that may hold `Growing` and `Encoded` ones, whose bytes are not copied."""
    growing: list[Growing | Encoded] = []

    def leave_gap(item: Growing | Encoded) -> msgspec.Raw:
        growing.append(item)
        return msgspec.Raw(_GAP)

    outline = encode(value, leave_gap)
    if not growing:
        return [outline]
    first, *rest = outline.split(_GAP)
    parts = [first]
    for item, after in zip(growing, rest, strict=True):
        parts += item.parts()
        parts.append(after)
    return parts


async def in_slices(items: Iterable[T], alternatives: int | None = None) -> AsyncIterator[list[T]]:
    """Lists of a few milliseconds' work each, with a turn for the other streams after each."""
    remaining = iter(items)
    size = _ITEMS_AT_ONCE if alternatives is None else _ITEMS_AT_ONCE // (4 + alternatives)
    while batch := list(islice(remaining, size)):
        yield batch
        await asyncio.sleep(0)
