"""What the three chat APIs share: a conversation becomes a prompt, a grammar, and a reader for each choice."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from sys import getsizeof

import msgspec

from baton.router.grammars.reply_grammar import after_thinking, forcing_grammar, guarding_grammar
from baton.router.intake.errors import RequestError
from baton.router.intake.params import Constraint, GenerationRequest, Thinking
from baton.router.parsing import formats
from baton.router.parsing.signature import Signature
from baton.router.parsing.thinking import ThinkingReader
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
        self.splits_thinking = reasoning_parser is not None  # by default, in chat completions
        self._template = template
        self._tokens = tokenizer.added_tokens
        self._calls = formats.find_call_format(tool_call_parser, template.source, self._tokens)
        self._thinking = formats.find_thinking_format(reasoning_parser, template.source)
        self._adapter = TemplateAdapter(template, self._calls)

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
        constraint, new_reader = self._answer(talk.functions, types, choice, request.grammar)
        readers = [new_reader() for _ in range(request.params.n)]
        markers = [*self._calls.openers, self._calls.closer, *self._calls.inner_markers] if talk.functions else []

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
            markers += [thinking.opener, thinking.closer]
            if constraint:
                constraint = after_thinking(constraint, thinking, self._tokens, opened)

        planned = replace(
            request,
            prompts=[prompt],
            grammar=constraint,
            shown_tokens=frozenset(self._tokens[marker] for marker in markers if marker in self._tokens),
            call_starts=call_starts(self._calls) if talk.functions else (),
            begins_text=not (talk.continue_final_message or fills_reply),
            reader_bytes=sum(_function_bytes(name, parameters) for name, parameters in types.items()),
        )
        return planned, readers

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
            forced = [function for function in functions if choice.name in (None, function.name)]
            if not forced:
                raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
            return forcing_grammar(forced, choice.name is not None, choice.parallel), partial(ForcedReader, choice.name)
        if not functions:
            return answer, TextReader
        reader = partial(AutoReader, self._calls, types, parallel=choice.parallel)
        any_strict = any(function.strict is True for function in functions)
        if not answer and not any_strict:
            return None, reader
        reader = partial(reader, guarded=True, only_first=answer is not None)
        guard = partial(
            guarding_grammar, call_format=self._calls, tokens=self._tokens, answer=answer, parallel=choice.parallel
        )
        if not (any_strict and choice.strict_if_possible):
            return guard(functions), reader
        loose = guard([msgspec.structs.replace(function, strict=None) for function in functions])
        try:
            return replace(guard(functions), fallback=loose), reader
        except RequestError:  # too large
            return loose, reader


def _function_bytes(name: str, signature: Signature) -> int:
    return _FUNCTION_BYTES + 2 * getsizeof(name) + signature.size()
