"""What the quantized formats share.

A checkpoint's scales for KV are not used. The scales of a 4-bit format are kept in float16.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from baton.common.errors import UserError
from baton.common.models.dense import Dense
from baton.common.models.format import Format, Part
from baton.kernels.cuda.scratch import FUSED_PROGRAMS, quantized_scratch_bytes

GROUPS = (32, 64, 128)
WORD = 8  # the 4-bit numbers in one int32
ONE_NUMBER = ((), (1,), (1, 1))  # the shapes that writers give it


def demand(method: str, key: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise UserError(f"{method} with {key} {value!r} is not supported, only {' or '.join(map(repr, allowed))}.")


@dataclass(frozen=True)
class QuantizedFormat(Format):
    def of_module(self, module: str, *, usually: bool = True) -> Format:
        return self if usually else Dense()

    def triton_scratch_bytes(self, outputs: int, inputs: int, itemsize: int) -> int:
        return quantized_scratch_bytes(inputs, outputs, itemsize)

    def triton_row_counts(self) -> tuple[int, ...]:
        return tuple(height + 1 for height in sorted(FUSED_PROGRAMS)[:-1])


@dataclass(frozen=True)
class Int4(QuantizedFormat):
    """4 bits, with a scale and a zero point for each group of inputs. In memory, every spelling has AWQ's layout."""

    group: int  # the inputs that share a scale

    def nbytes(self, outputs: int, inputs: int, dtype: str) -> int:
        groups = inputs // self.group
        return outputs * (inputs // 2 + 2 * groups + 2 * math.ceil(groups / 4))  # zero points fill 16 bits in fours

    def grain(self) -> int:
        return self.group

    def cut_through(self, part: Part) -> str | None:
        if any(edge % self.group for edge in part.inputs) or any(edge % WORD for edge in part.outputs):
            return f"{self.describe('')} groups of {self.group} inputs and {WORD} outputs"
        return None
