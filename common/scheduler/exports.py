"""A pipeline of either role as the source of a fetch: it sends what it has cached of a prompt, and computes nothing.

The receiver is the request's decode pipeline, which takes the chunks as it takes prefill's. An export needs no running
place, and never waits for memory: it sends nothing instead. So decode pipelines may fetch from each other although each
holds the blocks of its own request.
"""

from dataclasses import dataclass

from baton.common import messages as m
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.sequence import Sequence
from baton.common.scheduler.tables import Tables
from baton.common.tokens import Tokens


@dataclass(slots=True, eq=False, kw_only=True)
class Export(Sequence):
    to: m.Layout
    first_row: int  # that the receiver lacks
    last_point: int  # that the receiver has

    @staticmethod
    def of(read: m.Read, tables: Tables, limits: Limits) -> "Export":
        return Export(
            request=read.request,
            attempt=read.attempt,
            call=read.call or m.Call(read.request),
            tokens=Tokens.copy_of(read.tokens, len(read.tokens)),
            top_logprobs=None,
            max_cached=len(read.tokens),
            isolated=False,
            rope_offset=limits.rope_offset(len(read.tokens)),
            tables=tables,
            to=read.to,
            first_row=read.start,
            last_point=read.start - read.replay,
        )

    def end_at(self, position: int, page_size: int) -> None:
        """From now on its prompt ends there."""
        self.prompt_end = position
        del self.block_keys[position // page_size :]
