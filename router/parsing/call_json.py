"""JSON as models write it in tool calls. Numbers keep their digits: nothing passes through a float."""

import ast
import json
import re
from contextlib import suppress

import msgspec

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them in a history

_MAY_NEED_MENDING = re.compile(
    r"""  "(?:[^"\\]|\\.)*+"?  |  '(?:[^'\\]|\\.)*+'?  |  \b(?:True|False|None)\b  |  ,(?=\s*[]}])  """,
    re.VERBOSE | re.DOTALL,
)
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
