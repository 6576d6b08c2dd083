"""4-bit floats, two to a byte: MXFP4, with a power of two for every 32 inputs, and NVFP4, with an FP8 for every 16."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from baton.common.checkpoints.formats.quantized import ONE_NUMBER, QuantizedFormat
from baton.common.checkpoints.formats.schemes import Scheme, Schemes
from baton.common.checkpoints.formats.scope import Modules
from baton.common.models.dtypes import FLOATS, POWERS_OF_TWO
from baton.common.models.fields import convert
from baton.common.models.format import Expected, Part, Reader

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.interface import Weight


class _Settings(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None


def read_settings(raw: dict[str, Any]) -> Schemes:
    """Of gpt-oss's method, which quantizes only experts."""
    ignored = convert(raw, _Settings, "quantization_config").modules_to_not_convert
    return Schemes((Scheme(Mxfp4(), Modules.listed(["experts"])),), Modules.listed(ignored))


@dataclass(frozen=True)
class _Fp4(QuantizedFormat):
    group: ClassVar[int]  # the inputs that share a scale
    scale_dtypes: ClassVar[tuple[str, ...]]

    values_name: str = "weight"

    def tensors(self, part: Part) -> Iterator[Expected]:
        outputs, inputs = part.stored_shape
        yield Expected(f"{part.module}.{self.values_name}", (outputs, inputs // 2), ["U8"])
        yield Expected(f"{part.module}.weight_scale", (outputs, inputs // self.group), self.scale_dtypes)

    def nbytes(self, outputs: int, inputs: int, dtype: str) -> int:
        return outputs * (inputs // 2 + inputs // self.group + 4)

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        from baton.kernels.quantized.fp4 import Fp4Weight

        values = reader.join(parts, self.values_name, "uint8", per_element=(1, 2))
        return Fp4Weight(values, *self._scales(reader, parts))

    @abstractmethod
    def _scales(self, reader: Reader, parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
        """Of the groups, and of the outputs."""

    def grain(self) -> int:
        return self.group

    def cut_through(self, part: Part) -> str | None:
        if any(edge % self.group for edge in part.inputs):
            return f"{self.describe('')} groups of {self.group} inputs"
        return None


@dataclass(frozen=True)
class Mxfp4(_Fp4):
    group = 32
    scale_dtypes = POWERS_OF_TWO

    def describe(self, dtype: str) -> str:
        return "MXFP4"

    def _scales(self, reader: Reader, parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
        import torch

        from baton.kernels.quantized.fp4 import MXFP4_SCALE

        exponents = reader.join(parts, "weight_scale", "uint8", per_element=(1, self.group))
        return exponents.view(MXFP4_SCALE), torch.ones(len(exponents))


@dataclass(frozen=True)
class Nvfp4(_Fp4):
    """Each stored matrix also has one scale of its own, so the parts of a joined matrix differ in theirs."""

    group = 16
    scale_dtypes = ("F8_E4M3",)

    global_name: str = "weight_scale_2"
    global_divides: bool = False

    def describe(self, dtype: str) -> str:
        return "NVFP4"

    def tensors(self, part: Part) -> Iterator[Expected]:
        yield from super().tensors(part)
        yield Expected(f"{part.module}.{self.global_name}", (), FLOATS, other_shapes=ONE_NUMBER)

    def _scales(self, reader: Reader, parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
        [of_outputs] = reader.block_scales(parts, self.global_name, (1, parts[0].stored_shape[1]))
        if self.global_divides:
            of_outputs = of_outputs.reciprocal()
        return reader.join(parts, "weight_scale", "fp8", per_element=(1, self.group)), of_outputs
