"""The items of `input` in a request to /v1/responses."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.router.front.responses_tools import ResponsesTool, full_name, offers
from baton.router.front.transcript import Transcript
from baton.router.intake.errors import RequestError
from baton.router.intake.params import Schema
from baton.router.parsing.call_json import json_line
from baton.router.prompts.conversation import Effort, Message, left_out

NOTHING_STORED = "Baton stores no responses. Send the whole conversation in input, as with store: false."

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_BRING_TOOLS = ("additional_tools", "tool_search_output")
_NOT_FOR_THE_MODEL = ("additional_tools", "configuration_update", "mcp_list_tools", "reasoning_deadline")


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Struct):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # These are refused.
    mode: str | None = None
    experimental: Any = None


class InputPart(Struct):
    type: str = "data"
    text: str | None = None
    refusal: str | None = None
    # Of a shell command
    stdout: str = ""
    stderr: str = ""
    outcome: dict[str, Any] | None = None


Content = str | list[InputPart] | InputPart | None


class InputItem(Struct, kw_only=True):
    """The fields of all the types of item."""

    type: str | None = "message"
    id: str | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Content = None
    summary: Content = None
    author: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    action: Any = None
    operation: Any = None
    input: str | None = None
    output: Content = None
    error: Any = None
    tools: Any = None
    current_time: str | None = None
    reasoning: Reasoning | None = None
    text: TextConfig | str | None = None

    def new_tools(self) -> list[ResponsesTool]:
        if self.type not in _BRING_TOOLS:
            return []
        try:
            return msgspec.convert(self.tools or [], list[ResponsesTool])
        except msgspec.ValidationError as error:
            raise RequestError(f"Invalid tools in an item of input: {error}.", "input") from None


def chat_messages(instructions: str | None, items: list[InputItem]) -> list[Message]:
    transcript = Transcript("input")
    if instructions:
        transcript.add_message("system", instructions)
    for item in items:
        if item.type not in _NOT_FOR_THE_MODEL:
            _add_item(transcript, item, item.type or "message")
    return transcript.finish()


def _add_item(transcript: Transcript, item: InputItem, kind: str) -> None:
    if kind == "message" and item.role == "assistant":
        transcript.add_answer(_text(item.content))
    elif kind == "message" and item.role:
        transcript.add_message(item.role, _text(item.content), _part_types(item.content))
    elif kind in ("message", "item_reference"):
        raise RequestError(f"An item of input has no role, or only refers to another. {NOTHING_STORED}", "input")
    elif kind == "compaction_trigger":
        message = "input has a compaction_trigger, which is not supported. Ask the model for a summary instead."
        raise RequestError(message, "input", code="unsupported_parameter")
    elif kind == "reasoning":
        transcript.add_thinking(_text(item.content or item.summary))
    elif kind.endswith("_call"):
        _add_call(transcript, item, kind)
    elif kind.endswith("_output"):
        transcript.add_result(item.call_id or item.id, _output(item), failed=item.status == "failed")
    elif kind == "agent_message":
        transcript.add_message("user", f"[From the agent {item.author}:]\n{_text(item.content)}")
    elif item.current_time:
        transcript.add_message("system", f"The time is {item.current_time}.")
    else:  # such as a compaction, which only its maker can read
        transcript.add_message("user", _text(item.content) or left_out(kind))


def _add_call(transcript: Transcript, item: InputItem, kind: str) -> None:
    is_clients_own = kind in ("function_call", "custom_tool_call")
    if is_clients_own and not item.name:
        raise RequestError(f"A {kind} in input needs a name.", "input")
    arguments = item.arguments or item.action or item.operation
    if kind == "custom_tool_call":
        arguments = {"input": item.input or ""}
    name = full_name(item.namespace, item.name or kind.removesuffix("_call"))
    transcript.add_call(item.call_id or item.id, name, arguments)
    if not item.call_id and not is_clients_own:  # another server ran it, and no item of output follows
        failed = item.status == "failed" or bool(item.error)
        transcript.add_result(item.id, _text(item.output) or left_out("result"), failed=failed)


def _output(item: InputItem) -> str:
    if item.type == "tool_search_output":
        names = [offer.function.name for offer in offers(item.new_tools())]
        return f"These tools can now be called: {json_line(names)}"
    return _text(item.output)


def _part_types(content: Content) -> list[str]:
    parts = content if isinstance(content, list) else [content]
    return [part.type for part in parts if isinstance(part, InputPart)]


def _text(content: Content) -> str:
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if not isinstance(content, InputPart):
        return content or ""
    if content.type in _TEXT_PARTS:
        return content.text or content.refusal or ""
    if content.outcome:
        return "\n".join(filter(None, (content.stdout, content.stderr, json_line(content.outcome))))
    return left_out(content.type)
