"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.router.front import blocks, context_edits, messages_input
from baton.router.front.blocks import Block, BlockWriter, Event
from baton.router.front.context_edits import ContextManagement
from baton.router.front.fragments import Growing, encode
from baton.router.front.messages_input import ContentBlock, InputMessage, MessagesTool, signature_holding
from baton.router.generate.chat import ToolChoice
from baton.router.generate.generation import Generation
from baton.router.generate.service import Service
from baton.router.grammars import grammar
from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.intake.params import Count, Schema, Stops
from baton.router.parsing.call_json import is_json
from baton.router.parsing.tool_calls import Reader
from baton.router.parsing.tools import Function
from baton.router.prompts.conversation import Conversation, Effort, cut_arguments

_HOSTED = ("container", "mcp_servers", "thread", "resumption", "compaction")
_UNSUPPORTED = blocks.NOT_IN_BLOCKS | dict.fromkeys(_HOSTED, ())
_SIGNATURE = "unsigned"  # clients send thinking back only if it has one


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: Count | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Any = None  # refused


class MessagesRequest(blocks.BlocksRequest, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: str | list[ContentBlock] = ""
    stop_sequences: Stops | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: MessagesToolChoice = msgspec.field(default_factory=MessagesToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the earlier spelling of output_config.format
    context_management: ContextManagement = msgspec.field(default_factory=ContextManagement)
    chat_template_kwargs: dict[str, Any] | None = None


def prepare(service: Service, body: bytes) -> "MessagesWriter":
    request = blocks.parse_history(body, MessagesRequest, _UNSUPPORTED)
    service.check_model(request.model)
    request.stop = request.stop_sequences or request.stop
    if request.thinking and request.thinking.budget_tokens is not None:
        request.thinking_token_budget = request.thinking.budget_tokens
    grammars = request.grammars()
    if wanted := request.output_config.format or request.output_format:
        grammars["output_config.format"] = grammar.from_schema(wanted.schema, "output_config.format")
    asked = request.tool_choice
    choice = ToolChoice(
        forced=asked.type in ("any", "tool"),
        name=asked.name if asked.type == "tool" else None,
        parallel=not asked.disable_parallel_tool_use,
    )
    talk, answer = _conversation(service, request), grammar.only_one(grammars)
    generation, reader = blocks.generate(
        service, request, talk, choice, answer=answer, id_prefix="msg", prompt_field="messages"
    )
    omits_thinking = request.thinking is not None and request.thinking.display == "omitted"
    return MessagesWriter(generation, reader, service.served_name, choice.forced, omits_thinking)


def count_tokens(service: Service, body: bytes) -> bytes:
    request = blocks.parse_history(body, MessagesRequest, _UNSUPPORTED)
    service.check_model(request.model)
    return encode({"input_tokens": _count(service, _conversation(service, request))})


def _count(service: Service, talk: Conversation) -> int:
    return len(service.encode(service.chat.render(talk), "messages", add_special_tokens=False))


def _conversation(service: Service, request: MessagesRequest) -> Conversation:
    if request.output_config.task_budget:
        field = "output_config.task_budget"
        raise RequestError(f"{field} is not supported.", field, code="unsupported_parameter")
    messages = messages_input.chat_messages(request.system, request.messages)
    effort = request.output_config.effort
    for message in request.messages:
        if message.output_config:
            effort = message.output_config.effort or effort
    last = messages[-1]
    talk = Conversation(
        messages=messages,
        functions=_functions(request),
        variables=request.chat_template_kwargs,
        reasoning_effort=effort,
        thinks=request.enable_thinking if request.thinking is None else request.thinking.type != "disabled",
        continue_final_message=last.role == "assistant" and bool(last.content) and not last.tool_calls,
        any_order=True,
    )
    return context_edits.apply(request.context_management, talk, partial(_count, service))


def _functions(request: MessagesRequest) -> list[Function]:
    """A built-in tool is left out, unless the request is for that tool."""
    asked = request.tool_choice
    if asked.type == "none":
        return []
    functions = messages_input.offered_functions(request.tools or [], request.messages)
    for tool in request.tools or ():
        # Claude Code searches the web with a request that has no other tool, and would take any answer for results.
        if tool.is_built_in and (not functions or (asked.type == "tool" and asked.name == tool.name)):
            message = f"Baton has no built-in tools, such as {tool.type!r}. Send tools that have an input_schema."
            raise RequestError(message, "tools")
    return functions


class MessagesWriter(BlockWriter):
    def __init__(self, generation: Generation, reader: Reader, model: str, forced: bool, omits_thinking: bool) -> None:
        super().__init__(generation, reader, forced=forced, keeps_text=omits_thinking or not generation.streamed)
        self._omits_thinking = omits_thinking
        self._head = {"id": generation.id, "type": "message", "role": "assistant", "model": model}

    def begin(self) -> Iterator[Event]:
        unfinished = {"stop_reason": None, "stop_sequence": None, "usage": self._usage() | {"output_tokens": 0}}
        yield {"type": "message_start", "message": {**self._head, "content": [], **unfinished}}

    def ping(self) -> Event:
        return {"type": "ping"}

    def begin_block(self, block: Block) -> Iterator[Event]:
        empty = _content(block, {} if block.kind == "call" else "", signature="")
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grow_block(self, block: Block, text: str) -> Iterator[Event]:
        if block.kind == "call":
            yield _delta(block, type="input_json_delta", partial_json=text)
        elif block.kind == "text" or not self._omits_thinking:
            yield _delta(block, type=f"{block.kind}_delta", **{block.kind: text})

    def end_block(self, block: Block) -> Iterator[Event]:
        if block.kind == "thinking":
            yield _delta(block, type="signature_delta", signature=self._signature(block))
        yield {"type": "content_block_stop", "index": block.index}

    def last_events(self, error: RequestError | None) -> Iterator[Event]:
        if error:
            yield error.anthropic_body()
        else:
            yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield {"type": "message_stop"}

    def whole(self) -> object:
        content = [self._whole_block(block) for block in self.blocks]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def _whole_block(self, block: Block) -> dict[str, object]:
        if block.kind == "call":
            return _content(block, _input(block))
        if block.kind == "thinking" and self._omits_thinking:
            return _content(block, "", self._signature(block))
        return _content(block, block.text)

    def _signature(self, thinking: Block) -> str | Growing:
        if not self._omits_thinking:
            return _SIGNATURE
        signature = Growing(is_array=False)
        signature.extend(signature_holding(thinking.text.decode()))
        return signature

    def _ending(self) -> dict[str, str | None]:
        assert self.last is not None
        if self.last.finish == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.last.finish == "abort":
            return {"stop_reason": "pause_turn", "stop_sequence": None}
        if any(block.kind == "call" for block in self.blocks) and not self.was_cut_short:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(self.last.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.matched}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,  # Anthropic counts them apart
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens,
        }


def _delta(block: Block, **delta: object) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block, value: object, signature: str | Growing = _SIGNATURE) -> dict[str, object]:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": value}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": value, "signature": signature}
    return {"type": "text", "text": value}


def _input(call: Block) -> object:
    arguments = call.text.decode() or "{}"
    return msgspec.Raw(arguments) if is_json(arguments) else cut_arguments(arguments)
