"""SGLang's POST /generate. Each event repeats all that its choice has produced so far."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.common.messages import Logprob
from baton.router.backend import Prompt
from baton.router.front.body import parse
from baton.router.front.chat import ChatRequest
from baton.router.front.fragments import Fields, GrowingFields, in_slices
from baton.router.front.openai import DONE, HttpParams, finite
from baton.router.front.routed_experts import RoutedExpertsText
from baton.router.front.unsupported import UNSUPPORTED, WITHOUT_TEMPLATE, unless_default, without_fields_of
from baton.router.generate.generation import Delta, Generation
from baton.router.generate.service import Service
from baton.router.grammars import grammar
from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.intake.params import (
    Alternatives,
    CacheSalt,
    Constraint,
    Count,
    GenerationRequest,
    Priority,
    Seed,
    as_batch,
)

_DEFAULT_MAX_TOKENS = 128
# With a seed of its own, so that it takes none from the series that --seed starts.
_PROBE = b'{"input_ids": [0], "priority": -100, "sampling_params": {"max_new_tokens": 1, "temperature": 0, "seed": 0}}'


class SamplingParams(HttpParams, kw_only=True):
    max_new_tokens: Count | None = None
    min_new_tokens: Count = 0
    sampling_seed: Seed | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_new_tokens is not None:
            self.max_tokens = self.max_new_tokens
        if self.sampling_seed is not None:
            self.seed = self.sampling_seed
        self.min_tokens = self.min_new_tokens or self.min_tokens

    def constraint(self) -> Constraint | None:
        grammars: dict[str, Constraint | None] = {}
        if self.json_schema is not None:
            grammars["json_schema"] = grammar.from_schema(self.json_schema, "json_schema")
        if self.regex is not None:
            grammars["regex"] = grammar.from_regex(self.regex, "regex")
        return grammar.only_one(grammars)


PerPrompt = Annotated[list[SamplingParams], Meta(min_length=1, max_length=limits.CHOICES)]

Rid = Annotated[str, Meta(max_length=limits.RID_CHARACTERS)]


class GenerateRequest(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | PerPrompt = msgspec.field(default_factory=SamplingParams)
    rid: Rid | list[Rid] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    top_logprobs_num: Alternatives = 0
    return_text_in_logprobs: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0
    priority: Priority = None
    cache_salt: CacheSalt = ""
    extra_key: CacheSalt = ""

    def __post_init__(self) -> None:
        """Clients put these beside the sampling parameters, not among them."""
        for params in self.all_params:
            if self.priority is not None:
                params.priority = self.priority
            if self.cache_salt:
                params.cache_salt = self.cache_salt
            if self.extra_key:
                params.extra_key = self.extra_key

    @property
    def all_params(self) -> list[SamplingParams]:
        return self.sampling_params if isinstance(self.sampling_params, list) else [self.sampling_params]

    @property
    def is_batch(self) -> bool:
        """Whether the prompts came as a list, even a list of one."""
        if self.input_ids:
            return isinstance(self.input_ids[0], list)
        return isinstance(self.text, list)


# A field at the wrong level, or in OpenAI's spelling, would have no effect.
_MISPLACED = unless_default(ChatRequest, SamplingParams, GenerateRequest) | WITHOUT_TEMPLATE | UNSUPPORTED
_MISPLACED |= {"add_special_tokens": (True,), "best_of": (1,), "echo": (), "structured_outputs": ()}
del _MISPLACED["model"], _MISPLACED["stream_options"], _MISPLACED["return_token_ids"]  # these ask for nothing more
_UNSUPPORTED = without_fields_of(_MISPLACED, GenerateRequest)
_UNSUPPORTED["sampling_params"] = without_fields_of(_MISPLACED, SamplingParams)


def prepare(service: Service, body: bytes) -> "GenerateWriter":
    request = parse(body, GenerateRequest, _UNSUPPORTED, has_token_ids=True)
    if (request.text is None) == (request.input_ids is None):
        raise RequestError("Give either text or input_ids.", "text")
    name = "input_ids" if request.text is None else "text"
    params = request.all_params[0]
    logprobs = request.top_logprobs_num if request.return_logprob else None
    batch = GenerationRequest(
        prompts=as_batch(getattr(request, name), name),
        params=params,
        id_prefix="gen",
        streamed=request.stream,
        prompt_field=name,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        logprobs=logprobs,
        processed_logprobs=request.return_logprob,  # a trainer needs the distribution that was drawn from
        prompt_logprobs=logprobs if request.logprob_start_len >= 0 else None,
        routed_experts=request.return_routed_experts,
        grammar=params.constraint(),
    )
    if isinstance(request.sampling_params, list):
        if len(request.sampling_params) != len(batch.prompts) or any(own.n != params.n for own in request.all_params):
            message = "A list of sampling_params needs one entry for each prompt, all with the same n."
            raise RequestError(message, "sampling_params")
        pairs = zip(request.all_params, _constraints(request.all_params), strict=True)
        per_prompt = [replace(batch, params=own, grammar=constraint) for own, constraint in pairs]
        batch = replace(batch, per_prompt=per_prompt)
    rids = request.rid if isinstance(request.rid, list) else [request.rid] * len(batch.prompts)
    if len(rids) != len(batch.prompts):
        raise RequestError("A list for rid needs one entry for each prompt.", "rid")
    generation = service.prepare(batch)
    for prompt, rid in zip(generation.prompts, rids, strict=True):
        prompt.rid = rid
    return GenerateWriter(generation, request, service)


def _constraints(all_params: list[SamplingParams]) -> list[Constraint | None]:
    """One that is repeated is built once, and the different ones share the limit on a grammar's size."""
    keys = [msgspec.json.encode((own.json_schema, own.regex)) for own in all_params]
    different = dict(zip(keys, all_params, strict=True))
    if sum(map(len, different)) > limits.GRAMMAR_BYTES:
        message = f"The schemas and regexes in sampling_params have more than {limits.GRAMMAR_BYTES} bytes together."
        raise RequestError(message, "sampling_params")
    built = {key: own.constraint() for key, own in different.items()}
    return [built[key] for key in keys]


def prepare_probe(service: Service, body: bytes) -> "GenerateWriter":
    """For GET /health_generate: one token after one token, ahead of the requests that wait."""
    return prepare(service, _PROBE)


@dataclass(slots=True)
class _Choice:
    fields: GrowingFields
    routed_experts: RoutedExpertsText | None
    tokens: int = 0
    finish_reason: dict[str, Any] | None = None


class GenerateWriter:
    def __init__(self, generation: Generation, request: GenerateRequest, service: Service) -> None:
        self.generation = generation
        self._label = service.tokenizer.label if request.return_text_in_logprobs else None
        self._with_logprobs = request.return_logprob
        self._with_alternatives = request.top_logprobs_num > 0
        self._first_scored = request.logprob_start_len
        self._batched = generation.size > 1 or request.is_batch
        self._first_routed = request.routed_experts_start_len
        self._prompts: dict[int, GrowingFields] = {}
        self._routed_in_prompts: dict[int, RoutedExpertsText] = {}
        self._choices: dict[int, _Choice] = {}

    async def add_prompt(self, prompt: Prompt) -> None:
        fields = self._prompts[prompt.index] = GrowingFields()
        if self._with_logprobs:
            fields.extend(self._logprobs("input", ()))
        if prompt.logprobs is not None and self._first_scored < len(prompt.tokens):
            scored = zip(prompt.tokens, [None, *prompt.logprobs], strict=True)
            async for some in in_slices(islice(scored, self._first_scored, None), prompt.top_logprobs):
                fields.extend(self._logprobs("input", some))
        row_bytes = self.generation.routed_row_bytes
        is_read = prompt.routed_experts or len(prompt.tokens) == 1  # unless it was aborted before its first token
        if row_bytes and is_read:
            routed = self._routed_in_prompts[prompt.index] = RoutedExpertsText(self._first_routed * row_bytes)
            await routed.extend_in_turns(prompt.routed_experts)
            prompt.routed_experts = b""

    def events(self, delta: Delta) -> list[object]:
        self.add(delta)
        return [self._reply(delta.index)]

    def last_events(self, error: RequestError | None) -> Iterator[object]:
        if error:
            yield error.body()
        yield DONE

    def add(self, delta: Delta) -> None:
        choice = self._choices.get(delta.index)
        if choice is None:
            prompt = delta.index // self.generation.n
            routed = self._routed_in_prompts.get(prompt)
            choice = self._choices[delta.index] = _Choice(self._prompts[prompt].fork(), routed and routed.fork())
        if choice.routed_experts:
            choice.routed_experts.extend(delta.routed_experts)
        tokens = [] if delta.token is None else [delta.token]
        choice.tokens += len(tokens)
        choice.fields.extend({"text": delta.text, "output_ids": tokens})
        if self._with_logprobs:
            choice.fields.extend(self._logprobs("output", [(token, delta.logprob) for token in tokens]))
        if delta.finish == "stop":
            choice.finish_reason = {"type": "stop", "matched": delta.matched}
        elif delta.finish == "length":
            choice.finish_reason = {"type": "length", "length": choice.tokens}
        elif delta.finish == "abort":
            choice.finish_reason = {"type": "abort", "message": "Aborted"}

    def whole(self) -> object:
        replies = [self._reply(index) for index in range(self.generation.size)]
        return replies if self._batched else replies[0]

    def _reply(self, index: int) -> dict[str, Any]:
        choice = self._choices[index]
        prompt = self.generation.prompts[index // self.generation.n]
        spans = self.generation.weight_versions(index, choice.tokens)
        meta: dict[str, Any] = {
            "id": prompt.rid or self.generation.id,
            "finish_reason": choice.finish_reason,
            "prompt_tokens": len(prompt.tokens),
            "completion_tokens": choice.tokens,
            "cached_tokens": prompt.cached_tokens,
            "weight_version": spans[-1]["version"],
            "weight_versions": spans,
            **choice.fields,
        }
        if choice.routed_experts and choice.finish_reason:
            meta["routed_experts"] = choice.routed_experts.finish()
        reply = {"text": meta.pop("text"), "output_ids": meta.pop("output_ids"), "meta_info": meta}
        if self._batched:
            reply["index"] = index
        return reply

    def _logprobs(self, side: str, scored: Iterable[tuple[int, Logprob | None]]) -> Fields:
        entries: list[object] = []
        alternatives: list[object] = []
        for token, logprob in scored:
            if logprob is None:
                entries.append(self._entry(token, None))
                alternatives.append(None)
            else:
                logprob = finite(logprob)
                entries.append(self._entry(token, logprob.value))
                alternatives.append([self._entry(other, value) for other, value in logprob.top])
        fields = {f"{side}_token_logprobs": entries}
        if self._with_alternatives:
            fields[f"{side}_top_logprobs"] = alternatives
        return fields

    def _entry(self, token: int, value: float | None) -> tuple[float | None, int, str | None]:
        return value, token, self._label(token) if self._label else None
