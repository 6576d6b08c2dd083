"""How the native kernels multiply by weights. The options and the plan import this, so it needs no torch."""

import math
from functools import cache
from importlib.util import find_spec
from typing import Literal

Arithmetic = Literal["int16", "float32"]

BLOCK = 128
"""The inputs whose integers share a scale, as in cpu/src/matrix.h."""

INTEGER_TYPES = {"float16": "int16", "bfloat16": "int12"}
"""What int16 arithmetic packs each type of weight as."""

INTEGER_BITS = {"int16": 16, "int12": 12}


def integer_bytes(outputs: int, inputs: int, integer_type: str) -> int:
    """Each block has a 16-bit scale."""
    return outputs * (inputs * INTEGER_BITS[integer_type] // 8 + 2 * math.ceil(inputs / BLOCK))


@cache
def native_is_built() -> bool:
    return find_spec("baton.kernels.cpu._native") is not None
