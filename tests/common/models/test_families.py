"""What is particular to one family's published checkpoints. test_parity.py holds each family against transformers."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from baton.common.checkpoints.config import read_config
from baton.common.errors import UserError
from baton.common.models.families import granite
from benchmarks.harness.checkpoints import Oracle, edit_config, random_prompt, write_checkpoint
from benchmarks.harness.families import LONGROPE, WRITERS
from benchmarks.harness.quantized import write_quantized
from tests.support.pipelines import LocalPipeline, assert_close

PROMPT = random_prompt(30)
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "vocab_size": 384,
}
PHI_CODE = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}


def config_of(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(folder)


def test_a_multimodal_gemma_config_in_the_older_spelling_means_what_it_means_to_transformers(tmp_path):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560, "sliding_window": 1024}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    ours = config_of(tmp_path, model_type="gemma3", text_config=text, eos_token_id=[1, 106])
    theirs = AutoConfig.from_pretrained(tmp_path).text_config
    assert (ours.heads, ours.kv_heads, ours.vocab_size) == (8, theirs.num_key_value_heads, theirs.vocab_size)
    assert (ours.context_length, ours.eos_token_ids) == (theirs.max_position_embeddings, (1, 106))
    for window, rope, kind in zip(ours.windows, ours.ropes, theirs.layer_types, strict=True):
        stated = theirs.rope_parameters[kind]
        assert window == (1024 if kind == "sliding_attention" else 0)
        assert (rope.rope_theta, rope.factor) == (stated["rope_theta"], stated.get("factor", 1))


def test_a_multimodal_gemmas_text_model_takes_no_size_from_outside_its_text_config(tmp_path):
    ours = config_of(tmp_path, model_type="gemma3", text_config=SIZES, sliding_window=7, rms_norm_eps=0.5)
    theirs = AutoConfig.from_pretrained(tmp_path).text_config
    assert (ours.windows[0], ours.eps) == (theirs.sliding_window, theirs.rms_norm_eps)


def test_a_rope_scaling_that_is_added_to_gemmas_rope_parameters_applies_to_its_full_layers(tmp_path):
    saved = {"full_attention": {"rope_type": "default", "rope_theta": 5e5}}
    fields = {"rope_parameters": saved, "rope_scaling": {"type": "linear", "factor": 8}, "sliding_window_pattern": 2}
    sliding, full = config_of(tmp_path, model_type="gemma3_text", **SIZES, **fields).ropes[:2]
    assert (full.rope_type, full.factor, full.rope_theta, sliding.rope_type) == ("linear", 8, 5e5, "default")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_gemmas_embedding_scale_is_rounded_to_the_checkpoints_type(tmp_path, dtype):
    """In bfloat16, the root of 288 becomes 17."""
    folder = write_checkpoint(tmp_path, "gemma3_text", dtype=dtype, hidden_size=288, num_hidden_layers=1)
    theirs = AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings()
    expected = theirs.weight[PROMPT].float() * theirs.embed_scale.to(theirs.weight.dtype).float()
    pipeline = LocalPipeline(folder, kernels="reference")
    assert torch.equal(pipeline.runners[0]._vocabulary.embed(torch.tensor(PROMPT)), expected)
    assert_close(pipeline.greedy(PROMPT, 2), Oracle(folder).greedy(PROMPT, 2), 1e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [("mixtral", {"num_local_experts": 2}), ("phi3", {}), ("smollm3", {"use_sliding_window": False})],
)
def test_layer_types_mean_what_they_mean_to_transformers(tmp_path, family, fields):
    folder = write_checkpoint(tmp_path, family, num_hidden_layers=2, sliding_window=8, **fields)
    edit_config(folder, layer_types=["sliding_attention", "full_attention"])
    rows = Oracle(folder).distributions(PROMPT)
    expected = rows[torch.arange(len(PROMPT) - 1), PROMPT[1:]].tolist()
    assert LocalPipeline(folder).greedy(PROMPT, 1).prompt_logprobs == pytest.approx(expected, abs=1e-3)


def test_mixtral_takes_either_name_for_its_count_of_experts(tmp_path):
    assert (
        config_of(
            tmp_path, model_type="mixtral", **SIZES, num_key_value_heads=2, num_experts=4
        ).family.num_local_experts
        == 4
    )


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("name", ["su", "yarn"])
def test_longropes_earlier_names_are_known_under_the_newer_keys(tmp_path, key, name):
    def read(rope):
        return config_of(tmp_path, model_type="phi3", max_position_embeddings=131072, **SIZES, **{key: rope})

    assert read(LONGROPE | {"rope_type": name}) == read(LONGROPE)


def test_gemmas_text_model_is_found_under_both_of_its_prefixes(tmp_path):
    folder = WRITERS["gemma3-multimodal"](tmp_path)
    expected = LocalPipeline(folder).greedy(PROMPT, 2)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    assert {name.split(".")[0] for name in tensors} == {"language_model", "vision_tower", "multi_modal_projector"}
    renamed = {"model." + name.replace("language_model.model.", "language_model."): t for name, t in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    assert LocalPipeline(folder).greedy(PROMPT, 2) == expected


def test_longrope_takes_its_short_factors_when_the_server_has_the_original_context(tmp_path):
    folder = WRITERS["phi4-mini"](tmp_path)
    expected = Oracle(folder).greedy(PROMPT, 3)
    assert_close(LocalPipeline(folder, context_length=64).greedy(PROMPT, 3), expected)


def test_a_phi_config_in_the_older_spelling_reads_alike(tmp_path):
    fields = SIZES | {"model_type": "phi3", "max_position_embeddings": 131072}
    factors = {key: LONGROPE[key] for key in ("short_factor", "long_factor")}
    old = {"rope_scaling": {"type": "su"} | factors, "partial_rotary_factor": 0.75, "auto_map": PHI_CODE}
    assert config_of(tmp_path, **fields, **old) == config_of(tmp_path, **fields, rope_parameters=LONGROPE)


def test_phis_fused_matrices_are_cut_for_tp_in_awq_too(tmp_path):
    dense = WRITERS["phi3"](tmp_path / "dense")
    expected = Oracle(write_quantized(dense, tmp_path / "wide", "awq", dequantized=True)).greedy(PROMPT, 3)
    assert_close(LocalPipeline(write_quantized(dense, tmp_path / "awq", "awq"), tp=2).greedy(PROMPT, 3), expected, 2e-3)


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("gemma2", {}, "'gemma2' is not supported"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling .* into text_config"),
        ("gemma3", {"text_config": "gemma"}, "text_config"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "unknown field `rope_theta`"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        ("phi3", {"rope_parameters": LONGROPE | {"long_factor": [1.0]}}, "needs 12 numbers"),
        ("phi3", {"rope_parameters": LONGROPE | {"short_mscale": 1.2}}, "short_mscale"),
        ("phi3", {"partial_rotary_factor": 0.1}, "positive even"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers for only 2"),
    ],
)
def test_what_a_family_cannot_honour_is_refused_in_one_line(tmp_path, model_type, fields, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        config_of(tmp_path, model_type=model_type, **SIZES, **fields)
    assert "\n" not in str(refusal.value)


def test_the_manuals_example_is_the_whole_of_a_real_family():
    assert inspect.getsource(granite) in (Path(__file__).parents[3] / "docs/internals/extending.md").read_text()
