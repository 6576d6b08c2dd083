"""Host memory as a tier of a simulated stage. It keeps nothing, since the scheduler knows what it would have."""

from collections.abc import Callable
from typing import Any

from baton.common.messages import Batch
from baton.common.retention import Paging
from baton.deploy.sizing.clock import Clock


class SimulatedHostStore:
    """Implements `Store`. Its calls take turns, beside the steps."""

    def __init__(self, clock: Clock, paging: Paging, seconds_per_byte: float, wake: Callable[[], None]) -> None:
        """Bytes are those of the whole model. `wake` has the scheduler look at its inbox."""
        self._wake = wake
        self._clock = clock
        self._paging = paging
        self._seconds_per_byte = seconds_per_byte
        self._free_at = 0.0

    def read(self, batch: Batch, done: Callable[[Any], None]) -> None:
        self._clock.at(self._take_turn(batch), self._answer, done, batch.keys)

    def write(self, batch: Batch, rows: Any, done: Callable[[bool], None]) -> None:
        self._clock.at(self._take_turn(batch), self._answer, done, True)

    def _answer(self, done: Callable[[Any], None], answer: Any) -> None:
        done(answer)
        self._wake()

    def _take_turn(self, batch: Batch) -> float:
        nbytes = len(batch.keys) * self._paging.block_bytes(batch.group)
        self._free_at = max(self._free_at, self._clock.now) + nbytes * self._seconds_per_byte
        return self._free_at
