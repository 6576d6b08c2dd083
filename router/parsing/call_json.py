"""JSON as models write it in tool calls. Numbers keep their digits: nothing passes through a float."""

import ast
import json
import re
from contextlib import suppress

import msgspec

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them in a history

_STRING = r"""(?:"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)"""
_BARE_KEY = r"""(?<=[{,])(?P<key>[^][{},:<"']++)(?=:)"""
_MAY_NEED_MENDING = re.compile(rf"{_STRING}|\b(?:True|False|None)\b|,(?=\s*[]}}])", re.DOTALL)
# With any other escape, as in 'C:\new\dir', there is no telling which backslashes are meant to stay.
_PYTHON_ESCAPES = re.compile(r"""(?:[^\\]|\\[\\'"nrtxuU])*+""")


class Brackets:
    """Finds the end of an object or an array that arrives in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._quote = ""  # that began the string which is being read
        self._escaped = False
        self._previous = ""  # the last letter outside strings that is not blank

    def end(self, text: str) -> int | None:
        """Where in this piece it ends. One that was left open ends before the next tag."""
        for position, letter in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._quote:
                self._escaped = letter == "\\"
                if letter == self._quote:
                    self._quote = ""
            elif not letter.isspace():
                if letter == '"' or (letter == "'" and self._previous in "{[,:"):
                    self._quote = letter
                elif letter in "{[":
                    self._depth += 1
                elif letter in "}]":
                    self._depth -= 1
                    if self._depth == 0:
                        return position + 1
                elif letter == "<":
                    return position
                self._previous = letter
        return None


class QuotedBrackets(Brackets):
    """The same, where a string may also stand between two of `quote`, with nothing in it escaped."""

    def __init__(self, quote: str) -> None:
        super().__init__()
        self._long_quote = quote
        self._matched = ""  # the start of a quote, with which the text so far ends
        self._is_quoted = False

    def end(self, text: str) -> int | None:
        for position, letter in enumerate(text):
            if not self._quote:
                self._follow_quote(letter)
                if self._matched or self._is_quoted:
                    continue
            if super().end(letter) is not None:
                return position + 1
        return None

    def _follow_quote(self, letter: str) -> None:
        self._matched += letter
        while not self._long_quote.startswith(self._matched):
            self._matched = self._matched[1:]
        if self._matched == self._long_quote:
            self._is_quoted = not self._is_quoted


def with_json_quotes(text: str, quote: str) -> str:
    """Gives JSON's quotes to the strings that stand between two of `quote`, and to the keys that have none."""

    def quoted(found: re.Match[str]) -> str:
        if found["string"] is not None:
            return json_line(found["string"])
        return json_line(found["key"].strip()) if found["key"] else found[0]

    string = rf"{re.escape(quote)}(?P<string>.*?){re.escape(quote)}"
    return re.sub(f"{string}|{_STRING}|{_BARE_KEY}", quoted, text, flags=re.DOTALL)


def mended(text: str) -> str | None:
    """The text as valid JSON, if it is that already or has only slips with one meaning.

    Those are raw control characters in a string, Python's literals, and a comma before a closing bracket.
    """
    if is_json(text):
        return text
    with suppress(ValueError, SyntaxError):
        text = _MAY_NEED_MENDING.sub(lambda found: _mend(found[0]), text)
        if is_json(text):
            return text
    return None


def _mend(word: str) -> str:
    if word == ",":
        return ""
    if word in PYTHON_WORDS:
        return PYTHON_WORDS[word]
    with suppress(ValueError):
        return json_line(json.loads(word, strict=False))
    if not _PYTHON_ESCAPES.fullmatch(word):
        raise ValueError("Unknown escape")
    return json_line(ast.literal_eval(word))


def is_json(text: str) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(text, type=msgspec.Raw)
        return True
    return False


def json_line(value: object) -> str:
    """With a space after each separator, as models write JSON."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
