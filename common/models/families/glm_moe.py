"""GLM-4.5 to GLM-4.7: ordinary attention, which rotates part of each head, and DeepSeek's mixture."""

from baton.common.models.blocks import self_attention
from baton.common.models.experts import ExpertCount
from baton.common.models.families.deepseek_moe import DeepseekMoe, Few
from baton.common.models.fields import Count, Factor
from baton.common.models.layer import Layer
from baton.kernels.operations import Value


class Glm4Moe(DeepseekMoe, frozen=True):
    architecture = "Glm4MoeForCausalLM"
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
    }
    partial_rotation = True

    attention_bias: bool = False
    use_qk_norm: bool = False
    n_routed_experts: ExpertCount = 128
    moe_intermediate_size: Count = 1408
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    routed_scaling_factor: Factor = 1.0
    first_k_dense_replace: Few = 1

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=self.attention_bias, qk_norm=self.use_qk_norm))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.add(hidden, self.feed_forward(layer, x))
