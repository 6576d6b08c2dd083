"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from typing import Any

from baton.common.errors import UserError
from baton.common.models.blocks import gated_mlp, self_attention
from baton.common.models.families.base import Family
from baton.common.models.fields import Count
from baton.common.models.layer import Layer
from baton.kernels.operations import Value


class SmolLm3(Family, frozen=True):
    architecture = "SmolLM3ForCausalLM"
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    window = "with use_sliding_window"

    attention_bias: bool = False
    mlp_bias: bool = False
    no_rope_layers: tuple[int, ...] | None = None  # despite its name, 1 marks a layer with RoPE
    no_rope_layer_interval: Count = 4

    def forward(self, layer: Layer, hidden: Value) -> None:
        bias = self.attention_bias
        x = layer.rms_norm(hidden, "input_layernorm")
        layer.add(hidden, self_attention(layer, x, qkv_bias=bias, out_bias=bias, rotate=self.rotates(layer.index)))
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.add(hidden, gated_mlp(layer, x, bias=self.mlp_bias))

    def rotates(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if index >= len(self.no_rope_layers):
            raise UserError(f"The model's config lists no_rope_layers for only {len(self.no_rope_layers)} layers.")
        return bool(self.no_rope_layers[index])

    def slides(self, index: int) -> bool:
        return not self.rotates(index)

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers masks the layers that `layer_types` calls sliding, whatever `use_sliding_window` says."""
        if raw.get("layer_types"):
            return raw | {"use_sliding_window": True}
        return raw
