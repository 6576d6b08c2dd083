"""Keeps the folder within its size, however many processes and hosts write to it.

They count their bytes in one small file, under a lock. Whoever would pass the limit *sweeps*: it counts the files
afresh, and deletes the least recently used until a tenth of the limit is free. So a write pays for about ten `stat`
calls, however large the folder is. A count that is too high, because files were deleted, only brings the sweep forward.
"""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import xxhash

from baton.common.tiers.folder.names import is_batons

DEFAULT_BYTES = 32 << 30
_DEFAULT_PART_OF_DISK = 0.5
_LARGEST_PART_OF_DISK = 0.9
_KEPT_BY_A_SWEEP = 0.9
_DISK_BLOCK = 4096
_USAGE_FILE = "usage"
_USAGE = struct.Struct("<QQ")


class _Usage(NamedTuple):
    nbytes: int
    sweep: int  # a random number, which each sweep changes


class _File(NamedTuple):
    used_at: int
    nbytes: int
    path: str


def on_disk(nbytes: int) -> int:
    return nbytes + -nbytes % _DISK_BLOCK


def check_private(root: str) -> None:
    """Another user's folder could hand out KV that passes every checksum, and read ours."""
    status = os.lstat(root)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, f"{os.path.basename(root)} in it is not a folder of this user")
    if status.st_mode & 0o077:
        os.chmod(root, 0o700)


def make_private_folders(path: str) -> None:
    """`os.makedirs` gives its mode only to the last one."""
    if not os.path.lexists(path):
        make_private_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)


class Space:
    def __init__(self, root: str, size: int | None, progress: Callable[[], None]) -> None:
        """`progress` is called for each file of a sweep."""
        self._root = root
        self._size = size
        self._progress = progress

    @contextmanager
    def reserved(self, nbytes: int) -> Iterator[None]:
        """For files that are written meanwhile. Raises OSError if even an empty folder has no room for them."""
        sweep = self._count(nbytes)
        yield
        self._count(nbytes, counted_in=sweep)  # again, if another's sweep came before the files were there

    def _limit(self, used: int) -> int:
        """It follows the disk, so that the cache gives way to other files."""
        disk = os.statvfs(self._root)
        room = used + disk.f_bavail * disk.f_frsize
        if self._size is None:
            return min(DEFAULT_BYTES, int(room * _DEFAULT_PART_OF_DISK))
        return min(self._size, int(room * _LARGEST_PART_OF_DISK))

    def _count(self, nbytes: int, counted_in: int | None = None) -> int:
        make_private_folders(self._root)
        check_private(self._root)
        descriptor = os.open(f"{self._root}/{_USAGE_FILE}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            usage = _decode(os.pread(descriptor, _DISK_BLOCK, 0))
            if usage and usage.sweep == counted_in:
                return usage.sweep
            if usage is None or usage.nbytes + nbytes > self._limit(usage.nbytes):
                os.ftruncate(descriptor, 0)  # so that the next writer sweeps, if this one is killed
                usage = self._sweep(nbytes)
                os.pwrite(descriptor, _encode(usage), 0)
                if usage.nbytes + nbytes > self._limit(usage.nbytes):
                    raise OSError(errno.ENOSPC, "Its size or its disk leaves no room for a block")
            os.pwrite(descriptor, _encode(_Usage(usage.nbytes + nbytes, usage.sweep)), 0)
            return usage.sweep
        finally:
            os.close(descriptor)

    def _sweep(self, needed: int) -> _Usage:
        files = sorted(self._files())
        used = sum(file.nbytes for file in files)
        limit = self._limit(used)
        # A block that can never fit evicts nothing for its own sake.
        target = min(limit * _KEPT_BY_A_SWEEP, limit - needed) if needed <= limit else limit
        thinned = set()
        for file in files:
            if used <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(f"{self._root}/{file.path}")
            used -= file.nbytes
            thinned.add(os.path.dirname(file.path))
            self._progress()
        for part in thinned:
            with suppress(OSError):  # unless they are empty
                os.rmdir(f"{self._root}/{part}")
                os.rmdir(f"{self._root}/{os.path.dirname(part)}")
        return _Usage(used, int.from_bytes(os.urandom(8)))

    def _files(self) -> Iterator[_File]:
        """Of every key, and with those that a killed writer left unfinished. No link is followed."""
        for folder, _, names in os.walk(self._root):
            for name in names:
                self._progress()
                path = f"{folder}/{name}".removeprefix(f"{self._root}/")
                with suppress(FileNotFoundError):
                    if is_batons(path) and stat.S_ISREG((status := os.lstat(f"{folder}/{name}")).st_mode):
                        yield _File(status.st_mtime_ns, on_disk(status.st_size), path)


def _encode(usage: _Usage) -> bytes:
    fields = _USAGE.pack(*usage)
    return fields + xxhash.xxh3_64_digest(fields)


def _decode(content: bytes) -> _Usage | None:
    usage = _Usage(*_USAGE.unpack(content[: _USAGE.size].ljust(_USAGE.size)))
    return usage if _encode(usage) == content else None
