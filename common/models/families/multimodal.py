"""Checkpoints that hold a text model beside towers for images or sound. Baton serves the text model alone."""

import re
from typing import Any, NamedTuple

from baton.common.errors import UserError
from baton.common.models.fields import convert

_TOWERS = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector|mm_projector)\."
)
_TEXT_NAMES = {
    re.compile(r"^(model\.)?language_model\.(model\.)?"): "model.",
    re.compile(r"^model\.lm_head\."): "lm_head.",
    re.compile(r"^model\.blocks\."): "model.layers.",  # as transformers saves Kimi K2.5
}

_OF_THE_CHECKPOINT = (
    "eos_token_id",
    "tie_word_embeddings",
    "dtype",
    "torch_dtype",
    "quantization_config",
    "compression_config",
    "quantization",
    "is_causal",
    "is_encoder_decoder",
    "transformers_weights",
    "configuration_files",
)
"""The keys around `text_config` that override it. The rest describe the towers."""


class Multimodal(NamedTuple):
    architecture: str
    text_types: tuple[str, ...]  # the first holds if `text_config` names none
    other_architectures: tuple[str, ...] = ()  # its other names

    def text_config(self, raw: dict[str, Any]) -> dict[str, Any]:
        """The config that the text model would have in a checkpoint of its own."""
        text = convert(raw.get("text_config") or {}, dict[str, Any], "text_config")
        for key in ("rope_scaling", "rope_parameters", "rope_theta"):
            if raw.get(key) not in (None, text.get(key)):
                raise UserError(f"The model's config sets {key} at its top level; move it into text_config.")
        text_type = text.get("model_type")
        if text_type in (None, "", raw["model_type"]):
            text_type = self.text_types[0]
        if text_type not in self.text_types:
            known = " or ".join(self.text_types)
            raise UserError(f"The model's text_config has the model_type {text_type!r}, but Baton needs {known}.")
        outer = {key: raw[key] for key in _OF_THE_CHECKPOINT if raw.get(key) is not None}
        return text | outer | {"model_type": text_type, "architectures": None}


MULTIMODAL = {
    "gemma3": Multimodal("Gemma3ForConditionalGeneration", ("gemma3_text",)),
    "gemma4": Multimodal("Gemma4ForConditionalGeneration", ("gemma4_text",)),
    "kimi_k25": Multimodal(
        "KimiK25ForConditionalGeneration", ("kimi_k2", "deepseek_v3"), ("Kimi_K25ForConditionalGeneration",)
    ),
    "mistral3": Multimodal("Mistral3ForConditionalGeneration", ("mistral", "ministral3")),
    "qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
    "qwen3_vl": Multimodal("Qwen3VLForConditionalGeneration", ("qwen3_vl_text",)),
    "qwen3_vl_moe": Multimodal("Qwen3VLMoeForConditionalGeneration", ("qwen3_vl_moe_text",)),
}
"""By the config's `model_type`."""


def text_name(stored: str) -> str | None:
    """The name that a tensor would have in a checkpoint of the text model alone, or None if it is a tower's."""
    if _TOWERS.match(stored):
        return None
    for own, standard in _TEXT_NAMES.items():
        stored = own.sub(standard, stored)
    return stored
