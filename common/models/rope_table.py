"""The table of rotary angles. It is float32 throughout, like the arithmetic that the models were trained with."""

import math

import torch
from torch import Tensor

from baton.common.models.rope import Rope


def rope_table(rope: Rope, head_size: int, positions: int, short_positions: int = 0) -> Tensor:
    """[rows, rotary size]: each position's cosines, then its sines.

    The rows of a sequence of `positions` tokens come first, and then those of one of `short_positions`.
    """
    if short_positions:
        return torch.cat([rope_table(rope, head_size, positions), rope_table(rope, head_size, short_positions)])
    size = rope.rotary_size(head_size)
    spanned = head_size if rope.spans_whole_head else size
    plain: Tensor = 1.0 / rope.rope_theta ** (torch.arange(0, size, 2, dtype=torch.float32) / spanned)
    if rope.rope_type == "longrope":
        frequencies = plain / torch.tensor(rope.long_factor if rope.uses_long_factors(positions) else rope.short_factor)
    else:
        interpolated = _interpolation(rope, plain)
        frequencies = plain / rope.factor * interpolated + plain * (1 - interpolated)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(_amplitude(rope))


def query_scales(rope: Rope, positions: int) -> Tensor:
    """[positions]: Llama 4's temperature, by which queries grow with each original context that lies behind them."""
    contexts = torch.arange(positions) // rope.original_max_position_embeddings
    return 1 + rope.llama_4_scaling_beta * torch.log(1 + contexts.float())


def _interpolation(rope: Rope, frequencies: Tensor) -> Tensor:
    """How far, from 0 to 1, each frequency is slowed by the factor. Those that turn often are left alone."""
    pairs = len(frequencies)
    trained = rope.original_max_position_embeddings
    match rope.rope_type:
        case "linear" | "proportional":
            return torch.ones(pairs)
        case "llama3":
            turns = frequencies * (trained / math.tau)
            return ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        case "yarn":
            first, last = (
                pairs * math.log(trained / (beta * math.tau), rope.rope_theta)
                for beta in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            return ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
        case _:
            return torch.zeros(pairs)


def _amplitude(rope: Rope) -> float:
    """YaRN and LongRoPE sharpen attention to make up for the longer context."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1.0), rope.original_max_position_embeddings))
    growth = 0.1 * math.log(max(rope.factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim) * rope.attn_factor
    return (1 + growth) * rope.attn_factor
