"""The requests of a batch. The file is read twice: whole, to know it, and then a window at a time, to run it."""

import codecs
import io
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash
from msgspec import Raw

from baton.common.errors import UserError
from baton.router.intake import limits
from baton.router.intake.errors import RequestError

LINE_BYTES = limits.BODY_BYTES
WINDOW_LINES = 2**14
WINDOW_BYTES = 2**25

_ADD_IF_NEW = "INSERT OR IGNORE INTO ids VALUES (?)"
_ABSENT = Raw(b"")
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class State(IntEnum):
    NOTHING_TO_DO = 0  # the line is blank, or has its result
    WAITING = 1
    REPEATS_AN_ID = 2


class _Envelope(msgspec.Struct):
    """Its types are checked later, so that a bad line's error can still carry its id."""

    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: Raw = _ABSENT


class _Body(msgspec.Struct):
    """The fields that make up a prompt, in the order in which templates write them. And its seed."""

    cache_salt: Raw = _ABSENT
    tools: Raw = _ABSENT
    instructions: Raw = _ABSENT
    messages: Raw = _ABSENT
    input: Raw = _ABSENT
    prompt: Raw = _ABSENT
    seed: Any = None


@dataclass(slots=True)
class Line:
    number: int  # from 1, as in an editor
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    fault: RequestError | None = None
    has_seed: bool = False


class InputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        # Windows PowerShell writes UTF-16. A byte that is not UTF-8 spoils only its own line.
        encoding = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
        self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        self._stamp = self._present_stamp()
        self.states = bytearray([State.NOTHING_TO_DO])  # by line number
        self.digest = self._survey()
        self.requests = self.unfinished

    @property
    def unfinished(self) -> int:
        return len(self.states) - self.states.count(State.NOTHING_TO_DO)

    def _survey(self) -> str:
        """Sets each line's state. The digest does not depend on the encoding or the line ends."""
        digest = xxhash.xxh3_64()
        with closing(sqlite3.connect("")) as seen:  # a temporary file, so that not even the ids take memory
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
            for number, raw in self._lines():
                state = State.NOTHING_TO_DO
                if raw != b"":
                    digest.update(b"%d %b\n" % (number, raw or b""))
                    line = _parse(number, raw)
                    state = State.WAITING
                    if not line.fault and not seen.execute(_ADD_IF_NEW, [line.custom_id]).rowcount:
                        state = State.REPEATS_AN_ID
                self.states.append(state)
        self._check_unchanged()
        return digest.hexdigest()

    def windows(self) -> Iterator[list[Line]]:
        """The unfinished lines. A window is sorted by its prompts, which brings equal prefixes together."""
        window: list[tuple[tuple[bytes, ...], Line]] = []
        size = 0
        for number, raw in self._lines():
            if number >= len(self.states):
                break
            if self.states[number] == State.NOTHING_TO_DO:
                continue
            line = _parse(number, raw)
            if self.states[number] == State.REPEATS_AN_ID:
                line.fault = _fault("An earlier line has the same custom_id.", "custom_id", "duplicate_custom_id")
            body = _peek(line.body)
            line.has_seed = body.seed not in (None, -1)
            parts = (body.cache_salt, body.tools, body.instructions, body.messages, body.input, body.prompt)
            window.append((tuple(map(bytes, parts)), line))
            size += len(raw or b"")
            if len(window) == WINDOW_LINES or size >= WINDOW_BYTES:
                yield self._in_order(window)
                size = 0
        yield self._in_order(window)

    def _in_order(self, window: list[tuple[tuple[bytes, ...], Line]]) -> list[Line]:
        """Empties the window."""
        self._check_unchanged()
        lines = [line for _, line in sorted(window, key=lambda entry: entry[0])]
        window.clear()
        return lines

    def _lines(self) -> Iterator[tuple[int, bytes | None]]:
        """None stands for a line that is too long to hold."""
        with _reading(self.path):
            self._text.seek(0)
            for number, text in enumerate(iter(self._next_piece, ""), 1):
                # Files that were joined have a byte order mark at the start of each.
                raw = text.lstrip("\ufeff").strip().encode(errors="surrogateescape")
                is_too_long = _is_cut(text) or len(raw) > LINE_BYTES
                while _is_cut(text):
                    text = self._next_piece()
                yield number, None if is_too_long else raw

    def _next_piece(self) -> str:
        return self._text.readline(LINE_BYTES + 1)

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._text.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._present_stamp() != self._stamp:
            raise UserError(f"{self.path} changed while it was being read; put it back as it was to resume.")


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    with ExitStack() as stack:
        with _reading(path):
            file: Any = stack.enter_context(path.open("rb"))
            if not file.seekable():  # a pipe
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            requests = InputFile(path, file)
        yield requests


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, sqlite3.Error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _is_cut(piece: str) -> bool:
    return len(piece) > LINE_BYTES and not piece.endswith("\n")


def _parse(number: int, raw: bytes | None) -> Line:
    if raw is None:
        too_long = f"The line has more than {LINE_BYTES} bytes."
        return Line(number, fault=RequestError(too_long, status=413, code="line_too_long"))
    try:
        envelope = msgspec.json.decode(raw, type=_Envelope)
    except _UNREADABLE as error:
        return Line(
            number, fault=_fault(f"The line is not a JSON object in UTF-8 ({error}).", None, "invalid_json_line")
        )
    if not isinstance(envelope.custom_id, str):
        return Line(number, fault=_fault("The line needs a custom_id that is a string.", "custom_id"))
    line = Line(number, envelope.custom_id)
    if envelope.method != "POST":
        line.fault = _fault('The line\'s method must be "POST".', "method")
    elif not isinstance(envelope.url, str):
        line.fault = _fault('The line needs a url, such as "/v1/chat/completions".', "url")
    elif not envelope.body:
        line.fault = _fault("The line needs a body.", "body")
    else:
        line.url, line.body = envelope.url, bytes(envelope.body)
    return line


def _peek(body: bytes) -> _Body:
    """Its route will say what is wrong with a body."""
    try:
        return msgspec.json.decode(body, type=_Body)
    except _UNREADABLE:
        return _Body()


def _fault(message: str, field: str | None, code: str = "invalid_request") -> RequestError:
    return RequestError(message, field, code=code)
