"""When a router's process collects garbage."""

import asyncio
import gc
import sys
from typing import NoReturn

import psutil

_GROWTH = 1.25  # of memory, from one full collection to the next
_LEAST_BYTES = 2**26  # of growth; several hundred streams
_LEAST_BLOCKS = 2**20  # about as much, in small objects
_CHECK_SECONDS = 1.0
_NEVER = 2**31 - 1


async def collect_as_memory_grows() -> NoReturn:
    """Run this once the server is ready. It changes the collector of the whole process.

    A full collection stops every stream, for 0.1 ms for each that is open. Python makes one whenever enough objects
    have grown old, as those of every request do, yet nearly all of them are freed without it. Young ones go on as ever.
    """
    process = psutil.Process()
    youngest, middle, oldest = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(youngest, middle, _NEVER)
    try:
        while True:
            most_bytes = _grown(process.memory_info().rss, _LEAST_BYTES)
            # Freed objects mostly stay resident. By bytes alone, each round's garbage would raise the next limit.
            most_blocks = _grown(sys.getallocatedblocks(), _LEAST_BLOCKS)
            while process.memory_info().rss < most_bytes and sys.getallocatedblocks() < most_blocks:
                await asyncio.sleep(_CHECK_SECONDS)
            gc.collect()
    finally:
        gc.set_threshold(youngest, middle, oldest)


def _grown(size: int, least_growth: int) -> float:
    return max(size * _GROWTH, size + least_growth)
