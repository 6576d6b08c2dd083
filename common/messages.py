"""The whole protocol, as frozen msgpack structs.

    router --Command--> scheduler --Relay--> stage 0 --Relay--> ... last stage --StepDone--> scheduler
    router <--Report--- scheduler <--Arrived-- stage <--Piece-- a stage of another pipeline
                        scheduler --Borrow--> the scheduler of another pipeline --Loan--> scheduler

Commands and reports are reliable and ordered while both ends live. Steps are ordered, and a pipeline that loses one
is replaced. Between pipelines, a message may be late, repeated or lost, and a piece may be corrupt.
All ranges are half-open.

A `request` numbers one choice of one prompt. It takes 63 bits, is unique across routers, and a lower one is older.
An `attempt` counts the tries at a request, from 1.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

PROTOCOL_VERSION = 1

FEED = -1
"""Stands in `Work.tokens` for the token that the previous forward step samples for that request."""

Range = tuple[int, int]
Role = Literal["prefill", "decode"]
Finish = Literal["stop", "length"]
TierName = Literal["host", "folder"]
Entry = tuple[int, bytes]
"""What names a block in the prefix cache and in the tiers: its group, and the digest of the prefix that it ends."""


class Record(msgspec.Struct, frozen=True, array_like=True):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Something that travels on its own."""


class ThinkingBudget(Record, frozen=True):
    """After `tokens` tokens of thinking, the sampler writes `closing_tokens`."""

    tokens: int
    opener: str
    closer: str
    opened: bool  # the prompt has begun the thinking
    closing_tokens: tuple[int, ...]
    token_texts: bytes  # a msgpack map of the tokens that may be part of a marker, shared by a model's requests


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to choose tokens. The router has validated every field."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    seed: int = 0  # a signed 64-bit integer
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # the model's EOS ids included, unless they are ignored
    logprobs: int | None = None  # how many alternatives to report; None reports no logprob at all
    processed_logprobs: bool = False  # report them after penalties, bias, grammar and temperature
    grammar: str | None = None  # an encoded `Source`, from baton.common.grammar
    grammar_tier: int = 0  # the worker that the router's check of it needed
    thinking_budget: ThinkingBudget | None = None
    routed_experts: bool = False  # report each token's experts

    @property
    def reads_history(self) -> bool:
        """Whether the next draw needs the previous token on the host."""
        return bool(
            self.grammar is not None
            or self.thinking_budget is not None
            or self.presence_penalty
            or self.frequency_penalty
            or self.repetition_penalty != 1.0
        )


class Logprob(Record, frozen=True):
    """A token's log-probability under the model, unless its sampling asks for `processed_logprobs`."""

    value: float
    top: tuple[tuple[int, float], ...] = ()  # likeliest first


Logprobs = tuple[Logprob, ...]
Spans = tuple[tuple[float, float], ...]
"""When each stage began and ended a step, by its own wall clock."""

ErrorCode = Literal["constraint", "internal", "unavailable", "aborted"]
"""`constraint`: the request's own grammar or stop rules cannot be met. `internal`: the fault is the server's.
`unavailable`: no pipeline can serve it now, and the client may try again.
`aborted`: a trainer has ended it, and the client gets its tokens so far."""


class Error(Record, frozen=True):
    """Why a request cannot go on. Programs read the code, and the client reads the message."""

    code: ErrorCode
    message: str


NOT_FINITE = Error("internal", "The model's logits were not finite.")


class Sample(Record, frozen=True):
    token: int
    logprob: Logprob | None = None
    error: Error | None = None  # only this row failed, and `token` means nothing
    late: bool = False  # its grammar mask was not ready, so nothing was drawn; `Prepared` says when to run it again
    accepted: tuple["Sample", ...] = ()  # the draws before this one in its work, each of which equalled the draft
    draft: tuple[int, ...] = ()  # a guess at the tokens after this one, for the next work to verify
    routed_experts: bytes = b""  # as in `Generated`


class Shard(Record, frozen=True):
    """One rank of one stage: where it listens and which part of the model's state it holds."""

    name: str  # the same in every epoch
    address: str
    layers: Range
    heads: Range  # of the queries. Each layer's state is divided in the same proportion.


class Layout(Record, frozen=True):
    """One epoch of a pipeline. `shards` is ordered by stage, then by rank."""

    pipeline: str
    epoch: int
    tp: int
    shards: tuple[Shard, ...]

    @property
    def stages(self) -> int:
        return len(self.shards) // self.tp

    @property
    def identity(self) -> tuple[str, int]:
        return self.pipeline, self.epoch


class Call(Record, frozen=True):
    """What the requests of one API call have in common."""

    number: int  # that of its first request
    priority: int = 0  # lower goes first
    cache_salt: bytes = b""  # requests share cached prefixes only if this is equal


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


# Inside a pipeline


class Extent(Record, frozen=True):
    """Where one group keeps a request's rows from `start` to `end`, or its snapshot."""

    group: int
    start: int
    end: int
    pages: list[int]  # of each block that those touch, block after block


class Work(Record, frozen=True):
    """Run `tokens`, which stand at positions from `start` on."""

    request: int
    start: int
    tokens: list[int]
    new_blocks: tuple[Extent, ...] = ()  # for the request's block tables, which the stage keeps
    sample: bool = False  # draw the token that follows the last one
    targets: tuple[int, ...] = ()  # report the logprob of targets[i] under the logits of tokens[i]
    top_logprobs: int = 0  # alternatives for each target
    replays: bool = False  # the rows of every token exist already, and it only brings windows and snapshots up to them
    drafted: int = 0  # this many of the last `tokens` are a draft. The draw before each one verifies it.
    draft_room: int = 0  # the longest draft that may come back with the sample. Its blocks reach that far.
    following: int = 0  # unless it samples, the token after the last one
    rope_offset: int = 0  # from a token's position to its row in the RoPE tables

    @property
    def known_end(self) -> int:
        """The position at which its draft begins."""
        return self.start + len(self.tokens) - self.drafted


class Send(Record, frozen=True):
    """Send a chunk to another pipeline: the rows of every token from `start` to `end`, or a resume point at `end`."""

    request: int
    attempt: int
    start: int
    end: int
    is_point: bool  # then `start` is the receiver's last one
    extents: tuple[Extent, ...]
    to: Layout
    loan: int
    offset: int  # within the loan
    nbytes: int  # that it takes of the loan


class Ticket(Record, frozen=True):
    """Names a piece that waits in a shard's staging area. It is written or discarded exactly once."""

    shard: int
    number: int


class Write(Record, frozen=True):
    """Move the pieces of one chunk from staging into the pool."""

    tickets: list[Ticket]
    extents: tuple[Extent, ...]


class Copy(Record, frozen=True):
    """Copy whole pages."""

    sources: list[int]
    targets: list[int]


class Batch(Record, frozen=True):
    """Blocks of one group, on their way to a tier or from it."""

    group: int
    keys: list[bytes]
    slots: list[int] = []  # their pages in the tier, block after block, if the scheduler allots its room


class Find(Record, frozen=True):
    """Ask a tier which blocks it has."""

    number: int
    tier: TierName
    entries: list[Entry]


class Save(Record, frozen=True):
    """Copy cached blocks out of the pool, for a tier to write when it can."""

    number: int
    tier: TierName
    batch: Batch
    pages: list[int]


class Load(Record, frozen=True):
    """Have a tier read blocks into staging. One `Restore` follows, once every shard has answered."""

    number: int
    tier: TierName
    batch: Batch


class Restore(Record, frozen=True):
    """Move the first blocks of a `Load` from staging into these pages, and discard the rest."""

    number: int
    group: int
    pages: list[int]


class TierWork(Record, frozen=True):
    """A step's dealings with the tiers. No stage waits for them: each call is answered later, by `TierDone`."""

    flush: float | None
    saves: list[Save]
    restores: list[Restore]
    finds: list[Find]
    loads: list[Load]


class OpenLoans(Record, frozen=True):
    """A shard keeps a piece only if its loan is one of `numbers`, or is newer than `last`."""

    numbers: frozenset[int] = frozenset()
    last: int = 0

    def __contains__(self, loan: int) -> bool:
        return loan in self.numbers or loan > self.last


class Step(Record, frozen=True):
    """A numbered plan. Every stage carries out its parts in the order of these fields."""

    number: int
    ends: tuple[int, ...] = ()  # requests that the stages may forget
    begins: tuple[Open, ...] = ()  # requests that are new to the sampler
    discards: tuple[Ticket, ...] = ()
    tier_work: TierWork | None = None
    writes: tuple[Write, ...] = ()
    works: tuple[Work, ...] = ()
    copies: tuple[Copy, ...] = ()
    sends: tuple[Send, ...] = ()
    closed_links: tuple[Layout, ...] = ()  # drop all that is queued for these pipelines
    open_loans: OpenLoans | None = None  # given when a loan has been closed
    touched: tuple[int, ...] = ()  # besides those of its works, the requests that end if it fails


class StepError(Record, frozen=True):
    message: str
    out_of_memory: bool = False


class Routed(Record, frozen=True):
    """The experts of a work's tokens, in the layers so far: a row for each token, the draft's last."""

    sample: int  # the work's place among those that sample
    rows: bytes
    row_bytes: int
    drafted: int


class Relay(Message, frozen=True):
    """A step on its way down the stages, with activations as its payload or an error in their place."""

    step: Step
    error: StepError | None = None
    spans: Spans = ()
    sent_bytes: int = 0
    routed: tuple[Routed, ...] = ()


class StepDone(Message, frozen=True):
    """From each rank of the last stage. Only rank 0 fills `samples` and `prompt_logprobs`."""

    number: int
    rank: int
    error: StepError | None
    spans: Spans
    sent_bytes: int
    samples: tuple[Sample, ...] = ()  # one for each work that samples
    prompt_logprobs: tuple[Logprobs, ...] = ()  # one for each work that has targets


class Prepared(Message, frozen=True):
    """The sampler has the grammar mask that it lacked: the first after an `Open`, or one that made a sample `late`."""

    request: int
    attempt: int


class Piece(Message, frozen=True):
    """The header of some layers and heads of one chunk's KV.

    If the step that should have made the KV failed, the header travels with no payload, so that the loan is repaid.
    """

    source: str
    target: str
    epoch: int  # the target's
    fingerprint: str
    request: int
    attempt: int
    tokens: Range
    layers: Range
    heads: Range
    checksum: int
    loan: int = 0
    offset: int = 0  # of the chunk, within the loan
    nbytes: int = 0  # that the chunk takes of the loan
    is_point: bool = False
    prompt_logprobs: Logprobs = ()
    spans: Spans = ()  # of the stages so far, if the chunk has just been computed


class Arrived(Message, frozen=True):
    """A shard has received a piece. It is in staging unless it is `empty`: it had no payload, or no open loan."""

    ticket: Ticket
    piece: Piece
    state: Literal["intact", "corrupt", "empty"]


class TierDone(Message, frozen=True):
    """One shard's answer to a `Find`, a `Save` or a `Load`."""

    number: int
    good: list[bool]  # for each block: whether the tier has it, has written it, or has read it intact
    seconds: float = 0.0  # that the tier spent on a `Load`


class Borrow(Message, frozen=True):
    """Asks a receiver for staging. `scheduler/links.py` explains the amounts."""

    borrower: Layout
    lender: tuple[str, int]
    link: int  # the borrower's number for the link; a higher one replaces a lower
    loan: int | None  # the lender's number for it, once the borrower has heard it
    wanted: int
    returned: int
    least: int = 0  # it can do nothing with less than this at once
    ended: bool = False  # the borrower has no more use for the link


class Loan(Message, frozen=True):
    borrower: tuple[str, int]
    link: int
    number: int
    lent: int = 0
    repaid: int = 0
    scarce: bool = False  # others want staging too, so give back what is not needed
    revoked: bool = False


class TensorMeta(Record, frozen=True):
    """A tensor that is about to cross a torch.distributed group, and the store where that group meets."""

    host: str
    port: int
    group: str
    dtype: str
    shape: tuple[int, ...]


class LinkTest(Message, frozen=True):
    """Comes with a known payload, to show that a link between torch mailboxes works."""

    number: int
    error: str | None = None  # why the payload was lost


class LinkTestResult(Message, frozen=True):
    """The receiver's answer to a link test."""

    number: int
    error: str | None


class Envelope(Message, frozen=True):
    """A message between two torch mailboxes, which unwrap it. Its payload, if any, travels apart."""

    sender: str
    address: str
    message: Relay | StepDone | Prepared | Piece | Arrived | TierDone | Borrow | Loan | LinkTest | LinkTestResult
    tensor_meta: TensorMeta | None = None


StageMessage = (
    Relay | StepDone | Prepared | Piece | Arrived | TierDone | Borrow | Loan | LinkTest | LinkTestResult | Envelope
)
