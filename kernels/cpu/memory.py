"""Memory for weights and pools, on huge pages: a decode step streams through it, and would miss the TLB."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
CHUNK = 64 << 20
CACHE_LINE = 64

# Python's mmap module has neither these nor a way to choose the address.
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def mapped_bytes(size: int) -> Tensor:
    """Untouched pages cost nothing, and the mapping goes with the last view of it."""
    return _aligned(_new_mapping(size), 0, size)


def _new_mapping(size: int) -> mmap.mmap:
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"Could not map {size:,} bytes: {error.strerror}.") from error
    if sys.platform == "linux" and size >= HUGE_PAGE:
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _aligned(mapping: mmap.mmap, start: int, size: int) -> Tensor:
    """`start` counts from the mapping's first whole huge page."""
    if not size:
        return torch.empty(0, dtype=torch.uint8)
    first = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=first + start, count=size)


def mapped_file(descriptor: int, start: int, end: int, *, writable: bool = False) -> Tensor:
    """Bytes of a file in shared memory, whose length is a whole number of huge pages. None is resident yet."""
    first, last = start - start % HUGE_PAGE, end + -end % HUGE_PAGE
    memory = mapped_bytes(last - first)  # a huge page needs an aligned address, so the file is mapped over this
    address, size = memory.data_ptr(), len(memory)
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if _libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, first) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc.madvise(address, size, mmap.MADV_HUGEPAGE)
    return memory[start - first : end - first]


def make_resident(memory: Tensor) -> None:
    """For part of a `mapped_file`. Most systems give shared memory huge pages only on this request, from Linux 6.1.

    Where the kernel declines, small pages come at their first use.
    """
    start = memory.data_ptr()
    for page in range(start - start % HUGE_PAGE, start + len(memory), HUGE_PAGE):
        _libc.madvise(page, 1, _MADV_POPULATE_READ)  # it collapses no range that is empty
        _libc.madvise(page, HUGE_PAGE, _MADV_COLLAPSE)


def give_back(memory: Tensor) -> None:
    """The system takes the whole pages within it. They read as zeros afterwards, and come back when written."""
    start = memory.data_ptr() + -memory.data_ptr() % mmap.PAGESIZE
    end = memory.data_ptr() + memory.nbytes
    if (size := end - end % mmap.PAGESIZE - start) > 0:
        _libc.madvise(start, size, mmap.MADV_DONTNEED)


class Arena:
    """Lays weights end to end, since most are too small to fill huge pages of their own.

    A chunk goes with the last weight in it, so weights that have moved to the host's store leave nothing behind.
    """

    def __init__(self) -> None:
        self._chunk: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def take(self, size: int) -> Tensor:
        if size > CHUNK // 2:
            return mapped_bytes(size)
        chunk = self._chunk() if self._chunk else None
        if chunk is None or self._used + size > CHUNK:
            chunk = _new_mapping(CHUNK)
            self._chunk, self._used = weakref.ref(chunk), 0
        taken = _aligned(chunk, self._used, size)
        self._used += size + -size % CACHE_LINE
        return taken
