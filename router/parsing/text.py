"""Turns a choice's bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def utf8_decoder() -> codecs.IncrementalDecoder:
    """Holds back the bytes of an unfinished character. Invalid bytes become U+FFFD."""
    return _Utf8Decoder(errors="replace")


class StopStrings:
    """A request's stop strings, sorted forwards and backwards so that each question is one binary search.

    An automaton would answer as quickly, but for the million characters that a request may send it is slow to build.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops))
        self._longest = max(map(len, self._stops))
        self._first_letters = {stop[0] for stop in self._stops}
        self._last_letters = {stop[-1] for stop in self._stops}
        # None of these begins another, so the only one that can begin a text is the last that sorts before it.
        self._backwards: list[str] = []
        for stop in sorted(stop[::-1] for stop in self._stops):
            if not (self._backwards and stop.startswith(self._backwards[-1])):
                self._backwards.append(stop)

    def first_match(self, text: str, after: int) -> tuple[int, int] | None:
        """The span of the stop string that ends first, beyond `after`. Of several that end together, the longest."""
        for end in range(after + 1, len(text) + 1):
            if text[end - 1] in self._last_letters and self._one_ends_at(text, end):
                length = max(len(stop) for stop in self._stops if text.endswith(stop, 0, end))
                return end - length, end
        return None

    def _one_ends_at(self, text: str, end: int) -> bool:
        backwards = text[max(end - self._longest, 0) : end][::-1]
        nearest = bisect_right(self._backwards, backwards) - 1
        return nearest >= 0 and backwards.startswith(self._backwards[nearest])

    def partial_match_start(self, text: str) -> int:
        """Where the longest end of the text begins that may yet become a stop string."""
        for start, letter in enumerate(text):
            if letter in self._first_letters:
                tail = text[start:]
                nearest = bisect_left(self._stops, tail)
                if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                    return start
        return len(text)


class StopFinder:
    """Follows one text, and holds back what may yet become a stop string.

    Each character is searched for at most twice: as an end when it arrives, and as a start when it is let go.
    """

    __slots__ = ("_held", "_keep", "_stops", "matched")

    def __init__(self, stops: StopStrings, keep: bool = False) -> None:
        self._stops = stops
        self._keep = keep
        self._held = ""
        self.matched: str | None = None

    def feed(self, new: str, final: bool = False, armed: bool = True) -> str:
        """The text that may now be sent. A stop string counts only if it ends in text that was fed `armed`."""
        text = self._held + new
        if armed and (match := self._stops.first_match(text, after=len(self._held))):
            start, end = match
            self.matched = text[start:end]
            return text[:end] if self._keep else text[:start]
        safe = len(text) if final else self._stops.partial_match_start(text)
        self._held = text[safe:]
        return text[:safe]
