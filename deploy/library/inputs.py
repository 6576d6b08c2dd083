"""What a program asks for, under vLLM's names and with its defaults."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, Self, TypedDict

import msgspec

from baton.router.front.body import convert
from baton.router.front.openai import OpenAIRequest
from baton.router.intake.errors import REFUSALS, explain
from baton.router.intake.params import Alternatives, Count, ThinkingTokens


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt that is already tokenized."""

    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # only repeated in the output
    cache_salt: NotRequired[str]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """The form of an answer. Give one of these."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool | None = None


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to choose tokens. A value that is out of range raises ValueError."""

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16  # an answer also ends where the context does
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # no effect: vLLM adds them only with tokenizers written in Python
    detokenize: bool = True
    logprobs: int | None = None  # how many alternatives to give beside each token
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # for `chat`
    output_kind: Literal["cumulative", "delta"] = "cumulative"  # for `AsyncLLM`: all so far, or only what is new

    def __post_init__(self) -> None:
        check(self)

    def clone(self) -> Self:
        return deepcopy(self)


class Checked(OpenAIRequest, kw_only=True):
    """`SamplingParams` as the request path takes them, within the limits of every other front."""

    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    thinking_token_budget: ThinkingTokens | None = None
    detokenize: bool = True
    output_kind: Literal["cumulative", "delta"] = "cumulative"
    longest: Count = 2**62  # stands for max_tokens, which the request path would refuse if it did not fit


def check(params: SamplingParams) -> Checked:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params must be Baton's SamplingParams, not {type(params)}.")
    with as_python_errors():
        checked = convert(plain(params), Checked)
    if checked.max_tokens is not None:
        checked.longest, checked.max_tokens = checked.max_tokens, None
    if checked.longest < max(checked.min_tokens, 1):
        raise ValueError(f"max_tokens must be at least 1, and at least min_tokens, not {checked.longest}.")
    if params.structured_outputs == StructuredOutputsParams():
        raise ValueError("structured_outputs needs one of json, regex, choice and json_object.")
    return checked


def plain(value: object) -> Any:
    """In the types of JSON. Programs also hold numbers in those of NumPy and PyTorch."""

    def simplify(other: Any) -> object:
        if hasattr(other, "tolist"):
            return other.tolist()
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, Sequence):
            return list(other)
        raise TypeError(f"Baton cannot take a value of {type(other)}.")

    return msgspec.to_builtins(value, str_keys=True, enc_hook=simplify)


@contextmanager
def as_python_errors(subject: str = "") -> Iterator[None]:
    """The caller's fault becomes a ValueError, and the engine's a RuntimeError."""
    try:
        yield
    except REFUSALS as error:
        refusal = explain(error)
        kind = ValueError if refusal.status == 400 else RuntimeError
        raise kind(subject + refusal.message) from None
