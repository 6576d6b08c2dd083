"""The pages of one pipeline, and its prefix cache.

    free --take--> held --release--> cached, if published --evicted by a take--> held
                    ^        `-----> free, otherwise
                    `--hold, on a hit-- cached

Pages move in blocks. A block has as many pages as its group needs, and goes by the number of its first. A page has the
same number on every stage, so one set of books holds for them all.

A block that is still being written has one owner. Only full blocks are shared, and nobody writes to them.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from itertools import chain

from baton.common.messages import Blocks
from baton.common.scheduler.holdings import Holdings

_Key = tuple[int, bytes]  # a group, and the digest of a prefix


class AuditError(Exception):
    """The books do not balance."""


class BlockPool:
    def __init__(self, total: int, holdings: Holdings | None = None) -> None:
        self.total = total
        self.holdings = holdings  # hears of each key that comes or goes
        self._free = list(range(total - 1, -1, -1))  # a stack, so that a quiet server touches little memory
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cached_pages = 0
        self._reprieved: set[int] = set()  # each goes to the back of that queue once, instead of being evicted
        self._holders: dict[int, int] = {}
        self._held_pages = 0
        self._later_pages: dict[int, list[int]] = {}  # of each block that has more than one
        self._block_of: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}

    def counts(self) -> Blocks:
        """In pages."""
        return Blocks(self.total, len(self._free), self._cached_pages, self._held_pages)

    @property
    def available(self) -> int:
        return len(self._free) + self._cached_pages

    def available_beside(self, blocks: Iterable[int]) -> int:
        """What would be available if those were held."""
        return self.available - sum([self._size(block) for block in blocks if block in self._cached])

    def pages(self, blocks: list[int]) -> list[int]:
        later = self._later_pages
        return [page for block in blocks for page in (block, *later.get(block, ()))] if later else list(blocks)

    def _size(self, block: int) -> int:
        return 1 + len(self._later_pages.get(block, ()))

    # Holding

    def take(self, size: int, count: int) -> list[int]:
        """That many new blocks of `size` pages each, which must be available."""
        while len(self._free) < size * count:
            oldest = next(iter(self._cached))
            if oldest in self._reprieved:
                self._reprieved.remove(oldest)
                self._cached.move_to_end(oldest)
            else:
                self._evict(oldest)
        blocks = []
        for _ in range(count):
            block = self._free.pop()
            if size > 1:
                self._later_pages[block] = [self._free.pop() for _ in range(size - 1)]
            self._holders[block] = 1
            blocks.append(block)
        self._held_pages += size * count
        return blocks

    def hold(self, blocks: Collection[int], leaving: int = 0) -> bool:
        """Become one more holder of blocks that are held or cached, unless that would leave too few pages."""
        revived = sum([self._size(block) for block in blocks if block in self._cached])
        if self.available - revived < leaving:
            return False
        for block in blocks:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        self._cached_pages -= revived
        self._held_pages += revived
        return True

    def release(self, blocks: Iterable[int]) -> None:
        """The one way out for a held block. Of these, the cache will evict the first one first."""
        for block in blocks:
            if self._holders[block] > 1:
                self._holders[block] -= 1
                continue
            del self._holders[block]
            size = self._size(block)
            self._held_pages -= size
            if block in self._key_of:
                self._cached[block] = None
                self._cached_pages += size
            else:
                self._make_free(block)

    def _make_free(self, block: int) -> None:
        self._free += self._later_pages.pop(block, ())
        self._free.append(block)

    # The cache

    def find(self, group: int, key: bytes) -> int | None:
        return self._block_of.get((group, key))

    def match(self, group: int, keys: Iterable[bytes]) -> list[int]:
        """The published blocks of those keys, up to the first that is unknown."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get((group, key))) is None:
                break
            blocks.append(block)
        return blocks

    def keys_of(self, blocks: Iterable[int]) -> list[bytes]:
        return [self._key_of[block][1] for block in blocks]

    def publish(self, block: int, group: int, key: bytes) -> bool:
        """Offer a full, committed block to later requests. The first block with a key keeps it."""
        if (group, key) in self._block_of:
            return False
        self._block_of[group, key] = block
        self._key_of[block] = group, key
        if self.holdings:
            self.holdings.gain(group, key)
        return True

    def refresh(self, group: int, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (block := self.find(group, key)) is not None and block in self._cached:
                self._cached.move_to_end(block)

    def reprieve(self, group: int, keys: Iterable[bytes]) -> None:
        """Those blocks will last twice as long as others that are not used again."""
        self._reprieved.update([block for key in keys if (block := self._block_of.get((group, key))) is not None])

    def forget(self, group: int, key: bytes) -> None:
        """Evict that block now, unless it is held."""
        if (block := self.find(group, key)) is not None and block in self._cached:
            self._evict(block)

    def next_evicted(self, pages: int, held: Iterable[int]) -> list[_Key]:
        """What the cache would lose if those blocks were held, and then that many pages were taken."""
        lacking, spared, keys = pages - len(self._free), set(held), []
        first = (block for block in self._cached if block not in self._reprieved)
        last = (block for block in self._cached if block in self._reprieved)
        for block in chain(first, last):
            if lacking <= 0:
                break
            if block not in spared:
                keys.append(self._key_of[block])
                lacking -= self._size(block)
        return keys

    def _evict(self, block: int) -> None:
        del self._cached[block]
        self._unpublish(block)
        self._cached_pages -= self._size(block)
        self._make_free(block)

    def _unpublish(self, block: int) -> None:
        group, key = self._key_of.pop(block)
        del self._block_of[group, key]
        self._reprieved.discard(block)
        if self.holdings:
            self.holdings.lose(group, key)

    def flush(self) -> None:
        for block in list(self._cached):
            self._evict(block)
        for block in list(self._key_of):
            self._unpublish(block)

    def audit(self, live: Iterable[Iterable[int]]) -> None:
        """Recount from the blocks of the live sequences, which the caller knows independently of the pool."""
        holders = Counter(chain.from_iterable(live))
        free, cached, held = self._free, self.pages(list(self._cached)), self.pages(list(holders))
        if len(free) + len(cached) + len(held) != self.total:
            raise AuditError(f"{len(free)} free + {len(cached)} cached + {len(held)} held pages are not {self.total}")
        if len({*free, *cached, *held}) != self.total:
            raise AuditError("a page is in two places at once")
        if dict(holders) != self._holders or (len(cached), len(held)) != (self._cached_pages, self._held_pages):
            raise AuditError("the pool's counts differ from what live requests hold")
