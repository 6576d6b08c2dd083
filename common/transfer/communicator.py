"""A two-rank torch.distributed group that carries tensors one way: NCCL between GPUs, gloo between CPUs.

Each communicator has its own thread, and `DeviceLock` keeps those threads and the step loop from calling NCCL at once.

NCCL also asks that all devices launch the kernels of their communicators in one order. Independent links cannot, so
they rely on their kernels running side by side: each takes few multiprocessors, is launched only when its tensor is
ready, and has only its own stream waiting for it. A call that waits for the whole device, such as freeing its memory,
can still hold up two links until they time out.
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
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from baton.common.transfer.nccl import BUILD_SHARE, DeviceLock

log = logging.getLogger(__name__)

SENDER, RECEIVER = 0, 1
_TAG, _UNUSED_TAG = 0, 1
NCCL_BLOCKS = 8
"""The most streaming multiprocessors that one communicator takes from compute."""
EAGER_SECONDS = 0.002
"""How long a wait on a GPU polls closely. After that it sleeps for a millisecond at a time, as torch's own does."""


class GroupStore:
    """The store at which a mailbox's outgoing communicators meet their receivers. It listens on one interface."""

    def __init__(self, host: str, timeout: float) -> None:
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
        """A receiver that comes late then fails at once, instead of holding up the next group for a timeout."""
        for key in self._store.list_keys():
            if key.startswith(f"{group}/"):
                self._store.delete_key(key)


def _offer_key(group: str) -> str:
    return f"{group}/offered"


class Communicator:
    """One end of a group. After any error it is good only for `close`."""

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
        options = nccl.Options(is_high_priority_stream=True)
        options._timeout = self._timeout
        options.config.blocking = 0  # or a peer that dies during the handshake would hold this thread for ever
        options.config.max_ctas = NCCL_BLOCKS
        return nccl(store, self._rank, 2, options)

    def carry(self, tensor: Tensor) -> None:
        """Send or receive a contiguous tensor. Returns when this end is done with it, on the device too."""
        data = [tensor.view(-1).view(torch.uint8)]
        with self._lock.held(self._timeout.total_seconds()):
            if self._rank == SENDER:
                work = self._backend.send(data, RECEIVER, _TAG)
            else:
                work = self._backend.recv(data, SENDER, _TAG)
        if self._device.type == "cuda":
            self._poll(work)
        work.wait(self._timeout)

    def _poll(self, work: Any) -> None:
        began = time.monotonic()
        while not work.is_completed():
            waited = time.monotonic() - began
            if waited > self._timeout.total_seconds():
                raise TimeoutError("the peer did not answer in time")
            if self._interrupted.wait(2e-5 if waited < EAGER_SECONDS else 1e-3):
                raise ConnectionAbortedError("the transfer was interrupted")

    def interrupt(self) -> None:
        """Make the transfer that is under way, or the next one, raise. The only method for other threads."""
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
