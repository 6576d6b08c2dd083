"""Latent attention, which keeps one row for each token, and the indexer that makes it sparse.

TP ranks divide the heads. Each computes and keeps the whole row, and runs the whole indexer, so all choose alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from baton.common.models.blocks import project_back
from baton.common.models.dense import Dense
from baton.common.models.format import Expected, Reader
from baton.common.models.layer import Layer, RowReaders
from baton.common.models.parameters import Matrix, Norm, Parameter, Vector
from baton.common.models.rope import Rope
from baton.common.models.state import State
from baton.kernels import operations
from baton.kernels.arithmetic import INTEGER_BITS
from baton.kernels.latent import LatentHeads, Rotation, RowForm
from baton.kernels.operations import Value

if TYPE_CHECKING:
    from baton.kernels.interface import Kernels

EPS = 1e-6
"""Of DeepSeek's norms inside attention, and of every indexer's, whatever the config's is."""


@dataclass(frozen=True)
class LatentShape:
    query_rank: int | None  # None: the queries come straight from the input
    rank: int
    content: int  # the features of a head's query and key that do not rotate
    rotary: int
    value: int
    interleaved: bool
    bias: bool
    eps: float  # of the norms of both latents


@dataclass(frozen=True)
class Indexer:
    heads: int
    head_size: int
    interleaved: bool


def latent_attention(
    layer: Layer, x: Value, shape: LatentShape, *, top_k: int = 0, indexer: Indexer | None = None
) -> Value:
    """With a `top_k`, a token attends to those that the `indexer` chooses, or without one, that the latest chose."""
    all_heads, rope = layer.config.heads, layer.config.ropes[layer.index]
    heads, row, query = all_heads // layer.tp, shape.rank + shape.rotary, shape.content + shape.rotary
    table = layer.rope_table(rope, shape.rotary).name

    state = layer.keep_rows("latent", row)
    norm = layer.declare(Norm(f"{layer.prefix}self_attn.kv_a_layernorm", shape.rank, offset=0))
    rows = _whole(layer, x, "kv_a_proj_with_mqa", row, bias=shape.bias)
    _write(layer, rows, state, RowForm(norm.name, None, shape.eps, Rotation(table, shape.rank, shape.interleaved)))

    source, query_matrix = x, "self_attn.q_proj"
    if shape.query_rank:
        source = _whole(layer, x, "q_a_proj", shape.query_rank, bias=shape.bias)
        source = layer.rms_norm(source, "self_attn.q_a_layernorm", eps=shape.eps)
        query_matrix = "self_attn.q_b_proj"
    if indexer:
        _choose(layer, x, source, indexer, Rotation(table, 0, indexer.interleaved))

    def own(size: int) -> tuple[int, int]:
        return layer.rank * heads * size, (layer.rank + 1) * heads * size

    queries = layer.linear(source, [layer.part(query_matrix, (all_heads * query, source.width), outputs=own(query))])
    expanded = shape.content + shape.value
    part = layer.part("self_attn.kv_b_proj", (all_heads * expanded, shape.rank), own(expanded))
    stored = Matrix(part.module, (part,), layer.config.format.of_module(part.module))
    matrices = layer.declare(HeadMatrices(stored.name, stored, heads, shape.content, shape.value))
    rotation = Rotation(table, shape.content, shape.interleaved)
    attention = LatentHeads(matrices.name, rotation, query**-0.5 * _sharpening(rope), top_k)
    result = layer.record(
        operations.LatentAttention((queries,), layer.value(heads * shape.value), state.name, attention)
    )

    layer.row_readers.append(RowReaders(heads, row, shape.rank, top_k))
    layer.row_activations += 2 * source.width + queries.width + result.width
    layer.row_floats += heads * (row + 2 * query + shape.value)
    if top_k:  # the choice, and its copies at a stage's edges
        layer.row_floats += 7 * top_k + 2 * x.width
    else:
        layer.attention_cost += heads * (row + shape.rank)
    return project_back(layer, result, "self_attn.o_proj", all_heads * shape.value, own(shape.value), bias=shape.bias)


def _choose(layer: Layer, x: Value, query_source: Value, indexer: Indexer, rotation: Rotation) -> None:
    """The authors also scale the scores, and turn queries and keys by a Hadamard matrix. Neither changes the choice."""
    size, name = indexer.head_size, f"{layer.prefix}self_attn.indexer.k_norm"
    state = layer.keep_rows("index", size)
    norm, bias = layer.declare(Norm(name, size, offset=0)), layer.declare(Vector(f"{name}.bias", size, (0, size)))
    _write(layer, _whole(layer, x, "indexer.wk", size), state, RowForm(norm.name, bias.name, EPS, rotation))
    queries = _whole(layer, query_source, "indexer.wq_b", indexer.heads * size)
    part = layer.part("self_attn.indexer.weights_proj", (indexer.heads, x.width))
    stored = layer.config.format.of_module(part.module, usually=False)
    weights = layer.multiply(x, Matrix(part.module, (part,), stored))
    layer.record(operations.ChooseTokens((weights, queries), weights, state.name, rotation))
    layer.row_readers.append(RowReaders(indexer.heads, size))
    layer.row_floats += 3 * queries.width
    layer.attention_cost += queries.width


def _whole(layer: Layer, x: Value, name: str, outputs: int, *, bias: bool = False) -> Value:
    return layer.linear(x, [layer.part(f"self_attn.{name}", (outputs, x.width))], bias=bias)


def _write(layer: Layer, rows: Value, state: State, form: RowForm) -> None:
    layer.row_floats += 5 * rows.width
    layer.record(operations.WriteRows((rows,), rows, state.name, form))


def _sharpening(rope: Rope) -> float:
    """With `mscale_all_dim`, YaRN scales the whole of each query and key, and not just the features that rotate."""
    if rope.rope_type == "default":
        return 1.0
    return (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1.0))) ** 2


@dataclass(frozen=True)
class HeadMatrices(Parameter):
    """The stored matrix that expands a latent into each head's key and value, taken apart for the absorbed form.

    The keys' part is transposed, which no quantized format allows, so both parts are held unquantized. A quantized
    weight times its scale has more digits than the checkpoint's type, so it keeps as many as the kernels multiply by.
    """

    stored: Matrix
    heads: int
    content: int
    value: int

    def tensors(self) -> Iterator[Expected]:
        return self.stored.tensors()

    def nbytes(self, dtype: str) -> int:
        rank = self.stored.shape[1]
        if self.stored.format != Dense():
            dtype = "int16" if dtype in INTEGER_BITS else "float32"
        return self.heads * (Dense().nbytes(rank, self.content, dtype) + Dense().nbytes(self.value, rank, dtype))

    def load(self, reader: Reader, kernels: Kernels) -> object:
        import torch

        weight = self.stored.format.read(reader, self.stored.parts)
        if not isinstance(weight, torch.Tensor):
            weight = weight.dequantize().to(torch.float16 if kernels.arithmetic == "int16" else kernels.dtype)
        by_head = weight.view(self.heads, self.content + self.value, -1)
        return kernels.pack_heads(by_head[:, : self.content].mT.contiguous(), by_head[:, self.content :].contiguous())

    def matrices(self, rows: int = 1) -> Iterator[tuple[Matrix, float]]:
        yield self.stored, 1.0
