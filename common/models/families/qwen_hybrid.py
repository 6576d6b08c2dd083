"""Qwen3.5 and Qwen3-Next, in which most layers have Gated DeltaNet, and the others attention with a gate."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from baton.common.errors import UserError
from baton.common.models.blocks import Mlp, gated_mlp, self_attention
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.base import Family, MtpModule
from baton.common.models.fields import Count, convert
from baton.common.models.layer import Layer
from baton.common.models.recurrent import ConvLength, HeadCount, KeySize, ValueSize, gated_delta_net, group_shape
from baton.kernels.operations import Value
from baton.kernels.routing import Routing

_GATES: dict[str, tuple[object, ...]] = {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}


class Qwen35Text(Family, frozen=True):
    architecture = "Qwen3_5ForCausalLM"
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    only_values = _GATES
    partial_rotation = True
    norm_offset = 1.0
    fused_projections: ClassVar[bool] = False

    attention_bias: bool = False
    linear_conv_kernel_dim: ConvLength = 4
    linear_key_head_dim: KeySize = 128
    linear_value_head_dim: ValueSize = 128
    linear_num_key_heads: HeadCount = 16
    linear_num_value_heads: HeadCount = 32
    attends: tuple[bool, ...] = ()
    mtp_num_hidden_layers: int = 1  # Qwen3-Next has one, and its config does not say so
    mtp_use_dedicated_embeddings: bool = False

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "input_layernorm")
        if self.attends[layer.index]:
            bias = self.attention_bias
            x = self_attention(layer, x, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
        else:
            groups, length = self.linear_num_key_heads, self.linear_conv_kernel_dim
            sizes = self.linear_key_head_dim, self.linear_value_head_dim
            shape = group_shape(self.linear_num_value_heads, groups, *sizes, delta_rule=True)
            x = gated_delta_net(layer, x, shape, groups=groups, conv_length=length, fused=self.fused_projections)
        layer.add(hidden, x)
        layer.add(hidden, self.feed_forward(layer, layer.rms_norm(hidden, "post_attention_layernorm")))

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        return gated_mlp(layer, x)

    def mtp(self) -> MtpModule | None:
        if self.mtp_num_hidden_layers < 1:
            return None
        if self.mtp_use_dedicated_embeddings:
            raise UserError("The model's config sets mtp_use_dedicated_embeddings, which Baton does not support.")
        return MtpModule(
            family=self.as_mtp_layer(),
            prefixes=("mtp.layers.0",),
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            fusion="mtp.fc",
            final_norm="mtp.norm",
        )

    def as_mtp_layer(self) -> Family:
        return msgspec.structs.replace(self, attends=(True,))

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"attends": convert(raw, _LayerTypes, "config.json").attends(), "layer_types": None}

    def tensor_name(self, stored: str) -> str | None:
        if stored.startswith(("mtp.", "model.mtp.")):
            return None
        return stored


class Qwen35MoeText(Qwen35Text, frozen=True):
    architecture = "Qwen3_5MoeForCausalLM"
    defaults = {**Qwen35Text.defaults, "num_key_value_heads": 2, "intermediate_size": 5632}
    only_values = {**_GATES, "norm_topk_prob": (True,), "mlp_only_layers": ([],)}

    num_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        router = Router("mlp.gate", self.num_experts, Routing(self.num_experts_per_tok, self.norm_topk_prob))
        expert = Mlp.under("mlp.experts.0", self.moe_intermediate_size)
        shared = Mlp.under("mlp.shared_expert", self.shared_expert_intermediate_size)
        return mixture(layer, x, router, expert, shared=shared, shared_gate="mlp.shared_expert_gate")


class Qwen3Next(Qwen35MoeText, frozen=True):
    architecture = "Qwen3NextForCausalLM"
    only_values = _GATES
    fused_projections = True

    num_experts: ExpertCount = 512
    num_experts_per_tok: ExpertCount = 10
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        if layer.index in self.mlp_only_layers or (layer.index + 1) % self.decoder_sparse_step:
            return gated_mlp(layer, x)
        return super().feed_forward(layer, x)

    def as_mtp_layer(self) -> Family:
        return msgspec.structs.replace(super().as_mtp_layer(), decoder_sparse_step=1, mlp_only_layers=())


class _LayerTypes(msgspec.Struct):
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4

    def attends(self) -> list[bool]:
        layers = self.num_hidden_layers
        if self.layer_types is None:
            return [(index + 1) % self.full_attention_interval == 0 for index in range(layers)]
        if len(self.layer_types) != layers:
            raise UserError(f"The model's config lists {len(self.layer_types)} layer_types for {layers} layers.")
        return [kind == "full_attention" for kind in self.layer_types]
