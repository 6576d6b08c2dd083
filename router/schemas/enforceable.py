"""Turns a client's JSON schema into one that llguidance can enforce.

Every step but one only narrows the schema, so the output still fits the one that the client sent. That one drops
the formats that llguidance does not know, which JSON Schema lets a validator ignore too.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from operator import itemgetter

import msgspec

from baton.router.intake.errors import RequestError
from baton.router.intake.params import Schema
from baton.router.schemas.difference import OneOfError
from baton.router.schemas.numbers import respell_numbers
from baton.router.schemas.one_of import Separator
from baton.router.schemas.parts import Document

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"  # how zod's pattern for an email begins; the format forbids those dots too
_SAY_NOTHING_OF_A_NAME = ("$ref", "allOf", "type", "title", "description")
_COMBINATORS = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
# A schema with one of these says for itself which other properties may come.
_OTHER_PROPERTIES = frozenset(("additionalProperties", "unevaluatedProperties", "minProperties", "enum", "const"))
_STRUCTURE = _OTHER_PROPERTIES | {"properties", "required", "patternProperties", "items", "prefixItems"}


def enforceable(schema: Schema, field: str) -> Schema:
    copy = deepcopy(schema)
    # A keyword with a value of the wrong type ends this early, and llguidance then names it.
    with suppress(TypeError, AttributeError, ValueError):
        pairs = zip(Document(copy).schemas(), Document(schema).schemas(), strict=True)
        unions = [(own, sent["oneOf"]) for own, sent in pairs if "oneOf" in own]
        _close(copy)
        try:
            Separator(copy, schema).separate(unions)
        except OneOfError as error:
            raise RequestError(f"{field} has a oneOf that {error}; use anyOf.", field) from None
        document = Document(copy)
        for subschema in document.schemas():
            subschema.pop("discriminator", None)  # OpenAPI's hint, which llguidance cannot have in a recursive schema
            _respell_strings(subschema)
            _respell_property_names(subschema, document)
            respell_numbers(subschema, field)
    return copy


def _respell_strings(schema: Schema) -> None:
    if "format" in schema and schema["format"] not in _FORMATS:
        version = re.fullmatch(r"uuid([1-8])", str(schema.pop("format")))  # pydantic's
        if version and "pattern" not in schema:
            schema.update(format="uuid", pattern=f"^.{{14}}{version[1]}.{{4}}[89ab]")
    if schema.get("format") == "email" and schema.get("pattern", "").startswith(_NO_STRAY_DOTS):
        schema["pattern"] = "^" + schema["pattern"].removeprefix(_NO_STRAY_DOTS)
    # Such as the string form of pydantic's Decimal, which may also be a number, and zod's "undefined".
    if possible := [alternative for alternative in schema.get("anyOf", ()) if not _is_impossible(alternative)]:
        schema["anyOf"] = possible


def _is_impossible(schema: object) -> bool:
    return isinstance(schema, dict) and (schema.get("not") == {} or bool(_LOOKAROUND.search(schema.get("pattern", ""))))


def _respell_property_names(schema: Schema, document: Document) -> None:
    """The keys of a map, which pydantic and zod describe with a keyword that llguidance lacks."""
    if "propertyNames" not in schema or schema.keys() & {"properties", "patternProperties"}:
        return
    parts = document.parts([schema["propertyNames"]])
    rules = [(key, value) for part in parts for key, value in part.items() if key not in _SAY_NOTHING_OF_A_NAME]
    values = schema.get("additionalProperties", True)
    match rules:
        case []:
            pass
        case [("const", str(name))]:
            schema.update(properties={name: values}, additionalProperties=False)
        case [("enum", list(names))]:
            schema.update(properties=dict.fromkeys(map(str, names), values), additionalProperties=False)
        case _ if pattern := _as_pattern(rules):
            schema.update(patternProperties={pattern: values}, additionalProperties=False)
        case _:
            return
    del schema["propertyNames"]


def _as_pattern(rules: list[tuple[str, object]]) -> str | None:
    """These rules for a string as one regex, where that is possible."""
    match sorted(rules, key=itemgetter(0)):
        case [("pattern", str(pattern))]:
            return pattern
        case [("format", "uuid")]:
            return "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
        case [("minLength", int(least))]:
            return f"^(?s:.){{{least},}}$"
        case [("maxLength", int(most))]:
            return f"^(?s:.){{0,{most}}}$"
        case [("maxLength", int(most)), ("minLength", int(least))]:
            return f"^(?s:.){{{least},{most}}}$"
    return None


def _close(schema: Schema) -> None:
    """Closes objects to the properties that they do not list, as vLLM and SGLang do by default.

    JSON Schema allows those unless told otherwise, and a model that may invent properties often never stops.
    """
    subschemas = list(_subschemas(schema))
    # A reference within an intersection may add properties to any other subschema.
    if any(_is_intersection(each) and b'"$ref"' in msgspec.json.encode(each) for each in subschemas):
        return
    for subschema in subschemas:
        if not _is_intersection(subschema) and _lists_every_property(subschema):
            subschema["additionalProperties"] = False


def _subschemas(schema: object) -> Iterator[Schema]:
    """A schema and those within it, but not the operands of an intersection: each lists only some properties."""
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        if not _is_intersection(schema):
            for key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
                yield from _subschemas(schema.get(key))
            for key in ("properties", "$defs", "definitions"):
                if isinstance(named := schema.get(key), dict):
                    yield from _subschemas(list(named.values()))


def _is_intersection(schema: Schema) -> bool:
    """Whether one value must fit several schemas at once."""
    all_of = schema.get("allOf")
    if "patternProperties" in schema or (isinstance(all_of, list) and len(all_of) > 1):
        return True
    operands = len(schema.keys() & _COMBINATORS)
    if schema.keys() & _STRUCTURE:
        operands += 1
    return operands > 1


def _lists_every_property(schema: Schema) -> bool:
    listed = schema.get("properties")
    required = schema.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and not schema.keys() & _OTHER_PROPERTIES
    )
