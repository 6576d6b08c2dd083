"""A 4-bit matrix in AWQ's GEMM layout: weight = (level - zero point) * scale, both shared by a group of inputs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.cpu.arguments import address, matrix_shape, widened_scales
from baton.kernels.interface import Quantized, Source, Tiles

SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
"""Where each of eight neighbouring outputs lies in its int32: the even ones fill the low half."""

IN_ORDER = (0, 4, 8, 12, 16, 20, 24, 28)
"""Where they lie in the words of GPTQ and compressed-tensors."""

NATIVE_FORMATS = {torch.float16: 5, torch.bfloat16: 6}
"""`Format` in cpu/src/matrix.h, by the dtype of the scales."""

BAND_WORDS = 1 << 18


def unpack(words: Tensor, shifts: tuple[int, ...] = SHIFTS) -> Tensor:
    """int32 [rows, n] to the 4-bit numbers [rows, 8 * n]."""
    return (words.unsqueeze(-1) >> words.new_tensor(shifts)).bitwise_and_(15).flatten(1)


def pack(numbers: Tensor) -> Tensor:
    """The inverse of `unpack`."""
    return (numbers.reshape(len(numbers), -1, 8) << numbers.new_tensor(SHIFTS)).sum(-1, dtype=torch.int32)


def pack_outputs(numbers: Tensor) -> Tensor:
    """4-bit numbers as bytes [outputs, n], to the words [n, outputs / 8]."""
    words = numbers.new_empty(numbers.shape[1], len(numbers) // 8, dtype=torch.int32)
    step = max(BAND_WORDS // numbers.shape[1], 1)
    for start in range(0, words.shape[1], step):
        eights = numbers[8 * start : 8 * (start + step)].view(torch.uint8).view(-1, 8, len(words))
        pairs = [eights[:, low].add(eights[:, low + 2], alpha=16) for low in (0, 4, 1, 5)]  # a word's bytes
        halves = [pairs[low].int().add_(pairs[low + 1], alpha=256) for low in (0, 2)]
        words[:, start : start + step] = halves[0].bitwise_or_(halves[1].bitwise_left_shift_(16)).T
    return words


def repack_by_output(words: Tensor) -> Tensor:
    """int32 [inputs / 8, outputs], whose words hold eight inputs in order, to a `qweight`."""
    rows, outputs = words.shape
    qweight = words.new_empty(rows, 8, outputs // 8)
    step = max(BAND_WORDS // outputs, 1)
    for start in range(0, rows, step):
        band = words[start : start + step].contiguous()
        for place, shift in enumerate(IN_ORDER):
            qweight[start : start + step, place] = pack((band >> shift).bitwise_and_(15))
    return qweight.flatten(0, 1)


def repack_for_tensor_cores(qweight: Tensor, span: int, device: torch.device) -> Tensor:
    """A `qweight` to int32 [inputs / span, outputs, span / 8], as `kernels/cuda/awq.py` describes it.

    It goes to the device a band at a time, so that the device never holds it twice.
    """
    inputs, outputs, lanes = len(qweight), 8 * qweight.shape[1], span // 8
    words = torch.empty(inputs // span, outputs, lanes, dtype=torch.int32, device=device)
    step = max(BAND_WORDS // (outputs * lanes), 1)
    for start in range(0, len(words), step):
        band = qweight[start * span : (start + step) * span].to(device)
        levels = unpack(band).view(-1, 4, lanes, 2, outputs)
        words[start : start + step] = pack(levels.permute(0, 4, 2, 1, 3)).view(-1, outputs, lanes)
    return words


@dataclass(frozen=True)
class AwqWeight(Quantized):
    qweight: Tensor  # int32 [inputs, outputs / 8]
    qzeros: Tensor  # int32 [inputs / group, outputs / 8]
    scales: Tensor  # float16 [inputs / group, outputs]

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.shape[1], len(self.qweight)

    @property
    def nbytes(self) -> int:
        return self.qweight.nbytes + self.qzeros.nbytes + self.scales.nbytes

    def to(self, device: torch.device) -> "AwqWeight":
        return AwqWeight(self.qweight.to(device), self.qzeros.to(device), self.scales.to(device))

    def __getitem__(self, outputs: Tensor) -> "AwqWeight":
        qweight, qzeros = (pack(unpack(words)[:, outputs]) for words in (self.qweight, self.qzeros))
        return AwqWeight(qweight, qzeros, self.scales[:, outputs])

    def dequantize(self, start: int = 0, end: int | None = None) -> Tensor:
        words = slice(start // 8, None if end is None else end // 8)
        scales = self.scales[:, start:end].float().unsqueeze(1)
        levels = unpack(self.qweight[:, words]).view(len(scales), -1, scales.shape[-1])
        levels -= unpack(self.qzeros[:, words]).unsqueeze(1)
        return levels.float().mul_(scales).flatten(0, 1).T

    def for_native(self) -> Source:
        inputs, words = matrix_shape("qweight", self.qweight)
        groups, outputs = matrix_shape("scales", self.scales)
        if not groups or inputs % (4 * groups) or outputs != 8 * words:
            raise ValueError(f"AWQ scales of {[groups, outputs]} do not fit a qweight of {[inputs, words]}.")
        if self.scales.dtype not in NATIVE_FORMATS:
            raise ValueError(f"AWQ scales are 16-bit, not {self.scales.dtype}.")
        values, zeros, scales = self.qweight.contiguous(), self.qzeros.contiguous(), widened_scales(self.scales)
        address("qweight", values, torch.int32, inputs, words)
        address("qzeros", zeros, torch.int32, groups, words)
        return Source(NATIVE_FORMATS[self.scales.dtype], values, zeros, scales, group=inputs // groups)

    def for_triton(self, device: torch.device) -> Tiles:
        from baton.kernels.cuda.awq import SPAN, load_tile  # imports Triton
        from baton.kernels.cuda.quantized import MIN_DEPTH

        if (group := len(self.qweight) // len(self.scales)) % MIN_DEPTH:
            raise ValueError(f"The Triton kernels need AWQ groups of a multiple of {MIN_DEPTH}, not {group}.")
        words = repack_for_tensor_cores(self.qweight, math.gcd(group, SPAN.value), device)
        zeros = torch.cat([self.qzeros.new_tensor(SHIFTS), self.qzeros.flatten()]).to(device)
        scales = self.scales.half().contiguous().to(device)
        return Tiles(load_tile, words, zeros, scales.view(torch.int32), group)
