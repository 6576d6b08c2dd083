"""Brings a schema's numbers within what llguidance can say. It reads each as a double, and spells it as an int64."""

import math
from decimal import Decimal

from baton.router.intake.errors import RequestError
from baton.router.intake.params import Schema
from baton.router.schemas.parts import types_of

_EXACT = 2**53  # up to here, a double holds every integer
_INT64_MAX = 2**63 - 1  # no double holds it, but the cast of the nearest one stops there
_LARGEST = 2**63 - 1024  # the last double within int64
_SMALLEST = 1e-50  # each leading zero nests llguidance's regex deeper
_LONGEST = 2**31 - 1  # more characters, items or properties than any reply has
# Each bound, with the sign that makes it an upper one.
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}


def respell_numbers(schema: Schema, field: str) -> None:
    """Bounds move only inwards, so every answer is still within the client's."""
    for key, sign in _BOUNDS.items():
        bound = schema.get(key)
        if isinstance(bound, bool) or not isinstance(bound, int | float):
            continue
        if key == "maximum" and bound >= _INT64_MAX and "number" not in types_of([schema]):
            schema[key] = _INT64_MAX
        else:
            schema[key] = sign * _at_most(sign * bound)
    for key in ("maxLength", "maxItems", "maxProperties"):
        if isinstance(schema.get(key), int | float) and schema[key] >= _LONGEST:
            del schema[key]
    _check_constants([schema.get("const"), schema.get("enum")], field)


def _at_most(bound: float) -> float:
    if 0 < bound < _SMALLEST:
        return 0
    if -_SMALLEST < bound < 0:
        return -_SMALLEST
    if abs(bound) <= _EXACT or bound < -_LARGEST:  # llguidance refuses the latter
        return bound
    bound = min(bound, _LARGEST)
    below = float(bound)
    # Among fractions it spells a double by its shortest digits, which may be above it.
    while below > bound or int(Decimal(repr(below))) > bound:
        below = math.nextafter(below, -math.inf)
    return int(below)


def _check_constants(value: object, field: str) -> None:
    """llguidance would write a nearby number instead."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            _check_constants(each, field)
    elif isinstance(value, int | float) and abs(value) > _EXACT and value != _INT64_MAX:
        raise RequestError(f"{field} has the constant {value}, which is too large to keep exact; use a string.", field)
