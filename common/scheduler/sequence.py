"""A request as one pipeline's scheduler sees it.

    FOLLOWING --> WAITING --takes blocks--> RECEIVING --last commit--> RUNNING <--> STARVED
                     `--takes blocks, and needs no KV from elsewhere----^

    any of those --_drop--> CLOSED --the last step that references it returns--> RELEASED

A sequence owns blocks from when it leaves WAITING until it is RELEASED. FOLLOWING and STARVED occur only on decode.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from baton.common.messages import Call, WaitCause, Work
from baton.common.scheduler.ledger import KvReceiver, KvSender
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.pool import extend_keys
from baton.common.tokens import Tokens


class Phase(Enum):
    FOLLOWING = auto()  # waits until another choice of its prompt has read it, to share those blocks
    WAITING = auto()  # in the queue for blocks
    RECEIVING = auto()  # part of its KV is coming from another pipeline
    RUNNING = auto()  # this pipeline computes its tokens
    STARVED = auto()  # needs one more block for its next token
    CLOSED = auto()  # over, but a step in flight may still read or write its blocks
    RELEASED = auto()


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    """One stay of a request on a pipeline, and the owner of its blocks.

    Cache hits, received chunks, computed chunks and generated tokens all move the same two positions: `cursor` when
    the step is issued, and `done` when it has returned.
    """

    request: int
    attempt: int
    call: Call
    tokens: Tokens
    top_logprobs: int | None  # report prompt logprobs, with this many alternatives
    max_cached: int  # the most tokens that may come from the prefix cache
    isolated: bool  # shares no step with other sequences
    rope_offset: int  # KV that was computed with another is of no use to it
    phase: Phase = Phase.WAITING
    prompt_end: int = field(init=False)  # chunks cover the tokens before this one, which decode runs itself
    cursor: int = 0
    done: int = 0
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)  # for the prefix cache
    published_blocks: int = 0  # offered to the prefix cache
    references: int = 0  # from steps in flight
    blocks_on_stages: int = 0  # how much of its block table the stages have been sent
    passes: int = 0  # how many were admitted ahead of it while it was the first to be refused
    waits_for: WaitCause | None = None  # as last reported to the router
    being_read: bool = False  # as last reported to the router
    receiver: KvReceiver | None = None  # while RECEIVING
    sender: KvSender | None = None  # while it owes KV to another pipeline

    def __post_init__(self) -> None:
        self.prompt_end = len(self.tokens) - 1

    @property
    def closed(self) -> bool:
        return self.phase is Phase.CLOSED or self.phase is Phase.RELEASED

    @property
    def unread(self) -> int:
        """The tokens that this pipeline has yet to issue."""
        return self.prompt_end - self.cursor

    @property
    def runnable(self) -> bool:
        return self.phase is Phase.RUNNING and self.unread > 0

    @property
    def generating(self) -> bool:
        """Whether its next work is a single token that samples."""
        return False

    def room(self, limits: Limits) -> int:
        """The tokens that its blocks can hold beyond the cursor."""
        return len(self.blocks) * limits.page_size - self.cursor

    def next_work(self, tokens: int, limits: Limits) -> Work:
        """Move the cursor over that many tokens, and return the work that runs them."""
        start = self.cursor
        end = self.cursor = start + tokens
        samples = end == len(self.tokens)
        wants_logprobs = self.top_logprobs is not None and start < self.prompt_end
        first_block = self.blocks_on_stages
        return Work(
            request=self.request,
            start=start,
            tokens=self.tokens[start:end],
            first_block=first_block,
            blocks=self.blocks_for_stages(end, limits),
            sample=samples,
            targets=tuple(self.tokens[start + 1 : end + 1]) if wants_logprobs else (),
            top_logprobs=self.top_logprobs or 0,
            following=0 if samples else self.tokens[end],
            rope_offset=self.rope_offset,
        )

    def blocks_for_stages(self, end: int, limits: Limits) -> list[int]:
        """The blocks up to position `end` that the stages have not been sent. They now count as sent."""
        first = self.blocks_on_stages
        self.blocks_on_stages = max(first, limits.blocks_for(end))
        return self.blocks[first : self.blocks_on_stages]

    def make_keys(self, blocks: int, limits: Limits) -> None:
        """Grow `block_keys` to cover that many blocks."""
        salt = self.call.cache_salt + (b"short" if self.rope_offset else b"")
        extend_keys(self.block_keys, self.tokens, limits.page_size, blocks, salt, limits.key_overlap)

    def blocks_of(self, start: int, end: int, page_size: int) -> tuple[int, list[int]]:
        """The position at which the block of `start` begins, and the blocks from there to `end`."""
        first, last = start // page_size, (end - 1) // page_size
        return first * page_size, self.blocks[first : last + 1]


S = TypeVar("S", bound=Sequence)
