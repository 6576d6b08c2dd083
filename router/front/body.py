"""From untrusted JSON to a typed request, or to one sentence that names the fault."""

import re
from typing import TypeVar

import msgspec

from baton.router.front.unsupported import UNSUPPORTED, Neutral, supported
from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.intake.json_input import JsonReader

T = TypeVar("T")

_FAULT_AND_PATH = re.compile(r"(.*) - at `(?:key` in `)?\$\.?(.*)`", re.DOTALL)  # in msgspec's errors
_WHOLE_OR_HALF = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)  # of JSON's escapes


def parse(raw: bytes, kind: type[T], unsupported: Neutral = UNSUPPORTED, *, has_token_ids: bool = False) -> T:
    most_values = limits.JSON_VALUES_WITH_TOKEN_IDS if has_token_ids else limits.JSON_VALUES
    fields = JsonReader("The request body", most_values=most_values).load(raw)
    return convert(fields, kind, unsupported)


def without_half_surrogates(raw: bytes) -> bytes:
    """An agent in JavaScript may cut a tool's output inside a surrogate pair, and then sends that half for good."""
    return _WHOLE_OR_HALF.sub(lambda found: found[1] or rb"\ufffd", raw)


def convert(fields: object, kind: type[T], unsupported: Neutral = UNSUPPORTED) -> T:
    """Check a request's fields against their types."""
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object.")
    try:
        return msgspec.convert(supported(fields, unsupported, getattr(kind, "__struct_fields__", ())), kind)
    except msgspec.ValidationError as error:
        if found := _FAULT_AND_PATH.fullmatch(str(error)):
            fault, path = found.groups()
            raise RequestError(f"Invalid {path}: {fault}.", path) from None
        missing = re.search(r"field `(\w+)`", str(error))
        raise RequestError(f"Invalid request: {error}.", missing[1] if missing else None) from None
