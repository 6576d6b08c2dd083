"""When a router's process collects garbage."""

import asyncio
import gc
from typing import NoReturn

import psutil

_GROWTH = 1.25  # of resident memory, from one full collection to the next
_LEAST_GROWTH = 2**26  # bytes; several hundred streams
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
            resident = process.memory_info().rss
            limit = max(resident * _GROWTH, resident + _LEAST_GROWTH)
            while process.memory_info().rss < limit:
                await asyncio.sleep(_CHECK_SECONDS)
            gc.collect()
    finally:
        gc.set_threshold(youngest, middle, oldest)
