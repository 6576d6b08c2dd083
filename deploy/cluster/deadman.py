"""Tells a frozen supervisor from one that is busy or waits for Ray's head, and kills it so that Ray starts another.

Ray can only ask a process to exit. So the process runs `be_watched`, which starts this file as a script and writes to
it twice a second. As a script, it has only the standard library.
"""

import asyncio
import os
import select
import signal
import subprocess
import sys
from contextlib import closing, suppress
from enum import Enum, auto
from pathlib import Path

_LEAST_SECONDS = 20.0  # however short the stages' timeout is
_PROBE_SECONDS = 2.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"  # with empty settings


class Head(Enum):
    ANSWERS = auto()
    SILENT = auto()  # its host takes connections for it
    GONE = auto()


async def probe(address: str) -> Head:
    """The head is a gRPC server, so it answers a greeting even without Ray's token."""
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    except OSError:
        return Head.GONE
    with closing(writer):
        try:
            writer.write(_HTTP2_GREETING)
            async with asyncio.timeout(_PROBE_SECONDS):
                await reader.read(1)
        except TimeoutError:
            return Head.SILENT
        except OSError:  # as from a head that wants TLS
            pass
    return Head.ANSWERS


def is_busy(pid: int) -> bool:
    """Whether any of its threads runs, or waits for a core or a disk. The event loop may wait for that one's lock."""
    with suppress(OSError):  # it has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                after_its_name = (thread / "stat").read_bytes().rpartition(b") ")[2]
                if after_its_name.startswith((b"R", b"D")):
                    return True
    return False


def frozen_after(watchdog_timeout: float) -> float:
    """Seconds of silence after which a supervisor is replaced."""
    return max(watchdog_timeout, _LEAST_SECONDS)


async def be_watched(head_address: str, seconds: float, period: float = 1.0) -> None:
    """Until it is cancelled."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), head_address, str(seconds), str(period)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as watcher:
        assert watcher.stdin
        os.set_blocking(watcher.stdin.fileno(), False)
        while True:
            with suppress(BrokenPipeError):
                watcher.stdin.write(b".")
            await asyncio.sleep(period / 2)


def watch(parent: int, head_address: str, seconds: float, period: float) -> None:
    """Time is counted in periods of this loop, so a host that was paused as a whole blames nobody."""
    silence = 0.0
    while silence < seconds:
        if select.select([sys.stdin], [], [], period)[0]:
            if not os.read(sys.stdin.fileno(), 4096):
                return
            silence = 0.0
        elif asyncio.run(probe(head_address)) is not Head.ANSWERS:
            silence = 0.0
        elif not is_busy(parent):
            silence += period
    if os.getppid() == parent:
        with suppress(OSError):
            print(f"Killing process {parent}, which has been frozen for {silence:.0f} s.", file=sys.stderr, flush=True)
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    watch(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), float(sys.argv[4]))
