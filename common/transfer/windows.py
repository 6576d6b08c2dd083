"""Payloads between two processes on one device, through a window of its memory. NCCL refuses such a pair.

    sender                                          receiver
    makes the window ------ its descriptor -------> maps it
    copies a part in ------ the part's size ------> copies it out
                     <----- the same size ---------

The sender owns the window, and has it in its plan. It writes only while the receiver does not read, and after an error
never again: the next payload gets a new window. So a payload arrives whole or not at all.

The messages take a Unix socket with no file behind it. However a process ends, the system frees its half of the socket
and of the window. The survivor sees the socket close, and its own mapping stays valid until it lets go.
"""

import math
import os
import select
import socket
import struct
import threading
from contextlib import ExitStack
from typing import Protocol

import torch
from torch import Tensor

from baton.common.messages import TensorMeta
from baton.common.transfer import cuda_driver
from baton.common.transfer.carrier import SENDER

_POLL_SECONDS = 0.02  # how soon a wait notices an interrupt. A message ends it at once.
_SIZE = struct.Struct("Q")
_PEER_CREDENTIALS = struct.Struct("iII")  # process, user, group


class Window(Protocol):
    """All that differs between devices. A copy is complete when it returns."""

    descriptor: int

    def write(self, part: Tensor) -> None: ...

    def read(self, part: Tensor) -> None: ...

    def close(self) -> None: ...


class HostWindow:
    def __init__(self, descriptor: int | None) -> None:
        self.descriptor = os.memfd_create("baton-window") if descriptor is None else descriptor

    def write(self, part: Tensor) -> None:
        os.pwrite(self.descriptor, part.numpy().data, 0)

    def read(self, part: Tensor) -> None:
        if os.preadv(self.descriptor, [part.numpy().data], 0) != len(part):
            raise OSError("the window holds less than was sent")

    def close(self) -> None:
        os.close(self.descriptor)


class GpuWindow:
    """It copies in the stream of the link's thread."""

    def __init__(self, gpu: int, nbytes: int, descriptor: int | None) -> None:
        self._gpu = gpu
        self._stream = torch.cuda.current_stream(gpu).cuda_stream
        self._memory = cuda_driver.SharedMemory(gpu, nbytes, descriptor)
        self.descriptor = self._memory.descriptor

    def write(self, part: Tensor) -> None:
        cuda_driver.copy(self._gpu, self._memory.address, part.data_ptr(), len(part), self._stream)

    def read(self, part: Tensor) -> None:
        cuda_driver.copy(self._gpu, part.data_ptr(), self._memory.address, len(part), self._stream)

    def close(self) -> None:
        self._memory.close()


def open_window(device: torch.device, nbytes: int, descriptor: int | None) -> Window:
    """A new one, or the one behind a descriptor, which it takes over."""
    if device.type == "cuda":
        return GpuWindow(device.index, nbytes, descriptor)
    return HostWindow(descriptor)


class WindowTransport:
    """Implements `Transport`. Both ends of a link must have windows of one size."""

    address = "", 0  # a group's name is all that its socket needs

    def __init__(self, device: torch.device, window_bytes: int, timeout: float) -> None:
        self._device = device
        self._window_bytes = window_bytes
        self._timeout = timeout
        self._listeners: dict[str, socket.socket] = {}

    def offer(self, group: str) -> None:
        listener = self._listeners[group] = _new_socket()
        listener.bind(_socket_name(group))
        listener.listen()

    def withdraw(self, group: str) -> None:
        if listener := self._listeners.pop(group, None):
            listener.close()

    def connect(self, tensor_meta: TensorMeta, rank: int) -> "WindowCarrier":
        listener = self._listeners[tensor_meta.group] if rank == SENDER else None
        return WindowCarrier(tensor_meta.group, listener, self._device, self._window_bytes, self._timeout)


class WindowCarrier:
    """Implements `Carrier`. The two ends meet inside their first transfer, where the wait can be interrupted."""

    def __init__(
        self, group: str, listener: socket.socket | None, device: torch.device, window_bytes: int, timeout: float
    ) -> None:
        """Only the sender has a `listener`."""
        self.group = group
        self._listener = listener
        self._device = device
        self._window_bytes = window_bytes
        self._timeout = timeout
        self._interrupted = threading.Event()
        self._opened = ExitStack()
        self._has_met = False

    def carry(self, tensor: Tensor) -> None:
        if not self._has_met:
            self._meet()
        for part in torch.split(tensor.view(-1).view(torch.uint8), self._window_bytes):
            size = _SIZE.pack(len(part))
            if self._listener:
                self._window.write(part)
                self._peer.send(size)
                self._expect(size)
            else:
                self._expect(size)
                self._window.read(part)
                self._peer.send(size)

    def _meet(self) -> None:
        """The receiver lets go of an older window before it connects, and only then is the new one made."""
        size = _SIZE.pack(self._window_bytes)
        if self._listener:
            self._peer = self._opened.enter_context(self._accept(self._listener))
            self._open_window(None)
            socket.send_fds(self._peer, [size], [self._window.descriptor])
        else:
            self._peer = self._opened.enter_context(_new_socket())
            self._connect()
            self._await(self._peer)
            message, descriptors, _, _ = socket.recv_fds(self._peer, _SIZE.size, 1)
            if not descriptors:
                raise ConnectionError("the sender has not shared a window")
            self._open_window(descriptors[0])
            if message != size:
                raise ConnectionError("the sender's window has another size")
        self._has_met = True

    def _open_window(self, descriptor: int | None) -> None:
        self._window = open_window(self._device, self._window_bytes, descriptor)
        self._opened.callback(self._window.close)

    def _accept(self, listener: socket.socket) -> socket.socket:
        while True:
            self._await(listener)
            peer, _ = listener.accept()
            if _is_same_user(peer):
                return peer
            peer.close()

    def _connect(self) -> None:
        self._peer.settimeout(self._timeout)
        try:
            self._peer.connect(_socket_name(self.group))
        except ConnectionRefusedError:
            raise ConnectionError("the sender is gone, or is in another network namespace") from None
        if not _is_same_user(self._peer):
            raise PermissionError("the sender runs as another user")

    def _expect(self, size: bytes) -> None:
        self._await(self._peer)
        message = self._peer.recv(_SIZE.size)
        if not message:
            raise ConnectionError("the peer has closed the link")
        if message != size:
            raise ConnectionError("the peer is at another part")

    def _await(self, readable: socket.socket) -> None:
        """Time is counted in polls, so a pause of this process is not blamed on its peer."""
        for _ in range(math.ceil(self._timeout / _POLL_SECONDS)):
            if self._interrupted.is_set():
                raise ConnectionAbortedError("the transfer was interrupted")
            if _has_news(readable, _POLL_SECONDS):
                return
        raise TimeoutError("the peer did not answer in time")

    def is_abandoned(self) -> bool:
        """A sender's next part may be here before the message that announces it, so this looks only for a hang-up."""
        return self._has_met and _has_news(self._peer, 0, select.POLLRDHUP)

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        """The window goes first, so a peer that sees the socket close holds the last of it."""
        self._opened.close()


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _socket_name(group: str) -> str:
    return f"\0baton-window-{group}"


def _is_same_user(peer: socket.socket) -> bool:
    """Any local user can find the socket. Only this one could read the KV anyway."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _, user, _ = _PEER_CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


def _has_news(watched: socket.socket, seconds: float, events: int = select.POLLIN) -> bool:
    poll = select.poll()
    poll.register(watched, events)
    return bool(poll.poll(1000 * seconds))
