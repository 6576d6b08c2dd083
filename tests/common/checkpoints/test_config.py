import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import EMBEDDING, HEAD, WEIGHTS
from baton.common.checkpoints.formats.awq import Awq
from baton.common.errors import UserError
from baton.common.models.families import FAMILIES
from baton.common.models.rope_table import rope_table
from benchmarks.harness.checkpoints import edit_config
from tests.support.shapes import AWQ, write_shape

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def config_with(folder, shape="qwen2.5-7b", **fields):
    return read_config(write_shape(folder, shape, **fields))


def test_older_and_newer_spellings_read_alike(tmp_path):
    old = config_with(tmp_path, torch_dtype="float16", rope_theta=500000, rope_scaling={"type": "llama3"} | LLAMA3)
    new = config_with(tmp_path, dtype="float16", rope_parameters={"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3)
    assert old == new
    assert (old.dtype, old.ropes[0].rope_theta, old.ropes[0].factor) == ("float16", 5e5, 8)


# Gemma 4's keys differ by layer, transformers has no Kimi K2, and the config around Qwen3-VL's says whether it is tied.
NOT_FLAT = {"gemma4_text", "kimi_k2", "qwen3_vl_text"}
EPS_KEYS = {"lfm2": "norm_eps", "nemotron_h": "layer_norm_epsilon"}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - NOT_FLAT))
def test_absent_keys_mean_what_they_mean_to_transformers(tmp_path, family):
    write_shape(tmp_path, "llama-3.1-70b", model_type=family, use_sliding_window=True)
    edit_config(tmp_path, without=["num_key_value_heads", "max_position_embeddings"], hidden_size=4096)
    if family == "nemotron_h":  # its pattern of blocks gives the number of layers
        edit_config(tmp_path, without=["num_hidden_layers"])
    ours, theirs = read_config(tmp_path), AutoConfig.from_pretrained(tmp_path)
    assert (ours.kv_heads, ours.context_length) == (theirs.num_key_value_heads, theirs.max_position_embeddings)
    assert ours.head_size == (getattr(theirs, "head_dim", None) or 64)
    assert ours.eps == getattr(theirs, EPS_KEYS.get(family, "rms_norm_eps"))
    assert ours.tied == theirs.tie_word_embeddings
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * 80
    if family != "nemotron_h":  # which rotates nothing
        ropes = [theirs.rope_parameters.get(kind, theirs.rope_parameters) for kind in kinds]
        assert [rope.rope_theta for rope in ours.ropes] == [rope["rope_theta"] for rope in ropes]
    window = getattr(theirs, "sliding_window", None) or 0
    assert ours.windows == tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def test_qwen_has_no_window_unless_it_asks_for_one(tmp_path):
    assert not any(config_with(tmp_path, sliding_window=1024, max_window_layers=0, use_sliding_window=False).windows)


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "linear", "factor": 2.0}, 65536),
        ({"rope_type": "llama3"} | LLAMA3, 32768),
        (YARN, 131072),
        (YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2, "attention_factor": 1.5}, 131072),
        (YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, 131072),
    ],
)
def test_rope_scalings_match_transformers_and_stretch_the_context(tmp_path, scaling, context):
    config = config_with(tmp_path, rope_scaling=scaling, rope_theta=1e6)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[config.ropes[0].rope_type](AutoConfig.from_pretrained(tmp_path))
    angles = torch.outer(torch.arange(4096.0), frequencies)
    expected = torch.cat([angles.cos(), angles.sin()], 1) * amplitude
    torch.testing.assert_close(rope_table(config.ropes[0], 128, 4096), expected, atol=1e-4, rtol=0)
    assert config.context_length == context


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize("saved", [{"rope_type": "default"}, {"rope_type": "llama3"} | LLAMA3])
def test_a_rope_scaling_that_is_added_to_rope_parameters_keeps_their_theta(tmp_path, saved, type_key):
    scaling = {type_key: "yarn", "factor": 4.0}
    added = config_with(tmp_path, rope_parameters=saved | {"rope_theta": 1e6}, rope_scaling=scaling)
    assert (added.ropes[0].rope_theta, added.ropes[0].rope_type, added.context_length) == (1e6, "yarn", 131072)
    assert added == config_with(tmp_path, rope_theta=1e6, rope_scaling=scaling)


@pytest.mark.parametrize(
    ("fields", "theta"),
    [
        ({"rope_theta": None}, 1e6),
        ({"rope_parameters": {"rope_theta": 500.0}, "rope_scaling": YARN}, 500),
        ({"rope_parameters": {"rope_theta": 500.0}, "rope_theta": 700.0}, 500),
    ],
)
def test_a_familys_default_theta_applies_only_if_none_is_stated(tmp_path, fields, theta):
    assert config_with(tmp_path, model_type="mixtral", **fields).ropes[0].rope_theta == theta


def test_yarns_attn_factor_scales_its_amplitude(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B publishes this value, which cancels the amplitude of a factor of 4."""
    config = config_with(tmp_path, rope_scaling=YARN | {"attn_factor": 0.8782488562869419})
    assert rope_table(config.ropes[0], 128, 1)[0, :64].tolist() == pytest.approx([1.0] * 64)


@pytest.mark.parametrize("alone", [True, False])
def test_a_lora_adapter_is_refused_and_never_left_out(tmp_path, alone):
    if not alone:
        write_shape(tmp_path, "qwen2.5-7b")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UserError, match="no LoRA adapters"):
        read_config(tmp_path)


def test_a_stored_head_that_differs_from_the_embedding_in_one_weight_is_not_tied(tmp_path):
    embedding, head = torch.zeros(2, 384, 128).unbind()
    for trained in (0.0, 1.0):
        head[100, 77] = trained
        save_file({EMBEDDING: embedding.clone(), HEAD: head.clone()}, tmp_path / WEIGHTS)
        assert config_with(tmp_path, tie_word_embeddings=True).tied == (not trained)


def test_eos_ids_come_from_both_files(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9, 999999]}')
    assert config_with(tmp_path, eos_token_id=9).eos_token_ids == (9, 7)
    assert config_with(tmp_path, eos_token_id=None).eos_token_ids == (7, 9)


def test_awq_settings_are_found_where_early_checkpoints_kept_them(tmp_path):
    (tmp_path / "quant_config.json").write_text(
        '{"zero_point": true, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}'
    )
    assert config_with(tmp_path).format.of_module("model.layers.0.mlp.up_proj") == Awq(64)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*not supported.*LlamaFor"),
        ({"model_type": "qwen2_vl"}, "qwen2_vl"),
        ({"model_type": ["llama"]}, "not supported"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "mine", "auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "'mine' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"type": "linear"}}, "no factor"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"factor": 4.0}}, "no rope_type"),
        ({"rope_scaling": YARN, "rope_theta": 1e4, "rope_parameters": {"rope_theta": 1e6}}, "rope_theta to one value"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"attention_chunk_size": 64}, "attention_chunk_size"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"interleaved_sliding_window": [None, 128]}, "interleaved_sliding_window"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"quantization_config": AWQ | {"checkpoint_format": "marlin"}}, "checkpoint_format 'marlin'"),
        ({"quantization_config": AWQ | {"adapter": {"name": "lora"}}}, "adapter"),
        ({"model_type": "llama", "sliding_window": 128}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 28}, "linear_attention"),
        ({"layer_types": ["sliding_attention"], "use_sliding_window": True}, "1 layer_types for 28"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is not supported"),
        ({"quantization_config": {"load_in_4bit": True}}, "'bitsandbytes' is not supported"),
        ({"quantization_config": AWQ | {"version": "gemv"}}, "version 'gemv'"),
        ({"quantization_config": AWQ | {"bits": 8}}, "bits 8"),
        ({"quantization_config": AWQ | {"zero_point": False}}, "zero_point"),
        ({"quantization_config": AWQ | {"group_size": -1}}, "group_size -1"),
        ({"quantization_config": AWQ | {"modules_to_not_convert": ["q_proj"]}}, "q_proj"),
        ({"quantization_config": AWQ, "intermediate_size": 1000}, "AWQ groups"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"head_dim": 33}, "head size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_one_line(tmp_path, fields, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        config_with(tmp_path, **fields)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("text", "cause"), [(None, "no config.json"), (b"{\xff", "not valid JSON"), (b"[]", "object")])
def test_an_unreadable_config_is_named(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "config.json").write_bytes(text)
    with pytest.raises(UserError, match=cause):
        read_config(tmp_path)
