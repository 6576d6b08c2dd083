import json
import math
import random
import sys
import uuid
from copy import deepcopy
from enum import StrEnum
from itertools import permutations
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLTokenizer

from baton.common.grammar.matchers import compile_grammar
from baton.router.grammars.grammar import from_schema
from baton.router.intake.errors import RequestError
from tests.router.front.fake import allows

A = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
B = {"properties": {"b": {"type": "integer"}}, "required": ["b"]}
REF, DEFS = {"$ref": "#/$defs/a"}, {"$defs": {"a": A}}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (A, "%s"),
        (REF | DEFS, "%s"),
        ({"items": A}, "[%s]"),
        ({"prefixItems": [A]}, "[%s]"),
        ({"additionalProperties": A}, '{"any": %s}'),
        ({"properties": {"properties": A}}, '{"properties": %s}'),
        ({"properties": {"x": {"anyOf": [REF, {"type": "null"}], "default": None}}} | DEFS, '{"x": %s}'),
        ({"properties": {"x": {"allOf": [REF], "description": "An a."}}} | DEFS, '{"x": %s}'),
    ],
)
def test_an_object_has_only_the_properties_that_its_schema_lists(schema, text):
    before = deepcopy(schema)
    grammar = from_schema(schema, "schema")
    assert allows(grammar, text % '{"a": 1}') and not allows(grammar, text % '{"a": 1, "b": 2}')
    assert schema == before


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        A | {"additionalProperties": True},
        A | {"required": ["a", "b"]},
        A | {"minProperties": 2},
        A | {"patternProperties": {"^b$": {}}},
        A | {"const": {"a": 1, "b": 2}},
        A | {"anyOf": [B]},
        {"allOf": [A, B]},
        {"allOf": [REF, B]} | DEFS,
        {"properties": {"a": {}, "b": {}}} | REF | DEFS,
    ],
    ids=json.dumps,
)
def test_a_schema_that_asks_for_more_properties_gets_them(schema):
    assert allows(from_schema(schema, "schema"), '{"a": 1, "b": 2}')


class Colour(StrEnum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Open(pydantic.BaseModel, extra="allow"):
    kind: Literal["open"] = "open"


class Pack(pydantic.BaseModel, extra="allow"):
    kind: Literal["pack"] = "pack"
    sizes: list[int] = []


class Sum(pydantic.BaseModel):
    left: "Term | None" = None
    right: "list[Term]" = []
    op: Literal["+"] = "+"


class Product(Sum):
    op: Literal["*"] = "*"


Term = Annotated[Sum | Product, pydantic.Field(discriminator="op")]
Loose = Annotated[Open | Pack, pydantic.Field(discriminator="kind")]
Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
UUID = "12345678-1234-%d234-8234-123456789abc"
FLAGS = {"type": "object", "properties": {"cash": {"type": "boolean"}, "card": {"type": "boolean"}}}
TAGGED = [{"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]} for tag in range(500)]
UNTAGGED = [each | {"required": []} for each in TAGGED]
EMAIL = {**STRING, "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            FLAGS | {"oneOf": [{"required": ["cash"]}, {"required": ["card"]}]},
            [{"cash": True}, {"card": False}],
            [{}, {"cash": True, "card": True}],
        ),
        ({"oneOf": [{"required": [key]} for key in "abcdefghij"]}, [{"a": 1}, {"j": 1}], [{"a": 1, "j": 1}, 1]),
        ({"oneOf": [{"const": "auto"}, STRING]}, ["", "aut", "auto!", 'a"\n'], ["auto"]),
        ({"oneOf": [{"type": "array", "items": STRING}, {"type": "array", "items": INTEGER}]}, [["a"], [1, 2]], [[]]),
        ({"oneOf": [STRING | {"pattern": "^a"}, STRING | {"format": "date"}]}, ["ab", "2024-01-01"], ["b"]),
        ({"oneOf": TAGGED}, [{"tag": 499}], [{}]),
        (of(Pet), [{"kind": "dog"}, {"kind": "cat", "friend": {"kind": "cat"}}], [{}, {"kind": "cat", "friend": {}}]),
        (of(Term), [{"left": {"op": "*"}, "right": [{"op": "+"}], "op": "+"}], [{}, {"left": {}, "op": "+"}]),
        (of(Loose | None), [None, {"kind": "open", "sizes": "a"}, {"kind": "pack", "sizes": [1]}], [{}]),
        (of(Annotated[Pet | Loose, pydantic.Field(discriminator="kind")]), [{"kind": "dog"}, {"kind": "pack"}], [{}]),
        (FLAGS | {"oneOf": [A, B]}, [{"cash": True, "a": 1}, {"b": 1}], [{"cash": True}, {"a": 1, "b": 1}]),
        (
            {"oneOf": [{"allOf": [REF, kind]} for kind in (FLAGS | {"required": ["cash"]}, B)]} | DEFS,
            [{"a": 1, "b": 1}],
            [{"a": 1}],
        ),
        ({"oneOf": UNTAGGED, "discriminator": {"propertyName": "tag"}}, [{"tag": 499}], [{}]),
        (of(Path), ["a/b"], [1]),
        (of(pydantic.SecretStr), ["a"], [1]),
        (of(pydantic.UUID4), [UUID % 4], [UUID % 1]),
        ({"anyOf": [{"type": "number"}, STRING | {"pattern": "^(?!-$)[-0-9]+$"}]}, [1.5], ["-"]),
        (of(dict[Colour, int]), [{"red": 1}], [{"blue": 1}, {"red": "a"}]),
        (of(dict[Literal["a"], int]), [{"a": 1}], [{"b": 1}]),
        (of(dict[uuid.UUID, int]), [{UUID % 4: 1}], [{"a": 1}, {UUID % 4: "a"}]),
        (of(dict[pydantic.constr(min_length=1), int]), [{"a": 1}], [{"": 1}]),
        (of(dict[pydantic.constr(max_length=1), int]), [{"": 1}, {"a": 1}], [{"ab": 1}]),
        (of(dict[pydantic.constr(min_length=2, max_length=3), int]), [{"ab": 1}], [{"a": 1}, {"abcd": 1}]),
        ({"propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": "a"}]),
        ({"propertyNames": STRING | {"pattern": "^a"}}, [{"ab": 1}], [{"b": 1}]),
        ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
        (EMAIL, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a@c..de"]),
    ],
)
def test_unions_and_the_types_of_pydantic_and_zod_are_enforced(schema, good, bad):
    grammar = from_schema(schema, "schema")
    assert [value for value in good + bad if allows(grammar, json.dumps(value))] == good


def test_a_one_of_that_nothing_fits_is_refused_with_advice():
    with pytest.raises(RequestError, match="use anyOf"):
        from_schema({"oneOf": [STRING, STRING]}, "schema")


def test_the_work_on_a_one_of_is_bounded():
    with pytest.raises(RequestError, match="too large"):
        from_schema({"oneOf": [{"required": [str(key)]} for key in range(1000)]}, "schema")


def accepted(compiled, text):
    matcher = compiled.deep_copy()
    return matcher.try_consume_tokens(list(text.encode())) == len(text) and matcher.is_accepting()


def test_a_one_of_allows_exactly_the_values_that_jsonschema_does_or_is_refused():
    scalars = [None, True, False, 0, 1, 2.5, 7, "", "a", "ab"]
    values = [*scalars, [], {}, *([x] for x in scalars), *({key: x} for key in "abc" for x in scalars)]
    values += [pair for x in (1, "a") for y in (1, "a") for pair in ({"a": x, "b": y}, [x, y])]
    rng, tokenizer = random.Random(0), LLTokenizer("byte")

    def random_schema(depth):
        keywords = {
            "type": rng.choice(["object", "array", "string", "integer", "number", ["boolean", "null"]]),
            "enum": rng.sample(scalars, 3),
            "required": rng.sample("ab", rng.randint(1, 2)),
            rng.choice(["minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems"]): rng.randint(0, 2),
        }
        if depth:
            inner = [random_schema(rng.randrange(depth)) for _ in range(4)]
            keywords["properties"] = {rng.choice("ab"): inner[0]}
            keywords[rng.choice(["items", "additionalProperties"])] = rng.choice([False, inner[1]])
            keywords[rng.choice(["anyOf", "allOf", "prefixItems"])] = inner[:2]
            keywords["oneOf"] = inner[2:]
        schema = dict(rng.sample(sorted(keywords.items()), rng.randint(1, 2)))
        if "properties" in schema:  # or Baton would close it
            schema.setdefault("additionalProperties", True)
        return schema

    served = nested = 0
    for _ in range(200):
        alternatives = [random_schema(2) for _ in range(rng.randint(2, 3))]
        schema = {
            "oneOf": [{"$ref": "#/components/first"}, *alternatives[1:]],
            "components": {"first": alternatives[0]},
        }
        try:
            compiled = compile_grammar(tokenizer, from_schema(schema, "schema").source)
        except RequestError:
            continue
        compiled.compute_bitmask()
        if compiled.is_error():
            continue
        served += 1
        nested += "oneOf" in json.dumps(alternatives)
        validator = jsonschema.Draft202012Validator(schema)
        for value in values:
            # A grammar fixes the order of the properties.
            orders = [value, dict(reversed(value.items()))] if isinstance(value, dict) else [value]
            allowed = any(accepted(compiled, json.dumps(each)) for each in orders)
            assert allowed == validator.is_valid(value), (schema, value)
    assert served > 100 and nested > 25


def test_a_one_of_inside_a_branch_of_another_keeps_the_values_that_fit_two_of_its_own():
    inner = {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    grammar = from_schema({"type": "object", "oneOf": [inner, {"required": ["c"]}]}, "schema")
    for keys in ("", "a", "b", "c", "ab", "ac", "bc", "abc"):
        allowed = any(allows(grammar, json.dumps(dict.fromkeys(order, 1))) for order in permutations(keys))
        assert allowed == (keys in ("a", "b", "c", "abc"))


def test_a_one_of_whose_overlap_cannot_be_ruled_out_is_refused_at_any_depth():
    with pytest.raises(RequestError, match=r"overlap.*use anyOf"):
        from_schema({"properties": {"a": {"oneOf": [INTEGER, {"type": "number"}]}}}, "schema")


@pytest.mark.parametrize(
    ("kind", "least", "most", "good"),
    [
        ("integer", -(2**63), 2**63 - 1, [0, -5, 2**63 - 1, -9 * 10**18]),
        ("integer", 0, 2**64 - 1, [0, 2**63 - 1]),
        ("integer", -(2.0**63), 2.0**63, [0, 2**53 + 1]),
        ("integer", -(10**18) + 1, 10**18 - 1, [0, 10**18 - 1000]),
        ("integer", -sys.float_info.max, sys.float_info.max, [0, -(2**62)]),
        (["integer", "null"], -(2**63), 2**63 - 1, [None, 2**63 - 1]),
        ("number", -(2**63), 2**63 - 1, [0.5, 2**62]),
        ("number", -(2**62), 2**62, [0.5, 2**61]),
        ("number", -3.4028235e38, 3.4028235e38, [0, -1.5, 10**18]),
        ("number", 5e-324, sys.float_info.max, [0.001, 10**18]),
    ],
)
def test_the_bounds_of_a_machine_type_are_served_and_never_passed(kind, least, most, good):
    bounded = {"type": kind, "minimum": least, "maximum": most}
    grammar = from_schema({"items": {"$ref": "#/components/n"}, "components": {"n": bounded}}, "schema")
    assert allows(grammar, json.dumps(good))
    assert not any(allows(grammar, f"[{beyond}]") for beyond in (math.ceil(least) - 1, math.floor(most) + 1))


def test_a_length_of_int64_is_no_limit():
    assert allows(from_schema(STRING | {"maxLength": 2**63 - 1}, "schema"), '"abc"')


@pytest.mark.parametrize("number", [2**53 + 1, 2**64, 1e30])
def test_a_constant_that_would_come_out_as_another_number_is_refused(number):
    with pytest.raises(RequestError, match="too large to keep exact"):
        from_schema({"enum": [1, {"id": number}]}, "schema")
