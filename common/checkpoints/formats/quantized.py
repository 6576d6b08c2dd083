"""What the quantized formats share.

A checkpoint's scales for activations and KV are not used. The scales of a 4-bit format are kept in float16.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.common.checkpoints.formats.scope import Scope
from baton.common.errors import UserError
from baton.common.models.dense import Dense
from baton.common.models.format import Format, Part, StoredTensor
from baton.kernels.cuda.scratch import FEW_ROWS, quantized_scratch_bytes

ACTIVATION_TENSORS = tuple(
    f".{of}_{what}" for of in ("input", "output", "q", "k", "v", "kv", "prob") for what in ("scale", "zero_point")
)
"""Calibrated for quantizing activations or KV. Activations stay wide here, and an FP8 KV cache has no scales."""

GROUPS = (32, 64, 128)
WORD = 8  # the 4-bit numbers in one int32


def demand(method: str, key: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise UserError(f"{method} with {key} {value!r} is not supported, only {' or '.join(map(repr, allowed))}.")


@dataclass(frozen=True)
class QuantizedFormat(Format):
    scope: Scope = field(default=Scope(), kw_only=True)

    def of_module(self, module: str) -> Format:
        return self if module in self.scope else Dense()

    def can_skip(self, name: str, stored: StoredTensor) -> bool:
        return name.endswith(ACTIVATION_TENSORS)

    def triton_scratch_bytes(self, outputs: int, inputs: int, itemsize: int) -> int:
        return quantized_scratch_bytes(inputs, outputs, itemsize)

    def triton_row_counts(self) -> tuple[int, ...]:
        return (FEW_ROWS + 1,)


@dataclass(frozen=True)
class Int4(QuantizedFormat):
    """4 bits, with a scale and a zero point for each group of inputs. In memory, every spelling has AWQ's layout."""

    group: int  # the inputs that share a scale

    def nbytes(self, outputs: int, inputs: int, dtype: str) -> int:
        # A kernel set may widen each group's zero point, which is stored in 4 bits, to the 16 of its scale.
        return outputs * inputs // 2 + 4 * outputs * inputs // self.group

    def grain(self) -> int:
        return self.group

    def cut_through(self, part: Part) -> str | None:
        if any(edge % self.group for edge in part.inputs) or any(edge % WORD for edge in part.outputs):
            return f"{self.describe('')} groups of {self.group} inputs and {WORD} outputs"
        return None
