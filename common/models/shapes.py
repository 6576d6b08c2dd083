"""The matrices of a decoder layer, and the part of each that one tensor-parallel rank holds."""

import math
from dataclasses import dataclass

from baton.common.messages import Range
from baton.common.models.config import ModelConfig


@dataclass(frozen=True)
class Matrix:
    """Ranges count the outputs and inputs of the whole matrix."""

    name: str  # inside a layer
    outputs: Range
    inputs: Range
    bias: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs[1] - self.outputs[0], self.inputs[1] - self.inputs[0]


def kv_heads_of(config: ModelConfig, tp: int, rank: int) -> Range:
    """With more ranks than KV heads, neighbouring ranks hold the same head."""
    first = rank * config.kv_heads // tp
    return first, first + max(config.kv_heads // tp, 1)


def mlp_grain(config: ModelConfig) -> int:
    """The MLP is cut at multiples of this, unevenly if need be, so that no AWQ group or vector is split."""
    return config.awq_group or math.gcd(config.intermediate_size, 16)


def layer_matrices(config: ModelConfig, tp: int = 1, rank: int = 0) -> dict[str, tuple[Matrix, ...]]:
    """By the field of `Layer` into which they are joined, output after output."""
    hidden = (0, config.hidden_size)
    width = config.heads // tp * config.head_size
    queries = (rank * width, (rank + 1) * width)
    first, last = kv_heads_of(config, tp, rank)
    keys = (first * config.head_size, last * config.head_size)
    grain = mlp_grain(config)
    grains = config.intermediate_size // grain
    mlp = (grains * rank // tp * grain, grains * (rank + 1) // tp * grain)
    # The ranks' outputs of `out` and `down` are summed, so only one of them may add the bias.
    return {
        "qkv": (
            Matrix("self_attn.q_proj", queries, hidden, config.qkv_bias),
            Matrix("self_attn.k_proj", keys, hidden, config.qkv_bias),
            Matrix("self_attn.v_proj", keys, hidden, config.qkv_bias),
        ),
        "out": (Matrix("self_attn.o_proj", hidden, queries, config.out_bias and rank == 0),),
        "gate_up": (
            Matrix("mlp.gate_proj", mlp, hidden, config.mlp_bias),
            Matrix("mlp.up_proj", mlp, hidden, config.mlp_bias),
        ),
        "down": (Matrix("mlp.down_proj", hidden, mlp, config.mlp_bias and rank == 0),),
    }


def layer_norms(config: ModelConfig) -> dict[str, tuple[str, int]]:
    """The name and length of each norm weight, by its field of `Layer`. Every rank holds them whole."""
    norms = {
        "attention_norm": ("input_layernorm.weight", config.hidden_size),
        "mlp_norm": ("post_attention_layernorm.weight", config.hidden_size),
    }
    if config.qk_norm:
        norms["q_norm"] = ("self_attn.q_norm.weight", config.head_size)
        norms["k_norm"] = ("self_attn.k_norm.weight", config.head_size)
    return norms
