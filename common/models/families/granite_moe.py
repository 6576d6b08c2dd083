"""Granite MoE: Granite with experts, which its checkpoints stack in two tensors a layer."""

from dataclasses import replace

from baton.common.models.blocks import Mlp, self_attention
from baton.common.models.dense import Dense
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.granite import Granite
from baton.common.models.layer import Layer
from baton.kernels.operations import Value
from baton.kernels.routing import Routing


class GraniteMoe(Granite, frozen=True):
    architecture = "GraniteMoeForCausalLM"
    stacks = {
        "input_linear.weight": ("experts.0.gate_proj.weight", "experts.0.up_proj.weight"),
        "output_linear.weight": ("experts.0.down_proj.weight",),
    }

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2

    def forward(self, layer: Layer, hidden: Value) -> None:
        bias = self.attention_bias
        x = layer.rms_norm(hidden, "input_layernorm")
        x = self_attention(layer, x, qkv_bias=bias, out_bias=bias, scale=self.attention_multiplier)
        layer.add(hidden, layer.scale(x, self.residual_multiplier))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        router = Router("block_sparse_moe.router.layer", self.num_local_experts, Routing(self.num_experts_per_tok))
        expert = Mlp.under("block_sparse_moe.experts.0", layer.config.intermediate_size)
        x = mixture(layer, x, router, replace(expert, stacked=Dense()))
        layer.add(hidden, layer.scale(x, self.residual_multiplier))
