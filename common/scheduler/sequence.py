"""A request as one pipeline's scheduler sees it.

    FOLLOWING <-> WAITING --takes blocks--> RECEIVING --last commit--> RUNNING <--> STARVED
                     `--takes blocks, and needs no KV from elsewhere----^

    any of those --_drop--> CLOSED --the last step that references it returns--> RELEASED

A sequence owns blocks from when it leaves WAITING until it is RELEASED. STARVED occurs only on decode.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from baton.common.messages import Call, WaitCause, Work
from baton.common.scheduler.keys import extend_keys, first_link
from baton.common.scheduler.ledger import KvReceiver, KvSender
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.tables import Tables
from baton.common.tokens import Tokens


class Phase(Enum):
    FOLLOWING = auto()  # waits until another sequence has read its prompt or a prefix of it, to share those blocks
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
    the step is issued, and `done` when it has returned. Both are resume points. The rows of every token may be ahead
    of them, up to `stored`. Works then replay those tokens for the other groups, and write none of those rows.
    """

    request: int
    attempt: int
    call: Call
    tokens: Tokens
    top_logprobs: int | None  # report prompt logprobs, with this many alternatives
    max_cached: int  # the most tokens that may come from the prefix cache
    isolated: bool  # shares no step with other sequences
    rope_offset: int  # KV that was computed with another is of no use to it
    tables: Tables
    phase: Phase = Phase.WAITING
    prompt_end: int = field(init=False)  # chunks cover the tokens before this one, which decode runs itself
    cursor: int = 0
    done: int = 0
    stored: int = 0
    block_keys: list[bytes] = field(default_factory=list)  # for the prefix cache
    cache_points: list[int] = field(default_factory=list)  # the resume points that the cache should get
    answer_point: int = 0  # the latest that it has given the cache while generating
    references: int = 0  # from steps in flight
    unreturned: int = 0  # the same, but without a step whose reply is being read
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

    @property
    def rows_end(self) -> int:
        """The rows of every token before this position are in the pool, or a step in flight puts them there."""
        return max(self.cursor, self.stored)

    @property
    def owes_state(self) -> bool:
        """Whether it must send what it has before it may run on."""
        sender = self.sender
        return bool(sender and (sender.unsent_before(self.rows_end) or sender.owes_point_at(self.cursor)))

    def readable(self, limits: Limits) -> int:
        """The most tokens in its next work, which must end wherever something is to be copied or sent."""
        stops = [self.stored, *self.cache_points] if limits.paging.has_snapshots else [self.stored]
        end = min(self.cursor + self.unread, self.tables.reach)
        if self.sender:
            stops.append(self.sender.next)
            end = min([end, *self.sender.points[:1]])
        return min([end, *(stop for stop in stops if stop > self.cursor)]) - self.cursor

    def next_work(self, tokens: int, limits: Limits) -> Work:
        """Move the cursor over that many tokens, and return the work that runs them."""
        start = self.cursor
        end = self.cursor = start + tokens
        samples = end == len(self.tokens)
        wants_logprobs = self.top_logprobs is not None and start < self.prompt_end
        replays = start < self.stored
        return Work(
            request=self.request,
            start=start,
            tokens=self.tokens[start:end],
            new_blocks=self.tables.for_stages(end),
            replays=replays,
            sample=samples,
            targets=tuple(self.tokens[start + 1 : end + 1]) if wants_logprobs and not replays else (),
            top_logprobs=self.top_logprobs or 0,
            following=0 if samples else self.tokens[end],
            rope_offset=self.rope_offset,
        )

    def make_keys(self, blocks: int, limits: Limits) -> None:
        """Grow `block_keys` to cover that many blocks."""
        salt = first_link(self.call.cache_salt, has_short_rope=bool(self.rope_offset))
        extend_keys(self.block_keys, self.tokens, limits.paging.page_size, blocks, salt, limits.key_overlap)


S = TypeVar("S", bound=Sequence)
