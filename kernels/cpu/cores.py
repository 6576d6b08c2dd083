"""How a stage finds the others that run on the same cores."""

from dataclasses import dataclass

SLOTS = 64
_CORES_FOR_A_FIXED_SPLIT = 4  # with this many for each shard, a fixed split wastes less than taking turns does


def takes_turns(kernels: str, tp: int, cores: int, shards: int) -> bool:
    """Only the native kernels can. TP ranks must run at the same time, so they cannot either."""
    return kernels == "native" and tp == 1 and cores < _CORES_FOR_A_FIXED_SPLIT * shards


@dataclass(frozen=True)
class CoreShare:
    """A stage's place among those that take turns on one host's cores."""

    path: str  # an existing file, empty at first, that all of them map
    slot: int  # below SLOTS, one live stage each; a replacement reuses it, and a lower one goes first
    urgent: bool  # decode: its steps interrupt the other stages, at a bounded share of the time
