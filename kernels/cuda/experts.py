# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A mixture of experts. The routing stays on the device: every grid and buffer is sized for the worst one.

A *choice* is one of a token's experts, numbered token * top_k + i. Each has a row in the experts' activations.
A token's result does not depend on the other tokens, which the deterministic kernels rely on.

The rows that pad a CUDA graph wake no expert.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.matmul import depth_of, multiply_tile
from baton.kernels.gate import Gate
from baton.kernels.interface import Mixture, Tiles

FEW_ROWS = 16
"""Up to this many rows for the average expert, a step is bound by reading weights, and takes the smaller tile."""


@dataclass(frozen=True)
class Stack:
    """One matrix of every expert. Each tensor of `tiles` has the experts as its first axis."""

    tiles: Tiles
    outputs: int
    gate: Gate


@dataclass(frozen=True)
class StackedMixture(Mixture):
    gate_up: Stack
    down: Stack


class Routing(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k]: rising, or -1 for padding
    weights: Tensor  # float32 [tokens, top_k]
    members: Tensor  # int32 [experts, tokens]: each row starts with that expert's choices
    sizes: Tensor  # int32 [experts]: how many those are


@triton.jit(do_not_specialize=["slots"])
def choose_experts(
    logits, slots, experts, weights,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    """Each program routes one token. It finds distinct experts whatever the logits hold, NaN included."""
    token = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    real = lanes < EXPERTS
    logit = tl.load(logits + token * EXPERTS + lanes, mask=real, other=-float("inf")).to(tl.float32)
    ranked = tl.where(logit == logit, logit, -float("inf"))
    free = real
    for _ in tl.static_range(TOP_K):
        largest = tl.max(tl.where(free, ranked, -float("inf")))
        free &= lanes != tl.min(tl.where(free & (ranked == largest), lanes, LANES))
    chosen = real ^ free
    odds = tl.exp(logit - tl.max(ranked))
    total = tl.sum(tl.where(chosen, odds, 0.0) if NORMALIZE else odds)
    choice = token * TOP_K + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(experts + choice, tl.where(tl.load(slots + token) >= 0, lanes, -1), mask=chosen)
    tl.store(weights + choice, odds / total, mask=chosen)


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
    x, values, zeros, scales, members, sizes, result, tokens,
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
            x + choices // SHARERS * INPUTS, real, values + expert * VALUES, own_zeros, own_scales, tile,
            LOAD, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, STAGES,
        )  # fmt: skip
        columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[:, None]
        tl.store(result + choices * OUTPUTS + columns, total, mask=real & (columns < OUTPUTS))


@triton.jit
def sum_experts(results, experts, weights, out, FEATURES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for i in tl.static_range(TOP_K):
        choice = token * TOP_K + i
        written = tl.where(tl.load(experts + choice) >= 0, FEATURES, 0)  # padding has no results
        result = tl.load(results + choice * FEATURES + features, mask=features < written, other=0.0)
        total += tl.load(weights + choice) * result.to(tl.float32)
    tl.store(out + token * FEATURES + features, total, mask=features < FEATURES)


def stack(matrices: Iterable[Tiles], count: int) -> Tiles:
    """Copies them one at a time, so that the device never holds a layer twice."""
    stacks: dict[str, Tensor] = {}
    for expert, tiles in zip(range(count), matrices, strict=True):
        for name in ("values", "zeros", "scales"):
            if (tensor := getattr(tiles, name)) is not None:
                if not expert:
                    stacks[name] = tensor.new_empty(count, *tensor.shape)
                stacks[name][expert] = tensor
    return Tiles(tiles.load, stacks["values"], stacks.get("zeros"), stacks.get("scales"), tiles.group)


def route(logits: Tensor, slots: Tensor, top_k: int, normalize: bool) -> Routing:
    tokens, count = logits.shape
    routing = Routing(
        experts=logits.new_empty((tokens, top_k), dtype=torch.int32),
        weights=logits.new_empty((tokens, top_k), dtype=torch.float32),
        members=logits.new_empty((count, tokens), dtype=torch.int32),
        sizes=logits.new_empty(count, dtype=torch.int32),
    )
    choose_experts[(tokens,)](
        logits, slots, routing.experts, routing.weights,
        EXPERTS=count, LANES=triton.next_power_of_2(count), TOP_K=top_k, NORMALIZE=normalize, num_warps=1,
    )  # fmt: skip
    group_by_expert[(count,)](routing.experts, routing.members, routing.sizes, tokens, TOP_K=top_k, WIDTH=1024)
    return routing


def multiply(x: Tensor, weights: Stack, routing: Routing) -> Tensor:
    """A row for each choice, from a row for each token or each choice. Padding's rows are left unwritten."""
    (count, tokens), choices = routing.members.shape, routing.experts.numel()
    tiles = weights.tiles
    rows, columns, stages = (FEW_ROWS, 64, 5) if choices <= FEW_ROWS * count else (64, 128, 3)
    tensors = tiles.values, tiles.zeros, tiles.scales
    values, zeros, scales = (0 if each is None else each.numel() // count for each in tensors)
    result = x.new_empty(choices, weights.outputs)
    most_tiles = min(choices // rows + count, choices)  # each expert may end in a tile of one row
    multiply_experts[most_tiles, triton.cdiv(weights.outputs, columns)](
        x, *tensors, routing.members, routing.sizes, result, tokens,
        LOAD=tiles.load, VALUES=values, ZEROS=zeros, SCALES=scales,
        INPUTS=x.shape[1], OUTPUTS=weights.outputs, GROUP=tiles.group, SHARERS=choices // len(x),
        EXPERTS=count, LANES=triton.next_power_of_2(count), ROWS=rows, DEPTH=depth_of(x, tiles), COLUMNS=columns,
        STAGES=stages,
    )  # fmt: skip
    return result


def combine(results: Tensor, routing: Routing) -> Tensor:
    (tokens, top_k), features = routing.experts.shape, results.shape[1]
    out = results.new_empty(tokens, features)
    sum_experts[tokens, triton.cdiv(features, 1024)](
        results, routing.experts, routing.weights, out, FEATURES=features, TOP_K=top_k, WIDTH=1024
    )
    return out
