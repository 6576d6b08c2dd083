"""Kills the other end of a window link at line after line, and checks what that does to this process."""

import itertools
import json
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import torch

from baton.common.transfer import torch_link
from benchmarks.harness.cluster import ROOT, wait_for
from tests.support import doomed
from tests.support.post import shard


def kill_at_every_line(role, device, windows_are, monkeypatch, stride=1):
    """`role` is that of the process that dies. Returns how many did, before one ran to its end."""
    monkeypatch.setattr(torch_link, "WATCH_SECONDS", 0.005)
    arrived, wrong, process = [], [], psutil.Process()

    def deliver(message, payload):
        arrived.append(message)
        if not torch.equal(payload, doomed.payload(message.attempt, message.request, device)):
            wrong.append(message)
        if message.request == doomed.PAYLOADS - 1:
            survivor._inner.send(wait_for(lambda: peers.get(message.attempt), "its address"), doomed.RECEIVED_ALL)

    peers = {}
    command = [sys.executable, "-m", doomed.__name__, windows_are]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, cwd=ROOT, **pipes) as parent,
        closing(doomed.open_mailbox("survivor", deliver, device)) as survivor,
    ):
        descriptors = None
        for life, line in enumerate(itertools.count(1, stride)):
            order = {"role": role, "survivor": survivor.address, "life": life, "line": line, "device": str(device)}
            print(json.dumps(order), file=parent.stdin, flush=True)
            peers[life] = shard("doomed", parent.stdout.readline().strip())
            if role == "receiver":
                doomed.send_payloads(survivor, peers[life], life, device)
            status = int(parent.stdout.readline())
            assert status in (0, -signal.SIGKILL) and not wrong, f"at line {line}"
            _wait_until_freed()  # with no word from anyone
            survivor.keep_links([])
            survivor.close_link(peers[life])
            descriptors = descriptors or process.num_fds()
            if status == 0:
                break
        assert process.num_fds() < descriptors + 8  # ZeroMQ closes its sockets a little later
    assert role == "receiver" or [each.request for each in arrived if each.attempt == life] == [0, 1]
    return life


def _wait_until_freed():
    wait_for(lambda: not doomed.windows_held(), "the survivor to let go of the window")
