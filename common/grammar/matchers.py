"""A worker's llguidance matchers. They are only a cache: each can be rebuilt from its grammar and its tokens."""

import re
from array import array
from dataclasses import dataclass

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from baton.common.grammar.protocol import Job, Mask, Refusal, Source, Vocabulary

_ERROR_CHARACTERS = 400
_PATTERN_RULE = re.compile(r"^(\w+): %pattern (.*)$", re.MULTILINE)  # a client's regex as a JSON string, within Lark
# An error begins with a place in our Lark and ends with the lines around it. The client never saw either.
_ABOUT_LARK = re.compile(r"\Aat \d+\(\d+\): |\n *\d+ \| .*", re.DOTALL)
_LIMITS = LLParserLimits(
    # Copies of a matcher share one lexer, which builds its states as it meets them. What a mask adds to it
    # depends on other requests, so it must not decide an answer. The worker's limits bound it instead.
    step_lexer_fuel=2**50,
    max_lexer_states=2**31,
    # Verbose errors quote the output so far, and errors may reach a log.
    verbose_errors=False,
)


def index_vocabulary(vocabulary: Vocabulary) -> LLTokenizer:
    if vocabulary.tokenizer_json is None:
        return LLTokenizer("byte")
    file = msgspec.json.decode(vocabulary.tokenizer_json)
    added = file.setdefault("added_tokens", [])
    end = max([len(file["model"]["vocab"]), *(token["id"] + 1 for token in added)])
    # Each request has its own stop tokens, so llguidance gets a made-up end token, which is never allowed.
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added.append({"id": end, "content": "<|baton:end|>", "special": True, **flags})
    text = msgspec.json.encode(file).decode()
    return LLTokenizer(text, n_vocab=max(end + 1, vocabulary.size), eos_token=end)


def compile_grammar(tokenizer: LLTokenizer, source: Source) -> LLMatcher:
    """A matcher at the start of the text. If the grammar is wrong, the matcher is in its error state."""
    if source.syntax == "regex":
        grammar = LLMatcher.grammar_from_regex(_for_lark(source.text))
    else:
        lark = _PATTERN_RULE.sub(lambda rule: f"{rule[1]}: /{_for_lark(msgspec.json.decode(rule[2]))}/", source.text)
        grammar = LLMatcher.grammar_from_lark(lark)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def _for_lark(regex: str) -> str:
    # With Unicode's \d, a model may answer a phone number in the digits of any script.
    return regex_to_lark(regex, use_ascii="dw")


def _replay(matcher: LLMatcher, tokens: list[int]) -> None:
    # The lexer runs on the fuel that compiling left over, until it computes a mask that is not forced.
    forced = 0
    while forced < len(tokens) and matcher.compute_ff_tokens():
        matcher.consume_token(tokens[forced])
        forced += 1
    if forced < len(tokens):
        matcher.compute_bitmask()
        matcher.consume_tokens(tokens[forced:])


@dataclass(slots=True)
class _Grammar:
    source: Source
    compiled: LLMatcher


@dataclass(slots=True)
class _Cursor:
    matcher: LLMatcher
    tokens: "array[int]"


class Matchers:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._grammars: dict[int, _Grammar] = {}
        self._cursors: dict[int, _Cursor] = {}

    def forget(self, cursors: list[int], grammars: list[int]) -> None:
        for number in cursors:
            del self._cursors[number]
        for number in grammars:
            del self._grammars[number]

    def run(self, job: Job) -> Mask | Refusal:
        just_compiled = job.grammar not in self._grammars
        if just_compiled:
            assert job.source is not None
            self._grammars[job.grammar] = _Grammar(job.source, compile_grammar(self._tokenizer, job.source))
        grammar = self._grammars[job.grammar]

        if cursor := self._cursors.get(job.cursor):
            cursor.tokens.extend(job.tokens)
            cursor.matcher.consume_tokens(job.tokens)
        else:
            cursor = self._cursors[job.cursor] = _Cursor(grammar.compiled.deep_copy(), array("i", job.tokens))
            _replay(cursor.matcher, job.tokens)
        result = self._next_mask(cursor.matcher)
        if isinstance(result, Mask) or just_compiled:
            return result

        # Another cursor may have broken the lexer that they share. Only a failure in a new one is this cursor's own.
        grammar.compiled = compile_grammar(self._tokenizer, grammar.source)
        cursor.matcher = grammar.compiled.deep_copy()
        _replay(cursor.matcher, cursor.tokens.tolist())
        return self._next_mask(cursor.matcher)

    def _next_mask(self, matcher: LLMatcher) -> Mask | Refusal:
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            cause = _ABOUT_LARK.sub("", matcher.get_error())
            return Refusal(" ".join(cause.split())[:_ERROR_CHARACTERS])
        # The end token and all after it are unknown to the model's tokenizer.
        whole_bytes, spare_bits = divmod(self._tokenizer.eos_token, 8)
        last_byte = bits[whole_bytes] & ((1 << spare_bits) - 1)
        return Mask(bits[:whole_bytes] + bytes([last_byte]), matcher.is_accepting())
