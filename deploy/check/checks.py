"""The checks of `baton check`. Each yields what it found, or raises CheckError."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, permutations
from typing import Any, NamedTuple

from baton.common import messages as m
from baton.deploy.check.processes import CardProcess, CheckError, call_together

TOLERANCE = 0.25
"""Of a logprob in bfloat16, against float32. A wrong kernel or lost KV moves some of them by more than 1."""
REFERENCE = {"kernels": "reference", "dtype": "float32", "kv_cache_dtype": "float32"}
DETERMINISTIC = {"enable_deterministic_inference": True}
CHUNK = 64
WINDOW_BYTES = 64 << 20


@dataclass(frozen=True)
class Cards:
    processes: list[CardProcess]  # at least two. The last shares the device of the first.
    devices: int
    cuda: bool

    @property
    def distinct(self) -> list[CardProcess]:
        return self.processes[: self.devices]

    def on_each(self, method: str, *arguments: object) -> list[Any]:
        return call_together([(card, method, *arguments) for card in self.distinct])

    def expected(self) -> list[float]:
        scores: list[list[float]] = self.processes[0].call("score", [CHUNK], REFERENCE)
        return scores[0]


def compare(where: str, logprobs: Sequence[float], expected: Sequence[float]) -> str:
    gaps = [abs(ours - theirs) for ours, theirs in zip(logprobs, expected, strict=True)]
    for gap in gaps:
        if not gap <= TOLERANCE:  # NaN fails too
            raise CheckError(f"{where}: a logprob is {gap:.3g} away from the reference's")
    return f"{where}: logprobs within {max(gaps):.3f} of the reference"


def driver(cards: Cards) -> Iterator[str]:
    for card, description in zip(cards.distinct, cards.on_each("describe"), strict=True):
        yield f"{card.name}: {description}"
    cards.processes[0].call("write_model")


def kernels(cards: Cards) -> Iterator[str]:
    return _matches_reference(cards, [CHUNK])


def graphs(cards: Cards) -> Iterator[str]:
    if not cards.cuda:
        yield "a CPU has no graphs, so these are ordinary steps"
    yield from _matches_reference(cards, [1, 7, 100])  # as a token, a draft and a prompt


def _matches_reference(cards: Cards, chunks: list[int]) -> Iterator[str]:
    expected = cards.expected()
    for card, runs in zip(cards.distinct, cards.on_each("score", chunks, {}), strict=True):
        yield compare(card.name, list(chain(*runs)), expected * len(chunks))


def same_bits(cards: Cards) -> Iterator[str]:
    chunks = [100, 17, 1]
    for card, (first, *others) in zip(cards.distinct, cards.on_each("score", chunks, DETERMINISTIC), strict=True):
        compare(card.name, first, cards.expected())
        if any(other != first for other in others):
            raise CheckError(f"{card.name}: logprobs depend on the chunk size")
        yield f"{card.name}: the same logprobs in chunks of 100, 17 and 1"


def links(cards: Cards) -> Iterator[str]:
    if cards.devices == 1:
        yield "not tried, since NCCL needs two GPUs"
        return
    shards = dict(zip(cards.distinct, cards.on_each("open_mailbox"), strict=True))
    for sender, receiver in permutations(cards.distinct, 2):
        sender.call("open_link", shards[receiver], "torch")
        yield f"{sender.name} to {receiver.name}: {_link_speed(sender, receiver, shards[receiver])}"
        call_together([(sender, "close_links"), (receiver, "close_links")])


def _link_speed(sender: CardProcess, receiver: CardProcess, to: m.Shard) -> str:
    speed, _ = call_together([(receiver, "receive_bulk"), (sender, "send_bulk", to)])
    return f"{speed / 1e9:.1f} GB/s"


def tensor_parallelism(cards: Cards) -> Iterator[str]:
    size = max(width for width in (1, 2, 4, 8) if width <= cards.devices)
    if size == 1:
        yield "not tried, since it needs two GPUs"
        return
    ranks, expected = cards.processes[:size], cards.expected()
    address = ranks[0].call("host_ranks")
    speeds = call_together([(card, "join_ranks", address, rank, size) for rank, card in enumerate(ranks)])
    yield f"{size} ranks sum {min(speeds) / 1e9:.1f} GB/s"
    for mode, flags in ("ordinary", {}), ("deterministic", DETERMINISTIC):
        (chunks, steps), *_ = call_together(
            [(card, "score", [CHUNK, 1], flags | {"decode_tp": size}) for card in ranks]
        )
        if flags and chunks != steps:
            raise CheckError("with --enable-deterministic-inference, logprobs depend on the chunk size")
        yield compare(f"{mode} chunks and decode steps", chunks + steps, expected * 2)


def kv_transfer(cards: Cards) -> Iterator[str]:
    sender, receiver = cards.processes[:2]
    _, to = call_together([(sender, "open_mailbox"), (receiver, "open_mailbox")])
    for transport in ("zmq", "torch") if cards.devices > 1 else ("zmq",):
        yield _send_kv(cards, receiver, to, transport)


def shared_device(cards: Cards) -> Iterator[str]:
    sender, receiver = cards.processes[0], cards.processes[-1]
    _, to = call_together([(card, "open_mailbox", WINDOW_BYTES) for card in (sender, receiver)])
    yield _send_kv(cards, receiver, to, "ipc")


def _send_kv(cards: Cards, receiver: CardProcess, to: m.Shard, transport: str) -> str:
    """From the first process."""
    sender = cards.processes[0]
    sender.call("open_link", to, transport)
    sent, (received, logprobs) = call_together(
        [(sender, "send_kv", to, transport), (receiver, "receive_kv", transport)]
    )
    if sent != received:
        raise CheckError(f"KV arrived damaged over {transport}")
    where = f"{transport} at {_link_speed(sender, receiver, to)}"
    return compare(where, logprobs, cards.expected()[-len(logprobs) :])


class Check(NamedTuple):
    name: str
    run: Callable[[Cards], Iterator[str]]
    cure: str  # unless the cause has one of its own


_LINK_CURE = (
    "Run again with NCCL_DEBUG=INFO to see NCCL's account. If NCCL_P2P_DISABLE=1 helps, serve with that, "
    "or turn PCIe access control (ACS) and the IOMMU off."
)
CHECKS = (
    Check(
        "Driver", driver, "Install NVIDIA's driver and a CUDA build of torch, until nvidia-smi and torch see the card."
    ),
    Check("Kernels", kernels, "Install the Triton that your torch requires, or serve with --kernels reference."),
    Check("Graphs", graphs, "Update the driver, or serve with --enforce-eager, which uses no graphs."),
    Check("Same bits", same_bits, "Serve without --enable-deterministic-inference."),
    Check("Links", links, f"{_LINK_CURE} --kv-transport zmq does without these links."),
    Check("Tensor parallelism", tensor_parallelism, f"{_LINK_CURE} --pp-size splits a model without these sums."),
    Check("KV transfer", kv_transfer, "Serve with another --kv-transport, or with --prefill-replicas 0."),
    Check("Shared device", shared_device, "Give each rank a GPU, or serve with --kv-transport zmq."),
)
CURES = {
    "not compiled with cuda": "Install a CUDA build of torch.",
    "too old": "Update the driver, or install a torch for an older CUDA. CUDA 13 needs driver 580 or later.",
    "compute capability": "This card is too old for the Triton kernels. Serve with --kernels reference.",
    "compiler": "Install a C and C++ compiler and Python's headers (g++ and python3-dev), and then Baton again.",
    "out of memory": "Stop the other programs on that GPU.",
    "out of gpu memory": "Stop the other programs on that GPU.",
    "/dev/shm": "Give /dev/shm at least 1 GiB. With Docker, that is --shm-size 1g.",
    "peer access": "Leave NCCL_CUMEM_HOST_ENABLE unset, and set NCCL_P2P_DISABLE=1.",
}


def cure_for(check: Check, cause: str) -> str:
    return next((cure for sign, cure in CURES.items() if sign in cause.lower()), check.cure)
