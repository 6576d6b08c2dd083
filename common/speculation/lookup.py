"""Guesses that a request will repeat itself: the token that most often followed the longest match of its last tokens.

It reads only that request's prompt and output, so nothing passes from one request to another. Tokens are kept as the
characters of a string. `str.rfind` then searches them in microseconds, and a long prompt needs no index.
"""

import sys
from collections.abc import Sequence

from baton.common.messages import Open
from baton.common.payload import Payload
from baton.common.speculation.drafter import Guess, Progress

WINDOW = 16_384
"""The latest tokens of a request, which are all that is kept and searched."""

_MOST_VOTES = 8  # the latest matches, which each vote for the token that followed them

_DOUBT = {1: 1.8, 2: 0.8, 3: 0.55, 4: 0.35, 6: 0.28, 10: 0.18, 16: 0.08, 32: 0.04}
"""By the length of the match, the votes that go to some new token for each distinct one, as in Witten-Bell smoothing.

They are as SmolLM2-135M's greedy answers bear out. `Acceptance` corrects them for each request.
"""


class Lookup:
    def __init__(self) -> None:
        self._texts: dict[int, str] = {}
        self._lengths: dict[int, int] = {}  # in tokens, counting those that have left the window
        self._guessed: dict[int, str] = {}

    def begin(self, opened: Open) -> None:
        self._texts[opened.request] = _as_text(opened.tokens[-WINDOW:])
        self._lengths[opened.request] = len(opened.tokens)

    def end(self, request: int) -> None:
        self._texts.pop(request, None)
        self._lengths.pop(request, None)

    def follow(self, progress: Sequence[Progress], taps: Payload | None) -> None:
        self._guessed = {}
        for each in progress:
            tokens = [*each.tokens, each.following]
            new = each.start + len(tokens) - self._lengths.get(each.request, sys.maxsize)  # warm-up begins no prompt
            if new > 0:
                self._texts[each.request] = (self._texts[each.request] + _as_text(tokens[-new:]))[-WINDOW:]
                self._lengths[each.request] += new

    def guess(self, requests: Sequence[int]) -> list[Guess | None]:
        guesses = []
        for request in requests:
            guessed = self._guessed.get(request, "")
            guess = _continuation(self._texts[request] + guessed)
            if guess:
                self._guessed[request] = guessed + chr(guess.token)
            guesses.append(guess)
        return guesses


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def _continuation(text: str) -> Guess | None:
    """Of tokens with equally many votes, the latest."""
    length, end = _longest_match(text)
    if not length:
        return None
    followers = [text[end]]
    while len(followers) < _MOST_VOTES and (start := text.rfind(text[-length:], 0, end - 1)) >= 0:
        end = start + length
        followers.append(text[end])
    winner = max(followers, key=followers.count)
    doubt = _DOUBT[length] * len(set(followers))
    return Guess(ord(winner), confidence=followers.count(winner) / (len(followers) + doubt))


def _longest_match(text: str) -> tuple[int, int]:
    """How many of the last tokens have occurred before, and where the latest of those matches ends."""
    longest, end = 0, len(text) - 1
    for length in _DOUBT:
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        longest, end = length, start + length  # no longer match can end after this one
    return longest, end
