"""Tools as the TypeScript declarations that Kimi K2.5 was trained on.

Its template prints them from a variable that the checkpoint's own code fills, and that code never runs here.
Spacing, order and even Python's spelling of `True` and `None` are as in that code, since they decide the token ids.
"""

import json
from collections.abc import Mapping
from typing import Any

from baton.router.intake import limits

VARIABLE = "tools_ts_str"

Schema = Mapping[str, Any]

_STEP = "  "
_ROOT = "parameters"  # the name of a function's own schema, where that refers to itself
_SHAPE_KEYS = ("$ref", "anyOf", "enum")  # each overrules a `type`
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_A_UNION = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}


def declarations(tools: list[dict[str, Any]]) -> str | None:
    """None if a schema has no such form, as one with `oneOf`. The template then lists all the tools as JSON."""
    writer = _Writer()
    try:
        functions = "".join(writer.function(tool["function"]) for tool in tools)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):  # a client's schema may be anything
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


class _Writer:
    def __init__(self) -> None:
        self._room = limits.TEXT_CHARACTERS  # for indentation, which could make a deep schema many times as long
        self._definitions: dict[str, Schema] = {}  # this and the next: of the function at hand
        self._refers_to_root = False

    def function(self, function: Schema) -> str:
        self._definitions, self._refers_to_root = {}, False
        parameters = function.get("parameters") or {}
        argument = self._object(parameters, "")
        text = ""
        if self._refers_to_root:
            fields = self._fields(parameters, _STEP)
            text += f"interface {_ROOT} {_braced([field for _, field in fields], '')}\n"
            argument = _ROOT
        for name, schema in sorted(self._definitions.items()):
            text += f"{self._comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}\n"
        text += self._comment(function.get("description"), "")
        return f"{text}type {function['name']} = (_: {argument}) => any;\n"

    def _type(self, schema: Schema | bool, indent: str) -> str:
        if schema is False:
            return "null"
        if schema is True or schema == {}:
            return "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(each, indent) for each in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{each}"' if isinstance(each, str) else str(each) for each in schema["enum"])
        match schema["type"]:
            case list(kinds):
                return " | ".join(_IN_A_UNION[kind] for kind in kinds)
            case "object":
                return self._object(schema, indent)
            case "array":
                return self._array(schema.get("items") or True, indent)
            case "integer":
                return "number"
            case kind:
                return str(kind)

    def _reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_root = True
            return _ROOT
        name = target.removeprefix("#/$defs/")
        if name not in self._definitions:
            raise LookupError(target)
        return name

    def _object(self, schema: Schema, indent: str) -> str:
        """Required fields come first."""
        self._definitions |= schema.get("$defs") or {}
        inner = indent + _STEP
        fields = [field for _, field in sorted(self._fields(schema, inner), key=lambda each: not each[0])]
        others = schema.get("additionalProperties")
        if others is not None:
            kind = "never" if others is False else self._type(others, inner)
            fields.append(self._line(f"[k: string]: {kind}", inner))
        return _braced(fields, indent)

    def _fields(self, schema: Schema, indent: str) -> list[tuple[bool, str]]:
        """In the order of their names: whether each is required, and its text."""
        required = set(schema.get("required", ()))
        properties = sorted(schema.get("properties", {}).items())
        return [(name in required, self._field(name, each, indent, name in required)) for name, each in properties]

    def _field(self, name: str, schema: Schema | bool, indent: str, is_required: bool) -> str:
        notes = self._notes(schema, indent)
        default = None if isinstance(schema, bool) else schema.get("default")
        if default is not None:
            if not isinstance(default, int | float):
                default = json.dumps(default, ensure_ascii=False, sort_keys=True)
            notes += self._line(f"// Default: {default}\n", indent)
        mark = "" if is_required else "?"
        return notes + self._line(f"{name}{mark}: {self._type(schema, indent)}", indent)

    def _array(self, items: Schema | bool, indent: str) -> str:
        inner = indent + _STEP
        if notes := self._notes(items, inner):
            return f"Array<\n{notes}{self._line(self._type(items, inner), inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _notes(self, schema: Schema | bool, indent: str) -> str:
        """Its description, and then its bounds."""
        if isinstance(schema, bool):
            return ""
        notes = self._comment(schema.get("description"), indent)
        if any(key in schema for key in _SHAPE_KEYS):
            return notes
        bounds = [f"{key}: {schema[key]}" for key in _BOUNDS.get(str(schema.get("type")), ()) if key in schema]
        return notes + self._comment(", ".join(bounds), indent)

    def _comment(self, text: str | None, indent: str) -> str:
        lines = text.split("\n") if text else []
        return "".join(self._line(f"// {line}\n", indent) if line else "\n" for line in lines)

    def _line(self, text: str, indent: str) -> str:
        self._room -= len(indent)
        if self._room < 0:
            raise ValueError("The declarations are too long.")
        return indent + text


def _braced(fields: list[str], indent: str) -> str:
    if not fields:
        return "{}"
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}"
