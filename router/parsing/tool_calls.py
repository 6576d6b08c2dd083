"""Reads tool calls out of the text that a model writes.

A reader is fed the same pieces of text whether or not the reply is streamed, so both give the same calls.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from baton.router.parsing.call_bodies import Body, JsonBody
from baton.router.parsing.call_json import Brackets
from baton.router.parsing.formats import HERMES, CallFormat
from baton.router.parsing.signature import Signature
from baton.router.parsing.text import StopFinder, StopStrings

# The start of a call that has no opener, around its quoted name. Python and llguidance read these alike.
BEFORE_NAME = r'[ \n]{0,16}\{[ \n]{0,16}("type": ?"function",[ \n]{0,16})?"name": ?'
AFTER_NAME = r',[ \n]{0,16}"(arguments|parameters)":'

_GUARDED_HEAD = re.compile(rf'{BEFORE_NAME}"[^"\\]*"{AFTER_NAME}')
_BARE_STARTS = ('{"name"', "{'name'", '{"type"', '{"parameters"', '{"arguments"')
_LONGEST_OPENING = 1024  # characters of blank space and markers before a call; it is read again for each token
_FORCED_HEAD = re.compile(r'.*?\{"name": "([^"]*)", "arguments": ', re.DOTALL)


@dataclass(slots=True)
class CallPart:
    """Part of the call numbered `index`. Its first part has the name."""

    index: int
    name: str | None
    arguments: str


@dataclass(slots=True)
class Thought:
    text: str


Parts = list[str | Thought | CallPart]  # a string is ordinary content; no part is empty


class Reader(Protocol):
    @property
    def calls(self) -> int: ...

    def feed(self, text: str, final: bool) -> Parts: ...


def call_head(name: str) -> str:
    """A forced call, up to its arguments."""
    return f'{{"name": "{name}", "arguments": '


def call_starts(call_format: CallFormat) -> tuple[str, ...]:
    """The texts with which a call may begin."""
    return tuple(filter(None, (*call_format.openers, *HERMES.openers, call_format.unmarked, *_BARE_STARTS)))


class TextReader:
    """For an answer that can hold no call."""

    calls = 0

    def feed(self, text: str, final: bool) -> Parts:
        return [text] if text else []


class ForcedReader:
    """Reads what `forcing_grammar` allows. Arguments are passed on as they come."""

    def __init__(self, named: str | None) -> None:
        self.calls = 0
        self._head = call_head(named) if named else ""
        self._arguments: Brackets | None = None

    def feed(self, text: str, final: bool) -> Parts:
        parts: Parts = []
        while text:
            name = None
            if self._arguments is None:
                self._head += text
                if not (head := _FORCED_HEAD.match(self._head)):
                    break
                name, text = head[1], self._head[head.end() :]
                self._head = ""
                self._arguments = Brackets()
                self.calls += 1
            end = self._arguments.end(text)
            parts.append(CallPart(self.calls - 1, name, text[:end]))
            if end is None:
                break
            text = text[end:]
            self._arguments = None
        return parts


class AutoReader:
    """Finds calls in free text: after an opener, or as JSON that begins the reply (Llama 3).

    A call is held until its body ends. If it then is no call of an offered function, it is content after all.
    Hermes' markers count in every format, as any model may be told to use them. But a `guarded` reader takes only
    the forms that `guarding_grammar` checks, and with `only_first` no call can follow content.
    """

    def __init__(
        self,
        call_format: CallFormat,
        functions: Mapping[str, Signature],
        *,
        parallel: bool = True,
        guarded: bool = False,
        only_first: bool = False,
    ) -> None:
        self.calls = 0
        self._format = call_format
        self._functions = functions
        self._parallel = parallel
        self._guarded = guarded
        self._only_first = only_first
        self._openers = call_format.openers if guarded else (*call_format.openers, *HERMES.openers)
        self._closers = tuple(dict.fromkeys((*call_format.closers, HERMES.closer)))
        self._unmarked = (call_format.unmarked,) if call_format.unmarked and not guarded else ()
        self._starts = StopStrings([*self._openers, *self._unmarked])
        self._state: Literal["opening", "content", "call"] = "opening"  # opening: at the start, or after a call
        self._held = ""
        self._has_opener = False
        self._written: list[str] = []
        self._body: Body = JsonBody()
        self._start_finder = StopFinder(self._starts)

    def feed(self, text: str, final: bool) -> Parts:
        parts: Parts = []
        # Each state takes some of the text, and returns what is left for the next.
        while text or (final and self._written):
            match self._state:
                case "opening":
                    text = self._read_opening(text, parts)
                case "content":
                    text = self._read_content(text, parts)
                case "call":
                    text = self._read_call(text, final, parts)
        if final and not self._holds_only_the_end_of_a_call():
            parts.append(self._held)
        return [part for part in parts if part]

    def _holds_only_the_end_of_a_call(self) -> bool:
        after_call = self.calls > 0 and self._state == "opening"
        return after_call and _may_become(self._after_closer(self._held).rstrip(), self._closers)

    def _after_closer(self, text: str) -> str:
        for closer in self._closers:
            text = text.lstrip().removeprefix(closer)
        return text.lstrip().lstrip(";,").lstrip()

    def _read_opening(self, text: str, parts: Parts) -> str:
        """Holds text until it is clear whether a call begins here."""
        self._held += text
        opening = self._held[:_LONGEST_OPENING]
        rest = self._after_closer(opening) if self.calls else opening.lstrip()
        opener = _first_at_start(rest, self._openers)
        body: Body | None = None
        if opener:
            rest = rest.removeprefix(opener).lstrip()
            undecided = not rest
            if rest:
                body = self._format.body(rest[0])
        else:
            squeezed = "".join(rest.split())
            markers = (*self._openers, *self._closers, *self._unmarked)
            undecided = _may_become(rest, markers) or _may_become(squeezed, _BARE_STARTS)
            if squeezed.startswith(_BARE_STARTS) or rest.startswith(self._unmarked):
                body = self._format.body(rest[0])
        skipped = opening.removesuffix(rest)
        rest = self._held[len(skipped) :]
        if body:
            self._state = "call"
            self._held = skipped
            self._has_opener = bool(opener)
            self._body = body
            return rest
        if undecided and len(opening) < _LONGEST_OPENING:
            return ""
        if opener or not self.calls:
            parts.append(skipped)
        self._begin_content()
        return rest

    def _begin_content(self) -> None:
        self._state = "content"
        self._held = ""
        self._start_finder = StopFinder(self._starts)

    def _read_content(self, text: str, parts: Parts) -> str:
        content = text if self._only_first else self._start_finder.feed(text)
        parts.append(content)
        rest = (self._held + text)[len(content) :]
        if self._start_finder.matched is None:
            self._held = rest
            return ""
        self._state = "opening"
        self._held = ""
        return rest

    def _read_call(self, text: str, final: bool, parts: Parts) -> str:
        length = self._body.length(text, final)
        self._written.append(text)
        if length is None and not final:
            return ""
        written = "".join(self._written)
        self._written.clear()
        if length is None:  # cut short
            parts.append(self._held + written)
            self._begin_content()
            return ""
        written, rest = written[:length], written[length:]
        calls = self._body.calls(written, self._functions)
        offered = all(name in self._functions and arguments.startswith("{") for name, arguments in calls)
        if not calls or not offered or self._escaped_the_grammar(written):
            parts.append(self._held + written)
            self._begin_content()
            return rest
        for name, arguments in calls:
            if self._parallel or not self.calls:
                parts.append(CallPart(self.calls, name, arguments))
                self.calls += 1
        if self._format.unmarked:  # after a call, even a grammar has checked these
            self._unmarked = (self._format.unmarked,)
        self._state = "opening"
        self._held = ""
        return rest

    def _escaped_the_grammar(self, written: str) -> bool:
        """Whether the grammar took this for free text, and so has not checked its arguments."""
        if not self._guarded or self._has_opener or self.calls:
            return False
        return not _GUARDED_HEAD.match(self._held + written)


def _first_at_start(text: str, markers: tuple[str, ...]) -> str:
    return next((marker for marker in markers if text.startswith(marker)), "")


def _may_become(text: str, markers: tuple[str, ...]) -> bool:
    return any(marker.startswith(text) for marker in markers)
