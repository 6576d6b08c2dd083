"""Where a stored tensor is cut for its digests.

A byte can be checked only with all that shares its digest. So each has two: that of its *span*, a run of whole rows,
and that of its *tile*, one eighth of the columns of eight spans. A rank that holds some rows reads their spans, and one
that holds some columns reads their tiles. At TP 2, 4 or 8 the cuts usually coincide, and it reads nothing else.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

DIGEST_SPAN = 512 << 10  # the most bytes in a span, unless one row has more
WAYS = 8
_LEAST_SPAN = 1024  # a checkpoint may have a hundred thousand small tensors
_WIDEST_ELEMENT = 8


@dataclass(frozen=True)
class Grid:
    rows: int
    row_bytes: int

    @property
    def span_rows(self) -> int:
        rows = math.ceil(self.rows / WAYS)
        while rows > 1 and rows * self.row_bytes > DIGEST_SPAN:
            rows = math.ceil(rows / 2)
        return max(rows, _LEAST_SPAN // self.row_bytes, 1)

    @property
    def span_bytes(self) -> int:
        return self.span_rows * self.row_bytes

    @property
    def band_rows(self) -> int:
        """A band is as high as a tile, and has all the columns."""
        return WAYS * self.span_rows

    @property
    def band_bytes(self) -> int:
        return WAYS * self.span_bytes

    @property
    def tile_bytes(self) -> int:
        """In each row of a tile. 0: the tensor has no tiles."""
        if self.row_bytes % (WAYS * _WIDEST_ELEMENT) or self.rows * self.row_bytes < WAYS * _LEAST_SPAN:
            return 0
        return self.row_bytes // WAYS

    def bands_over(self, first: int, end: int) -> Iterator[tuple[int, range]]:
        """The number of each band that has some of these rows, and which."""
        height = self.band_rows
        for band in range(first // height, math.ceil(end / height)):
            yield band, range(max(first, band * height), min(end, (band + 1) * height))

    def tiles_over(self, first: int, end: int) -> range:
        """Those of a band that cover these bytes of each row. Empty if whole rows must be read anyway."""
        if not self.tile_bytes:
            return range(0)
        tiles = range(first // self.tile_bytes, math.ceil(end / self.tile_bytes))
        return tiles if len(tiles) < WAYS else range(0)
