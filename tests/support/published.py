"""Small checkpoints that are spelled like published ones: their config's keys, tensors' names, formats and extras."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import quantized
from benchmarks.harness.checkpoints import Oracle, randomize, small_tokenizer
from benchmarks.harness.families import DELTA_NET, GEMMA4_EXPERTS, INDEXER, LLAMA3, MAMBA, MINISTRAL_ROPE


@dataclass(frozen=True)
class Spelling:
    config: dict
    names: tuple[str, ...]  # some of the tensors, as the publisher's index has them
    modules: str = "(?!)"  # a pattern of those that are quantized
    quantize: Callable | None = None
    prefix: str = "model."  # of the text model
    stacks: Callable | None = None  # from a layer's experts as transformers holds them, to their tensors
    extras: tuple[str, ...] = ()  # tensors that the text model does without
    modelopt: dict = field(default_factory=dict)  # the settings in hf_quant_config.json


def wrapped(model_type, architecture, text, **outer):
    outer = {"model_type": model_type, "architectures": [architecture], "tie_word_embeddings": False} | outer
    return outer | {"text_config": text, "vision_config": {"hidden_size": 16}}


def flat(model_type, architecture, *, has_code=False):
    config = SIZES | {"model_type": model_type, "architectures": [architecture], "tie_word_embeddings": False}
    if has_code:
        config["auto_map"] = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": f"theirs.{architecture}"}
    return config | {"torch_dtype": "bfloat16"}


def in_blocks(**settings):
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return {"quantization_config": fp8 | settings}


def nvfp4_but(*modules):
    return {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": modules}


def as_they_are(name, stack):
    return {name: stack}


def transposed(name, stack):
    return {name: stack.mT}


def transposed_in_fp8(name, stack):
    values, scales, wide = zip(*(quantized.round_to_fp8(each, (128, 128)) for each in stack.float()), strict=True)
    stack.copy_(torch.stack(wide))
    return {name: torch.stack(values).mT, f"{name}_scale_inv": torch.stack(scales).mT}


def in_mxfp4(name, stack):
    parts, wide = zip(*map(quantized.gpt_oss_tensors, stack.float()), strict=True)
    stack.copy_(torch.stack(wide))
    blocks, scales = (torch.stack([each[key] for each in parts]) for key in ("weight", "weight_scale"))
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def fp8_as_mistral(weight):
    tensors, _ = quantized.fp8_tensor(weight, ())
    values, scale = tensors["weight"], tensors["weight_scale"].bfloat16()
    return {"weight": values, "weight_scale_inv": scale, "activation_scale": scale.clone()}, values.float() * scale


FP8 = partial(quantized.fp8_blocks, block=(128, 128), scale_name="weight_scale_inv")
PROJECTIONS = r"\.(\w+_proj|\w+_mqa|w[123]|wk|wq_b)$(?<!weights_proj)"
SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 128, "vocab_size": 384}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6}

YARN = {"type": "yarn", "factor": 64, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 64}
LATENT |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 16, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1}
LATENT |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
STRETCHED = {"rope_theta": 10000, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
DEEPSEEK = flat("deepseek_v3", "DeepseekV3ForCausalLM", has_code=True) | LATENT | STRETCHED
KIMI = DEEPSEEK | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0, "seq_aux": True}
SPARSE = LATENT | INDEXER | {"first_k_dense_replace": 1}
NEXT_LAYER = tuple(
    f"model.layers.2.{name}.weight" for name in ("eh_proj", "enorm", "embed_tokens", "shared_head.head", "mlp.gate")
)
KIMI_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": quantized.schemes()["compressed-int4"].settings["config_groups"],
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
}

QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "mlp_only_layers": []}
QWEN3_MOE = flat("qwen3_moe", "Qwen3MoeForCausalLM") | QWEN_EXPERTS | {"head_dim": 64, "norm_topk_prob": True}
M_ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [12, 10, 10]}
QWEN_VL = SIZES | {"head_dim": 64, "rope_theta": 5000000, "rope_scaling": M_ROPE, "dtype": "bfloat16"}
QWEN_VL_MOE = QWEN_VL | QWEN_EXPERTS | {"model_type": "qwen3_vl_moe_text", "norm_topk_prob": True}
QWEN_VL_MOE = wrapped("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", QWEN_VL_MOE)
QWEN35 = SIZES | DELTA_NET | {"attention_bias": False, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
QWEN35 |= {"head_dim": 128, "layer_types": ["linear_attention", "full_attention"], "mamba_ssm_dtype": "float32"}
QWEN35 |= {"rope_parameters": M_ROPE | {"rope_theta": 1e7, "partial_rotary_factor": 0.5}}
QWEN35_MOE = QWEN35 | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
QWEN35_MOE = wrapped("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", QWEN35_MOE)
QWEN35_LEFT = ["lm_head", "mtp.layers.0*", "model.visual*"]
QWEN35_LEFT += [
    f"model.language_model.layers.{layer}.{module}*"
    for layer in range(2)
    for module in ("linear_attn", "self_attn", "mlp.shared_expert")
]
VISUAL = ("model.visual.blocks.0.attn.qkv.weight", "model.visual.deepstack_merger_list.0.norm.bias")
QWEN_MTP = ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight", "mtp.pre_fc_norm_hidden.weight")
KV_SCALES = ("model.layers.0.self_attn.k_proj.k_scale", "model.layers.0.self_attn.v_proj.v_scale")
INSIDE = "model.language_model."

MINIMAX = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "rotary_dim": 32, "rope_theta": 5000000}
MINIMAX |= {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}
MINIMAX |= {"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1, "shared_intermediate_size": 0}
NEMOTRON = MAMBA | {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*", "head_dim": 32, "mlp_hidden_act": "relu2"}
NEMOTRON |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 64}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 96, "layer_norm_epsilon": 1e-5, "partial_rotary_factor": 1.0}
GEMMA4 = SIZES | GEMMA4_EXPERTS | {"model_type": "gemma4_text", "num_hidden_layers": 4, "head_dim": 32}
GEMMA4 |= {"global_head_dim": 64, "use_bidirectional_attention": "vision", "num_kv_shared_layers": 0}
GPT_OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "head_dim": 64,
    "swiglu_limit": 7.0,
}
GPT_OSS |= {"sliding_window": 16, "rope_theta": 150000, "rope_scaling": YARN | {"truncate": False}}
GPT_OSS_LEFT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
GLM5 = {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense", "sparse"], "indexer_rope_interleave": True}
GLM5 |= {"head_dim": 64, "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"}, "rms_norm_eps": 1e-5}
MINISTRAL = SIZES | {"model_type": "ministral3", "head_dim": 32, "rope_parameters": MINISTRAL_ROPE}
MINISTRAL_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
MINISTRAL_FP8 |= {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]}

SPELLINGS = {
    "MiniMax-M2.5": Spelling(
        flat("minimax_m2", "MiniMaxM2ForCausalLM", has_code=True)
        | MINIMAX
        | in_blocks(fmt="float8_e4m3fn", modules_to_not_convert=["gate", "e_score_correction_bias", "lm_head"]),
        ("model.layers.0.block_sparse_moe.experts.3.w2.weight_scale_inv", "model.layers.1.self_attn.q_norm.weight"),
        PROJECTIONS,
        FP8,
        extras=("model.layers.4.input_layernorm.weight",),
    ),
    "Qwen3-235B-A22B-FP8": Spelling(
        QWEN3_MOE | in_blocks(modules_to_not_convert=["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]),
        ("model.layers.0.mlp.experts.3.gate_proj.weight_scale_inv",),
        PROJECTIONS,
        FP8,
    ),
    "Qwen3-235B-A22B-NVFP4": Spelling(
        QWEN3_MOE,
        ("model.layers.0.mlp.experts.3.gate_proj.weight_scale_2",),
        PROJECTIONS,
        quantized.modelopt_nvfp4,
        extras=KV_SCALES,
        modelopt=nvfp4_but("lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"),
    ),
    "Qwen3-VL-32B-Instruct": Spelling(
        wrapped("qwen3_vl", "Qwen3VLForConditionalGeneration", QWEN_VL | {"model_type": "qwen3_vl_text"}),
        (f"{INSIDE}layers.1.self_attn.k_norm.weight", "lm_head.weight"),
        prefix=INSIDE,
        extras=VISUAL,
    ),
    "Qwen3-VL-30B-A3B-Instruct": Spelling(
        QWEN_VL_MOE, (f"{INSIDE}layers.1.mlp.experts.down_proj",), prefix=INSIDE, stacks=transposed, extras=VISUAL
    ),
    "Qwen3-VL-30B-A3B-Instruct-FP8": Spelling(
        QWEN_VL_MOE | in_blocks(ignored_layers=["lm_head", f"{INSIDE}layers.0.mlp.gate", f"{INSIDE}layers.1.mlp.gate"]),
        (f"{INSIDE}layers.1.mlp.experts.gate_up_proj_scale_inv",),
        PROJECTIONS,
        FP8,
        INSIDE,
        transposed_in_fp8,
        VISUAL,
    ),
    "Qwen3.5-27B": Spelling(
        wrapped("qwen3_5", "Qwen3_5ForConditionalGeneration", QWEN35 | {"model_type": "qwen3_5_text"}),
        (f"{INSIDE}layers.0.linear_attn.in_proj_qkv.weight", f"{INSIDE}layers.0.linear_attn.A_log"),
        prefix=INSIDE,
        extras=VISUAL + QWEN_MTP,
    ),
    "Qwen3.5-397B-A17B": Spelling(
        QWEN35_MOE,
        (f"{INSIDE}layers.0.mlp.experts.gate_up_proj", f"{INSIDE}layers.0.mlp.shared_expert_gate.weight"),
        prefix=INSIDE,
        stacks=as_they_are,
        extras=VISUAL + QWEN_MTP,
    ),
    "Qwen3.5-122B-A10B-NVFP4": Spelling(
        QWEN35_MOE
        | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": QWEN35_LEFT}},
        (f"{INSIDE}layers.0.mlp.experts.3.up_proj.weight_scale_2",),
        r"\.experts\.",
        quantized.modelopt_nvfp4,
        INSIDE,
        extras=VISUAL + QWEN_MTP,
        modelopt=nvfp4_but(*QWEN35_LEFT),
    ),
    "DeepSeek-V3": Spelling(
        DEEPSEEK | in_blocks(),
        ("model.layers.0.self_attn.kv_b_proj.weight_scale_inv", "model.layers.1.mlp.gate.e_score_correction_bias"),
        PROJECTIONS,
        FP8,
        extras=NEXT_LAYER,
    ),
    "DeepSeek-V3.1-NVFP4": Spelling(
        DEEPSEEK,
        ("model.layers.1.mlp.shared_experts.up_proj.weight_scale_2", "model.layers.0.self_attn.o_proj.input_scale"),
        r"\.(gate|up|down|o)_proj$",
        quantized.modelopt_nvfp4,
        extras=NEXT_LAYER + KV_SCALES,
        modelopt=nvfp4_but("lm_head", "model.layers.*.self_attn.kv_*", "model.layers.*.self_attn.q_*"),
    ),
    "DeepSeek-V3.2": Spelling(
        flat("deepseek_v32", "DeepseekV32ForCausalLM") | SPARSE | STRETCHED | in_blocks(scale_fmt="ue8m0"),
        ("model.layers.0.self_attn.indexer.wk.weight_scale_inv", "model.layers.0.self_attn.indexer.k_norm.bias"),
        PROJECTIONS,
        FP8,
        extras=NEXT_LAYER,
    ),
    "GLM-5.2-FP8": Spelling(
        flat("glm_moe_dsa", "GlmMoeDsaForCausalLM")
        | SPARSE
        | GLM5
        | in_blocks(modules_to_not_convert=["lm_head", "model.layers.0.self_attn.indexers_proj"]),
        ("model.layers.0.self_attn.indexer.weights_proj.weight",),
        PROJECTIONS,
        FP8,
        extras=NEXT_LAYER,
    ),
    "Kimi-K2-Instruct": Spelling(
        KIMI | in_blocks(),
        ("model.layers.1.mlp.experts.3.down_proj.weight_scale_inv",),
        PROJECTIONS,
        FP8,
        extras=("model.layers.0.self_attn.rotary_emb.inv_freq",),
    ),
    "Kimi-K2.5": Spelling(
        wrapped("kimi_k25", "KimiK25ForConditionalGeneration", KIMI | {"quantization_config": KIMI_INT4}),
        ("language_model.model.layers.1.mlp.experts.3.up_proj.weight_packed", "language_model.lm_head.weight"),
        r"\.experts\.",
        partial(quantized.packed_tensors, group=32, symmetric=True),
        "language_model.model.",
        extras=("vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"),
    ),
    "gemma-4-26B-A4B": Spelling(
        wrapped("gemma4", "Gemma4ForConditionalGeneration", GEMMA4, tie_word_embeddings=True, audio_config=None),
        (f"{INSIDE}layers.0.experts.gate_up_proj", f"{INSIDE}layers.0.router.per_expert_scale"),
        prefix=INSIDE,
        stacks=as_they_are,
        extras=("model.vision_tower.std_bias", "model.embed_vision.embedding_projection.weight"),
    ),
    "Llama-3.1-70B-Instruct-FP8": Spelling(
        flat("llama", "LlamaForCausalLM") | {"rope_scaling": LLAMA3},
        ("model.layers.0.mlp.up_proj.input_scale",),
        PROJECTIONS,
        partial(quantized.fp8_tensor, scale_shape=()),
        extras=KV_SCALES,
        modelopt={"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
    ),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Spelling(
        flat("nemotron_h", "NemotronHForCausalLM", has_code=True) | NEMOTRON,
        ("backbone.embeddings.weight", "backbone.layers.1.mixer.experts.3.up_proj.weight", "backbone.norm_f.weight"),
        prefix="backbone.",
    ),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": Spelling(
        flat("nemotron_h", "NemotronHForCausalLM", has_code=True) | NEMOTRON | {"time_step_limit": [0.0, 1e308]},
        ("backbone.layers.0.mixer.in_proj.weight_scale_2",),
        r"\.(in|up|down)_proj$",
        quantized.modelopt_nvfp4,
        "backbone.",
        extras=("mtp.layers.0.eh_proj.weight",),
        modelopt=nvfp4_but(
            "lm_head", "backbone.layers.0.mixer.out_proj", *(f"backbone.layers.2.mixer.{each}_proj" for each in "qkvo")
        ),
    ),
    "gpt-oss-120b": Spelling(
        flat("gpt_oss", "GptOssForCausalLM")
        | GPT_OSS
        | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": GPT_OSS_LEFT}},
        ("model.layers.0.mlp.experts.gate_up_proj_blocks", "model.layers.0.mlp.experts.down_proj_bias"),
        stacks=in_mxfp4,
    ),
    "Ministral-3-8B-Instruct": Spelling(
        wrapped("mistral3", "Mistral3ForConditionalGeneration", MINISTRAL, quantization_config=MINISTRAL_FP8),
        ("language_model.model.layers.0.self_attn.q_proj.activation_scale", "language_model.lm_head.weight"),
        PROJECTIONS,
        fp8_as_mistral,
        "language_model.model.",
        extras=("vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight"),
    ),
}
"""By the name of the published checkpoint."""

_NOT_FOR_THE_ORACLE = ("auto_map", "quantization_config", "torch_dtype", "time_step_limit")
_FOR_TEXT = {"kimi_k2": "deepseek_v3", "qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}
"""transformers has no class that generates for these. test_multimodal.py shows that they equal those."""


def write_published(folder, reference, spelling):
    """Returns the oracle, which has the same values in float32 in the folder `reference`."""
    tensors = _write_text_model(reference, spelling)
    published = {name: torch.ones(()) for name in spelling.extras}
    for key, tensor in tensors.items():
        name = _published_name(key, spelling.prefix)
        module = name.removesuffix(".weight")
        if name.endswith(quantized.STACKS):
            published |= spelling.stacks(name, tensor)
        elif tensor.ndim == 2 and module != name and re.search(spelling.modules, module):
            parts, tensors[key] = spelling.quantize(tensor)
            published |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        else:
            published[name] = tensor.bfloat16()
    assert set(spelling.names) <= published.keys()
    save_file({key: each.contiguous() for key, each in tensors.items()}, reference / "model.safetensors")
    _write_shards(folder, published)
    (folder / "config.json").write_text(json.dumps(spelling.config))
    if spelling.modelopt:
        settings = {"producer": {"name": "modelopt"}, "quantization": spelling.modelopt}
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    small_tokenizer().save_pretrained(folder)
    return Oracle(reference)


def _write_text_model(folder, spelling):
    """transformers reads the same keys. Its tensors are returned in float32, with bfloat16's values."""
    text = spelling.config.get("text_config", spelling.config)
    text = {key: value for key, value in text.items() if key not in _NOT_FOR_THE_ORACLE}
    model_type = text.pop("model_type")
    text |= {"tie_word_embeddings": spelling.config["tie_word_embeddings"], "pad_token_id": None}
    config = AutoConfig.for_model(_FOR_TEXT.get(model_type, model_type), **json.loads(json.dumps(text)))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomize(model)
    model.bfloat16().save_pretrained(folder, save_original_format=spelling.stacks is None)
    return {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}


def _published_name(name, prefix):
    if name == "lm_head.weight" and prefix.startswith("language_model."):
        return f"language_model.{name}"
    name = re.sub(r"^(model\.language_model|model|backbone)\.", prefix, name)
    return name.replace("backbone.embedding.", "backbone.embeddings.")


def _write_shards(folder, tensors):
    files = {name: f"model-{place % 2 + 1}-of-2.safetensors" for place, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
