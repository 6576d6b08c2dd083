"""How many prompt tokens go into a step."""

import math

_ALIGNMENT = 16
_NEVER_BELOW = 64


class StepBudget:
    """Keeps steps about equally long, so that no stage waits for a slower step before it.

    A token at position p costs 1 + p / knee, where the knee is the context length at which attention costs
    as much as the linear layers. A step may cost as much as a full chunk at the start of a prompt.
    """

    def __init__(self, tokens: int, knee: float) -> None:
        self._tokens = tokens
        self._knee = knee
        self._cost = self._price(0, tokens)
        # Small chunks read the weights more often than they save in balance.
        self._floor = max(_NEVER_BELOW, tokens // 4)

    def _price(self, position: int, tokens: int) -> float:
        return tokens * (1 + (position + tokens / 2) / self._knee)

    def spend(self, position: int, wanted: int) -> int:
        """How many of `wanted` tokens from `position` on still fit. 0 means that the step is full."""
        tokens = min(wanted, self._tokens)
        if self._price(position, tokens) > self._cost + 1e-6:
            reach = self._knee + position
            affordable = int(math.sqrt(reach**2 + 2 * max(self._cost, 0) * self._knee) - reach)
            tokens = min(tokens, max(affordable - affordable % _ALIGNMENT, self._floor))
        self._tokens -= tokens
        self._cost -= self._price(position, tokens)
        self._floor = 0
        return tokens
