"""The shapes of published models, as configs without weights."""

import json

KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
SHAPES = {
    "smollm2-135m": ("llama", (30, 576, 1536, 9, 3, 49152, 8192), {"tie_word_embeddings": True}),
    "llama-2-13b-awq": (
        "llama",
        (40, 5120, 13824, 40, 40, 32000, 4096),
        {"torch_dtype": "float16", "quantization_config": AWQ},
    ),
    "qwen2.5-7b": ("qwen2", (28, 3584, 18944, 28, 4, 152064, 32768), {}),
    "llama-3.1-70b": ("llama", (80, 8192, 28672, 64, 8, 128256, 131072), {}),
    "gemma-3-27b": (
        "gemma3_text",
        (62, 5376, 21504, 32, 16, 262208, 131072),
        {"head_dim": 128, "sliding_window": 1024, "query_pre_attn_scalar": 168},
    ),
    "deepseek-v3-fp8": (
        "deepseek_v3",
        (61, 7168, 18432, 128, 128, 129280, 163840),
        {
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 3,
            "n_routed_experts": 256,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "n_group": 8,
            "topk_group": 4,
            "moe_intermediate_size": 2048,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        },
    ),
    "qwen3-30b-a3b-fp8": (
        "qwen3_moe",
        (48, 2048, 6144, 32, 4, 151936, 40960),
        {
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        },
    ),
}


def write_shape(folder, name, **fields):
    family, sizes, extras = SHAPES[name]
    config = {"model_type": family, "torch_dtype": "bfloat16"} | dict(zip(KEYS, sizes, strict=True)) | extras | fields
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
