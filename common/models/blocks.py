"""What most families' layers are made of, and how TP ranks divide it: attention, convolution and the gated MLP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Self

from baton.common.messages import Range
from baton.common.models.dense import Dense
from baton.common.models.format import Format, Part
from baton.common.models.layer import Layer
from baton.common.models.parameters import Matrix, Vector
from baton.kernels.gate import Gate
from baton.kernels.operations import Value

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")


def self_attention(
    layer: Layer,
    x: Value,
    *,
    qkv: str | Sequence[str] = QKV,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: bool = False,
    joint_qk_norm: bool = False,
    v_norm: bool = False,
    keys_as_values: bool = False,
    sinks: bool = False,
    gated: bool = False,
    rotate: bool = True,
    scale: float | None = None,
    kv_heads: int | None = None,
    head_size: int | None = None,
) -> Value:
    """`qkv` names three matrices, or the one that holds them all. The default `scale` is 1 / sqrt(head size).

    `kv_heads` and `head_size` are for a layer whose heads differ from the config's. `qk_norm` normalises each head by
    itself, and `joint_qk_norm` all of them together. If it is `gated`, each head of the queries' matrix is followed by
    the gates of that head's result.
    """
    config = layer.config
    kv = layer.keep_kv(config.windows[layer.index], heads=kv_heads, head_size=head_size)
    size = kv.head_size
    width = config.heads // layer.tp * size
    own_queries = (layer.rank * width, (layer.rank + 1) * width)
    first, last = kv_heads_of(kv.heads, layer.tp, layer.rank)
    own_keys = (first * size, last * size)
    widths = (config.heads * size, kv.heads * size, kv.heads * size)
    own = (own_queries, own_keys) if keys_as_values else (own_queries, own_keys, own_keys)

    parts = side_by_side(layer, qkv, widths[: len(own)], own, inputs=x.width)
    if gated:
        parts[:1], gate_parts = _queries_and_gates(parts[0], size)
    projected = layer.linear(x, parts, bias=qkv_bias)
    if joint_qk_norm:
        q_norm = Vector(f"{layer.prefix}self_attn.q_norm.weight", widths[0], own_queries)
        layer.joint_norm(projected, q_norm, Vector(f"{layer.prefix}self_attn.k_norm.weight", widths[1], own_keys))
    norms = ("self_attn.q_norm", "self_attn.k_norm") if qk_norm else ()
    rope = config.ropes[layer.index] if rotate else None
    queries = layer.rope_write(projected, kv, rope, *norms, v_norm=v_norm, keys_as_values=keys_as_values)
    scale = size**-0.5 if scale is None else scale
    result = layer.attention(queries, kv, scale=scale, sinks="self_attn.sinks" if sinks else None)
    if gated:
        layer.sigmoid_gate(result, layer.linear(x, gate_parts, bias=qkv_bias, use="gates"))
    return project_back(layer, result, "self_attn.o_proj", widths[0], own_queries, bias=out_bias)


def _queries_and_gates(ungated: Part, head_size: int) -> tuple[list[Part], list[Part]]:
    """Each head of `ungated` in a matrix that is twice as tall."""
    (outputs, inputs), (first, end) = ungated.stored_shape, ungated.outputs
    halves = [
        replace(ungated, stored_shape=(2 * outputs, inputs), outputs=(start, start + head_size))
        for start in range(2 * first, 2 * end, head_size)
    ]
    return halves[::2], halves[1::2]


def short_convolution(layer: Layer, x: Value, *, length: int, bias: bool) -> Value:
    """Each rank takes an equal run of the channels, and so of the snapshot."""
    channels = layer.config.hidden_size
    own = layer.rank * channels // layer.tp, (layer.rank + 1) * channels // layer.tp
    x = layer.linear(x, side_by_side(layer, "conv.in_proj", (channels,) * 3, (own,) * 3), bias=bias)
    x = layer.short_conv(x, "conv.conv", channels=channels, own=own, length=length, bias=bias)
    return project_back(layer, x, "conv.out_proj", channels, own, bias=bias)


@dataclass(frozen=True)
class Mlp:
    """An MLP as a checkpoint stores it. `gate_up` names the gate's matrix and up's, or the one that holds all."""

    gate_up: str | tuple[str, ...]
    down: str
    width: int
    gate: Gate = Gate.SILU
    bias: bool = False
    interleaved: bool = False  # whether the outputs of that one matrix alternate between the gate's and up's
    stacked: Format | None = None  # of an expert that checkpoints always stack, where they leave it unquantized

    @classmethod
    def under(cls, module: str, width: int, *, gate: Gate = Gate.SILU, bias: bool = False) -> Self:
        """With Llama's names."""
        up = f"{module}.up_proj"
        return cls((f"{module}.gate_proj", up) if gate.paired else up, f"{module}.down_proj", width, gate, bias)

    def slices(self, layer: Layer, ranks: int) -> tuple[Range, ...]:
        """It is cut unevenly if need be, so that no group of a quantized matrix, and no vector, is split."""
        return divide(self.width, ranks, grain=layer.config.format.grain() or math.gcd(self.width, 16))

    def matrices(self, layer: Layer, features: int, own: Range) -> tuple[Matrix, Matrix]:
        """One slice of both. The slices' results are summed, so only the first has the last bias."""
        start, end = own
        if self.interleaved:
            parts = side_by_side(layer, self.gate_up, [2 * self.width], [(2 * start, 2 * end)], features)
        else:
            halves = 2 if self.gate.paired else 1
            parts = side_by_side(layer, self.gate_up, [self.width] * halves, [own] * halves, features)
        gate_up = replace(layer.matrix(parts, bias=self.bias, gate=self.gate), interleaved=self.interleaved)
        part = layer.part(self.down, (features, self.width), inputs=own)
        down = layer.matrix([part], bias=self.bias and start == 0)
        return self._as_stacked(layer, gate_up), self._as_stacked(layer, down)

    def _as_stacked(self, layer: Layer, matrix: Matrix) -> Matrix:
        if self.stacked is None:
            return matrix
        formats = layer.config.format
        stored = formats.of_module(matrix.name, usually=False)
        return replace(matrix, format=formats.in_memory(self.stacked if stored == Dense() else stored, matrix.parts))


def mlp(layer: Layer, x: Value, stored: Mlp) -> Value:
    gate_up, down = stored.matrices(layer, x.width, stored.slices(layer, layer.tp)[layer.rank])
    return layer.all_reduce(layer.multiply(layer.multiply(x, gate_up), down))


def gated_mlp(
    layer: Layer, x: Value, *, gate_up: str | tuple[str, str] = GATE_UP, gate: Gate = Gate.SILU, bias: bool = False
) -> Value:
    """Llama's."""
    return mlp(layer, x, Mlp(gate_up, "mlp.down_proj", layer.config.intermediate_size, gate, bias))


def kv_heads_of(kv_heads: int, tp: int, rank: int) -> Range:
    """With more ranks than KV heads, neighbouring ranks hold the same head."""
    first = rank * kv_heads // tp
    return first, first + max(kv_heads // tp, 1)


@cache
def divide(total: int, ranks: int, grain: int = 1) -> tuple[Range, ...]:
    """A run for each rank, as equal as cuts at multiples of `grain` allow. With too few grains, some are empty."""
    grains = math.ceil(total / grain)
    return tuple(pairwise(min(grains * rank // ranks * grain, total) for rank in range(ranks + 1)))


def longest(runs: Sequence[Range]) -> int:
    return max(end - start for start, end in runs)


def side_by_side(
    layer: Layer, names: str | Sequence[str], widths: Sequence[int], own: Sequence[Range], inputs: int | None = None
) -> list[Part]:
    """This rank's outputs of matrices that are stored apart, or fused under one name.

    They all read the same `inputs`, by default as many as the residual stream has.
    """
    hidden = inputs or layer.config.hidden_size
    parts = []
    for place, (start, end) in enumerate(own):
        if isinstance(names, str):
            offset = sum(widths[:place])
            parts.append(layer.part(names, (sum(widths), hidden), outputs=(offset + start, offset + end)))
        else:
            parts.append(layer.part(names[place], (widths[place], hidden), outputs=(start, end)))
    return parts


def project_back(layer: Layer, x: Value, name: str, width: int, own: Range, *, bias: bool) -> Value:
    """The ranks' results are summed, so only one of them may add the bias."""
    part = layer.part(name, (layer.config.hidden_size, width), inputs=own)
    return layer.all_reduce(layer.linear(x, [part], bias=bias and layer.rank == 0))
