"""What a link needs of the way in which its payloads travel: torch.distributed, or a window of shared memory."""

from typing import Protocol

from torch import Tensor

from baton.common.messages import TensorMeta

SENDER, RECEIVER = 0, 1


class Carrier(Protocol):
    """One end of a group of two, which carries tensors one way. After any error it is good only for `close`."""

    group: str

    def carry(self, tensor: Tensor) -> None:
        """Send or receive a contiguous tensor. Returns when this end is done with it, on the device too."""

    def is_abandoned(self) -> bool:
        """Whether the other end is known to be gone."""

    def interrupt(self) -> None:
        """Make the transfer that is under way, or the next one, raise. The only method for other threads."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Where the links of one mailbox get their carriers. A sender offers a group, and then both ends connect."""

    address: tuple[str, int]

    def offer(self, group: str) -> None: ...

    def withdraw(self, group: str) -> None:
        """A receiver that comes late then fails at once, instead of holding up the next group for a timeout."""

    def connect(self, tensor_meta: TensorMeta, rank: int) -> Carrier: ...
