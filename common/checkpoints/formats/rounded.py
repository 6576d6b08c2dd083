"""--quantization: an unquantized checkpoint's matrices, rounded to 8 or 4 bits as they load.

Groups of inputs are counted from the start of the stored matrix, and a rank rounds the whole of each group that it
has a part of. So the weights are the same under any TP width.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from baton.common.checkpoints.formats.fp8 import RUN, Fp8
from baton.common.checkpoints.formats.quantized import WORD, Int4, QuantizedFormat
from baton.common.checkpoints.formats.schemes import Schemes
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.format import Expected, Format, Formats, Part, Reader

if TYPE_CHECKING:
    from baton.kernels.interface import Weight
    from baton.kernels.quantized.rounding import Levels

GROUPS = {"int8": 32, "int4": 32, "fp8": 128}
"""By the flag's value: the inputs that share a scale."""

TABLES = "int8"
"""Of the embedding and the LM head, whose errors reach the logits undamped."""

SLAB = 1 << 24
"""The most weights that exist unrounded at one time."""

_PUBLISHED_AS = {"int4": Int4, "fp8": Fp8}


def with_quantization(config: ModelConfig, asked: str | None) -> ModelConfig:
    """A checkpoint that is quantized already stays as it is."""
    if asked not in GROUPS:
        return config
    if isinstance(config.format, Schemes):
        published = _PUBLISHED_AS.get(asked, ())
        if not any(isinstance(scheme.format, published) for scheme in config.format.schemes):
            raise UserError(
                f"--quantization {asked} conflicts with the checkpoint, which holds "
                f"{config.format.describe(config.dtype)} weights; leave the flag out, or serve an unquantized one."
            )
        return config
    return replace(config, format=Rounding(asked))


def rounded_like(model: ModelConfig, other: ModelConfig) -> ModelConfig:
    """The other, with the model's rounding if it has one and the other is unquantized."""
    if isinstance(model.format, Rounding) and other.format == Dense():
        return replace(other, format=model.format)
    return other


@dataclass(frozen=True)
class Rounding(Formats):
    """Of a whole checkpoint."""

    kind: str  # a key of GROUPS

    def describe(self, dtype: str) -> str:
        return self.kind

    def of_module(self, module: str, *, usually: bool = True) -> Format:
        return Dense()

    def in_memory(self, stored: Format, parts: Sequence[Part], *, is_table: bool = False) -> Format:
        if parts[0].stored_shape[1] % RUN:  # no kernel set takes it quantized
            return stored
        kind = TABLES if is_table else self.kind
        return Rounded(stored, kind, run=math.gcd(GROUPS[kind], *parts[0].inputs))


@dataclass(frozen=True)
class Rounded(QuantizedFormat):
    """Of one rank's share of one matrix."""

    stored: Format
    kind: str
    run: int  # the inputs that share a scale in memory: a group, or less if the share starts or ends within one

    def describe(self, dtype: str) -> str:
        return self.kind

    def tensors(self, part: Part) -> Iterator[Expected]:
        return self.stored.tensors(part)

    def nbytes(self, outputs: int, inputs: int, dtype: str) -> int:
        runs = inputs // self.run
        if self.kind == "fp8":
            return outputs * (inputs + 4 * runs)
        if self._is_held_in_nibbles(outputs):
            return outputs * (inputs + 5 * runs) // 2  # a scale and a zero point take 20 bits
        return outputs * (inputs + 2 * runs)

    def cut_through(self, part: Part) -> str | None:
        return f"{self.kind} runs of {RUN} inputs" if self.run < RUN else None

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        from baton.kernels.quantized.awq import AwqWeight, pack_outputs
        from baton.kernels.quantized.fp8 import Fp8Weight
        from baton.kernels.quantized.int8 import Int8Weight

        values, scales, zeros = self._levels(reader, parts)
        scales = scales.T.contiguous()
        if self.kind == "fp8":
            return Fp8Weight(values, scales, self.run)
        if self._is_held_in_nibbles(len(values)):
            return AwqWeight(pack_outputs(values), pack_outputs(zeros), scales.half())
        if self.kind == "int4":
            values.view(len(values), -1, self.run).sub_(zeros.unsqueeze(2))
        return Int8Weight(values, scales.half())

    def _levels(self, reader: Reader, parts: Sequence[Part]) -> Levels:
        from torch import Tensor

        from baton.kernels.quantized.rounding import Levels, round_into

        group, (start, end) = GROUPS[self.kind], parts[0].inputs
        whole_groups = start - start % group, min(end + -end % group, parts[0].stored_shape[1])
        height = max(SLAB // (whole_groups[1] - whole_groups[0]), 1)
        levels = Levels.empty(self.kind, sum(part.shape[0] for part in parts), end - start, self.run)
        done = 0
        for part in parts:
            for top in range(*part.outputs, height):
                slab = replace(part, outputs=(top, min(top + height, part.outputs[1])), inputs=whole_groups)
                rows, weights = levels.rows(done, done + slab.shape[0]), self.stored.read(reader, [slab])
                assert isinstance(weights, Tensor)
                round_into(rows, weights, self.kind, group, skip=start % group, threads=reader.threads)
                del weights  # before the next slab is read
                done += slab.shape[0]
        return levels

    def _is_held_in_nibbles(self, outputs: int) -> bool:
        """Outputs that do not fill AWQ's words keep their 4-bit levels in bytes."""
        return self.kind == "int4" and outputs % WORD == 0
