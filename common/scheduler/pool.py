"""The blocks of one pipeline, and its prefix cache.

    free --take--> held --release--> cached, if published --evicted by a take--> held
                    ^        `-----> free, otherwise
                    `--take, on a hit-- cached

A block that is still being written has one owner. Only full blocks are shared, and nobody writes to them.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain

from baton.common.messages import Blocks


class AuditError(Exception):
    """The books do not balance."""


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], page_size: int, blocks: int, salt: bytes = b"", overlap: int = 0
) -> None:
    """Grow `keys` to cover that many blocks.

    A key is the SHA-256 of the key before it, the block's tokens, and the `overlap` tokens after them.
    """
    for index in range(len(keys), blocks):
        previous = keys[-1] if keys else salt
        page = array("i", tokens[index * page_size : (index + 1) * page_size + overlap])
        keys.append(hashlib.sha256(previous + page.tobytes()).digest())


def digest_salt(cache_salt: str) -> bytes:
    """With another hash than the keys use, so that no client can choose a salt that equals some block's key."""
    return hashlib.blake2s(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(range(total - 1, -1, -1))  # a stack, so that a quiet server touches little memory
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._owned: dict[Hashable, list[int]] = {}
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def counts(self) -> Blocks:
        return Blocks(self.total, len(self._free), len(self._cached), len(self._holders))

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The published blocks of the longest known prefix."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def keys_of(self, blocks: Iterable[int]) -> list[bytes]:
        return [self._key_of[block] for block in blocks]

    def take(self, owner: Hashable, fresh: int, shared: Collection[int] = (), spare: int = 0) -> list[int] | None:
        """Give the owner `shared` and then `fresh` more blocks, leaving `spare` available, or give it nothing.

        Returns all its blocks, as a list that later takes extend.
        """
        revived = sum(block in self._cached for block in shared)
        if fresh + spare > len(self._free) + len(self._cached) - revived:
            return None
        blocks = self._owned.setdefault(owner, [])
        for block in shared:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        blocks += shared
        for _ in range(fresh):
            block = self._free.pop() if self._free else self._evict()
            self._holders[block] = 1
            blocks.append(block)
        return blocks

    def give_up(self, owner: Hashable, count: int) -> None:
        """Free the owner's last blocks, which nothing has written to."""
        for _ in range(count):
            block = self._owned[owner].pop()
            del self._holders[block]
            self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full, committed block to later requests. The first block with a key keeps it."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, owner: Hashable) -> None:
        """The one way out for a block that has been written. A repeat changes nothing."""
        # Last block first: a prefix then outlives its continuations in the cache.
        for block in reversed(self._owned.pop(owner, ())):
            if self._holders[block] > 1:
                self._holders[block] -= 1
                continue
            del self._holders[block]
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def flush(self) -> None:
        self._free += self._cached
        self._cached.clear()
        self._block_of.clear()
        self._key_of.clear()

    def audit(self, live: Iterable[list[int]]) -> None:
        """Recount from the block lists of the live owners, which the caller knows independently of the pool."""
        held = Counter(chain.from_iterable(live))
        free, cached = len(self._free), len(self._cached)
        if free + cached + len(held) != self.total:
            raise AuditError(f"{free} free + {cached} cached + {len(held)} held blocks are not {self.total}")
        if len({*self._free, *self._cached, *held}) != self.total:
            raise AuditError("a block is in two places at once")
        if dict(held) != self._holders:
            raise AuditError("the pool's holder counts differ from what live requests hold")
