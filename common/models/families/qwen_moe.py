"""Qwen2-MoE and Qwen3-MoE, which have experts in some layers or in all. The first also has a shared expert."""

from typing import Any, ClassVar

from baton.common.models.blocks import Mlp, gated_mlp, self_attention
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.base import Defaults, Family, Window
from baton.common.models.fields import Count
from baton.common.models.layer import Layer
from baton.kernels.operations import Value
from baton.kernels.routing import Routing


class QwenMoe(Family, frozen=True):
    """The keys that both read. The defaults are Qwen3-MoE's."""

    window: ClassVar[Window] = "with use_sliding_window"

    num_experts: ExpertCount = 128
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def feed_forward(self, layer: Layer, x: Value, shared_width: int = 0) -> Value:
        if layer.index in self.mlp_only_layers or (layer.index + 1) % self.decoder_sparse_step:
            return gated_mlp(layer, x)
        router = Router("mlp.gate", self.num_experts, Routing(self.num_experts_per_tok, self.norm_topk_prob))
        expert = Mlp.under("mlp.experts.0", self.moe_intermediate_size)
        shared = Mlp.under("mlp.shared_expert", shared_width) if shared_width else None
        return mixture(layer, x, router, expert, shared=shared, shared_gate="mlp.shared_expert_gate")


class Qwen2Moe(QwenMoe, frozen=True):
    architecture = "Qwen2MoeForCausalLM"
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 16, "sliding_window": 4096}

    qkv_bias: bool = True
    max_window_layers: int = 28
    num_experts: ExpertCount = 60
    num_experts_per_tok: ExpertCount = 4
    moe_intermediate_size: Count = 1408
    shared_expert_intermediate_size: Count = 5632

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=self.qkv_bias))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.add(hidden, self.feed_forward(layer, x, self.shared_expert_intermediate_size))

    def slides(self, index: int) -> bool:
        return index % 2 == 0 and index < self.max_window_layers

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers saves 0 for no window."""
        return raw | {"sliding_window": None} if raw.get("sliding_window") == 0 else raw


class Qwen3Moe(QwenMoe, frozen=True):
    architecture = "Qwen3MoeForCausalLM"
    defaults: ClassVar[Defaults] = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}

    attention_bias: bool = False

    def forward(self, layer: Layer, hidden: Value) -> None:
        bias = self.attention_bias
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=bias, out_bias=bias, qk_norm=True))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.add(hidden, self.feed_forward(layer, x))

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 saves `num_experts` under Mixtral's name for it, and gives every layer the same window."""
        return raw | {"num_experts": raw.get("num_local_experts", raw.get("num_experts")), "layer_types": None}
