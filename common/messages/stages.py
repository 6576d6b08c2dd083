"""Between a scheduler and its stages, and between pipelines."""

from typing import Literal

from msgspec import field

from baton.common.messages.control import Open
from baton.common.messages.parts import Entry, Layout, Logprobs, Message, Range, Record, Sample, Spans, TierName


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
    slack: int = 0  # with FEED, it may really start up to this many positions earlier: see `decode/lookahead.py`

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.drafted :]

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
    slots: list[int] = field(default_factory=list)  # their pages in a tier whose room the scheduler allots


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
