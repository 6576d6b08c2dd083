"""The activation that a matrix product may end in. Importing it needs no torch."""

from enum import IntEnum


class Gate(IntEnum):
    """With a gate, a matrix holds the gate's outputs and then up's, and its result is function(gate) * up."""

    NONE = 0
    SILU = 1
    GELU_TANH = 2
