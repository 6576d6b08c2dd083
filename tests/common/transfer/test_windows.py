"""Links between processes on one device, with a GPU's driver calls on a pretended driver.

What all transports have in common is in `test_torch_mailbox.py` and `test_frozen_peer.py`.
"""

import os
import queue
from contextlib import ExitStack, closing

import pytest
import torch

from baton.common.transfer import windows
from baton.common.transfer.torch_mailbox import TorchMailbox
from benchmarks.harness.cluster import wait_for
from tests.gpu.pretend_driver import PretendedDriver
from tests.support.doomed import WINDOW_BYTES, windows_held
from tests.support.kills import kill_at_every_line
from tests.support.post import Post, piece, shard

CPU = torch.device("cpu")
SETUP_CALLS = ["Create", "ExportToShareableHandle", "ImportFromShareableHandle", "AddressReserve", "Map", "SetAccess"]


@pytest.fixture
def driver(monkeypatch):
    driver = PretendedDriver(monkeypatch)
    driver.take_cpu_links()
    yield driver
    assert (driver.held, windows_held()) == (0, 0)


class Pair:
    def __init__(self, stack, sizes):
        post, self.received = Post(), queue.SimpleQueue()
        place = {"host": "127.0.0.1", "device": CPU, "timeout": 600}
        self.sender, self.receiver = (
            stack.enter_context(closing(TorchMailbox(post.open, self._take, name=name, window_bytes=size, **place)))
            for name, size in zip("ab", sizes, strict=True)
        )
        self.to = shard("b", self.receiver.address)

    def _take(self, _, payload):
        self.received.put(payload)

    def link_error(self):
        return wait_for(lambda: self.sender.try_link(self.to, 0.05), "the link's test").error

    def carries(self, payload):
        self.sender.send(self.to, piece(0), payload)
        return torch.equal(self.received.get(timeout=60), payload)


@pytest.fixture
def connect(driver):
    with ExitStack() as stack:
        yield lambda sizes=(WINDOW_BYTES, WINDOW_BYTES): Pair(stack, sizes)


def test_payloads_of_any_size_pass_through_one_window(driver, connect):
    pair = connect()
    for nbytes in (1, WINDOW_BYTES - 1, WINDOW_BYTES, WINDOW_BYTES + 1, 3 * WINDOW_BYTES):
        assert pair.carries(torch.randint(256, (nbytes,), dtype=torch.uint8))
        assert driver.held == 2 * 3  # at each end: a handle, its addresses and their mapping


@pytest.mark.parametrize("function", [*(f"cuMem{each}" for each in SETUP_CALLS), "cuMemcpyDtoDAsync_v2"])
def test_a_call_that_the_driver_refuses_fails_the_links_test_and_leaves_nothing(driver, connect, caplog, function):
    pair = connect()
    driver.refuse(function)
    assert pair.link_error()
    pair.sender.give_up_link(pair.to)
    wait_for(lambda: not (driver.held or windows_held()), "both ends to let go")
    assert f"{function} failed with CUDA_ERROR_NOT_SUPPORTED" in caplog.text
    pair.sender._inner.takes_payloads = True
    assert pair.carries(torch.ones(4))


def test_containers_that_cannot_see_each_others_sockets_fail_the_test_at_once(connect, monkeypatch):
    names = iter(["\0baton-test-one", "\0baton-test-other"])
    monkeypatch.setattr(windows, "_socket_name", lambda group: next(names) + group)
    assert "another network namespace" in connect().link_error()


def test_no_window_passes_between_two_users(driver, connect, monkeypatch):
    another = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: another)
    driver.refuse("cuMemCreate")  # or this would be the error
    assert connect().link_error() == "the sender runs as another user"


def test_ends_that_disagree_on_the_size_of_the_window_carry_nothing(connect):
    assert connect((2 * WINDOW_BYTES, WINDOW_BYTES)).link_error()


@pytest.mark.slow
@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_a_peer_that_is_killed_at_any_line_leaves_no_window_and_no_wrong_bit(driver, monkeypatch, request, role):
    stride = 1 if request.config.option.every_kill else 3
    assert kill_at_every_line(role, CPU, "pretended", monkeypatch, stride) > 100 // stride
