"""What the dispatcher knows about each pipeline and each request.

A request's phase, and what moves it on:

    QUEUED --send Open--> OPENING --Granted--> GRANTED --send Read--> PREFILLING --last commit--> DECODING --> ENDED
                              `--Granted, and decode reads the prompt itself--------------------^

If another pipeline has more of the prompt, GRANTED first leads to FETCHING. However that ends, it leads back to OPENING
with a Regrant, unless the whole prompt has come.

A failure leads back, as `retry.py` allows:

- To OPENING, with a Regrant, if decode still holds the request and its commits: prefill or a transfer failed.
- To QUEUED, if decode lost or preempted it, or it outgrew its RoPE. The next Open carries the tokens delivered.

An abort or an error leads from any phase to ENDED. Each Open and each Regrant starts a new attempt.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from baton.common import messages as m
from baton.common.tokens import Tokens
from baton.router.backend import Prompt
from baton.router.dispatch.names import PromptNames
from baton.router.dispatch.traces import Trace

MAX_BACKLOG_BYTES = 48 << 20
_BYTES_PER_NUMBER = 48  # a Python integer in two lists. A packed token takes less, with its part of a key.

WaitCause = Literal[m.WaitCause, "queue", "retry"]
"""The last two are waits in the router: for a decode pipeline to take it, and for its trial as a suspect."""


class Phase(Enum):
    QUEUED = auto()  # in the router, on no pipeline
    OPENING = auto()  # on a decode pipeline, which has not answered this attempt with a grant
    GRANTED = auto()  # decode has reserved its blocks, and it needs a prefill pipeline
    FETCHING = auto()  # a pipeline of either role sends decode what it has cached
    PREFILLING = auto()  # a prefill pipeline reads the prompt and sends its chunks to decode
    DECODING = auto()  # decode needs nothing more from other pipelines
    ENDED = auto()


@dataclass(slots=True, eq=False)
class Pipeline:
    """One epoch of a pipeline, from the moment that it is ready."""

    role: m.Role
    layout: m.Layout
    max_backlog: int = MAX_BACKLOG_BYTES
    version: str = ""
    terms: m.CacheTerms | None = None  # None until it has said, or if it has no prefix cache
    backlog: int = 0  # the footprints of the requests that it has been sent and has not granted
    accepting: bool = True
    load: int = 0  # in tokens, of this router's requests
    others_load: int = 0  # of the other routers', as last reported
    last_chosen: int = 0  # by any router
    is_ours: bool = False  # in the part of the fleet that this router prefers, if there are other routers
    requests: dict[int, "Request"] = field(default_factory=dict)
    status: m.Status | None = None
    commits_of_its_chunks: int = 0
    unanswered_roll_calls: int = 0

    @property
    def id(self) -> str:
        return self.layout.pipeline

    @property
    def has_links(self) -> bool:
        return self.terms is not None and self.terms.has_links

    @property
    def is_answering(self) -> bool:
        """One roll call may be on its way."""
        return self.unanswered_roll_calls <= 1

    def has_room_for(self, request: "Request") -> bool:
        """A long queue stays in the router, where choices share their prompt. A batch leaves room for other calls."""
        is_first_of_call = request.number == request.call.number
        kept_for_others = 0 if is_first_of_call else self.max_backlog // 8
        return self.backlog < self.max_backlog - kept_for_others


@dataclass(slots=True)
class Stay:
    """A request's time on one decode pipeline. Its blocks and commits last for the whole stay, across attempts."""

    decode: Pipeline
    first_attempt: int
    load: int  # its part of the pipeline's load
    footprint: int  # its part of the pipeline's backlog, until it is granted
    granted: bool = False
    has_generated: bool = False
    sources: tuple[Pipeline, ...] = ()  # that it has fetched from, or tried to
    points: tuple[int, ...] = ()  # where other requests part from it, and wait for a resume point


@dataclass(slots=True)
class Fetch:
    source: Pipeline
    reached: int  # decode's last resume point
    end: int | None = None  # once the source has said
    idle_roll_calls: int = 0  # since it last got further


@dataclass(slots=True)
class Attempt:
    """One try at a request. Grants and transfers of any other attempt are ignored."""

    number: int = 0
    start: int = 0  # from the grant: the first token that decode lacks
    resume: int = 0  # likewise: its last resume point
    prefill: Pipeline | None = None
    prefill_load: int = 0  # its part of that pipeline's load
    fetch: Fetch | None = None
    reused: Counter[m.Origin] = field(default_factory=Counter)  # of the next hit that a pipeline reports


@dataclass(slots=True)
class Failures:
    """What the retry policy holds against a request."""

    count: int = 0  # since its last token
    crashes: int = 0  # among those
    trial_size: int = 0  # the most suspects that it may run with; 0 until that is decided
    quarantined: bool = False  # its own trial crashed beside other requests
    furthest: int = 0  # in tokens; getting further clears the blame
    crash_blame: int = 0
    other_blame: int = 0
    avoid: tuple[Pipeline, ...] = ()  # where it last failed


@dataclass(slots=True, eq=False)
class Request:
    """One choice of one prompt."""

    number: int
    call: m.Call
    prompt: Prompt
    choice: int
    tokens: Tokens  # the prompt, then every token delivered
    trace: Trace
    first_choice: "Request | None"  # None for choice 0 itself
    phase: Phase = Phase.QUEUED
    stay: Stay | None = None  # from OPENING to DECODING
    attempt: Attempt = field(default_factory=Attempt)
    failures: Failures = field(default_factory=Failures)
    has_had_a_grant: bool = False  # in any stay
    waits_for: WaitCause | None = None
    names: PromptNames | None = None  # the same for all its choices
    detours: int = 0  # attempts that followed a fetch or a move, and no failure
    moves: int = 0  # to make way for an older request with the same prefix
    moved_for: Pipeline | None = None  # where that one was being read
    prompt_logprobs: list[m.Logprob] | None = None  # those committed so far, while the client still waits for them

    @property
    def decode(self) -> Pipeline:
        assert self.stay, f"a {self.phase.name} request is on no decode pipeline"
        return self.stay.decode

    @property
    def top_logprobs(self) -> int | None:
        """What to ask of the pipeline that reads its prompt."""
        return None if self.prompt_logprobs is None else self.prompt.top_logprobs

    @property
    def reached(self) -> int:
        """The tokens before this one have been found in a cache, or committed."""
        return max(self.trace.accounted, self.failures.furthest)

    def fetches_from(self, pipeline: Pipeline) -> bool:
        return self.attempt.fetch is not None and self.attempt.fetch.source is pipeline

    def footprint(self, *, shares_prompt: bool) -> int:
        """About how many bytes its `Open` takes in a scheduler's process."""
        sampling = self.prompt.sampling
        tokens = self.tokens.answer if shares_prompt else self.tokens
        numbers = len(tokens) + len(sampling.stop_token_ids) + 3 * len(sampling.logit_bias)
        token_texts = sampling.thinking_budget.token_texts if sampling.thinking_budget else b""
        return 2048 + _BYTES_PER_NUMBER * numbers + len(sampling.grammar or "") + len(token_texts)
