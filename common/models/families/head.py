"""What EAGLE-3 heads and multi-token prediction share: layers that draft from another model's hidden states."""

from typing import ClassVar

from baton.common.models.families.base import Family


class Head(Family, frozen=True, kw_only=True):
    """It is never served by itself."""

    algorithm: ClassVar[str]
    """As --speculative-algorithm names it."""

    taps: tuple[int, ...]  # it reads the model's residual stream after this many layers; rising
    borrows_embedding: bool  # this and the next: whether it uses the model's, and has none of its own
    borrows_head: bool
