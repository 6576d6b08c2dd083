"""Messages over ZeroMQ, with payloads through host memory. One PULL socket receives; each peer has a PUSH socket."""

import hmac
import itertools
import logging
import secrets
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import torch
import zmq
from zmq.utils import z85

from baton.common.messages import Shard, StageMessage
from baton.common.payload import Payload
from baton.common.transfer.credentials import Credentials, endpoint
from baton.common.transfer.mailbox import IDLE_SECONDS, RELEASE_SECONDS, Deliver

log = logging.getLogger(__name__)

MAX_QUEUED = 65536
"""Messages that may wait for one peer before its link is closed. Credit and pipeline depth keep a link far below."""

PART_BYTES = 1 << 20
"""ZeroMQ allocates each message whole. Small ones reuse warm memory, and carry a large payload 3 to 4 times as fast."""

PART_SECONDS = 60.0
"""A payload whose next part is this late has lost its sender."""

TICK_SECONDS = 1.0
"""Idle links and late parts age by ticks of the receiving thread, so a pause of the whole process ages nothing."""

_KEEPALIVE_SECONDS = 30
_MAX_SOCKETS = 65535  # the default, 1,023, is less than a large cluster has shards
_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.uint8)}


class _Header(msgspec.Struct, array_like=True):
    message: StageMessage | None  # it travels with its payload's last part
    dtype: str | None = None  # of the payload, a part of which is the next frame
    shape: tuple[int, ...] = ()
    sender: int = 0
    serial: int = 0  # of the payload, among its sender's
    offset: int = 0


@dataclass(slots=True)
class _PartialPayload:
    payload: torch.Tensor
    serial: int
    filled: int = 0
    silent_seconds: float = 0.0


@dataclass(slots=True)
class _Link:
    address: str
    socket: zmq.Socket[bytes]
    idle_seconds: float = 0.0
    unsent: deque[zmq.MessageTracker] = field(default_factory=deque)  # the parts that ZeroMQ may still refer to

    def send(self, frames: list[bytes | memoryview]) -> None:
        self.idle_seconds = 0.0
        while self.unsent and self.unsent[0].done:
            self.unsent.popleft()
        tracker = self.socket.send_multipart(frames, zmq.NOBLOCK, copy=False, track=True)
        if tracker is not None and not tracker.done:
            self.unsent.append(tracker)

    def wait_until_freed(self) -> None:
        """After the socket is closed, ZeroMQ's thread empties its queue. Raises `NotDone` if that takes too long."""
        deadline = time.monotonic() + RELEASE_SECONDS
        for tracker in self.unsent:
            tracker.wait(max(deadline - time.monotonic(), 0.0))
        # pyzmq reports a frame just before it frees it, but one at a time. So wait for one more.
        last = zmq.Frame(b"last", copy=False, track=True).tracker
        assert last is not None
        last.wait(max(deadline - time.monotonic(), 0.0))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _on_host(payload: torch.Tensor) -> torch.Tensor:
    """One that is still on a GPU is of a link that fell back. It leaves several times as fast for pinned memory."""
    if payload.is_cuda:
        return torch.empty(payload.shape, dtype=payload.dtype, pin_memory=True).copy_(payload)
    return payload.contiguous()


class ZmqMailbox:
    def __init__(self, deliver: Deliver, host: str, credentials: Credentials, *, pinned: bool = False) -> None:
        """With `pinned`, payloads arrive in page-locked memory, ready for a copy to a GPU."""
        self._deliver = deliver
        self._pinned = pinned
        self._encrypted = credentials.encrypted
        self._context = zmq.Context()
        self._context.max_sockets = _MAX_SOCKETS
        self._context.linger = 0
        self._context.ipv6 = ":" in host
        self._links: dict[str, _Link] = {}
        self._sending = threading.Lock()
        self._sender = secrets.randbits(63)
        self._serials = itertools.count()
        self._partial: dict[int, _PartialPayload] = {}  # by sender, since their parts arrive interleaved
        # Every shard has the same key pair, so to hold the private key is to know the secret.
        self._private = z85.encode(credentials.derive("zmq"))
        self._public = zmq.curve_public(self._private)
        zap = self._context.socket(zmq.REP)
        zap.bind("inproc://zeromq.zap.01")
        inbox = self._context.socket(zmq.PULL)
        inbox.rcvtimeo = int(1000 * TICK_SECONDS)
        inbox.zap_domain = b"baton"
        if self._encrypted:
            inbox.curve_server = True
            inbox.curve_secretkey = self._private
        else:
            inbox.plain_server = True
        inbox.bind(f"tcp://{endpoint(host, '*')}")
        self.address = inbox.getsockopt_string(zmq.LAST_ENDPOINT)
        threading.Thread(target=self._check_peers, args=(zap,), name="baton-zap", daemon=True).start()
        threading.Thread(target=self._receive, args=(inbox,), name="baton-receive", daemon=True).start()

    def send(self, to: Shard, message: StageMessage, payload: Payload | None = None) -> None:
        parts = self._parts(message, payload)
        with self._sending:
            link = self._link(to)
            try:
                for frames in parts:
                    link.send(frames)
            except zmq.Again:
                log.warning("The link to %s is full or refused. It is closed, and its messages are lost.", to.name)
                self._drop_link(to.name)

    def close_link(self, to: Shard) -> None:
        with self._sending:
            link = self._links.get(to.name)
            if link is None or link.address != to.address:
                return
            self._drop_link(to.name)
        try:
            link.wait_until_freed()
        except zmq.NotDone:
            log.warning("The closed link to %s still holds a payload", to.name)

    def _drop_link(self, name: str) -> None:
        self._links.pop(name).socket.close()

    def _parts(self, message: StageMessage, payload: torch.Tensor | None) -> list[list[bytes | memoryview]]:
        """The frames of each ZeroMQ message: a header, and then a part of the payload if there is one."""
        if payload is None:
            return [[msgspec.msgpack.encode(_Header(message))]]
        data = _bytes_of(_on_host(payload))
        serial = next(self._serials)
        offsets = range(0, max(len(data), 1), PART_BYTES)
        parts: list[list[bytes | memoryview]] = []
        for offset in offsets:
            header = _Header(
                message=message if offset == offsets[-1] else None,
                dtype=str(payload.dtype),
                shape=tuple(payload.shape),
                sender=self._sender,
                serial=serial,
                offset=offset,
            )
            parts.append([msgspec.msgpack.encode(header), data[offset : offset + PART_BYTES]])
        return parts

    def _link(self, to: Shard) -> _Link:
        if to.name in self._links and self._links[to.name].address != to.address:
            self._drop_link(to.name)
        if to.name not in self._links:
            self._links[to.name] = _Link(to.address, self._connect(to.address))
        return self._links[to.name]

    def _connect(self, address: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.PUSH)
        socket.sndhwm = MAX_QUEUED
        socket.reconnect_ivl_max = 2000
        # Firewalls and NAT forget an idle connection, and then swallow its messages.
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = _KEEPALIVE_SECONDS
        if self._encrypted:
            socket.curve_secretkey = self._private
            socket.curve_publickey = socket.curve_serverkey = self._public
        else:
            socket.plain_username = b"baton"
            socket.plain_password = self._private
        socket.connect(address)
        return socket

    def _check_peers(self, zap: zmq.Socket[bytes]) -> None:
        """Answers ZeroMQ's authentication protocol. Without this, CURVE would let any client in."""
        expected = z85.decode(self._public) if self._encrypted else self._private
        with zap:
            try:
                while True:
                    version, number, _, peer, *_, proof = zap.recv_multipart()
                    status = b"200"
                    if not hmac.compare_digest(proof, expected):
                        status = b"400"
                        log.warning("Refused a peer at %s that lacks the cluster's secret", peer.decode())
                    zap.send_multipart([version, number, status, b"", b"", b""])
            except zmq.ContextTerminated:
                pass

    def _receive(self, inbox: zmq.Socket[bytes]) -> None:
        decoder = msgspec.msgpack.Decoder(_Header)
        next_tick = time.monotonic() + TICK_SECONDS
        with inbox, suppress(zmq.ContextTerminated):
            while True:
                with suppress(zmq.Again):
                    self._receive_one(inbox, decoder)
                if time.monotonic() >= next_tick:
                    self._tick()
                    next_tick = time.monotonic() + TICK_SECONDS

    def _tick(self) -> None:
        """Let go of what peers that are gone have left behind."""
        for sender, partial in list(self._partial.items()):
            partial.silent_seconds += TICK_SECONDS
            if partial.silent_seconds > PART_SECONDS:
                del self._partial[sender]
        with self._sending:
            for name, link in list(self._links.items()):
                link.idle_seconds += TICK_SECONDS
                if link.idle_seconds > IDLE_SECONDS:
                    self._drop_link(name)

    def _receive_one(self, inbox: zmq.Socket[bytes], decoder: msgspec.msgpack.Decoder[_Header]) -> None:
        try:
            header = decoder.decode(inbox.recv())
            payload = self._receive_part(inbox, header) if inbox.rcvmore else None
        except (ValueError, KeyError, RuntimeError, msgspec.DecodeError) as error:
            log.warning("Dropped a message that could not be read: %s", error)
            while inbox.rcvmore:
                inbox.recv()
            return
        if header.message is not None:
            self._deliver(header.message, payload)

    def _receive_part(self, inbox: zmq.Socket[bytes], header: _Header) -> torch.Tensor:
        partial = self._partial.get(header.sender)
        if partial is not None and header.serial < partial.serial:
            raise ValueError("it is a late part from a link that was closed")
        self._partial.pop(header.sender, None)
        if header.offset == 0:
            dtype = _DTYPES[header.dtype or ""]
            payload = torch.empty(header.shape, dtype=dtype, pin_memory=self._pinned)
            partial = _PartialPayload(payload, header.serial)
        if partial is None or (partial.serial, partial.filled) != (header.serial, header.offset):
            raise ValueError("a part of its payload is missing")
        partial.filled += inbox.recv_into(_bytes_of(partial.payload)[header.offset :])
        if header.message is None:
            partial.silent_seconds = 0.0
            self._partial[header.sender] = partial
        elif partial.filled != partial.payload.nbytes:
            raise ValueError("its payload has the wrong size")
        return partial.payload

    def close(self) -> None:
        with self._sending:
            for name in list(self._links):
                self._drop_link(name)
        self._context.term()
