"""Gated DeltaNet and Mamba 2: a short convolution, the recurrence, and a gated norm.

Heads that share their queries and keys are a group. Weights, activations and snapshots all go group by group, whatever
order the checkpoint has, so a TP rank's share of each is a run of whole groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec

from baton.common.errors import UserError
from baton.common.messages import Range
from baton.common.models.blocks import project_back
from baton.common.models.dtypes import FLOATS
from baton.common.models.format import Expected, Reader
from baton.common.models.layer import Layer
from baton.common.models.parameters import Parameter, Taps, Vector
from baton.kernels import operations
from baton.kernels.operations import Value
from baton.kernels.recurrence import VALUE_GRAIN, Recurrence

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.interface import Kernels

HeadCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]
KeySize = Annotated[int, msgspec.Meta(ge=1, le=512, multiple_of=8)]
ValueSize = Annotated[int, msgspec.Meta(ge=1, le=1024, multiple_of=VALUE_GRAIN)]
ConvLength = Annotated[int, msgspec.Meta(ge=1, le=64)]


class _Section(NamedTuple):
    """Outputs of a stored matrix, of which each group has `width`."""

    module: str
    stored_outputs: int
    first: int  # of group 0's
    stride: int  # from one group's to the next
    width: int

    def of(self, group: int) -> Range:
        start = self.first + group * self.stride
        return start, start + self.width


def _in_turn(module: str, groups: int, *widths: int) -> list[_Section]:
    """A matrix that holds all groups' first section, then all their second, and so on."""
    starts = [0, *accumulate(groups * width for width in widths)]
    return [_Section(module, starts[-1], starts[place], width, width) for place, width in enumerate(widths)]


def _by_group(module: str, groups: int, *widths: int) -> list[_Section]:
    """A matrix that holds all the first group's sections, then all the second's, and so on."""
    starts = [0, *accumulate(widths)]
    return [_Section(module, groups * starts[-1], starts[place], starts[-1], w) for place, w in enumerate(widths)]


def group_shape(heads: int, groups: int, key_size: int, value_size: int, *, delta_rule: bool) -> Recurrence:
    if heads % groups:
        raise UserError(f"The {heads} heads of the model's recurrent layers cannot form {groups} equal groups.")
    return Recurrence(heads // groups, key_size, value_size, delta_rule)


def gated_delta_net(layer: Layer, x: Value, shape: Recurrence, *, groups: int, conv_length: int, fused: bool) -> Value:
    """Qwen3-Next has two `fused` matrices where Qwen3.5 has four."""
    block = _Block(layer, "linear_attn", shape, groups, bias=False)
    widths = shape.key_size, shape.key_size, shape.values
    if fused:
        *inputs, gates = _by_group("in_proj_qkvz", groups, *widths, shape.values)
        controls = _by_group("in_proj_ba", groups, shape.controls)
    else:
        inputs, (gates,) = _in_turn("in_proj_qkv", groups, *widths), _in_turn("in_proj_z", groups, shape.values)
        controls = _in_turn("in_proj_b", groups, shape.heads) + _in_turn("in_proj_a", groups, shape.heads)
    channels = _in_turn("conv1d", groups, *widths)
    mixed = block.convolve(block.project(x, inputs, "inputs"), channels, conv_length, bias=False)
    y = block.recur(block.project(x, controls, "controls"), mixed)
    return block.finish(y, block.project(x, [gates], "gates"), per_head=True)


def mamba2(
    layer: Layer, x: Value, shape: Recurrence, *, groups: int, conv_length: int, bias: bool, conv_bias: bool
) -> Value:
    """Its C, B and x are the queries, keys and values, and its dt is the control."""
    block = _Block(layer, "mixer", shape, groups, bias)
    widths = shape.values, shape.key_size, shape.key_size
    gates, *inputs, controls = _in_turn("in_proj", groups, shape.values, *widths, shape.heads)
    channels = _in_turn("conv1d", groups, *widths)
    mixed = block.convolve(block.project(x, inputs[::-1], "inputs"), channels[::-1], conv_length, bias=conv_bias)
    y = block.recur(block.project(x, [controls], "controls"), mixed)
    return block.finish(y, block.project(x, [gates], "gates"), per_head=False)


class _Block:
    """Records one rank's groups of the block whose weights lie under `module`."""

    def __init__(self, layer: Layer, module: str, shape: Recurrence, groups: int, bias: bool) -> None:
        self._layer, self._module, self._shape, self._groups, self._bias = layer, module, shape, groups, bias
        first = layer.rank * groups // layer.tp
        self._own = range(first, first + max(groups // layer.tp, 1))  # `tp_obstacle` refuses ranks that share a group

    def project(self, x: Value, sections: Sequence[_Section], use: str) -> Value:
        parts = []
        for section, outputs in self._runs(sections):
            parts.append(self._layer.part(self._name(section.module), (section.stored_outputs, x.width), outputs))
        result = self._layer.linear(x, parts, bias=self._bias, use=use)
        self._layer.row_activations += result.width
        return result

    def convolve(self, x: Value, channels: Sequence[_Section], length: int, *, bias: bool) -> Value:
        layer, name = self._layer, self._name("conv1d")
        own = tuple(run for _, run in self._runs(channels))
        taps = layer.declare(Taps(layer.prefix + name, channels[0].stored_outputs, own, length, bias))
        ring = self._keep("conv1d", self._shape.inputs, rows=length - 1)
        layer.row_floats += 5 * x.width
        return layer.record(operations.ShortConv((x,), layer.value(x.width), ring, taps.name, gated=False))

    def recur(self, controls: Value, x: Value) -> Value:
        layer, shape = self._layer, self._shape
        heads, own = self._groups * shape.heads, self._share(shape.heads)
        weights = layer.declare(Decays(layer.prefix + self._module, heads, own, has_skips=not shape.delta_rule))
        states = self._keep("states", shape.tile_floats, rows=shape.tiles, tentative_rows=0)
        pending = self._keep("pending", shape.pending_floats, rows=0)
        result = layer.value(len(self._own) * shape.values)
        layer.row_floats += len(self._own) * shape.prepared_floats + result.width
        return layer.record(operations.Recur((controls, x), result, states, pending, weights.name, shape))

    def finish(self, y: Value, gates: Value, *, per_head: bool) -> Value:
        """The norm is of each head, with one weight for all, and then gated. Or it is of each group, once gated."""
        layer, shape = self._layer, self._shape
        width, own = self._groups * shape.values, self._share(shape.values)
        size, stored = (shape.value_size, shape.value_size) if per_head else (shape.values, width)
        weight = layer.declare(Vector(layer.prefix + self._name("norm.weight"), stored, own))
        layer.record(operations.GatedNorm((y, gates), y, weight.name, size, layer.config.eps, gate_first=not per_head))
        return project_back(layer, y, self._name("out_proj"), width, own, bias=self._bias)

    def _keep(self, name: str, width: int, *, rows: int, tentative_rows: int = 1) -> str:
        shape = {"heads": self._groups, "head_size": width, "rows": rows, "tentative_rows": tentative_rows}
        return self._layer.keep_snapshot(self._name(name), **shape, heads_apart=True).name

    def _runs(self, sections: Sequence[_Section]) -> list[tuple[_Section, Range]]:
        """This rank's outputs, group by group. Neighbours are joined, so that fewer quantized blocks are cut."""
        runs: list[tuple[_Section, Range]] = []
        for group in self._own:
            for section in sections:
                start, end = section.of(group)
                if runs and runs[-1][0].module == section.module and runs[-1][1][1] == start:
                    _, (start, _) = runs.pop()
                runs.append((section, (start, end)))
        return runs

    def _share(self, of_each_group: int) -> Range:
        return self._own.start * of_each_group, self._own.stop * of_each_group

    def _name(self, name: str) -> str:
        return f"{self._module}.{name}"


@dataclass(frozen=True)
class Decays(Parameter):
    """Each head's slope, bias and skip, as float32 [3, heads]."""

    heads: int
    own: Range
    has_skips: bool

    def tensors(self) -> Iterator[Expected]:
        for suffix in ("A_log", "dt_bias", "D")[: 2 + self.has_skips]:
            yield Expected(f"{self.name}.{suffix}", (self.heads,), FLOATS)

    def nbytes(self, dtype: str) -> int:
        return 4 * 3 * (self.own[1] - self.own[0])

    def load(self, reader: Reader, kernels: Kernels) -> Tensor:
        import torch

        weights = torch.zeros(3, self.heads)
        for row, stored in enumerate(self.tensors()):
            weights[row] = reader.vector(stored.name, self.heads)
        weights[0] = -weights[0].double().exp()  # in float32, the last bit would depend on the processor
        return weights[:, slice(*self.own)].contiguous().to(kernels.device)
