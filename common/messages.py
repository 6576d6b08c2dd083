"""The whole protocol, as frozen msgpack structs.

    router --Command--> scheduler --Relay--> stage 0 --Relay--> ... last stage --StepDone--> scheduler
    router <--Report--- scheduler <--Arrived-- stage <--Piece-- a stage of another pipeline

Commands and reports are reliable and ordered while both ends live. Steps are ordered, and a lost one
costs the pipeline. Pieces may be late, repeated, lost or corrupt. All ranges are half-open. A `request`
is the router's number for one choice of one prompt; numbers rise with arrival, so the number is also
the request's age.
"""

from typing import Literal

import msgspec

PROTOCOL_VERSION = 1

FEED = -1
"""Stands in `Work.tokens` for the token that the previous forward step samples for that request."""

Range = tuple[int, int]
Role = Literal["prefill", "decode"]
Finish = Literal["stop", "length"]


class Record(msgspec.Struct, frozen=True, array_like=True):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Something that travels on its own."""


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to choose tokens. The front has validated every field."""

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
    grammar: str | None = None  # in llguidance's serialised form

    @property
    def reads_history(self) -> bool:
        """Whether the next draw needs the previous token on the host."""
        return bool(
            self.grammar is not None
            or self.presence_penalty
            or self.frequency_penalty
            or self.repetition_penalty != 1.0
        )


class Logprob(Record, frozen=True):
    """A token's log-probability under the model, before any penalty, bias, mask or temperature."""

    value: float
    top: tuple[tuple[int, float], ...] = ()  # likeliest first


Scores = tuple[Logprob, ...]
Spans = tuple[tuple[float, float], ...]
"""When each stage began and ended a step, by its own wall clock."""


class Sample(Record, frozen=True):
    token: int
    logprob: Logprob | None = None
    error: str | None = None  # this row alone failed, and `token` means nothing


class Shard(Record, frozen=True):
    """One rank of one stage: where it listens and which part of the KV it holds."""

    name: str  # the same in every epoch
    address: str
    layers: Range
    heads: Range


class Layout(Record, frozen=True):
    """One epoch of a pipeline. `shards` is ordered by stage, then by rank."""

    pipeline: str
    epoch: int
    tp: int
    shards: tuple[Shard, ...]


# Router to pipeline


class Open(Message, frozen=True):
    """Asks decode to hold a request and generate from `tokens`: the prompt, then the tokens already sent."""

    request: int
    attempt: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    choice: int = 0
    parent: int | None = None  # a request with the same prompt, whose blocks this one may share
    scores: int | None = None  # report prompt logprobs, with this many alternatives
    reuse: int | None = None  # the most tokens that may come from the cache
    local: bool = False  # there is no prefill pipeline to wait for
    alone: bool = False


class Regrant(Message, frozen=True):
    """Starts a new attempt on a request that decode still holds. Its commits stay."""

    request: int
    attempt: int
    local: bool = False
    alone: bool = False


class Read(Message, frozen=True):
    """Asks prefill for the KV of `tokens[start:-1]`. `to` has granted it and holds all before `start`."""

    request: int
    attempt: int
    tokens: list[int]
    start: int
    to: Layout
    scores: int | None = None
    alone: bool = False


class Supply(Message, frozen=True):
    """Asks decode to send the KV that a prefill pipeline wants to fetch."""

    request: int
    attempt: int
    start: int
    end: int
    to: Layout


class Release(Message, frozen=True):
    """Tells a sender that its chunk was committed."""

    request: int
    attempt: int
    start: int


class Abort(Message, frozen=True):
    """Valid in every state, unknown and finished included."""

    request: int


class Flush(Message, frozen=True):
    """Empties the prefix cache."""


class Query(Message, frozen=True):
    """Asks for a fresh status."""

    number: int
    audit: bool = True


Command = Open | Regrant | Read | Supply | Release | Abort | Flush | Query


# Pipeline to router


class Granted(Message, frozen=True):
    request: int
    attempt: int
    start: int  # the first token whose KV is missing
    remote: bool  # whether prefill must send the rest


class Admitted(Message, frozen=True):
    """Prefill has taken the request's blocks. It fetches from `cached` to the grant's start."""

    request: int
    attempt: int
    cached: int


class Committed(Message, frozen=True):
    request: int
    attempt: int
    start: int
    end: int
    source: str  # the pipeline that the KV came from
    scores: Scores = ()  # of tokens start + 1 to end, inclusive
    spans: Spans = ()  # of the step that computed it; none if it came from a cache


class Generated(Message, frozen=True):
    request: int
    attempt: int
    token: int
    logprob: Logprob | None = None
    finish: Finish | None = None


Cause = Literal["preempted", "step", "transfer", "invalid"]


class Closed(Message, frozen=True):
    """An attempt is over. After `transfer`, decode still holds the request; after the others it does not."""

    request: int
    attempt: int
    cause: Cause
    detail: str = ""
    shrunk: bool = False  # the next step will be smaller than the one that failed


class Answered(Message, frozen=True):
    """The status in this report is no older than that query."""

    number: int


class Broken(Message, frozen=True):
    """The audit failed. The pipeline must be replaced."""

    detail: str


RequestEvent = Granted | Admitted | Committed | Generated | Closed
Event = RequestEvent | Answered | Broken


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


class Report(Record, frozen=True):
    events: list[Event]
    status: Status


# Inside a pipeline


class Work(Record, frozen=True):
    """Run `tokens`, which stand at positions from `start` on."""

    request: int
    start: int
    tokens: list[int]
    blocks: list[int]  # from position 0 to the last of `tokens`
    sample: bool = False  # draw the token that follows the last one
    targets: tuple[int, ...] = ()  # score targets[i] on the logits of tokens[i]
    top: int = 0  # alternatives for each target


class Send(Record, frozen=True):
    request: int
    attempt: int
    start: int
    end: int
    blocks: list[int]  # from position 0
    to: Layout


class Ticket(Record, frozen=True):
    """Names a piece that waits in a shard's staging area. It is written or discarded exactly once."""

    shard: int
    number: int


class Write(Record, frozen=True):
    tickets: list[Ticket]
    blocks: list[int]  # from position 0


class Copy(Record, frozen=True):
    source: int
    target: int
    tokens: int


class Begin(Record, frozen=True):
    """What the sampler needs to continue a request at any position."""

    request: int
    attempt: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    choice: int


class Step(Record, frozen=True):
    """A numbered plan. Every stage carries out its parts in the order of these fields."""

    number: int
    ends: tuple[int, ...] = ()  # requests that the sampler may forget
    begins: tuple[Begin, ...] = ()
    discards: tuple[Ticket, ...] = ()
    writes: tuple[Write, ...] = ()
    copies: tuple[Copy, ...] = ()
    works: tuple[Work, ...] = ()
    sends: tuple[Send, ...] = ()


class Relay(Message, frozen=True):
    """A step on its way down the stages, with activations as its payload or an error in their place."""

    step: Step
    error: str | None = None
    spans: Spans = ()
    sent_bytes: int = 0


class StepDone(Message, frozen=True):
    """From each rank of the last stage. Only rank 0 fills `samples` and `scores`."""

    number: int
    rank: int
    error: str | None
    spans: Spans
    sent_bytes: int
    samples: tuple[Sample, ...] = ()  # one for each work that samples
    scores: tuple[Scores, ...] = ()  # one for each work that has targets


class Prepared(Message, frozen=True):
    """The sampler has compiled the grammar of a `Begin`."""

    request: int
    attempt: int


class Piece(Message, frozen=True):
    """The header of some layers and heads of one chunk's KV."""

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
    scores: Scores = ()
    spans: Spans = ()  # of the stages so far, if the chunk has just been computed


class Arrived(Message, frozen=True):
    ticket: Ticket
    piece: Piece
    intact: bool


class Freight(Record, frozen=True):
    """A tensor that is about to cross a torch.distributed group, and the store where that group meets."""

    host: str
    port: int
    group: str
    dtype: str
    shape: tuple[int, ...]


class Parcel(Message, frozen=True):
    """A letter between two torch mailboxes, which unwrap it. Its payload, if any, travels apart."""

    sender: str
    address: str
    letter: Relay | StepDone | Prepared | Piece | Arrived
    freight: Freight | None = None


Letter = Relay | StepDone | Prepared | Piece | Arrived | Parcel
