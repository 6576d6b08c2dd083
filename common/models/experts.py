"""A mixture of experts: MLPs, of which a router chooses a few for each token.

A TP rank has either a slice of every expert, or some of the experts whole. Every rank routes every token, and computes
what it has of that token's experts, so one all-reduce completes the sum in both layouts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import msgspec

from baton.common.errors import UserError
from baton.common.messages import Range
from baton.common.models.blocks import Mlp, divide, longest
from baton.common.models.dense import Float32
from baton.common.models.dimensions import Dimensions
from baton.common.models.dtypes import FLOATS
from baton.common.models.format import Expected, Reader
from baton.common.models.layer import Layer
from baton.common.models.parameters import Matrix, Parameter
from baton.common.models.stacks import of_expert
from baton.kernels import operations
from baton.kernels.operations import Value
from baton.kernels.routing import MAX_EXPERTS, Routing

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.interface import Kernels, Mixture

ExpertCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_EXPERTS)]


@dataclass(frozen=True)
class Router:
    module: str
    count: int  # of the experts
    routing: Routing
    bias: bool = False
    correction: str | None = None  # this and `scales` name tensors with a number for each expert, as `Routing` says
    scales: str | None = None


@dataclass(frozen=True)
class Latent:
    """The projections into and out of a narrower space that the routed experts work in."""

    into: str
    back: str
    width: int
    bias: bool = False


def mixture(
    layer: Layer,
    x: Value,
    router: Router,
    first_expert: Mlp,
    *,
    shared: Mlp | None = None,
    shared_gate: str | None = None,
    latent: Latent | None = None,
    router_input: Value | None = None,
) -> Value:
    """`first_expert` has ".experts.0." in its names. Every token also passes through the `shared` expert.

    `shared_gate` names a matrix of one output, by whose sigmoid the shared expert's result is multiplied.
    """
    router_input = router_input or x
    if latent:
        # Every rank holds both projections whole. The second is linear, so it may take a partial sum.
        narrow = layer.linear(x, [layer.part(latent.into, (latent.width, x.width))], bias=latent.bias)
        narrow = _routed(layer, router_input, narrow, router, first_expert)
        back = layer.part(latent.back, (x.width, latent.width))
        total = layer.linear(narrow, [back], bias=latent.bias and layer.rank == 0)
    else:
        total = _routed(layer, router_input, x, router, first_expert)
    if shared:
        _add_shared(layer, total, x, shared, shared_gate)
    return layer.all_reduce(total)


def _add_shared(layer: Layer, total: Value, x: Value, shared: Mlp, shared_gate: str | None) -> None:
    start, end = shared.slices(layer, layer.tp)[layer.rank]
    if start == end:  # it has fewer quantized groups than there are ranks
        return
    gate_up, down = shared.matrices(layer, x.width, (start, end))
    result = layer.multiply(layer.multiply(x, gate_up), down)
    if shared_gate:
        gate = layer.part(shared_gate, (1, x.width))
        stored = layer.config.format.of_module(gate.module, usually=False)
        layer.sigmoid_gate(result, layer.multiply(x, Matrix(gate.module, (gate,), stored)))
    layer.add(total, result)


def _ranks_per_expert(layer: Layer, expert: Mlp, count: int) -> int:
    """Slices keep the ranks equally busy whatever the routing, so they stay unless whole experts are more even."""
    tp = layer.tp
    # 1, unless there are more ranks than experts.
    fewest = next(ranks for ranks in range(1, tp + 1) if tp % ranks == 0 and count * ranks >= tp)
    slices = expert.slices(layer, tp)
    if layer.whole_experts or any(start == end for start, end in slices):
        return fewest
    most_if_whole = longest(divide(count, tp // fewest)) * longest(expert.slices(layer, fewest))
    return fewest if most_if_whole < count * longest(slices) else tp


def _routed(layer: Layer, router_input: Value, x: Value, router: Router, first_expert: Mlp) -> Value:
    """This rank's part of the sum."""
    routing = router.routing
    if obstacle := routing.obstacle(router.count):
        raise UserError(f"The model's config {obstacle}.")
    part = layer.part(router.module, (router.count, router_input.width))
    # Rounding here can change a token's experts, which moves its logprob far more than rounding elsewhere.
    matrix = Matrix(part.module, (part,), Float32(), router.bias)
    sharers = _ranks_per_expert(layer, first_expert, router.count)
    team, place = divmod(layer.rank, sharers)
    own = divide(router.count, layer.tp // sharers)[team]
    gate_up, down = first_expert.matrices(layer, x.width, first_expert.slices(layer, sharers)[place])
    correction, scales = (name and layer.prefix + name for name in (router.correction, router.scales))
    weights = Experts(part.module, matrix, gate_up, down, own, routing.top_k, correction, scales)
    if layer.tp == 1 and not first_expert.stacked:  # every config is first recorded for one rank
        _check_formats(weights, layer.config)

    # A token has a row in each of its experts, and no kernel set pads a group. So no routing needs more than this.
    layer.row_activations += routing.top_k * (2 * x.width + 3 * down.shape[1])
    layer.row_floats += router_input.width + 7 * router.count + 8 * routing.top_k
    layer.own_experts.append(own)
    name = layer.declare(weights).name
    chosen = layer.keep_routed_experts(routing.top_k, router.count)
    return layer.record(operations.Experts((router_input, x), layer.value(x.width), chosen.name, name, routing))


def _check_formats(weights: Experts, config: Dimensions) -> None:
    for first in (weights.gate_up, weights.down):
        stored = config.format.of_module(first.name)
        for expert in range(weights.count):
            for module in (of_expert(part.module, expert) for part in first.parts):
                if config.format.of_module(module) != stored:
                    raise UserError(f"The config quantizes {module} unlike {first.name}; Baton needs them alike.")


@dataclass(frozen=True)
class Experts(Parameter):
    """Expert 0 stands for all, since a model has thousands and the plan records its layers many times."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    own: Range  # the experts that this rank has those matrices of
    top_k: int
    correction: str | None
    scales: str | None

    @property
    def count(self) -> int:
        return self.router.shape[0]

    @property
    def held(self) -> range:
        return range(*self.own)

    def tensors(self) -> Iterator[Expected]:
        yield from self.router.tensors()
        yield from (Expected(name, (self.count,), FLOATS) for name in self._vectors)
        for first in (self.gate_up, self.down):
            yield from (each for matrix in self._of_each_expert(first) for each in matrix.tensors())

    def nbytes(self, dtype: str) -> int:
        routing = self.router.nbytes(dtype) + 4 * self.count * len(self._vectors)
        return routing + len(self.held) * (self.gate_up.nbytes(dtype) + self.down.nbytes(dtype))

    def load(self, reader: Reader, kernels: Kernels) -> Mixture:
        def vector(name: str | None) -> Tensor | None:
            return reader.vector(name, self.count).to(kernels.device) if name else None

        return kernels.pack_experts(
            self.router.load(reader, kernels),
            (matrix.load(reader, kernels) for matrix in self._of_each_expert(self.gate_up)),
            (matrix.load(reader, kernels) for matrix in self._of_each_expert(self.down)),
            vector(self.correction),
            vector(self.scales),
            self.held,
        )

    def matrices(self, rows: int = 1) -> Iterator[tuple[Matrix, float]]:
        active = len(self.held) * (1 - (1 - self.top_k / self.count) ** rows)  # if the router favours none
        yield from ((self.router, 1.0), (self.gate_up, active), (self.down, active))

    @property
    def _vectors(self) -> list[str]:
        return [name for name in (self.correction, self.scales) if name]

    def _of_each_expert(self, first: Matrix) -> Iterator[Matrix]:
        for expert in self.held:
            parts = tuple(replace(part, module=of_expert(part.module, expert)) for part in first.parts)
            yield replace(first, parts=parts)
