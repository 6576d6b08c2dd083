"""torch.distributed groups, built one by one with no world around them: gloo on CPUs, NCCL between GPUs."""

import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store, TCPStore
from torch.nn import functional

from baton.common.transfer.nccl import device_lock

_POLL_SECONDS = 0.02


class Rendezvous:
    """Where the ranks of one group find each other. Rank 0 makes it, and keeps it for as long as the group lives."""

    def __init__(self, host: str) -> None:
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self.address = f"{host}:{port}"
        self._store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


@dataclass(frozen=True)
class TensorGroup:
    rank: int
    size: int
    device: torch.device  # where the tensors that `raw` moves must be
    raw: Any  # torch's process group, for send and recv
    deterministic: bool = False  # whether GPUs must add in rank order, as CPUs always do

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, with the same bits on each. `tensor` may be overwritten."""
        # NCCL's and gloo's own all-reduce add in an order that depends on where in the tensor an element lies.
        if self.device.type != "cuda":
            return self._sum_on_host(tensor)
        with device_lock(self.device.index).held():
            if self.deterministic:
                return self.sum_by_slices(tensor)
            self.raw.allreduce([tensor]).wait()
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """On rank 0, every rank's tensor, on the group's device. The others get none. All must have one shape."""
        own = tensor.to(self.device)
        parts = [torch.empty_like(own) for _ in range(self.size)] if self.rank == 0 else []
        with device_lock(self.device.index).held():
            self.raw.gather([parts] if parts else [], [own]).wait()
        return parts

    def sum_by_slices(self, tensor: Tensor) -> Tensor:
        """Each rank adds up one slice, in rank order. That moves as many bytes as a ring's all-reduce."""
        whole = tensor.view(-1)
        if padding := -len(whole) % self.size:
            whole = functional.pad(whole, (0, padding))
        received = torch.empty_like(whole)
        self.raw.alltoall_base(received, whole, [], []).wait()
        total, *later = received.view(self.size, -1)
        for part in later:
            total.add_(part)
        self.raw._allgather_base(whole, total).wait()
        return whole[: tensor.numel()].view_as(tensor)

    def _sum_on_host(self, tensor: Tensor) -> Tensor:
        own = tensor.cpu()
        parts = [own if rank == self.rank else torch.empty_like(own) for rank in range(self.size)]
        others = [rank for rank in range(self.size) if rank != self.rank]
        transfers = [self.raw.recv([parts[rank]], rank, 0) for rank in others]
        transfers += [self.raw.send([own], rank, 0) for rank in others]
        for transfer in transfers:
            transfer.wait()
        for part in parts[1:]:
            parts[0].add_(part)
        return parts[0].to(tensor.device)


def join_group(
    address: str, rank: int, size: int, *, host: str, device: torch.device | str, timeout: float
) -> TensorGroup:
    """Waits for every rank. `timeout`, in seconds, bounds that and each later operation, and one expiry is fatal.

    NCCL refuses two ranks on one GPU, so such a group goes through host memory, and its `device` is the CPU.
    """
    device = torch.device(device)
    limit = timedelta(seconds=timeout)
    store_host, _, port = address.rpartition(":")
    store = TCPStore(store_host, int(port), is_master=False, timeout=limit)
    if device.type == "cuda" and _on_distinct_gpus(store, rank, size, device):
        return TensorGroup(rank, size, device, nccl_group(store, rank, size, device, limit))
    return TensorGroup(rank, size, torch.device("cpu"), gloo_group(store, rank, size, host, limit))


def nccl_group(store: Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    backends: Any = dist  # torch's stubs leave out the options that are set here
    torch.cuda.set_device(device)
    settings = backends.ProcessGroupNCCL.Options()
    settings._timeout = timeout
    return backends.ProcessGroupNCCL(store, rank, size, settings)


def gloo_group(store: Store, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """It listens only on `host`."""
    backends: Any = dist
    settings = backends.ProcessGroupGloo._Options()
    settings._timeout = timeout
    settings._devices = [backends.ProcessGroupGloo.create_device(hostname=host)]
    return backends.ProcessGroupGloo(store, rank, size, settings)


def wait_for_all_ranks(address: str, size: int) -> None:
    """Has no timeout, unlike a group's operations: one rank may be loading long after another has finished."""
    store_host, _, port = address.rpartition(":")
    store = TCPStore(store_host, int(port), is_master=False)
    arrived = store.add("arrived", 1)
    while arrived < size:
        time.sleep(_POLL_SECONDS)
        arrived = store.add("arrived", 0)


def _on_distinct_gpus(store: Store, rank: int, size: int, device: torch.device) -> bool:
    store.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid))
    return len({store.get(f"gpu/{other}") for other in range(size)}) == size
