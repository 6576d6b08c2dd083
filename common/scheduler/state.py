"""What a scheduler knows about its limits, each request and each step in flight."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.common.messages import Begin, Copy, Send, Step, StepDone, Ticket, Work, Write
from baton.common.scheduler.ledger import Chunk, Intake, Outlet


@dataclass(frozen=True)
class Limits:
    """From the memory plan. The scheduler never forms a step beyond them."""

    blocks: int
    page_size: int
    chunk_tokens: int
    max_running: int
    credit_tokens: int
    transfer_timeout: float
    attention_knee: float
    prefix_cache: bool = True
    local_tokens: int = 0
    lookahead: bool = False  # plan a decode step before the one ahead of it has sampled; one stage only
    max_grants: int = 32  # that wait for prefill
    headroom_tokens: int = 32  # reserved beyond a prompt


@dataclass(slots=True, eq=False)
class Tenant:
    """One stay of a request on a pipeline, and the owner of its blocks.

    Cache hits, received chunks, computed chunks and generated tokens all move the same counter: `cursor` when
    the step is issued, `done` when it has returned.
    """

    request: int
    attempt: int
    tokens: list[int]
    samples: bool  # runs its last token too, and goes on; otherwise it sends each chunk that it computes
    scores: int | None
    reuse: int  # the most tokens that may come from the cache
    alone: bool
    prompt_end: int = field(init=False)  # chunks tile the tokens before this one
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    published: int = 0
    cursor: int = 0
    done: int = 0
    steps: int = 0  # in flight, that name its blocks
    rank: int = 0  # its place among the prompts being read
    intake: Intake | None = None
    outlet: Outlet | None = None
    closed: bool = False

    def __post_init__(self) -> None:
        self.prompt_end = len(self.tokens) - 1

    @property
    def unread(self) -> int:
        return (len(self.tokens) if self.samples else self.prompt_end) - self.cursor


T = TypeVar("T", bound=Tenant)


@dataclass(slots=True)
class Flight(Generic[T]):
    """A step, from its first part to its return."""

    named: list[T] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    begins: dict[int, Begin] = field(default_factory=dict)
    discards: list[Ticket] = field(default_factory=list)
    writes: list[tuple[T, Chunk]] = field(default_factory=list)
    copies: list[tuple[T, Copy]] = field(default_factory=list)
    works: list[tuple[T, Work]] = field(default_factory=list)
    sends: list[tuple[Outlet, Send]] = field(default_factory=list)
    replies: list[StepDone] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.named or self.ends or self.begins or self.discards)

    def name(self, tenant: T) -> None:
        """Keep the tenant's blocks held until this step has returned."""
        tenant.steps += 1
        self.named.append(tenant)

    def step(self, number: int) -> Step:
        return Step(
            number,
            tuple(self.ends),
            tuple(self.begins.values()),
            tuple(self.discards),
            tuple([Write(chunk.tickets, list(tenant.blocks)) for tenant, chunk in self.writes]),
            tuple([copy for _, copy in self.copies]),
            tuple([work for _, work in self.works]),
            tuple([send for _, send in self.sends]),
        )
