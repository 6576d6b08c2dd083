"""How shards reach each other."""

from collections.abc import Callable
from typing import Protocol

from baton.common.messages import Shard, StageMessage
from baton.common.payload import Payload

Deliver = Callable[[StageMessage, Payload | None], None]
"""Hands a received message to its shard. Called on any thread, in the order of each sender."""

IDLE_SECONDS = 600.0
"""A link that nothing was sent on for this long is closed, so that links to peers that are gone do not pile up."""

RELEASE_SECONDS = 1.0
"""The longest that `close_link` waits for a link's payloads to be freed. It usually takes a few milliseconds."""


class Mailbox(Protocol):
    """Each peer has its own link and its own queue, so a stuck peer delays no message to another."""

    address: str
    """Where other mailboxes reach this one."""

    def send(self, to: Shard, message: StageMessage, payload: Payload | None = None) -> None:
        """Never blocks, and never raises for a dead peer. The payload must not change afterwards.

        Links are kept by `to.name`: a new address under a known name closes the old link.
        """

    def close_link(self, to: Shard) -> None:
        """Drop everything that is queued for this shard, and return when its payloads have been freed.

        The next `send` opens a new link. A message that had already left may still arrive, even after those of the
        new link. Messages from that shard are not affected, and neither is a link to another address under its name.
        """

    def close(self) -> None: ...
