"""The text of one choice, token by token, by its request's rules for special tokens and stop strings."""

from baton.common.thinking import Phase, ThinkingCounter, ThinkingCutter
from baton.router.generate.thinking_budget import text_for_counting
from baton.router.intake.params import GenerationRequest
from baton.router.parsing.channels import MessageCutter, Span
from baton.router.parsing.text import StopFinder, StopStrings, utf8_decoder
from baton.router.prompts.tokenizer import Tokenizer

_SURROGATES = range(0xD800, 0xE000)  # neither decoded text nor a client's JSON can hold one
_SEARCHED = (Span.ANSWER, Span.CALL)


def answer_stop_tokens(tokenizer: Tokenizer, request: GenerationRequest) -> set[int]:
    """The stop tokens that thinking may hold as words, and which the router therefore watches for itself.

    An added token is no word. A grammar keeps all stop tokens out of the thinking.
    """
    if not (request.params.stop_token_ids and request.thinking and request.thinking.apart) or request.grammar:
        return set()
    return set(request.params.stop_token_ids).difference(tokenizer.added_tokens.values())


class TextRules:
    """Shared by the choices that have the same parameters.

    A stop string may name a special token that the text leaves out. The search then sees a stand-in for that token.
    """

    def __init__(self, tokenizer: Tokenizer, request: GenerationRequest) -> None:
        params = request.params
        self.tokenizer = tokenizer
        self.hidden = tokenizer.special if params.skip_special_tokens else frozenset()
        if request.shown_tokens:
            self.hidden -= request.shown_tokens
        self.call_starts = StopStrings(request.call_starts) if request.call_starts else None
        self.begins_text = request.begins_text
        self.thinking = request.thinking
        self.constrained = request.grammar is not None
        self.answer_stop_tokens = answer_stop_tokens(tokenizer, request)
        self.shows_stop = params.include_stop_str_in_output
        self.stand_ins: dict[int, str] = {}
        self.as_written = {self._with_stand_ins(stop): stop for stop in params.stop_strings()}
        self.stops = StopStrings([*self.as_written, *params.stop_strings()]) if params.stop else None
        self.drop_stand_ins = dict.fromkeys(map(ord, self.stand_ins.values()))

    def _with_stand_ins(self, stop: str) -> str:
        for token in self.tokenizer.special_tokens_in(stop):
            if token in self.hidden and len(self.stand_ins) < len(_SURROGATES):
                stand_in = self.stand_ins.setdefault(token, chr(_SURROGATES[len(self.stand_ins)]))
                stop = stop.replace(self.tokenizer.label(token), stand_in)
        return stop


class ChoiceText:
    __slots__ = (
        "_at_start",
        "_call_finder",
        "_counter",
        "_cutter",
        "_decoder",
        "_finder",
        "_hidden",
        "_is_plain",
        "_messages",
        "_rules",
        "matched",
        "thinking_tokens",
    )

    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        self._decoder = utf8_decoder()
        self._finder = StopFinder(rules.stops, keep=rules.shows_stop) if rules.stops else None
        self._at_start = rules.begins_text
        self._hidden = rules.hidden
        self._call_finder = StopFinder(rules.call_starts) if rules.call_starts else None
        self.matched: str | None = None  # the stop string that ended it
        self.thinking_tokens = 0
        self._is_plain = False
        self._counter: ThinkingCounter | None = None
        self._cutter: ThinkingCutter | None = None
        self._messages: MessageCutter | None = None
        if thinking := rules.thinking:
            self._counter = ThinkingCounter(thinking.opener, thinking.closer, opened=thinking.opened)
            if thinking.in_channels and rules.stops:
                self._messages = MessageCutter(constrained=rules.constrained)
            elif thinking.apart and rules.stops:
                self._cutter = ThinkingCutter(thinking.opener, thinking.closer, opened=thinking.opened)

    def plain(self, token: int) -> str | None:
        """The text of a token that no rule applies to, as is so for most. If None, the token must be added."""
        if self._is_plain and token not in self._hidden:
            raw = self._rules.tokenizer.bytes_of(token)
            if raw.isascii():
                return raw.decode()
        return None

    def count_thinking(self, token: int, final: bool) -> bool:
        """Returns whether the token comes before the answer: in the thinking, its markers or the gap after it."""
        counter, thinking = self._counter, self._rules.thinking
        if counter is None or thinking is None:
            return False
        text = text_for_counting(self._rules.tokenizer, token, thinking.opener, thinking.closer)
        is_thinking = counter.add(text, final)
        self.thinking_tokens = counter.tokens
        if counter.phase is Phase.ANSWER:
            self._counter = None
        return is_thinking

    def stops_answer(self, token: int) -> bool:
        return token in self._rules.answer_stop_tokens

    def add(self, token: int, is_stop_token: bool, final: bool, armed: bool) -> str:
        """The text that may now be sent. Stop strings count only while `armed`."""
        rules = self._rules
        is_hidden = token in (rules.hidden if is_stop_token else self._hidden)
        if is_hidden or (is_stop_token and not rules.shows_stop):
            raw = b""
        elif self._at_start:
            self._at_start = False
            raw = rules.tokenizer.first_bytes_of(token)
        else:
            raw = rules.tokenizer.bytes_of(token)
        stand_in = rules.stand_ins.get(token, "") if is_hidden and not is_stop_token else ""
        return self._add_bytes(raw, stand_in, final, armed)

    def rest(self) -> str:
        """What it has held back, for a choice that ends between two tokens."""
        return self._add_bytes(b"", "", final=True, armed=False)

    def _add_bytes(self, raw: bytes, stand_in: str, final: bool, armed: bool) -> str:
        rules = self._rules
        text = self._decoder.decode(raw, final)
        if self._call_finder:
            self._call_finder.feed(text)
            if self._call_finder.matched:
                self._call_finder = None
                self._hidden = frozenset()
        if self._finder is None:
            is_watched = self._at_start or self._counter or self._call_finder or rules.answer_stop_tokens
            unfinished_character, _ = self._decoder.getstate()
            self._is_plain = not (is_watched or unfinished_character)
            return text
        if self._messages:
            return self._search_messages(self._messages, text, stand_in, final, armed)
        before_answer = ""
        if self._cutter and self._cutter.phase is not Phase.ANSWER:
            opening, thought, closing, text = self._cutter.feed(text, final)
            before_answer = opening + thought + closing
        return before_answer + self._search(text + stand_in, final, armed)

    def _search_messages(self, messages: MessageCutter, text: str, stand_in: str, final: bool, armed: bool) -> str:
        sent = ""
        for span, words in messages.feed(text, final):
            if span in _SEARCHED:
                sent += self._search(words, False, armed)
            else:
                sent += self._search("", True, armed) + words
            if self.matched is not None:
                return sent
        return sent + self._search(stand_in if messages.span in _SEARCHED else "", final, armed)

    def _search(self, text: str, final: bool, armed: bool) -> str:
        rules, finder = self._rules, self._finder
        assert finder is not None
        text = finder.feed(text, final, armed)
        if (matched := finder.matched) is not None:
            self.matched = rules.as_written.get(matched, matched)
        return text.translate(rules.drop_stand_ins) if rules.stand_ins else text
