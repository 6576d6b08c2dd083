"""The process that waits for the disk in a stage's place. It answers one call at a time, and imports little.

Blocks cross in a buffer that it shares with the stage.
"""

import mmap
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from baton.common.children import die_with_parent
from baton.common.tiers.folder.files import Files, Folder, View

_BEAT_SECONDS = 0.1


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Prepare(_Message, frozen=True):
    pass


class Find(_Message, frozen=True):
    view: View
    entries: list[tuple[int, bytes]]


class Read(_Message, frozen=True):
    view: View
    group: int
    keys: list[bytes]


class Write(_Message, frozen=True):
    view: View
    written: float
    group: int
    keys: list[bytes]


Call = Prepare | Find | Read | Write


class Beat(_Message, frozen=True):
    """The call is slow, but has got further."""


class Answer(_Message, frozen=True):
    found: list[bool] = []
    blocks_read: int = 0
    error: str | None = None


def _answer(files: Files, call: Call, buffer: memoryview) -> Answer:
    try:
        match call:
            case Prepare():
                files.prepare()
            case Find():
                return Answer(found=files.find(call.view, call.entries, buffer))
            case Read():
                return Answer(blocks_read=files.read(call.view, call.group, call.keys, buffer))
            case Write():
                files.write(call.view, call.written, call.group, call.keys, buffer)
    except OSError as error:
        return Answer(error=error.strerror or repr(error))
    return Answer()


def _serve(connection: Connection, buffer: memoryview) -> None:
    last_beat = time.monotonic()

    def progress() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > _BEAT_SECONDS:
            last_beat = time.monotonic()
            connection.send_bytes(msgspec.msgpack.encode(Beat()))

    files = Files(msgspec.msgpack.decode(connection.recv_bytes(), type=Folder), progress)
    calls = msgspec.msgpack.Decoder(Call)
    while True:
        call = calls.decode(connection.recv_bytes())
        last_beat = time.monotonic()
        connection.send_bytes(msgspec.msgpack.encode(_answer(files, call, buffer)))


if __name__ == "__main__":
    die_with_parent()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])), memoryview(mmap.mmap(int(sys.argv[2]), 0)))
