"""What a weight format knows: a matrix's tensors, their bytes, where TP may cut them, and how to read them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from baton.common.messages import Range

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.interface import Weight


class Expected(NamedTuple):
    """A tensor that a checkpoint must hold."""

    name: str
    shape: tuple[int, ...]
    dtypes: Collection[str]  # as safetensors spells them
    other_shapes: Collection[tuple[int, ...]] = ()  # that writers also give it
    optional: bool = False  # then it may also be absent


@dataclass(frozen=True)
class Part:
    """A rectangle of one stored matrix: all of it, one rank's share, or one of the matrices that were fused in it."""

    module: str  # such as model.layers.0.mlp.up_proj
    stored_shape: tuple[int, int]  # outputs and inputs, like every shape here
    outputs: Range
    inputs: Range

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs[1] - self.outputs[0], self.inputs[1] - self.inputs[0]


class StoredTensor(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def nbytes(self) -> int: ...

    def content(self) -> bytes: ...


class Reader(Protocol):
    """Where weights are loaded from. `FileReader` in `checkpoints/weights.py` says what each method gives."""

    dtype: str
    threads: int

    def content(self, name: str) -> bytes: ...

    def stored_dtype(self, name: str) -> str: ...

    def number(self, name: str) -> float: ...

    def vector(self, name: str, length: int) -> Tensor: ...

    def fill(self, target: Tensor, name: str, row: int = 0, column: int = 0) -> None: ...

    def bias(self, parts: Sequence[Part]) -> Tensor: ...

    def join(
        self,
        parts: Sequence[Part],
        suffix: str,
        dtype: str,
        *,
        per_element: tuple[int, int] = (1, 1),
        transposed: bool = False,
    ) -> Tensor: ...

    def block_scales(self, parts: Sequence[Part], suffix: str, block: tuple[int, int]) -> Tensor: ...


class Formats(ABC):
    """How a checkpoint stores each of its matrices. A subclass is a frozen dataclass.

    `dtype` is always that of the weights that are not quantized.
    """

    @abstractmethod
    def describe(self, dtype: str) -> str:
        """For people, as in "4-bit AWQ weights"."""

    @abstractmethod
    def of_module(self, module: str, *, usually: bool = True) -> Format:
        """A matrix that is not `usually` quantized, such as the head, is so only where the checkpoint says it."""

    def in_memory(self, stored: Format, parts: Sequence[Part], *, is_table: bool = False) -> Format:
        """What a matrix becomes as it loads. A table is an embedding or an LM head."""
        return stored

    def as_stored(self, tensors: Iterable[str] | None) -> Self:
        """With what the names of all the checkpoint's tensors tell. With None: as its config alone tells it."""
        return self

    def tensor_name(self, stored: str) -> str:
        """The name that `Format.tensors` gives to a tensor which writers name in several ways."""
        return stored

    def can_skip(self, name: str, stored: StoredTensor) -> bool:
        """Whether a tensor that nothing expects can be left unread without changing the model."""
        return False

    def grain(self) -> int:
        """Ranks divide an MLP at multiples of this. 0: anywhere."""
        return 0


class Format(Formats):
    """Of one matrix, or of all of a model's. The plan uses it without torch, so only `read` may import the kernels."""

    @abstractmethod
    def tensors(self, part: Part) -> Iterator[Expected]:
        """All that is stored for the whole matrix that `part` lies in, except its bias."""

    @abstractmethod
    def nbytes(self, outputs: int, inputs: int, dtype: str) -> int:
        """The most that any kernel set keeps for such a matrix."""

    @abstractmethod
    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        """The parts, joined output after output, in a form that every kernel set can pack."""

    def of_module(self, module: str, *, usually: bool = True) -> Format:
        return self

    def cut_through(self, part: Part) -> str | None:
        """What this part would cut through, such as "AWQ groups of 128", if it cannot be read alone."""
        return None

    def triton_scratch_bytes(self, outputs: int, inputs: int, itemsize: int) -> int:
        """For one multiplication of any number of rows, whose activations have `itemsize` bytes."""
        return 0

    def triton_row_bytes(self, inputs: int) -> int:
        """The scratch that each row of a multiplication adds to that."""
        return 0

    def triton_row_counts(self) -> tuple[int, ...]:
        """Steps of these many rows launch kernels that neither a few rows nor a whole chunk would compile."""
        return ()
