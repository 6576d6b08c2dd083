"""POST /v1/completions."""

import asyncio
import codecs
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from baton.common.messages import Logprob
from baton.router.backend import Prompt
from baton.router.front.body import parse
from baton.router.front.chat import ChatRequest
from baton.router.front.fragments import PART_BYTES, Fields, GrowingFields, in_slices
from baton.router.front.openai import ChoicesRequest, OpenAIWriter, finite
from baton.router.front.reply_body import Stencil
from baton.router.front.unsupported import (
    OF_OTHER_APIS,
    UNSUPPORTED,
    WITHOUT_TEMPLATE,
    unless_default,
    without_fields_of,
)
from baton.router.generate.generation import Delta, Ending, Generation
from baton.router.generate.service import DEFAULT_MAX_TOKENS, Service
from baton.router.grammars import grammar
from baton.router.intake.params import Alternatives, GenerationRequest, as_batch
from baton.router.parsing.text import utf8_decoder
from baton.router.prompts.tokenizer import Tokenizer

_LOGPROB_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionRequest(ChoicesRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


_OF_CHAT = without_fields_of(unless_default(ChatRequest), CompletionRequest)
_UNSUPPORTED = _OF_CHAT | OF_OTHER_APIS | UNSUPPORTED | WITHOUT_TEMPLATE


def prepare(service: Service, body: bytes) -> "CompletionWriter":
    request = parse(body, CompletionRequest, _UNSUPPORTED, has_token_ids=True)
    service.check_model(request.model)
    prompts = as_batch(request.prompt, "prompt")
    wanted = (request.prompt_logprobs, request.logprobs if request.echo else None)
    generation = service.prepare(
        GenerationRequest(
            prompts=prompts,
            params=request,
            id_prefix="cmpl",
            streamed=request.stream,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            add_special_tokens=request.add_special_tokens,
            logprobs=request.logprobs,
            prompt_logprobs=max((count for count in wanted if count is not None), default=None),
            grammar=grammar.only_one(request.grammars()),
        )
    )
    echoes = []
    if request.echo:
        decoded = iter(service.decode([prompt for prompt in prompts if isinstance(prompt, list)], "prompt"))
        echoes = [prompt if isinstance(prompt, str) else next(decoded) for prompt in prompts]
        generation.held_bytes += sum(map(sys.getsizeof, echoes))
    return CompletionWriter(generation, request, service, echoes)


@dataclass(slots=True)
class _Choice:
    fields: GrowingFields
    offset: int  # where its next token will stand in its text
    decoder: codecs.IncrementalDecoder = field(default_factory=utf8_decoder)
    finish: Ending | None = None


class CompletionWriter(OpenAIWriter):
    def __init__(self, generation: Generation, request: CompletionRequest, service: Service, echoes: list[str]) -> None:
        super().__init__(generation, request, service, "text_completion")
        self._echoes = echoes  # the text of each prompt, if it is to come first
        self._alternatives = request.logprobs
        self._with_logprobs = request.logprobs is not None
        self._with_token_ids = request.return_token_ids
        self._plain = not (echoes or self._with_logprobs or self._with_token_ids) and request.prompt_logprobs is None
        self._hidden = service.tokenizer.special if request.skip_special_tokens else frozenset()
        self._prompts: dict[int, GrowingFields] = {}
        self._choices: dict[int, _Choice] = {}

    async def add_prompt(self, prompt: Prompt) -> None:
        fields = self._prompts[prompt.index] = GrowingFields()
        echo = self._echo(prompt.index)
        for start in range(0, len(echo), PART_BYTES):
            fields.extend({"text": echo[start : start + PART_BYTES]})
            await asyncio.sleep(0)
        if self._with_token_ids:
            async for tokens in in_slices(prompt.tokens):
                fields.extend({"prompt_token_ids": tokens})
        await self._add_prompt_logprobs(prompt, fields)
        if prompt.logprobs is not None and self._echoes and self._with_logprobs:
            offsets = _text_offsets(self._tokenizer, prompt.tokens, echo)
            scored = zip(prompt.tokens, [None, *prompt.logprobs], offsets, strict=True)
            async for some in in_slices(scored, prompt.top_logprobs):
                fields.extend(self._logprobs(some))

    def events(self, delta: Delta) -> list[object]:
        if not delta.finish and (stencil := self._stencils.get(delta.index)):
            return [stencil.fill(delta.text)]
        if self._plain:
            choice = {"index": delta.index, "text": delta.text, "logprobs": None, "finish_reason": delta.finish}
            self._make_stencil(delta, choice | {"text": Stencil.TEXT})
            return [self._event(delta, choice)]
        fields: Mapping[str, object]
        if delta.index in self._choices:
            fields = self._fields(self._choices[delta.index], delta)
        else:  # the first event also says what there is to say about the prompt
            self.add(delta)
            fields = self._choices[delta.index].fields
        return [self._event(delta, self._choice(delta.index, fields, delta.finish))]

    def add(self, delta: Delta) -> None:
        choice = self._choices.get(delta.index)
        if choice is None:
            prompt_index = delta.index // self.generation.n
            choice = _Choice(self._prompts[prompt_index].fork(), offset=len(self._echo(prompt_index)))
            self._choices[delta.index] = choice
        choice.fields.extend(self._fields(choice, delta))
        choice.finish = delta.finish

    def whole(self) -> object:
        choices = sorted(self._choices.items())
        return self._with_usage([self._choice(index, choice.fields, choice.finish) for index, choice in choices])

    def _echo(self, prompt_index: int) -> str:
        return self._echoes[prompt_index] if self._echoes else ""

    def _fields(self, choice: _Choice, delta: Delta) -> Fields:
        """What one delta adds to its choice."""
        fields: dict[str, str | list[Any]] = {"text": delta.text}
        tokens = [] if delta.token is None else [delta.token]
        if self._with_token_ids:
            fields["token_ids"] = tokens
        if self._with_logprobs:
            fields |= self._logprobs([(token, delta.logprob, choice.offset) for token in tokens])
            if delta.token is not None and delta.token not in self._hidden:
                # Not the delta's text, which lags while a stop string is open.
                choice.offset += len(choice.decoder.decode(self._tokenizer.bytes_of(delta.token)))
        return fields

    def _choice(self, index: int, fields: Mapping[str, object], finish: Ending | None) -> dict[str, Any]:
        choice = {"index": index, "text": "", "logprobs": None, "finish_reason": finish, **fields}
        if self._with_logprobs:
            choice["logprobs"] = {name: choice.pop(name) for name in _LOGPROB_FIELDS}
        return choice

    def _logprobs(self, scored: list[tuple[int, Logprob | None, int]]) -> Fields:
        label = self._label
        values: list[float | None] = []
        tops: list[dict[str, float] | None] = []
        for token, logprob, _ in scored:
            top: dict[str, float] = {}
            if logprob is not None:
                logprob = finite(logprob)
                for other, value in (*logprob.top[: self._alternatives], (token, logprob.value)):
                    top.setdefault(label(other), value)  # where labels collide, the likeliest stays
            values.append(None if logprob is None else logprob.value)
            tops.append(top or None)
        return {
            "tokens": [label(token) for token, _, _ in scored],
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": [offset for _, _, offset in scored],
        }


def _text_offsets(tokenizer: Tokenizer, tokens: list[int], text: str) -> Iterator[int]:
    """Where each token stands in its prompt. What the tokenizer added (BOS, a leading space) takes no room."""
    decoder = utf8_decoder()
    offset = 0
    for token in tokens:
        yield offset
        piece = decoder.decode(tokenizer.bytes_of(token))
        if not text.startswith(piece, offset):
            piece = piece.removeprefix(" ")
        if text.startswith(piece, offset):
            offset += len(piece)
