"""Processes with one end of a window link, which are killed at a chosen line of the link's code.

Run as a module, it reads one order a line and forks a process for each, so that torch is imported only once.
"""

import itertools
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

from baton.common.messages import Prepared
from baton.common.transfer import cuda_driver, windows
from baton.common.transfer.credentials import Credentials
from baton.common.transfer.torch_mailbox import TorchMailbox
from baton.common.transfer.zmq_mailbox import ZmqMailbox
from tests.support.post import shard

WINDOW_BYTES = 2 << 20
PAYLOADS = 2
HOST = "127.0.0.1"
RECEIVED_ALL = Prepared(PAYLOADS, 0)


def open_mailbox(name, deliver, device):
    def zmq_mailbox(deliver):
        return ZmqMailbox(deliver, HOST, Credentials("secret"))

    # No test may pass because a link timed out.
    return TorchMailbox(
        zmq_mailbox, deliver, name=name, host=HOST, device=device, timeout=600, window_bytes=WINDOW_BYTES
    )


def payload(life, number, device):
    """Two parts, neither of which is like any other."""
    first = (life * PAYLOADS + number) << 20
    return torch.arange(first, first + WINDOW_BYTES // 4 + 9, dtype=torch.int32, device=device)


def send_payloads(mailbox, to, life, device):
    for number in range(PAYLOADS):
        mailbox.send(to, Prepared(number, life), payload(life, number, device))


def windows_held():
    """This process's descriptors and mappings of windows that are in host memory."""
    paths = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
    return sum("baton-window" in line for line in (*paths, *Path("/proc/self/maps").read_text().splitlines()))


def _die_at(line):
    lines, files = itertools.count(1), {windows.__file__, cuda_driver.__file__}
    waits = {"_await", "_has_news"}  # which run more lines the longer they wait

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files or frame.f_code.co_name in waits:
            return None
        if event == "line" and next(lines) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    threading.settrace(trace)


def _live(role, survivor, life, line, device):
    """It ends with status 0 if it is never killed, and all has arrived intact."""
    device, to = torch.device(device), shard("survivor", survivor)

    def deliver(message, received):
        if received is not None and not torch.equal(received, payload(life, message.request, device)):
            os._exit(1)
        if message == RECEIVED_ALL or message.request == PAYLOADS - 1:
            os._exit(0)

    _die_at(line)
    mailbox = open_mailbox("doomed", deliver, device)
    print(mailbox.address, flush=True)
    if role == "sender":
        send_payloads(mailbox, to, life, device)
    signal.alarm(120)
    threading.Event().wait()


def _serve(windows_are):
    torch.set_num_threads(1)
    if windows_are == "pretended":
        from tests.gpu.pretend_driver import PretendedDriver

        PretendedDriver(pytest.MonkeyPatch()).take_cpu_links()
    for order in sys.stdin:
        if not (child := os.fork()):
            _live(**json.loads(order))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
