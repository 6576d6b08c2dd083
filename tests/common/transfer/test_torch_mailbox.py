import gc
import itertools
import queue
import threading
import time
import weakref
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch._C._distributed_c10d import ErrorType

from baton.common.messages import Prepared, Relay, Step
from baton.common.transfer import torch_link
from baton.common.transfer.communicator import Communicator
from baton.common.transfer.torch_link import LOST
from baton.common.transfer.torch_mailbox import TorchMailbox
from tests.support.post import Post, piece, shard

PATIENCE = 60
SHORT = 2  # the timeout of tests that wait one out


class Peer:
    def __init__(self, post, name, timeout, window_bytes):
        self.received = queue.SimpleQueue()
        self.mailbox = TorchMailbox(
            post.open,
            lambda message, payload: self.received.put((message, payload)),
            name=name,
            host="127.0.0.1",
            device=torch.device("cpu"),
            timeout=timeout,
            window_bytes=window_bytes,
        )
        self.inner = post.boxes[self.mailbox.address]
        self.shard = shard(name, self.mailbox.address)

    def send(self, to, message, payload=None):
        self.mailbox.send(to.shard, message, payload)

    def take(self):
        return self.received.get(timeout=PATIENCE)

    def reaches(self, other, number=99):
        self.send(other, piece(number), torch.full((3,), number))
        message, payload = other.take()
        return message == piece(number) and payload.tolist() == [number] * 3


only_over_gloo = pytest.mark.parametrize("window_bytes", [0])


@pytest.fixture(params=[0, 1 << 16], ids=["gloo", "windows"])
def window_bytes(request):
    return request.param


@pytest.fixture
def start(window_bytes):
    post, peers = Post(), []

    def start(name, timeout=PATIENCE):
        peers.append(Peer(post, name, timeout, window_bytes))
        return peers[-1]

    yield start
    for peer in peers:
        peer.mailbox.close()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def breaks(caplog):
    return sum("broke" in record.message for record in caplog.records)


def test_messages_with_and_without_payloads_keep_their_order(start):
    a, b = start("a"), start("b")
    shapes = [None, (2, 2, 700, 4, 64), None, None, (0, 8), (1,), (5, 3), None, ()] * 3
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.uint8]
    sent = [None if shape is None else torch.randn(shape).to(dtypes[i % len(dtypes)]) for i, shape in enumerate(shapes)]
    sent.append(torch.randn(4, 6).t())
    for number, payload in enumerate(sent):
        a.send(b, piece(number), payload)
    for number, expected in enumerate(sent):
        message, payload = b.take()
        assert message == piece(number)
        torch.testing.assert_close(payload, expected, rtol=0, atol=0)


def test_links_run_in_both_directions_and_from_several_senders_at_once(start):
    peers = [start(name) for name in "abc"]
    for number in range(10):
        for index, peer in enumerate(peers):
            for other in set(peers) - {peer}:
                peer.send(other, Prepared(index, number), torch.full((100_000,), index * 10 + number))
    for peer in peers:
        numbers = {}
        for _ in range(20):
            message, payload = peer.take()
            assert (payload == message.request * 10 + message.attempt).all()
            numbers.setdefault(message.request, []).append(message.attempt)
        assert list(numbers.values()) == [list(range(10))] * 2


def test_an_idle_link_neither_times_out_nor_keeps_its_last_payload(start, caplog):
    a, b = start("a", SHORT), start("b", SHORT)
    payload = torch.ones(4)
    a.send(b, piece(0), payload)
    held = [weakref.ref(payload), weakref.ref(b.take()[1])]
    del payload
    time.sleep(SHORT + 0.3)
    assert [reference() for reference in held] == [None, None]
    assert a.reaches(b)
    assert not breaks(caplog)


@pytest.mark.parametrize("connected", [False, True])
def test_a_frozen_peer_breaks_only_its_link_which_is_rebuilt_once_it_wakes(start, caplog, connected):
    a, b, c = start("a", SHORT), start("b"), start("c")
    assert not connected or a.reaches(b)
    b.inner.awake.clear()
    a.send(b, Relay(Step(1)), torch.ones(4))
    a.send(b, piece(2), torch.ones(4))
    a.send(b, Prepared(3, 1))
    a.send(b, Relay(Step(4)), torch.ones(4))
    assert a.reaches(c)
    eventually(lambda: b.inner.messages.qsize() == 2)
    assert breaks(caplog) == 1  # those behind the first did not wait out a timeout each
    b.inner.awake.set()
    assert [b.take() for _ in range(3)] == [
        (Relay(Step(1), LOST), None),
        (Prepared(3, 1), None),
        (Relay(Step(4), LOST), None),
    ]
    assert a.reaches(b)


def test_a_receiver_with_no_room_for_a_payload_loses_only_that_one(start, caplog, monkeypatch):
    a, b = start("a"), start("b")
    assert a.reaches(b)

    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("full")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", full)
        a.send(b, Relay(Step(1)), torch.ones(4))
        assert b.take() == (Relay(Step(1), LOST), None)
    eventually(lambda: breaks(caplog) == 2)
    assert a.reaches(b)


def test_a_replacement_does_not_wait_for_the_peer_that_it_replaces(start, caplog):
    a, old = start("a", SHORT * 2), start("b")
    assert a.reaches(old)
    old.inner.awake.clear()
    a.send(old, piece(1), torch.ones(4))
    a.send(old, piece(2), torch.ones(4))
    assert a.reaches(start("b"))
    assert not breaks(caplog)


def test_replaced_peers_leave_no_thread_or_descriptor_behind(start):
    process, stays = psutil.Process(), start("stays")

    def come_and_go():
        peer = start("goes")
        assert stays.reaches(peer)
        assert peer.reaches(stays)
        peer.mailbox.close()
        stays.send(peer, piece(0), torch.ones(4))

    def usage():
        gc.collect()
        return process.num_threads(), process.num_fds(), threading.active_count()

    come_and_go()
    before = usage()
    for _ in range(6):
        come_and_go()
    eventually(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))


def test_a_full_link_drops_payloads_instead_of_growing_and_still_takes_control_messages(start, caplog, monkeypatch):
    monkeypatch.setattr(torch_link, "MAX_QUEUED", 4)
    a, b = start("a"), start("b")
    assert a.reaches(b)
    b.inner.awake.clear()
    for number in range(20):
        a.send(b, piece(number), torch.ones(4))
    dropped = sum("is full" in record.message for record in caplog.records)
    assert dropped in (15, 16)  # the link's thread may have taken the first
    a.send(b, Prepared(1, 1))
    b.inner.awake.set()
    for _ in range(20 - dropped):
        b.take()
    assert b.take() == (Prepared(1, 1), None)
    assert a.reaches(b)


@only_over_gloo
def test_nothing_listens_beyond_the_given_host(start):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    before = listening()
    assert start("a").reaches(start("b"))
    assert {address.ip for address in listening() - before} == {"127.0.0.1"}


def test_a_closed_mailbox_sends_nothing(start):
    a, b, c = start("a"), start("b"), start("c")
    a.mailbox.close()
    a.send(b, piece(0), torch.ones(4))
    a.send(b, Prepared(0, 0))
    assert c.reaches(b)


def test_only_the_links_of_peers_that_are_gone_are_closed(start):
    def link_threads():
        return sorted(each.name for each in threading.enumerate() if each.name.startswith("baton-link-peer-"))

    own, stays, goes = start("own"), start("peer-stays"), start("peer-goes")
    assert all(own.reaches(peer) and peer.reaches(own) for peer in (stays, goes))
    own.mailbox.keep_links([stays.shard])
    assert link_threads() == ["baton-link-peer-stays"] * 2  # at once, since a build comes next
    assert own.reaches(stays) and stays.reaches(own)


@only_over_gloo
def test_no_two_threads_of_a_mailbox_are_inside_its_groups_at_once(start, monkeypatch):
    """All six links are built at the same moment, which would also deadlock if the ends locked in any order."""
    inside, most = Counter(), Counter()

    def watched(lock, call):
        def run(*args):
            inside[lock] += 1
            most[lock] = max(most[lock], inside[lock])
            time.sleep(0.005)
            try:
                return call(*args)
            finally:
                inside[lock] -= 1

        return run

    def gloo(communicator, *args, build=Communicator._gloo):
        group = watched(communicator._lock, build)(communicator, *args)
        send, recv = watched(communicator._lock, group.send), watched(communicator._lock, group.recv)
        return SimpleNamespace(send=send, recv=recv, abort=group.abort)

    monkeypatch.setattr(Communicator, "_gloo", gloo)
    peers = [start(name) for name in "abc"]
    for _, (sender, receiver) in itertools.product(range(3), itertools.permutations(peers, 2)):
        sender.send(receiver, piece(0), torch.ones(4))
    assert all(peer.take()[1] is not None for peer in peers * 6)
    assert list(most.values()) == [1, 1, 1]


@pytest.mark.parametrize(
    ("interrupted", "reported", "error"),
    [(True, "SUCCESS", "interrupted"), (False, "SUCCESS", "in time"), (False, "COMM_ERROR", "reports COMM_ERROR")],
)
def test_the_wait_for_a_gpu_transfer_ends_on_an_interrupt_a_timeout_or_nccls_error(interrupted, reported, error):
    communicator = Communicator.__new__(Communicator)  # with no NCCL behind it
    communicator._backend = SimpleNamespace(get_error=lambda: getattr(ErrorType, reported))
    communicator._device, communicator._timeout = torch.device("cuda"), timedelta(seconds=0.05)
    communicator._interrupted = threading.Event()
    if interrupted:
        communicator.interrupt()
    with pytest.raises(OSError, match=error):
        communicator._poll(SimpleNamespace(query=lambda: False))
