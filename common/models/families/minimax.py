"""MiniMax-M2: Mixtral with a sigmoid router, partial rotation, and norms of queries and keys that span the heads."""

from typing import Any, Literal

import msgspec

from baton.common.models.blocks import self_attention
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.base import Family, is_in_layers
from baton.common.models.families.deepseek_moe import Few
from baton.common.models.families.mixtral import first_expert
from baton.common.models.fields import Count, convert
from baton.common.models.layer import Layer
from baton.kernels.operations import Value
from baton.kernels.routing import Routing, Scores


class MiniMaxM2(Family, frozen=True):
    architecture = "MiniMaxM2ForCausalLM"
    defaults = {"max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}
    only_values = {  # transformers ignores these, but the publisher's configs state them
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0,),
    }
    partial_rotation = True

    num_local_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8
    attn_type_list: tuple[Literal[1], ...] = ()  # 0 would be MiniMax-M1's linear attention
    num_hidden_layers: Count = 62
    num_mtp_modules: Few = 0

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, joint_qk_norm=True))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        routing = Routing(self.num_experts_per_tok, scores=Scores.SIGMOID)
        correction = "block_sparse_moe.e_score_correction_bias"
        router = Router("block_sparse_moe.gate", self.num_local_experts, routing, correction=correction)
        layer.add(hidden, mixture(layer, x, router, first_expert(layer.config.intermediate_size)))

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        own = convert(raw, _Spelling, "config.json")
        if own.rotary_dim and raw.get("partial_rotary_factor") is None:
            raw = raw | {"partial_rotary_factor": own.rotary_dim / own.head_dim}
        return raw | {"num_local_experts": raw.get("num_experts", raw.get("num_local_experts"))}

    def tensor_name(self, stored: str) -> str | None:
        """The layers for multi-token prediction, where they are published, follow the model's own."""
        if is_in_layers(stored, self.num_hidden_layers, self.num_mtp_modules):
            return None
        return stored


class _Spelling(msgspec.Struct):
    """The publisher counts the features that rotate."""

    rotary_dim: Count | None = None
    head_dim: Count = 128
