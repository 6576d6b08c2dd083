"""Gemma 3's text model."""

import math

from baton.common.models.blocks import gated_mlp, self_attention
from baton.common.models.families.base import Family
from baton.common.models.fields import Count, Factor
from baton.common.models.layer import Layer
from baton.kernels.gate import Gate
from baton.kernels.operations import Value

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24}


class Gemma3Text(Family, frozen=True):
    architecture = "Gemma3ForCausalLM"
    fits_float16 = False
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    only_values = {"hidden_activation": ("gelu_pytorch_tanh",), "hidden_act": ("gelu_pytorch_tanh",)}
    window = "always"
    norm_offset = 1.0

    attention_bias: bool = False
    query_pre_attn_scalar: Factor = 256
    sliding_window_pattern: Count = 6
    rope_local_base_freq: Factor = 10000.0

    def forward(self, layer: Layer, hidden: Value) -> None:
        bias, scale = self.attention_bias, self.query_pre_attn_scalar**-0.5
        x = layer.rms_norm(hidden, "input_layernorm")
        x = self_attention(layer, x, qkv_bias=bias, out_bias=bias, qk_norm=True, scale=scale)
        layer.add(hidden, layer.rms_norm(x, "post_attention_layernorm"))
        x = layer.rms_norm(hidden, "pre_feedforward_layernorm")
        x = gated_mlp(layer, x, gate=Gate.GELU_TANH)
        layer.add(hidden, layer.rms_norm(x, "post_feedforward_layernorm"))

    def slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def sliding_rope_theta(self) -> float:
        return self.rope_local_base_freq

    def embedding_scale(self, hidden_size: int, dtype: str) -> float:
        """It was trained with the scale in the type of its weights: 73.5 in bfloat16, not 73.32."""
        fraction, exponent = math.frexp(math.sqrt(hidden_size))
        bits = _SIGNIFICANT_BITS[dtype]
        return math.ldexp(round(fraction * 2**bits), exponent - bits)
