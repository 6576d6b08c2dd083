"""Log lines that tell how far the reading of a large model has come."""

import logging
import time

log = logging.getLogger(__name__)

PERIOD_SECONDS = 2.0
LEAST_BYTES = 256 << 20
_SLOWDOWN = 0.1  # of the time so far is added to the period, so that an hour's load logs some fifty lines
_GIB = 1 << 30


class Progress:
    """It says nothing of a small model, or of work that ends within one period."""

    def __init__(self, what: str, total_bytes: int) -> None:
        self._what = what
        self._total = total_bytes
        self._began = self._last_line = time.monotonic()

    def reach(self, nbytes: int) -> None:
        now = time.monotonic()
        is_due = now - self._last_line >= PERIOD_SECONDS + _SLOWDOWN * (self._last_line - self._began)
        if not is_due or self._total < LEAST_BYTES or nbytes >= self._total:
            return
        self._last_line = now
        amount = f"{nbytes / _GIB:.1f} of {self._total / _GIB:.1f} GiB ({100 * nbytes // self._total}%)"
        log.info("%s: %s after %.0f s", self._what, amount, now - self._began)
