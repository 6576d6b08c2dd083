"""No key that changes the result is ignored.

These tests walk the keys that the installed transformers reads. So they fail when a new family, or a new release of
transformers, has a key that Baton neither reads nor refuses, until it is listed here under the reason why it is safe.
"""

import dataclasses
import importlib
import inspect
import json
import re

import pytest
import transformers
from transformers import AutoConfig, GenerationConfig, cache_utils, masking_utils

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.formats import read_format
from baton.common.checkpoints.generation import check_generation_config, sampling_defaults
from baton.common.errors import UserError
from baton.common.models.families import FAMILIES
from baton.common.models.shard import model_shard
from benchmarks.harness.quantized import schemes


def keys(**by_reason):
    return {key for listed in by_reason.values() for key in listed.split()}


def fields_of(*configs):
    return {field.name for config in configs for field in dataclasses.fields(config)}


_AROUND_GEMMA4 = fields_of(transformers.Gemma4Config, transformers.Gemma4VisionConfig, transformers.Gemma4AudioConfig)
HARMLESS_IN_CONFIG = keys(
    only_for_training="""attention_dropout resid_pdrop embd_pdrop initializer_range pretraining_tp pad_token_id
        router_aux_loss_coef router_jitter_noise""",
    how_transformers_runs="""use_cache chunk_size_feed_forward return_dict output_hidden_states output_router_logits
        transformers_version get_text_config""",
    for_other_heads="id2label label2id problem_type",
    the_tokenizer_decides="bos_token_id",
    for_images="""vision_config mm_tokens_per_image image_token_id image_token_index boi_token_id boi_token_index
        eoi_token_id eoi_token_index""",
    only_sizes_a_cache="number_of_conv_states",
)
QWEN_VISION = keys(
    for_images="""text_config depth in_channels num_heads num_position_embeddings out_hidden_size patch_size
        spatial_merge_size temporal_patch_size video_token_id"""
)
IGNORED_BY_THE_FAMILY = {
    "qwen3_5_text": QWEN_VISION,
    "qwen3_5_moe_text": QWEN_VISION,
    "qwen3_vl_text": QWEN_VISION | {"deepstack_visual_indexes"},
    "qwen3_vl_moe_text": QWEN_VISION | {"deepstack_visual_indexes", "layer_types"},
    "nemotron_h": keys(
        only_for_training="""hidden_dropout rescale_prenorm_residual time_step_floor time_step_max time_step_min
            mamba_dt_init_floor mamba_dt_max mamba_dt_min""",
        how_transformers_runs="""chunk_size mamba_chunk_size use_mamba_kernels moe_shared_expert_overlap
            num_logits_to_keep""",
        only_precision="mamba_ssm_cache_dtype residual_in_fp32",
        other_keys_decide="expand mamba_expand mamba_proj_bias",
        for_predicting_several_tokens="num_nextn_predict_layers mtp_hybrid_override_pattern mtp_layers_block_type",
    ),
    "gemma3_text": {"text_config"},  # its module also holds the multimodal classes
    "gemma4_text": _AROUND_GEMMA4 - fields_of(transformers.Gemma4TextConfig)
    | keys(only_for_the_refused_variants="use_double_wide_mlp vocab_size_per_layer_input"),
    "mixtral": {"layer_types"},  # only the cache reads them, and the mask is the same for every layer
    "ministral3": {"layer_types"},
    "phi3": {"layer_types"},
    "qwen3_moe": {"layer_types"},
}
HARMLESS_IN_QUANTIZATION = keys(
    only_for_calibration="""tokenizer dataset damp_percent true_sequential act_group_aware model_seqlen batch_size
        pad_token_id cache_block_outputs module_name_preceding_first_block meta global_compression_ratio""",
    how_transformers_runs="backend max_input_length dequantize run_compressed use_optimized_inference",
    the_stored_tensors_tell="sym block_name_to_quantize quantization_status",
    kv_has_no_scales="kv_cache_scheme",
)
HARMLESS_IN_GENERATION = keys(
    read_with_the_config="eos_token_id",
    the_tokenizer_decides="bos_token_id pad_token_id decoder_start_token_id",
    the_request_and_the_context_decide="max_length max_time num_return_sequences",
    only_with_beams="early_stopping length_penalty diversity_penalty num_beam_groups low_memory",
    same_distribution="renormalize_logits remove_invalid_values",
    how_transformers_runs="""use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
        continuous_batching_config prefill_chunk_size output_attentions output_hidden_states output_scores output_logits
        return_dict_in_generate transformers_version""",
    how_transformers_drafts="""use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
        assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
        assistant_lookbehind target_lookbehind assistant_ensemble_weight""",
)

NONSENSE = [[["nonsense"]]]  # which no key takes, so whatever reads it must refuse it
SIZES = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 32}
SERVED_VARIANT = {"gemma4_text": {"hidden_size_per_layer_input": 0}}
TEXT_FAMILIES = [family for family in FAMILIES if family != "kimi_k2"]


def config_of(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(folder)


def refusal(read, *arguments):
    try:
        read(*arguments)
    except UserError as error:
        return str(error)
    return ""


def keys_that_transformers_reads(family):
    """Its config's fields, their other names, and whatever the code of the model, its masks and its cache looks up."""
    kind = type(AutoConfig.for_model(family))
    found = {field.name for field in dataclasses.fields(kind)} | kind.attribute_map.keys()
    modeling = importlib.import_module(kind.__module__.replace("configuration_", "modeling_"))
    for module in (modeling, masking_utils, cache_utils):
        source = inspect.getsource(module)
        found.update(re.findall(r"\bconfig\.([a-z]\w*)", source))
        found.update(re.findall(r'attr\([\w.]*config, "([a-z]\w*)"', source))
    return found | set(re.findall(r'kwargs\.(?:get|pop)\("([a-z]\w*)"', inspect.getsource(kind)))


def meaning(config):
    """A family's keys may spell one model in several ways, so what it does with them stands for them."""
    layers = [
        (layer.operations, layer.parameters, layer.states) for layer in model_shard(config, (0, config.layers)).layers
    ]
    logits = config.family.logit_scale(), config.family.logit_cap()
    return dataclasses.replace(config, family=None), layers, config.embedding_scale, logits


def smallest_config(family):
    return {"model_type": family, "vocab_size": 200000} | SIZES | SERVED_VARIANT.get(family, {})


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_every_key_of_a_family_is_read_or_refused_by_name(tmp_path, family):
    wanted = keys_that_transformers_reads(family) - HARMLESS_IN_CONFIG - IGNORED_BY_THE_FAMILY.get(family, set())
    assert {"hidden_size", "is_causal"} <= wanted
    assert "rope_parameters" in wanted or family == "nemotron_h"  # which has no RoPE
    aliases = type(AutoConfig.for_model(family)).attribute_map
    ignored = []
    for key in sorted(wanted):
        names = [key, *(name for pair in aliases.items() if key in pair for name in pair)]
        message = refusal(config_of, tmp_path, smallest_config(family) | {key: NONSENSE})
        if not any(name in message for name in names):
            ignored.append(key)
    assert ignored == []


def test_every_key_of_a_multimodal_gemma_is_read_where_transformers_reads_it(tmp_path):
    text = smallest_config("gemma3_text")
    outer = {"model_type": "gemma3", "text_config": text}
    own = {field.name for field in dataclasses.fields(transformers.Gemma3Config)}
    for key in own - HARMLESS_IN_CONFIG:
        assert key in refusal(config_of, tmp_path, outer | {key: NONSENSE})
    for key in keys_that_transformers_reads("gemma3_text") - HARMLESS_IN_CONFIG - {"text_config", "architectures"}:
        assert key in refusal(config_of, tmp_path, outer | {"text_config": text | {key: NONSENSE}})


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_an_absent_key_means_what_transformers_would_save_for_it(tmp_path, family):
    absent = config_of(tmp_path, smallest_config(family))
    saved = json.loads(AutoConfig.from_pretrained(tmp_path).to_json_string(use_diff=False))
    # A default EOS belongs to one vocabulary, which this may not be. The router adds the tokenizer's.
    assert meaning(config_of(tmp_path, saved | {"eos_token_id": None})) == meaning(absent)


@pytest.mark.parametrize(
    ("scheme", "kind"),
    [
        ("gptq", "GPTQConfig"),
        ("awq", "AwqConfig"),
        ("fp8-block", "FineGrainedFP8Config"),
        ("compressed-int4", "CompressedTensorsConfig"),
    ],
)
def test_every_key_of_a_format_is_read_or_refused_by_name(tmp_path, scheme, kind):
    settings = schemes()[scheme].settings
    wanted = inspect.signature(getattr(transformers, kind)).parameters.keys() - {"kwargs", "quant_method"}
    wanted -= HARMLESS_IN_QUANTIZATION
    assert wanted
    assert [key for key in wanted if key not in refusal(read_format, settings | {key: NONSENSE}, tmp_path)] == []


def test_every_key_of_a_generation_config_is_a_default_or_refused_by_name():
    wanted = {key for key in vars(GenerationConfig()) if not key.startswith("_")} - HARMLESS_IN_GENERATION
    defaults = {key for key in wanted if sampling_defaults({key: False})}
    refused = {key for key in wanted if key in refusal(check_generation_config, {key: NONSENSE})}
    assert "temperature" in defaults
    assert wanted - defaults - refused == set()


def test_a_generation_config_that_spells_out_transformers_defaults_is_accepted():
    assert refusal(check_generation_config, GenerationConfig._get_default_generation_params()) == ""
