"""What a stage needs from the part of the model that it holds. The simulator fakes exactly this."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.common.messages import Copy, Extent, Logprobs, Open, Sample, Work
from baton.common.payload import Payload
from baton.common.tiers.store import Rows
from baton.common.transfer.routes import Overlap


def always() -> bool:
    return True


@dataclass(frozen=True, slots=True)
class Forward:
    """The outcome of a forward step, which a device may still be working on."""

    hidden: Payload | None = None  # every stage but the last
    prompt_logprobs: tuple[Logprobs, ...] = ()  # last stage, rank 0: one for each work with targets
    samples: Callable[[], Sequence[Sample]] = tuple  # likewise, one for each work that samples; waits for them
    is_ready: Callable[[], bool] = always  # whether `samples` would not wait
    real_works: Sequence[Work] | None = None  # likewise, if any work had slack: all of them, as they really ran


class Model(Protocol):
    fingerprint: str
    """Equal on two shards only if they may exchange KV: protocol, weights and dtypes."""

    groups: Collection[int]
    """Those of which this shard has any state."""

    def begin(self, begin: Open, prepared: Callable[[], None]) -> None:
        """Tell the sampler, if this shard has one. With a grammar, it calls `prepared` later, on any thread."""

    def end(self, request: int) -> None:
        """Drop a request's block table and its state in the sampler. The request may be unknown."""

    def extend_tables(self, works: Sequence[Work]) -> None:
        """Add each work's blocks to its request's tables, which are kept until `end`."""

    def forward(self, works: Sequence[Work], hidden: Payload | None) -> Forward:
        """Run this shard's layers and store their state, through the tables. The first stage gets no `hidden`."""

    def read_kv(self, extents: Sequence[Extent], overlap: Overlap) -> Payload:
        """A copy that shares no memory with the pool."""

    def write_kv(self, extents: Sequence[Extent], overlap: Overlap, kv: Payload) -> None: ...

    def read_routed_experts(self, request: int, start: int, end: int) -> bytes:
        """int16 [tokens, this shard's layers, experts of a token], with zeros for a dense layer. Only on rank 0."""

    def read_blocks(self, group: int, pages: list[int]) -> Callable[[], Rows]:
        """Begin to copy whole blocks to host memory. The result waits for the copy, and may do so on any thread."""

    def write_blocks(self, group: int, pages: list[int], rows: Rows) -> None:
        """As many of the rows as the pages hold."""

    def copy(self, copy: Copy) -> None: ...

    def checksum(self, kv: Payload) -> int:
        """An unsigned 64-bit digest of the payload's shape and bytes."""

    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether a smaller step might have succeeded."""

    def recover(self, error: Exception) -> bool:
        """Tidy up after a step raised. False means that the device or the TP group can no longer be trusted."""
