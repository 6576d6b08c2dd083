"""Qwen2, Qwen2.5 and Qwen3."""

from typing import ClassVar

from baton.common.models.blocks import gated_mlp, self_attention
from baton.common.models.families.base import Defaults, Family, Window
from baton.common.models.layer import Layer
from baton.kernels.operations import Value


class Qwen2(Family, frozen=True):
    architecture = "Qwen2ForCausalLM"
    defaults: ClassVar[Defaults] = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
    window: ClassVar[Window] = "with use_sliding_window"

    max_window_layers: int = 28

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=True))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.add(hidden, gated_mlp(layer, x))

    def slides(self, index: int) -> bool:
        return index >= self.max_window_layers


class Qwen3(Qwen2, frozen=True):
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar[Defaults] = {**Qwen2.defaults, "head_dim": 128}

    attention_bias: bool = False

    def forward(self, layer: Layer, hidden: Value) -> None:
        bias = self.attention_bias
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=bias, out_bias=bias, qk_norm=True))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.add(hidden, gated_mlp(layer, x))
