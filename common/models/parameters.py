"""The weights that a layer declares. Each knows what is stored for it, what it costs, and how to load itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from baton.common.messages import Range
from baton.common.models.dtypes import FLOATS
from baton.common.models.format import Expected, Format, Part, Reader
from baton.common.models.rope import Rope
from baton.kernels.gate import Gate

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.interface import Kernels, Linear, Weight


@dataclass(frozen=True)
class Parameter(ABC):
    """One rank's share of a weight. `dtype` is always that of the matrices that are not quantized."""

    name: str  # by which operations find it; layers that declare the same name share it

    @abstractmethod
    def tensors(self) -> Iterator[Expected]:
        """What the checkpoint must hold for it, whole."""

    @abstractmethod
    def nbytes(self, dtype: str) -> int: ...

    @abstractmethod
    def load(self, reader: Reader, kernels: Kernels) -> object: ...

    def matrices(self, rows: int = 1) -> Iterator[tuple[Matrix, float]]:
        """The matrices in it, each with how many like it a step of `rows` tokens reads: 1, except among experts."""
        return iter(())


@dataclass(frozen=True)
class Norm(Parameter):
    """An RMSNorm's weight, which every rank holds whole, in float32."""

    length: int
    offset: float  # added to the stored weight

    def tensors(self) -> Iterator[Expected]:
        yield Expected(f"{self.name}.weight", (self.length,), FLOATS)

    def nbytes(self, dtype: str) -> int:
        return 4 * self.length

    def load(self, reader: Reader, kernels: Kernels) -> Tensor:
        return reader.vector(f"{self.name}.weight", self.length).add_(self.offset).to(kernels.device)


@dataclass(frozen=True)
class Ones(Parameter):
    """The weight of a norm that has learned none."""

    length: int

    def tensors(self) -> Iterator[Expected]:
        return iter(())

    def nbytes(self, dtype: str) -> int:
        return 4 * self.length

    def load(self, reader: Reader, kernels: Kernels) -> Tensor:
        import torch

        return torch.ones(self.length, device=kernels.device)


@dataclass(frozen=True)
class Vector(Parameter):
    """A rank's part of the stored tensor of this name, in float32. Beyond its `length`, the tensor repeats."""

    length: int
    own: Range

    def tensors(self) -> Iterator[Expected]:
        yield Expected(self.name, (self.length,), FLOATS)

    def nbytes(self, dtype: str) -> int:
        return 4 * (self.own[1] - self.own[0])

    def load(self, reader: Reader, kernels: Kernels) -> Tensor:
        import torch

        return reader.vector(self.name, self.length)[torch.arange(*self.own) % self.length].to(kernels.device)


@dataclass(frozen=True)
class Taps(Parameter):
    """The weights of a convolution of each channel by itself, as float32 [length + 1, channels], with the bias last."""

    channels: int
    own: tuple[Range, ...]  # in the order of their use
    length: int
    bias: bool

    def tensors(self) -> Iterator[Expected]:
        yield Expected(f"{self.name}.weight", (self.channels, 1, self.length), FLOATS)
        if self.bias:
            yield Expected(f"{self.name}.bias", (self.channels,), FLOATS)

    def nbytes(self, dtype: str) -> int:
        return 4 * (self.length + 1) * sum(end - start for start, end in self.own)

    def load(self, reader: Reader, kernels: Kernels) -> Tensor:
        import torch

        taps = torch.zeros(self.length + 1, self.channels)
        reader.fill(taps[:-1].T, f"{self.name}.weight")
        if self.bias:
            taps[-1] = reader.vector(f"{self.name}.bias", self.channels)
        return torch.cat([taps[:, start:end] for start, end in self.own], 1).to(kernels.device)


@dataclass(frozen=True)
class Matrix(Parameter):
    """Parts with the same inputs, joined output after output so that one matmul computes them all."""

    parts: tuple[Part, ...]
    format: Format
    bias: bool = False
    gate: Gate = Gate.NONE
    interleaved: bool = False  # whether the stored outputs alternate between the gate's and up's

    @cached_property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def tensors(self) -> Iterator[Expected]:
        for part in self.parts:
            yield from self.format.tensors(part)
            if self.bias:
                yield Expected(f"{part.module}.bias", part.stored_shape[:1], FLOATS)

    def nbytes(self, dtype: str) -> int:
        outputs, inputs = self.shape
        return self.format.nbytes(outputs, inputs, dtype) + (4 * outputs if self.bias else 0)

    def load(self, reader: Reader, kernels: Kernels) -> Linear:
        bias = reader.bias(self.parts) if self.bias else None
        weight = self.format.read(reader, self.parts)
        if self.interleaved:
            weight, bias = _uninterleave(weight, bias)
        return kernels.pack(weight, bias, gate=self.gate)

    def matrices(self, rows: int = 1) -> Iterator[tuple[Matrix, float]]:
        yield self, 1.0


def _uninterleave(weight: Weight, bias: Tensor | None) -> tuple[Weight, Tensor | None]:
    import torch

    order = torch.arange(weight.shape[0]).view(-1, 2).T.flatten()
    return weight[order], None if bias is None else bias[order]


@dataclass(frozen=True)
class RopeTable(Parameter):
    """Computed, not stored."""

    rope: Rope
    head_size: int
    positions: int
    short_positions: int  # rows after those, for the sequences that are within LongRoPE's original context

    def tensors(self) -> Iterator[Expected]:
        return iter(())

    def nbytes(self, dtype: str) -> int:
        return 4 * (self.positions + self.short_positions) * self.rope.rotary_size(self.head_size)

    def load(self, reader: Reader, kernels: Kernels) -> Tensor:
        from baton.common.models.rope_table import rope_table  # imports torch

        return rope_table(self.rope, self.head_size, self.positions, self.short_positions).to(kernels.device)


@dataclass(frozen=True)
class QueryScales(Parameter):
    """Computed, not stored: a factor for the queries of each position."""

    rope: Rope
    positions: int

    def tensors(self) -> Iterator[Expected]:
        return iter(())

    def nbytes(self, dtype: str) -> int:
        return 4 * self.positions

    def load(self, reader: Reader, kernels: Kernels) -> Tensor:
        from baton.common.models.rope_table import query_scales  # imports torch

        return query_scales(self.rope, self.positions).to(kernels.device)
