"""gpt-oss: attention with sinks, in a window in every other layer, and experts with biases and a clamped gate."""

from typing import Any

from baton.common.models.blocks import Mlp, self_attention
from baton.common.models.dense import Transposed
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.base import Family
from baton.common.models.layer import Layer
from baton.common.models.stacks import FUSED_STACKS
from baton.kernels.gate import Gate
from baton.kernels.operations import Value
from baton.kernels.routing import Routing

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Family, frozen=True):
    architecture = "GptOssForCausalLM"
    fits_float16 = False
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
    }
    only_values = {"swiglu_alpha": (1.702,), "swiglu_limit": (7,)}
    window = "always"
    stacks = FUSED_STACKS

    attention_bias: bool = True
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: ExpertCount = 4

    def forward(self, layer: Layer, hidden: Value) -> None:
        bias = self.attention_bias
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=bias, out_bias=bias, sinks=True))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        router = Router("mlp.router", self.num_local_experts, Routing(self.num_experts_per_tok), bias=True)
        expert = Mlp(
            "mlp.experts.0.gate_up_proj",
            "mlp.experts.0.down_proj",
            layer.config.intermediate_size,
            Gate.CLAMPED_SILU,
            bias=True,
            interleaved=True,
            stacked=Transposed(),
        )
        layer.add(hidden, mixture(layer, x, router, expert))

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers also takes Qwen's name for the count of experts, and assumes YaRN if no RoPE is described."""
        raw = raw | {"num_local_experts": raw.get("num_experts", raw.get("num_local_experts"))}
        if raw.get("rope_parameters") is None and not raw.get("rope_scaling"):
            raw["rope_parameters"] = _YARN
        return raw
