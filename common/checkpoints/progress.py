"""Log lines that tell how far the reading of a large model has come."""

import logging
import time

log = logging.getLogger(__name__)

PERIOD_SECONDS = 5.0
_GIB = 1 << 30


class Progress:
    """It says nothing of work that ends within one period."""

    def __init__(self, what: str, total_bytes: int) -> None:
        self._what = what
        self._total = total_bytes
        self._began = self._last_line = time.monotonic()

    def reach(self, nbytes: int) -> None:
        now = time.monotonic()
        if now - self._last_line < PERIOD_SECONDS or nbytes >= self._total:
            return
        self._last_line = now
        amount = f"{nbytes / _GIB:.1f} of {self._total / _GIB:.1f} GiB ({100 * nbytes // self._total}%)"
        log.info("%s: %s after %.0f s", self._what, amount, now - self._began)
