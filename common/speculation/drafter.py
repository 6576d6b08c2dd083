"""What a drafter does. It only guesses: nothing that it returns or raises can change an answer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from baton.common.messages import Open
from baton.common.payload import Payload


class Progress(NamedTuple):
    """What one work has settled: the tokens whose KV is now final, with no rejected one among them."""

    request: int
    start: int
    tokens: list[int]  # at least one
    following: int  # the token after them
    first_row: int  # among the step's rows
    room: int  # for guesses after `following`


class Guess(NamedTuple):
    token: int
    confidence: float  # the chance that it is right, if the guesses before it are


class Drafter(Protocol):
    def begin(self, opened: Open) -> None:
        """Start a request, or start it afresh. Prefill has no such call."""

    def end(self, request: int) -> None:
        """The request may be unknown."""

    def follow(self, progress: Sequence[Progress], taps: Payload | None) -> None:
        """Take in a step, and forget all earlier guesses. `taps` are the hidden states that a head reads."""

    def guess(self, requests: Sequence[int]) -> Sequence[Guess | None]:
        """Each request's next token, after its guesses since `follow`.

        Every request has room left, and was given a guess in each earlier call since `follow`.
        """


class Unread(NamedTuple):
    """What a step has drawn, on the device."""

    tokens: Payload  # for each row of its logits; any token after one that rejects the draft
    requests: list[int]  # that it sampled
    lags: Payload | None  # for each of those, the rows that did not count; None if all are 0
    late: Collection[int]  # requests


class Guesses(NamedTuple):
    tokens: Payload  # on the device
    places: Mapping[int, list[int]]  # of each request's, in order
    read: Callable[[], list[int]]  # waits for the tokens


class DeviceDrafter(Drafter, Protocol):
    def guess_unread(self, progress: Sequence[Progress], taps: Payload | None, unread: Unread | None) -> Guesses | None:
        """Follow a step and make `room` guesses for each request, all without waiting for the device.

        The progress is as if each whole draft were accepted, and has a `stand_in` for each of the unread tokens.
        """
