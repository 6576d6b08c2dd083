"""Qwen3-MoE: Qwen3 with experts in some layers or in all."""

from typing import Any

from baton.common.models.blocks import Mlp, gated_mlp, self_attention
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.base import Family
from baton.common.models.fields import Count
from baton.common.models.layer import Layer
from baton.kernels.operations import Value
from baton.kernels.routing import Routing


class Qwen3Moe(Family, frozen=True):
    architecture = "Qwen3MoeForCausalLM"
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}
    window = "with use_sliding_window"

    attention_bias: bool = False
    num_experts: ExpertCount = 128
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def forward(self, layer: Layer, hidden: Value) -> None:
        bias = self.attention_bias
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=bias, out_bias=bias, qk_norm=True))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        if layer.index in self.mlp_only_layers or (layer.index + 1) % self.decoder_sparse_step:
            x = gated_mlp(layer, x)
        else:
            router = Router("mlp.gate", self.num_experts, Routing(self.num_experts_per_tok, self.norm_topk_prob))
            x = mixture(layer, x, router, Mlp.under("mlp.experts.0", self.moe_intermediate_size))
        layer.add(hidden, x)

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 saves `num_experts` under Mixtral's name for it, and gives every layer the same window."""
        return raw | {"num_experts": raw.get("num_local_experts", raw.get("num_experts")), "layer_types": None}
