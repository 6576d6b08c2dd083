"""The families that Baton serves, one to a file. docs/internals/extending.md shows how to add one."""

from baton.common.models.families.base import Family
from baton.common.models.families.deepseek import DeepseekV3, DeepseekV32, Glm4MoeLite, GlmMoeDsa
from baton.common.models.families.gemma import Gemma3Text
from baton.common.models.families.gemma4 import Gemma4Text
from baton.common.models.families.glm_moe import Glm4Moe
from baton.common.models.families.gpt_oss import GptOss
from baton.common.models.families.granite import Granite
from baton.common.models.families.granite_moe import GraniteMoe
from baton.common.models.families.lfm2 import Lfm2
from baton.common.models.families.llama import Llama, Ministral3, Mistral
from baton.common.models.families.minimax import MiniMaxM2
from baton.common.models.families.mixtral import Mixtral
from baton.common.models.families.nemotron import NemotronH
from baton.common.models.families.phi import Phi3
from baton.common.models.families.qwen import Qwen2, Qwen3
from baton.common.models.families.qwen_hybrid import Qwen3Next, Qwen35MoeText, Qwen35Text
from baton.common.models.families.qwen_moe import Qwen2Moe, Qwen3Moe
from baton.common.models.families.qwen_vl import Qwen3VlMoeText, Qwen3VlText
from baton.common.models.families.smollm import SmolLm3

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral3": Ministral3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_vl_text": Qwen3VlText,
    "gemma3_text": Gemma3Text,
    "gemma4_text": Gemma4Text,
    "gpt_oss": GptOss,
    "phi3": Phi3,
    "granite": Granite,
    "smollm3": SmolLm3,
    "lfm2": Lfm2,
    "qwen3_next": Qwen3Next,
    "qwen3_5_text": Qwen35Text,
    "qwen3_5_moe_text": Qwen35MoeText,
    "nemotron_h": NemotronH,
    "mixtral": Mixtral,
    "qwen2_moe": Qwen2Moe,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl_moe_text": Qwen3VlMoeText,
    "granitemoe": GraniteMoe,
    "glm4_moe": Glm4Moe,
    "minimax_m2": MiniMaxM2,
    "deepseek_v3": DeepseekV3,
    "kimi_k2": DeepseekV3,
    "glm4_moe_lite": Glm4MoeLite,
    "deepseek_v32": DeepseekV32,
    "glm_moe_dsa": GlmMoeDsa,
}
"""By the config's `model_type`. multimodal.py lists the types that hold one of these."""
