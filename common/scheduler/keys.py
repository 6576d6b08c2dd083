"""The keys of the prefix cache, and the shorter names by which routers know some of them.

A key stands for a block and all before it. The *landmarks* are the blocks at which routers compare prompts: each of the
first sixteen, then eight for every doubling, and at the sparsest one in 256 tokens. So a router misjudges a prefix by
at most an eighth or 256 tokens, and keeps a sixteenth as many names as there are blocks.
"""

import hashlib
from array import array
from collections.abc import Sequence

NAME_BYTES = 8
_MOST_TOKENS_APART = 256
_PLAIN, _LANDMARK = b"\0", b"\1"


def digest_salt(cache_salt: str) -> bytes:
    """With another hash than the keys use, so that no client can choose a salt that equals some block's key."""
    return hashlib.blake2s(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""


def first_link(cache_salt: bytes, *, has_short_rope: bool) -> bytes:
    """What a prompt's first key follows."""
    return cache_salt + b"short" if has_short_rope else cache_salt


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], page_size: int, blocks: int, salt: bytes = b"", overlap: int = 0
) -> None:
    """Grow `keys` to cover that many blocks.

    A key is the SHA-256 of the key before it, the block's tokens, and the `overlap` tokens after them. Its last byte
    gives way to whether it is a landmark, so that whatever holds it can tell.
    """
    first = len(keys)
    if first >= blocks:
        return
    ids = array("i", tokens[first * page_size : blocks * page_size + overlap])
    data, stride, length = ids.tobytes(), page_size * ids.itemsize, (page_size + overlap) * ids.itemsize
    key = keys[-1] if keys else salt
    landmark = next_landmark(first, page_size)
    for edge, at in enumerate(range(0, (blocks - first) * stride, stride), first + 1):
        mark = _PLAIN
        if edge == landmark:
            mark, landmark = _LANDMARK, next_landmark(edge, page_size)
        key = hashlib.sha256(key + data[at : at + length]).digest()[:-1] + mark
        keys.append(key)


def next_landmark(edge: int, page_size: int) -> int:
    """The first after that edge. Both count the blocks before them."""
    apart = min(1 << max(edge.bit_length() - 4, 0), 1 << (_MOST_TOKENS_APART // page_size).bit_length() - 1)
    return (edge // apart + 1) * apart


def is_landmark(key: bytes) -> bool:
    return key.endswith(_LANDMARK)


def rows_name(key: bytes) -> bytes:
    """For the rows of every token up to that block."""
    return key[:NAME_BYTES]


def point_name(key: bytes) -> bytes:
    """For the resume point at that block's end."""
    return key[NAME_BYTES : 2 * NAME_BYTES]
