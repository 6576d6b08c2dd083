"""What a program gets back, in vLLM's shape."""

from copy import copy
from dataclasses import dataclass, field, replace

from baton.common import messages as m
from baton.deploy.library.inputs import Checked
from baton.router.backend import Prompt
from baton.router.generate.generation import Delta
from baton.router.prompts.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # from 1; None for a token that is not among the alternatives
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a prompt's `n` answers."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # for each token, its own and then its alternatives
    finish_reason: str | None = None  # "stop", "length", or "abort" by a named cluster's trainer
    stop_reason: int | str | None = None  # the entry of `stop` or `stop_token_ids` that ended it

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its answers."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


class Answers:
    """Gathers the deltas of one prompt."""

    def __init__(
        self, request_id: str, text: str | None, prompt: Prompt, params: Checked, tokenizer: Tokenizer
    ) -> None:
        self._request_id = request_id
        self._text = text
        self._prompt = prompt
        self._prompt_token_ids = list(prompt.tokens)
        self._params = params
        self._tokenizer = tokenizer
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._choices = [CompletionOutput(index) for index in range(params.n)]
        self._with_news: set[int] = set()
        if params.logprobs is not None:
            for choice in self._choices:
                choice.cumulative_logprob, choice.logprobs = 0.0, []

    def add(self, delta: Delta) -> None:
        choice = self._choices[delta.index]
        self._with_news.add(delta.index)
        if self._params.detokenize:
            choice.text += delta.text
        if delta.token is not None:  # an abort brings none
            choice.token_ids.append(delta.token)
            if delta.logprob and choice.logprobs is not None:
                choice.logprobs.append(self._scores(delta.token, delta.logprob))
                choice.cumulative_logprob = (choice.cumulative_logprob or 0.0) + delta.logprob.value
        if delta.finish:
            choice.finish_reason = delta.finish
            if isinstance(delta.matched, str) or delta.matched in (self._params.stop_token_ids or ()):
                choice.stop_reason = delta.matched

    def so_far(self) -> RequestOutput:
        """Later deltas do not change it."""
        return self._output([_copy(choice) for choice in self._choices])

    def take_news(self) -> RequestOutput:
        """The tokens that came since the last call."""
        news = [self._choices[index] for index in sorted(self._with_news)]
        self._with_news.clear()
        for choice in news:
            self._choices[choice.index] = _emptied(choice)
        return self._output(news)

    def _output(self, choices: list[CompletionOutput]) -> RequestOutput:
        prompt = self._prompt
        if prompt.logprobs is not None and prompt.top_logprobs is not None and self._prompt_logprobs is None:
            self._prompt_logprobs = [None, *map(self._scores, prompt.tokens[1:], prompt.logprobs)]
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=choices,
            finished=all(choice.finished() for choice in self._choices),
            num_cached_tokens=prompt.cached_tokens,
        )

    def _scores(self, token: int, logprob: m.Logprob) -> dict[int, Logprob]:
        label = self._tokenizer.label
        scores = {token: Logprob(logprob.value, None, label(token))}
        for rank, (other, value) in enumerate(logprob.top, 1):
            scores[other] = Logprob(value, rank, label(other))
        return scores


def _copy(choice: CompletionOutput) -> CompletionOutput:
    return replace(choice, token_ids=list(choice.token_ids), logprobs=copy(choice.logprobs))


def _emptied(choice: CompletionOutput) -> CompletionOutput:
    return replace(choice, text="", token_ids=[], logprobs=None if choice.logprobs is None else [])
