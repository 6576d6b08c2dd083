"""An FP8 (E4M3) matrix: weight = value * scale, where each output has a scale for each group of inputs."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.kernels.cpu.arguments import FORMATS, address, matrix_shape
from baton.kernels.interface import Fp8Activations, Quantized, Source, Tiles

NATIVE_SCALE_LIMIT = 256
"""Beyond it, a scale overflows in a panel. It stands for weights of 100,000, which no model has."""


@dataclass(frozen=True)
class Fp8Weight(Quantized):
    values: Tensor  # float8_e4m3fn [outputs, inputs]
    scales: Tensor  # float32 [groups, outputs]
    group: int  # the last one may be short
    activations: Fp8Activations | None = None  # if the checkpoint was made for them

    @property
    def shape(self) -> tuple[int, int]:
        return matrix_shape("FP8 values", self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def to(self, device: torch.device) -> "Fp8Weight":
        return replace(self, values=self.values.contiguous().to(device), scales=self.scales.contiguous().to(device))

    def __getitem__(self, outputs: Tensor) -> "Fp8Weight":
        return replace(self, values=self.values[outputs], scales=self.scales[:, outputs])

    def dequantize(self, start: int = 0, end: int | None = None) -> Tensor:
        scales = self.scales[:, start:end].T.repeat_interleave(self.group, 1)
        return self.values[start:end].float().mul_(scales[:, : self.shape[1]])

    def for_native(self) -> Source:
        outputs, inputs = self.shape
        if self.group < 1 or inputs % 4 or self.group % 4:
            raise ValueError(f"The native kernels take FP8 inputs in fours, not {inputs} in groups of {self.group}.")
        values, scales = self.values.contiguous(), self.scales.contiguous()
        address("FP8 values", values, torch.float8_e4m3fn, outputs, inputs)
        address("FP8 scales", scales, torch.float32, math.ceil(inputs / self.group), outputs)
        if (scales.abs() >= NATIVE_SCALE_LIMIT).any():
            raise ValueError(f"The native kernels take FP8 scales below {NATIVE_SCALE_LIMIT}.")
        return Source(FORMATS[values.dtype], values, scales=scales, group=self.group)

    def for_triton(self, device: torch.device) -> Tiles:
        from baton.kernels.cuda.fp8 import load_tile  # imports Triton

        moved = self.to(device)
        return Tiles(load_tile, moved.values.view(torch.uint8), None, moved.scales, self.group, self.activations)
