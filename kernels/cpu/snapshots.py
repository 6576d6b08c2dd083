"""The arguments of the operations on snapshots, as the extension takes them."""

import torch
from torch import Tensor

from baton.kernels.cpu.arguments import Fields, address, matrix_shape
from baton.kernels.interface import SnapshotPlace
from baton.kernels.recurrence import VALUE_GRAIN, Recurrence


def _snapshot_fields(place: SnapshotPlace, parts: int, rows: int, width: int) -> Fields:
    pages, floats = matrix_shape("the pages", place.pages)
    memory = address("the pages", place.pages, torch.float32, pages, floats)
    places = address("a snapshot's rows", place.rows, torch.int32, parts, rows, 2)
    return memory, pages, floats, places, parts, rows, width


def convolution_fields(taps: Tensor, place: SnapshotPlace, channels: int, *, gated: bool) -> Fields:
    length, (parts, rows) = len(taps) - 1, place.rows.shape[:2]
    if not 1 <= length <= rows:
        raise ValueError(f"A snapshot of {rows} rows does not fit a convolution of {length} tokens.")
    if not parts or channels % parts:
        raise ValueError(f"A snapshot of {parts} parts does not fit {channels} channels.")
    ring = _snapshot_fields(place, parts, rows, channels // parts)
    return address("the taps", taps, torch.float32, length + 1, channels), length, gated, ring


def recurrence_fields(
    weights: Tensor, shape: Recurrence, states: SnapshotPlace, pending: SnapshotPlace, groups: int
) -> Fields:
    if shape.value_size % VALUE_GRAIN or min(groups, shape.heads, shape.key_size, shape.value_size) < 1:
        raise ValueError(f"The native kernels cannot run {groups} groups of {shape}.")
    if not pending.rows.numel():
        raise ValueError("A recurrence's snapshot needs room for a tentative token.")
    return (
        address("the recurrence's weights", weights, torch.float32, 3, groups * shape.heads),
        groups,
        shape.heads,
        shape.key_size,
        shape.value_size,
        shape.strip_width,
        shape.tile_height,
        shape.delta_rule,
        _snapshot_fields(states, groups, shape.tiles, shape.tile_floats),
        _snapshot_fields(pending, groups, pending.rows.shape[1], shape.pending_floats),
    )


def gated_norm_fields(weight: Tensor, width: int, size: int, eps: float, *, gate_first: bool) -> Fields:
    if size < 1 or width % size:
        raise ValueError(f"Cannot normalise {width} features in runs of {size}.")
    return address("the norm's weight", weight, torch.float32, width), width, size, eps, gate_first
