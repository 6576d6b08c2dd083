"""One tensor on disk, and the reading of its bytes against their digests. `grid.py` says what each digest covers."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton.common.checkpoints.grid import WAYS, Grid
from baton.common.errors import UserError

Bytes = NDArray[np.uint8]

_DIGEST_BYTES = 8
_NOT_FINITE = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80), "F8_E4M3": ("u1", 0x7F)}
"""The bits that are all set in a NaN or an infinity."""
_CURE = "put the original file back, or roll out the new one"


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    digests: bytes | None = field(default=None, repr=False)  # of its spans, in order, once the checkpoint is pinned
    tile_digests: bytes | None = field(default=None, repr=False)  # likewise, band after band
    held: Path | None = None  # where the file can still be read after `path` has been deleted or replaced
    transposed_from: int | None = None  # if set, its rows are columns of a matrix in its bytes, from this column on
    is_finite: bool | None = None  # known only if it was screened for NaN and infinity as it was pinned

    @property
    def grid(self) -> Grid:
        """A vector or a scalar is read as one column, and a stack of matrices as one tall matrix."""
        if self.transposed_from is not None:
            rows = self.shape[1]
        else:
            rows = math.prod(self.shape[:-1] if len(self.shape) > 1 else self.shape)
        return Grid(rows, self.nbytes // rows) if self.nbytes else Grid(0, 1)

    def with_digests(self, *, screens: bool = False) -> Self:
        grid = self.grid
        band_bytes, span_bytes = grid.band_bytes, grid.span_bytes
        buffer = np.empty(min(band_bytes, self.nbytes), np.uint8)
        of_spans, of_tiles = bytearray(), bytearray()
        is_finite = True if screens else None
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for first in range(0, self.nbytes, band_bytes):
                band = buffer[: self.nbytes - first]
                file.readinto(band.data)
                for start in range(0, len(band), span_bytes):
                    of_spans += xxhash.xxh3_64_digest(band[start : start + span_bytes].data)
                if grid.tile_bytes:
                    for tile in _as_tiles(band, grid):
                        of_tiles += xxhash.xxh3_64_digest(np.ascontiguousarray(tile).data)
                is_finite = is_finite and _is_finite(band, self.dtype)
        return replace(self, digests=bytes(of_spans), tile_digests=bytes(of_tiles), is_finite=is_finite)

    def content(self) -> bytes:
        buffer = bytearray(self.nbytes)
        self.read_into(memoryview(buffer), 0)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill `buffer` with its bytes from `start` on. Raises UserError if they differ from their digests."""
        self._read(partial(self._read_spans, buffer.cast("B"), start))

    def read_tiles_into(self, buffer: Bytes, band: int, tiles: range) -> None:
        """Likewise, with these tiles of a band. `buffer` is [tiles, the band's rows, the bytes in a tile's row]."""
        self._read(partial(self._read_tiles, buffer, band, tiles))

    def _read(self, is_read_intact: Callable[[BufferedReader], bool]) -> None:
        try:
            _read_from(self.path, is_read_intact)
        except UserError:
            if self.held:
                with suppress(UserError):
                    return _read_from(self.held, is_read_intact)
            raise

    def _read_spans(self, buffer: memoryview, start: int, file: BufferedReader) -> bool:
        span_bytes, end = self.grid.span_bytes, start + len(buffer)
        aligned = start - start % span_bytes
        file.seek(self.offset + aligned)
        for first in range(aligned, end, span_bytes):
            last = min(first + span_bytes, self.nbytes)
            # A digest covers a whole span, so one that is wanted only in part is read aside.
            whole = start <= first and last <= end
            span = buffer[first - start : last - start] if whole else memoryview(bytearray(last - first))
            if file.readinto(span) < len(span) or not _matches(self.digests, first // span_bytes, span):
                return False
            if not whole:
                low, high = max(start, first), min(end, last)
                buffer[low - start : high - start] = span[low - first : high - first]
        return True

    def _read_tiles(self, buffer: Bytes, band: int, tiles: range, file: BufferedReader) -> bool:
        """A tile's rows may be a few hundred bytes each, too short for a read of their own. So its band is mapped."""
        grid = self.grid
        start, nbytes = self.offset + band * grid.band_bytes, buffer.shape[1] * grid.row_bytes
        lead = start % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(file.fileno(), lead + nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ, offset=start - lead)
        except ValueError:  # the file is shorter than it was
            return False
        with pages:
            pages.madvise(mmap.MADV_WILLNEED)  # one request to a cold disk, and not one for each fault
            buffer[:] = _as_tiles(np.frombuffer(pages, np.uint8, offset=lead), grid)[tiles.start : tiles.stop]
        numbered = enumerate(buffer, band * WAYS + tiles.start)
        return all(_matches(self.tile_digests, number, tile.data) for number, tile in numbered)


def _read_from(path: Path, is_read_intact: Callable[[BufferedReader], bool]) -> None:
    try:
        with path.open("rb") as file:
            if not is_read_intact(file):
                raise UserError(f"{path} differs from the file that the router read at its start; {_CURE}.")
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}); {_CURE}.") from None


def _is_finite(band: Bytes, dtype: str) -> bool:
    """Overwrites the band."""
    if dtype not in _NOT_FINITE:
        return True
    word, bits = _NOT_FINITE[dtype]
    numbers = band.view(word)
    numbers &= bits
    return bool(numbers.max() != bits)


def _as_tiles(band: Bytes, grid: Grid) -> Bytes:
    return band.reshape(-1, WAYS, grid.tile_bytes).swapaxes(0, 1)


def _matches(digests: bytes | None, number: int, content: memoryview) -> bool:
    return digests is None or digests.startswith(xxhash.xxh3_64_digest(content), number * _DIGEST_BYTES)
