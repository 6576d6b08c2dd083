"""Ways through a JSON schema: to the schemas within it, and to those that it refers to."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from baton.router.intake.params import Schema
from baton.router.intake.threads import check_time

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")

NUMBERS = frozenset(("integer", "number"))  # in a set of types, "number" stands for those that are not integers
TYPES = NUMBERS | {"null", "boolean", "string", "array", "object"}
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def walk(schema: object) -> Iterator[Schema]:
    """A schema and all those within it. One may be changed when it is yielded."""
    if isinstance(schema, list):
        for each in schema:
            yield from walk(each)
    elif isinstance(schema, dict):
        yield schema
        for key in _HOLD_SCHEMAS:
            yield from walk(schema.get(key))
        for key in _HOLD_NAMED_SCHEMAS:
            if isinstance(named := schema.get(key), dict):
                yield from walk(list(named.values()))


def type_of(value: Any) -> str:
    if type(value) in _TYPE_OF:
        return _TYPE_OF[type(value)]
    return "number" if value % 1 else "integer"


def values_of(parts: list[Schema]) -> list[Any] | None:
    """A list that holds every value that fits all the parts, if one of them gives it."""
    for part in parts:
        if "const" in part:
            return [part["const"]]
        if "enum" in part:
            return list(part["enum"])
    return None


def types_of(parts: list[Schema]) -> frozenset[str]:
    """The types that the parts' `type`, `enum` and `const` allow."""
    types = TYPES
    for part in parts:
        named = part.get("type", TYPES)
        named = {named} if isinstance(named, str) else set(named)
        if "number" in named:
            named |= NUMBERS
        types &= named
    if (values := values_of(parts)) is not None:
        types &= set(map(type_of, values))
    return types


def required_by(parts: list[Schema]) -> set[str]:
    return {key for part in parts for key in part.get("required", ())}


def listed_by(parts: list[Schema]) -> set[str]:
    return required_by(parts).union(*(part.get("properties", ()) for part in parts))


def of_property(parts: list[Schema], key: str | None) -> list[object]:
    """With no key, of the properties that are not listed."""

    def of_part(part: Schema) -> object:
        otherwise = True if "patternProperties" in part else part.get("additionalProperties", True)
        return part.get("properties", {}).get(key, otherwise)

    return list(map(of_part, parts))


class Document:
    """A whole schema, in which references are looked up."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def parts(self, schemas: Sequence[object], *, with_unions: bool = False) -> list[Schema]:
        """Schemas that a value of these must all fit: themselves, their `allOf` and what they refer to.

        `with_unions` adds those that it may fit.
        """
        check_time()  # all the work that can grow faster than a schema passes through here
        found: dict[int, Schema] = {}
        waiting = list(schemas)
        while waiting:
            schema = waiting.pop()
            if schema is False and not with_unions:
                return [{"enum": []}]
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += schema.get("allOf", ())
                if with_unions:
                    waiting += [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
                if "$ref" in schema:
                    waiting.append(self.target(schema["$ref"]))
        return list(found.values())

    def schemas(self) -> list[Schema]:
        """All of them, even those that only a reference leads to, as in OpenAPI's `components`."""
        found: dict[int, Schema] = {}
        waiting: list[object] = [self._root]
        while waiting:
            check_time()
            if id(start := waiting.pop()) in found:
                continue
            for schema in walk(start):
                found[id(schema)] = schema
                if "$ref" in schema:
                    waiting.append(self.target(schema["$ref"]))
        return list(found.values())

    def target(self, reference: str) -> object:
        if reference != "#" and not reference.startswith("#/"):
            return self._named.get(reference)
        target: Any = self._root
        with suppress(LookupError):
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            return target
        return None

    @cached_property
    def _named(self) -> dict[str, Schema]:
        schemas = list(walk(self._root))
        anchors = {f"#{schema['$anchor']}": schema for schema in schemas if "$anchor" in schema}
        return anchors | {schema["$id"]: schema for schema in schemas if "$id" in schema}
