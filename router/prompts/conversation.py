"""From chat messages to the text of a prompt."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
import pydantic_core
from msgspec import Meta, Struct

from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.intake.json_input import JsonReader, NotJsonError
from baton.router.parsing.tools import Function, for_template
from baton.router.prompts.adapter import TemplateAdapter
from baton.router.prompts.results import in_order_of_calls
from baton.router.prompts.template import ChatTemplate, Turn

_END_MARK = "\U0010fffdcontinue"
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "redacted_thinking")
# Claude Code begins its system prompt with a line that differs between requests, and so would defeat the prefix cache.
# A proxy may join the next block to it with no line break, so where it is made of `key=value;` it ends with those.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?:(?: *\w+=[^;\s]*;?)+|.*)\s*", re.MULTILINE | re.IGNORECASE)

Role = Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]


class Part(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None  # as proxies pass on Anthropic's blocks


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] | None = None
    function: PastFunction


class Message(Struct, omit_defaults=True):
    role: Role
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: Annotated[Any, Meta(description="vLLM's name for reasoning_content.")] = None
    refusal: str | None = None
    function_call: PastFunction | None = None  # what came before tool_calls


Messages = Annotated[list[Message], Meta(min_length=1, max_length=limits.MESSAGES)]
Effort = Annotated[str, Meta(max_length=64)]


@dataclass(slots=True, kw_only=True)
class Conversation:
    """What decides a chat's prompt, in no API's dialect."""

    messages: list[Message]
    functions: list[Function] = field(default_factory=list)
    variables: dict[str, Any] | None = None  # for the template
    reasoning_effort: str | None = None
    thinks: bool | None = None  # None: unless the effort is "none", and without an effort as the template likes
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    any_order: bool = False  # the API allows turns in an order that a template may refuse


def render(template: ChatTemplate, adapter: TemplateAdapter, conversation: Conversation) -> str:
    arguments_reader = JsonReader("The arguments field of the tool calls", "messages")
    _refuse_new_attachments(conversation.messages)
    turns = [_for_template(message, arguments_reader) for message in conversation.messages]
    turns = in_order_of_calls(_without_billing_line(turns))
    tools = [for_template(function) for function in conversation.functions] or None
    # A template's refusal stands if it can only be of the client's own plain messages.
    reworded = conversation.any_order or tools or any(map(_may_be_refused_reply, turns))
    continues = conversation.continue_final_message
    if continues:
        turns[-1]["content"] += f"{_END_MARK} "
    template_inputs = islice(adapter.template_inputs(turns, tools), None if reworded else 1)
    add_generation_prompt = conversation.add_generation_prompt and not continues
    variables = adapter.variables(_variables(conversation))
    rendered = template.render_first(template_inputs, add_generation_prompt, variables)
    if not continues:
        return rendered
    text, mark, after = rendered.rpartition(_END_MARK)
    if not mark:
        raise RequestError("The chat template drops the final message.", "continue_final_message")
    return text if after.startswith(" ") else text.rstrip()  # the template trims its messages


def left_out(kind: str) -> str:
    """What the model reads in place of something that is not text. `kind` is its type in the client's API."""
    noun = kind.removeprefix("input_").removesuffix("_url").replace("_", " ")
    return f"[The {noun} was left out: this model reads only text.]"


def newest_of_user(messages: list[Message]) -> Message | None:
    """The message whose attachments the user can still take back. The others' are left out with a note."""
    spoken = (message for message in reversed(messages) if message.role not in ("system", "developer"))
    last, before = next(spoken, None), next(spoken, None)
    follows_tool = before is not None and before.role == "tool"  # where agents put a tool's images
    if last is None or last.role != "user" or follows_tool:
        return None
    return last


def attachment_refusal(kind: str, field: str) -> RequestError:
    return RequestError(f"The user's last message has a part of type {kind!r}; Baton takes only text.", field)


def _refuse_new_attachments(messages: list[Message]) -> None:
    newest = newest_of_user(messages)
    if newest and isinstance(newest.content, list):
        for part in newest.content:
            if part.type not in _TEXT_PARTS:
                raise attachment_refusal(part.type, "messages")


def _without_billing_line(turns: list[Turn]) -> list[Turn]:
    kept = []
    for turn in turns:
        if turn["role"] == "system":
            turn["content"], dropped = _BILLING_LINE.subn("", turn["content"])
            if dropped and not turn["content"]:
                continue
        kept.append(turn)
    return kept or turns


def _variables(conversation: Conversation) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if effort := conversation.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if conversation.thinks is not None:
        variables["enable_thinking"] = conversation.thinks
    return variables | (conversation.variables or {})


def _may_be_refused_reply(turn: Turn) -> bool:
    return turn["role"] == "assistant" and ("tool_calls" in turn or not turn["content"])


def _for_template(message: Message, arguments_reader: JsonReader) -> Turn:
    """A message as templates expect it: its content one string, and the arguments of its calls an object."""
    turn: Turn = msgspec.to_builtins(message)
    turn["content"] = text_of(message)
    if isinstance(reasoning := turn.pop("reasoning", None), str):
        turn.setdefault("reasoning_content", reasoning)
    if isinstance(message.content, list):
        thoughts = [part.thinking for part in message.content if isinstance(part.thinking, str)]
        if thoughts:
            turn.setdefault("reasoning_content", "\n".join(thoughts))
    if message.role == "developer":
        turn["role"] = "system"
    if not message.tool_calls:
        turn.pop("tool_calls", None)  # templates test for the key
    if function := turn.pop("function_call", None):
        turn.setdefault("tool_calls", [{"id": None, "function": function}])
    for call in turn.get("tool_calls", ()):
        call.update(id=call["id"] or "", type="function")  # calls gathered from a stream keep its nulls
        arguments = call["function"]["arguments"] or "{}"
        if isinstance(arguments, str):
            try:
                call["function"]["arguments"] = arguments_reader.load(arguments.encode())
            except NotJsonError:
                call["function"]["arguments"] = cut_arguments(arguments)
    return turn


def cut_arguments(text: str) -> dict[str, Any]:
    """The arguments of a call that was cut short, as far as they go. Other text becomes one argument."""
    with suppress(ValueError):
        if isinstance(arguments := pydantic_core.from_json(text, allow_partial="trailing-strings"), dict):
            return arguments
    return {"arguments": text}


def text_of(message: Message) -> str:
    if isinstance(message.content, list):
        return "\n".join(_text_of_part(part) for part in message.content if part.type not in _THINKING_PARTS)
    if message.content is None and message.role in ("system", "developer", "user"):
        raise RequestError(f"A {message.role} message needs content.", "messages")
    return message.content or message.refusal or ""


def _text_of_part(part: Part) -> str:
    if part.type not in _TEXT_PARTS:
        return left_out(part.type)
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise RequestError(f"A part of type {part.type!r} in messages has no text.", "messages")
    return text
