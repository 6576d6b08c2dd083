"""Streams one shard's weights from disk into a kernel set's form, one matrix at a time.

A rank reads only the rows and columns that it holds, a band at a time. No file stays mapped, since its pages would
count as resident. So the peak is the rank's weights, twice its largest matrix, and one chunk of the kernels' arena.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.common.checkpoints.grid import DIGEST_SPAN, WAYS
from baton.common.checkpoints.store import fill_store, load_through_store
from baton.common.checkpoints.stored import Stored
from baton.common.models.dtypes import DTYPES
from baton.common.models.format import Part
from baton.common.models.parameters import Parameter
from baton.common.models.shard import ModelShard
from baton.kernels.cpu.memory import mapped_bytes
from baton.kernels.interface import Kernels, Linear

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
    shard: ModelShard,
    tensors: Mapping[str, Stored],
    kernels: Kernels,
    dtype: str,
    store: Path | None = None,
    on_loaded: Callable[[Parameter], object] = lambda _: None,
    *,
    threads: int = 1,
) -> Weights:
    """Reads and packs only what the host's `store` lacks. Without one, the weights are this process's own."""
    reader = FileReader(tensors, dtype, threads)
    if store is None:
        by_name = {}
        for name, parameter in shard.parameters.items():
            by_name[name] = parameter.load(reader, kernels)
            on_loaded(parameter)
        return Weights(shard, by_name)
    by_key = _by_key(shard, tensors, kernels)
    makers = {key: partial(parameter.load, reader, kernels) for key, parameter in by_key.items()}
    loaded = load_through_store(store, makers, kernels.device, on_stored=lambda key: on_loaded(by_key[key]))
    return Weights(shard, dict(zip(shard.parameters, loaded, strict=True)))


def store_weights(
    shard: ModelShard, tensors: Mapping[str, Stored], kernels: Kernels, dtype: str, store: Path, *, threads: int
) -> None:
    """Afterwards `load_weights` reads no file. The device needs room for only one weight at a time."""
    reader = FileReader(tensors, dtype, threads)
    by_key = _by_key(shard, tensors, kernels)
    fill_store(store, {key: partial(parameter.load, reader, kernels) for key, parameter in by_key.items()})


def _by_key(shard: ModelShard, tensors: Mapping[str, Stored], kernels: Kernels) -> dict[str, Parameter]:
    """A store serves one version, with the same options on every stage. The digests tell a draft from its target."""
    packer = (kernels.name, getattr(kernels, "isa", None))
    by_key = {}
    for parameter in shard.parameters.values():
        digests = [tensors[each.name].digests for each in parameter.tensors() if each.name in tensors]
        by_key[repr((packer, parameter, digests))] = parameter
    return by_key


class FileReader:
    def __init__(self, tensors: Mapping[str, Stored], dtype: str, threads: int = 1) -> None:
        self.tensors = tensors
        self.dtype = dtype  # that unquantized matrices are to have
        self.threads = threads  # that may round weights
        # One buffer for all reads. Buffers that came and went would leave holes between the weights on the heap.
        self._buffer = torch.empty(WAYS * DIGEST_SPAN, dtype=torch.uint8)

    def content(self, name: str) -> bytes:
        return self.tensors[name].content()

    def stored_dtype(self, name: str) -> str:
        return self.tensors[name].dtype

    def number(self, name: str) -> float:
        """That of an optional tensor, or 0."""
        return self.vector(name, 1).item() if name in self.tensors else 0.0

    def vector(self, name: str, length: int) -> Tensor:
        vector = torch.empty(length, dtype=torch.float32)
        self.fill(vector[:, None], name)
        return vector

    def bias(self, parts: Sequence[Part]) -> Tensor:
        joined = torch.empty(sum(part.shape[0] for part in parts), dtype=torch.float32)
        for part, target in zip(parts, torch.split(joined, [part.shape[0] for part in parts]), strict=True):
            self.fill(target[:, None], f"{part.module}.bias", part.outputs[0])
        return joined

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
            width = shape[-1] if len(shape) > 1 else 1
            rows = (torch.arange(*part.outputs) // block[0]).clamp_(max=math.prod(shape) // width - 1)
            first_row, last_row = int(rows[0]), int(rows[-1])
            columns = range(width)[part.inputs[0] // block[1] : math.ceil(part.inputs[1] / block[1])]
            own = torch.empty(last_row + 1 - first_row, len(columns), dtype=torch.float32)
            self.fill(own, name, first_row, columns.start)
            joined.append(own[rows - first_row])
        return torch.cat(joined).T.contiguous()

    def fill(self, target: Tensor, name: str, row: int = 0, column: int = 0) -> None:
        """Copy the part of a stored matrix that starts at `row` and `column` into `target`, in the target's dtype."""
        stored = self.tensors[name]
        if stored.transposed_from is not None:
            target, row, column = target.T, column, stored.transposed_from + row
        grid, dtype = stored.grid, torch_dtype(DTYPES[stored.dtype])
        tiles = grid.tiles_over(column * dtype.itemsize, (column + target.shape[1]) * dtype.itemsize)
        for band, rows in grid.bands_over(row, row + len(target)):
            part = target[rows.start - row : rows.stop - row]
            if tiles:
                self._copy_tiles(part, stored, dtype, band, tiles, rows.start, column)
            elif part.dtype == dtype and part.is_contiguous() and part.nbytes == len(rows) * grid.row_bytes:
                stored.read_into(part.view(-1).view(torch.uint8).numpy().data, rows.start * grid.row_bytes)
            else:
                whole_rows = self._scratch(len(rows), grid.row_bytes)
                stored.read_into(whole_rows.numpy().data, rows.start * grid.row_bytes)
                part.copy_(whole_rows.view(dtype)[:, column : column + part.shape[1]])

    def _copy_tiles(
        self, target: Tensor, stored: Stored, dtype: torch.dtype, band: int, tiles: range, row: int, column: int
    ) -> None:
        grid = stored.grid
        top, width = band * grid.band_rows, grid.tile_bytes // dtype.itemsize
        read = self._scratch(len(tiles), min(grid.band_rows, grid.rows - top), grid.tile_bytes)
        stored.read_tiles_into(read.numpy(), band, tiles)
        own_rows = read.view(dtype)[:, row - top : row - top + len(target)]
        for number, tile in zip(tiles, own_rows, strict=True):
            left = number * width
            first, end = max(column, left), min(column + target.shape[1], left + width)
            target[:, first - column : end - column] = tile[:, first - left : end - left]

    def _scratch(self, *shape: int) -> Tensor:
        if (nbytes := math.prod(shape)) > len(self._buffer):  # for rows that are longer than a span
            self._buffer = torch.empty(nbytes, dtype=torch.uint8)
        return self._buffer[:nbytes].view(shape)


def own_pages(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """A matrix in pages that go back when a kernel set has repacked it. On the heap it would leave a hole.

    They are huge, since the faults of small ones take longer than the reading that fills them.
    """
    rows, columns = shape
    return mapped_bytes(rows * columns * dtype.itemsize).view(dtype).view(rows, columns)
