"""FP8 (E4M3), with a scale for each block, each output or the whole matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from baton.common.checkpoints.formats.quantized import GROUPS, QuantizedFormat, demand
from baton.common.checkpoints.formats.scope import Modules, Scope
from baton.common.models.dtypes import FLOATS
from baton.common.models.fields import Count, convert
from baton.common.models.format import Expected, Part, Reader
from baton.kernels.cpu.arithmetic import BLOCK, INTEGER_BITS

if TYPE_CHECKING:
    from baton.kernels.interface import Weight

RUN = 16  # the kernels take inputs in multiples of this


class _Settings(msgspec.Struct):
    weight_block_size: tuple[Count, Count] | None = None
    fmt: str = "e4m3"
    scale_fmt: str | None = None
    expert_dtype: str = "fp8"
    modules_to_convert: list[str] | None = None
    modules_to_not_convert: list[str] | None = None  # transformers' name for the list
    ignored_layers: list[str] | None = None  # vLLM's


@dataclass(frozen=True)
class Fp8(QuantizedFormat):
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale; None: all the inputs do
    scale_name: str = "weight_scale"

    def __post_init__(self) -> None:
        if self.block:
            demand("FP8", "blocks of width", self.block[1], GROUPS)

    @classmethod
    def from_settings(cls, raw: dict[str, Any]) -> Fp8:
        settings = convert(raw, _Settings, "quantization_config")
        demand("FP8", "fmt", settings.fmt, ["e4m3"])
        demand("FP8", "scale_fmt", settings.scale_fmt or "float", ["float"])
        demand("FP8", "expert_dtype", settings.expert_dtype, ["fp8"])
        demand("FP8", "modules_to_convert", settings.modules_to_convert or None, [None])
        ignored = Modules.listed([*(settings.modules_to_not_convert or []), *(settings.ignored_layers or [])])
        block = settings.weight_block_size
        return cls(block, "weight_scale_inv" if block else "weight_scale", scope=Scope(ignored))

    def describe(self, dtype: str) -> str:
        return "FP8"

    def tensors(self, part: Part) -> Iterator[Expected]:
        outputs, inputs = part.stored_shape
        yield Expected(f"{part.module}.weight", part.stored_shape, ["F8_E4M3"])
        scale = f"{part.module}.{self.scale_name}"
        if self.block:
            yield Expected(scale, (math.ceil(outputs / self.block[0]), self._groups(inputs)), FLOATS)
        else:
            yield Expected(scale, (outputs, 1), FLOATS, other_shapes=[(outputs,), (), (1,), (1, 1)])

    def tensor_name(self, stored: str) -> str:
        """Writers differ on the scale's name. Under either, the stored numbers are multiplied by it."""
        module, _, suffix = stored.rpartition(".")
        return f"{module}.{self.scale_name}" if suffix in ("weight_scale", "weight_scale_inv") else stored

    def nbytes(self, outputs: int, inputs: int, dtype: str) -> int:
        scales = self._groups(inputs)  # every output has its own copy
        if dtype in INTEGER_BITS:  # integer arithmetic scales each block anew
            scales = max(scales, math.ceil(inputs / BLOCK))
        return outputs * (inputs + 4 * scales)

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        from baton.kernels.quantized.fp8 import Fp8Weight

        block = self.block or (1, parts[0].stored_shape[1])
        return Fp8Weight(
            values=reader.join(parts, "weight", "fp8"),
            scales=reader.block_scales(parts, self.scale_name, block),
            group=block[1] if self.block else parts[0].shape[1],
        )

    def grain(self) -> int:
        return self.block[1] if self.block else 0

    def cut_through(self, part: Part) -> str | None:
        """A matrix's last block may be short. Outputs can be cut anywhere."""
        if self.block and part.inputs[0] % self.block[1]:
            return f"FP8 blocks of {self.block[1]} inputs"
        if part.shape[1] % RUN:
            return f"FP8 runs of {RUN} inputs"
        return None

    def _groups(self, inputs: int) -> int:
        return math.ceil(inputs / self.block[1]) if self.block else 1
