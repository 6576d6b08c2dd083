"""Unquantized matrices, in float32, float16 or bfloat16."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from baton.common.models.dtypes import DTYPE_BYTES, FLOATS
from baton.common.models.format import Expected, Format, Part, Reader
from baton.kernels.arithmetic import INTEGER_BITS, integer_bytes

if TYPE_CHECKING:
    from baton.kernels.interface import Weight


@dataclass(frozen=True)
class Dense(Format):
    def describe(self, dtype: str) -> str:
        return dtype

    def tensors(self, part: Part) -> Iterator[Expected]:
        yield Expected(f"{part.module}.weight", part.stored_shape, FLOATS)

    def nbytes(self, outputs: int, inputs: int, dtype: str) -> int:
        if dtype in INTEGER_BITS:
            return integer_bytes(outputs, inputs, dtype)
        return outputs * inputs * DTYPE_BYTES[dtype]

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        return reader.join(parts, "weight", reader.dtype)


@dataclass(frozen=True)
class Float32(Dense):
    """Kept in float32, whatever the checkpoint stores and the other matrices use."""

    def nbytes(self, outputs: int, inputs: int, dtype: str) -> int:
        return super().nbytes(outputs, inputs, "float32")

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        return reader.join(parts, "weight", "float32")


@dataclass(frozen=True)
class Transposed(Dense):
    """Stored as [inputs, outputs]."""

    def tensors(self, part: Part) -> Iterator[Expected]:
        yield Expected(f"{part.module}.weight", part.stored_shape[::-1], FLOATS)

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        return reader.join(parts, "weight", reader.dtype, transposed=True).T
