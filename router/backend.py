"""The one request path: what every front asks of the cluster. All calls happen on the event loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from baton.common.messages import Finish, Logprob, Sampling


class OverloadedError(Exception):
    """The queue is full."""


class UnavailableError(Exception):
    """The server is starting or shutting down."""


@dataclass(slots=True)
class Output:
    """News of one choice. Each choice gets exactly one output with `finish` or `error`, unless it is aborted."""

    choice: int
    token: int | None = None  # a stop token is delivered too, with finish "stop"
    logprob: Logprob | None = None
    finish: Finish | None = None
    error: str | None = None
    cached_tokens: int = 0
    prompt_logprobs: Sequence[Logprob] | None = None  # of prompt[1:], with the first token of choice 0


@dataclass(frozen=True, slots=True)
class Job:
    """One prompt, validated: it has a token, max_tokens is at least 1, and all but the last token fit."""

    id: str  # the reply's id, made by the front; the prompts of a batch share it
    prompt: list[int]
    sampling: Sampling
    sink: Callable[[Output], None]  # must not block or raise; may call `abort`
    n: int = 1
    prompt_logprobs: int | None = None  # how many alternatives; None reports nothing
    index: int = 0  # of this prompt in its batch


class Backend(Protocol):
    @property
    def ready(self) -> bool: ...

    @property
    def context_length(self) -> int: ...

    @property
    def pool_tokens(self) -> int:
        """The size of the smallest KV pool. A prompt plus its max_tokens must fit."""

    def submit(self, jobs: Sequence[Job]) -> None:
        """Accept the prompts of one request, or none: raises OverloadedError or UnavailableError."""

    def abort(self, job_id: str, index: int | None = None, choice: int | None = None) -> None:
        """End a request, or one choice of one of its prompts. Valid at any time; its sink hears no more."""

    async def flush_cache(self) -> None: ...

    async def state(self) -> dict[str, Any]:
        """The reply of /admin/state."""
