"""The requests of OpenAI's POST /v1/responses. Nothing is stored, so each brings its whole conversation."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.router.front import blocks, responses_input
from baton.router.front.fragments import Encoded, encode
from baton.router.front.reply import StreamedRefusal
from baton.router.front.responses_input import NOTHING_STORED as NOTHING_STORED
from baton.router.front.responses_input import InputItem, Reasoning, TextConfig
from baton.router.front.responses_tools import Offer, ResponsesTool, full_name, offers
from baton.router.front.responses_writer import ResponsesWriter, refusal_events
from baton.router.front.transcript import add_instruction, forget_thinking
from baton.router.generate.chat import ToolChoice
from baton.router.generate.service import Service
from baton.router.grammars import grammar
from baton.router.intake import limits
from baton.router.intake.errors import TOO_LONG, RequestError
from baton.router.intake.params import Constraint, Count
from baton.router.prompts.conversation import Conversation

_HOSTED = ("context_management", "moderation", "personality")
_OF_VLLM = ("previous_input_messages", "previous_response", "enable_response_messages")
_UNSUPPORTED = blocks.NOT_IN_BLOCKS | dict.fromkeys(_HOSTED + _OF_VLLM, ())
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}


class ToolName(Struct, kw_only=True, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return full_name(self.namespace, self.name or self.type)


class ResponsesToolChoice(ToolName, kw_only=True):
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolName] | None = None


class CacheOptions(Struct):
    prewarm: bool | None = None  # refused


class ResponsesRequest(blocks.BlocksRequest, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(max_length=limits.MESSAGES)] = ""
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"  # "auto" is refused once it would have to act
    prompt_cache_options: CacheOptions = msgspec.field(default_factory=CacheOptions)
    # These are refused.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    def items(self) -> list[InputItem]:
        if isinstance(self.input, list):
            return self.input
        return [InputItem(role="user", content=self.input)] if self.input else []


def prepare(service: Service, body: bytes) -> ResponsesWriter | StreamedRefusal:
    request = _parse(service, body)
    if request.max_output_tokens == 0:
        raise RequestError("max_output_tokens must be at least 1.", "max_output_tokens")
    request.max_tokens = request.max_output_tokens or request.max_tokens
    offered = _offers(request)
    talk, choice, answer = _conversation(request, offered), _choice(request, offered), _answer(request)
    settings = _settings(service, request)
    try:
        generation, reader = blocks.generate(
            service, request, talk, choice, answer=answer, id_prefix="resp", prompt_field="input"
        )
    except RequestError as refusal:
        if refusal.code != TOO_LONG:
            raise
        return _too_long(refusal, request, settings)
    generation.held_bytes += sum(value.size for value in settings.values() if isinstance(value, Encoded))
    sampling = generation.prompts[0].sampling
    settings |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
    callees = {function.name: callee for function, callee in offered}
    return ResponsesWriter(generation, reader, settings, callees, choice.forced)


def count_tokens(service: Service, body: bytes) -> bytes:
    request = _parse(service, body)
    prompt = service.chat.render(_conversation(request, _offers(request)))
    tokens = service.encode(prompt, "input", add_special_tokens=False)
    return encode({"object": "response.input_tokens", "input_tokens": len(tokens)})


def _parse(service: Service, body: bytes) -> ResponsesRequest:
    request = blocks.parse_history(body, ResponsesRequest, _UNSUPPORTED)
    service.check_model(request.model)
    for field in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(request, field):
            raise RequestError(f"{field} is not supported. {NOTHING_STORED}", field, code="unsupported_parameter")
    if "message.output_text.logprobs" in (request.include or ()):
        raise RequestError("include cannot ask for logprobs; chat completions have them.", "include")
    updates = [item for item in request.items() if item.type == "configuration_update"]
    for update in updates:
        _apply_update(request, update)
    asked = {
        "reasoning.mode": request.reasoning.mode not in (None, "standard"),
        "reasoning.experimental": request.reasoning.experimental,
        "prompt_cache_options.prewarm": request.prompt_cache_options.prewarm,
        "configuration_update.tools": any(update.tools for update in updates),
    }
    for field, is_asked in asked.items():
        if is_asked:
            raise RequestError(f"{field} is not supported.", field, code="unsupported_parameter")
    return request


def _apply_update(request: ResponsesRequest, update: InputItem) -> None:
    if update.reasoning:
        request.reasoning.effort = update.reasoning.effort or request.reasoning.effort
        request.reasoning.experimental = update.reasoning.experimental or request.reasoning.experimental
    if isinstance(update.text, TextConfig):
        request.text.format = update.text.format or request.text.format


def _too_long(refusal: RequestError, request: ResponsesRequest, settings: dict[str, object]) -> StreamedRefusal:
    """Codex shortens its history only if it reads this in a stream."""
    if request.truncation == "auto":
        refusal = RequestError(f'{refusal.message} truncation "auto" is not supported.', "truncation", code=TOO_LONG)
    if not request.stream:
        raise refusal
    return StreamedRefusal(refusal.with_traceback(None), list(refusal_events(refusal, settings)))


def _settings(service: Service, request: ResponsesRequest) -> dict[str, object]:
    """What a response repeats of its request."""
    return {
        "instructions": Encoded(request.instructions),
        "tools": Encoded([tool for tool in request.tools or () if tool.is_served]),
        "tool_choice": Encoded(request.tool_choice),
        "metadata": Encoded(request.metadata or {}),
        "model": service.served_name,
        "parallel_tool_calls": request.parallel_tool_calls,
        "max_output_tokens": request.max_output_tokens,
    }


def _answer(request: ResponsesRequest) -> Constraint | None:
    grammars = request.grammars()
    if (wanted := request.text.format) and wanted.type != "text":
        schema = {"type": "object"} if wanted.type == "json_object" else wanted.schema
        if schema is None:
            raise RequestError("text.format needs a schema.", "text.format")
        grammars["text.format"] = grammar.from_schema(schema, "text.format")
    return grammar.only_one(grammars)


def _conversation(request: ResponsesRequest, offered: list[Offer]) -> Conversation:
    messages = responses_input.chat_messages(request.instructions, request.items())
    if request.reasoning.context == "current_turn":
        forget_thinking(messages, keep_turns=1)
    if instruction := _VERBOSITY.get(request.text.verbosity or "medium"):
        add_instruction(messages, instruction)
    last = request.items()[-1:]
    is_unfinished = any(item.role == "assistant" and item.status in ("in_progress", "incomplete") for item in last)
    return Conversation(
        messages=messages,
        functions=[offer.function for offer in offered],
        variables=request.chat_template_kwargs,
        reasoning_effort=request.reasoning.effort,
        thinks=request.enable_thinking,
        continue_final_message=is_unfinished and not messages[-1].tool_calls,  # as in vLLM
        any_order=True,
    )


def _offers(request: ResponsesRequest) -> list[Offer]:
    """Those of the request's tools and its history's that the model is told of."""
    asked = request.tool_choice
    if asked == "none":
        return []
    tools = list(request.tools or ())
    for item in request.items():
        tools += item.new_tools()
    offered = offers(tools)
    if isinstance(asked, ResponsesToolChoice) and asked.type == "allowed_tools":
        allowed = {tool.function_name for tool in asked.tools or ()}
        return [offer for offer in offered if offer.function.name in allowed or offer.callee.namespace in allowed]
    return offered


def _choice(request: ResponsesRequest, offered: list[Offer]) -> ToolChoice:
    asked = request.tool_choice
    if isinstance(asked, ResponsesToolChoice) and asked.type != "allowed_tools":
        if asked.type not in ("function", "custom", *(offer.callee.type for offer in offered)):
            raise _no_hosted_tool(asked.type)
        return ToolChoice(forced=True, name=asked.function_name)
    forced = (asked if isinstance(asked, str) else asked.mode) == "required"
    if forced and not offered:
        for tool in request.tools or ():
            if not tool.is_served:
                raise _no_hosted_tool(tool.type)
    return ToolChoice(forced=forced, parallel=request.parallel_tool_calls)


def _no_hosted_tool(kind: str) -> RequestError:
    return RequestError(f"tool_choice demands {kind!r}, but Baton has no hosted tools.", "tool_choice")
