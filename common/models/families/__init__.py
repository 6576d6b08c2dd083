"""The families that Baton serves, one to a file. docs/internals/extending.md shows how to add one."""

from baton.common.models.families.base import Family
from baton.common.models.families.gemma import Gemma3, Gemma3Text
from baton.common.models.families.granite import Granite
from baton.common.models.families.granite_moe import GraniteMoe
from baton.common.models.families.lfm2 import Lfm2
from baton.common.models.families.llama import Llama, Mistral
from baton.common.models.families.mixtral import Mixtral
from baton.common.models.families.phi import Phi3
from baton.common.models.families.qwen import Qwen2, Qwen3
from baton.common.models.families.qwen_moe import Qwen3Moe
from baton.common.models.families.smollm import SmolLm3

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3Text,
    "phi3": Phi3,
    "granite": Granite,
    "smollm3": SmolLm3,
    "lfm2": Lfm2,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "granitemoe": GraniteMoe,
}
"""By the config's `model_type`."""
