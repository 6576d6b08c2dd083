"""The values of one schema that break another, as schemas. llguidance has no `not`, so Baton spells it out.

A *way* is a schema whose values break the other. A list of ways has all such values and no more, except that a
`pattern` or a `format` is trusted to tell strings apart.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

import msgspec

from baton.router.intake.params import Schema
from baton.router.schemas.parts import (
    NUMBERS,
    Document,
    listed_by,
    of_property,
    required_by,
    type_of,
    types_of,
    values_of,
)

ALWAYS: list[Schema] = [{}]  # no value fits both
_UNSPELLABLE: Schema = {"baton-unspellable": True}  # a way that no grammar can say, such as "not an integer"
_WORK_FOR_A_BYTE = 24  # comparisons, for each byte of the schema
_MOST_WORK = 100_000
_DEPTHS = (2, 4, 8)  # most alternatives differ near the top, and a recursive one has no bottom
_LONGEST_WORDS = 200  # characters of an enum, whose complement grows with their square

NOTES = frozenset(("title", "description"))
_FEW_VALUES: dict[str, list[object]] = {"null": [None], "boolean": [False, True]}
_OPPOSITES = {
    # For each type, its bounds: the bound that breaks each, and what to add to its value.
    **dict.fromkeys(
        NUMBERS,
        (
            ("minimum", "exclusiveMaximum", 0),
            ("maximum", "exclusiveMinimum", 0),
            ("exclusiveMinimum", "maximum", 0),
            ("exclusiveMaximum", "minimum", 0),
        ),
    ),
    "string": (("minLength", "maxLength", -1), ("maxLength", "minLength", 1)),
    "array": (("minItems", "maxItems", -1), ("maxItems", "minItems", 1)),
    "object": (("minProperties", "maxProperties", -1), ("maxProperties", "minProperties", 1)),
}
_NO_OPPOSITE = {
    "array": ("uniqueItems", "contains", "additionalItems", "unevaluatedItems"),
    "object": ("patternProperties", "propertyNames", "dependentRequired", "dependencies", "unevaluatedProperties"),
}


class OneOfError(Exception):
    """Its text completes "The schema has a oneOf that…"."""


class Difference:
    """`narrowed` is what the grammar will allow, and `original` is what the client will check an answer against."""

    def __init__(self, narrowed: Document, original: Document, size: int) -> None:
        self._narrowed = narrowed
        self._original = original
        self._work_left = min(_WORK_FOR_A_BYTE * size, _MOST_WORK)

    def ways(self, own: list[object], other: object) -> list[Schema] | None:
        """For a value that fits all of `own` to break `other`. None, if no grammar can say them."""
        mine = self._parts(self._narrowed, own)
        for depth in _DEPTHS:
            ways = self._ways(mine, [other], depth)
            encoded = msgspec.json.encode(ways)
            self.count(len(encoded) // 64)
            if msgspec.json.encode(*_UNSPELLABLE) not in encoded:
                return ways
        return None

    def count(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise OneOfError("is too large to keep apart")

    def _parts(self, document: Document, schemas: Sequence[object]) -> list[Schema]:
        parts = document.parts(schemas)
        self.count(1 + sum(1 + len(part.get("enum", ())) + len(part.get("required", ())) for part in parts) // 8)
        return parts

    def _ways(self, mine: list[Schema], others: Sequence[object], depth: int) -> list[Schema]:
        """All the ways for a value that fits `mine` to break one of `others`."""
        self.count(2)
        shared = self._original.parts([{"$ref": part["$ref"]} for part in mine if "$ref" in part])
        theirs = [part for part in self._parts(self._original, others) if not any(part is each for each in shared)]
        if all(part.keys() <= {"allOf", "$ref", *NOTES} for part in theirs):
            return []
        if depth == 0:
            return [_UNSPELLABLE]
        ways = _any_of(self._ways_by_type(mine, theirs, depth))
        if ways == ALWAYS:
            return ways
        for index, part in enumerate(mine):
            for key in sorted(part.keys() & {"anyOf", "oneOf"}):
                rest = [*mine[:index], {name: part[name] for name in part if name != key}, *mine[index + 1 :]]
                return self._ways_by_alternative(rest, part[key], others, depth)
        return _any_of(iter([*ways, *self._union_ways(mine, theirs, depth)]))

    def _ways_by_alternative(
        self, mine: list[Schema], alternatives: list[object], others: Sequence[object], depth: int
    ) -> list[Schema]:
        possible = [each for each in alternatives if each is not False]
        found = [self._ways(mine + self._parts(self._narrowed, [each]), others, depth - 1) for each in possible]
        if all(ways == ALWAYS for ways in found):
            return ALWAYS
        return [{"allOf": [each, {"anyOf": ways}]} for each, ways in zip(possible, found, strict=True) if ways]

    def _union_ways(self, mine: list[Schema], theirs: list[Schema], depth: int) -> Iterator[Schema]:
        """A value breaks a union by fitting no alternative, and a `oneOf` also by fitting two."""
        for part in theirs:
            for key in sorted(part.keys() & {"anyOf", "oneOf"}):
                found = [(each, self._ways(mine, [each], depth - 1)) for each in part[key]]
                reachable = [(each, ways) for each, ways in found if ways != ALWAYS]
                if not reachable:
                    yield {}
                elif all(ways for _, ways in reachable):
                    yield {"allOf": [{"anyOf": ways} for _, ways in reachable]}
                if key == "anyOf":
                    continue
                for (first, _), (second, _) in combinations(reachable, 2):
                    if self._ways(mine + self._parts(self._original, [first]), [second], depth - 1) != ALWAYS:
                        both = {"allOf": [first, second]}
                        # In the narrowed schema, these keywords would mean something else.
                        encoded = msgspec.json.encode(both)
                        yield _UNSPELLABLE if b'"$ref"' in encoded or b'"oneOf"' in encoded else both

    def _ways_by_type(self, mine: list[Schema], theirs: list[Schema], depth: int) -> Iterator[Schema]:
        their_types = types_of([{"type": part["type"]} for part in theirs if "type" in part])
        found = {}
        for kind in sorted(types_of(mine)):
            found[kind] = ALWAYS
            if kind in their_types:
                found[kind] = _any_of(self._ways_of_type(kind, mine, theirs, depth))
        if all(ways == ALWAYS for ways in found.values()):
            yield {}
        if found.get("number") == ALWAYS and found.get("integer", ALWAYS) != ALWAYS:
            found["number"] = [_UNSPELLABLE]
        if always := [kind for kind, ways in found.items() if ways == ALWAYS]:
            yield {"type": always}
        for kind, ways in found.items():
            if kind not in always and (kind != "integer" or ways != found.get("number")):
                yield from ({"type": kind, **way} for way in ways)

    def _ways_of_type(self, kind: str, mine: list[Schema], theirs: list[Schema], depth: int) -> Iterator[Schema]:
        yield from _value_ways(kind, mine, theirs)
        for part in theirs:
            new = {key: value for key, value in part.items() if not any(key in it and it[key] == value for it in mine)}
            if part.keys() & {"not", "if", *_NO_OPPOSITE.get(kind, ())} or isinstance(part.get("items"), list):
                yield _UNSPELLABLE
            if kind in NUMBERS and "multipleOf" in new:
                yield _UNSPELLABLE
            if kind == "string" and new.keys() & {"pattern", "format"}:
                yield {}
            for bound, opposite, change in _OPPOSITES.get(kind, ()):
                if isinstance(part.get(bound), bool):  # draft 4
                    yield _UNSPELLABLE
                elif bound in new and (kind in NUMBERS or new[bound] + change >= 0):
                    limit = new[bound] + change
                    yield {} if _implies(mine, opposite, limit) else {opposite: limit}
        if kind == "object":
            yield from self._object_ways(mine, theirs, depth)
        if kind == "array":
            yield from self._array_ways(mine, theirs, depth)

    def _inner_ways(self, own: list[object], others: list[object], depth: int) -> list[Schema]:
        """For a property or an item. One that cannot be there breaks nothing."""
        mine = self._parts(self._narrowed, own)
        return self._ways(mine, others, depth - 1) if types_of(mine) else []

    def _object_ways(self, mine: list[Schema], theirs: list[Schema], depth: int) -> Iterator[Schema]:
        required = required_by(mine)
        for key in sorted(required_by(theirs) - required):
            yield {} if False in of_property(mine, key) else {"properties": {key: False}}
        listed = listed_by(mine) | listed_by(theirs)
        for key in sorted(listed):
            if ways := self._inner_ways(of_property(mine, key), of_property(theirs, key), depth):
                present = {} if key in required else {"required": [key]}
                yield present if ways == ALWAYS else {**present, "properties": {key: {"anyOf": ways}}}
        if ways := self._inner_ways(of_property(mine, None), of_property(theirs, None), depth):
            yield {"minProperties": 1} if ways == ALWAYS and not listed else _UNSPELLABLE

    def _array_ways(self, mine: list[Schema], theirs: list[Schema], depth: int) -> Iterator[Schema]:
        listed = max(len(part.get("prefixItems", ())) for part in mine + theirs)
        for index in range(listed + 1):
            if _implies(mine, "maxItems", index):
                return
            ways = self._inner_ways(_of_item(mine, index), _of_item(theirs, index), depth)
            if ways == ALWAYS:
                yield {} if _implies(mine, "minItems", index + 1) else {"minItems": index + 1}
                return
            if ways and index == listed:
                yield _UNSPELLABLE  # any of the other items may be the one
            elif ways:
                yield {"minItems": index + 1, "prefixItems": [*[True] * index, {"anyOf": ways}]}


def _any_of(ways: Iterator[Schema]) -> list[Schema]:
    found = []
    for way in ways:
        if not way:
            return ALWAYS
        found.append(way)
    return found


def _implies(parts: list[Schema], bound: str, limit: float) -> bool:
    """Whether every value of the parts is within this bound."""
    side, sign = ("minimum", 1) if "min" in bound.lower() else ("maximum", -1)
    keys = (side, f"exclusive{side.title()}") if bound.endswith("imum") else (bound,)
    return any(
        (sign * part[key], "exclusive" in key) >= (sign * limit, "exclusive" in bound)
        for part in parts
        for key in keys
        if type(part.get(key)) in (int, float)
    )


def _value_ways(kind: str, mine: list[Schema], theirs: list[Schema]) -> Iterator[Schema]:
    """The ways to be in no `enum` or `const` of theirs."""
    kinds = NUMBERS if kind in NUMBERS else {kind}
    own = _FEW_VALUES.get(kind, values_of(mine))
    for part in theirs:
        for listed in ([part["const"]] if "const" in part else None, part.get("enum")):
            if listed is None:
                continue
            values = [value for value in listed if type_of(value) in kinds]
            if not values:
                yield {}
            elif kind in ("array", "object"):
                yield _UNSPELLABLE
            elif own is not None:
                candidates = {value: None for value in own if type_of(value) in kinds}
                taken = set(values)
                if free := [value for value in candidates if value not in taken]:
                    yield {} if len(free) == len(candidates) else {"enum": free}
            elif kind in NUMBERS:
                points = sorted(set(values))
                yield from ({"exclusiveMaximum": points[0]}, {"exclusiveMinimum": points[-1]})
                yield from ({"exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in pairwise(points))
            elif sum(map(len, values)) <= _LONGEST_WORDS:
                yield {"pattern": f"^({'|'.join(_other_words(set(values)))})$"}
            else:
                yield _UNSPELLABLE


def _other_words(words: set[str]) -> Iterator[str]:
    """Regexes for every other text: it stops short of a word, or strays from all of them."""

    def escaped(letters: Sequence[str]) -> str:
        return "".join(f"\\x{{{ord(letter):x}}}" for letter in letters)

    for start in sorted({word[:end] for word in words for end in range(len(word) + 1)}):
        following = sorted({word[len(start)] for word in words if word.startswith(start) and word != start})
        stray = f"[^{escaped(following)}]" if following else "(?s:.)"
        yield f"{escaped(start)}({stray}(?s:.*))" + ("" if start in words else "?")


def _of_item(parts: list[Schema], index: int) -> list[object]:
    def of_part(part: Schema) -> object:
        first = part.get("prefixItems", ())
        return first[index] if index < len(first) else part.get("items", True)

    return list(map(of_part, parts))
