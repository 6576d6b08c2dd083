"""Every transport on real sockets, with a peer in another process that is stopped and reads nothing."""

import json
import signal
import subprocess
import sys
import time
import weakref
from contextlib import closing
from queue import SimpleQueue

import numpy
import psutil
import pytest
import torch

from baton.common.messages import Envelope, Prepared, TensorMeta
from baton.common.transfer.credentials import Credentials
from baton.common.transfer.torch_mailbox import TorchMailbox
from baton.common.transfer.zmq_mailbox import ZmqMailbox
from benchmarks.harness.cluster import ROOT, wait_for
from tests.support.post import shard

TRANSPORTS = ("zmq", "torch", "ipc")
PATIENCE = 60
PAYLOAD_FLOATS = 4 << 20  # 16 MiB, more than the kernel buffers


def open_mailbox(transport, name, deliver):
    def zmq_mailbox(deliver):
        return ZmqMailbox(deliver, "127.0.0.1", Credentials("secret"))

    if transport == "zmq":
        return zmq_mailbox(deliver)
    # No test may pass because a link timed out.
    place = {"host": "127.0.0.1", "device": torch.device("cpu"), "timeout": 10 * PATIENCE}
    return TorchMailbox(zmq_mailbox, deliver, name=name, window_bytes=1 << 20 if transport == "ipc" else 0, **place)


def serve_as_peer():
    """Prints its addresses, and then the `request` of every message."""
    boxes = {each: open_mailbox(each, "peer", lambda got, _: print(got.request, flush=True)) for each in TRANSPORTS}
    addresses = {transport: box.address for transport, box in boxes.items()}
    print(json.dumps(addresses | {"store": boxes["torch"]._settings.transport.address}), flush=True)
    sys.stdin.read()


class Peer:
    def __init__(self, process):
        self.process = process
        self.addresses = json.loads(process.stdout.readline())

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED, "the peer to stop")

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def heard_until(self, last):
        return [int(line) for line in iter(self.process.stdout.readline, f"{last}\n")]


@pytest.fixture(scope="module")
def peer():
    command = [sys.executable, "-c", f"from {__name__} import serve_as_peer; serve_as_peer()"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Peer(process)
        finally:
            process.kill()


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def sender(transport, peer):
    with closing(open_mailbox(transport, "sender", None)) as sender:
        yield sender
        peer.thaw()


def send_large(sender, to, request):
    """Returns a weak reference to the owner of the payload's memory, which lives as long as any view of it."""
    array = numpy.zeros(PAYLOAD_FLOATS, dtype="float32")
    sender.send(to, Prepared(request, 1), torch.from_numpy(array))
    return weakref.ref(array)


@pytest.mark.parametrize("connected", [False, True])
def test_closing_a_link_frees_its_payloads_at_once_and_the_next_link_works(transport, sender, peer, connected):
    to = shard("peer", peer.addresses[transport])
    if connected:
        sender.send(to, Prepared(1, 1), torch.ones(4))
        peer.heard_until(1)
    peer.freeze()
    memory = [send_large(sender, to, request) for request in (2, 3, 4)]
    sender.send(to, Prepared(5, 1))
    time.sleep(0.2)  # for the first payload to get as far as it can
    sender.close_link(shard("peer", "an address of another epoch"))
    assert all(each() is not None for each in memory)

    sender.close_link(to)
    assert [each() is None for each in memory] == [True] * 3

    peer.thaw()
    send_large(sender, to, 6)
    assert peer.heard_until(6) == []


def test_a_frozen_peer_delays_nobody_else_and_loses_no_control_message(transport, sender, peer):
    frozen = shard("peer", peer.addresses[transport])
    received = SimpleQueue()
    with closing(open_mailbox(transport, "other", lambda message, _: received.put(message.request))) as other:
        peer.freeze()
        send_large(sender, frozen, 0)
        for request in range(1, 3000):  # beyond ZeroMQ's default queue
            sender.send(frozen, Prepared(request, 1))
        send_large(sender, shard("other", other.address), 1)
        sender.send(shard("other", other.address), Prepared(2, 1))
        assert [received.get(timeout=PATIENCE) for _ in range(2)] == [1, 2]
    peer.thaw()
    assert peer.heard_until(2999) == list(range(2999))


def test_a_sender_that_froze_after_announcing_a_payload_holds_up_no_other_sender(peer):
    received = SimpleQueue()
    with (
        closing(open_mailbox("torch", "receiver", lambda message, _: received.put(message.request))) as receiver,
        closing(open_mailbox("torch", "other", None)) as other,
    ):
        to = shard("receiver", receiver.address)
        peer.freeze()
        tensor_meta = TensorMeta(*peer.addresses["store"], "group", "float32", (4,))
        other._inner.send(to, Envelope("peer", peer.addresses["torch"], Prepared(1, 1), tensor_meta))
        other.send(to, Prepared(2, 1), torch.ones(4))
        assert received.get(timeout=PATIENCE) == 2
        peer.thaw()
