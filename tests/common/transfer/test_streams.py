"""Who runs in which CUDA stream, on a pretended GPU whose streams are dealt as torch deals them."""

import itertools
import queue
import threading
import uuid
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from baton.common.transfer import cuda_driver, streams, torch_link
from baton.common.transfer.torch_mailbox import TorchMailbox
from benchmarks.harness.cluster import wait_for
from tests.gpu.pretend_driver import PretendedDriver
from tests.support.post import Post, piece, shard

pretend = pytest.importorskip("tests.gpu.pretend")

LINKS = 34
POOL = 32
DEFAULT = 0


class Stream:
    def __init__(self, handle):
        self.cuda_stream = handle

    def query(self):
        return True

    def record_event(self):
        return SimpleNamespace(query=self.query, synchronize=self.query)


class Streams:
    """The step, uploads, tiers, graph capture and TP's sums have only the default stream and the two pools."""

    def __init__(self, monkeypatch):
        self.used = defaultdict(set)  # by each link's thread
        self._own = threading.local()
        self._turns = defaultdict(lambda: itertools.cycle(range(POOL)))
        self.wires = {}
        self.pooled = {1 + turn for turn in range(2 * POOL)}
        calls = {
            "Stream": self.from_pool,
            "ExternalStream": lambda handle, device: Stream(handle),
            "set_stream": lambda stream: setattr(self._own, "stream", stream),
            "current_stream": self.current,
            "default_stream": lambda device: Stream(DEFAULT),
        }
        for name, call in calls.items():
            monkeypatch.setattr(torch.cuda, name, call)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        nccl = partial(Nccl, self)
        nccl.Options = lambda **_: SimpleNamespace(config=SimpleNamespace())
        monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl, raising=False)

    def from_pool(self, device=None, priority=0):
        return Stream(1 + next(self._turns[priority]) + POOL * (priority < 0))

    def current(self, device=None):
        return getattr(self._own, "stream", Stream(DEFAULT))

    def note(self, handle):
        self.used[threading.current_thread()].add(handle)


class Nccl:
    """As torch's group: it draws a stream from a pool, and leaves that only for a collective that is not `asyncOp`."""

    def __init__(self, cuda, store, rank, size, options):
        self._cuda, self._rank = cuda, rank
        self._stream = cuda.from_pool(priority=-1)
        self._wire = cuda.wires.setdefault(store.compare_set("wire", "", uuid.uuid4().hex), queue.SimpleQueue())

    def broadcast(self, tensors, options):
        self._cuda.note((self._stream if options.asyncOp else self._cuda.current()).cuda_stream)
        if self._rank == options.rootRank:
            self._wire.put(tensors[0].clone())
        else:
            tensors[0].copy_(self._wire.get(timeout=60))

    def abort(self):
        pass


@pytest.fixture
def driver(monkeypatch):
    return PretendedDriver(monkeypatch)


@pytest.fixture
def cuda(driver, monkeypatch):
    with pretend.PretendedGpu(monkeypatch) as gpu:
        cuda = Streams(monkeypatch)

        def run_on_the_gpu(link, run=torch_link.LinkEnd._run):
            with gpu:  # a mode holds only for its own thread
                run(link)

        def copy(*arguments, copy=cuda_driver.copy):
            cuda.note(arguments[-1])
            copy(*arguments)

        monkeypatch.setattr(torch_link.LinkEnd, "_run", run_on_the_gpu)
        monkeypatch.setattr(cuda_driver, "copy", copy)
        monkeypatch.setattr(streams, "_idle", defaultdict(list))
        yield cuda


def open_mailbox(stack, post, name, gpu, received, window_bytes=0):
    place = {"host": "127.0.0.1", "device": torch.device("cuda", gpu), "timeout": 60, "window_bytes": window_bytes}
    return stack.enter_context(closing(TorchMailbox(post.open, lambda _, got: received.put(got), name=name, **place)))


@pytest.mark.parametrize("window_bytes", [pytest.param(0, marks=pytest.mark.slow), 2 << 20], ids=["nccl", "windows"])
def test_more_links_than_torch_has_streams_each_have_their_own_and_leave_it_to_the_next(cuda, window_bytes):
    post, received = Post(), queue.SimpleQueue()
    with ExitStack() as stack:
        receiver = open_mailbox(stack, post, "decode", 0, received, window_bytes)
        senders = [open_mailbox(stack, post, str(number), 1, received, window_bytes) for number in range(LINKS)]

        def streams_of_new_links():
            for number, sender in enumerate(senders):
                sender.send(shard("decode", receiver.address), piece(0), torch.full((3,), number, device="cuda"))
                assert received.get(timeout=60).tolist() == [number] * 3
            for mailbox in (*senders, receiver):
                mailbox.keep_links([])
            used = [handle for of_a_link in cuda.used.values() for handle in of_a_link]
            cuda.used.clear()
            return used

        first, second = streams_of_new_links(), streams_of_new_links()
    assert len(set(first)) == len(first) == 2 * LINKS
    assert set(first).isdisjoint({DEFAULT, *cuda.pooled})
    assert sorted(second) == sorted(first)


def test_a_stream_in_which_a_transfer_is_stuck_serves_no_other_link(cuda):
    with streams.own_stream(pretend.GPU):
        stuck = cuda.current()
        stuck.query = lambda: False
    with streams.own_stream(pretend.GPU):
        assert cuda.current().cuda_stream != stuck.cuda_stream


def test_a_link_that_gets_no_stream_fails_its_test_with_the_cause(cuda, driver):
    driver.refuse("cuStreamCreateWithPriority")
    with ExitStack() as stack:
        sender = open_mailbox(stack, Post(), "prefill", 0, None)
        result = wait_for(lambda: sender.try_link(shard("decode", "nowhere"), 0.01), "the link's test")
    assert result.error == "cuStreamCreateWithPriority failed with CUDA_ERROR_NOT_SUPPORTED"
