"""How long a layer keeps what it knows of earlier tokens, and what that costs a request in pages.

This is all that a scheduler knows of a model. It is integers only, and the memory plan uses the same functions.

A request can go on from a position only if every group's state for it is there. That is a *resume point*. Where all
layers keep every token, each position is one.
"""

from bisect import bisect_right
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

_MOST_TOKENS = 1 << 30


class Keeps(IntEnum):
    EVERY_TOKEN = 0  # a row for each token
    WINDOW = 1  # the rows of the latest tokens
    SNAPSHOT = 2  # one state of a fixed size, which each token changes


@dataclass(frozen=True, order=True)
class Retention:
    keeps: Keeps = Keeps.EVERY_TOKEN
    window: int = 0  # the positions that a token sees, its own included


@dataclass(frozen=True)
class Group:
    """All the state that has one retention. A request has a block table for each group."""

    retention: Retention = Retention()
    pages: int = 1  # in each block, on every stage
    nbytes: int = 1  # of one token's rows, or of the snapshot, over the whole model

    @property
    def keeps(self) -> Keeps:
        return self.retention.keeps


@dataclass(frozen=True)
class Paging:
    page_size: int  # tokens in a block
    groups: tuple[Group, ...] = (Group(),)  # in the order of their retentions
    ahead_tokens: int = 0  # of one prompt, in all the steps that can be in flight
    context: int = _MOST_TOKENS

    @cached_property
    def keeps_every_token(self) -> bool:
        """Whether any layer does. Then that is group 0."""
        return self.groups[0].keeps is Keeps.EVERY_TOKEN

    @cached_property
    def has_points(self) -> bool:
        """Whether only some positions are resume points."""
        return self.groups[-1].keeps is not Keeps.EVERY_TOKEN

    @cached_property
    def has_snapshots(self) -> bool:
        return self.groups[-1].keeps is Keeps.SNAPSHOT

    @cached_property
    def row_pages(self) -> int:
        """What a request takes each time that it begins a block."""
        return sum(group.pages for group in self.groups if group.keeps is not Keeps.SNAPSHOT)

    @cached_property
    def snapshot_pages(self) -> int:
        return self.groups[-1].pages if self.has_snapshots else 0

    def blocks_for(self, tokens: int) -> int:
        return (tokens + self.page_size - 1) // self.page_size

    def first_block(self, group: Group, position: int) -> int:
        """The oldest of a group's blocks that the token at `position` reads."""
        if group.keeps is not Keeps.WINDOW:
            return 0
        return max(position + 1 - group.retention.window, 0) // self.page_size

    # Pages

    def window_blocks(self, group: Group) -> int:
        """The most that one token reads."""
        return self.blocks_for(group.retention.window - 1) + 1

    def own_blocks(self, group: Group, start: int, end: int, *, receives: bool) -> int:
        """What a request takes to get from `start` to `end`, besides the full blocks before `start`, which it shares.

        A window needs room for the chunks in flight or, if it `receives`, for the next resume point beside the last.
        """
        if group.keeps is Keeps.SNAPSHOT:
            return 1
        blocks = self.blocks_for(end) - start // self.page_size
        if group.keeps is Keeps.EVERY_TOKEN:
            return blocks
        window = self.window_blocks(group)
        return min(blocks, window + (window if receives else self.blocks_for(self.ahead_tokens) + 1))

    @cached_property
    def point_pages(self) -> int:
        """Of the windows and the snapshot of one resume point."""
        windows = [group for group in self.groups if group.keeps is Keeps.WINDOW]
        return sum(self.window_blocks(group) * group.pages for group in windows) + self.snapshot_pages

    def pages_for(self, tokens: int) -> int:
        """The most that a request of that length needs at one time, however it starts."""
        pages = 0
        for group in self.groups:
            own = max(self.own_blocks(group, 0, tokens, receives=receives) for receives in (False, True))
            if group.keeps is Keeps.WINDOW:  # it may start from a cached window
                own = min(own + self.window_blocks(group), self.blocks_for(tokens))
            elif group.keeps is Keeps.SNAPSHOT:  # or from a cached snapshot, which it copies
                own += 1
            pages += own * group.pages
        return pages

    def pages_while_generating(self, tokens: int) -> int:
        pages = 0
        for group in self.groups:
            edge = (tokens - 1) // self.page_size * self.page_size
            rows = self.blocks_for(tokens) - self.first_block(group, edge)
            pages += group.pages * (1 if group.keeps is Keeps.SNAPSHOT else rows)
        return pages

    def pool_pages(self, tokens: int) -> int:
        """The inverse of `pool_tokens`."""
        if self._is_uniform:
            return self.blocks_for(tokens) * self.groups[0].pages
        return self.pages_for(tokens)

    def pool_tokens(self, pages: int) -> int:
        """The tokens that a pool holds if the model has one retention, and otherwise its longest request."""
        if self._is_uniform:
            return pages // self.groups[0].pages * self.page_size
        most = _MOST_TOKENS if self.keeps_every_token else self.blocks_for(self.context) * self.page_size
        lengths = range(self.page_size, most + 1, self.page_size)
        return self.page_size * bisect_right(lengths, pages, key=self.pool_pages)

    @property
    def _is_uniform(self) -> bool:
        return len(self.groups) == 1 and not self.has_snapshots

    # Bytes on a link

    @cached_property
    def token_bytes(self) -> int:
        """Of a token in a chunk. It is never 0, since a loan's bytes also number its chunks."""
        return self.groups[0].nbytes if self.keeps_every_token else 1

    @cached_property
    def row_bytes(self) -> int:
        """Of a token's rows in all groups, which is what a prompt that is shorter than its windows sends."""
        return max(sum(group.nbytes for group in self.groups if group.keeps is not Keeps.SNAPSHOT), 1)

    def block_bytes(self, group: int) -> int:
        return self.groups[group].nbytes * (1 if self.groups[group].keeps is Keeps.SNAPSHOT else self.page_size)

    def batch_bytes(self, chunk_tokens: int) -> int:
        """The most that one call to a tier moves: about a chunk, and at least a block."""
        return max(chunk_tokens * self.row_bytes, *map(self.block_bytes, range(len(self.groups))))

    def chunk_bytes(self, tokens: int) -> int:
        """With the rows of its windows, which a short prompt sends as it goes."""
        return min(tokens * self.row_bytes, tokens * self.token_bytes + self.largest_point)

    def point_rows(self, group: Group, last: int, point: int) -> tuple[int, int]:
        """The rows of a window that a receiver lacks for one resume point, if it has the `last`."""
        return max(last, self.first_block(group, point) * self.page_size), point

    def point_bytes(self, last: int, point: int) -> int:
        nbytes = 0
        for group in self.groups:
            if group.keeps is Keeps.SNAPSHOT:
                nbytes += group.nbytes
            elif group.keeps is Keeps.WINDOW:
                start, end = self.point_rows(group, last, point)
                nbytes += (end - start) * group.nbytes
        return max(nbytes, 1)

    @cached_property
    def largest_point(self) -> int:
        """In bytes."""
        rows = [self.window_blocks(each) * self.page_size if each.keeps is Keeps.WINDOW else 1 for each in self.groups]
        kept = [(group, count) for group, count in zip(self.groups, rows, strict=True) if group.keeps]
        return sum(group.nbytes * count for group, count in kept)

    def points_are_free(self, last: int, end: int) -> bool:
        """Whether resume points between these two would send nothing that the one at `end` would not."""
        starts = [self.first_block(group, end) * self.page_size for group in self.groups]
        return not self.has_snapshots and max(starts) <= last
