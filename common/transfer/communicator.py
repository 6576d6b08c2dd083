"""A two-rank torch.distributed group that carries tensors one way: NCCL between GPUs, gloo between CPUs.

Each communicator has its own thread, and `DeviceLock` keeps those threads and the step loop from calling NCCL at once.

NCCL also asks that all devices launch the kernels of their communicators in one order. Independent links cannot, so
they rely on their kernels running side by side: each takes few multiprocessors, is launched only when its tensor is
ready, and runs in its link's own stream. A call that waits for the whole device, such as freeing its memory, can still
hold up two links until they time out.
"""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import ErrorType, PrefixStore, Store, TCPStore

from baton.common.messages import TensorMeta
from baton.common.transfer.carrier import RECEIVER, SENDER
from baton.common.transfer.nccl import BUILD_SHARE, DeviceLock, device_lock

log = logging.getLogger(__name__)

_TAG, _UNUSED_TAG = 0, 1
NCCL_BLOCKS = 8
"""The most streaming multiprocessors that one communicator takes from compute."""
EAGER_SECONDS = 0.002
"""How long a wait on a GPU polls closely. After that it sleeps for a millisecond at a time, as torch's own does."""


class GroupTransport:
    """Implements `Transport`. Outgoing communicators meet their receivers at a store that listens only on `host`."""

    def __init__(self, host: str, device: torch.device, timeout: float) -> None:
        self._host = host
        self._device = device
        self._lock = device_lock(device.index)
        self._timeout = timeout
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address: tuple[str, int] = host, listener.getsockname()[1]
        self._store = TCPStore(
            *self.address,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def offer(self, group: str) -> None:
        self._store.set(_offer_key(group), "")

    def withdraw(self, group: str) -> None:
        for key in self._store.list_keys():
            if key.startswith(f"{group}/"):
                self._store.delete_key(key)

    def connect(self, tensor_meta: TensorMeta, rank: int) -> "Communicator":
        return Communicator(
            (tensor_meta.host, tensor_meta.port),
            tensor_meta.group,
            rank,
            host=self._host,
            device=self._device,
            lock=self._lock,
            timeout=self._timeout,
        )


def _offer_key(group: str) -> str:
    return f"{group}/offered"


class Communicator:
    """Implements `Carrier`."""

    def __init__(
        self,
        group_store: tuple[str, int],
        group: str,
        rank: int,
        *,
        host: str,
        device: torch.device,
        lock: DeviceLock,
        timeout: float,
    ) -> None:
        """Returns once the group has carried its first bytes."""
        self._lock = lock
        self.group = group
        self._rank = rank
        self._device = device
        self._timeout = timedelta(seconds=timeout)
        self._interrupted = threading.Event()
        # A connection of its own: a blocked read holds up every other user of a store client.
        store = TCPStore(*group_store, is_master=False, timeout=self._timeout, wait_for_workers=False)
        if not store.check([_offer_key(group)]):
            raise ConnectionError("the sender has given this group up")
        prefixed = PrefixStore(group, store)
        with self._both_locks(prefixed):
            self._backend = self._nccl(prefixed) if device.type == "cuda" else self._gloo(prefixed, host)
            try:
                # torch builds the communicator, and NCCL its connections, only inside the first transfer.
                self.carry(torch.zeros(1, device=device))
            except Exception:
                self.close()
                raise

    @contextmanager
    def _both_locks(self, store: Store) -> Iterator[None]:
        """Neither end takes its lock until the other has come, so a frozen peer holds up no other link.

        They then lock in an order that all processes agree on, so builds never wait for each other in a circle.
        """
        peer = 1 - self._rank
        store.set(f"order/{self._rank}", self._lock.order)
        if store.get(f"order/{peer}").decode() < self._lock.order:
            store.wait([f"locked/{peer}"], self._timeout)
        with self._lock.held(self._timeout.total_seconds()):
            store.set(f"locked/{self._rank}", "")
            store.wait([f"locked/{peer}"], self._timeout * BUILD_SHARE)
            yield

    def _gloo(self, store: Store, host: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._threads = 1
        options._timeout = self._timeout
        return gloo(store, self._rank, 2, options)

    def _nccl(self, store: Store) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = self._timeout
        options.config.blocking = 0  # or a peer that dies during the handshake would hold this thread for ever
        options.config.max_ctas = NCCL_BLOCKS
        return nccl(store, self._rank, 2, options)

    def carry(self, tensor: Tensor) -> None:
        data = [tensor.view(-1).view(torch.uint8)]
        if self._device.type == "cuda":
            self._carry_by_nccl(data)
        else:
            self._carry_by_gloo(data)

    def _carry_by_gloo(self, data: list[Tensor]) -> None:
        with self._lock.held(self._timeout.total_seconds()):
            if self._rank == SENDER:
                work = self._backend.send(data, RECEIVER, _TAG)
            else:
                work = self._backend.recv(data, SENDER, _TAG)
        work.wait(self._timeout)

    def _carry_by_nccl(self, data: list[Tensor]) -> None:
        """A send would run in a stream from torch's pool. A collective can run in this thread's."""
        in_this_stream: Any = dist.BroadcastOptions()
        in_this_stream.rootRank = SENDER
        in_this_stream.asyncOp = False
        with self._lock.held(self._timeout.total_seconds()):
            self._backend.broadcast(data, in_this_stream)
        self._poll(torch.cuda.current_stream(self._device).record_event())

    def _poll(self, carried: torch.cuda.Event) -> None:
        began = time.monotonic()
        while not carried.query():  # type: ignore[no-untyped-call]
            if (error := self._backend.get_error()) != ErrorType.SUCCESS:
                raise ConnectionError(f"NCCL reports {error.name}")
            waited = time.monotonic() - began
            if waited > self._timeout.total_seconds():
                raise TimeoutError("the peer did not answer in time")
            if self._interrupted.wait(2e-5 if waited < EAGER_SECONDS else 1e-3):
                raise ConnectionAbortedError("the transfer was interrupted")

    def is_abandoned(self) -> bool:
        return False  # neither backend tells, short of a transfer

    def interrupt(self) -> None:
        self._interrupted.set()
        backend = self._backend
        if backend is not None and self._device.type != "cuda":
            # gloo's abort does nothing, but one timeout fails every operation of the group.
            with suppress(RuntimeError):
                backend.recv([torch.empty(1)], 1 - self._rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Takes no lock: an abort is what frees a call that is stuck."""
        try:
            self._backend.abort()
        except RuntimeError as error:
            log.warning("A transfer group did not close cleanly: %s", error)
        # Not left to the collector: a traceback may still refer to this communicator, and the peer must see it go.
        self._backend = None
