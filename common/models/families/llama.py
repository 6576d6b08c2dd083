"""Llama 2 and 3, Mistral, and Ministral 3."""

from typing import Any, ClassVar

from baton.common.models.blocks import gated_mlp, self_attention
from baton.common.models.families.base import Defaults, Family
from baton.common.models.layer import Layer
from baton.kernels.operations import Value

_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Llama(Family, frozen=True):
    architecture = "LlamaForCausalLM"
    defaults = {"max_position_embeddings": 2048}

    attention_bias: bool = False
    mlp_bias: bool = False

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=self.attention_bias, out_bias=self.attention_bias))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.add(hidden, gated_mlp(layer, x, bias=self.mlp_bias))


class Mistral(Family, frozen=True):
    architecture = "MistralForCausalLM"
    defaults: ClassVar[Defaults] = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    window = "always"

    def forward(self, layer: Layer, hidden: Value) -> None:
        Llama().forward(layer, hidden)


class Ministral3(Mistral, frozen=True):
    """Also Devstral 2."""

    architecture = "Ministral3ForCausalLM"
    defaults = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    scales_queries = True

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers gives every layer the same window, and assumes YaRN if no RoPE is described."""
        raw = raw | {"layer_types": None}
        if raw.get("rope_parameters") is None and not raw.get("rope_scaling"):
            raw["rope_parameters"] = _MINISTRAL_ROPE
        return raw
