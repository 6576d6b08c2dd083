"""Where a reply's thinking begins and ends. The router and the sampler both ask this code, so they agree."""

from collections import deque
from enum import Enum, auto
from typing import NamedTuple

LONGEST_BLANK = 16  # spaces and newlines before a marker
_BLANKS = " \n"


class Phase(Enum):
    OPENING = auto()  # the text so far may yet become the opener
    THOUGHT = auto()
    GAP = auto()  # the newlines after the closer
    ANSWER = auto()


class Cut(NamedTuple):
    """Some text in its parts. Joined, they are that text."""

    opening: str
    thought: str
    closing: str
    answer: str


class ThinkingCutter:
    """Follows one reply's text, and holds back what may yet become a marker.

    `opened`: the prompt has begun the thinking. `has_gap`: newlines after the closer are no part of the answer.
    """

    __slots__ = ("_after_closer", "_closer", "_opener", "held", "phase")

    def __init__(self, opener: str, closer: str, *, opened: bool, has_gap: bool = True) -> None:
        self._opener = opener
        self._closer = closer
        self._after_closer = Phase.GAP if has_gap else Phase.ANSWER
        self.phase = Phase.THOUGHT if opened else Phase.OPENING
        self.held = ""

    def feed(self, text: str, final: bool = False) -> Cut:
        text, self.held = self.held + text, ""
        opening = thought = closing = ""
        if self.phase is Phase.OPENING:
            opening, text = self._cut_opening(text, final)
        if self.phase is Phase.THOUGHT:
            thought, closing, text = self._cut_thought(text, final)
        if self.phase is Phase.GAP:
            answer = text.lstrip("\n")
            closing += text.removesuffix(answer)
            text = answer
        if text:
            self.phase = Phase.ANSWER
        return Cut(opening, thought, closing, text)

    def _cut_opening(self, text: str, final: bool) -> tuple[str, str]:
        rest = text.lstrip(_BLANKS)
        blanks = len(text) - len(rest)
        if blanks > LONGEST_BLANK:
            return "", text
        if rest.startswith(self._opener):
            self.phase = Phase.THOUGHT
            end = blanks + len(self._opener)
            return text[:end], text[end:]
        if self._opener.startswith(rest) and not final:
            self.held = text
            return "", ""
        return "", text

    def _cut_thought(self, text: str, final: bool) -> tuple[str, str, str]:
        thought, closer, rest = text.partition(self._closer)
        if closer:
            self.phase = self._after_closer
        elif not final and self._closer[0] in text:
            self.held = _end_that_begins(text, self._closer)
            thought = text.removesuffix(self.held)
        return thought, closer, rest


class ThinkingCounter:
    """Counts the tokens between the markers, from each token's own text."""

    __slots__ = ("_cutter", "_unsure", "tokens")

    def __init__(self, opener: str, closer: str, *, opened: bool) -> None:
        self._cutter = ThinkingCutter(opener, closer, opened=opened)
        self._unsure: deque[int] = deque()  # the lengths of the last tokens, if they may be the closer's
        self.tokens = 0

    @property
    def phase(self) -> Phase:
        return self._cutter.phase

    @property
    def most_tokens(self) -> int:
        """With those that may yet turn out to spell the closer."""
        return self.tokens + len(self._unsure)

    def add(self, text: str, final: bool = False) -> bool:
        """Returns whether the token is known to come before the answer."""
        was_thinking = self.phase is Phase.THOUGHT
        cut = self._cutter.feed(text, final)
        if was_thinking:
            self._count(len(text), len(self._cutter.held) + len(cut.closing) + len(cut.answer))
        return was_thinking or self.phase in (Phase.THOUGHT, Phase.GAP)

    def _count(self, length: int, after_thought: int) -> None:
        """`after_thought` characters at the end of the text are not known to be thought."""
        unsure = self._unsure
        unsure.append(length)
        while unsure and (not unsure[0] or sum(unsure) > after_thought):
            unsure.popleft()
            self.tokens += 1


def may_touch_marker(text: str, opener: str, closer: str) -> bool:
    """If not, any other such text would take a cutter to the same state, wherever it stood."""
    rest = text.lstrip(_BLANKS)
    if rest in opener or rest.startswith(opener) or text in closer or closer in text:
        return True
    if closer[0] in text and _end_that_begins(text, closer):
        return True
    return any(text[0] in marker and _end_that_begins(marker, text) for marker in (opener, closer))


def _end_that_begins(text: str, other: str) -> str:
    """The longest end of `text` with which `other` begins."""
    for start in range(max(len(text) - len(other), 0), len(text)):
        if other.startswith(text[start:]):
            return text[start:]
    return ""
