"""What a program hands to each operation that it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from baton.kernels.interface import Batch, Kernels, KvPlace, Place, Pool, RowPlace, SnapshotPlace

Reduce = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Operands:
    """What an operation may use besides its inputs."""

    kernels: Kernels
    weights: Mapping[str, Any]
    places: Mapping[str, Place]
    batches: Sequence[Batch]
    reduce: Reduce | None

    def kv(self, state: str) -> tuple[Pool, int, Batch]:
        place = self.places[state]
        assert isinstance(place, KvPlace)
        return place.pool, place.index, self.batches[place.table]

    def rows(self, state: str) -> tuple[RowPlace, Batch]:
        place = self.places[state]
        assert isinstance(place, RowPlace)
        return place, self.batches[place.table]

    def snapshot(self, state: str) -> tuple[SnapshotPlace, Batch]:
        place = self.places[state]
        assert isinstance(place, SnapshotPlace)
        return place, self.batches[place.table]
