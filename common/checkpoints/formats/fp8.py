"""FP8 (E4M3), with a scale for each block, each output or the whole matrix.

A checkpoint may also have been made for FP8 activations. Only a card with FP8 tensor cores rounds them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from baton.common.checkpoints.formats.quantized import GROUPS, ONE_NUMBER, QuantizedFormat, demand
from baton.common.checkpoints.formats.schemes import Scheme, Schemes
from baton.common.checkpoints.formats.scope import Modules
from baton.common.models.dtypes import FLOATS, POWERS_OF_TWO
from baton.common.models.fields import Count, convert
from baton.common.models.format import Expected, Part, Reader
from baton.kernels.arithmetic import BLOCK, INTEGER_BITS

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.interface import Fp8Activations, Weight

RUN = 16  # the kernels take inputs in multiples of this
SCALES = (*FLOATS, *POWERS_OF_TWO)  # with a scale_fmt of ue8m0, DeepSeek stores floats, and transformers bytes

Activations = Literal["wide", "static", "dynamic", "powers of two"]
"""A static scale was calibrated. The last two follow each token, or each of its blocks if the weights have blocks."""


class _Settings(msgspec.Struct):
    weight_block_size: tuple[Count, Count] | None = None
    activation_scheme: str | None = "dynamic"
    fmt: str = "e4m3"
    scale_fmt: str | None = None
    expert_dtype: str = "fp8"
    modules_to_convert: list[str] | None = None
    modules_to_not_convert: list[str] | None = None  # transformers' name for the list
    ignored_layers: list[str] | None = None  # vLLM's

    @property
    def activations(self) -> Activations:
        match self.activation_scheme:
            case "dynamic":
                return "powers of two" if self.scale_fmt == "ue8m0" else "dynamic"
            case "static":
                return "static"
        return "wide"


@dataclass(frozen=True)
class Fp8(QuantizedFormat):
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale; None: all the inputs do
    scale_name: str = "weight_scale"
    activations: Activations = "wide"

    def __post_init__(self) -> None:
        if self.block:
            demand("FP8", "blocks of width", self.block[1], GROUPS)

    @classmethod
    def from_settings(cls, raw: dict[str, Any]) -> Schemes:
        settings = convert(raw, _Settings, "quantization_config")
        demand("FP8", "fmt", settings.fmt, ["e4m3", "float8_e4m3fn"])
        demand("FP8", "scale_fmt", settings.scale_fmt or "float", ["float", "ue8m0"])
        demand("FP8", "expert_dtype", settings.expert_dtype, ["fp8"])
        demand("FP8", "modules_to_convert", settings.modules_to_convert or None, [None])
        ignored = Modules.listed([*(settings.modules_to_not_convert or []), *(settings.ignored_layers or [])])
        block = settings.weight_block_size
        fp8 = cls(block, "weight_scale_inv" if block else "weight_scale", settings.activations)
        return Schemes((Scheme(fp8),), ignored)

    def describe(self, dtype: str) -> str:
        return "FP8"

    def tensors(self, part: Part) -> Iterator[Expected]:
        outputs, inputs = part.stored_shape
        yield Expected(f"{part.module}.weight", part.stored_shape, ["F8_E4M3"])
        scale = f"{part.module}.{self.scale_name}"
        if self.block:
            yield Expected(scale, (math.ceil(outputs / self.block[0]), self._groups(inputs)), SCALES)
        else:
            yield Expected(scale, (outputs, 1), SCALES, other_shapes=[(outputs,), *ONE_NUMBER])
        if self.activations == "static":
            yield Expected(f"{part.module}.input_scale", (), FLOATS, other_shapes=ONE_NUMBER, optional=True)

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
        import torch

        from baton.kernels.quantized.fp8 import Fp8Weight

        return Fp8Weight(
            values=reader.join(parts, "weight", "fp8"),
            scales=torch.cat([self._scales(reader, part) for part in parts], 1),
            group=self.block[1] if self.block else parts[0].shape[1],
            activations=self._activations(reader, parts),
        )

    def _activations(self, reader: Reader, parts: Sequence[Part]) -> Fp8Activations | None:
        from baton.kernels.interface import Fp8Activations

        if self.activations == "wide":
            return None
        if self.activations == "static":  # writers leave out the scale of an expert that calibration never woke
            return Fp8Activations().serving([reader.number(f"{part.module}.input_scale") for part in parts])
        return Fp8Activations(powers_of_two=self.activations == "powers of two")

    def triton_row_bytes(self, inputs: int) -> int:
        return 0 if self.activations == "wide" else inputs + 4 * self._groups(inputs)

    def _scales(self, reader: Reader, part: Part) -> Tensor:
        import torch

        scales = reader.block_scales([part], self.scale_name, self.block or (1, part.stored_shape[1]))
        if reader.stored_dtype(f"{part.module}.{self.scale_name}") in POWERS_OF_TWO:
            return scales.byte().view(torch.float8_e8m0fnu).float()
        return scales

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
