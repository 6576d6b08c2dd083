"""The mixture that DeepSeek V3 introduced and other families took over, with its keys."""

from typing import Annotated, Any

import msgspec

from baton.common.models.blocks import Mlp, gated_mlp
from baton.common.models.experts import ExpertCount, Router, mixture
from baton.common.models.families.base import Family, MtpModule, is_in_layers
from baton.common.models.fields import Count, Factor
from baton.common.models.layer import Layer
from baton.kernels.operations import Value
from baton.kernels.routing import Routing, Scores

Few = Annotated[int, msgspec.Meta(ge=0, le=4096)]

_OF_AN_MTP_LAYER = {"first_k_dense_replace": 0, "mlp_layer_types": None, "indexer_types": ()}
"""It has experts, and any indexer is its own, whatever these keys say of the model's layers."""


class DeepseekMoe(Family, frozen=True):
    """Sigmoid scores with a correction, groups, shared experts, and dense first layers. It has no attention."""

    # transformers ignores these, but the authors' code does not.
    only_values = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}

    n_routed_experts: ExpertCount = 256
    n_shared_experts: Few = 1
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: Count = 2048
    n_group: ExpertCount = 8
    topk_group: ExpertCount = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 2.5
    first_k_dense_replace: Few = 3
    num_hidden_layers: Count = 61
    num_nextn_predict_layers: Few = 1

    def is_sparse(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        if not self.is_sparse(layer.index):
            return gated_mlp(layer, x)
        width = self.moe_intermediate_size
        shared = Mlp.under("mlp.shared_experts", self.n_shared_experts * width) if self.n_shared_experts else None
        return mixture(layer, x, self.router("mlp.gate"), Mlp.under("mlp.experts.0", width), shared=shared)

    def router(self, module: str) -> Router:
        routing = Routing(
            top_k=self.num_experts_per_tok,
            normalize=self.norm_topk_prob,
            scores=Scores.SIGMOID,
            groups=self.n_group,
            top_groups=self.topk_group,
            scale=self.routed_scaling_factor,
        )
        return Router(module, self.n_routed_experts, routing, correction=f"{module}.e_score_correction_bias")

    def mtp(self) -> MtpModule | None:
        if not self.num_nextn_predict_layers:
            return None
        changes = {key: value for key, value in _OF_AN_MTP_LAYER.items() if key in self.__struct_fields__}
        layer = f"model.layers.{self.num_hidden_layers}"
        return MtpModule(
            family=msgspec.structs.replace(self, **changes),
            prefixes=(layer,),
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            fusion=f"{layer}.eh_proj",
            final_norm=f"{layer}.shared_head.norm",
        )

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers has a second name for each of these."""
        return raw | {
            "n_routed_experts": raw.get("num_local_experts", raw.get("n_routed_experts")),
            "num_nextn_predict_layers": raw.get("num_mtp_layers", raw.get("num_nextn_predict_layers")),
        }

    def tensor_name(self, stored: str) -> str | None:
        """The layers for multi-token prediction follow the model's own."""
        if is_in_layers(stored, self.num_hidden_layers, self.num_nextn_predict_layers):
            return None
        return stored
