"""Mixtral: Mistral with experts."""

from typing import Any

from baton.common.models.blocks import Mlp, self_attention
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.base import Family
from baton.common.models.layer import Layer
from baton.kernels.operations import Value
from baton.kernels.routing import Routing


def first_expert(width: int) -> Mlp:
    module = "block_sparse_moe.experts.0"
    return Mlp((f"{module}.w1", f"{module}.w3"), f"{module}.w2", width)


class Mixtral(Family, frozen=True):
    architecture = "MixtralForCausalLM"
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    window = "always"

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        router = Router("block_sparse_moe.gate", self.num_local_experts, Routing(self.num_experts_per_tok))
        layer.add(hidden, mixture(layer, x, router, first_expert(layer.config.intermediate_size)))

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers also takes Qwen's name for the count of experts, and gives every layer the same window."""
        return raw | {"num_local_experts": raw.get("num_experts", raw.get("num_local_experts")), "layer_types": None}
