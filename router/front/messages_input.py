"""The history and the tools of a request to Anthropic's /v1/messages."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from baton.router.front.transcript import Transcript
from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.intake.params import Schema
from baton.router.parsing.call_json import json_line
from baton.router.parsing.tools import Function, Name
from baton.router.prompts.conversation import Effort, Message, left_out

_HOLDS_THINKING = "thinking:"  # begins a signature
_NOT_FOR_THE_MODEL = ("redacted_thinking", "fallback", "mcp_tool_listing", "tool_addition", "tool_removal")


class MessagesTool(Struct, kw_only=True):
    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None

    @property
    def is_built_in(self) -> bool:
        """Anthropic's servers run it, or only Anthropic's models know its schema."""
        return self.type not in (None, "custom")

    def function(self) -> Function:
        if self.name is None:
            raise RequestError("Each tool needs a name.", "tools")
        description = self.description
        if self.input_examples:
            examples = map(json_line, self.input_examples)
            description = "\n".join([description or "", "Examples of its arguments:", *examples]).lstrip()
        return Function(self.name, description, self.input_schema, self.strict)


class ToolChange(Struct):
    name: str | None = None
    definition: MessagesTool | None = None


class ContentBlock(Struct, kw_only=True):
    """The fields of all the types of block, and of a document's source."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | ContentBlock | None" = None
    is_error: bool | None = None
    status: str | None = None
    title: str | None = None
    context: str | None = None
    url: str | None = None
    source: "str | ContentBlock | None" = None
    data: Any = None
    stdout: str | None = None
    stderr: str | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    tool_changes: "list[ContentBlock] | None" = None


class TurnConfig(Struct):
    effort: Effort | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def blocks(self) -> list[ContentBlock]:
        if isinstance(self.content, str):
            return [ContentBlock(type="text", text=self.content)]
        return self.content


def signature_holding(thinking: str) -> str:
    """For a client that is not shown the thinking, and must still send it back."""
    return _HOLDS_THINKING + base64.b64encode(thinking.encode()).decode()


def chat_messages(system: str | list[ContentBlock], history: list[InputMessage]) -> list[Message]:
    transcript = Transcript("messages")
    if text := _text(system):
        transcript.add_message("system", text)
    last_user = max((place for place, message in enumerate(history) if message.role == "user"), default=0)
    for place, message in enumerate(history):
        if message.clear_at == "next_user_message" and place < last_user:
            continue
        blocks = [block for block in message.blocks() if block.type not in _NOT_FOR_THE_MODEL]
        if message.role == "assistant":
            _add_reply(transcript, blocks)
        elif message.role == "user":
            _add_user_turn(transcript, blocks)
        elif text := _text(blocks):
            transcript.add_message("system", text)
    return transcript.finish()


def offered_functions(tools: list[MessagesTool], history: list[InputMessage]) -> list[Function]:
    """The client's own tools, after the changes that the history makes to them."""
    known = list(tools)
    removed: set[str | None] = set()
    for message in history:
        for block in message.blocks():
            for change in block.tool_changes or [block]:
                if change.tool is None:
                    continue
                if change.type == "tool_removal":
                    removed.add(change.tool.name)
                elif change.tool.definition:
                    known.append(change.tool.definition)
                    removed.discard(change.tool.definition.name)
                else:
                    removed.discard(change.tool.name)
    functions = {
        tool.name: tool.function()
        for tool in known
        if not tool.is_built_in and tool.name not in removed and "direct" in (tool.allowed_callers or ["direct"])
    }
    if len(functions) > limits.TOOLS:
        raise RequestError(f"tools has more than {limits.TOOLS} functions.", "tools")
    return list(functions.values())


def _add_user_turn(transcript: Transcript, blocks: list[ContentBlock]) -> None:
    rest = []
    for block in blocks:
        if block.type.endswith("tool_result"):
            _add_result(transcript, block)
        elif block.type == "compaction":
            _add_compaction(transcript, block)
        else:
            rest.append(block)
    if rest or not blocks:
        transcript.add_message("user", _text(rest), [block.type for block in rest])


def _add_reply(transcript: Transcript, blocks: list[ContentBlock]) -> None:
    if all(block.type == "thinking" for block in blocks):
        transcript.add_answer("")
    for block in blocks:
        if block.type.endswith("tool_use"):
            transcript.add_call(block.id, block.name or "", block.input)
        elif block.type.endswith("tool_result"):  # of a tool that another server ran
            _add_result(transcript, block)
        elif block.type == "thinking":
            transcript.add_thinking(block.thinking or _thinking_in(block.signature or ""))
        elif block.type == "compaction":
            _add_compaction(transcript, block)
        else:
            transcript.add_answer(_text(block))
    transcript.end_reply()


def _add_result(transcript: Transcript, block: ContentBlock) -> None:
    holds_error = isinstance(block.content, ContentBlock) and block.content.type.endswith("_error")
    failed = block.is_error or block.status == "failed" or holds_error
    transcript.add_result(block.tool_use_id, _text(block.content), failed=failed)


def _add_compaction(transcript: Transcript, block: ContentBlock) -> None:
    if block.content:  # without it, the compaction has failed
        transcript.replace_with_summary(_text(block.content))


def _thinking_in(signature: str) -> str:
    if not signature.startswith(_HOLDS_THINKING):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_HOLDS_THINKING)).decode()
    except ValueError:
        raise RequestError("messages has an invalid signature in a thinking block.", "messages") from None


def _text(content: str | Sequence[ContentBlock] | ContentBlock | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, ContentBlock):
        return "\n".join(map(_text, content))
    block = content
    if block.type == "text":
        return block.text or _text(block.data if isinstance(block.data, str) else None)
    if block.type == "tool_reference":
        return f"[The tool {block.tool_name} can be called.]"
    if block.type == "document" and isinstance(block.source, ContentBlock):
        is_text = block.source.type in ("text", "content")
        parts = [block.title, block.context, _text(block.source) if is_text else left_out("document")]
    else:
        address = block.source if isinstance(block.source, str) else block.url
        parts = [block.title, address, _text(block.content), block.stdout, block.stderr]
    return "\n".join(filter(None, parts)) or left_out(block.type)
