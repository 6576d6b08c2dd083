"""Reads the thinking with which a reply may begin, and passes the rest to the reader of the answer."""

from baton.common.thinking import Phase, ThinkingCutter
from baton.router.parsing.formats import ThinkingFormat
from baton.router.parsing.tool_calls import Parts, Reader, Thought


class ThinkingReader:
    """With `split`, thinking becomes `Thought`s. Otherwise it stays content, markers and all, and holds no calls."""

    def __init__(self, markers: ThinkingFormat, answer: Reader, *, opened: bool, split: bool) -> None:
        self._cutter = ThinkingCutter(markers.opener, markers.closer, opened=opened, has_gap=split)
        self._answer = answer
        self._split = split
        self._newlines: int | None = None  # that end the thought so far; None before its first word

    @property
    def calls(self) -> int:
        return self._answer.calls

    def feed(self, text: str, final: bool) -> Parts:
        if self._cutter.phase is Phase.ANSWER:
            return self._answer.feed(text, final)
        cut = self._cutter.feed(text, final)
        parts: Parts = []
        if self._split:
            self._add_thought(cut.thought, parts)
        elif content := cut.opening + cut.thought + cut.closing:
            parts.append(content)
        if cut.answer:
            parts += self._answer.feed(cut.answer, final)
        return parts

    def _add_thought(self, text: str, parts: Parts) -> None:
        """Without the newlines around it, which the template adds again."""
        if self._newlines is None:
            text = text.lstrip("\n")
        words = text.rstrip("\n")
        if words:
            parts.append(Thought("\n" * (self._newlines or 0) + words))
            self._newlines = 0
        if self._newlines is not None:
            self._newlines += len(text) - len(words)
