# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A mixture of experts. The routing stays on the device: every grid and buffer is sized for the worst one.

A *choice* is one of a token's experts, numbered token * top_k + i. Each has a row in the experts' activations.
A token's result does not depend on the other tokens, which the deterministic kernels rely on.

The rows that pad a CUDA graph wake no expert, and neither does the choice of one that another rank has.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.matmul import Rows, depth_of, multiply_tile
from baton.kernels.gate import Gate
from baton.kernels.interface import Batch, Mixture, RowPlace, Tiles
from baton.kernels.routing import Routing, Scores

FEW_ROWS = 16
"""Up to this many rows for the average expert, a step is bound by reading weights, and takes the smaller tile."""


@dataclass(frozen=True)
class Stack:
    """One matrix of every expert. Each tensor of `tiles` has the experts as its first axis."""

    tiles: Tiles
    bias: Tensor | None  # [experts, outputs]
    outputs: int
    gate: Gate


@dataclass(frozen=True)
class StackedMixture(Mixture):
    gate_up: Stack
    down: Stack


class Choices(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k]: rising, from the rank's first; -1 for padding, or another rank's
    weights: Tensor  # float32 [tokens, top_k]
    members: Tensor  # int32 [experts, tokens]: each row starts with that expert's choices
    sizes: Tensor  # int32 [experts]: how many those are
    among: int  # the experts of all ranks


@triton.jit
def _best(ranks, free, lanes, LANES: tl.constexpr):
    """The highest rank among the free lanes, and the first of them that has it."""
    highest = tl.max(tl.where(free, ranks, -float("inf")))
    return highest, tl.min(tl.where(free & (ranks == highest), lanes, LANES))


@triton.jit
def _in_best_groups(
    ranks, lanes, LANES: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
):
    groups = lanes // SIZE
    group_ranks = tl.zeros_like(ranks)  # each lane holds its group's
    for group in range(GROUPS):
        first, lane = _best(ranks, groups == group, lanes, LANES)
        second = tl.max(tl.where((groups == group) & (lanes != lane), ranks, -float("inf")))
        group_ranks = tl.where(groups == group, first + second, group_ranks)
    group_ranks = tl.where(group_ranks == group_ranks, group_ranks, -float("inf"))
    real = groups < GROUPS
    free = real
    for _ in tl.static_range(TOP_GROUPS):
        free &= groups != _best(group_ranks, free, lanes, LANES)[1] // SIZE
    return real ^ free


@triton.jit(do_not_specialize=["slots", "first", "end", "row_slots", "page_stride"])
def choose_experts(
    logits, correction, scales, slots, experts, weights, first, end, rows, row_slots, page_stride,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, SOFTMAX: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SCALE: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Each program routes one token. It finds distinct experts whatever the logits hold, NaN included."""
    token = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    real = lanes < EXPERTS
    logit = tl.load(logits + token * EXPERTS + lanes, mask=real, other=-float("inf")).to(tl.float32)
    ranks = logit if SOFTMAX else tl.sigmoid(logit)
    if correction is not None:
        ranks += tl.load(correction + lanes, mask=real, other=0.0)
    ranks = tl.where(ranks == ranks, ranks, -float("inf"))
    candidates = real
    if TOP_GROUPS < GROUPS:
        candidates = _in_best_groups(ranks, lanes, LANES, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    free = candidates
    for _ in tl.static_range(TOP_K):
        free &= lanes != _best(ranks, free, lanes, LANES)[1]
    chosen = candidates ^ free

    if SOFTMAX:
        weight = tl.exp(logit - tl.max(ranks))
        weight /= tl.sum(tl.where(chosen, weight, 0.0) if NORMALIZE else weight)
    else:
        weight = tl.sigmoid(logit)
        if NORMALIZE:
            weight /= tl.sum(tl.where(chosen, weight, 0.0)) + 1e-20
    if scales is not None:
        weight *= tl.load(scales + lanes, mask=real, other=0.0)
    place = tl.cumsum(chosen.to(tl.int32), 0) - 1
    if rows is not None:
        slot = tl.load(row_slots + token).to(tl.int64)
        row = rows + slot // PAGE * page_stride + slot % PAGE * TOP_K
        tl.store(row + place, lanes.to(rows.dtype.element_ty), mask=chosen & (slot >= 0))
    choice = token * TOP_K + place
    computed = (tl.load(slots + token) >= 0) & (lanes >= first) & (lanes < end)
    tl.store(experts + choice, tl.where(computed, lanes - first, -1), mask=chosen)
    tl.store(weights + choice, weight * SCALE, mask=chosen)


@triton.jit(do_not_specialize=["tokens"])
def group_by_expert(experts, members, sizes, tokens, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    """Each program lists one expert's choices. Atomic counters would order them differently from run to run."""
    expert = tl.program_id(0)
    size = 0
    for start in range(0, tokens * TOP_K, WIDTH):
        choices = start + tl.arange(0, WIDTH)
        own = tl.load(experts + choices, mask=choices < tokens * TOP_K, other=-1) == expert
        tl.store(members + expert * tokens + size + tl.cumsum(own.to(tl.int32), 0) - 1, choices, mask=own)
        size += tl.sum(own.to(tl.int32))
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["tokens"])
def multiply_experts(
    x, x_scales, values, zeros, scales, bias, members, sizes, result, tokens,
    LOAD: tl.constexpr, VALUES: tl.constexpr, ZEROS: tl.constexpr, SCALES: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, SHARERS: tl.constexpr,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """The tiles of rows are counted through all the experts. A program beyond the last one reads no weight.

    VALUES, ZEROS and SCALES are the elements from one expert to the next. SHARERS choices read each row of `x`.
    """
    lanes = tl.arange(0, LANES)
    tiles = tl.cdiv(tl.load(sizes + lanes, mask=lanes < EXPERTS, other=0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int64))
    if expert < EXPERTS:
        places = (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[None, :]
        real = places < tl.load(sizes + expert)
        choices = tl.load(members + expert * tokens + places, mask=real, other=0).to(tl.int64)
        own_zeros = zeros if zeros is None else zeros + expert * ZEROS
        own_scales = scales if scales is None else scales + expert * SCALES
        tile = tl.program_id(1)
        total = multiply_tile(
            x, x_scales, choices // SHARERS, real, values + expert * VALUES, own_zeros, own_scales, tile,
            0, (INPUTS + DEPTH - 1) // DEPTH, LOAD, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, STAGES,
        )  # fmt: skip
        columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[:, None]
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + columns, mask=columns < OUTPUTS, other=0.0).to(tl.float32)
        tl.store(result + choices * OUTPUTS + columns, total, mask=real & (columns < OUTPUTS))


@triton.jit
def sum_experts(results, experts, weights, out, FEATURES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for i in tl.static_range(TOP_K):
        choice = token * TOP_K + i
        written = tl.where(tl.load(experts + choice) >= 0, FEATURES, 0)  # the others have no results
        result = tl.load(results + choice * FEATURES + features, mask=features < written, other=0.0)
        total += tl.load(weights + choice) * result.to(tl.float32)
    tl.store(out + token * FEATURES + features, total, mask=features < FEATURES)


def route(
    logits: Tensor,
    slots: Tensor,
    routing: Routing,
    correction: Tensor | None = None,
    scales: Tensor | None = None,
    own: range | None = None,
    chosen: tuple[RowPlace, Batch] | None = None,
) -> Choices:
    (tokens, count), top_k = logits.shape, routing.top_k
    own = own or range(count)
    routed = Choices(
        experts=logits.new_empty((tokens, top_k), dtype=torch.int32),
        weights=logits.new_empty((tokens, top_k), dtype=torch.float32),
        members=logits.new_empty((len(own), tokens), dtype=torch.int32),
        sizes=logits.new_empty(len(own), dtype=torch.int32),
        among=count,
    )
    rows, row_slots, page_stride, page = None, None, 0, 1
    if chosen:
        place, batch = chosen
        rows, row_slots, page_stride, page = place.rows, batch.slots, place.rows.stride(0), place.page_size
    choose_experts[(tokens,)](
        logits, correction, scales, slots, routed.experts, routed.weights, own.start, own.stop,
        rows, row_slots, page_stride,
        EXPERTS=count, LANES=triton.next_power_of_2(count), TOP_K=top_k, NORMALIZE=routing.normalize,
        SOFTMAX=routing.scores == Scores.SOFTMAX, GROUPS=routing.groups, TOP_GROUPS=routing.top_groups,
        SCALE=routing.scale, PAGE=page, num_warps=1,
    )  # fmt: skip
    group_by_expert[(len(own),)](routed.experts, routed.members, routed.sizes, tokens, TOP_K=top_k, WIDTH=1024)
    return routed


def multiply(x: Rows, weights: Stack, routed: Choices) -> Tensor:
    """A row for each choice, from a row for each token or each choice. Those that wake no expert are not written."""
    (count, tokens), choices = routed.members.shape, routed.experts.numel()
    tiles = weights.tiles
    rows, columns, stages = (FEW_ROWS, 64, 5) if choices <= FEW_ROWS * routed.among else (64, 128, 3)
    tensors = tiles.values, tiles.zeros, tiles.scales
    values, zeros, scales = (0 if each is None else each.numel() // count for each in tensors)
    result = x.values.new_empty((choices, weights.outputs), dtype=x.dtype)
    most_tiles = min(choices // rows + count, choices)  # each expert may end in a tile of one row
    multiply_experts[most_tiles, triton.cdiv(weights.outputs, columns)](
        x.values, x.scales, *tensors, weights.bias, routed.members, routed.sizes, result, tokens,
        LOAD=tiles.load, VALUES=values, ZEROS=zeros, SCALES=scales,
        INPUTS=x.values.shape[1], OUTPUTS=weights.outputs, GROUP=tiles.group, SHARERS=choices // len(x.values),
        EXPERTS=count, LANES=triton.next_power_of_2(count), ROWS=rows, DEPTH=depth_of(x, tiles), COLUMNS=columns,
        STAGES=stages,
    )  # fmt: skip
    return result


def combine(results: Tensor, routed: Choices) -> Tensor:
    (tokens, top_k), features = routed.experts.shape, results.shape[1]
    out = results.new_empty(tokens, features)
    sum_experts[tokens, triton.cdiv(features, 1024)](
        results, routed.experts, routed.weights, out, FEATURES=features, TOP_K=top_k, WIDTH=1024
    )
    return out
