"""Closes a reply's thinking at its budget. The decision depends on the reply's tokens alone."""

from collections import deque
from functools import lru_cache

import msgspec

from baton.common.messages import Open, ThinkingBudget
from baton.common.thinking import Phase, ThinkingCounter

_OTHER_TEXT = "\0"  # stands for any token that is part of no marker


@lru_cache(maxsize=4)
def _decode_texts(encoded: bytes) -> dict[int, str]:
    return msgspec.msgpack.decode(encoded, type=dict[int, str])


class BoundedThinking:
    """One request's place in its thinking."""

    def __init__(self, opened: Open, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._texts = _decode_texts(budget.token_texts)
        self._counter = ThinkingCounter(budget.opener, budget.closer, opened=budget.opened)
        self._last_tokens: deque[int] = deque(maxlen=len(budget.closing_tokens) - 1)
        for token in opened.tokens[opened.prompt_length :]:
            self.add(token)

    def add(self, token: int) -> None:
        if self._counter.phase is Phase.ANSWER:
            return
        if self._counter.phase is Phase.THOUGHT:
            self._last_tokens.append(token)
        self._counter.add(self._texts.get(token, _OTHER_TEXT))

    def forced_token(self) -> int | None:
        """Once the budget is spent, the closer's next token. The model may have begun the closer itself."""
        if self._counter.phase is not Phase.THOUGHT or self._counter.most_tokens < self._budget.tokens:
            return None
        closing, written = self._budget.closing_tokens, tuple(self._last_tokens)
        while written != closing[: len(written)]:
            written = written[1:]
        return closing[len(written)]
