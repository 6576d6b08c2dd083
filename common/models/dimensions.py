"""The part of a model's config that its layers are built from."""

from dataclasses import dataclass

from baton.common.models.format import Formats
from baton.common.models.rope import Rope


@dataclass(frozen=True)
class Dimensions:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    eps: float
    ropes: tuple[Rope, ...]  # of each layer
    windows: tuple[int, ...]  # of each layer; 0: none
    format: Formats
