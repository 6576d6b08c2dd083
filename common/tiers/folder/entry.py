"""The format of one file, which holds one shard's sections of one block.

    magic, version, the header's length and checksum | header, in msgpack | the sections, end to end

Each section has a checksum of its own, so a stage of another PP layout reads only its layers. The header names the
file's path, and so its keys. Nothing is synced: what a power cut leaves behind fails a checksum.
"""

import os
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from xxhash import xxh3_64_intdigest as checksum

MAGIC = b"BATONKV\n"
VERSION = 1
_PREFIX = struct.Struct("<8sIIQ")

Sections = Sequence[tuple[str, int]]
"""The name and the bytes of each."""


class DamagedError(Exception):
    """The file is not what Baton wrote under its name."""


class Stamp(msgspec.Struct, frozen=True, array_like=True):
    """When an entry was made, in seconds of wall clock."""

    flush: float  # the last flush of the server that wrote it, or 0
    written: float


class Header(msgspec.Struct, frozen=True, array_like=True):
    path: str
    stamp: Stamp
    sections: list[tuple[str, int, int]]  # name, bytes and checksum


_HEADERS = msgspec.msgpack.Decoder(Header)


def encode_header(path: str, stamp: Stamp, sections: Sections, row: memoryview) -> bytes:
    """All that comes before `row` in its file."""
    summed, offset = [], 0
    for name, nbytes in sections:
        summed.append((name, nbytes, checksum(row[offset : offset + nbytes])))
        offset += nbytes
    header = msgspec.msgpack.encode(Header(path, stamp, summed))
    return _PREFIX.pack(MAGIC, VERSION, len(header), checksum(header)) + header


class EntryFile:
    """An open file whose header and length are right. Raises DamagedError or OSError."""

    def __init__(self, descriptor: int, path: str) -> None:
        self._descriptor = descriptor
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size < _PREFIX.size:
            raise DamagedError
        magic, version, length, expected = _PREFIX.unpack(self._read(0, _PREFIX.size))
        if (magic, version) != (MAGIC, VERSION) or length > min(status.st_size, 1 << 20):
            raise DamagedError
        encoded = self._read(_PREFIX.size, length)
        if checksum(encoded) != expected:
            raise DamagedError
        try:
            header = _HEADERS.decode(encoded)
        except msgspec.DecodeError:
            raise DamagedError from None
        self.stamp = header.stamp
        self._places: dict[tuple[str, int], tuple[int, int]] = {}
        offset = _PREFIX.size + length
        for name, nbytes, summed in header.sections:
            self._places[name, nbytes] = offset, summed
            offset += nbytes
        if header.path != path or offset != status.st_size:
            raise DamagedError

    def read_into(self, sections: Sections, into: memoryview) -> None:
        """In one call, as they are neighbours in every layout."""
        if any(section not in self._places for section in sections):
            raise DamagedError
        start, _ = self._places[sections[0]]
        if os.preadv(self._descriptor, [into], start) != len(into):
            raise DamagedError
        offset = 0
        for name, nbytes in sections:
            if checksum(into[offset : offset + nbytes]) != self._places[name, nbytes][1]:
                raise DamagedError
            offset += nbytes

    def _read(self, offset: int, nbytes: int) -> bytes:
        content = os.pread(self._descriptor, nbytes, offset)
        if len(content) != nbytes:
            raise DamagedError
        return content


@contextmanager
def open_entry(root: str, path: str) -> Iterator[EntryFile]:
    """Neither follows a link that has taken the file's name, nor waits for a pipe."""
    descriptor = os.open(f"{root}/{path}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield EntryFile(descriptor, path)
    finally:
        os.close(descriptor)
