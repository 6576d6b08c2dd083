"""How AWQ's GEMM layout stores a matrix."""

import torch
from torch import Tensor

from baton.kernels.interface import AwqWeight

SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
"""Where each of eight neighbouring outputs lies in its int32: the even ones fill the low half."""


def unpack(words: Tensor) -> Tensor:
    """int32 [rows, n] to the 4-bit numbers [rows, 8 * n]."""
    shifts = torch.tensor(SHIFTS, dtype=torch.int32, device=words.device)
    return (words.unsqueeze(-1) >> shifts).bitwise_and_(15).flatten(1)


def dequantize(weight: AwqWeight, start: int = 0, end: int | None = None) -> Tensor:
    """Outputs `start` to `end`, both multiples of 8, as a float32 [outputs, inputs] matrix."""
    words = slice(start // 8, None if end is None else end // 8)
    scales = weight.scales[:, start:end].float().unsqueeze(1)
    levels = unpack(weight.qweight[:, words]).view(len(scales), -1, scales.shape[-1])
    levels -= unpack(weight.qzeros[:, words]).unsqueeze(1)
    return levels.float().mul_(scales).flatten(0, 1).T
