"""Streams one shard's weights from disk into a kernel set's form, one matrix at a time.

Files are read, not mapped: mapped pages would count as resident for as long as the mapping lived.

A rank reads only its own layers, so its peak is its weights plus twice the largest tensor.
"""

import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.common.checkpoints.files import Stored
from baton.common.checkpoints.store import load_through_store
from baton.common.models.dtypes import DTYPES
from baton.common.models.format import Part
from baton.common.models.shard import ModelShard
from baton.kernels.interface import Kernels, Linear

BAND_BYTES = 1 << 22
TORCH_NAMES = {"fp8": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, TORCH_NAMES.get(name, name))
    return dtype


@dataclass(frozen=True)
class Weights:
    """A shard of a model, loaded."""

    shard: ModelShard
    by_name: dict[str, Any]  # one for each of the shard's parameters

    @property
    def embedding(self) -> Linear | None:
        return self.by_name[self.shard.embedding.name] if self.shard.embedding else None

    @property
    def lent_embedding(self) -> Linear | None:
        return self.by_name[self.shard.lent_embedding.name] if self.shard.lent_embedding else None

    @property
    def lent_head(self) -> Linear | None:
        return self.by_name[self.shard.lent_head.name] if self.shard.lent_head else None

    @property
    def norm(self) -> Tensor | None:
        return self.by_name[self.shard.norm.name] if self.shard.norm else None

    @property
    def head(self) -> Linear | None:
        return self.by_name[self.shard.head.name] if self.shard.head else None


def load_weights(
    shard: ModelShard, tensors: Mapping[str, Stored], kernels: Kernels, dtype: str, store: Path | None = None
) -> Weights:
    """Reads and packs only what the host's `store` lacks. Without one, the weights are this process's own."""
    reader = FileReader(tensors, dtype)
    if store is None:
        return Weights(shard, {name: parameter.load(reader, kernels) for name, parameter in shard.parameters.items()})
    # A store serves one version, whose options are the same on every stage. The digests tell a draft from its target.
    packer = (kernels.name, getattr(kernels, "isa", None))
    makers = {}
    for parameter in shard.parameters.values():
        digests = [tensors[each.name].digests for each in parameter.tensors()]
        makers[repr((packer, parameter, digests))] = partial(parameter.load, reader, kernels)
    return Weights(shard, dict(zip(shard.parameters, load_through_store(store, makers, kernels.device), strict=True)))


class FileReader:
    def __init__(self, tensors: Mapping[str, Stored], dtype: str) -> None:
        self.tensors = tensors
        self.dtype = dtype  # that unquantized matrices are to have
        # One buffer for all reads. Buffers that came and went would leave holes between the weights on the heap.
        widest = max(map(_row_bytes, tensors.values()))
        self._buffer = torch.empty(max(BAND_BYTES, widest), dtype=torch.uint8)

    def content(self, name: str) -> bytes:
        return self.tensors[name].content()

    def stored_dtype(self, name: str) -> str:
        return self.tensors[name].dtype

    def vector(self, name: str, length: int) -> Tensor:
        vector = torch.empty(length, dtype=torch.float32)
        self.fill(vector[:, None], name)
        return vector

    def bias(self, parts: Sequence[Part]) -> Tensor:
        whole = [self.vector(f"{part.module}.bias", part.stored_shape[0]) for part in parts]
        return torch.cat([bias[slice(*part.outputs)] for bias, part in zip(whole, parts, strict=True)])

    def join(
        self,
        parts: Sequence[Part],
        suffix: str,
        dtype: str,
        *,
        per_element: tuple[int, int] = (1, 1),
        transposed: bool = False,
    ) -> Tensor:
        """One of a matrix's tensors, with its parts joined output after output.

        One element stands for `per_element` outputs and inputs. Rows are outputs, or inputs if `transposed`.
        """
        per_output, per_input = per_element
        outputs = [part.shape[0] // per_output for part in parts]
        inputs = parts[0].shape[1] // per_input
        shape = (inputs, sum(outputs)) if transposed else (sum(outputs), inputs)
        whole = own_pages(shape, torch_dtype(dtype))
        for part, target in zip(parts, torch.split(whole, outputs, dim=int(transposed)), strict=True):
            row, column = part.outputs[0] // per_output, part.inputs[0] // per_input
            if transposed:
                row, column = column, row
            self.fill(target, f"{part.module}.{suffix}", row, column)
        return whole

    def block_scales(self, parts: Sequence[Part], suffix: str, block: tuple[int, int]) -> Tensor:
        """Float32 [blocks of inputs, outputs]: a stored scale is repeated for each output of its block.

        A single stored row serves every output.
        """
        joined = []
        for part in parts:
            name = f"{part.module}.{suffix}"
            shape = self.tensors[name].shape
            stored = torch.empty(shape, dtype=torch.float32).view(-1, shape[-1] if len(shape) > 1 else 1)
            self.fill(stored, name)
            rows = (torch.arange(*part.outputs) // block[0]).clamp_(max=len(stored) - 1)
            joined.append(stored[rows, part.inputs[0] // block[1] : math.ceil(part.inputs[1] / block[1])])
        return torch.cat(joined).T.contiguous()

    def fill(self, target: Tensor, name: str, row: int = 0, column: int = 0) -> None:
        """Copy the part of a stored matrix that starts at `row` and `column` into `target`, in the target's dtype."""
        stored = self.tensors[name]
        if stored.transposed_from is not None:
            target, row, column = target.T, column, stored.transposed_from + row
        row_bytes = _row_bytes(stored)
        start = row * row_bytes
        for band in torch.split(target, len(self._buffer) // row_bytes):
            rows = self._buffer[: len(band) * row_bytes].view(len(band), row_bytes)
            stored.read_into(rows.numpy().data, start)
            start += rows.nbytes
            band.copy_(rows.view(torch_dtype(DTYPES[stored.dtype]))[:, column : column + band.shape[1]])


def _row_bytes(stored: Stored) -> int:
    """A vector or a scalar is read as one column, and a stack of matrices as one tall matrix."""
    if stored.transposed_from is not None:
        return stored.nbytes // stored.shape[1]
    rows = math.prod(stored.shape[:-1] if len(stored.shape) > 1 else stored.shape)
    return stored.nbytes // rows


def own_pages(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """A matrix in pages that go back when a kernel set has repacked it. On the heap it would leave a hole."""
    rows, columns = shape
    pages = mmap.mmap(-1, rows * columns * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(rows, columns)
