"""Kills a process whose event loop has stood still, so that Ray starts another. Ray can only ask a process to exit.

The process runs `be_watched`, which starts this file as a script and writes to it once a second.
"""

import asyncio
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

_LEAST_SECONDS = 20.0  # whatever the stages' timeout is, since an import on a busy host can hold a loop up


def frozen_after(watchdog_timeout: float) -> float:
    """Seconds of silence after which a supervisor is replaced."""
    return max(watchdog_timeout, _LEAST_SECONDS)


async def be_watched(seconds: float, period: float = 1.0) -> None:
    """Until it is cancelled."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(seconds), str(period)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as watcher:
        assert watcher.stdin
        os.set_blocking(watcher.stdin.fileno(), False)
        while True:
            with suppress(BrokenPipeError):
                watcher.stdin.write(b".")
            await asyncio.sleep(period)


def watch(parent: int, seconds: float, period: float) -> None:
    """Time is counted in periods of this loop, so a host that was paused as a whole blames nobody."""
    silence = 0.0
    while silence < seconds:
        if not select.select([sys.stdin], [], [], period)[0]:
            silence += period
        elif os.read(sys.stdin.fileno(), 4096):
            silence = 0.0
        else:
            return
    if os.getppid() == parent:
        with suppress(OSError):
            print(f"Killing process {parent}, which has been frozen for {silence:.0f} s.", file=sys.stderr, flush=True)
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
