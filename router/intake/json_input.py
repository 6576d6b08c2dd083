"""Parses JSON that a client wrote: a request's body, or a schema or a tool call's arguments inside one.

A parser in C builds an object for each value and holds the interpreter lock throughout, which stops the event loop
even from another thread. So values are counted before they are built, and a large text is parsed with pauses.
"""

import codecs
import json
import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec

from baton.router.intake import limits
from baton.router.intake.errors import RequestError

_AT_ONCE = 2**19  # bytes that one call handles in a few milliseconds
_TOKEN_ID_DIGITS = 10
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


class NotJsonError(RequestError):
    """The text is within the limits, but does not parse."""


def load_json(raw: bytes, name: str = "The request body", param: str | None = None) -> Any:
    return JsonReader(name, param).load(raw)


class JsonReader:
    """All the texts that one reader loads share the limits. `name` and `param` say in an error what they are."""

    def __init__(self, name: str, param: str | None = None, most_values: int = limits.JSON_VALUES) -> None:
        self._name = name
        self._param = param
        self._most_values = most_values
        self._commas = 0
        self._quotes = 0
        self._brackets = 0
        self._number_characters = 0

    def load(self, raw: bytes) -> Any:
        raw = raw.removeprefix(codecs.BOM_UTF8)
        self._check_shape(raw)
        try:
            if len(raw) <= _AT_ONCE:
                return msgspec.json.decode(raw)
            return self._decode_with_pauses(raw)
        except (msgspec.DecodeError, ValueError) as error:
            raise NotJsonError(f"{self._name} is not valid JSON ({error}).", self._param) from None

    def _check_shape(self, raw: bytes) -> None:
        depth = 0
        for punctuation, quotes in _punctuation(raw):
            brackets = punctuation.replace(b",", b"")
            self._commas += len(punctuation) - len(brackets)
            self._brackets += len(brackets)
            self._quotes += quotes
            if self._commas > self._most_values:
                raise self._refusal(f"has more than {self._most_values} values")
            if self._brackets > 2 * limits.JSON_CONTAINERS:
                raise self._refusal(f"has more than {limits.JSON_CONTAINERS} arrays and objects")
            if self._quotes > 2 * limits.JSON_STRINGS:
                raise self._refusal(f"has more than {limits.JSON_STRINGS} strings")
            depths = list(accumulate((_DEPTH_CHANGE[bracket] for bracket in brackets), initial=depth))
            if max(depths) > limits.NESTING:
                raise self._refusal(f"is nested more than {limits.NESTING} deep")
            depth = depths[-1]

    def _decode_with_pauses(self, raw: bytes) -> Any:
        """The hooks are Python functions, and each call of one lets another thread run."""
        msgspec.json.decode(raw, type=msgspec.Raw)  # builds nothing, and refuses NaN and lone surrogates
        return json.loads(raw.decode(), parse_int=self._integer, parse_float=self._float, object_hook=lambda it: it)

    def _integer(self, text: str) -> int:
        if len(text) > _TOKEN_ID_DIGITS:
            self._count_number(text)
        return int(text)

    def _float(self, text: str) -> float:
        self._count_number(text)
        number = float(text)
        if math.isinf(number):
            raise ValueError("Number out of range")
        return number

    def _count_number(self, text: str) -> None:
        """Fractions and long integers are slow to write out again, as a template or a grammar may do."""
        self._number_characters += len(text)
        if self._number_characters > limits.JSON_NUMBER_CHARACTERS:
            raise self._refusal(f"has more than {limits.JSON_NUMBER_CHARACTERS} characters of numbers")

    def _refusal(self, fault: str) -> RequestError:
        return RequestError(f"{self._name} {fault}.", self._param)


def _punctuation(raw: bytes) -> Iterator[tuple[bytes, int]]:
    """For each slice of the text: the brackets and commas outside strings, and how many quotes open or close one."""
    open_escape = b""
    in_string = 0
    for start in range(0, len(raw), _AT_ONCE):
        text = open_escape + raw[start : start + _AT_ONCE]
        if b"\\" in text:  # far quicker than a replacement that finds nothing
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        between_quotes = text.translate(None, _NOT_STRUCTURE).split(b'"')
        quotes = len(between_quotes) - 1
        yield b"".join(between_quotes[in_string::2]), quotes
        in_string = (in_string + quotes) % 2
