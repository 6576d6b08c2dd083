import signal
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, signal, time
from baton.deploy.cluster.deadman import be_watched

async def main():
    watched = asyncio.create_task(be_watched(seconds=1, period=0.05))
    await asyncio.sleep(1.5)
    print("outlived the timeout", flush=True)
    {}

asyncio.run(main())
"""


@pytest.mark.parametrize("freeze", ["time.sleep(60)", "os.kill(os.getpid(), signal.SIGSTOP)"])
def test_a_process_is_killed_only_once_its_event_loop_stands_still(freeze):
    ended = subprocess.run([sys.executable, "-c", PROGRAM.format(freeze)], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (-signal.SIGKILL, "outlived the timeout\n")
    assert "has been frozen" in ended.stderr
