"""Reads gpt-oss's Harmony, in which a reply is a row of messages. Each has a header that says what it is.

    <|channel|>analysis<|message|>Thinking<|end|><|start|>assistant<|channel|>final<|message|>The answer

A message with a recipient, `to=functions.NAME`, is a call. The prompt has begun the first header.
"""

import re
from collections.abc import Container
from enum import Enum, auto
from itertools import product

from baton.router.parsing.call_json import Brackets, mended
from baton.router.parsing.text import StopStrings
from baton.router.parsing.tool_calls import CallPart, Parts, Reader, Thought

FINAL = "<|channel|>final"
MESSAGE = "<|message|>"
PREAMBLE = f"<|channel|>commentary{MESSAGE}"  # of words for the user before a call

_NEXT = "<|start|>assistant"
_CHANNEL = "<|channel|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = (_CHANNEL, "to=", _NEXT, MESSAGE)
_LONGEST_HEADER = 512  # characters; it is read again for each token
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
# One marker alone is text: a model can write about them. But it may also leave one of the three out.
_ANY_SEPARATOR = StopStrings([*map("".join, product(_ENDS, (_NEXT, _CHANNEL))), _NEXT + _CHANNEL])
_GRAMMARS_SEPARATOR = StopStrings([_ENDS[0] + _NEXT])


class Span(Enum):
    MARKUP = auto()  # a header, or the end of a message
    THOUGHT = auto()
    ANSWER = auto()
    CALL = auto()


class MessageCutter:
    """Follows one reply's text, and holds back what may yet become markup. Joined, the spans are that text.

    In a `constrained` reply it finds only the messages that the grammar has seen, so the final one has no end.
    """

    def __init__(self, *, constrained: bool, in_answer: bool = False) -> None:
        self.span = Span.ANSWER if in_answer else Span.MARKUP
        self._constrained = constrained
        self._separators = _GRAMMARS_SEPARATOR if constrained else _ANY_SEPARATOR
        self._is_last = in_answer and constrained
        self._arguments: Brackets | None = None  # while they are open, markup is part of a string
        self._has_brace = False
        self._held = ""

    def feed(self, text: str, final: bool) -> list[tuple[Span, str]]:
        text, self._held = self._held + text, ""
        spans = []
        while text:
            if self.span is Span.MARKUP:
                cut, text = self._cut_header(text, final)
            elif self._arguments:
                cut, text = self._cut_arguments(self._arguments, text)
            else:
                cut, text = self._cut_body(text, final)
            spans += [(span, words) for span, words in cut if words]
        return spans

    def _cut_header(self, text: str, final: bool) -> tuple[list[tuple[Span, str]], str]:
        header, marker, _ = text[:_LONGEST_HEADER].partition(MESSAGE)
        start = text[:_LONGEST_HEADER].lstrip()
        is_header = start.startswith(_HEADER_STARTS)
        if is_header and marker:
            self._begin_message(header)
            return [(Span.MARKUP, header + marker)], text[len(header + marker) :]
        if len(text) < _LONGEST_HEADER:
            if is_header and final:
                return [(Span.MARKUP, text)], ""
            if not final and (is_header or any(each.startswith(start) for each in _HEADER_STARTS)):
                self._held = text
                return [], ""
        self.span = Span.ANSWER
        return [], text

    def _begin_message(self, header: str) -> None:
        if _RECIPIENT.search(header):
            self.span = Span.CALL
            self._arguments = Brackets()
            self._has_brace = False
        elif "analysis" in header:
            self.span = Span.THOUGHT
        else:
            self.span = Span.ANSWER
            self._is_last = self._constrained and FINAL in header

    def _cut_arguments(self, arguments: Brackets, text: str) -> tuple[list[tuple[Span, str]], str]:
        if not self._has_brace and (start := text.lstrip()):
            self._has_brace = start.startswith("{")
            if not self._has_brace:  # such as code, whose quotes and brackets need not pair up
                self._arguments = None
                return [], text
        end = arguments.end(text)
        if end is None:
            return [(Span.CALL, text)], ""
        self._arguments = None
        return [(Span.CALL, text[:end])], text[end:]

    def _cut_body(self, text: str, final: bool) -> tuple[list[tuple[Span, str]], str]:
        span = self.span
        if self._is_last or "<" not in text:
            return [(span, text)], ""
        if found := self._separators.first_match(text, after=0):
            start, end = found
            separator = text[start:end].removesuffix(_CHANNEL)  # which begins the header
            self.span = Span.MARKUP
            return [(span, text[:start]), (Span.MARKUP, separator)], text[start + len(separator) :]
        safe = self._separators.partial_match_start(text)
        body, rest = text[:safe], text[safe:]
        if not final:
            self._held = rest
            return [(span, body)], ""
        return [(span, body), (Span.MARKUP if rest.startswith(_ENDS) else span, rest)], ""


class ChannelReader:
    """Passes the messages that are for the user to `answer`. What is no call of an offered function is one of them."""

    def __init__(self, cutter: MessageCutter, answer: Reader, functions: Container[str], *, parallel: bool) -> None:
        self._cutter = cutter
        self._answer = answer
        self._functions = functions
        self._parallel = parallel
        self._own_calls = 0
        self._header = ""
        self._arguments: list[str] = []
        self._previous = Span.MARKUP
        self._seen: set[Span] = set()

    @property
    def calls(self) -> int:
        return self._own_calls + self._answer.calls

    def feed(self, text: str, final: bool) -> Parts:
        parts: Parts = []
        for span, words in self._cutter.feed(text, final):
            if span is Span.MARKUP:
                parts += self._end_call()
                self._header = words
                self._previous = span
            elif span is Span.CALL:
                self._arguments.append(words)
            else:
                parts += self._read(span, words)
        if final:
            parts += self._end_call() + self._answer.feed("", True)
        return parts

    def _read(self, span: Span, words: str) -> Parts:
        if span is not self._previous:
            if span in self._seen:  # it goes on in another message
                words = f"\n{words}"
            self._seen.add(span)
            self._previous = span
        return [Thought(words)] if span is Span.THOUGHT else self._answer.feed(words, False)

    def _end_call(self) -> Parts:
        written = "".join(self._arguments)
        self._arguments.clear()
        recipient = _RECIPIENT.search(self._header)
        if not written or not recipient:
            return []
        arguments = mended(written.strip()) or ""
        if recipient[1] not in self._functions or not arguments.startswith("{"):
            return self._read(Span.THOUGHT if "<|channel|>analysis" in self._header else Span.ANSWER, written)
        if self._own_calls and not self._parallel:
            return []
        self._own_calls += 1
        return [CallPart(self._own_calls - 1, recipient[1], arguments)]
