"""Latent and sparse attention as the extension takes them, once their shapes are known to fit together."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from baton.kernels.cpu import arguments
from baton.kernels.cpu.arguments import Fields, PackedLinear, address, matrix_shape
from baton.kernels.interface import Place, RowPlace
from baton.kernels.latent import LatentHeads, Rotation, RowForm


@dataclass(frozen=True)
class PackedHeads:
    """One matrix of each kind for each head."""

    into_latent: tuple[PackedLinear, ...]
    out_of_latent: tuple[PackedLinear, ...]

    @property
    def results(self) -> int:
        return sum(matrix.outputs for matrix in self.out_of_latent)

    @cached_property
    def fields(self) -> Fields:
        return tuple(tuple(matrix.fields for matrix in each) for each in (self.into_latent, self.out_of_latent))


def writer_fields(form: RowForm, width: int, weights: Mapping[str, Any], place: Place) -> Fields:
    weight = weights[form.norm]
    length = len(weight)
    if not 0 < length <= width:
        raise ValueError(f"A norm of {length} features does not fit rows of {width}.")
    bias = address("the norm's bias", weights[form.bias] if form.bias else None, torch.float32, length)
    norm = address("the norm's weight", weight, torch.float32, length), bias, length, form.eps
    return norm, _rotation_fields(form.rotation, weights, width), _pool_fields(place, width)


def indexer_fields(rotation: Rotation, heads: int, features: int, weights: Mapping[str, Any], place: Place) -> Fields:
    size, rest = divmod(features, heads)
    if rest:
        raise ValueError(f"Queries of {features} features cannot be divided among {heads} heads.")
    return heads, _rotation_fields(rotation, weights, size), _pool_fields(place, size)


def attention_fields(
    attention: LatentHeads, widths: tuple[int, int], weights: Mapping[str, Any], place: Place, isa: str
) -> Fields:
    """`widths` are those of the queries and of the result."""
    matrices, rotary = weights[attention.matrices], weights[attention.rotation.table].shape[-1]
    into, out_of = (arguments.packed(each[0], isa) for each in (matrices.into_latent, matrices.out_of_latent))
    heads, rank = len(matrices.into_latent), into.outputs
    expected = heads * (into.inputs + rotary), heads * out_of.outputs
    if widths != expected or attention.rotation.start != into.inputs:
        raise ValueError("The matrices were made for other heads than the layer's.")
    if rank % 16 or out_of.inputs != rank or len(matrices.out_of_latent) != heads:
        raise ValueError("Expected two matrices for each head, and one latent whose size is a multiple of 16.")
    rotation = _rotation_fields(attention.rotation, weights, into.inputs + rotary)
    return *matrices.fields, rotation, attention.scale, attention.top_k, _pool_fields(place, rank + rotary)


def _rotation_fields(rotation: Rotation, weights: Mapping[str, Any], head_size: int) -> Fields:
    table = weights[rotation.table]
    positions, width = matrix_shape("the RoPE table", table)
    if width % 2 or not 0 <= rotation.start <= head_size - width:
        raise ValueError(f"A RoPE table of width {width} does not fit heads of size {head_size}.")
    start = address("the RoPE table", table, torch.float32, positions, width)
    return start, positions, width, rotation.start, rotation.interleaved


def _pool_fields(place: Place, width: int) -> Fields:
    """As a pool of one layer and one head."""
    if not isinstance(place, RowPlace) or width % 16:
        raise ValueError(f"Expected pages of plain rows, whose width is a multiple of 16, for rows of {width}.")
    rows = place.rows
    start = address("a page of rows", rows[0], rows.dtype, place.page_size, width)
    return start, 0, 1, len(rows), 0, rows.stride(0), place.page_size, 1, width, arguments.kv_format(rows.dtype)
