"""LFM2, in which most layers have a short convolution in place of attention."""

import math
from typing import Annotated, Any, Literal

import msgspec

from baton.common.errors import UserError
from baton.common.models.blocks import gated_mlp, self_attention, short_convolution
from baton.common.models.families.base import Family
from baton.common.models.fields import Count, Factor, convert
from baton.common.models.layer import Layer
from baton.kernels.operations import Value

_NAMES = {
    "embedding_norm": "norm",
    "self_attn.out_proj": "self_attn.o_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}


class Lfm2(Family, frozen=True):
    architecture = "Lfm2ForCausalLM"
    own_names = {standard: own for own, standard in _NAMES.items()}
    defaults = {"max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6}

    conv_bias: bool = False
    conv_L_cache: Count = 3
    operators: tuple[Literal["full_attention", "conv"], ...] = ()

    def forward(self, layer: Layer, hidden: Value) -> None:
        x = layer.rms_norm(hidden, "operator_norm")
        if self.operators[layer.index] == "conv":
            layer.add(hidden, short_convolution(layer, x, length=self.conv_L_cache, bias=self.conv_bias))
        else:
            layer.add(hidden, self_attention(layer, x, qk_norm=True))
        x = layer.rms_norm(hidden, "ffn_norm")
        layer.add(hidden, gated_mlp(layer, x))

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        own = convert(raw, _Spelling, "config.json")
        return raw | {
            "intermediate_size": own.mlp_width(),
            "rms_norm_eps": own.norm_eps,
            "tie_word_embeddings": own.tie_word_embeddings if own.tie_embedding is None else own.tie_embedding,
            "operators": own.operators(),
            "layer_types": None,
        }

    def tensor_name(self, stored: str) -> str | None:
        for own, standard in _NAMES.items():
            stored = stored.replace(own, standard)
        return stored


class _Spelling(msgspec.Struct):
    """The keys that stand for ones which other families share."""

    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    layer_types: list[str] | None = None
    full_attn_idxs: list[int] | None = None
    intermediate_size: Count = 12288
    block_ff_dim: Count | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Factor | None = 1.0
    block_multiple_of: Count = 256
    norm_eps: Factor = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None

    def operators(self) -> list[str]:
        layers = range(self.num_hidden_layers)
        if self.layer_types is None:
            attending = layers if self.full_attn_idxs is None else self.full_attn_idxs
            return ["full_attention" if index in attending else "conv" for index in layers]
        if len(self.layer_types) != len(layers):
            raise UserError(f"The model's config lists {len(self.layer_types)} layer_types for {len(layers)} layers.")
        return self.layer_types

    def mlp_width(self) -> int:
        width = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return width
        width = 2 * width // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        return math.ceil(int(self.block_ffn_dim_multiplier * width) / self.block_multiple_of) * self.block_multiple_of
