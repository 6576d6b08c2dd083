"""A CUDA stream for each end of a link, which nothing else uses.

torch deals its streams round a pool of 32, and NCCL's groups, graph capture and `Payloads` all draw from it. A link
that waits for its peer would hold up whatever had drawn the same one. So a link's stream comes from the driver.

Below that, the card maps streams onto at most 32 hardware queues, which no program can choose.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from baton.common.transfer.cuda_driver import create_stream

_ABOVE_COMPUTE = -1  # a priority

# torch's allocator remembers the stream of each block, so a stream is never destroyed. It serves the next link.
_idle: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)  # by GPU
_taking = threading.Lock()


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """This thread's work on that device goes to it. On a CPU there is nothing to do."""
    if device.type != "cuda":
        yield
        return
    stream = _take(device)
    torch.cuda.set_stream(stream)
    yield
    if stream.query():  # or else a transfer is stuck in it
        _idle[device.index].append(stream)


def _take(device: torch.device) -> torch.cuda.Stream:
    with _taking:
        if _idle[device.index]:
            return _idle[device.index].pop()
    return torch.cuda.ExternalStream(create_stream(device.index, _ABOVE_COMPUTE), device)  # type: ignore[no-untyped-call]
