"""What the operations of latent and sparse attention are told. Their state is one plain row for each token.

Strings name weights. Importing this needs no torch.
"""

from typing import NamedTuple


class Rotation(NamedTuple):
    """RoPE on as many of a head's features as the table is wide."""

    table: str
    start: int  # the first feature that rotates
    interleaved: bool  # whether neighbours rotate together, or the two halves


class RowForm(NamedTuple):
    """Before a row is stored, its first features are normalised, and then some are rotated."""

    norm: str  # as long as the features that it applies to
    bias: str | None  # with one, it is a LayerNorm; without, an RMSNorm
    eps: float
    rotation: Rotation


class LatentHeads(NamedTuple):
    """Attention in the absorbed form, over rows of a latent and then a rotated key.

    A query's features before the rotating ones are taken into the latent's space by its head's first matrix. The
    weighted sum of the latents comes out through the second. So no key or value of a head is ever formed.
    """

    matrices: str
    rotation: Rotation
    scale: float
    top_k: int  # 0: a token attends to its whole context. Otherwise only to the positions in `Batch.chosen`.
