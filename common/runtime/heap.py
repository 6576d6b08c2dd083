"""Keeps a stage's resident memory close to what it really uses."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE = 8 << 20


def keep_large_buffers_off_the_heap() -> None:
    """Left alone, glibc soon serves slices of logits from its heap, whose holes then add up to several times
    what the memory plan allows them. Smaller buffers, such as those of every decode step, are still reused."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE)
        mallopt(_M_TRIM_THRESHOLD, 4 * _LARGE)
