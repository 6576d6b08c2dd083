"""A mixture of experts: gated MLPs, of which a router chooses a few for each token. Every TP rank has part of each.

A quantized expert is cut between groups, so the ranks may hold unequal parts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import msgspec

from baton.common.errors import UserError
from baton.common.models.blocks import mlp_share, side_by_side
from baton.common.models.dense import Dense
from baton.common.models.dimensions import Dimensions
from baton.common.models.format import Expected, Part, Reader
from baton.common.models.layer import Layer
from baton.common.models.parameters import Matrix, Parameter
from baton.kernels import operations
from baton.kernels.gate import Gate
from baton.kernels.operations import Value

if TYPE_CHECKING:
    from baton.kernels.interface import Kernels, Mixture

ExpertCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]


@dataclass(frozen=True)
class ExpertNames:
    """Either the names of expert 0, which hold ".experts.0.", or those of tensors that stack all the experts."""

    router: str
    gate_up: str | tuple[str, str]
    down: str
    stacked: bool = False


def routed_experts(
    layer: Layer, x: Value, names: ExpertNames, *, count: int, top_k: int, width: int, normalize: bool = True
) -> Value:
    """`width` is one expert's. With `normalize`, the weights of a token's `top_k` experts add up to 1."""
    if top_k > count:
        raise UserError(f"The model's config sends each token to {top_k} experts, but it has only {count}.")
    hidden = layer.config.hidden_size
    own = mlp_share(layer, width)
    router = layer.part(names.router, (count, hidden))
    gate_up = layer.matrix(side_by_side(layer, names.gate_up, (width, width), (own, own)), gate=Gate.SILU)
    down = layer.matrix([layer.part(names.down, (hidden, width), inputs=own)])
    if names.stacked:  # quantizers convert only linear modules, and a stack is none
        gate_up, down = replace(gate_up, format=Dense()), replace(down, format=Dense())
    weights = Experts(router.module, Matrix(router.module, (router,), Dense()), gate_up, down, top_k, names.stacked)
    if layer.tp == 1 and not names.stacked:  # every config is first recorded for one rank
        _check_formats(weights, layer.config)

    # A token has a row in each of its experts, and no kernel set pads a group. So no routing needs more than this.
    layer.row_activations += top_k * (2 * hidden + 3 * down.shape[1])
    layer.row_floats += 4 * count + 8 * top_k
    operation = operations.Experts((x,), layer.value(hidden), layer.declare(weights).name, top_k, normalize)
    return layer.all_reduce(layer.record(operation))


def _check_formats(weights: Experts, config: Dimensions) -> None:
    for first in (weights.gate_up, weights.down):
        for expert in range(weights.count):
            for module in (_module_of(expert, part) for part in first.parts):
                if config.format.of_module(module) != first.format:
                    raise UserError(f"The config quantizes {module} unlike {first.name}; Baton needs them alike.")


def _module_of(expert: int, first: Part) -> str:
    return first.module.replace(".experts.0.", f".experts.{expert}.")


@dataclass(frozen=True)
class Experts(Parameter):
    """Expert 0 stands for all, since a model has thousands and the plan records its layers many times."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    top_k: int
    stacked: bool

    @property
    def count(self) -> int:
        return self.router.shape[0]

    def tensors(self) -> Iterator[Expected]:
        yield from self.router.tensors()
        for first in (self.gate_up, self.down):
            if self.stacked:
                yield from (each._replace(shape=(self.count, *each.shape)) for each in first.tensors())
            else:
                yield from (each for matrix in self._of_each_expert(first) for each in matrix.tensors())

    def nbytes(self, dtype: str) -> int:
        return self.router.nbytes(dtype) + self.count * (self.gate_up.nbytes(dtype) + self.down.nbytes(dtype))

    def load(self, reader: Reader, kernels: Kernels) -> Mixture:
        return kernels.pack_experts(
            self.router.load(reader, kernels),
            (matrix.load(reader, kernels) for matrix in self._of_each_expert(self.gate_up)),
            (matrix.load(reader, kernels) for matrix in self._of_each_expert(self.down)),
        )

    def matrices(self, rows: int = 1) -> Iterator[tuple[Matrix, float]]:
        active = self.count * (1 - (1 - self.top_k / self.count) ** rows)  # if the router favours none
        yield from ((self.router, 1.0), (self.gate_up, active), (self.down, active))

    def _of_each_expert(self, first: Matrix) -> Iterator[Matrix]:
        for expert in range(self.count):
            yield replace(first, parts=tuple(self._part_of(expert, part) for part in first.parts))

    def _part_of(self, expert: int, first: Part) -> Part:
        if not self.stacked:
            return replace(first, module=_module_of(expert, first))
        outputs, inputs = first.stored_shape  # a stack is read as one tall matrix
        start, end = (expert * outputs + edge for edge in first.outputs)
        return replace(first, stored_shape=(self.count * outputs, inputs), outputs=(start, end))
