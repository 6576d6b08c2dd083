"""Between a router and a pipeline's scheduler: commands one way, and reports of events the other."""

from collections.abc import Sequence
from typing import Literal

from baton.common.messages.parts import (
    Call,
    Error,
    Finish,
    Layout,
    Logprob,
    Logprobs,
    Message,
    Record,
    Sampling,
    Spans,
)

# Router to pipeline

PackedPrompt = bytes | int | None
"""Set only on the wire, where `tokens` lack the prompt: its int32 ids, or the index of a command that has them."""


class Open(Message, frozen=True):
    """Asks decode to hold a request and generate from `tokens`: the prompt, then the tokens already delivered.

    The scheduler passes it on to the sampler, which can continue a request at any position from it.
    """

    request: int
    attempt: int
    tokens: Sequence[int]
    prompt_length: int
    sampling: Sampling
    choice: int = 0
    parent: int | None = None  # a request with the same prompt, whose blocks this one may share
    top_logprobs: int | None = None  # report prompt logprobs, with this many alternatives
    max_cached: int | None = None  # the most tokens that may come from the prefix cache
    local: bool = False  # decode must read the prompt itself
    isolated: bool = False  # it has failed repeatedly, so it shares no step until its next token
    call: Call | None = None  # None: a call of its own
    resumed: bool = False  # it has had a grant before, so it does not queue again
    prefill_pipelines: int = 1  # for each decode pipeline, which must grant enough to keep them busy
    packed_prompt: PackedPrompt = None
    version: str = ""  # of the weights that the router takes the pipeline to have
    claim: bytes = b""  # for the other routers: see `Prefixes`


class Regrant(Message, frozen=True):
    """Starts a new attempt on a request that decode still holds. It keeps its blocks and its committed chunks."""

    request: int
    attempt: int
    local: bool = False
    isolated: bool = False


class Read(Message, frozen=True):
    """Asks prefill for the KV of `tokens[start:-1]`. `to` has granted the request, and holds all before `start`."""

    request: int
    attempt: int
    tokens: Sequence[int]
    start: int
    to: Layout
    top_logprobs: int | None = None
    isolated: bool = False
    call: Call | None = None
    packed_prompt: PackedPrompt = None
    replay: int = 0  # as in the grant
    version: str = ""  # as in `Open`
    cached_only: bool = False  # a pipeline of either role sends what it has cached, as far as its `Admitted` says
    expected: int = 0  # the tokens that the router thinks it has cached
    claim: bytes = b""  # as in `Open`


class Supply(Message, frozen=True):
    """Asks decode to send the KV that a prefill pipeline wants to fetch."""

    request: int
    attempt: int
    start: int
    end: int  # a resume point
    to: Layout
    replay: int = 0  # how far prefill's own last resume point lies before `start`


class Keep(Message, frozen=True):
    """Asks prefill for one more resume point, if it has not passed it: see `Parted`."""

    request: int
    position: int


class Forget(Message, frozen=True):
    """Another pipeline is gone. Close the links to it and from it."""

    peer: Layout


class Abort(Message, frozen=True):
    """Valid in every phase, and for a request that the pipeline does not know."""

    request: int


class Flush(Message, frozen=True):
    """Empties the prefix cache, and disowns what the tiers have."""

    at: float = 0.0  # by the router's wall clock
    is_repeat: bool = False  # for a pipeline that may have missed it, and that otherwise does nothing


class Query(Message, frozen=True):
    """Asks for a fresh status."""

    number: int
    audit: bool = True
    expected: tuple[tuple[int, int], ...] = ()  # requests that the pipeline should have, each with its attempt


Command = Open | Regrant | Read | Supply | Keep | Forget | Abort | Flush | Query


# Pipeline to router


class Granted(Message, frozen=True):
    """Decode has reserved the request's blocks."""

    request: int
    attempt: int
    start: int  # the first token whose KV is missing
    remote: bool  # whether prefill must send the rest
    replay: int = 0  # how far its last resume point lies before `start`. Those tokens must run again.


class Admitted(Message, frozen=True):
    """Prefill has taken the request's blocks. If decode can resume later than `cached`, it fetches the rest."""

    request: int
    attempt: int
    cached: int  # its last resume point
    stored: int = 0  # how far beyond that it has the rows of every token


class Committed(Message, frozen=True):
    """A chunk is in the pool of the pipeline that reports it."""

    request: int
    attempt: int
    start: int
    end: int
    source: str  # the pipeline that the KV came from
    prompt_logprobs: Logprobs = ()  # of tokens start + 1 to end, inclusive
    spans: Spans = ()  # of the step that computed it; none if it came from a cache
    resumable: bool = True  # whether `end` is a resume point without more state


class Resumable(Message, frozen=True):
    """The windows and snapshots of a resume point are in the pool of the pipeline that reports it."""

    request: int
    attempt: int
    position: int


class Generated(Message, frozen=True):
    """One token, in the form in which it reaches the request's reader. A stop token is delivered too."""

    request: int
    attempt: int
    token: int
    logprob: Logprob | None = None
    finish: Finish | None = None
    routed_experts: bytes = b""  # int16 [layers, experts] for the token before it; the first has its whole prompt's


class Failed(Message, frozen=True):
    """The request is over, and a retry would fail in the same way."""

    request: int
    attempt: int
    error: Error


Cause = Literal["preempted", "outgrown", "step", "transfer"]
"""`outgrown`: it has passed LongRoPE's original context, so all its KV must be computed with the long frequencies."""


class Closed(Message, frozen=True):
    """An attempt is over. Decode still holds the request, unless decode itself gives any cause but `transfer`."""

    request: int
    attempt: int
    cause: Cause
    detail: str = ""
    shrunk: bool = False  # the step ran out of memory, and the next will be smaller
    unreachable: bool = False  # the link to the request's other pipeline timed out


WaitCause = Literal["prefill", "decode_memory", "link", "prefix"]


class Waiting(Message, frozen=True):
    """What the request waits for has changed. With no cause, its prompt is being read."""

    request: int
    attempt: int
    cause: WaitCause | None


Origin = Literal["pool", "pipeline", "waited", "host", "folder"]
"""Where a prefix came from: the pool of one of the request's own pipelines, another pipeline, a request that was
reading it, host memory or the folder."""


class Reused(Message, frozen=True):
    """That many tokens of the hit in this pipeline's next `Granted` or `Admitted` were not in its pool at first."""

    request: int
    attempt: int
    origin: Origin
    tokens: int


class Parted(Message, frozen=True):
    """Another request shares this one's prompt up to there, and waits for a resume point at that position."""

    request: int
    attempt: int
    position: int


class CacheTerms(Record, frozen=True):
    """What a router must know to name a prompt's prefixes as the pipeline does, and to judge what they are worth."""

    page_size: int
    key_overlap: int = 0
    short_context: int = 0
    has_points: bool = False
    least_tokens: int = 1  # that are worth a fetch
    chunk_tokens: int = 1
    has_links: bool = True  # its plan has room for KV in transit


class Prefixes(Message, frozen=True):
    """Changes in what the pipeline has, for every router. The first on a stream has it all. Names are end to end."""

    gained: bytes = b""
    lost: bytes = b""
    claims: tuple[tuple[int, bytes], ...] = ()  # requests with the names of their prompts, or none once those are read
    terms: CacheTerms | None = None  # in the first, unless the pipeline has no prefix cache


class Answered(Message, frozen=True):
    """The status in this report is no older than that query."""

    number: int
    missing: tuple[tuple[int, int], ...] = ()  # of those that the query expected


class Broken(Message, frozen=True):
    """The pipeline must be replaced."""

    cause: Literal["audit", "lost_step"]
    detail: str


RequestEvent = Granted | Admitted | Committed | Resumable | Generated | Failed | Closed | Waiting | Reused | Parted
Event = RequestEvent | Prefixes | Answered | Broken


class Blocks(Record, frozen=True):
    total: int
    free: int
    cached: int
    held: int


class Status(Record, frozen=True):
    blocks: Blocks
    waiting: int
    running: int
    counters: dict[str, float]  # since this epoch began
    flushed_at: float = 0.0  # the latest flush that it knows of


class Report(Record, frozen=True):
    events: list[Event]
    status: Status
    others_load: int = 0  # in tokens: what the other routers have put on this pipeline
