"""vLLM's POST /tokenize and /detokenize."""

from typing import Any, Literal

from msgspec import Struct

from baton.router.front.body import parse
from baton.router.front.chat import NOT_IN_CHAT, AllowedChoice, ChatReasoning, ChatRequest, ChatThinking, NamedChoice
from baton.router.front.fragments import encode
from baton.router.front.unsupported import IN_CONVERSATIONS, without_fields_of
from baton.router.generate.service import Service
from baton.router.intake.errors import RequestError
from baton.router.parsing.tools import Tool
from baton.router.prompts.conversation import Effort, Messages


class TokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    reasoning: ChatReasoning | bool | None = None
    thinking: ChatThinking | bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # by default, to a prompt but not to messages
    return_token_strs: bool = False


class DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


_OF_CHAT = set(TokenizeRequest.__struct_fields__) & set(ChatRequest.__struct_fields__)
# A chat's whole body may be sent here, with the fields that decide only its answer.
_UNSUPPORTED = without_fields_of(NOT_IN_CHAT, ChatRequest) | IN_CONVERSATIONS


def tokenize(service: Service, body: bytes) -> bytes:
    request = parse(body, TokenizeRequest, _UNSUPPORTED)
    service.check_model(request.model)
    if request.prompt is not None and request.messages is None:
        tokens = service.encode(request.prompt, "prompt", request.add_special_tokens is not False)
    elif request.messages is not None and request.prompt is None:
        talk = ChatRequest(**{name: getattr(request, name) for name in _OF_CHAT}).conversation()
        tokens = service.encode(service.chat.render(talk), "messages", bool(request.add_special_tokens))
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    labels = [service.tokenizer.label(token) for token in tokens] if request.return_token_strs else None
    length = service.served_length
    return encode({"count": len(tokens), "max_model_len": length, "tokens": tokens, "token_strs": labels})


def detokenize(service: Service, body: bytes) -> bytes:
    request = parse(body, DetokenizeRequest, has_token_ids=True)
    service.check_model(request.model)
    service.check_tokens(request.tokens, "tokens")
    (text,) = service.decode([request.tokens], "tokens")
    return encode({"prompt": text})
