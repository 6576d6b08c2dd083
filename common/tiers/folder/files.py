"""Finds, reads and writes one shard's entries, with calls that wait for the disk. Only a child process runs this."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile

import msgspec

from baton.common.tiers.folder.entry import DamagedError, Sections, Stamp, encode_header, open_entry
from baton.common.tiers.folder.names import ROOT, Part, entry_path, unfinished_path
from baton.common.tiers.folder.space import Space, check_private, make_private_folders, on_disk

CLOCK_SKEW_SECONDS = 60.0
"""How far another server's clock may be ahead without bringing back what a flush has hidden."""

WARY_SECONDS = 600.0
"""Damage seldom comes alone. For this long after it, `find` reads whole files, so that all are written again."""


class Folder(msgspec.Struct, frozen=True):
    """One shard's use of it."""

    path: str
    size: int | None  # in bytes; None is the default
    part: Part
    sections: list[list[tuple[str, int, int]]]  # for each group: name, layer and bytes, in the order of a row

    def row_bytes(self, group: int) -> int:
        return sum(nbytes for _, _, nbytes in self.sections[group])


class View(msgspec.Struct, frozen=True):
    """Which entries a server may take."""

    cache_key: str
    flush: float = 0.0  # the time of its last one

    def takes(self, stamp: Stamp) -> bool:
        return stamp.flush >= self.flush or stamp.written > self.flush + CLOCK_SKEW_SECONDS


class Files:
    def __init__(self, folder: Folder, progress: Callable[[], None] = lambda: None) -> None:
        """`progress` is called for each file."""
        self._folder = folder
        self._root = os.path.join(folder.path, ROOT)
        self._progress = progress
        self._space = Space(self._root, folder.size, progress)
        self._wary_until = 0.0

    def prepare(self) -> None:
        """Make the folder, or trim it to a size that is smaller than last time."""
        with self._space.reserved(0):
            pass

    # Taking

    def find(self, view: View, entries: list[tuple[int, bytes]], scratch: memoryview) -> list[bool]:
        """Those that it has count as used, the last one latest."""
        parts, found = self._parts(view), []
        for group, key in entries:
            is_wary = time.monotonic() < self._wary_until
            paths = self._take(view, parts, group, key, scratch if is_wary else None)
            for path in paths:
                _touch(f"{self._root}/{path}")
            found.append(bool(paths))
        return found

    def read(self, view: View, group: int, keys: list[bytes], rows: memoryview) -> int:
        """How many of the leading blocks are now in `rows`."""
        parts, row_bytes = self._parts(view), self._folder.row_bytes(group)
        for index, key in enumerate(keys):
            if not self._take(view, parts, group, key, rows[index * row_bytes :]):
                return index
        return len(keys)

    def _parts(self, view: View) -> list[Part]:
        """Those that may have some of this shard's layers, with its own first."""
        own = self._folder.part
        try:
            check_private(self._root)
            parts = filter(None, map(Part.named, os.listdir(f"{self._root}/{view.cache_key}")))
        except FileNotFoundError:
            return []
        return sorted((part for part in parts if part.heads == own.heads), key=lambda part: (part != own, part))

    def _take(self, view: View, parts: list[Part], group: int, key: bytes, row: memoryview | None) -> list[str]:
        """The files that have all the shard's sections of a block, or none. With `row`, they are read and checked."""
        self._progress()
        left, offset, paths = self._folder.sections[group], 0, []
        while left:
            for part in parts:
                sections = _leading(left, part)
                end = offset + sum(nbytes for _, nbytes in sections)
                path = entry_path(view.cache_key, part, group, key)
                if sections and self._is_good(view, path, sections, None if row is None else row[offset:end]):
                    break
            else:
                return []
            paths.append(path)
            left, offset = left[len(sections) :], end
        return paths

    def _is_good(self, view: View, path: str, sections: Sections, into: memoryview | None) -> bool:
        """A bad file is left for a write to replace, since a good one may have taken its name by now."""
        try:
            with open_entry(self._root, path) as file:
                if not view.takes(file.stamp):
                    return False
                if into is not None:
                    file.read_into(sections, into)
                return True
        except FileNotFoundError:
            return False
        except (DamagedError, OSError):
            self._wary_until = time.monotonic() + WARY_SECONDS
            return False

    # Giving

    def write(self, view: View, written: float, group: int, keys: list[bytes], rows: memoryview) -> None:
        """They count as used, the last one latest. Raises OSError."""
        row_bytes, stamp = self._folder.row_bytes(group), Stamp(view.flush, written)
        sections = [(name, nbytes) for name, _, nbytes in self._folder.sections[group]]
        files = []
        for index, key in enumerate(keys):
            path = entry_path(view.cache_key, self._folder.part, group, key)
            row = rows[index * row_bytes : (index + 1) * row_bytes]
            files.append((path, encode_header(path, stamp, sections, row), row))
        with self._space.reserved(sum(on_disk(len(header) + row_bytes) for _, header, _ in files)):
            for file in files:
                try:
                    self._put(*file)
                except FileNotFoundError:  # its folder is new, or a sweep or a user has just deleted it
                    make_private_folders(f"{self._root}/{view.cache_key}/{self._folder.part.name}")
                    self._put(*file)
                self._progress()

    def _put(self, path: str, header: bytes, row: memoryview) -> None:
        unfinished = f"{self._root}/{unfinished_path(path)}"
        try:
            with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(header)
                file.write(row)
            _touch(unfinished)
            os.rename(unfinished, f"{self._root}/{path}")
        except OSError:
            with suppress(OSError):
                os.unlink(unfinished)
            raise


def _leading(sections: list[tuple[str, int, int]], part: Part) -> Sections:
    """Those at the front that a part has."""
    low, high = part.layers
    return [(name, nbytes) for name, _, nbytes in takewhile(lambda section: low <= section[1] < high, sections)]


def _touch(path: str) -> None:
    """The file system's own clock is too coarse to keep a prompt's blocks in order."""
    now = time.time_ns()
    with suppress(OSError):  # a read-only folder still serves
        os.utime(path, ns=(now, now), follow_symlinks=False)
