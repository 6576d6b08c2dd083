"""What OpenAI's completions and chat have in common: request fields, structured output and usage."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal

from msgspec import Raw, Struct

from baton.common.messages import Logprob
from baton.router.backend import Prompt
from baton.router.front.fragments import GrowingFields, in_slices
from baton.router.front.reply_body import Stencil
from baton.router.generate.generation import Delta, Generation
from baton.router.generate.service import Service
from baton.router.grammars import grammar
from baton.router.intake.errors import RequestError
from baton.router.intake.params import Alternatives, CacheSalt, Constraint, Count, Params, Schema

DONE = Raw(b"[DONE]")  # the last event of a stream

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # SGLang's and llama.cpp's place for it


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None


class HttpParams(Params, kw_only=True):
    """With the fields of SGLang's that every HTTP route takes."""

    json_schema: Schema | str | None = None
    regex: str | None = None
    no_stop_trim: bool = False
    extra_key: CacheSalt = ""  # parts the prefix cache, as cache_salt does

    def __post_init__(self) -> None:
        self.include_stop_str_in_output |= self.no_stop_trim

    def salt(self) -> str:
        return f"{self.cache_salt}\0{self.extra_key}" if self.extra_key else self.cache_salt


class OpenAIRequest(HttpParams, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported, unless it is 1 or n.", "best_of")

    def grammars(self) -> dict[str, Constraint | None]:
        """The grammar that each field asks for, in OpenAI's, vLLM's or SGLang's spelling."""
        outputs = self.structured_outputs or StructuredOutputs()
        schemas = {
            "response_format": self._format_schema(),
            "structured_outputs.json": outputs.json,
            "structured_outputs.json_object": {"type": "object"} if outputs.json_object else None,
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
        }
        regexes = {"structured_outputs.regex": outputs.regex, "guided_regex": self.guided_regex, "regex": self.regex}
        choices = {"structured_outputs.choice": outputs.choice, "guided_choice": self.guided_choice}
        return {
            **{field: grammar.from_schema(schema, field) for field, schema in schemas.items() if schema is not None},
            **{field: grammar.from_regex(regex, field) for field, regex in regexes.items() if regex is not None},
            **{field: grammar.from_choice(texts, field) for field, texts in choices.items() if texts is not None},
        }

    def _format_schema(self) -> Schema | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.schema is not None and wanted.json_schema is None:
            return wanted.schema
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise RequestError("response_format needs json_schema.schema.", "response_format")
        return wanted.json_schema.schema


class ChoicesRequest(OpenAIRequest, kw_only=True):
    """With the fields that only a reply of choices has a place for."""

    max_completion_tokens: Count | None = None
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens


class OpenAIWriter:
    """The envelope around a list of choices."""

    def __init__(self, generation: Generation, request: ChoicesRequest, service: Service, kind: str) -> None:
        self.generation = generation
        options = request.stream_options or StreamOptions()
        self._include_usage = bool(options.include_usage)
        self._tokens_sent: Counter[int] | None = Counter() if options.continuous_usage_stats else None
        self._prompt_alternatives = request.prompt_logprobs
        self._tokenizer = service.tokenizer
        self._label: Callable[[int], str] = service.tokenizer.label
        if request.return_tokens_as_token_ids:
            self._label = "token_id:{}".format
        self._stencils: dict[int, Stencil] = {}  # of the choices whose usual event differs only in its text
        model = service.served_name
        self._names = {"id": generation.id, "object": kind, "created": generation.created, "model": model}

    @cached_property
    def _head(self) -> dict[str, Any]:
        """Not before the first token: until then, the request may go to any version of the weights."""
        return self._names | {"system_fingerprint": self.generation.version}

    def last_events(self, error: RequestError | None) -> Iterator[object]:
        if error:
            yield error.body()
        elif self._include_usage:
            yield self._with_usage([])
        yield DONE

    def _event(self, delta: Delta, choice: dict[str, Any]) -> dict[str, Any]:
        if delta.finish:
            choice = self._with_versions(choice)
        event = {**self._head, "choices": [choice]}
        if self._tokens_sent is not None:  # as in vLLM, it counts this choice alone
            self._tokens_sent[delta.index] += 0 if delta.token is None else 1
            prompt = self.generation.prompts[delta.index // self.generation.n]
            sent = self._tokens_sent[delta.index]
            event["usage"] = _usage(len(prompt.tokens), sent, prompt.cached_tokens, delta.thinking_tokens)
        return event

    def _with_versions(self, choice: dict[str, Any]) -> dict[str, Any]:
        """If the weights changed during a pause, `system_fingerprint` does not tell all."""
        spans = self.generation.weight_versions(choice["index"])
        if len(spans) == 1:
            return choice
        return choice | {"weight_versions": spans}

    def _make_stencil(self, delta: Delta, choice: dict[str, Any]) -> None:
        if self._tokens_sent is None and not delta.finish:
            self._stencils[delta.index] = Stencil(self._event(delta, choice))

    def _with_usage(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        generation = self.generation
        usage = _usage(
            generation.prompt_tokens, generation.completion_tokens, generation.cached_tokens, generation.thinking_tokens
        )
        return {**self._head, "choices": list(map(self._with_versions, choices)), "usage": usage}

    async def _add_prompt_logprobs(self, prompt: Prompt, fields: GrowingFields) -> None:
        """vLLM's field: for each token but the first, a map from token ids to their scores."""
        if self._prompt_alternatives is None or prompt.logprobs is None:
            return
        fields.extend({"prompt_logprobs": [None]})
        scored = zip(prompt.tokens[1:], prompt.logprobs, strict=True)
        async for some in in_slices(scored, 2 * self._prompt_alternatives):
            fields.extend({"prompt_logprobs": [self._scores(token, finite(logprob)) for token, logprob in some]})

    def _scores(self, token: int, logprob: Logprob) -> dict[int, object]:
        label = self._tokenizer.label
        scores: dict[int, object] = {token: {"logprob": logprob.value, "rank": None, "decoded_token": label(token)}}
        for rank, (other, value) in enumerate(logprob.top[: self._prompt_alternatives], 1):
            scores[other] = {"logprob": value, "rank": rank, "decoded_token": label(other)}
        return scores


def _usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int, thinking_tokens: int) -> dict[str, object]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": thinking_tokens},
    }


def finite(logprob: Logprob) -> Logprob:
    """With a floor in place of each value that JSON cannot hold."""

    def floor(value: float) -> float:
        return value if value > _LOWEST_LOGPROB else _LOWEST_LOGPROB

    return Logprob(floor(logprob.value), tuple((token, floor(value)) for token, value in logprob.top))
