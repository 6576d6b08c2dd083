"""The two ends of a link between torch mailboxes. Each is a queue and a thread, so a stuck peer holds up nothing else.

    Outbound thread --Envelope, by the inner mailbox--> Inbound thread -> deliver
                    ==payload, by the link's Carrier=======>

An error closes the link's group and loses the payloads queued behind it; the next payload builds a new group. A piece
is lost with its payload. A relay arrives all the same, as a failed step. A message with no payload still arrives.
"""

import logging
import threading
import uuid
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
import torch
from torch import Tensor

from baton.common.messages import Envelope, LinkTest, Relay, Shard, StageMessage, StepError, TensorMeta
from baton.common.transfer.carrier import RECEIVER, SENDER, Carrier, Transport
from baton.common.transfer.mailbox import Deliver, Mailbox
from baton.common.transfer.nccl import describe_failure
from baton.common.transfer.streams import own_stream

log = logging.getLogger(__name__)

MAX_QUEUED = 16384
"""A link with this many waiting messages refuses payloads, and with twice as many, all. Credit keeps it far below."""
WATCH_SECONDS = 1.0
"""How often an idle link looks whether its peer has gone, so as to free what it holds for it."""
LOST = StepError("the activations were lost between two stages")

Item = TypeVar("Item")


def _without_payload(message: StageMessage, cause: str | None) -> Relay | LinkTest | None:
    """What stands in for a message whose payload is lost. A step must always come back; a piece has a deadline."""
    if isinstance(message, Relay):
        return msgspec.structs.replace(message, error=LOST)
    if isinstance(message, LinkTest):
        return msgspec.structs.replace(message, error=cause)
    return None


@dataclass(frozen=True)
class LinkSettings:
    """What the links of one mailbox have in common."""

    name: str
    device: torch.device
    transport: Transport


class LinkEnd(ABC, Generic[Item]):
    """A bounded queue, and the thread and CUDA stream that drain it."""

    def __init__(self, settings: LinkSettings, peer: str, address: str) -> None:
        self.peer = peer
        self.address = address
        self.error: str | None = None  # why it last broke
        self._settings = settings
        self._carrier: Carrier | None = None
        self._items: deque[Item] = deque()
        self._current: Item | None = None
        self._changed = threading.Condition()
        self._closed = False
        self.thread = threading.Thread(target=self._run, name=f"baton-link-{peer}", daemon=True)
        self.thread.start()

    def close(self) -> None:
        """Drops what is queued. The thread ends by itself, within the timeout."""
        with self._changed:
            self._closed = True
            self._items.clear()
            self._changed.notify()

    def _put(self, item: Item, has_payload: bool) -> None:
        limit = MAX_QUEUED if has_payload else 2 * MAX_QUEUED
        with self._changed:
            if len(self._items) >= limit:
                log.warning("The link between %s and %s is full, and drops a message", self._settings.name, self.peer)
                return
            self._items.append(item)
            self._changed.notify()

    def _run(self) -> None:
        try:
            with own_stream(self._settings.device):
                while not self._closed:
                    self._handle_next()
                self._close_group()
        except Exception as error:  # the link's test then fails with it
            self._fail(error)

    def _handle_next(self) -> None:
        """One item, in a frame of its own so that an idle link keeps no payload alive."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed, WATCH_SECONDS)
            item = self._current = self._items.popleft() if self._items else None
        try:
            if item is not None:
                self._handle(item)
            elif self._carrier and self._carrier.is_abandoned():
                self._close_group()
        except Exception:
            log.exception("The link between %s and %s failed on a message", self._settings.name, self.peer)
        self._current = None

    def _connect(self, tensor_meta: TensorMeta, rank: int) -> Carrier:
        if self._carrier is None:
            self._carrier = self._settings.transport.connect(tensor_meta, rank)
        return self._carrier

    def _fail(self, error: Exception) -> None:
        self.error = describe_failure(error)
        if not self._closed:
            log.warning("The link between %s and %s broke: %s", self._settings.name, self.peer, self.error)
        self._close_group()

    def _close_group(self) -> None:
        carrier, self._carrier = self._carrier, None
        if carrier is not None:
            carrier.close()

    @abstractmethod
    def _handle(self, item: Item) -> None: ...


@dataclass
class Outgoing:
    message: StageMessage
    payload: Tensor | None  # closing the link takes it away
    ready: torch.cuda.Event | None  # passes once compute has written the payload
    failures: int  # how often the link had failed when this was queued


class Outbound(LinkEnd[Outgoing]):
    def __init__(self, settings: LinkSettings, to: Shard, inner: Mailbox) -> None:
        self.released = threading.Event()  # clear only while a transfer has hold of a payload
        self.released.set()
        self._to = to
        self._inner = inner
        self._failures = 0
        self._group_name: str | None = None
        self._closing = threading.Lock()  # the link does not close while this is held
        super().__init__(settings, to.name, to.address)

    def put(self, message: StageMessage, payload: Tensor | None, ready: torch.cuda.Event | None) -> None:
        self._put(Outgoing(message, payload, ready, self._failures), has_payload=payload is not None)

    def close(self) -> None:
        """Also takes the payload from a thread that waits for its peer. `released` says when it has let go."""
        with self._closing:
            super().close()
            if current := self._current:
                current.payload = None
        carrier = self._carrier
        if carrier is not None and not self.released.is_set():
            carrier.interrupt()

    def _handle(self, item: Outgoing) -> None:
        if item.payload is None:
            self._post(item.message)
            return
        announced = False
        try:
            # What was queued behind a failure fails with it, or each would wait out a dead peer in turn.
            if item.failures == self._failures:
                if item.ready is not None:
                    item.ready.synchronize()
                tensor_meta = self._announce(item)
                announced = tensor_meta is not None
                if tensor_meta is not None and 0 not in tensor_meta.shape:
                    self._transfer(item, self._connect(tensor_meta, SENDER))
        except Exception as error:
            self._failures += 1
            self._fail(error)
        self.released.set()
        # Once a message is announced, the receiver is the one to report its loss.
        if not announced and (substitute := _without_payload(item.message, self.error)):
            self._post(substitute)

    def _announce(self, item: Outgoing) -> TensorMeta | None:
        """Tell the receiver what is coming. Returns None if the link has closed."""
        transport = self._settings.transport
        if self._group_name is None:
            self._group_name = uuid.uuid4().hex
            transport.offer(self._group_name)
        with self._closing:
            if item.payload is None:
                return None
            dtype = str(item.payload.dtype).removeprefix("torch.")
            tensor_meta = TensorMeta(*transport.address, self._group_name, dtype, tuple(item.payload.shape))
        return tensor_meta if self._post(item.message, tensor_meta) else None

    def _transfer(self, item: Outgoing, carrier: Carrier) -> None:
        with self._closing:
            payload, item.payload = item.payload, None
            if payload is None:
                return
            self.released.clear()
        carrier.carry(payload.to(self._settings.device).contiguous())

    def _post(self, message: StageMessage, tensor_meta: TensorMeta | None = None) -> bool:
        assert not isinstance(message, Envelope)
        # A closed link must stay silent: its old address would make the inner mailbox drop the new one.
        with self._closing:
            if not self._closed:
                self._inner.send(self._to, Envelope(self._settings.name, self._inner.address, message, tensor_meta))
            return not self._closed

    def _close_group(self) -> None:
        name, self._group_name = self._group_name, None
        if name is not None:
            self._settings.transport.withdraw(name)
        super()._close_group()


class Inbound(LinkEnd[Envelope]):
    def __init__(self, settings: LinkSettings, sender: str, address: str, deliver: Deliver) -> None:
        self._deliver = deliver
        self._failed_group: str | None = None
        super().__init__(settings, sender, address)

    def close(self) -> None:
        """Also ends a receive from a sender that is gone, whose kernel would otherwise spin until the timeout."""
        super().close()
        if carrier := self._carrier:
            carrier.interrupt()

    def put(self, envelope: Envelope) -> None:
        self._put(envelope, has_payload=envelope.tensor_meta is not None)

    def _handle(self, item: Envelope) -> None:
        if item.tensor_meta is None:
            self._deliver(item.message, None)
        elif (payload := self._receive(item.tensor_meta)) is not None:
            self._deliver(item.message, payload)
        elif substitute := _without_payload(item.message, self.error):
            self._deliver(substitute, None)

    def _receive(self, tensor_meta: TensorMeta) -> Tensor | None:
        """Takes every announced payload, wanted or not: NCCL has no tags, so a skipped one would shift the rest."""
        if tensor_meta.group == self._failed_group:
            return None
        if self._carrier is not None and self._carrier.group != tensor_meta.group:
            self._close_group()
        device = self._settings.device
        try:
            payload = torch.empty(tensor_meta.shape, dtype=getattr(torch, tensor_meta.dtype), device=device)
            if payload.numel():
                self._connect(tensor_meta, RECEIVER).carry(payload)
        except Exception as error:
            self._failed_group = tensor_meta.group
            self._fail(error)
            return None
        if device.type == "cuda":
            # The memory is this stream's, and must not come back to it while a step still reads the payload.
            payload.record_stream(torch.cuda.default_stream(device))
        return payload
