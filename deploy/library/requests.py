"""Prompts and conversations on the request path. Each is a request of its own, so a call may have any number."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from baton.deploy.engine.pacing import patiently
from baton.deploy.library.inputs import Checked, SamplingParams, as_python_errors, check, plain
from baton.deploy.library.outputs import Answers
from baton.router.front.body import convert, parse
from baton.router.front.chat import NOT_IN_CHAT, ChatRequest
from baton.router.generate.generation import Generation
from baton.router.generate.service import Service
from baton.router.grammars.grammar import only_one
from baton.router.intake.errors import RequestError
from baton.router.intake.params import CacheSalt, Constraint, GenerationRequest


class _Prompt(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    cache_salt: CacheSalt = ""


@dataclass(frozen=True, slots=True)
class Request:
    """Tokenized and checked, but not yet submitted."""

    id: str
    text: str | None
    params: Checked
    generation: Generation

    def answers(self, service: Service) -> Answers:
        return Answers(self.id, self.text, self.generation.prompts[0], self.params, service.tokenizer)


class Template:
    """What the requests with the same `SamplingParams` have in common. Its methods block, and run on any thread."""

    def __init__(self, service: Service, sampling_params: SamplingParams) -> None:
        self._service = service
        self._params = params = check(sampling_params)
        self._request = GenerationRequest(
            prompts=[],
            params=params,
            id_prefix="llm",
            streamed=False,  # its deltas are always read at once
            default_max_tokens=params.longest,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            grammar=only_one(params.grammars()),
            thinking_budget=params.thinking_token_budget,
        )

    def of_prompt(self, request_id: str, given: object) -> Request:
        if isinstance(given, bytes | bytearray):
            raise RequestError("A prompt cannot be bytes; decode it first.")
        if isinstance(given, str):
            given = {"prompt": given}
        elif not isinstance(given, Mapping):
            given = {"prompt_token_ids": given}
        prompt = convert(plain(given), _Prompt)
        text = prompt.prompt or ""
        text.encode()  # the tokenizer's own error for half a surrogate pair names nothing
        request = replace(self._request, prompts=[text if prompt.prompt_token_ids is None else prompt.prompt_token_ids])
        if prompt.cache_salt:
            request = replace(request, params=msgspec.structs.replace(self._params, cache_salt=prompt.cache_salt))
        return Request(request_id, prompt.prompt, self._params, self._service.prepare(request))

    def of_conversation(self, request_id: str, messages: object, *, options: Mapping[str, object]) -> Request:
        """It has the tokens of a chat completion. Thinking and tool calls stay in the text, as in vLLM."""
        body = msgspec.json.encode(plain({"messages": messages, **options}))
        asked = parse(body, ChatRequest, NOT_IN_CHAT)
        chat = self._service.chat
        unplanned = replace(self._request, prompt_field="messages", add_special_tokens=False)
        request, _ = chat.plan(asked.conversation(), asked.choice(), unplanned, split=chat.splits_thinking)
        return Request(request_id, str(request.prompts[0]), self._params, self._service.prepare(request))


def as_prompts(given: Any) -> Sequence[object]:
    """A call takes one prompt or several, and a list of token ids is one."""
    if isinstance(given, str | bytes | bytearray | Mapping):
        return [given]
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    return [items] if items and hasattr(items[0], "__index__") and not isinstance(items[0], Iterable) else items


def as_conversations(given: Iterable[object]) -> Sequence[object]:
    items = list(given)
    return [items] if items and isinstance(items[0], Mapping) else items


async def check_grammars(service: Service, requests: Iterable[Request]) -> None:
    """Admission compiles a grammar, but a late prompt's comes only after the work of the earlier ones."""

    async def admit(request: Request) -> None:
        async with service.admit(request.generation):
            pass

    checked: set[Constraint] = set()
    for index, request in enumerate(requests):
        grammar = request.generation.constraints[0]
        if grammar and grammar not in checked:
            with as_python_errors(f"Prompt {index}: "):
                await patiently(partial(admit, request))
            checked.add(grammar)


@asynccontextmanager
async def running(service: Service, request: Request) -> AsyncIterator[Generation]:
    """Waits until the engine has room for it. Leaving aborts what is left."""

    async def submit() -> AsyncExitStack:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(service.admit(request.generation))
            stack.enter_context(request.generation)
            return stack.pop_all()

    with as_python_errors():
        async with await patiently(submit):
            yield request.generation
