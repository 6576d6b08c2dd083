"""A sequence's block tables, one for each group, with a class for each retention.

    every token   all its blocks, from position 0 on
    window        a run of blocks that slides: one that has left the window is exchanged for one at the front
    snapshot      one block, which steps change in place

A sequence takes all that its prompt needs at once, so no prompt waits for memory halfway. A window can keep that rule
because it offers its blocks to the cache only as it lets them go, or once its prompt is read. Until then nobody else
holds them, so each exchange finds the pages that it has just freed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton.common.messages import Copy, Entry, Extent
from baton.common.retention import Keeps, Paging
from baton.common.scheduler.pool import BlockPool

Keys = Sequence[bytes]
Has = Callable[[int, int], bool]
"""Whether a prompt's block is to be had, by its group and its number."""

_NO_LIMIT = 1 << 31


class Source(NamedTuple):
    """What a new sequence takes over in one group."""

    shared: list[int]  # full blocks, which end where its own begin
    copied: int | None = None  # a block that it must change, so its first own block starts as a copy


@dataclass(frozen=True, slots=True)
class Start:
    """Where a sequence begins."""

    stored: int  # the rows of every token before this position exist
    resume: int  # a resume point, at `stored` or before it
    sources: list[Source]  # for each group

    @property
    def copied(self) -> list[int]:
        return [source.copied for source in self.sources if source.copied is not None]

    @property
    def blocks(self) -> list[int]:
        """All that it takes over."""
        return [block for source in self.sources for block in source.shared] + self.copied


class Table:
    """Keeps every token. The other two retentions are written as what they do differently."""

    def __init__(self, pool: BlockPool, paging: Paging, index: int) -> None:
        self.blocks: list[int] = []
        self.first = 0  # the number of blocks[0]
        self.index, self.group = index, paging.groups[index]
        self._pool, self._paging = pool, paging
        self._offered = 0  # the blocks before this number have been offered to the cache

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def held(self) -> list[int]:
        return self.blocks

    def first_at(self, edge: int) -> int:
        """The first of the blocks that make a block edge a resume point. The last is the one before the edge."""
        return self._paging.first_block(self.group, edge * self._paging.page_size)

    def last_resume(self, has: Has, edge: int) -> int:
        """The last block edge up to `edge` for which this group's state is to be had. The rows before that are."""
        return edge

    def from_cache(self, keys: Keys, edge: int) -> Source:
        return Source(self._pool.match(self.index, keys[self.first_at(edge) : edge]))

    def for_fork(self, position: int) -> Source:
        """Both sequences will write to the rest of the last block, so they cannot share it."""
        full, rest = divmod(position, self._paging.page_size)
        first = self._paging.first_block(self.group, position)
        shared = self.blocks[first - self.first : full - self.first]
        return Source(shared, self.blocks[full - self.first] if rest else None)

    def open(self, source: Source, start: int, own: int) -> None:
        self._offered = start // self._paging.page_size
        self.first = self._offered - len(source.shared)
        self.blocks = [*source.shared, *self._pool.take(self.group.pages, own)]

    def missing(self, end: int) -> int:
        """The blocks that it lacks for the tokens before `end`."""
        return max(self._paging.blocks_for(end) - self.end, 0)

    def grow(self, blocks: int) -> None:
        self.blocks += self._pool.take(self.group.pages, blocks)

    def shrink(self, blocks: int) -> None:
        """Nothing has written to them."""
        self._pool.release([self.blocks.pop() for _ in range(blocks)])

    def extent(self, start: int, end: int) -> Extent:
        first, last = start // self._paging.page_size, self._paging.blocks_for(end)
        assert self.first <= first <= last <= self.end, "a step names only blocks that its sequence holds"
        return Extent(self.index, start, end, self._pool.pages(self.blocks[first - self.first : last - self.first]))

    def offer(self, position: int, keys: Keys) -> None:
        """Offer the cache the full blocks before `position`."""
        full = min(position // self._paging.page_size, self.end)
        for number in range(max(self._offered, self.first), full):
            self._pool.publish(self.blocks[number - self.first], self.index, keys[number])
        self._offered = max(self._offered, full)

    def refresh(self, point: int, keys: Keys) -> None:
        """Count what the cache has for a resume point as just used, so that it lasts as long as the rows."""


class WindowTable(Table):
    def __init__(self, pool: BlockPool, paging: Paging, index: int) -> None:
        super().__init__(pool, paging, index)
        self._left_behind: list[tuple[int | None, int]] = []  # each with its number, if it is full

    def held(self) -> list[int]:
        return [block for _, block in self._left_behind] + self.blocks

    def last_resume(self, has: Has, edge: int) -> int:
        number = edge - 1
        while number >= self.first_at(edge):
            if not has(self.index, number):
                edge = number
            number -= 1
        return edge

    def leap(self, last: int, point: int, reserved: int) -> None:
        """Make room for the rows of the next resume point. Those of the `last` stay until that one has committed."""
        page, first = self._paging.page_size, self._paging.first_block(self.group, point)
        if first * page > last:
            self._leave(last // page)
            if last % page:
                self._left_behind.append((None, self.blocks.pop(0)))
            self.first = first
            # The room for a second window may now reach beyond the `reserved` tokens, where nothing would use it.
            self.shrink(max(self.end - self._paging.blocks_for(reserved), 0))

    def slide(self, position: int, reserved: int, keys: Keys, wanted: Sequence[int] | None) -> bool:
        """Exchange the blocks that no token from `position` on reads, as far as there are `reserved` tokens ahead.

        It keeps the window of the last block edge, where the next turn will resume if the answer ends in this block.
        The cache gets only those that a `wanted` resume point reads, or with None all. A long prompt would otherwise
        flush it. Returns whether any block has left.
        """
        self._leave(self.first_at(position // self._paging.page_size))
        if not self._left_behind:
            return False
        left, self._left_behind = self._left_behind, []
        for number, block in left:
            if number is not None and number < len(keys) and self._is_wanted(number, wanted):
                self._pool.publish(block, self.index, keys[number])
        self._pool.release([block for _, block in left])
        self.grow(min(len(left), self.missing(reserved), self._pool.available // self.group.pages))
        return True

    def refresh(self, point: int, keys: Keys) -> None:
        edge = point // self._paging.page_size
        self._pool.refresh(self.index, keys[self.first_at(edge) : edge])

    def _leave(self, first: int) -> None:
        if (count := first - self.first) > 0:
            self._left_behind += enumerate(self.blocks[:count], self.first)
            self.first, self.blocks = first, self.blocks[count:]

    def _is_wanted(self, number: int, points: Sequence[int] | None) -> bool:
        edges = (point // self._paging.page_size for point in points or ())
        return points is None or any(self.first_at(edge) <= number < edge for edge in edges)


class SnapshotTable(Table):
    """After a work, its block can go on from the work's end, or from before any of its tentative tokens.

    Those are the token that it samples from, and its draft. A copy of the block can do the same.
    """

    def first_at(self, edge: int) -> int:
        return edge - 1

    def last_resume(self, has: Has, edge: int) -> int:
        while edge and not has(self.index, edge - 1):
            edge -= 1
        return edge

    def from_cache(self, keys: Keys, edge: int) -> Source:
        return Source([], self._pool.find(self.index, keys[edge - 1]) if edge else None)

    def for_fork(self, position: int) -> Source:
        return Source([], self.blocks[0] if position else None)

    def open(self, source: Source, start: int, own: int) -> None:
        self.grow(own)

    def missing(self, end: int) -> int:
        return 0

    def extent(self, start: int, end: int) -> Extent:
        return Extent(self.index, start, end, self._pool.pages(self.blocks))

    def offer(self, position: int, keys: Keys) -> None:
        """Only copies of it go to the cache."""

    def refresh(self, point: int, keys: Keys) -> None:
        edge = point // self._paging.page_size
        self._pool.refresh(self.index, keys[edge - 1 : edge])


_TABLES = {Keeps.EVERY_TOKEN: Table, Keeps.WINDOW: WindowTable, Keeps.SNAPSHOT: SnapshotTable}


class Tables:
    """All of one sequence's blocks. They are empty until `open`."""

    def __init__(self, pool: BlockPool, paging: Paging) -> None:
        self._pool, self._paging = pool, paging
        self._all = [_TABLES[group.keeps](pool, paging, index) for index, group in enumerate(paging.groups)]
        self._rows = [table for table in self._all if not isinstance(table, SnapshotTable)]
        self._windows = [table for table in self._all if isinstance(table, WindowTable)]
        self.every_token = self._all[0] if paging.keeps_every_token else None
        self._snapshot = self._all[-1] if paging.has_snapshots else None
        self._in_copies: list[int] = []  # read or written by a copy in flight, and in no table
        self._reserved = 0  # tokens
        self._on_stages = 0  # the tokens whose blocks the stages have been sent

    def held(self) -> Iterator[int]:
        yield from self._in_copies
        for table in self._all:
            yield from table.held()

    # Where to start

    def last_resume_point(self, keys: Keys) -> Start:
        """The most that the cache has of a prompt, whose full blocks have those keys."""
        rows = self._pool.match(0, keys) if self.every_token else []
        edge = len(rows if self.every_token else keys)
        edge = self._last_edge(lambda group, number: self._pool.find(group, keys[number]) is not None, edge)
        sources = [Source(rows) if table is self.every_token else table.from_cache(keys, edge) for table in self._all]
        return Start(max(len(rows), edge) * self._paging.page_size, edge * self._paging.page_size, sources)

    def last_resume_among(self, has: Has, start: Start, blocks: int) -> int:
        """The last resume point in a prompt's first blocks, if there were more to be had than the cache's `start`."""
        edge = blocks
        if self.every_token:
            beyond = range(start.stored // self._paging.page_size, blocks)
            edge = next((number for number in beyond if not has(0, number)), blocks)
        return self._last_edge(has, edge) * self._paging.page_size

    def _last_edge(self, has: Has, edge: int) -> int:
        while (lower := min(table.last_resume(has, edge) for table in self._all)) < edge:
            edge = lower
        return edge

    def entries_at(self, point: int, keys: Keys) -> list[Entry]:
        """All that the cache must have for that resume point."""
        edge = point // self._paging.page_size
        return [(table.index, key) for table in self._all for key in keys[table.first_at(edge) : edge]]

    def fork(self, position: int) -> Start:
        """For another sequence with the same tokens, at a position that is a resume point of this one."""
        return Start(position, position, [table.for_fork(position) for table in self._all])

    # Taking and releasing

    def pages_to_open(self, start: Start, tokens: int, *, receives: bool) -> int:
        own = self._own_blocks(start, tokens, receives)
        return sum(count * table.group.pages for table, count in zip(self._all, own, strict=True))

    def open(self, start: Start, tokens: int, *, receives: bool, spare: int = 0) -> bool:
        """Take the blocks for that many tokens and leave `spare` pages, or take nothing."""
        if not self._pool.hold(start.blocks, leaving=self.pages_to_open(start, tokens, receives=receives) + spare):
            return False
        own = self._own_blocks(start, tokens, receives)
        for table, source, count in zip(self._all, start.sources, own, strict=True):
            table.open(source, self._begins(table, start), count)
        self._in_copies += start.copied
        self._reserved = tokens
        return True

    def _own_blocks(self, start: Start, tokens: int, receives: bool) -> list[int]:
        return [
            self._paging.own_blocks(table.group, self._begins(table, start), tokens, receives=receives)
            for table in self._all
        ]

    def _begins(self, table: Table, start: Start) -> int:
        return start.stored if table is self.every_token else start.resume

    @property
    def reach(self) -> int:
        """The tokens before this position have blocks."""
        ends = [table.end * self._paging.page_size for table in self._rows]
        return min(ends, default=_NO_LIMIT)

    @property
    def rows_reach(self) -> int:
        """The same, in the group of every token alone."""
        return self.every_token.end * self._paging.page_size if self.every_token else _NO_LIMIT

    def pages_to_grow(self, end: int) -> int:
        return sum([table.missing(end) * table.group.pages for table in self._rows])

    def grow(self, end: int, spare: int = 0) -> bool:
        """Take the blocks that the tokens before `end` lack and leave `spare` pages, or take nothing."""
        if self.pages_to_grow(end) + spare > self._pool.available:
            return False
        for table in self._rows:
            table.grow(table.missing(end))
        return True

    def slide(self, position: int, keys: Keys, points: Sequence[int]) -> bool:
        """Release what has left the windows. Returns whether anything has.

        Steps return in order, and those in flight start at `position` or later. So none of them reads such a block.
        """
        wanted = points if self.every_token else None  # windows alone have nothing more valuable to push out
        return any([table.slide(position, self._reserved, keys, wanted) for table in self._windows])  # noqa: C419

    def offer_windows(self, position: int, keys: Keys) -> None:
        for table in self._windows:
            table.offer(position, keys)

    def release(self, keys: Keys, points: Sequence[int]) -> None:
        """Everything. A repeat changes nothing."""
        for table in reversed(self._all):
            for point in points:
                table.refresh(point, keys)
        # Last block first: a prefix then outlives its continuations in the cache.
        self._pool.release(reversed(list(self.held())))
        self._all = self._rows = []
        self._in_copies = []

    # For steps

    def for_stages(self, end: int) -> tuple[Extent, ...]:
        """The blocks before position `end` that the stages have not been sent. They now count as sent."""
        sent, page = self._on_stages, self._paging.page_size
        if end <= sent:
            return ()
        self._on_stages = self._paging.blocks_for(end) * page
        tables = self._rows if sent and self._rows else self._all
        return tuple([table.extent(max(sent, table.first * page), self._on_stages) for table in tables])

    def chunk(self, start: int, end: int) -> tuple[Extent, ...]:
        return (self.every_token.extent(start, end),) if self.every_token else ()

    def point(self, last: int, point: int) -> tuple[Extent, ...]:
        """What a resume point adds to the chunks before it, for a pipeline that has the `last` one."""
        others = [table for table in self._all if table is not self.every_token]
        return tuple([table.extent(*self._paging.point_rows(table.group, last, point)) for table in others])

    def make_room_for_point(self, last: int, point: int) -> None:
        for table in self._windows:
            table.leap(last, point, self._reserved)

    # Copies. Each holds one end of itself in `_in_copies`, until `end_copy`.

    def starting_copy(self, start: Start) -> tuple[Copy, list[int]] | None:
        pairs = [
            (source.copied, table.blocks[len(source.shared)])
            for table, source in zip(self._all, start.sources, strict=True)
            if source.copied is not None
        ]
        sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
        return (Copy(self._pool.pages(sources), self._pool.pages(targets)), sources) if pairs else None

    def snapshot_copy(self, spare: int) -> tuple[Copy, list[int]] | None:
        """For the cache, which does without it if the pool would have fewer than `spare` pages left."""
        if not self._snapshot or self._snapshot.group.pages + spare > self._pool.available:
            return None
        targets = self._pool.take(self._snapshot.group.pages, 1)
        self._in_copies += targets
        return Copy(self._pool.pages(self._snapshot.blocks), self._pool.pages(targets)), targets

    def end_copy(self, blocks: list[int]) -> None:
        for block in blocks:
            self._in_copies.remove(block)
        self._pool.release(blocks)
