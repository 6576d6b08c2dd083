"""How a stage finds the others that run on the same cores."""

from dataclasses import dataclass

SLOTS = 64


@dataclass(frozen=True)
class CoreShare:
    """A stage's place among those that take turns on one host's cores."""

    path: str  # an existing file, empty at first, that all of them map
    slot: int  # below SLOTS, one live stage each; a replacement reuses it, and a lower one goes first
    urgent: bool  # decode: its steps interrupt the other stages, at a bounded share of the time
