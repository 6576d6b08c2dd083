"""The format of one file, which holds one shard's sections of one block.

    magic, version, the header's length and checksum | header, in msgpack | the sections, end to end

Each section has a checksum of its own, so a stage of another PP layout reads only its layers. The header names the
file's path, and so its keys. Nothing is synced: what a power cut leaves behind fails a checksum.
"""

import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise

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


def _split(row: memoryview, sizes: Iterable[int]) -> list[memoryview]:
    return [row[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def encode_header(path: str, stamp: Stamp, sections: Sections, row: memoryview) -> bytes:
    """All that comes before `row` in its file."""
    parts = _split(row, [nbytes for _, nbytes in sections])
    summed = [(*section, checksum(part)) for section, part in zip(sections, parts, strict=True)]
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
        """Those that are neighbours in the file take one call."""
        if any(section not in self._places for section in sections):
            raise DamagedError
        runs: list[range] = []
        for name, nbytes in sections:
            start, _ = self._places[name, nbytes]
            run_start = runs.pop().start if runs and runs[-1].stop == start else start
            runs.append(range(run_start, start + nbytes))
        for run, part in zip(runs, _split(into, map(len, runs)), strict=True):
            if os.preadv(self._descriptor, [part], run.start) != len(run):
                raise DamagedError
        for section, part in zip(sections, _split(into, [nbytes for _, nbytes in sections]), strict=True):
            if checksum(part) != self._places[section][1]:
                raise DamagedError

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
