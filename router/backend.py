"""What the request path asks of the cluster. All calls happen on the event loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from baton.common.messages import Failed, Generated, Logprob, Sampling


class OverloadedError(Exception):
    """The queue is full."""


class UnavailableError(Exception):
    """The server is starting or shutting down."""


@dataclass(slots=True, eq=False)
class Prompt:
    """One prompt of an API call, validated: it has a token, max_tokens is at least 1, and the answer fits."""

    call_id: str  # the id of the reply
    tokens: list[int]
    sampling: Sampling
    index: int = 0  # among the prompts of the call
    n: int = 1  # how many choices to generate
    top_logprobs: int | None = None  # report the prompt's logprobs, with this many alternatives
    priority: int = 0  # lower goes first
    cache_salt: str = ""  # prompts share cached blocks only if their salts are equal
    rid: str | None = None  # the client's own name for it, by which it may be aborted
    client_request_id: str | None = None  # from X-Request-Id, by which an operator finds it

    # The backend fills these in by the time that it delivers the first token of choice 0.
    cached_tokens: int = 0
    version: str | None = None  # of the model; the same for all the prompts of a call, and None during a pause
    weight_version: str | None = None  # the trainer's name for the version that draws its tokens, or else the version
    logprobs: Sequence[Logprob] | None = None  # of tokens[1:]

    routed_experts: bytes = b""  # of tokens[:-1], from the first token of any choice until the front has taken them


Listener = Callable[[Prompt, int, Generated | Failed], None]
"""Takes a prompt, the number of one of its choices, and that choice's next event. It must not block.

Unless it is aborted, each choice ends with exactly one event: `Failed`, or a token with `finish`.
"""


class Backend(Protocol):
    @property
    def ready(self) -> bool: ...

    @property
    def holds_calls(self) -> bool:
        """Whether a trainer has paused it, or has its memory."""

    def note_turned_away(self) -> None:
        """A load balancer has heard that this server is not ready, and now holds back calls that it will never see."""

    @property
    def problem(self) -> str | None:
        """Why no request can be served, if waiting will not mend it."""

    @property
    def model(self) -> str | None:
        """The hub id or folder of the weights that new calls get, which a rollout changes."""

    @property
    def context_length(self) -> int: ...

    @property
    def pool_tokens(self) -> int:
        """The size of the smallest KV pool. A prompt plus its max_tokens must fit."""

    def submit(self, prompts: Sequence[Prompt], listener: Listener) -> None:
        """Accept all the prompts of one call, or none: raises OverloadedError or UnavailableError."""

    def abort(self, call_id: str, index: int | None = None, choice: int | None = None) -> None:
        """End a call, or one choice of one of its prompts. Valid at any time, also inside the listener.

        The listener may still get events that were already on their way.
        """

    async def flush_cache(self) -> None: ...

    async def state(self) -> dict[str, Any]:
        """The reply of /admin/state."""
