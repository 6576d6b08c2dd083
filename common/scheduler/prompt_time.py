"""What it takes to compute part of a prompt, learned from the steps that did."""

from collections.abc import Iterable

from baton.common.messages import Range, Spans
from baton.common.scheduler.limits import Limits

_REMEMBERED_CHUNKS = 16


class PromptTime:
    def __init__(self, limits: Limits) -> None:
        self._knee = limits.attention_knee
        self._remembered = _REMEMBERED_CHUNKS * limits.chunk_tokens
        self._tokens = float(limits.chunk_tokens)  # the guess weighs as much as one chunk
        self._seconds = limits.token_seconds * self._tokens

    def seconds(self, start: int, end: int) -> float:
        return self._weight(start, end) * self._seconds / self._tokens

    def note_step(self, ranges: Iterable[Range], spans: Spans) -> None:
        """Stages work on different chunks at once, so the slowest sets the pace."""
        tokens = sum(self._weight(*each) for each in ranges)
        if tokens and spans:
            kept = self._remembered / (self._remembered + tokens)
            self._tokens = kept * self._tokens + tokens
            self._seconds = kept * self._seconds + max(ended - began for began, ended in spans)

    def _weight(self, start: int, end: int) -> float:
        """In tokens that have no context."""
        return (end - start) * (1 + (start + end) / 2 / self._knee)
