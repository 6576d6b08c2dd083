"""A request while it runs: the backend's outputs come in, and deltas of text wait for the front to read them."""

import asyncio
import copy
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from baton.common.messages import NOT_FINITE, Error, ErrorCode, Failed, Finish, Generated, Logprob
from baton.router.backend import Backend, Prompt, UnavailableError
from baton.router.generate.choice_text import ChoiceText, TextRules
from baton.router.intake import limits
from baton.router.intake.access_log import CALLER, log_end
from baton.router.intake.errors import REFUSALS, RequestError, explain
from baton.router.intake.params import GenerationRequest
from baton.router.intake.reply_budget import current_reply
from baton.router.prompts.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_HTTP_STATUS: dict[ErrorCode, int] = {"constraint": 400, "internal": 500, "unavailable": 503}
_WITHOUT_CAUSE: dict[ErrorCode, str] = {
    "internal": "The server met an internal error; its log has the details.",
    "unavailable": "The server cannot serve this request now; try again shortly.",
}
_READ_BYTES = 2**19  # of deltas that a front handles between two turns of the event loop
_SPARE_BYTES = 2**13  # reserved for deltas beyond those that wait

# What CPython's objects cost, rounded up.
_TOKEN_BYTES = 256  # a delta
_ALTERNATIVE_BYTES = 128
_CHOICE_BYTES = 4096  # its state in the front and the dispatcher
_PROMPT_TOKEN_BYTES = 9  # a list's slot: all prompts share one object for each id


Ending = Literal[Finish, "abort"]


class Delta(Struct, gc=False):
    """One token of one choice. Every front builds both its stream and its whole reply from these alone."""

    index: int  # the prompt's index in the batch times n, plus the choice
    token: int | None  # None only when the choice ends without one
    text: str
    logprob: Logprob | None
    finish: Ending | None
    matched: str | int | None = None  # the stop string or token that ended the choice
    thinking_tokens: int = 0  # of the choice so far
    routed_experts: bytes = b""  # of the token before this one


@dataclass(slots=True)
class _Choice:
    text: ChoiceText
    only_reads_prompt: bool
    tokens: int = 0
    ended: bool = False
    weight_version: str | None = None  # of its latest token
    earlier: tuple[tuple[str | None, int], ...] = ()  # each version before that one, with where its tokens end


class Generation:
    """Made on any thread, then used on the event loop: `with generation:` submits it, and leaving aborts the rest.

    It keeps nothing of the parsed request but what `held_bytes` counts.
    """

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        request: GenerationRequest,
        prompts: list[Prompt],
        *,
        hides_causes: bool = False,
        routed_row_bytes: int = 0,
    ) -> None:
        """`hides_causes`: the cause of a server's failure may name its hosts and files, so only the log gets it.

        `routed_row_bytes` is the size of one token's experts, if the request asks for them.
        """
        params = request.params
        self.id = prompts[0].call_id
        self.created = int(time.time())
        self.prompts = prompts
        self.constraints = [request.of_prompt(prompt.index).grammar for prompt in prompts]
        self.streamed = request.streamed
        self.n = params.n
        self.size = len(prompts) * self.n
        self.completion_tokens = 0
        self.routed_row_bytes = routed_row_bytes
        self.held_bytes = _held_bytes(request, prompts) + self.prompt_tokens * self.n * routed_row_bytes
        self.version: str | None = None  # of the weights that drew its first token
        self._backend = backend
        self._hides_causes = hides_causes
        self._choices: list[_Choice] = []
        for own in request.variants:
            rules = TextRules(tokenizer, own)
            count = self.size // len(request.variants)
            self._choices += [_Choice(ChoiceText(rules), own.params.max_tokens == 0) for _ in range(count)]
        self._unfinished = self.size
        self._unread: list[Delta] = []
        self._early: dict[Prompt, list[Delta]] = {}  # deltas that came before their prompt's logprobs
        self._begun: set[Prompt] = set()
        self._new_prompts: list[Prompt] = []
        self._delta_bytes = _TOKEN_BYTES + _logprob_bytes(request.logprobs) + routed_row_bytes
        self._deltas_at_once = _READ_BYTES // self._delta_bytes
        self._spare_deltas = _SPARE_BYTES // self._delta_bytes + 1
        self._waiting = 0  # deltas, unread or early
        self._room = 0  # for so many, in the reply's lease
        self._most_unread = max(limits.UNREAD // (1 + (request.logprobs or 0)), 8 * self.size)
        self._backlog = False  # the last read left deltas behind
        self._first_token: float | None = None
        self._error: RequestError | None = None
        self._reader: asyncio.Future[None] | None = None
        self._shortcut: Callable[[Delta], bool] | None = None  # while the reader waits

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(prompt.cached_tokens for prompt in self.prompts)

    @property
    def thinking_tokens(self) -> int:
        return sum(choice.text.thinking_tokens for choice in self._choices)

    @property
    def drained(self) -> bool:
        """Whether every choice has ended and been read."""
        return not self._unfinished and not self._unread

    def weight_versions(self, index: int, tokens: int | None = None) -> list[dict[str, object]]:
        """Which version drew which of a choice's tokens, or of its first `tokens`, in SGLang's form."""
        choice = self._choices[index]
        tokens = choice.tokens if tokens is None else tokens
        spans: list[dict[str, object]] = []
        start = 0
        for version, end in (*choice.earlier, (choice.weight_version, choice.tokens)):
            spans.append({"version": version, "start": start, "end": min(end, tokens)})
            if end >= tokens:
                break
            start = end
        return spans

    def __enter__(self) -> "Generation":
        self._loop = asyncio.get_running_loop()
        self._lease = current_reply()
        if caller := CALLER.get(None):
            for prompt in self.prompts:
                prompt.client_request_id = caller.client_request_id
        try:
            self._backend.submit(self.prompts, self._on_event)
        except UnavailableError:
            if self._hides_causes:
                raise UnavailableError(_WITHOUT_CAUSE["unavailable"]) from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._unfinished:
            self._backend.abort(self.id)
        if self._error:
            outcome = "failed"
        elif self._unfinished:
            outcome = "aborted"
        else:
            outcome = "finished"
        log_end(self.id, outcome, self._first_token, self.prompt_tokens, self.cached_tokens, self.completion_tokens)

    async def read(self, shortcut: Callable[[Delta], bool] | None = None) -> list[Delta]:
        """Some deltas, at least one; none once drained. A failure is raised after the deltas before it.

        Meanwhile, `shortcut` is offered each delta that neither begins a prompt nor ends a choice, until it declines.
        """
        if self._backlog:
            await asyncio.sleep(0)  # other streams get a turn
        while not self._unread:
            if self._error:
                raise copy.copy(self._error)  # its traceback will hold this object, so this must not hold it
            if not self._unfinished:
                return []
            self._reader = self._loop.create_future()
            self._shortcut = shortcut
            try:
                await self._reader
            finally:
                self._shortcut = None
        deltas = self._unread[: self._deltas_at_once]
        del self._unread[: self._deltas_at_once]
        self._backlog = bool(self._unread)
        self._waiting -= len(deltas)
        if self._room > self._waiting + 2 * self._spare_deltas:
            self._resize_room()
        return deltas

    def take_new_prompts(self) -> list[Prompt]:
        """Each prompt once, by the time that its first delta is read. Unless aborted, it has its logprobs by then."""
        prompts, self._new_prompts = self._new_prompts, []
        return prompts

    def _resize_room(self) -> None:
        room = self._waiting + self._spare_deltas
        self._lease.reserve((room - self._room) * self._delta_bytes)
        self._room = room

    def _on_event(self, prompt: Prompt, choice_number: int, event: Generated | Failed) -> None:
        index = prompt.index * self.n + choice_number
        choice = self._choices[index]
        if choice.ended or self._error:
            return
        if isinstance(event, Failed):
            self._on_failure(index, prompt, event.error)
            return
        if self._waiting >= self._room:
            try:
                self._resize_room()
            except REFUSALS as refusal:
                self.fail(explain(refusal).with_traceback(None))
                return
        delta = self._to_delta(index, choice, prompt, event)
        if event.routed_experts:
            self._take_routed_experts(event.routed_experts, prompt, delta)
        if self._shortcut and not delta.finish and prompt in self._begun and self._shortcut(delta):
            return
        self._waiting += 1
        if delta.finish:
            choice.ended = True
            self._unfinished -= 1
            if not event.finish:
                self._backend.abort(self.id, prompt.index, choice_number)
        if prompt.top_logprobs is not None and prompt.logprobs is None:
            self._early.setdefault(prompt, []).append(delta)
            return
        self._offer(prompt, delta)

    def _on_failure(self, index: int, prompt: Prompt, error: Error) -> None:
        if error.code != "aborted":
            self.fail(self._for_client(error))
            return
        choice = self._choices[index]
        if not choice.tokens:
            self._note_version(choice, prompt)
        choice.ended = True
        self._unfinished -= 1
        self._waiting += 1
        self._offer(prompt, Delta(index, None, choice.text.rest(), None, "abort", None, choice.text.thinking_tokens))

    def _offer(self, prompt: Prompt, delta: Delta) -> None:
        if prompt not in self._begun:
            self._first_token = self._first_token or time.monotonic()
            self._begun.add(prompt)
            self._new_prompts.append(prompt)
            self._unread += self._early.pop(prompt, ())
        self._unread.append(delta)
        if self.streamed and len(self._unread) > self._most_unread and self._unfinished:
            self.fail(RequestError("The client fell too far behind in reading its stream.", status=408))
        self._wake()

    def _to_delta(self, index: int, choice: _Choice, prompt: Prompt, event: Generated) -> Delta:
        if prompt.weight_version != choice.weight_version:
            self._note_version(choice, prompt)
        if choice.only_reads_prompt:  # the backend was asked for one token, so that it would read the prompt
            return Delta(index, None, "", None, "length")
        token, finish = event.token, event.finish
        choice.tokens += 1
        self.completion_tokens += 1
        if finish is None and (plain := choice.text.plain(token)) is not None:
            return Delta(index, token, plain, event.logprob, None, None, choice.text.thinking_tokens)
        matched: str | int | None = None
        armed = choice.tokens > prompt.sampling.min_tokens
        is_thinking = choice.text.count_thinking(token, final=finish is not None)
        if finish == "stop" and token in prompt.sampling.stop_token_ids:
            matched = token
        elif armed and not is_thinking and choice.text.stops_answer(token):
            finish, matched = "stop", token
        text = choice.text.add(token, is_stop_token=matched is not None, final=finish is not None, armed=armed)
        if choice.text.matched is not None:
            finish, matched = "stop", choice.text.matched
        return Delta(index, token, text, event.logprob, finish, matched, choice.text.thinking_tokens)

    def _take_routed_experts(self, rows: bytes, prompt: Prompt, delta: Delta) -> None:
        if prompt not in self._begun and not prompt.routed_experts:
            prompt.routed_experts = rows[: -self.routed_row_bytes]
        if delta.token is not None:
            delta.routed_experts = rows[-self.routed_row_bytes :]

    def _note_version(self, choice: _Choice, prompt: Prompt) -> None:
        self.version = self.version or prompt.version
        if choice.tokens:
            choice.earlier += ((choice.weight_version, choice.tokens),)
        choice.weight_version = prompt.weight_version

    def _for_client(self, error: Error) -> RequestError:
        message = error.message
        if self._hides_causes and error.code in _WITHOUT_CAUSE and error != NOT_FINITE:
            log.warning("%s: %s", self.id, message)
            message = _WITHOUT_CAUSE[error.code]
        return RequestError(message, status=_HTTP_STATUS[error.code])

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._backend.abort(self.id)
        self._wake()

    def _wake(self) -> None:
        self._shortcut = None
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


def _logprob_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else (1 + alternatives) * _ALTERNATIVE_BYTES


def _held_bytes(request: GenerationRequest, prompts: list[Prompt]) -> int:
    """What the prompts and their settings cost until the reply has been sent, with their logprobs once they come."""
    tokens = sum(len(prompt.tokens) for prompt in prompts)
    return (
        tokens * (_PROMPT_TOKEN_BYTES + _logprob_bytes(request.prompt_logprobs))
        + len(prompts) * request.params.n * _CHOICE_BYTES
        + request.reader_bytes
        + sum(_settings_bytes(own, prompt) for own, prompt in zip(request.variants, prompts, strict=False))
    )


def _settings_bytes(request: GenerationRequest, prompt: Prompt) -> int:
    sampling = prompt.sampling
    stop_tokens = len({*sampling.stop_token_ids, *(request.params.stop_token_ids or ())})
    stop_bytes = sum(map(sys.getsizeof, request.params.stop_strings()))
    return (
        (len(sampling.logit_bias) + stop_tokens) * _ALTERNATIVE_BYTES
        + 2 * stop_bytes  # forwards and backwards
        + 3 * sys.getsizeof(sampling.grammar)  # and the constraint that it was encoded from, and its fallback
    )
