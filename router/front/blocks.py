"""What Anthropic's messages and OpenAI's responses have in common: a reply is a sequence of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from uuid import uuid4

from baton.router.backend import Prompt
from baton.router.front.body import parse, without_half_surrogates
from baton.router.front.fragments import Growing
from baton.router.front.openai import OpenAIRequest
from baton.router.front.unsupported import UNSUPPORTED, Neutral
from baton.router.generate.chat import ToolChoice
from baton.router.generate.generation import Delta, Generation
from baton.router.generate.service import Service
from baton.router.intake.errors import RequestError
from baton.router.intake.json_input import NotJsonError
from baton.router.intake.params import Constraint, GenerationRequest, ThinkingTokens
from baton.router.parsing.thinking import read_piece
from baton.router.parsing.tool_calls import CallPart, Reader, Thought
from baton.router.prompts.conversation import Conversation

T = TypeVar("T")
Event = dict[str, Any]
Kind = Literal["thinking", "text", "call"]

_ONLY_IN_CHAT = (
    "logprobs",
    "top_logprobs",
    "return_token_ids",
    "echo",
    "max_completion_tokens",
    "continue_final_message",
    "add_special_tokens",
)
NOT_IN_BLOCKS = UNSUPPORTED | dict.fromkeys(_ONLY_IN_CHAT, (0,))
"""With the fields of chat completions for which these routes have no place."""


class BlocksRequest(OpenAIRequest, kw_only=True):
    enable_thinking: bool | None = None
    thinking_token_budget: ThinkingTokens | None = None


def parse_history(body: bytes, kind: type[T], unsupported: Neutral) -> T:
    try:
        return parse(body, kind, unsupported)
    except NotJsonError:
        return parse(without_half_surrogates(body), kind, unsupported)


def generate(
    service: Service,
    request: BlocksRequest,
    talk: Conversation,
    choice: ToolChoice,
    *,
    answer: Constraint | None,
    id_prefix: str,
    prompt_field: str,
) -> tuple[Generation, Reader]:
    """Agents ask for more tokens than most contexts hold, so here `max_tokens` shrinks to the room that is left."""
    if request.n != 1:
        raise RequestError("n must be 1 on this route.", "n")
    most_tokens = request.max_tokens
    if most_tokens:
        request.max_tokens = None
    unplanned = GenerationRequest(
        prompts=[],
        params=request,
        id_prefix=id_prefix,
        streamed=request.stream,
        prompt_field=prompt_field,
        default_max_tokens=most_tokens,
        add_special_tokens=False,
        grammar=answer,
        thinking_budget=request.thinking_token_budget,
    )
    planned, (reader,) = service.chat.plan(talk, choice, unplanned, split=True)
    return service.prepare(planned), reader


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    id: str
    name: str  # of the function, in a call
    text: Growing  # a call's arguments
    complete: bool = False


class BlockWriter(ABC):
    """A dialect says what happens as the reply and each block begin, grow and end."""

    def __init__(self, generation: Generation, reader: Reader, *, forced: bool, keeps_text: bool) -> None:
        self.generation = generation
        self.blocks: list[Block] = []
        self.last: Delta | None = None
        self._reader = reader
        self._forced = forced
        self._keeps_text = keeps_text
        self._begun = False

    @abstractmethod
    def begin(self) -> Iterator[Event]: ...

    @abstractmethod
    def begin_block(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def grow_block(self, block: Block, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def end_block(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def ping(self) -> Event: ...

    def begin_once(self) -> Iterator[Event]:
        if not self._begun:
            self._begun = True
            yield from self.begin()

    def pings(self) -> Iterator[Event]:
        yield from self.begin_once()
        yield self.ping()

    async def add_prompt(self, prompt: Prompt) -> None:  # noqa: B027
        """These replies say nothing of the prompt but its length."""

    def events(self, delta: Delta) -> Iterator[Event]:
        if self.last is None:
            yield from self.begin_once()
        self.last = delta
        for part in read_piece(self._reader, delta.text, delta.finish):
            kind, name, text = _unpack(part)
            if name or not self.blocks or self.blocks[-1].kind != kind:
                yield from self._end_last_block(complete=True)
                yield from self.begin_block(self._new_block(kind, name))
            if self._keeps_text:
                self.blocks[-1].text.extend(text)
            if text:
                yield from self.grow_block(self.blocks[-1], text)
        if delta.finish:
            is_whole_call = bool(self.blocks) and self.blocks[-1].kind == "call" and not self._forced
            yield from self._end_last_block(complete=is_whole_call or not self.was_cut_short)

    def add(self, delta: Delta) -> None:
        for _ in self.events(delta):
            pass

    @property
    def was_cut_short(self) -> bool:
        assert self.last is not None
        return self.last.finish in ("length", "abort") or (self._forced and isinstance(self.last.matched, str))

    def _new_block(self, kind: Kind, name: str) -> Block:
        text = Growing(is_array=False)
        self.blocks.append(Block(kind, len(self.blocks), uuid4().hex[:24], name, text))
        return self.blocks[-1]

    def _end_last_block(self, complete: bool) -> Iterator[Event]:
        if self.blocks:
            self.blocks[-1].complete = complete
            yield from self.end_block(self.blocks[-1])


def _unpack(part: str | Thought | CallPart) -> tuple[Kind, str, str]:
    if isinstance(part, CallPart):
        return "call", part.name or "", part.arguments
    if isinstance(part, Thought):
        return "thinking", "", part.text
    return "text", "", part
