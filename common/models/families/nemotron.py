"""Nemotron-H and Nemotron 3. A layer has only one block: Mamba 2, attention without RoPE, an MLP, or experts."""

import math
import re
from typing import Annotated, Any, Literal

import msgspec

from baton.common.errors import UserError
from baton.common.models.blocks import Mlp, mlp, self_attention
from baton.common.models.experts import ExpertCount, Latent, Router, mixture
from baton.common.models.families.base import Family, MtpModule
from baton.common.models.fields import Count, Factor, convert
from baton.common.models.layer import Layer
from baton.common.models.recurrent import ConvLength, HeadCount, KeySize, ValueSize, group_shape, mamba2
from baton.kernels.gate import Gate
from baton.kernels.operations import Value
from baton.kernels.routing import Routing, Scores

_NO_LIMIT = ([0, math.inf], [0, 1e308], [0, {"__float__": "Infinity"}])
_SYMBOLS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_NAMES = {
    r"^backbone\.": "model.",
    r"^model\.embeddings?\.": "model.embed_tokens.",
    r"^model\.norm_f\.": "model.norm.",
    r"\.mixer(?=\.[qkvo]_proj\.)": ".self_attn",
}


class NemotronH(Family, frozen=True):
    architecture = "NemotronHForCausalLM"
    defaults = {"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128}
    only_values = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "time_step_limit": _NO_LIMIT,
        "mamba_dt_limit": _NO_LIMIT,
        "n_shared_experts": (1,),
    }
    own_names = {r"^model\.": "backbone.", "self_attn": "mixer"}

    pattern: str = ""  # a symbol for each layer
    mtp_pattern: str = ""  # likewise, of its module for multi-token prediction
    attention_bias: bool = False
    mlp_bias: bool = False
    mamba_num_heads: HeadCount = 128
    mamba_head_dim: ValueSize = 64
    ssm_state_size: KeySize = 128
    n_groups: HeadCount = 8
    conv_kernel: ConvLength = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    n_routed_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 1.0

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "norm")
        match self.pattern[layer.index]:
            case "M":
                x = self._mamba(layer, x)
            case "*":
                x = self_attention(layer, x, qkv_bias=self.attention_bias, out_bias=self.attention_bias, rotate=False)
            case "-":
                x = mlp(layer, x, self._mlp("mixer", layer.config.intermediate_size))
            case "E":
                x = self._experts(layer, x)
        layer.add(hidden, x)

    def _mamba(self, layer: Layer, x: Value) -> Value:
        groups, length = self.n_groups, self.conv_kernel
        shape = group_shape(self.mamba_num_heads, groups, self.ssm_state_size, self.mamba_head_dim, delta_rule=False)
        return mamba2(
            layer, x, shape, groups=groups, conv_length=length, bias=self.use_bias, conv_bias=self.use_conv_bias
        )

    def _mlp(self, module: str, width: int) -> Mlp:
        return Mlp.under(module, width, gate=Gate.RELU_SQUARED, bias=self.mlp_bias)

    def _experts(self, layer: Layer, x: Value) -> Value:
        top_k, scale = self.num_experts_per_tok, self.routed_scaling_factor
        routing = Routing(top_k, self.norm_topk_prob, Scores.SIGMOID, self.n_group, self.topk_group, scale)
        router = Router("mixer.gate", self.n_routed_experts, routing, correction="mixer.gate.e_score_correction_bias")
        expert = Mlp.under("mixer.experts.0", self.moe_intermediate_size, gate=Gate.RELU_SQUARED)
        shared = self._mlp("mixer.shared_experts", self.moe_shared_expert_intermediate_size)
        latent = None
        if self.moe_latent_size:
            latent = Latent("mixer.fc1_latent_proj", "mixer.fc2_latent_proj", self.moe_latent_size, self.mlp_bias)
        return mixture(layer, x, router, expert, shared=shared, latent=latent)

    def mtp(self) -> MtpModule | None:
        if not self.mtp_pattern:
            return None
        if "M" in self.mtp_pattern or "*" not in self.mtp_pattern:
            raise UserError("The model's multi-token-prediction layers must have attention, and no Mamba.")
        layers = tuple(f"mtp.layers.{index}" for index in range(len(self.mtp_pattern)))
        return MtpModule(
            family=msgspec.structs.replace(self, pattern=self.mtp_pattern),
            prefixes=layers,
            embedding_norm=f"{layers[0]}.enorm",
            hidden_norm=f"{layers[0]}.hnorm",
            fusion=f"{layers[0]}.eh_proj",
            final_norm=f"{layers[-1]}.final_layernorm",
        )

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        own = convert(raw, _Spelling, "config.json")
        pattern = own.pattern()
        if not {"M", "*"} & set(pattern):
            raise UserError("The model's config gives no layer attention or Mamba.")
        if own.num_hidden_layers not in (None, len(pattern)):
            raise UserError(f"The model's config gives blocks to {len(pattern)} of {own.num_hidden_layers} layers.")
        shared = {"num_hidden_layers": len(pattern), "rms_norm_eps": own.layer_norm_epsilon, "layer_types": None}
        return raw | own.under_other_names() | shared | {"pattern": pattern, "mtp_pattern": own.mtp_pattern()}

    def tensor_name(self, stored: str) -> str | None:
        if stored.startswith("mtp."):
            return None
        for own, standard in _NAMES.items():
            stored = re.sub(own, standard, stored)
        return stored


_Blocks = list[Literal["linear_attention", "mamba", "full_attention", "attention", "mlp", "moe"]]
_Pattern = Annotated[str, msgspec.Meta(pattern=r"^[-M*E]*\Z")]


class _Spelling(msgspec.Struct):
    """The keys that stand for ones which other families share."""

    num_hidden_layers: Count | None = None
    layer_types: _Blocks | None = None
    layers_block_type: _Blocks | None = None
    hybrid_override_pattern: Annotated[str, msgspec.Meta(pattern=r"^[-M*E]+\Z")] = "ME*-"
    num_nextn_predict_layers: int | None = None
    mtp_hybrid_override_pattern: _Pattern | None = None
    mtp_layers_block_type: _Blocks | None = None
    layer_norm_epsilon: Factor = 1e-5
    mamba_n_groups: int | None = None
    mamba_d_conv: int | None = None
    mamba_conv_bias: bool | None = None
    num_local_experts: int | None = None

    def under_other_names(self) -> dict[str, int]:
        values = {
            "n_groups": self.mamba_n_groups,
            "conv_kernel": self.mamba_d_conv,
            "use_conv_bias": self.mamba_conv_bias,
            "n_routed_experts": self.num_local_experts,
        }
        return {key: value for key, value in values.items() if value is not None}

    def pattern(self) -> str:
        blocks = self.layer_types or self.layers_block_type
        return "".join(_SYMBOLS[block] for block in blocks) if blocks else self.hybrid_override_pattern

    def mtp_pattern(self) -> str:
        if not self.num_nextn_predict_layers:
            return ""
        listed = "".join(_SYMBOLS[block] for block in self.mtp_layers_block_type or ())
        return self.mtp_hybrid_override_pattern or listed or "*E"
