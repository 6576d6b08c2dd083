"""A small random checkpoint for each family, with every feature that sets the family apart switched on."""

import json
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.harness.checkpoints import VOCAB_SIZE, write_checkpoint

SHORT = {"original_max_position_embeddings": 64, "rope_theta": 10000.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 10 for pair in range(12)],
    "long_factor": [1.0 + pair for pair in range(12)],
}
GEMMA = {
    "sliding_window": 24,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 400,
    "tie_word_embeddings": True,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 80,
}
GRANITE = {
    "attention_bias": True,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.08,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.6,
}
LFM2 = {"intermediate_size": 200, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.25}
GLM_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 64,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
}
SHARPENED = {"rope_type": "yarn", "factor": 64.0, "mscale": 1.0, "mscale_all_dim": 0.7} | SHORT
MINISTRAL_ROPE = SHARPENED | {"type": "yarn", "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
# With few heads, many scores would be exactly 0, and transformers breaks ties as it likes.
INDEXER = {"index_topk": 24, "index_n_heads": 24, "index_head_dim": 32, "first_k_dense_replace": 2}
DELTA_NET = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "attention_bias": True,
}
QWEN_SHARED = QWEN_EXPERTS | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 24, "n_groups": 4}
NEMOTRON_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
}


def write_multimodal_gemma(folder):
    """A text checkpoint's weights, beside a vision tower."""
    text = AutoModelForCausalLM.from_pretrained(write_checkpoint(folder, "gemma3_text", **GEMMA))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=json.loads(text.config.to_json_string(use_diff=False)),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=VOCAB_SIZE,
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(folder)
    return folder


def _edit_tensors(folder, edits):
    """`edits` are by how a tensor's name ends."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        for ending, edit in edits.items():
            if name.endswith(ending):
                tensors[name] = edit(tensor)
    save_file(tensors, path, {"format": "pt"})
    return folder


def write_gemma4(folder, **fields):
    """Its scores have no scale but their norms' weights. Its other scales are near 1, and differ."""
    generator = torch.Generator().manual_seed(0)

    def near_one(tensor):
        return (0.5 + torch.rand(tensor.shape, generator=generator)).to(tensor.dtype)

    edits = {"q_norm.weight": lambda weight: weight / 8, "layer_scalar": near_one, "scale": near_one}
    return _edit_tensors(write_checkpoint(folder, "gemma4_text", **fields), edits)


def write_multimodal_gemma4(folder):
    """A dense text model whose full layers have values of their own, beside a vision tower."""
    fields = GEMMA4 | {"global_head_dim": 64, "attention_bias": True, "vocab_size": 389, "pad_token_id": 0}
    text = AutoModelForCausalLM.from_pretrained(write_gemma4(folder, **fields))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 4}
    config = AutoConfig.for_model("gemma4", text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(folder)
    return folder


def write_multimodal_qwen(folder, family, **fields):
    """A text model beside a vision tower, with the RoPE that images need."""
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    write_checkpoint(folder, f"{family}_text", **DELTA_NET, **fields, rope_parameters=rope | {"rope_type": "default"})
    text = AutoModelForCausalLM.from_pretrained(folder)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    return folder


def write_gpt_oss(folder, **overrides):
    """Its sinks take much of the weight, and its experts' gates reach their limit."""
    fields = {"sliding_window": 24, "num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 80}
    edits = {
        "sinks": lambda sinks: 3 + 4 * sinks,
        "experts.gate_up_proj": lambda weights: 8 * weights,
        "experts.down_proj": lambda weights: weights / 16,
    }
    return _edit_tensors(write_checkpoint(folder, "gpt_oss", **fields | overrides), edits)


def _writer(family, **fields):
    return partial(write_checkpoint, family=family, **fields)


WRITERS = {
    "llama": _writer("llama"),
    "llama-biases": _writer("llama", attention_bias=True, mlp_bias=True, intermediate_size=224),
    "llama2": _writer("llama", num_key_value_heads=4, head_dim=96, vocab_size=389),
    "linear-rope": _writer("llama", rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}),
    "llama3-rope": _writer("llama", head_dim=64, tie_word_embeddings=True, rope_parameters=LLAMA3),
    "yarn-rope": _writer("qwen2", rope_parameters={"rope_type": "yarn", "factor": 64.0} | SHORT),
    "mistral": _writer("mistral", sliding_window=24),
    "ministral3": _writer("ministral3", rope_parameters=MINISTRAL_ROPE, tie_word_embeddings=True),
    "qwen2": _writer("qwen2", **WINDOWED, tie_word_embeddings=True),
    "qwen3": _writer("qwen3", **WINDOWED, head_dim=128, attention_bias=True),
    "gemma3": _writer("gemma3_text", **GEMMA, head_dim=64, attention_bias=True),
    "gemma3-multimodal": write_multimodal_gemma,
    "gemma4": partial(write_gemma4, **GEMMA4_EXPERTS),
    "gemma4-multimodal": write_multimodal_gemma4,
    "gpt-oss": write_gpt_oss,
    "phi3": _writer("phi3", sliding_window=24, num_key_value_heads=4),
    "phi4-mini": _writer(
        "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=64, tie_word_embeddings=True
    ),
    "granite": _writer("granite", **GRANITE, mlp_bias=True),
    "smollm3": _writer("smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=24),
    "lfm2": _writer("lfm2", **LFM2, layer_types=["conv", "full_attention", "conv", "conv"], conv_bias=True),
    "lfm2-long-convolution": _writer("lfm2", **LFM2, full_attn_idxs=[3], conv_L_cache=5, tie_word_embeddings=True),
    "qwen3-next": _writer("qwen3_next", **DELTA_NET, **QWEN_SHARED, mlp_only_layers=[1], norm_topk_prob=False),
    "qwen3.5": _writer("qwen3_5_text", **DELTA_NET, full_attention_interval=3, tie_word_embeddings=True),
    "qwen3.5-moe-multimodal": partial(write_multimodal_qwen, family="qwen3_5_moe", **QWEN_SHARED),
    "nemotron-h": _writer("nemotron_h", **MAMBA, hybrid_override_pattern="M*M-", use_bias=True, mlp_bias=True),
    "nemotron-h-moe": _writer(
        "nemotron_h", **MAMBA, **NEMOTRON_EXPERTS, hybrid_override_pattern="ME*ME", moe_latent_size=48, conv_kernel=3
    ),
    "mixtral": _writer("mixtral", sliding_window=24, num_local_experts=4),
    "qwen3-moe": _writer("qwen3_moe", **QWEN_EXPERTS, mlp_only_layers=[1], norm_topk_prob=True, attention_bias=True),
    "qwen3-moe-alternating": _writer(
        "qwen3_moe", **QWEN_EXPERTS, decoder_sparse_step=2, use_sliding_window=True, sliding_window=24
    ),
    "qwen2-moe": _writer(
        "qwen2_moe", **QWEN_EXPERTS, **WINDOWED, mlp_only_layers=[1], shared_expert_intermediate_size=96
    ),
    "glm4-moe": _writer("glm4_moe", **GLM_EXPERTS, use_qk_norm=True, attention_bias=True),
    "minimax-m2": _writer(
        "minimax_m2", num_local_experts=6, num_experts_per_tok=2, intermediate_size=64, rotary_dim=16
    ),
    "granite-moe": _writer(
        "granitemoe",
        **GRANITE,
        intermediate_size=80,
        num_local_experts=5,
        num_experts_per_tok=3,
        tie_word_embeddings=True,
    ),
    "deepseek-v3": _writer("deepseek_v3", **LATENT, rope_parameters=SHARPENED, attention_bias=True),
    "glm4-moe-lite": _writer("glm4_moe_lite", **LATENT | {"q_lora_rank": None}, rope_interleave=False),
    "deepseek-v32": _writer("deepseek_v32", **LATENT, **INDEXER, rope_parameters=SHARPENED),
    "glm-moe-dsa": _writer("glm_moe_dsa", **LATENT, **INDEXER, index_topk_pattern="FSSF"),
}
"""Each takes a folder, writes a checkpoint in it, and returns it."""
