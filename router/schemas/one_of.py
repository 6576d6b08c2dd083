"""Takes out of each alternative of a `oneOf` the values that fit another, since a grammar can only treat it as `anyOf`.

Exactly those values go, or the schema is refused. But a `pattern` or a `format` is trusted to tell strings apart, and
`_assumptions` are tried before a refusal.
"""

from collections.abc import Iterator
from hashlib import sha256
from math import prod
from typing import Any

import msgspec

from baton.router.intake.params import Schema
from baton.router.schemas.difference import ALWAYS, NOTES, Difference, OneOfError
from baton.router.schemas.parts import Document, listed_by, of_property, required_by, types_of, values_of

_IMPOSSIBLE: Schema = {"anyOf": []}
_MOST_TO_COMPARE = 8  # alternatives, pair by pair, where a discriminator would spare that
_MOST_COMBINATIONS = 256  # of ways, for one alternative; the grammar spells each out


class Separator:
    """Changes `narrowed`, which began as a copy of the client's schema."""

    def __init__(self, narrowed: Schema, original: Schema) -> None:
        self._narrowed = Document(narrowed)
        self._original = Document(original)
        self._root = narrowed
        self._difference = Difference(self._narrowed, self._original, len(msgspec.json.encode(original)))
        self._definitions: dict[str, tuple[str, list[Schema]]] = {}

    def separate(self, unions: list[tuple[Schema, list[object]]]) -> None:
        """Changes each schema's `oneOf`, which comes with its alternatives as the client sent them."""
        for schema, originals in unions:
            around = {key: value for key, value in schema.items() if key != "oneOf"}
            if self._are_tagged(around, originals):
                continue
            tag = _tag_required(around)
            if len(originals) > _MOST_TO_COMPARE and tag and self._are_tagged(around | tag[0], originals):
                schema["oneOf"] = [self._with_conditions(own, tag) for own in schema["oneOf"]]
                continue
            schema["oneOf"] = [
                self._alone(around, own, originals[:index] + originals[index + 1 :])
                for index, own in enumerate(schema["oneOf"])
            ]
            if all(alternative is False for alternative in schema["oneOf"]):
                raise OneOfError("has no value that fits only one alternative")
        for name, (reference, conditions) in self._definitions.items():
            definition = {"allOf": [self._narrowed.target(reference), *conditions]}
            self._difference.count(len(msgspec.json.encode(definition)) // 16)
            self._root.setdefault("$defs", {})[name] = definition

    def _are_tagged(self, around: Schema, alternatives: list[object]) -> bool:
        """Whether their values differ, or those of a required property do. This spares comparing every pair."""
        parts = [self._original.parts([alternative]) for alternative in alternatives]
        if _all_differ(parts):
            return True
        if any(types_of([around, *each]) != {"object"} for each in parts):
            return False
        tags = sorted(set.intersection(*(required_by([around, *each]) for each in parts)))
        return any(_all_differ([self._original.parts(of_property(each, tag)) for each in parts]) for tag in tags)

    def _alone(self, around: Schema, own: object, others: list[object]) -> object:
        """The alternative without the values of the others."""
        for assumed in self._assumptions(around, own, others):
            conditions = self._conditions([around, own, *assumed], others)
            if conditions is not None:
                return self._with_conditions(own, conditions + assumed)
        raise OneOfError("overlaps in a way which no grammar can rule out")

    def _with_conditions(self, own: object, conditions: list[Schema]) -> object:
        if _IMPOSSIBLE in conditions:
            return False
        if not conditions:
            return own
        match own:
            case {"$ref": str(reference), **rest} if rest.keys() <= NOTES:
                # llguidance cannot add conditions to a recursive reference, so it gets a definition of its own.
                name = "baton-" + sha256(msgspec.json.encode([reference, conditions])).hexdigest()[:16]
                self._definitions[name] = (reference, conditions)
                return {"$ref": f"#/$defs/{name}"}
        return {"allOf": [own, *conditions]}

    def _assumptions(self, around: Schema, own: object, others: list[object]) -> Iterator[list[Schema]]:
        """None at first, and then what the schema's author means without saying it."""
        yield []
        if assumed := _tag_required(around):
            yield assumed
        mine = self._narrowed.parts([around, own, *assumed], with_unions=True)
        stated = {key for part in mine for key in part}
        if "properties" in stated and not stated & {"additionalProperties", "patternProperties"}:
            # As elsewhere, an object gets only the properties that it lists.
            foreign = listed_by(self._original.parts(others, with_unions=True)) - listed_by(mine)
            yield [*assumed, {"properties": dict.fromkeys(sorted(foreign), False)}]

    def _conditions(self, own: list[object], others: list[object]) -> list[Schema] | None:
        """One for each other alternative that overlaps. None, if they cannot be spelled."""
        needs: dict[bytes, int] = {}  # the number of ways in each different list
        can_be_spelled = True
        for other in others:
            ways = self._difference.ways(own, other)
            if ways is None:
                can_be_spelled = False
            elif not ways:
                return [_IMPOSSIBLE]
            elif ways != ALWAYS:
                needs[msgspec.json.encode(ways)] = len(ways)
        if not can_be_spelled or prod(needs.values()) > _MOST_COMBINATIONS:
            return None
        return [{"anyOf": msgspec.json.decode(ways)} for ways in needs]


def _tag_required(schema: Schema) -> list[Schema]:
    """OpenAPI and pydantic demand the property that a `discriminator` names, even where it has a default."""
    if "propertyName" not in schema.get("discriminator", ()):
        return []
    return [{"required": [schema["discriminator"]["propertyName"]]}]


def _all_differ(alternatives: list[list[Schema]]) -> bool:
    values = [values_of(parts) for parts in alternatives]
    keys = [_key(value) for each in values for value in each or ()]
    return None not in values and len(set(keys)) == len(keys)


def _key(value: Any) -> object:
    """Equal for equal JSON values. All arrays count as one value, and so do all objects."""
    return type(value) if isinstance(value, list | dict) else (isinstance(value, bool), value)
