"""A matrix of 4-bit floats (E2M1): weight = value * its group's scale * its output's scale.

MXFP4 and NVFP4 differ only in the byte that scales a group of inputs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.cpu.arguments import address, matrix_shape
from baton.kernels.interface import Quantized, Source, Tiles

MXFP4_SCALE, NVFP4_SCALE = torch.float8_e8m0fnu, torch.float8_e4m3fn

GROUPS = {MXFP4_SCALE: 32, NVFP4_SCALE: 16}
"""The inputs that share a scale, by its dtype."""

NATIVE_FORMATS = {MXFP4_SCALE: 9, NVFP4_SCALE: 10}
"""`Format` in cpu/src/matrix.h."""

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""By a nibble's low three bits. The fourth is the sign."""

_NUMBERS = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)])
_PAIRS = torch.cartesian_prod(_NUMBERS, _NUMBERS).flip(1)  # by byte


@dataclass(frozen=True)
class Fp4Weight(Quantized):
    values: Tensor  # uint8 [outputs, inputs / 2]; the even input has the low nibble
    group_scales: Tensor  # [outputs, inputs / group], of a dtype in GROUPS
    output_scales: Tensor  # float32 [outputs]

    @property
    def shape(self) -> tuple[int, int]:
        outputs, pairs = matrix_shape("FP4 values", self.values)
        return outputs, 2 * pairs

    @property
    def group(self) -> int:
        return GROUPS[self.group_scales.dtype]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def to(self, device: torch.device) -> "Fp4Weight":
        return Fp4Weight(*(tensor.contiguous().to(device) for tensor in self._tensors()))

    def __getitem__(self, outputs: Tensor) -> "Fp4Weight":
        return Fp4Weight(*(tensor.index_select(0, outputs) for tensor in self._tensors()))

    def dequantize(self, start: int = 0, end: int | None = None) -> Tensor:
        values = self.values[start:end]
        numbers = _PAIRS.to(values.device).index_select(0, values.flatten().int()).view(len(values), -1, self.group)
        numbers *= self.group_scales[start:end, :, None].float()
        return numbers.flatten(1).mul_(self.output_scales[start:end, None])

    def for_native(self) -> Source:
        outputs, inputs = self.shape
        if inputs % self.group:
            raise ValueError(f"{inputs} inputs do not fill FP4 groups of {self.group}.")
        values, group_scales, output_scales = (tensor.contiguous() for tensor in self._tensors())
        address("FP4 values", values, torch.uint8, outputs, inputs // 2)
        address("FP4 group scales", group_scales, group_scales.dtype, outputs, inputs // self.group)
        address("FP4 output scales", output_scales, torch.float32, outputs)
        return Source(NATIVE_FORMATS[group_scales.dtype], values, group_scales, output_scales, self.group)

    def for_triton(self, device: torch.device) -> Tiles:
        from baton.kernels.cuda import fp4  # imports Triton

        load = fp4.load_mxfp4_tile if self.group_scales.dtype == MXFP4_SCALE else fp4.load_nvfp4_tile
        moved = self.to(device)
        return Tiles(load, moved.values, moved.group_scales.view(torch.uint8), moved.output_scales)

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.values, self.group_scales, self.output_scales
