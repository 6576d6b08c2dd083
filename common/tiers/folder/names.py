"""Where entries lie in the folder, and how Baton knows its own files.

    DIR/baton-kv/<cache key>/<part>/<block's key>.<group>.<seal>.kv

A *part* is the layers and heads of the shard that wrote the file. There is no index, so hosts have nothing to agree on,
and any file may vanish at any time.

The *seal* is a digest of the rest of the path. So a file that Baton did not write never passes for one of its own,
whatever it holds, even if it is a renamed copy.
"""

import os
import re
from typing import NamedTuple, Self

import xxhash

ROOT = "baton-kv"
ENTRY, UNFINISHED = "kv", "tmp"


class Part(NamedTuple):
    layers: tuple[int, int]
    heads: tuple[int, int]  # of the queries

    @property
    def name(self) -> str:
        return "layers{}-{}.heads{}-{}".format(*self.layers, *self.heads)

    @classmethod
    def named(cls, name: str) -> Self | None:
        if match := re.fullmatch(r"layers([0-9]+)-([0-9]+)\.heads([0-9]+)-([0-9]+)", name):
            return cls((int(match[1]), int(match[2])), (int(match[3]), int(match[4])))
        return None


def entry_path(cache_key: str, part: Part, group: int, key: bytes) -> str:
    """Like all paths here, from the root."""
    return _sealed(f"{cache_key}/{part.name}/{key.hex()}.{group}", ENTRY)


def unfinished_path(entry: str) -> str:
    """Another one each time, since several writers may have the same entry."""
    return _sealed(f"{os.path.dirname(entry)}/{os.urandom(16).hex()}", UNFINISHED)


def is_batons(path: str) -> bool:
    stem = path.rsplit(".", 2)[0]
    return path in (_sealed(stem, ENTRY), _sealed(stem, UNFINISHED))


def _sealed(stem: str, suffix: str) -> str:
    return f"{stem}.{xxhash.xxh3_64_hexdigest(os.fsencode(stem))}.{suffix}"
