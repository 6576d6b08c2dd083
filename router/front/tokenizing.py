"""vLLM's POST /tokenize and /detokenize."""

from typing import Any

from msgspec import Struct

from baton.router.front.body import UNSUPPORTED, parse
from baton.router.front.fragments import encode
from baton.router.generate.conversation import Conversation, Effort, Messages
from baton.router.generate.errors import RequestError
from baton.router.generate.service import Service
from baton.router.generate.tools import Tool


class TokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: list[Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # by default, to a prompt but not to messages
    return_token_strs: bool = False


class DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


def tokenize(service: Service, body: bytes) -> bytes:
    request = parse(body, TokenizeRequest, UNSUPPORTED | {"reasoning_effort": ()})
    service.check_model(request.model)
    if request.prompt is not None and request.messages is None:
        tokens = service.encode(request.prompt, "prompt", request.add_special_tokens is not False)
    elif request.messages is not None and request.prompt is None:
        talk = Conversation(
            messages=request.messages,
            functions=[tool.function for tool in request.tools or ()],
            variables=request.chat_template_kwargs,
            reasoning_effort=request.reasoning_effort,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
        )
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
