"""Weights of any format, made up from a model's config."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from baton.common.checkpoints.weights import FileReader, torch_dtype
from baton.common.models.experts import Experts
from baton.common.models.format import Part
from baton.common.models.parameters import Matrix, Parameter
from baton.kernels.interface import Kernels, Linear

_DISTINCT_EXPERT_BYTES = 1 << 30  # far more than a cache holds
_DRAWN_OUTPUTS = 4096
_USUAL_EXPONENTS = 118, 124  # of MXFP4's scales


class RandomReader(FileReader):
    """Makes up the tensors that a parameter asks for. On a CPU, every kernel set gets the same ones."""

    def __init__(self, dtype: str, device: torch.device | str, threads: int = 1) -> None:
        self.dtype, self.threads = dtype, threads
        self._random: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(1), "device": device}

    def vector(self, name: str, length: int) -> Tensor:
        return torch.rand(length, **self._random) + 0.5

    def fill(self, target: Tensor, name: str, row: int = 0, column: int = 0) -> None:
        target.copy_(torch.randn(target.shape, **self._random))

    def number(self, name: str) -> float:
        return 0.0

    def stored_dtype(self, name: str) -> str:
        return "F32"

    def bias(self, parts: Sequence[Part]) -> Tensor:
        return torch.randn(sum(part.shape[0] for part in parts), **self._random) / 4

    def join(
        self,
        parts: Sequence[Part],
        suffix: str,
        dtype: str,
        *,
        per_element: tuple[int, int] = (1, 1),
        transposed: bool = False,
    ) -> Tensor:
        outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        shape = outputs // per_element[0], inputs // per_element[1]
        return self.draw(shape[::-1] if transposed else shape, suffix, dtype, inputs)

    def block_scales(self, parts: Sequence[Part], suffix: str, block: tuple[int, int]) -> Tensor:
        outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        return self._scales((math.ceil(inputs / block[1]), outputs), inputs)

    def draw(self, shape: tuple[int, int], suffix: str, dtype: str, inputs: int) -> Tensor:
        if dtype == "int32":
            return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, **self._random)
        if dtype == "uint8":
            low, high = _USUAL_EXPONENTS if suffix == "weight_scale" else (0, 256)
            return torch.randint(low, high, shape, dtype=torch.uint8, **self._random)
        if dtype == "fp8":
            values = torch.randn(shape, **self._random).mul_(6)
            return (values.abs_() if suffix == "weight_scale" else values).to(torch_dtype(dtype))
        if suffix == "weight":
            return torch.randn(shape, dtype=torch_dtype(dtype), **self._random).mul_(inputs**-0.5)
        return self._scales(shape, inputs).to(torch_dtype(dtype))

    def _scales(self, shape: tuple[int, int], inputs: int) -> Tensor:
        scales: Tensor = (torch.rand(shape, **self._random) + 0.5) * inputs**-0.5 / 6
        return scales


class RepeatingReader(RandomReader):
    """For timing, where drawing every number would take minutes. Each matrix still has memory of its own."""

    def __init__(self, dtype: str, threads: int) -> None:
        super().__init__(dtype, "cpu", threads)
        self._drawn: dict[Hashable, Tensor] = {}

    def vector(self, name: str, length: int) -> Tensor:
        """A random correction would send all tokens to the same few experts."""
        return torch.zeros(length) if name.endswith("_bias") else super().vector(name, length)

    def draw(self, shape: tuple[int, int], suffix: str, dtype: str, inputs: int) -> Tensor:
        rows, columns = shape
        key = (min(rows, _DRAWN_OUTPUTS), columns), suffix, dtype, inputs
        if key not in self._drawn:
            self._drawn[key] = super().draw(*key)
        drawn = self._drawn[key]
        return drawn.view(torch.uint8).repeat(math.ceil(rows / len(drawn)), 1)[:rows].view(drawn.dtype)

    def load(self, parameter: Parameter, kernels: Kernels) -> object:
        """The experts of one layer may be more than the host holds, so beyond a point they are the same again."""
        if not isinstance(parameter, Experts):
            return parameter.load(self, kernels)
        held = len(parameter.held)
        distinct = min(held, math.ceil(_DISTINCT_EXPERT_BYTES * held / parameter.nbytes(self.dtype)))

        def of_each_expert(matrix: Matrix) -> Iterator[Linear]:
            yield from islice(cycle([matrix.load(self, kernels) for _ in range(distinct)]), held)

        def vector(name: str | None) -> Tensor | None:
            return self.vector(name, parameter.count).to(kernels.device) if name else None

        matrices = of_each_expert(parameter.gate_up), of_each_expert(parameter.down)
        vectors = vector(parameter.correction), vector(parameter.scales)
        return kernels.pack_experts(parameter.router.load(self, kernels), *matrices, *vectors, parameter.held)
