"""Payloads between two GPUs over NCCL, within one GPU and out of it. Without any, a CPU runs the same tests."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.common.stage.payloads import ROW_WORDS, SLICE_ROWS, Payloads
from baton.common.transfer.carrier import RECEIVER, SENDER
from baton.common.transfer.communicator import Communicator, GroupTransport
from baton.common.transfer.nccl import DeviceLock
from baton.common.transfer.streams import own_stream
from baton.common.transfer.torch_mailbox import TorchMailbox
from benchmarks.harness.cluster import wait_for
from tests.support.post import Post, piece, shard

pytestmark = pytest.mark.gpu

HOST = "127.0.0.1"


@pytest.fixture
def pair(device):
    if device.type == "cpu":
        return device, device
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs, and there is one")
    return device, torch.device("cuda", 1)


def activations_and_kv():
    return [torch.randn(3, 4096).bfloat16(), torch.randn(4, 2, 300, 8, 128).half(), torch.randn(1, 4096).bfloat16()]


def test_a_communicator_carries_activations_and_kv_in_order(pair):
    group_store, sent = GroupTransport(HOST, pair[SENDER], 60), activations_and_kv()
    group_store.offer("group")

    def end(rank, tensors):
        communicator = Communicator(
            group_store.address, "group", rank, host=HOST, device=pair[rank], lock=DeviceLock(), timeout=60
        )
        tensors = [tensor.to(pair[rank]) for tensor in tensors]
        for tensor in tensors:
            communicator.carry(tensor)
        return communicator, [tensor.cpu() for tensor in tensors]

    with ThreadPoolExecutor(2) as threads:
        ends = list(threads.map(end, (SENDER, RECEIVER), (sent, map(torch.zeros_like, sent))))
        list(threads.map(Communicator.close, [communicator for communicator, _ in ends]))
    torch.testing.assert_close(ends[RECEIVER][1], sent, rtol=0, atol=0)


@pytest.mark.parametrize("window_bytes", [0, 2 << 20], ids=["two devices", "one device"])
def test_a_mailbox_sends_a_payload_only_once_compute_has_written_it(request, device, window_bytes):
    pair = (device, device) if window_bytes else request.getfixturevalue("pair")
    post, received, sent = Post(), queue.SimpleQueue(), activations_and_kv()
    settings = {"host": HOST, "timeout": 60, "window_bytes": window_bytes}
    sender, receiver = (
        TorchMailbox(post.open, lambda _, payload: received.put(payload), name=name, device=on, **settings)
        for name, on in zip("ab", pair, strict=True)
    )
    for number, tensor in enumerate(sent):
        source, payload = tensor.to(pair[0]), torch.zeros_like(tensor, device=pair[0])
        if payload.is_cuda:
            torch.cuda._sleep(200_000_000)
        sender.send(shard("b", receiver.address), piece(number), payload.copy_(source))
    arrived = [received.get(timeout=120) for _ in sent]
    sender.close()
    receiver.close()
    torch.testing.assert_close(arrived, [tensor.to(pair[1]) for tensor in sent], rtol=0, atol=0)


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_a_killed_peer_on_the_same_gpu_leaves_no_memory_and_no_wrong_bit(gpu, monkeypatch, role, allocator):
    """Run it on a GPU that nothing else uses. `allocator` is the peer's."""
    pytest.importorskip("zmq")  # which no other test here needs
    from tests.support.kills import kill_at_every_line

    torch.zeros(1, device=gpu)  # so that this process has read the variable already
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)

    def free_bytes():
        torch.cuda.synchronize(gpu)  # which would raise if the context had been harmed
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(gpu)[0]

    kill_at_every_line(role, gpu, "real", monkeypatch, stride=1000)  # kernels and streams take memory at first use
    before = free_bytes()
    assert kill_at_every_line(role, gpu, "real", monkeypatch, stride=17) > 5
    wait_for(lambda: free_bytes() >= before - (4 << 20), "the windows to be freed")


def test_links_have_streams_that_torch_gives_to_nobody_else(gpu):
    all_have_one = threading.Barrier(40)

    def link(_):
        with own_stream(gpu):
            all_have_one.wait(60)
            assert torch.ones(8, device=gpu).sum().item() == 8
            return torch.cuda.current_stream(gpu).cuda_stream

    with ThreadPoolExecutor(40) as threads:
        own = set(threads.map(link, range(40)))
    pooled = {torch.cuda.Stream(gpu, priority).cuda_stream for priority in range(-3, 1) for _ in range(32)}
    assert len(own) == 40 and own.isdisjoint({0, *pooled})


def test_the_host_path_hands_over_finished_pinned_memory(gpu):
    payloads, tensor = Payloads(gpu, through_host=True), torch.zeros(1 << 20, device=gpu)
    torch.cuda._sleep(200_000_000)
    handed = payloads.hand_over(tensor.add_(1))
    assert handed.is_pinned()
    assert (handed == 1).all()
    direct = Payloads(gpu, through_host=False)
    assert bytes(payloads.checksum_input(handed)) == bytes(direct.checksum_input(direct.hand_over_piece(tensor)))


@pytest.mark.parametrize("words", [16, ROW_WORDS, ROW_WORDS * (SLICE_ROWS + 1) + 48])
def test_the_device_checksum_notices_flipped_bits_and_swapped_words(device, words):
    payloads = Payloads(device, through_host=False)
    kv = torch.randint(-(2**31), 2**31, (words,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))

    def checksum_input(tensor):
        return bytes(payloads.checksum_input(payloads.hand_over_piece(tensor.to(device).view(torch.float16))))

    def flipped(places, bit):
        return kv.index_put([torch.tensor(places)], kv[places] ^ bit)

    assert checksum_input(kv) == bytes(Payloads(torch.device("cpu"), through_host=False).checksum_input(kv))
    assert len(checksum_input(kv)) == 8 * (words // ROW_WORDS + 1)
    swapped = torch.cat([kv[:2].flip(0), kv[2:]])
    damaged = [flipped([0], 1), flipped([words - 1], -(2**31)), flipped([2, 3], -(2**31)), swapped]
    assert len({checksum_input(tensor) for tensor in [kv, *damaged]}) == 5
