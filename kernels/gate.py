"""The activation that a matrix product may end in. Importing it needs no torch."""

from enum import IntEnum

ALPHA, LIMIT = 1.702, 7.0
"""Of CLAMPED_SILU."""


class Gate(IntEnum):
    """With a paired gate, a matrix holds the gate's outputs and then up's, and its result is function(gate) * up."""

    NONE = 0
    SILU = 1
    GELU_TANH = 2
    CLAMPED_SILU = 3  # g * sigmoid(ALPHA * g) * (up + 1), with g at most LIMIT, and up within LIMIT of 0
    RELU_SQUARED = 4  # of each output by itself

    @property
    def paired(self) -> bool:
        return self not in (Gate.NONE, Gate.RELU_SQUARED)
