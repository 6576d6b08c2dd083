"""Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices, LongRoPE, and a rotation that may cover only part of a head."""

from typing import Any

from baton.common.models.blocks import gated_mlp, self_attention
from baton.common.models.families.base import Family
from baton.common.models.layer import Layer
from baton.common.models.rope import with_one_type
from baton.kernels.operations import Value


class Phi3(Family, frozen=True):
    architecture = "Phi3ForCausalLM"
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    window = "always"
    partial_rotation = True

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv="self_attn.qkv_proj"))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.add(hidden, gated_mlp(layer, x, gate_up="mlp.gate_up_proj"))

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        raw = raw | {"layer_types": None}  # transformers gives every layer the same window
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(raw.get(key), dict) and with_one_type(raw[key]).get("rope_type") in ("su", "yarn"):
                raw[key] = raw[key] | {"rope_type": "longrope"}  # those were its earlier names
        return raw
