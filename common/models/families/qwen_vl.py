"""Qwen3-VL's text models, which are Qwen3 and Qwen3-MoE with other defaults and no sliding window."""

from baton.common.models.experts import ExpertCount
from baton.common.models.families.qwen import Qwen3
from baton.common.models.families.qwen_moe import Qwen3Moe
from baton.common.models.fields import Count

_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


class Qwen3VlText(Qwen3, frozen=True):
    architecture = "Qwen3VLTextModel"
    defaults = {**_DEFAULTS, "num_key_value_heads": 32, "head_dim": 128}
    window = "never"


class Qwen3VlMoeText(Qwen3Moe, frozen=True):
    architecture = "Qwen3VLMoeTextModel"
    defaults = {**_DEFAULTS, "num_key_value_heads": 16, "tie_word_embeddings": True}
    only_values = {"norm_topk_prob": (True,)}
    window = "never"

    num_experts: ExpertCount = 60
    num_experts_per_tok: ExpertCount = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: bool = True
