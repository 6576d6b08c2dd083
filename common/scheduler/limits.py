"""What the memory plan and the flags allow one scheduler."""

from dataclasses import dataclass

from baton.common.messages import TierName
from baton.common.retention import Paging


@dataclass(frozen=True)
class TierLimits:
    """Bytes are those of the whole model."""

    name: TierName
    read_bytes: int  # on their way in
    write_bytes: int  # on their way out
    pages: int = 0  # that the scheduler allots. With 0 the tier keeps its own books, and must be asked what it has.
    timeout: float = 2.0  # for one call


@dataclass(frozen=True)
class Limits:
    """The scheduler never forms a step beyond them."""

    pages: int
    paging: Paging
    chunk_tokens: int  # prompt tokens in a step
    max_running: int  # sequences that hold blocks
    sending_bytes: int  # of state on its way out, over all links
    staging_bytes: int  # of state on its way in, over all links
    transfer_timeout: float
    attention_knee: float  # the context length at which attention costs as much as the linear layers
    prefix_cache: bool = True
    least_shared_tokens: int = 64  # a shorter prefix is quicker to compute than to wait for or to fetch
    has_links: bool = True  # the plan has room for KV in transit
    local_tokens: int = 0  # decode reads a prompt itself if no more than this is uncached
    lookahead: bool = False  # plan a decode step before the one ahead of it has sampled
    max_grants: int = 32  # that wait for prefill, unless there are many prefill pipelines
    max_passes: int = 16  # of a refused request, before room is kept for it
    headroom_tokens: int = 32  # reserved beyond a prompt
    tokens_between_points: int = 8192  # of the resume points that prefill sends within a prompt
    rewritten_tokens: int = 8  # at a prompt's end, that a chat's next turn may spell differently
    draft_tokens: int = 0  # the longest draft; 0 turns speculation off
    sampled_rows: int = 0  # drafts may fill a step up to this many rows of logits
    key_overlap: int = 0  # a block's KV depends on this many tokens after it, so its key in the cache covers them
    short_context: int = 0  # a sequence no longer than this takes LongRoPE's short frequencies
    short_rope_offset: int = 0  # the row at which those begin in the RoPE tables
    tiers: tuple[TierLimits, ...] = ()  # nearest first
    token_seconds: float = 1e-3  # a guess at what a prompt token takes to compute, until that has been measured

    @property
    def places_for_other_calls(self) -> int:
        """A batch leaves a little of everything, so that a chat that arrives beside it can start at once."""
        return self.max_running // 32

    @property
    def pages_for_other_calls(self) -> int:
        return self.pages // 32

    @property
    def chunk_bytes(self) -> int:
        return self.paging.chunk_bytes(self.chunk_tokens)

    def rope_offset(self, tokens: int) -> int:
        """For all the works of a sequence that begins its stay with that many tokens."""
        return self.short_rope_offset if tokens <= self.short_context else 0
