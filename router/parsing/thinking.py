"""Reads the thinking with which a reply may begin, and passes the rest to the reader of the answer."""

import re
from collections.abc import Callable
from itertools import islice

from baton.common.thinking import Phase, ThinkingCutter
from baton.router.parsing.formats import ThinkingFormat
from baton.router.parsing.text import StopFinder, StopStrings
from baton.router.parsing.tool_calls import CallPart, Parts, Reader, Thought

_MOST_DRAFTS = 16  # before the calls that end a thought; the rest of it is read again for each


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


class TrailingCallsReader:
    """Takes the calls with which a thought ends, if the model then ends its turn and gives no answer.

    Qwen3.5 and Kimi sometimes call without closing their thinking. Until the turn ends, such a call looks like a
    draft, so the thought is held from its first opener on.
    """

    def __init__(self, reply: Reader, openers: tuple[str, ...], new_reader: Callable[[], Reader]) -> None:
        self._reply = reply
        self._openers = openers
        self._new_reader = new_reader
        self._finder = StopFinder(StopStrings(openers))
        self._held: list[str] = []
        self._has_answer = False
        self._own_calls = 0

    @property
    def calls(self) -> int:
        return self._own_calls + self._reply.calls

    def feed(self, text: str, final: bool) -> Parts:
        parts = self._hold_back(self._reply.feed(text, final))
        return parts + _as_thought(self._release()) if final else parts

    def end_turn(self, text: str) -> Parts:
        """Feeds the last text of a reply that was not cut short."""
        parts = self._hold_back(self._reply.feed(text, True))
        held = self._release()
        openers = re.finditer("|".join(map(re.escape, self._openers)), held)
        for opener in islice(openers, _MOST_DRAFTS):
            reader = self._new_reader()
            read = reader.feed(held[opener.start() :], True)
            if read and all(isinstance(part, CallPart) for part in read):
                self._own_calls = reader.calls
                return parts + _as_thought(held[: opener.start()]) + read
        return parts + _as_thought(held)

    def _hold_back(self, parts: Parts) -> Parts:
        if self._has_answer:
            return parts
        passed: Parts = []
        for part in parts:
            if not isinstance(part, Thought):
                self._has_answer = True
                passed += [*_as_thought(self._release()), part]
            elif self._finder.matched:
                self._held.append(part.text)
            else:
                before = self._finder.feed(part.text)
                self._held = [(self._release() + part.text).removeprefix(before)]
                passed += _as_thought(before)
        return passed

    def _release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


def _as_thought(text: str) -> Parts:
    return [Thought(text)] if text else []


def read_piece(reader: Reader, text: str, finish: str | None) -> Parts:
    if finish == "stop" and isinstance(reader, TrailingCallsReader):
        return reader.end_turn(text)
    return reader.feed(text, finish is not None)
