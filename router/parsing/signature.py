"""What a function's schema says about its parameters, for formats that write a value without its type."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from sys import getsizeof

import msgspec

from baton.router.intake.params import Schema
from baton.router.parsing.call_json import PYTHON_WORDS, is_json, mended
from baton.router.schemas.parts import TYPES, Document, types_of, values_of

_INTEGER = re.compile(r"-?\d+")
_TYPE_BY_FIRST_LETTER = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
# Tools that no validator has seen often name Python's types.
_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_STRING_KEYWORDS = frozenset(("pattern", "minLength", "maxLength"))
_MALFORMED = (TypeError, AttributeError, ValueError, RecursionError)


@dataclass(frozen=True, slots=True)
class Parameter:
    types: frozenset[str] = TYPES
    words: frozenset[str] = frozenset()  # strings of its enum that look like other values

    def value(self, text: str) -> str | msgspec.Raw:
        """A template writes a string as it is, and any other value as JSON or as Python prints it."""
        spelled = PYTHON_WORDS.get(text.strip(), text.strip())
        if "string" not in self.types:
            as_json = mended(spelled)
            return text if as_json is None else msgspec.Raw(as_json)
        if text in self.words or text != text.strip() or not is_json(spelled):
            return text
        kind = _TYPE_BY_FIRST_LETTER.get(spelled[0], "number")
        if _INTEGER.fullmatch(spelled):
            kind = "integer"
        return msgspec.Raw(spelled) if kind in self.types - {"string"} else text


@dataclass(frozen=True, slots=True)
class Signature:
    named: Mapping[str, Parameter] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    others: Parameter | None = Parameter()  # None, if the schema expects no others

    def expects(self, key: str) -> bool:
        return key in self.named or self.others is not None

    def parameter(self, key: str) -> Parameter:
        return self.named.get(key) or self.others or Parameter()

    def size(self) -> int:
        """In bytes."""
        sets = [self.required]
        for parameter in [*self.named.values(), self.others or Parameter()]:
            sets += [parameter.types, parameter.words]
        texts = [*self.named, *(text for each in sets for text in each)]
        return sum(map(getsizeof, [self.named, *self.named.values(), *sets, *texts]))


def read_signature(schema: Schema) -> Signature:
    """Nobody has checked the schema, and a call needs none. So a malformed part of it says nothing."""
    try:
        return _Resolver(schema).signature()
    except _MALFORMED:
        return Signature()


class _Resolver:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._document = Document(root)
        self._types: dict[int, frozenset[str]] = {}  # by the id of a schema

    def signature(self) -> Signature:
        always = {id(part): part for part in self._document.parts([self._root])}
        for_all: dict[str, list[object]] = {}
        for_some: dict[str, list[object]] = {}  # in the alternatives of a union
        others: list[object] = []
        for part in self._document.parts([self._root], with_unions=True):
            for key, schema in (part.get("properties") or {}).items():
                (for_all if id(part) in always else for_some).setdefault(key, []).append(schema)
            others += part.get("patternProperties", {}).values()
            if part.get("additionalProperties", False) is not False:
                others.append(part["additionalProperties"])
        named = {key: self._parameter(for_all.get(key, ()), for_some.get(key, ())) for key in for_all | for_some}
        required = frozenset(key for part in always.values() for key in part.get("required") or ())
        if named and not others:
            return Signature(named, required, others=None)
        return Signature(named, required, self._parameter((), others))

    def _parameter(self, all_of: Sequence[object], any_of: Sequence[object]) -> Parameter:
        try:
            types = TYPES.intersection(*map(self._types_of, all_of), self._union(any_of))
            parts = self._document.parts([*all_of, *any_of], with_unions=True)
            values = [value for part in parts for value in values_of([part]) or ()]
        except _MALFORMED:
            return Parameter()
        if types == {"string"}:
            return Parameter(types)
        words = (value for value in values if isinstance(value, str) and is_json(PYTHON_WORDS.get(value, value)))
        return Parameter(types or TYPES, frozenset(words))

    def _union(self, alternatives: Sequence[object]) -> frozenset[str]:
        if not alternatives:
            return TYPES
        return frozenset().union(*map(self._types_of, alternatives))

    def _types_of(self, schema: object) -> frozenset[str]:
        if not isinstance(schema, dict):
            return frozenset() if schema is False else TYPES
        if id(schema) not in self._types:
            self._types[id(schema)] = frozenset()  # an alternative that leads back here adds nothing
            self._types[id(schema)] = self._resolve(schema)
        return self._types[id(schema)]

    def _resolve(self, schema: Schema) -> frozenset[str]:
        types = types_of([_with_known_types(schema)])
        types &= self._union(schema.get("anyOf", ())) & self._union(schema.get("oneOf", ()))
        types = types.intersection(*map(self._types_of, schema.get("allOf", ())))
        if "$ref" in schema:
            types &= self._types_of(self._document.target(schema["$ref"]))
        if schema.get("nullable") is True:  # OpenAPI 3.0
            types |= {"null"}
        return types


def _with_known_types(schema: Schema) -> Schema:
    named = schema.get("type") or []
    if not named and schema.keys() & _STRING_KEYWORDS and not schema.keys() & {"anyOf", "oneOf"}:
        named = "string"
    names = [str(name).lower() for name in ([named] if isinstance(named, str) else named)]
    names = [_PYTHON_TYPES.get(name, name) for name in names]
    return {**schema, "type": names if names and TYPES.issuperset(names) else TYPES}
