"""Granite: Llama with four multipliers."""

from baton.common.models.blocks import gated_mlp, self_attention
from baton.common.models.families.base import Family
from baton.common.models.fields import Factor
from baton.common.models.layer import Layer
from baton.kernels.operations import Value


class Granite(Family, frozen=True):
    architecture = "GraniteForCausalLM"
    defaults = {"max_position_embeddings": 2048}

    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0

    def forward(self, layer: Layer, hidden: Value) -> None:
        bias = self.attention_bias
        x = layer.rms_norm(hidden, "input_layernorm")
        x = self_attention(layer, x, qkv_bias=bias, out_bias=bias, scale=self.attention_multiplier)
        layer.add(hidden, layer.scale(x, self.residual_multiplier))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        x = gated_mlp(layer, x, bias=self.mlp_bias)
        layer.add(hidden, layer.scale(x, self.residual_multiplier))

    def embedding_scale(self, hidden_size: int, dtype: str) -> float:
        return self.embedding_multiplier

    def logit_scale(self) -> float:
        return 1 / self.logits_scaling
