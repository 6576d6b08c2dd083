"""A matrix of signed bytes: weight = value * scale, where each output has a scale for each group of inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.cpu.arguments import INT8, address, matrix_shape, widened_scales
from baton.kernels.interface import Quantized, Source, Tiles


@dataclass(frozen=True)
class Int8Weight(Quantized):
    values: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float16 [inputs / group, outputs]

    @property
    def shape(self) -> tuple[int, int]:
        return matrix_shape("int8 values", self.values)

    @property
    def group(self) -> int:
        return self.shape[1] // len(self.scales)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def to(self, device: torch.device) -> "Int8Weight":
        return Int8Weight(self.values.contiguous().to(device), self.scales.contiguous().to(device))

    def __getitem__(self, outputs: Tensor) -> "Int8Weight":
        return Int8Weight(self.values.index_select(0, outputs), self.scales.index_select(1, outputs))

    def dequantize(self, start: int = 0, end: int | None = None) -> Tensor:
        groups = self.values[start:end].float().reshape(-1, len(self.scales), self.group)
        return groups.mul_(self.scales[:, start:end].T.unsqueeze(2)).flatten(1)

    def for_native(self) -> Source:
        outputs, inputs = self.shape
        groups, _ = matrix_shape("int8 scales", self.scales)
        if not groups or inputs % (4 * groups):
            raise ValueError(f"The native kernels take int8 inputs in fours, not {inputs} in {groups} groups.")
        values, scales = self.values.contiguous(), self.scales.contiguous()
        address("int8 values", values, torch.int8, outputs, inputs)
        address("int8 scales", scales, torch.float16, groups, outputs)
        return Source(INT8, values, scales=widened_scales(scales), group=self.group)

    def for_triton(self, device: torch.device) -> Tiles:
        from baton.kernels.cuda.int8 import load_tile  # imports Triton

        moved = self.to(device)
        return Tiles(load_tile, moved.values, scales=moved.scales, group=self.group)
