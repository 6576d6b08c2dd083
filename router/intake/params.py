"""The sampling parameters that every front accepts, and the request that each front hands to the service."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.common.grammar.protocol import Source
from baton.router.intake import limits
from baton.router.intake.errors import RequestError

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Alternatives = Annotated[int, Meta(ge=0, le=limits.LOGPROBS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(min_length=1, max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.STOP_STRINGS)]
CacheSalt = Annotated[str, Meta(max_length=limits.CACHE_SALT_CHARACTERS)]
# Clients of other servers send words such as "high" under this name, and must still be served.
Priority = Annotated[Any, Meta(description="An integer; lower goes first. Any other value is ignored.")]
ThinkingTokens = Annotated[int, Meta(ge=-1, le=2**63 - 1, description="-1 sets no limit.")]
Schema = dict[str, Any]


class Defaults(Struct, kw_only=True):
    """The parameters for which a model's generation config gives the default."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    max_tokens: Count | None = None


class Params(Defaults, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.N)] = 1
    min_tokens: Count = 0
    seed: Seed | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[str, float], Meta(max_length=limits.TOKEN_LIST)] | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.TOKEN_LIST)] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: Priority = None
    cache_salt: CacheSalt = ""

    def salt(self) -> str:
        return self.cache_salt

    def stop_strings(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []


@dataclass(frozen=True, slots=True)
class Constraint:
    """A grammar that has not been checked yet, and the field that asked for it."""

    source: Source
    field: str
    fallback: "Constraint | None" = None  # serves the request if this one cannot be compiled


@dataclass(frozen=True, slots=True, kw_only=True)
class Thinking:
    """How a reply may begin with thinking."""

    opener: str
    closer: str
    opened: bool  # the prompt has begun it
    apart: bool  # the client gets it apart from the answer, so stops apply to the answer only
    in_channels: bool = False  # the reply is Harmony's messages, and stops apply to no header either


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    """A request in no front's dialect. Its types are right; the service checks it against the model."""

    prompts: Sequence[str | list[int]]
    params: Params
    id_prefix: str  # of the reply's id
    streamed: bool
    prompt_field: str = "prompt"  # what the client called it
    default_max_tokens: int | None = None  # None: all the room that is left
    add_special_tokens: bool = True
    logprobs: int | None = None
    processed_logprobs: bool = False  # those of new tokens come after penalties, bias, grammar and temperature
    prompt_logprobs: int | None = None
    routed_experts: bool = False
    grammar: Constraint | None = None
    thinking: Thinking | None = None
    thinking_budget: int | None = None  # in tokens; None and -1 set no limit
    shown_tokens: frozenset[int] = frozenset()  # stay in the text even if they are special, for a reader to find
    call_starts: tuple[str, ...] = ()  # after one of these all special tokens stay, as an argument may hold one
    end_tokens: frozenset[int] = frozenset()  # end the reply as the model's EOS does
    begins_text: bool = False  # the answer is a text of its own, and does not continue the prompt's
    reader_bytes: int = 0  # what the readers of the reply keep of the request's tools
    per_prompt: Sequence["GenerationRequest"] = ()  # if the prompts have their own params and grammar, but the same n

    @property
    def variants(self) -> Sequence["GenerationRequest"]:
        return self.per_prompt or (self,)

    def of_prompt(self, index: int) -> "GenerationRequest":
        return self.per_prompt[index] if self.per_prompt else self


def as_batch(prompt: str | Sequence[int | str | list[int]], field: str) -> list[str | list[int]]:
    """Clients send a text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    tokens = [item for item in prompt if isinstance(item, int)]
    if not tokens:
        return [item for item in prompt if not isinstance(item, int)]
    if len(tokens) < len(prompt):
        raise RequestError(f"{field} mixes token ids with whole prompts.", field)
    return [tokens]
