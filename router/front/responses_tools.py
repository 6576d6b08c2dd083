"""The tools of /v1/responses. The model sees each one that the client runs as a function."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.intake.params import Schema
from baton.router.parsing.call_json import json_line
from baton.router.parsing.tools import Function, Name


def _object(required: list[str], **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": required}


_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_INTEGER = {"type": "integer"}
_ONE_TEXT = _object(["input"], input=_TEXT)
_OPERATION = {"type": "string", "enum": ["create_file", "update_file", "delete_file"]}

# OpenAI's models know these by their type alone.
_BUILT_IN = {
    "local_shell": Function(
        "local_shell",
        "Runs a program. `command` is the program and its arguments.",
        _object(["command"], command=_TEXTS, working_directory=_TEXT, timeout_ms=_INTEGER),
    ),
    "shell": Function(
        "shell",
        "Runs shell commands, one after the other.",
        _object(["commands"], commands=_TEXTS, timeout_ms=_INTEGER, max_output_length=_INTEGER),
    ),
    "apply_patch": Function(
        "apply_patch",
        "Creates, updates or deletes a file. Each line of `diff` begins with +, - or a space, and each hunk with @@.",
        _object(["type", "path"], type=_OPERATION, path=_TEXT, diff=_TEXT),
    ),
}


class CustomFormat(Struct, omit_defaults=True):
    type: str
    syntax: str | None = None
    definition: str | None = None


class Environment(Struct):
    type: str


class SingleTool(Struct, kw_only=True, omit_defaults=True):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: Schema | None = None
    output_schema: Schema | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    format: CustomFormat | None = None  # of a custom tool, whose input is one text
    execution: str | None = None  # of tool_search
    environment: Environment | str | None = None  # of shell, or of a computer

    @property
    def is_served(self) -> bool:
        """Whether the client runs it, and the model can call it with text alone."""
        if "direct" not in (self.allowed_callers or ["direct"]):
            return False
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type in _BUILT_IN:
            return self.environment in (None, Environment("local"))
        return self.type in ("function", "custom", "namespace")


class ResponsesTool(SingleTool, kw_only=True):
    tools: list[SingleTool] | None = None  # of a namespace


class Callee(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


class Offer(NamedTuple):
    function: Function
    callee: Callee


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offers(tools: Iterable[ResponsesTool]) -> list[Offer]:
    """A later tool replaces one of the same name."""
    by_name: dict[str, Offer] = {}
    for tool in tools:
        if tool.type == "namespace":
            by_name.update((offer.function.name, offer) for offer in _namespace(tool))
        elif tool.is_served:
            offer = _offer(tool, None)
            by_name[offer.function.name] = offer
    if len(by_name) > limits.TOOLS:
        raise RequestError(f"tools has more than {limits.TOOLS} functions.", "tools")
    return list(by_name.values())


def built_in_call(callee: Callee, arguments: dict[str, Any]) -> dict[str, Any]:
    """The fields that are particular to the item of such a call."""
    if callee.type == "local_shell":
        return {"action": {"command": [], "env": {}, **arguments, "type": "exec"}}
    if callee.type == "shell":
        return {"action": {"commands": [], **arguments}}
    if callee.type == "apply_patch":
        return {"operation": {"type": "update_file", "path": "", "diff": "", **arguments}}
    return {"execution": "client", "arguments": arguments}


def _namespace(namespace: ResponsesTool) -> Iterator[Offer]:
    introduction = namespace.description  # said once, with its first function
    for tool in namespace.tools or ():
        if tool.is_served:
            offer = _offer(tool, namespace.name)
            if introduction:
                _describe(offer.function, f"About {namespace.name}: {introduction}")
                introduction = None
            yield offer


def _offer(tool: SingleTool, namespace: str | None) -> Offer:
    if tool.type in _BUILT_IN:
        known = _BUILT_IN[tool.type]
        return Offer(Function(known.name, known.description, known.parameters), Callee(tool.type, tool.type))
    if tool.type == "tool_search":
        return Offer(Function(tool.type, tool.description, tool.parameters), Callee(tool.type, tool.type))
    if tool.name is None or tool.type == "namespace":
        raise RequestError("Each tool needs a name, and a namespace cannot hold another.", "tools")
    name = full_name(namespace, tool.name)
    if tool.type == "custom":
        function = Function(name, tool.description or "", _ONE_TEXT)
    else:
        function = Function(name, tool.description, tool.parameters, tool.strict)
    if tool.format and tool.format.definition:
        _describe(function, f"The input must fit this {tool.format.syntax} grammar:\n{tool.format.definition}")
    if tool.output_schema:
        _describe(function, f"Its result fits this schema: {json_line(tool.output_schema)}")
    return Offer(function, Callee(tool.type, tool.name, namespace))


def _describe(function: Function, more: str) -> None:
    function.description = "\n".join(filter(None, (function.description, more)))
