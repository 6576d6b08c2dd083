"""A whole model: its dimensions, the family that builds its layers, and its drafter."""

from dataclasses import dataclass
from functools import cached_property

from baton.common.models.dimensions import Dimensions
from baton.common.models.families.base import Family
from baton.common.models.families.head import Head


@dataclass(frozen=True)
class ModelConfig(Dimensions):
    model_type: str
    family: Family
    context_length: int
    eos_token_ids: tuple[int, ...]
    tied: bool
    dtype: str  # of the weights that are not quantized, as stored
    draft: "ModelConfig | None" = None  # the draft model or head that it is served with

    @property
    def taps(self) -> tuple[int, ...]:
        """Its drafter reads the residual stream after each of these counts of layers."""
        return self.draft.family.taps if self.draft and isinstance(self.draft.family, Head) else ()

    @property
    def borrows_embedding(self) -> bool:
        """Whether it is a drafter that uses the embedding of the model that it drafts for."""
        return isinstance(self.family, Head) and self.family.borrows_embedding

    @property
    def borrows_head(self) -> bool:
        """Likewise, the LM head."""
        return isinstance(self.family, Head) and self.family.borrows_head

    @cached_property
    def embedding_scale(self) -> float:
        return self.family.embedding_scale(self.hidden_size, self.dtype)

    def activation_width(self, layers: int) -> int:
        """Of a row that has passed that many layers: the stream, its drafter's copies, and a shared choice."""
        choice = 2 * self.family.chosen_tokens() if self.family.shares_choice(layers) else 0
        return self.hidden_size * (1 + sum(tap <= layers for tap in self.taps)) + choice
