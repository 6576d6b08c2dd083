"""What the last stage of a decode pipeline needs from a sampler."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from torch import Tensor

from baton.common.messages import Open, Sample


class Draw(Protocol):
    @property
    def tokens(self) -> Tensor:
        """int64 [rows] on the logits' device, always inside the vocabulary. Reading this does not wait."""

    @property
    def late(self) -> Collection[int]:
        """The requests whose samples will be late. Reading this does not wait."""

    def is_ready(self) -> bool:
        """Whether `result` would not wait."""

    def result(self) -> Sequence[Sample]:
        """One for each row. The first call waits for the device, and adds the tokens to their requests' histories."""


class Sampler(Protocol):
    def begin(self, opened: Open, prepared: Callable[[], None]) -> None:
        """Start a request, or start it afresh.

        With a grammar, `prepared` is called from any thread: once when the first mask is ready or has failed,
        and once more for each late sample, when the mask that it lacked is. After `end` it may never be called.
        """

    def end(self, request: int) -> None: ...

    def can_assume(self, request: int) -> bool:
        """Whether it can draw for that request after tokens that are not in its history yet."""

    def draw(
        self, logits: Tensor, requests: Sequence[int], positions: Sequence[int], assumed: Sequence[list[int]] = ()
    ) -> Draw:
        """Draw the token at `positions[i]` of `requests[i]` from float32 `logits[i]`, which may be overwritten.

        If a request's sampling `reads_history`, this first waits for the `result` of its last draw.
        Row i may follow the tokens `assumed[i]`. It then counts only if its request's earlier rows have drawn those.
        """
