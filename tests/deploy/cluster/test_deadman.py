import asyncio
import signal
import socket
import subprocess
import sys

import grpc
import pytest

from baton.deploy.cluster import deadman
from baton.deploy.cluster.deadman import Head, probe

PROGRAM = """
import asyncio, os, signal, sys, time
from baton.deploy.cluster.deadman import be_watched

def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass

async def main():
    watched = asyncio.create_task(be_watched(sys.argv[1], seconds=0.3, period=0.05))
    await asyncio.sleep(1)
    print("outlived the timeout", flush=True)
    {}

asyncio.run(main())
"""


def run_watched(line, *, head_answers=True):
    async def run():
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as answering:
            with socket.create_server(("127.0.0.1", 0)) as stalled:
                port = (answering.sockets[0] if head_answers else stalled).getsockname()[1]
                command = [sys.executable, "-c", PROGRAM.format(line), f"127.0.0.1:{port}"]
                return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)

    return asyncio.run(run())


@pytest.mark.parametrize("freeze", ["time.sleep(60)", "os.kill(os.getpid(), signal.SIGSTOP)"])
def test_a_process_is_killed_only_once_its_event_loop_stands_still(freeze):
    ended = run_watched(freeze)
    assert (ended.returncode, ended.stdout) == (-signal.SIGKILL, "outlived the timeout\n")
    assert "has been frozen" in ended.stderr


def test_a_process_that_is_busy_is_left_alone():
    assert run_watched("compute(1.5)").returncode == 0


def test_a_process_that_may_be_waiting_for_a_stalled_head_is_left_alone():
    assert run_watched("time.sleep(1.5)", head_answers=False).returncode == 0


def test_a_head_that_answers_one_that_stalls_and_one_that_is_gone_are_told_apart(monkeypatch):
    async def look():
        server = grpc.aio.server()
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        assert await probe(f"127.0.0.1:{port}") is Head.ANSWERS
        await server.stop(0)
        monkeypatch.setattr(deadman, "_PROBE_SECONDS", 0.5)
        with socket.create_server(("127.0.0.1", 0)) as stalled, socket.socket() as gone:
            gone.bind(("127.0.0.1", 0))
            assert await probe(f"127.0.0.1:{stalled.getsockname()[1]}") is Head.SILENT
            assert await probe(f"127.0.0.1:{gone.getsockname()[1]}") is Head.GONE

    asyncio.run(look())
