"""A mailbox whose payloads go from device to device by a `Transport`, while its messages go through an inner mailbox.

A link starts with its test. From then on every message for that peer takes it, to keep their order. If it breaks or is
closed, the next payload builds it again. A link that is given up leaves its payloads to the inner mailbox as well.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

import torch

from baton.common.messages import Envelope, LinkTest, LinkTestResult, Shard, StageMessage
from baton.common.payload import Payload
from baton.common.transfer.carrier import Transport
from baton.common.transfer.communicator import GroupTransport
from baton.common.transfer.mailbox import RELEASE_SECONDS, Deliver, Mailbox
from baton.common.transfer.torch_link import Inbound, LinkSettings, Outbound
from baton.common.transfer.windows import WindowTransport

log = logging.getLogger(__name__)

CLOSE_SECONDS = 2.0
TEST_FLOATS = 1 << 20


def _test_payload(device: torch.device) -> torch.Tensor:
    return torch.arange(TEST_FLOATS, dtype=torch.float32, device=device)


def _await_ends(closed: Collection[Outbound | Inbound]) -> None:
    deadline = time.monotonic() + CLOSE_SECONDS
    for link in closed:
        link.thread.join(max(deadline - time.monotonic(), 0))


@dataclass(frozen=True)
class _OpenLinkTest:
    to: Shard
    number: int
    link: Outbound
    deadline: float


class TorchMailbox:
    """Payloads arrive on `device`, complete. Both ends of a link must use the same kind of device."""

    def __init__(
        self,
        inner_factory: Callable[[Deliver], Mailbox],
        deliver: Deliver,
        *,
        name: str,
        host: str,
        device: torch.device,
        timeout: float,
        window_bytes: int = 0,
    ) -> None:
        """With `window_bytes`, links reach only peers on the same device. Without, they use torch.distributed."""
        transport: Transport
        if window_bytes:
            transport = WindowTransport(device, window_bytes, timeout)
        else:
            transport = GroupTransport(host, device, timeout)
        self._settings: LinkSettings | None = LinkSettings(name, device, transport)  # None once closed
        self._device = device
        self._timeout = timeout
        self._test: _OpenLinkTest | None = None
        self._test_numbers = itertools.count()
        self._results: SimpleQueue[LinkTestResult] = SimpleQueue()
        self._given_up: set[Shard] = set()
        self._deliver = deliver
        self._lock = threading.Lock()
        self._outbound: dict[str, Outbound] = {}
        self._inbound: dict[str, Inbound] = {}
        self._inner = inner_factory(self._receive)
        self.address = self._inner.address

    def send(self, to: Shard, message: StageMessage, payload: Payload | None = None) -> None:
        ready = None
        if payload is not None and payload.is_cuda:
            ready = torch.cuda.current_stream(payload.device).record_event()
        with self._lock:
            if self._settings is None:
                return
            link = self._outbound.get(to.name)
            if link is not None and link.address != to.address:
                self._outbound.pop(to.name).close()
                link = None
            if link is None and payload is not None and to not in self._given_up:
                link = self._outbound[to.name] = Outbound(self._settings, to, self._inner)
            if link is not None:
                link.put(message, payload, ready)
                return
        self._inner.send(to, message, payload)

    def try_link(self, to: Shard, seconds: float) -> LinkTestResult | None:
        """Build the link and send a known payload over it. If this returns None after `seconds`, call it again."""
        if self._test is None or self._test.to != to:
            number = next(self._test_numbers)
            self._given_up.discard(to)
            self.close_link(to)
            self.send(to, LinkTest(number), _test_payload(self._device))
            deadline = time.monotonic() + 2 * self._timeout  # for the build, and for the transfer
            self._test = _OpenLinkTest(to, number, self._outbound[to.name], deadline)
        result = self._await_result(self._test, seconds)
        if result is not None:
            self._test = None
        return result

    def _await_result(self, test: _OpenLinkTest, seconds: float) -> LinkTestResult | None:
        try:
            while (result := self._results.get(timeout=seconds)).number != test.number:
                pass  # it answers a test that was abandoned
        except Empty:
            if test.link.error is None and time.monotonic() < test.deadline:
                return None
            result = LinkTestResult(test.number, "the receiver did not answer in time")
        return LinkTestResult(test.number, test.link.error or result.error)

    def give_up_link(self, to: Shard) -> None:
        """From now on, this shard's payloads go through the inner mailbox."""
        self._given_up.add(to)
        self.close_link(to)

    def keep_links(self, peers: Collection[Shard]) -> None:
        """Close the links to and from all other shards. A link is slow to build, so being idle never closes it.

        It waits for their groups to be aborted, which takes no lock and so must not overlap the next build.
        """
        wanted = {(peer.name, peer.address) for peer in peers}
        stale: list[Outbound | Inbound] = []
        with self._lock:
            self._given_up &= set(peers)
            for links in (self._outbound, self._inbound):
                for name in [name for name, link in links.items() if (name, link.address) not in wanted]:
                    stale.append(links.pop(name))
        for link in stale:
            link.close()
        _await_ends(stale)

    def close_link(self, to: Shard) -> None:
        with self._lock:
            link = self._outbound.get(to.name)
            if link is not None and link.address != to.address:
                return
            if link is not None:
                self._outbound.pop(to.name).close()
        self._inner.close_link(to)
        if link is not None and not link.released.wait(RELEASE_SECONDS):
            log.warning("The closed link to %s still holds a payload", to.name)

    def _receive(self, message: StageMessage, payload: Payload | None) -> None:
        if isinstance(message, LinkTestResult):
            self._results.put(message)
            return
        if not isinstance(message, Envelope):
            self._deliver(message, payload)
            return
        with self._lock:
            if self._settings is None:
                return
            link = self._inbound.get(message.sender)
            if link is not None and link.address != message.address:
                link.close()
                link = None
            if link is None:
                sender = Shard(message.sender, message.address, layers=(0, 0), heads=(0, 0))
                link = Inbound(self._settings, sender.name, sender.address, partial(self._arrive, sender))
                self._inbound[message.sender] = link
            link.put(message)

    def _arrive(self, sender: Shard, message: StageMessage, payload: Payload | None) -> None:
        if not isinstance(message, LinkTest):
            self._deliver(message, payload)
        elif payload is None:
            self._inner.send(sender, LinkTestResult(message.number, message.error))
        else:
            intact = torch.equal(payload, _test_payload(payload.device))
            self._inner.send(sender, LinkTestResult(message.number, None if intact else "its payload arrived damaged"))

    def close(self) -> None:
        with self._lock:
            links: list[Outbound | Inbound] = [*self._outbound.values(), *self._inbound.values()]
            self._settings = None  # its transport stops listening when its last link has ended
            self._outbound.clear()
            self._inbound.clear()
        for link in links:
            link.close()
        self._inner.close()
        _await_ends(links)
