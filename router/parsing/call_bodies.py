"""The body of a tool call, which follows its opening marker: JSON, or a name before JSON.

A call has all the arguments that the model wrote, unchanged. A body that cannot be read so gives no call.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import msgspec

from baton.router.parsing.call_json import Brackets, QuotedBrackets, mended, with_json_quotes
from baton.router.parsing.signature import Signature
from baton.router.parsing.text import StopFinder, StopStrings

_ARGUMENTS_KEYS = frozenset(("arguments", "parameters"))
_OTHER_ARGUMENTS_KEYS = frozenset(("args", "params", "input"))  # slips, unless the function has such a parameter
_LONGEST_GAP = 64  # characters after the last bracket in which more arguments are looked for
_GAP = re.compile(r"(?P<brackets>(?:\s*[]}])*)\s*(?P<comma>,\s*)?")
_KEY = re.compile(r"""(?P<brace>\{\s*)?(?P<key>(?P<quote>["']?)[\w.-]+(?P=quote))\s*:""")
_START_OF_A_KEY = re.compile(r"""(?:\{\s*)?["']?[\w.-]*["']?\s*""")
_FIELDS = {"{name}": r"(\S{1,256}?)", "{number}": r"\d*+", "{id}": r"[\w-]*+"}
_WORD_OF_A_HEAD = re.compile(r"\{\w+}|<[^<>]+>|\[\w+]|[^\s{<[]+")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Body(Protocol):
    """Reads one body, which arrives in pieces."""

    def length(self, text: str, final: bool) -> int | None:
        """Of the whole body, once that is known. It may take some of the text after the body to tell."""

    def calls(self, written: str, functions: Mapping[str, Signature]) -> list[ToolCall]:
        """The calls in the whole body. None, if it is malformed."""


class JsonBody:
    """`{"name": …, "arguments": {…}}`, or a list of those."""

    def __init__(self, brackets: Brackets | None = None) -> None:
        self._brackets = brackets or Brackets()
        self._length = 0
        self._after: str | None = None  # the text after the last bracket
        self._spare = 0  # characters of closing brackets that close nothing

    def length(self, text: str, final: bool) -> int | None:
        if self._after is None:
            end = self._brackets.end(text)
            if end is None:
                self._length += len(text)
                return None
            self._length += end
            self._after, text = "", text[end:]
        self._after = (self._after + text)[:_LONGEST_GAP]
        gap = _GAP.match(self._after)
        assert gap
        following = self._after[gap.end() :]
        if _START_OF_A_KEY.fullmatch(following) and not final and len(self._after) < _LONGEST_GAP:
            return None
        self._spare = len(gap["brackets"])
        return self._length + self._spare

    def calls(self, written: str, functions: Mapping[str, Signature]) -> list[ToolCall]:
        as_json = self._json(written)
        if as_json is None:
            return []
        try:
            listed = as_json if as_json.startswith("[") else f"[{as_json}]"
            return [_call(_text(each), functions) for each in msgspec.json.decode(listed, type=list[msgspec.Raw])]
        except (msgspec.DecodeError, ValueError, RecursionError):
            return []

    def _json(self, written: str, quote: str = "") -> str | None:
        if _leaves_arguments_outside(written, self._after or ""):
            return None
        written = written[: len(written) - self._spare]
        return mended(with_json_quotes(written, quote) if quote else written)


def _leaves_arguments_outside(written: str, after: str) -> bool:
    """As a bracket too many does, or a quote that is not escaped."""
    gap = _GAP.match(after)
    assert gap
    following = after[gap.end() :]
    if following.startswith(('"', "'")) and (gap["comma"] or not gap[0]):
        return True
    found = _KEY.match(following)
    if not found:
        return False
    if found["brace"]:  # the next call has the keys of this one
        return found["key"][1:-1] != "name" and found["key"] not in written
    return bool(found["quote"] or gap["comma"]) or found["key"] in _ARGUMENTS_KEYS


def _call(written: str, functions: Mapping[str, Signature]) -> ToolCall:
    fields = msgspec.json.decode(written, type=dict[str, msgspec.Raw])
    if len(json.loads(written, object_pairs_hook=list, parse_int=str)) != len(fields):
        raise ValueError("A key is repeated")
    name = msgspec.json.decode(fields.pop("name", b""), type=str)
    if _text(fields.get("type", b"")) == '"function"':
        del fields["type"]
    if not fields:
        return ToolCall(name, "{}")
    if len(fields) > 1 and _text(fields.get("id", b"")).startswith('"'):  # as Mistral's histories have it
        del fields["id"]
    key, value = fields.popitem()
    parameters = functions[name].named if name in functions else {}
    if fields or key not in _ARGUMENTS_KEYS | _OTHER_ARGUMENTS_KEYS.difference(parameters):
        raise ValueError("Another key may hold arguments")
    arguments = _text(value)
    if arguments.startswith('"'):  # as OpenAI's API has them
        arguments = msgspec.json.decode(arguments, type=str).strip()
    if arguments in ("", "null"):
        return ToolCall(name, "{}")
    return ToolCall(name, mended(arguments) or "")


def _text(raw: msgspec.Raw | bytes) -> str:
    return bytes(raw).decode()


class Named:
    """A head with the function's name, then its arguments as JSON, and then the markers `ends`.

    A head is plain text with `{name}`, and perhaps a call's `{number}` or `{id}`. The first head is the usual one.
    With a `quote`, strings may stand between two of those, and keys need none.
    """

    def __init__(self, *heads: str, ends: tuple[str, ...] = (), quote: str = "") -> None:
        self.heads = heads
        self.ends = ends
        self.quote = quote
        self.patterns = [_pattern_of(head) for head in heads]

    def body(self) -> Body:
        return _NamedBody(self)

    def write(self, call: ToolCall, number: int) -> str:
        return self.heads[0].format(name=call.name, number=number) + call.arguments + "".join(self.ends)


def _pattern_of(head: str) -> re.Pattern[str]:
    """Models put blank space around markers as they like."""
    words = _WORD_OF_A_HEAD.findall(head)
    return re.compile(r"\s*+".join(_FIELDS.get(word) or re.escape(word) for word in words))


class _NamedBody(JsonBody):
    def __init__(self, syntax: Named) -> None:
        super().__init__(QuotedBrackets(syntax.quote) if syntax.quote else None)
        self._syntax = syntax
        self._in_head = True
        self._end_finder = StopFinder(StopStrings(syntax.ends[-1:])) if syntax.ends else None
        self._before_end = 0  # characters that it has passed

    def length(self, text: str, final: bool) -> int | None:
        if self._in_head:
            head, brace, rest = text.partition("{")
            if self._end_finder:
                self._before_end += len(self._end_finder.feed(head))
                if self._end_finder.matched:  # so there are no arguments
                    return self._before_end
            self._length += len(head)
            self._in_head = not brace
            text = brace + rest
        return super().length(text, final)

    def calls(self, written: str, functions: Mapping[str, Signature]) -> list[ToolCall]:
        head, brace, rest = written.partition("{")
        matches = (pattern.fullmatch(head.strip()) for pattern in self._syntax.patterns)
        name = next((match[1] for match in matches if match and match[1] in functions), None)
        arguments = self._json(brace + rest, self._syntax.quote) if brace else "{}"
        if not name or not arguments or self._runs_into_the_next_call(rest):
            return []
        return [ToolCall(name, arguments)]

    def _runs_into_the_next_call(self, written: str) -> bool:
        """As a string does whose closing quote was left out: it ends where that call's first string begins."""
        if not self._syntax.quote:
            return False
        head = re.compile(self._syntax.patterns[0].pattern + r"\{")
        strings = written.split(self._syntax.quote)[1::2]
        return any(string.endswith((":", ",", "[", "{")) and head.search(string) for string in strings)
