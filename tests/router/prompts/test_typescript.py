"""The expected text is what the tool encoder of Kimi K2.5's checkpoint writes for the same tools."""

import pytest

from baton.router.intake import limits
from baton.router.prompts.template import ChatTemplate

TEMPLATE = "{% if tools_ts_str %}{{ tools_ts_str }}{% elif tools %}{{ tools | tojson }}{% endif %}"
TIDE = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["m", "ft"], "default": "m", "maxLength": 2},
        "port": {"type": "string", "description": "Its name.\n\nNo code.", "pattern": "^\\w+$", "minLength": 1},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": 7},
        "exact": {"type": ["boolean", "null"], "default": False},
        "near": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
    },
    "required": ["port"],
    "additionalProperties": False,
    "$defs": {"Place": {"type": "object", "description": "A place.", "properties": {"tags": {"type": "array"}}}},
}
TREE = {"properties": {"name": {"type": "string"}, "below": {"$ref": "#"}}, "required": ["name"]}
DECLARED = """# Tools

## functions
namespace functions {
// A place.
interface Place {
  tags?: Array<any>
}
// High water.
type tide = (_: {
  // Its name.

  // No code.
  // minLength: 1, pattern: ^\\w+$
  port: string,
  // maxItems: 7
  days?: Array<
    // minimum: 0
    number
  >,
  // Default: False
  exact?: boolean | null,
  near?: Place | null,
  // Default: "m"
  unit?: "m" | "ft",
  [k: string]: never
}) => any;
interface parameters {
  below?: parameters,
  name: string
}
type tree = (_: parameters) => any;
type now = (_: {}) => any;
}
"""


def rendered(*functions):
    tools = [{"type": "function", "function": function} for function in functions]
    return ChatTemplate({"default": TEMPLATE}, {}).render([], tools)


def test_a_template_that_asks_for_typescript_gets_the_publishers_declarations():
    tide = {"name": "tide", "description": "High water.", "parameters": TIDE}
    assert rendered(tide, {"name": "tree", "parameters": TREE}, {"name": "now"}) == DECLARED
    assert rendered() == ""


@pytest.mark.parametrize("schema", [{"oneOf": [{}]}, {"$ref": "#/$defs/None"}, {"anyOf": 1}, {"description": 1}, None])
def test_a_schema_with_no_typescript_form_is_listed_as_json(schema):
    assert rendered({"name": "tide", "parameters": {"properties": {"port": schema}}}).startswith('[{"type"')


def test_indentation_cannot_multiply_the_length_of_a_deep_schema(monkeypatch):
    monkeypatch.setattr(limits, "TEXT_CHARACTERS", 5000)
    schema = {"type": "string", "description": "a\n" * 200}
    for _ in range(20):
        schema = {"type": "object", "properties": {"a": schema}}
    assert rendered({"name": "tide", "parameters": schema}).startswith('[{"type"')
