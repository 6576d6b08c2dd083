"""How a router's logits choose a token's experts and weigh them. Importing it needs no torch."""

from dataclasses import dataclass
from enum import IntEnum

MAX_EXPERTS = 1024


class Scores(IntEnum):
    SOFTMAX = 0
    SIGMOID = 1


@dataclass(frozen=True)
class Routing:
    """A token takes the `top_k` experts of the highest rank. The lower number wins a tie, between groups too.

    Logits are float32. An expert's rank is its logit under a softmax, or else its sigmoid, plus any correction
    that the mixture has. Its weight is its score, without the correction, times `scale` and any scale of its own.
    """

    top_k: int
    normalize: bool = True  # whether the chosen scores are first divided by their sum
    scores: Scores = Scores.SOFTMAX
    groups: int = 1  # equal runs of experts, each of which ranks by the sum of its two highest ranks
    top_groups: int = 1  # that a token chooses among
    scale: float = 1.0

    @property
    def grouped(self) -> bool:
        return self.top_groups < self.groups

    def obstacle(self, count: int) -> str | None:
        """Why it cannot choose among that many experts, as the rest of a sentence."""
        if not 1 <= self.top_k <= count:
            return f"sends each token to {self.top_k} experts, but it has only {count}"
        if not 1 <= self.top_groups <= self.groups:
            return f"sends each token to {self.top_groups} groups of experts, but it has only {self.groups}"
        if self.grouped and (count % self.groups or count < 2 * self.groups):
            return f"has {count} experts, which do not form {self.groups} equal groups of two or more"
        if self.top_k * self.groups > self.top_groups * count:
            return f"sends each token to {self.top_k} experts, but its {self.top_groups} best groups have fewer"
        return None
