"""DeepSeek V3 and V3.2, and the families built like them: latent attention, which may be sparse, and their mixture."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from baton.common.errors import UserError
from baton.common.models.experts import ExpertCount
from baton.common.models.families.base import MtpModule
from baton.common.models.families.deepseek_moe import DeepseekMoe, Few
from baton.common.models.fields import Count, Factor, convert
from baton.common.models.latent import EPS, Indexer, LatentShape, latent_attention
from baton.common.models.layer import Layer
from baton.kernels.operations import Value

# What the native and Triton kernels take, which is well above any published size.
Rank = Annotated[int, msgspec.Meta(ge=16, le=512, multiple_of=16)]
HeadSize = Annotated[int, msgspec.Meta(ge=16, le=256, multiple_of=16)]
IndexHeads = Annotated[int, msgspec.Meta(ge=1, le=128)]
TopK = Annotated[int, msgspec.Meta(ge=1, le=65536)]
MlpTypes = tuple[Literal["dense", "sparse"], ...]


class DeepseekV3(DeepseekMoe, frozen=True):
    """Also Kimi K2."""

    architecture = "DeepseekV3ForCausalLM"
    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 4096, "num_key_value_heads": 128}
    latent_eps: ClassVar[float | None] = EPS
    """None: the config's `rms_norm_eps`. GLM is served so by vLLM and SGLang, though not by transformers."""

    q_lora_rank: Count | Literal["none"] = 1536
    kv_lora_rank: Rank = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: HeadSize = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    attention_bias: bool = False

    def forward(self, layer: Layer, hidden: Value) -> None:
        layer.add(hidden, self.attention(layer, layer.rms_norm(hidden, "input_layernorm")))
        layer.add(hidden, self.feed_forward(layer, layer.rms_norm(hidden, "post_attention_layernorm")))

    def attention(self, layer: Layer, x: Value) -> Value:
        return latent_attention(layer, x, self.shape(layer))

    def shape(self, layer: Layer) -> LatentShape:
        return LatentShape(
            query_rank=None if self.q_lora_rank == "none" else self.q_lora_rank,
            rank=self.kv_lora_rank,
            content=self.qk_nope_head_dim,
            rotary=self.qk_rope_head_dim,
            value=self.v_head_dim,
            interleaved=self.rope_interleave,
            bias=self.attention_bias,
            eps=self.latent_eps or layer.config.eps,
        )

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """RoPE sees only the rotating part of a head. For two keys, null is not the default."""
        own, raw = convert(raw, _Spelling, "config.json"), super().standardize(raw)
        nulls = {"q_lora_rank": "none", "rope_interleave": False}
        raw = raw | {key: meaning for key, meaning in nulls.items() if key in raw and raw[key] is None}
        return raw | {"head_dim": own.qk_rope_head_dim}


class Glm4MoeLite(DeepseekV3, frozen=True):
    architecture = "Glm4MoeLiteForCausalLM"
    defaults = {"num_key_value_heads": 20, "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5}
    latent_eps = None

    q_lora_rank: Count | Literal["none"] = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    n_routed_experts: ExpertCount = 64
    num_experts_per_tok: ExpertCount = 4
    moe_intermediate_size: Count = 1536
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    routed_scaling_factor: Factor = 1.8
    first_k_dense_replace: Few = 1
    mlp_layer_types: MlpTypes | None = None

    def is_sparse(self, index: int) -> bool:
        return _has_experts(self, self.mlp_layer_types, index)


class DeepseekV32(DeepseekV3, frozen=True):
    architecture = "DeepseekV32ForCausalLM"
    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 163_840, "num_key_value_heads": 128}
    only_values = DeepseekV3.only_values | {"mlp_bias": (False,)}

    q_lora_rank: Count = 1536
    index_topk: TopK = 2048
    index_n_heads: IndexHeads = 64
    index_head_dim: HeadSize = 128
    indexer_rope_interleave: bool = False
    mlp_layer_types: MlpTypes | None = None

    def attention(self, layer: Layer, x: Value) -> Value:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise UserError("The model's config needs an index_head_dim of at least its qk_rope_head_dim.")
        indexer = Indexer(self.index_n_heads, self.index_head_dim, self.indexer_rope_interleave)
        own = None if self.shares_choice(layer.index) else indexer
        return latent_attention(layer, x, self.shape(layer), top_k=self.index_topk, indexer=own)

    def is_sparse(self, index: int) -> bool:
        return _has_experts(self, self.mlp_layer_types, index)

    def chosen_tokens(self) -> int:
        return self.index_topk

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        own = convert(raw, _SparseSpelling, "config.json")
        experts = {"n_routed_experts": own.num_experts} if own.num_experts else {}
        return super().standardize(raw) | experts | {"layer_types": None}


class GlmMoeDsa(DeepseekV32, frozen=True):
    """GLM-5, in which a layer may take the choice of the latest indexer before it."""

    architecture = "GlmMoeDsaForCausalLM"
    defaults = {"num_key_value_heads": 64, "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5}
    latent_eps = None

    q_lora_rank: Count = 2048
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    index_n_heads: IndexHeads = 32
    indexer_rope_interleave: bool = True
    indexer_types: tuple[Literal["full", "shared"], ...] = ()
    index_share_for_mtp_iteration: bool = False

    def shares_choice(self, index: int) -> bool:
        return index < len(self.indexer_types) and self.indexer_types[index] == "shared"

    def tensor_name(self, stored: str) -> str | None:
        """A config may share the choice in a checkpoint that has an indexer in every layer, as GLM-5.1's has."""
        found = re.match(r"model\.layers\.(\d{1,9})\.self_attn\.indexer\.", stored)
        if found and self.shares_choice(int(found[1])):
            return None
        return super().tensor_name(stored)

    def mtp(self) -> MtpModule | None:
        module = super().mtp()
        return module and msgspec.structs.replace(module, chooses_once=self.index_share_for_mtp_iteration)

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().standardize(raw) | {"indexer_types": convert(raw, _Sharing, "config.json").of_each_layer()}


def _has_experts(family: DeepseekMoe, types: MlpTypes | None, index: int) -> bool:
    if types is None:
        return index >= family.first_k_dense_replace
    if len(types) != family.num_hidden_layers:
        raise UserError(f"The model's config lists {len(types)} mlp_layer_types for {family.num_hidden_layers} layers.")
    return types[index] == "sparse"


class _Spelling(msgspec.Struct):
    head_dim: Count | None = None  # publishers put various sizes here, which have no effect
    qk_rope_head_dim: HeadSize = 64


class _SparseSpelling(msgspec.Struct):
    layer_types: list[Literal["indexed_attention", "deepseek_sparse_attention"]] | None = None
    num_experts: ExpertCount | None = None


class _Sharing(msgspec.Struct):
    """Three ways to say which layers have an indexer. The first that is given holds."""

    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    indexer_types: list[str] | None = None
    index_topk_pattern: Annotated[str, msgspec.Meta(pattern="^[FS]*$")] | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def of_each_layer(self) -> list[str]:
        layers = self.num_hidden_layers
        types = self.indexer_types or self.index_topk_pattern
        if types is None:
            steps = (max(index - self.index_skip_topk_offset + 1, 0) for index in range(layers))
            types = ["shared" if step % max(self.index_topk_freq, 1) else "full" for step in steps]
        elif isinstance(types, str):
            types = [{"F": "full", "S": "shared"}[letter] for letter in types]
        if len(types) != layers:
            raise UserError(f"The model's config lists {len(types)} indexer_types for {layers} layers.")
        if types[0] == "shared":
            raise UserError("The model's config gives its first layer no indexer, so it has no choice to share.")
        return types
