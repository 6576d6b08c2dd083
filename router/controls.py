"""A trainer's controls: what it can ask of the supervisor, and what routers hear of that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Memory = Literal["weights", "kv_cache"]


@dataclass(frozen=True)
class Controls:
    paused: bool = False
    aborts: int = 0  # counts the pauses that end every call
    released: frozenset[Memory] = frozenset()
    weight_versions: Mapping[str, str] = field(default_factory=dict)  # the trainer's name for each version

    @property
    def holds_calls(self) -> bool:
        """Whether all calls wait in their routers. Only then may a pipeline's weights or memory change."""
        return self.paused or bool(self.released)

    def weight_version(self, version: str) -> str:
        return self.weight_versions.get(version, version)


class Pause(NamedTuple):
    aborts: bool


class Continue(NamedTuple):
    pass


class Release(NamedTuple):
    memory: frozenset[Memory]


class Resume(NamedTuple):
    memory: frozenset[Memory]


class LoadFolder(NamedTuple):
    model: str
    weight_version: str | None


class JoinGroup(NamedTuple):
    """The trainer is rank 0 of it."""

    group: str
    address: str
    port: int
    first_rank: int
    world_size: int
    backend: Literal["gloo", "nccl"]


class LeaveGroup(NamedTuple):
    group: str


class Announced(NamedTuple):
    """A tensor that the trainer is about to broadcast."""

    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


class ReceiveBucket(NamedTuple):
    group: str
    tensors: tuple[Announced, ...]
    weight_version: str | None


Control = Pause | Continue | Release | Resume | LoadFolder | JoinGroup | LeaveGroup | ReceiveBucket
