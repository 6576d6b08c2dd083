"""POST /v1/chat/completions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal
from uuid import uuid4

from msgspec import Meta, Struct

from baton.router.backend import Prompt
from baton.router.front.body import parse, without_half_surrogates
from baton.router.front.fragments import Fields, Growing, GrowingFields, in_slices
from baton.router.front.openai import ChoicesRequest, OpenAIWriter, finite
from baton.router.front.reply_body import Stencil
from baton.router.front.unsupported import IN_CONVERSATIONS, OF_OTHER_APIS, UNSUPPORTED, unless_empty
from baton.router.generate.chat import ToolChoice
from baton.router.generate.generation import Delta, Generation
from baton.router.generate.service import Service
from baton.router.grammars import grammar
from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.intake.json_input import NotJsonError
from baton.router.intake.params import Alternatives, GenerationRequest, ThinkingTokens
from baton.router.parsing.thinking import read_piece
from baton.router.parsing.tool_calls import CallPart, Parts, Reader, Thought
from baton.router.parsing.tools import Function, Tool
from baton.router.prompts.conversation import Conversation, Effort, Messages

_THINKING_FIELDS = ("reasoning_content", "reasoning")  # SGLang's name and vLLM's


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    function: FunctionName


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class NamedChoice(NamedTool, tag_field="type", tag="function"):
    pass


class AllowedChoice(Struct, tag_field="type", tag="allowed_tools"):
    allowed_tools: AllowedTools


class ChatReasoning(Struct):
    """As OpenRouter and SGLang take it."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: ThinkingTokens | None = None
    exclude: bool | None = None


class ChatThinking(Struct):
    """Anthropic's field, which DeepSeek's, Kimi's and GLM's chat completions have too."""

    type: str
    budget_tokens: ThinkingTokens | None = None


class ChatRequest(ChoicesRequest, kw_only=True):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: ThinkingTokens | None = None
    include_reasoning: bool = True
    reasoning: ChatReasoning | bool | None = None
    thinking: ChatThinking | bool | None = None
    separate_reasoning: bool | None = None  # by default, if the server has --reasoning-parser
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them

    def __post_init__(self) -> None:
        super().__post_init__()
        for asked in (self.thinking, self.reasoning):
            if isinstance(asked, bool):
                self.enable_thinking = asked
            elif isinstance(asked, ChatThinking):
                self._reason(ChatReasoning(enabled=asked.type != "disabled", max_tokens=asked.budget_tokens))
            elif asked:
                self._reason(asked)

    def _reason(self, wanted: ChatReasoning) -> None:
        self.reasoning_effort = wanted.effort or self.reasoning_effort
        if wanted.enabled is not None:
            self.enable_thinking = wanted.enabled
        if wanted.max_tokens is not None:
            self.thinking_token_budget = wanted.max_tokens
        if wanted.exclude:
            self.include_reasoning = False

    def conversation(self) -> Conversation:
        return Conversation(
            messages=self.messages,
            functions=self.offered_functions(),
            variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            thinks=self.enable_thinking,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def offered_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools or ()]
        if isinstance(self.tool_choice, AllowedChoice):
            allowed = {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
            return [function for function in functions if function.name in allowed]
        return [] if self.tool_choice == "none" else functions

    def choice(self) -> ToolChoice:
        asked = self.tool_choice
        if isinstance(asked, NamedChoice):
            return ToolChoice(forced=True, name=asked.function.name)
        mode = asked.allowed_tools.mode if isinstance(asked, AllowedChoice) else asked
        # This route has always served any schema that is marked strict.
        return ToolChoice(forced=mode == "required", parallel=self.parallel_tool_calls, strict_if_possible=True)


NOT_IN_CHAT = UNSUPPORTED | OF_OTHER_APIS | IN_CONVERSATIONS | unless_empty("echo reasoning_effort")
del NOT_IN_CHAT["thinking"]  # or true would be dropped as its neutral value


def _parse(body: bytes) -> ChatRequest:
    """Before the first reply, the client can still mend broken text. After it, the text is history."""
    try:
        return parse(body, ChatRequest, NOT_IN_CHAT)
    except NotJsonError:
        request = parse(without_half_surrogates(body), ChatRequest, NOT_IN_CHAT)
        if not any(message.role == "assistant" for message in request.messages):
            raise
        return request


def prepare(service: Service, body: bytes) -> "ChatWriter":
    request = _parse(body)
    service.check_model(request.model)
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if request.max_tokens == 0:
        raise RequestError("max_tokens must be at least 1.", "max_tokens")
    unplanned = GenerationRequest(
        prompts=[],
        params=request,
        id_prefix="chatcmpl",
        streamed=request.stream,
        prompt_field="messages",
        add_special_tokens=request.add_special_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
        prompt_logprobs=request.prompt_logprobs,
        grammar=grammar.only_one(request.grammars()),
        thinking_budget=request.thinking_token_budget,
    )
    choice = request.choice()
    split = request.separate_reasoning
    if split is None:
        split = service.chat.splits_thinking or not request.include_reasoning
    planned, readers = service.chat.plan(request.conversation(), choice, unplanned, split=split)
    return ChatWriter(service.prepare(planned), request, service, readers, choice.forced)


@dataclass(slots=True)
class _Choice:
    """What a reply that is not streamed has gathered."""

    fields: GrowingFields
    calls: list[dict[str, Any]] = field(default_factory=list)
    has_content: bool = False
    finish_reason: str | None = None


class ChatWriter(OpenAIWriter):
    def __init__(
        self, generation: Generation, request: ChatRequest, service: Service, readers: list[Reader], forced: bool
    ) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(generation, request, service, kind)
        self._readers = readers
        self._forces_call = forced
        self._with_thinking = request.include_reasoning
        self._with_logprobs = request.logprobs
        self._with_token_ids = request.return_token_ids
        self._prompt = GrowingFields()
        self._choices = [_Choice(GrowingFields()) for _ in readers]
        self._begun: set[int] = set()

    async def add_prompt(self, prompt: Prompt) -> None:
        if self._with_token_ids:
            async for tokens in in_slices(prompt.tokens):
                self._prompt.extend({"prompt_token_ids": tokens})
        await self._add_prompt_logprobs(prompt, self._prompt)

    def events(self, delta: Delta) -> list[object]:
        parts = self._read(delta)
        is_usual = len(parts) == 1 and not delta.finish
        if is_usual and isinstance(text := parts[0], str) and (stencil := self._stencils.get(delta.index)):
            return [stencil.fill(text)]
        message = _streamed_message(parts)
        choice = self._choice(delta.index, self._fields(delta), self._finish_reason(delta))
        choice["delta"] = message
        event = self._event(delta, choice)
        if delta.index not in self._begun:
            if not self._begun:
                event |= self._prompt
            self._begun.add(delta.index)
            message["role"] = "assistant"
            if not (self._with_logprobs or self._with_token_ids):
                self._make_stencil(delta, choice | {"delta": {"content": Stencil.TEXT}})
        return [event]

    def add(self, delta: Delta) -> None:
        choice = self._choices[delta.index]
        content = ""
        for part in self._read(delta):
            if isinstance(part, str):
                content += part
            elif isinstance(part, Thought):
                choice.fields.extend(dict.fromkeys(_THINKING_FIELDS, part.text))
            else:
                self._add_call_part(choice.calls, part)
        choice.has_content |= bool(content)
        choice.fields.extend({"content": content, **self._fields(delta)})
        choice.finish_reason = self._finish_reason(delta)

    def _read(self, delta: Delta) -> Parts:
        parts = read_piece(self._readers[delta.index], delta.text, delta.finish)
        return parts if self._with_thinking else [part for part in parts if not isinstance(part, Thought)]

    def _add_call_part(self, calls: list[dict[str, Any]], part: CallPart) -> None:
        if part.name is not None:
            calls.append(_call(part))
            calls[-1]["function"]["arguments"] = Growing(is_array=False)
        calls[-1]["function"]["arguments"].extend(part.arguments)

    def whole(self) -> object:
        choices = []
        for index, choice in enumerate(self._choices):
            message: dict[str, Any] = {"role": "assistant", "content": choice.fields["content"]}
            message |= {name: choice.fields[name] for name in _THINKING_FIELDS if name in choice.fields}
            if choice.calls:
                message["tool_calls"] = choice.calls
                if not choice.has_content:
                    message["content"] = None
            choices.append(self._choice(index, choice.fields, choice.finish_reason) | {"message": message})
        return self._with_usage(choices) | self._prompt

    def _fields(self, delta: Delta) -> Fields:
        """What one delta adds to its choice, apart from the message."""
        fields: dict[str, list[Any]] = {}
        if self._with_token_ids:
            fields["token_ids"] = [] if delta.token is None else [delta.token]
        if self._with_logprobs and delta.token is not None and delta.logprob is not None:
            logprob = finite(delta.logprob)
            alternatives = [self._entry(token, value) for token, value in logprob.top]
            fields["logprobs"] = [self._entry(delta.token, logprob.value) | {"top_logprobs": alternatives}]
        return fields

    def _entry(self, token: int, value: float) -> dict[str, Any]:
        return {"token": self._label(token), "logprob": value, "bytes": list(self._tokenizer.bytes_of(token))}

    def _choice(self, index: int, fields: Mapping[str, object], finish_reason: str | None) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": finish_reason}
        if self._with_logprobs:
            choice["logprobs"] = {"content": fields.get("logprobs", [])}
        if self._with_token_ids:
            choice["token_ids"] = fields["token_ids"]
        return choice

    def _finish_reason(self, delta: Delta) -> str | None:
        if delta.finish != "stop":
            return delta.finish
        made_calls = self._readers[delta.index].calls > 0
        cut_short = self._forces_call and isinstance(delta.matched, str)
        return "tool_calls" if made_calls and not cut_short else "stop"


def _streamed_message(parts: Parts) -> dict[str, Any]:
    message: dict[str, Any] = {"content": ""}
    for part in parts:
        if isinstance(part, str):
            message["content"] += part
        elif isinstance(part, Thought):
            message |= dict.fromkeys(_THINKING_FIELDS, part.text)
        else:
            message.setdefault("tool_calls", []).append(_call(part) | {"index": part.index})
    if len(message) > 1 and not message["content"]:
        del message["content"]
    return message


def _call(part: CallPart) -> dict[str, Any]:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": function}
