"""What the three chat APIs share: a conversation becomes a prompt, a grammar, and a reader for each choice."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from sys import getsizeof

import msgspec

from baton.router.grammars.reply_grammar import after_thinking, channels_grammar, forcing_grammar, guarding_grammar
from baton.router.intake.errors import RequestError
from baton.router.intake.params import Constraint, GenerationRequest, Thinking
from baton.router.parsing import formats
from baton.router.parsing.channels import ChannelReader, MessageCutter
from baton.router.parsing.signature import Signature
from baton.router.parsing.thinking import ThinkingReader, TrailingCallsReader
from baton.router.parsing.tool_calls import AutoReader, ForcedReader, Reader, TextReader, call_starts
from baton.router.parsing.tools import Function
from baton.router.prompts import conversation
from baton.router.prompts.adapter import TemplateAdapter
from baton.router.prompts.conversation import Conversation
from baton.router.prompts.template import ChatTemplate
from baton.router.prompts.tokenizer import Tokenizer

_FUNCTION_BYTES = 512  # what a reader and a writer keep of one, apart from its name and parameters


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolChoice:
    """How the conversation's functions may be called."""

    forced: bool = False
    name: str | None = None  # of the one function that is forced
    parallel: bool = True
    strict_if_possible: bool = False  # a strict schema that cannot be enforced is no error


class Chat:
    """One model's template and formats. Safe to use from several threads."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, tool_call_parser: str | None, reasoning_parser: str | None
    ) -> None:
        self._template = template
        self._calls = formats.find_call_format(tool_call_parser, template.source, tokenizer.added_tokens)
        self._thinking = formats.find_thinking_format(reasoning_parser, template.source, self._calls)
        if self._thinking is formats.HARMONY_THINK:
            self._calls = formats.HARMONY
        self._adapter = TemplateAdapter(template, self._calls)
        own_format = formats.find_call_format(None, template.source, tokenizer.added_tokens)
        is_apart = self._thinking is not None and own_format.thinking_apart
        self.splits_thinking = is_apart or reasoning_parser is not None  # by default, in chat completions
        thinking = self._thinking or formats.THINK
        self._call_tokens = _tokens_in(self._calls.markers, tokenizer)
        self._thinking_tokens = _tokens_in((thinking.opener, thinking.closer), tokenizer)
        self._tokens = self._call_tokens | self._thinking_tokens
        self._end_tokens = frozenset(_tokens_in(self._calls.end_tokens, tokenizer).values())

    def render(self, talk: Conversation) -> str:
        return conversation.render(self._template, self._adapter, talk)

    def plan(
        self, talk: Conversation, choice: ToolChoice, request: GenerationRequest, *, split: bool
    ) -> tuple[GenerationRequest, list[Reader]]:
        """Completes a request that has no prompt yet. Its grammar is that of the answer, which a forced call replaces.

        `split` asks for the thinking apart from the answer.
        """
        prompt = self.render(talk)
        fills_reply = choice.forced or request.grammar is not None
        types = {function.name: function.signature() for function in talk.functions}
        request = replace(
            request,
            prompts=[prompt],
            call_starts=call_starts(self._calls) if talk.functions else (),
            end_tokens=self._end_tokens,
            begins_text=not (talk.continue_final_message or fills_reply),
            reader_bytes=sum(_function_bytes(name, parameters) for name, parameters in types.items()),
        )
        if self._calls is formats.HARMONY:
            return self._plan_channels(talk, choice, request)

        constraint, new_reader = self._answer(talk.functions, types, choice, request.grammar)
        readers = [new_reader() for _ in range(request.params.n)]
        shown = set(self._call_tokens.values() if talk.functions else ())

        thinking = self._thinking or formats.THINK
        opened = self._has_opened_thinking(talk, prompt)
        if not opened and (talk.continue_final_message or prompt.rstrip().endswith(thinking.closer)):
            may_think = False
        elif fills_reply:  # unless it is split off, thinking would break the format of the content
            may_think = split and self._thinking is not None
        else:
            may_think = True
        if may_think:
            request = replace(
                request, thinking=Thinking(opener=thinking.opener, closer=thinking.closer, opened=opened, apart=split)
            )
            if split or talk.functions:
                readers = [ThinkingReader(thinking, reader, opened=opened, split=split) for reader in readers]
            if split and talk.functions and self._calls.thinking_apart and not constraint:  # a grammar closes it
                readers = [TrailingCallsReader(reader, self._calls.openers, new_reader) for reader in readers]
            shown.update(self._thinking_tokens.values())
            if constraint:
                constraint = after_thinking(constraint, thinking, self._tokens, opened)
        return replace(request, grammar=constraint, shown_tokens=frozenset(shown)), readers

    def _plan_channels(
        self, talk: Conversation, choice: ToolChoice, request: GenerationRequest
    ) -> tuple[GenerationRequest, list[Reader]]:
        """Harmony's thinking is always apart, since its template takes none back as content."""
        in_answer = talk.continue_final_message
        functions = [] if choice.forced or in_answer else talk.functions  # that a message may be addressed to
        constraint = request.grammar
        new_reader: Callable[[], Reader] = TextReader
        if choice.forced:
            constraint, new_reader = _forced(talk.functions, choice)
        if not in_answer:
            # Only a grammar keeps the model from beginning to think again, once its budget has ended a message.
            has_budget = request.thinking_budget not in (None, -1)
            if constraint or has_budget or _any_strict(functions):
                guard = partial(channels_grammar, tokens=self._tokens, answer=constraint)
                constraint = _strict_as_chosen(guard, functions, choice)
            markers = formats.HARMONY_THINK
            thinking = Thinking(
                opener=markers.opener, closer=markers.closer, opened=False, apart=True, in_channels=True
            )
            request = replace(request, thinking=thinking)
        names = {function.name for function in functions}
        new_cutter = partial(MessageCutter, constrained=constraint is not None, in_answer=in_answer)
        readers: list[Reader] = [
            ChannelReader(new_cutter(), new_reader(), names, parallel=choice.parallel) for _ in range(request.params.n)
        ]
        return replace(request, grammar=constraint, shown_tokens=frozenset(self._tokens.values())), readers

    def _has_opened_thinking(self, talk: Conversation, prompt: str) -> bool:
        thinking = self._thinking or formats.THINK
        if not talk.continue_final_message:
            return prompt.rstrip().endswith(thinking.opener)
        final = conversation.text_of(talk.messages[-1])
        return final.lstrip().startswith(thinking.opener) and thinking.closer not in final

    def _answer(
        self, functions: list[Function], types: dict[str, Signature], choice: ToolChoice, answer: Constraint | None
    ) -> tuple[Constraint | None, Callable[[], Reader]]:
        """The grammar and the reader of what follows the thinking."""
        if choice.forced:
            return _forced(functions, choice)
        if not functions:
            return answer, TextReader
        reader = partial(AutoReader, self._calls, types, parallel=choice.parallel)
        if not answer and not _any_strict(functions):
            return None, reader
        reader = partial(reader, guarded=True, only_first=answer is not None)
        guard = partial(
            guarding_grammar, call_format=self._calls, tokens=self._tokens, answer=answer, parallel=choice.parallel
        )
        return _strict_as_chosen(guard, functions, choice), reader


def _tokens_in(markers: Iterable[str], tokenizer: Tokenizer) -> dict[str, int]:
    """The added tokens that the markers are made of. Some vocabularies add blank space and words too."""
    text = "\0".join(markers)
    added = tokenizer.added_tokens
    return {name: token for name, token in added.items() if name in text and name.startswith(("<", "[", "｜"))}


def _forced(functions: list[Function], choice: ToolChoice) -> tuple[Constraint, Callable[[], Reader]]:
    forced = [function for function in functions if choice.name in (None, function.name)]
    if not forced:
        raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return forcing_grammar(forced, choice.name is not None, choice.parallel), partial(ForcedReader, choice.name)


def _any_strict(functions: list[Function]) -> bool:
    return any(function.strict is True for function in functions)


def _strict_as_chosen(
    guard: Callable[[list[Function]], Constraint], functions: list[Function], choice: ToolChoice
) -> Constraint:
    if not (_any_strict(functions) and choice.strict_if_possible):
        return guard(functions)
    loose = guard([msgspec.structs.replace(function, strict=None) for function in functions])
    try:
        return replace(guard(functions), fallback=loose)
    except RequestError:  # too large
        return loose


def _function_bytes(name: str, signature: Signature) -> int:
    return _FUNCTION_BYTES + 2 * getsizeof(name) + signature.size()
