"""Rounds weights to 8 or 4 bits, each group of inputs by itself, with no calibration data.

Hosts of one version must agree on every bit, whatever their processors and threads. So each step is one IEEE operation
on each element, a minimum, a maximum, or a sum of small integers, which is exact in any order.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import torch
from torch import Tensor

from baton.kernels.cpu.memory import mapped_bytes

BAND = 1 << 18
"""The weights that stay in the cache through all the passes."""

MAX_THREADS = 8
"""More would only wait for the interpreter's lock."""

INT8_PEAKS = (128.0, 127.0, 126.0)
"""The levels that are tried for a group's largest magnitude."""

INT4_SPAN = 15.5
"""The steps in a group's range. Its 16 levels span 15, so its extremes are clipped a little."""

FP8_PEAK = 448.0
LEAST_SCALE = 2.0**-24  # float16's


class Levels(NamedTuple):
    """weight = (value - zero) * scale."""

    values: Tensor  # int8 or float8_e4m3fn [outputs, inputs]
    scales: Tensor  # float32 [outputs, runs]; those of integers are exact in float16
    zeros: Tensor  # int8 [outputs, runs]; 0 except in 4 bits

    @classmethod
    def empty(cls, kind: str, outputs: int, inputs: int, run: int) -> Self:
        """In pages that go back when a kernel set has repacked them."""

        def matrix(columns: int, dtype: torch.dtype) -> Tensor:
            return mapped_bytes(outputs * columns * dtype.itemsize).view(dtype).view(outputs, columns)

        values = matrix(inputs, torch.float8_e4m3fn if kind == "fp8" else torch.int8)
        return cls(values, matrix(inputs // run, torch.float32), matrix(inputs // run, torch.int8))

    def rows(self, start: int, end: int) -> "Levels":
        return Levels(*(tensor[start:end] for tensor in self))


def round_into(target: Levels, weights: Tensor, kind: str, group: int, *, skip: int = 0, threads: int = 1) -> None:
    """`weights` holds whole groups, of which the last may be short. `target` starts `skip` inputs into them."""
    inputs, read = target.values.shape[1], weights.shape[1]
    width, run = read + -read % group, inputs // target.scales.shape[1]
    group_of_run = torch.arange(skip, skip + inputs, run) // group
    height = max(BAND // width, 1)
    tops = range(0, len(weights), height)
    threads = min(threads, MAX_THREADS, len(tops))

    @torch.inference_mode()
    def round_bands(thread: int) -> None:
        room = torch.empty(3, height, width)  # a new tensor for each pass would cost more in page faults than the pass
        for top in tops[thread::threads]:
            own = target.rows(top, top + height)
            rows = len(own.values)
            band = room[0, :rows]
            band[:, :read] = weights[top : top + rows]
            band[:, read:] = 0  # which widens no range, and has no error
            scales, zeros = _ROUNDERS[kind](*room[:, :rows].view(3, -1, group))
            own.values.copy_(band[:, skip : skip + inputs])
            torch.index_select(scales.view(rows, -1), 1, group_of_run, out=own.scales)
            own.zeros.copy_(zeros.view(rows, -1).index_select(1, group_of_run))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(round_bands, range(threads)))


# Each of these turns the rows of `groups` into their values in place, and returns their scales and zero points.


def _to_fp8(groups: Tensor, *spare: Tensor) -> tuple[Tensor, Tensor]:
    peaks = torch.abs(groups, out=spare[0]).amax(1, keepdim=True)
    scales = (peaks / FP8_PEAK).clamp_(min=LEAST_SCALE)
    groups.mul_(1 / scales)
    return scales, torch.zeros_like(scales)


def _to_int8(groups: Tensor, *spare: Tensor) -> tuple[Tensor, Tensor]:
    """A scale's sign puts the largest magnitude on the side that has 128 levels. The least squared error wins."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    tried = _as_float16(peaks / -torch.tensor(INT8_PEAKS).view(-1, 1, 1))
    exact, misses = spare
    squares = []
    for factors in 1 / tried:
        torch.mul(groups, factors, out=exact)
        torch.round(exact, out=misses).clamp_(-128, 127).sub_(exact)
        squares.append(misses.square_().mul_(1024).round_().sum(1, keepdim=True))
    errors = torch.stack(squares) * tried * tried
    scales = tried.gather(0, errors.min(0, keepdim=True).indices)[0]
    groups.mul_(1 / scales).round_().clamp_(-128, 127)
    return scales, torch.zeros_like(scales)


def _to_int4(groups: Tensor, *spare: Tensor) -> tuple[Tensor, Tensor]:
    """The levels are centred on the group's range, as nearly as they can be with 0 among them."""
    low, high = groups.amin(1, keepdim=True).clamp_(max=0), groups.amax(1, keepdim=True).clamp_(min=0)
    scales = _as_float16((high - low) / INT4_SPAN)
    zeros = (7.5 - (high + low) / 2 / scales).round_().clamp_(0, 15)
    groups.mul_(1 / scales).round_().add_(zeros).clamp_(0, 15)
    return scales, zeros


_ROUNDERS = {"fp8": _to_fp8, "int8": _to_int8, "int4": _to_int4}


def _as_float16(scales: Tensor) -> Tensor:
    return scales.abs().clamp_(min=LEAST_SCALE).copysign_(scales).half().float()
