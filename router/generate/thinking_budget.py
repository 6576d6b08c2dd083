"""What the sampler, which has no tokenizer, must be told to find a reply's thinking and close it."""

from functools import lru_cache

import msgspec

from baton.common.messages import ThinkingBudget
from baton.common.thinking import may_touch_marker
from baton.router.intake.params import Thinking
from baton.router.prompts.tokenizer import Tokenizer


def budget_for_sampler(tokenizer: Tokenizer, thinking: Thinking, tokens: int, vocab_size: int) -> ThinkingBudget:
    if thinking.closer in tokenizer.added_tokens:
        closing_tokens = [tokenizer.added_tokens[thinking.closer]]
    else:
        closing_tokens = tokenizer.encode(thinking.closer, add_special_tokens=False)
    return ThinkingBudget(
        tokens=tokens,
        opener=thinking.opener,
        closer=thinking.closer,
        opened=thinking.opened,
        closing_tokens=tuple(closing_tokens),
        token_texts=_token_texts(tokenizer, thinking.opener, thinking.closer, vocab_size),
    )


def text_for_counting(tokenizer: Tokenizer, token: int, opener: str, closer: str) -> str:
    """A special token adds no text, unless it is in a marker. Part of a character is part of no marker."""
    text = tokenizer.bytes_of(token).decode(errors="replace")
    return "" if token in tokenizer.special and text not in opener and text not in closer else text


@lru_cache(maxsize=4)
def _token_texts(tokenizer: Tokenizer, opener: str, closer: str, vocab_size: int) -> bytes:
    """A model may spell a marker in many ways, such as `.</`, `think`, `>\\n`. This reads the vocabulary once."""
    texts = {token: text_for_counting(tokenizer, token, opener, closer) for token in range(vocab_size)}
    needed = {token: text for token, text in texts.items() if may_touch_marker(text, opener, closer)}
    return msgspec.msgpack.encode(needed)
