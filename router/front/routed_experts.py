"""SGLang's `routed_experts`: base64 of an int32 array [tokens, layers, experts of a token], built as its rows come."""

import asyncio
import base64
import copy

from baton.router.front.fragments import Growing

_BYTES_AT_ONCE = 2**17


class RoutedExpertsText:
    def __init__(self, skipped_bytes: int) -> None:
        """Its input is int16, of which it leaves out the first `skipped_bytes`."""
        self._to_skip = skipped_bytes
        self._text = Growing(is_array=False)
        self._rest = bytearray()  # base64 takes three bytes at a time

    def extend(self, rows: bytes) -> None:
        kept = rows[self._to_skip :]
        self._to_skip -= len(rows) - len(kept)
        wide = bytearray(2 * len(kept))
        wide[0::4], wide[1::4] = kept[0::2], kept[1::2]
        waiting = self._rest + wide
        whole = len(waiting) // 3 * 3
        self._text.extend(base64.b64encode(waiting[:whole]).decode())
        self._rest = waiting[whole:]

    async def extend_in_turns(self, rows: bytes) -> None:
        for start in range(0, len(rows), _BYTES_AT_ONCE):
            self.extend(rows[start : start + _BYTES_AT_ONCE])
            await asyncio.sleep(0)

    def fork(self) -> "RoutedExpertsText":
        other = copy.copy(self)
        other._text = self._text.fork()
        return other

    def finish(self) -> Growing:
        self._text.extend(base64.b64encode(self._rest).decode())
        self._rest = bytearray()
        return self._text
