"""Gemma 4's text model."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from baton.common.errors import UserError
from baton.common.models.blocks import Mlp, gated_mlp, self_attention
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.base import Family
from baton.common.models.families.gemma import Gemma3Text
from baton.common.models.fields import Count, Factor, convert
from baton.common.models.layer import Layer
from baton.kernels.gate import Gate
from baton.kernels.operations import Value
from baton.kernels.routing import Routing

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


class _Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where a layer differs from the config."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Text(Family, frozen=True):
    architecture = "Gemma4ForCausalLM"
    fits_float16 = False
    defaults = {**Gemma3Text.defaults, "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
    only_values = {
        **Gemma3Text.only_values,
        "use_bidirectional_attention": ("vision",),  # text is still causal
        "rope_scaling": (),  # its RoPE is in rope_parameters alone
        "rope_theta": (),
    }
    window = "always"
    proportional_rope = True

    attention_bias: bool = False
    attention_k_eq_v: bool = False  # in the layers that do not slide
    logit_softcap: Factor | None = None
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: ExpertCount | None = None
    moe_intermediate_size: Count | None = None
    layer_types: tuple[str, ...] = ()
    layer_heads: tuple[_Heads, ...] = ()

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = self._attention(layer, layer.rms_norm(hidden, "input_layernorm"))
        layer.add(hidden, layer.rms_norm(x, "post_attention_layernorm"))
        x = layer.rms_norm(hidden, "pre_feedforward_layernorm")
        x = gated_mlp(layer, x, gate=Gate.GELU_TANH)
        if self.enable_moe_block:
            x = layer.rms_norm(x, "post_feedforward_layernorm_1")
            layer.add(x, layer.rms_norm(self._experts(layer, hidden), "post_feedforward_layernorm_2"))
        layer.add(hidden, layer.rms_norm(x, "post_feedforward_layernorm"))
        layer.learned_scale(hidden, "layer_scalar")

    def _attention(self, layer: Layer, x: Value) -> Value:
        heads = self.layer_heads[layer.index]
        return self_attention(
            layer,
            x,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=True,
            v_norm=True,
            keys_as_values=self.attention_k_eq_v and self.layer_types[layer.index] == "full_attention",
            scale=1.0,
            kv_heads=heads.num_key_value_heads,
            head_size=heads.head_dim,
        )

    def _experts(self, layer: Layer, hidden: Value) -> Value:
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise UserError("The model's enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
        router = Router("router.proj", self.num_experts, Routing(self.top_k_experts), scales="router.per_expert_scale")
        expert = Mlp.under("experts.0", self.moe_intermediate_size, gate=Gate.GELU_TANH)
        router_input = layer.scale(layer.rms_norm(hidden, "router.norm"), hidden.width**-0.5)
        x = layer.rms_norm(hidden, "pre_feedforward_layernorm_2")
        return mixture(layer, x, router, expert, router_input=router_input)

    def sliding_rope_theta(self) -> float:
        return 1e4

    def embedding_scale(self, hidden_size: int, dtype: str) -> float:
        return Gemma3Text().embedding_scale(hidden_size, dtype)

    def logit_cap(self) -> float | None:
        return self.logit_softcap

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        own = convert(raw, _Spelling, "config.json")
        if own.hidden_size_per_layer_input or own.num_kv_shared_layers:
            raise UserError(
                "Baton does not serve the Gemma 4 variants whose layers share KV or have inputs of their own."
            )
        return raw | {
            "layer_types": own.kinds(),
            "layer_heads": own.heads(),
            "per_layer_config": None,
            "logit_softcap": own.final_logit_softcapping,
            "final_logit_softcapping": None,
            "rope_parameters": raw.get("rope_parameters") or _ROPES,
        }

    def tensor_name(self, stored: str) -> str | None:
        return stored.replace("router.scale", "router.norm.weight")


class _Spelling(msgspec.Struct):
    """The keys that say what each layer is, and those that other families refuse."""

    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 30
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    attention_k_eq_v: bool = False
    global_head_dim: Count = 512  # these two are the publishers' spelling of the next
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[Annotated[str, msgspec.Meta(pattern="^[0-9]{1,4}$")], _Heads] | None = None
    final_logit_softcapping: Factor | None = None
    hidden_size_per_layer_input: int | None = 256
    num_kv_shared_layers: int = 0

    def kinds(self) -> list[str]:
        """The last layer never slides, whatever the config says."""
        pattern = ["sliding_attention"] * 5 + ["full_attention"]
        kinds: Sequence[str] = self.layer_types or [pattern[index % 6] for index in range(self.num_hidden_layers)]
        return [*kinds[:-1], "full_attention"]

    def heads(self) -> list[_Heads]:
        if self.per_layer_config is None:
            full = _Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
            return [full if kind == "full_attention" else _Heads() for kind in self.kinds()]
        listed = {int(index): heads for index, heads in self.per_layer_config.items()}
        if max(listed, default=0) >= self.num_hidden_layers:
            raise UserError(f"The model's per_layer_config names layer {max(listed)}, which it does not have.")
        return [listed.get(index, _Heads()) for index in range(self.num_hidden_layers)]
