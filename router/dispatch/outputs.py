"""All that the dispatcher does to the world. Its caller sends, delivers, counts and logs."""

from dataclasses import dataclass, field

from baton.common import messages as m
from baton.router.backend import Prompt
from baton.router.dispatch.records import Pipeline, Request
from baton.router.dispatch.traces import Trace


@dataclass(slots=True)
class Outputs:
    commands: dict[Pipeline, list[m.Command]] = field(default_factory=dict)  # only for those that are up
    deliveries: list[tuple[Prompt, int, m.Generated | m.Failed]] = field(default_factory=list)  # for listeners
    first_tokens: list[Trace] = field(default_factory=list)
    token_gaps: list[float] = field(default_factory=list)  # in seconds
    ended: list[Trace] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # about attempts that failed
    errors: list[str] = field(default_factory=list)  # about requests that failed

    def deliver_token(self, request: Request, token: m.Generated, now: float) -> None:
        trace = request.trace
        trace.completion_tokens += 1
        if trace.last_token is None:
            self._note_first_token(request, now)
        else:
            self.token_gaps.append(now - trace.last_token)
        trace.last_token = now
        self.deliveries.append((request.prompt, request.choice, token))

    def _note_first_token(self, request: Request, now: float) -> None:
        request.trace.first_token = now
        self.first_tokens.append(request.trace)
        if request.choice == 0:  # the other choices share its blocks, which is no cache hit
            request.prompt.cached_tokens = request.trace.cached_tokens
            request.prompt.logprobs = request.prompt_logprobs
            request.prompt_logprobs = None
