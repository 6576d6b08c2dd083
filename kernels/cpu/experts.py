"""A mixture of experts as the extension takes it, once its matrices are known to fit together."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from baton.kernels.cpu import arguments
from baton.kernels.cpu.arguments import Fields, PackedLinear, address
from baton.kernels.interface import Linear, Mixture, Place, RowPlace
from baton.kernels.routing import MAX_EXPERTS, Routing


@dataclass(frozen=True)
class PackedMixture(Mixture):
    router: PackedLinear
    gate_up: tuple[PackedLinear, ...]
    down: tuple[PackedLinear, ...]

    @cached_property
    def fields(self) -> Fields:
        gate_up, down = (tuple(matrix.fields for matrix in matrices) for matrices in (self.gate_up, self.down))
        correction = address("the router's correction", self.correction, torch.float32, self.router.outputs)
        scales = address("the experts' scales", self.scales, torch.float32, self.router.outputs)
        return self.router.fields, gate_up, down, self.own.start, correction, scales


def pack(
    router: Linear,
    gate_up: Iterable[Linear],
    down: Iterable[Linear],
    correction: Tensor | None,
    scales: Tensor | None,
    own: range,
    isa: str,
) -> PackedMixture:
    router = arguments.packed(router, isa)
    ups, downs = ([arguments.packed(matrix, isa) for matrix in matrices] for matrices in (gate_up, down))
    if not 0 <= own.start < own.stop <= router.outputs:
        raise ValueError(f"Expected some of the router's {router.outputs} experts.")
    if router.gate or router.outputs > MAX_EXPERTS or not len(ups) == len(downs) == len(own):
        raise ValueError(
            f"Expected a router without a gate, and two matrices for each of at most {MAX_EXPERTS} outputs."
        )
    width, inner = ups[0].inputs, downs[0].inputs
    for matrices, shape in ((ups, (width, inner)), (downs, (inner, width))):
        if {(matrix.inputs, matrix.results) for matrix in matrices} != {shape}:
            raise ValueError(f"Expected every expert to take {width} features to {inner}, and back.")
        if len({matrix.integer for matrix in matrices}) > 1:
            raise ValueError("Experts in float32 cannot be mixed with experts that are multiplied as integers.")
    return PackedMixture(router, correction, scales, own, tuple(ups), tuple(downs))


def mixture_fields(
    weights: Mixture, isa: str, routing: Routing, router_width: int, width: int, chosen: Place | None
) -> Fields:
    if not isinstance(weights, PackedMixture) or weights.gate_up[0].inputs != width:
        raise ValueError(f"Expected experts for {width} features, packed by the native kernels.")
    if arguments.packed(weights.router, isa).inputs != router_width:
        raise ValueError(f"Expected a router for {router_width} features.")
    if obstacle := routing.obstacle(weights.router.outputs):
        raise ValueError(f"Cannot choose experts: the mixture {obstacle}.")
    rule = routing.top_k, routing.normalize, routing.scores, routing.groups, routing.top_groups, routing.scale
    return *weights.fields, rule, _chosen_fields(chosen, routing.top_k)


def _chosen_fields(place: Place | None, top_k: int) -> Fields:
    if place is None:
        return 0, 0, 0, 0, 0
    if not isinstance(place, RowPlace) or place.rows.dtype not in (torch.uint8, torch.int16):
        raise ValueError("Expected pages of plain rows of integers for the chosen experts.")
    rows = place.rows
    start = address("a page of chosen experts", rows[0], rows.dtype, place.page_size, top_k)
    return start, len(rows), rows.stride(0), place.page_size, rows.itemsize
