"""The text model of a multimodal checkpoint, against the whole model in transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from baton.common.checkpoints.config import read_config
from baton.common.errors import UserError
from baton.common.models.families.multimodal import text_name
from benchmarks.harness.checkpoints import DEFAULTS, random_prompt, randomize
from benchmarks.harness.families import LATENT, MINISTRAL_ROPE
from tests.support.pipelines import LocalPipeline

PROMPT = random_prompt(90)
TEXT = DEFAULTS | {"num_hidden_layers": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "deepstack_visual_indexes": [0]}
M_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
# Gate and up together are as wide as the residual stream, so that stack alone does not show which way it lies.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "qwen3-vl": ("qwen3_vl", {"rope_parameters": M_ROPE}, QWEN_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", {"rope_parameters": M_ROPE} | EXPERTS, QWEN_TOWER),
    "kimi-k2.5": ("kimi_k25", {"model_type": "kimi_k2", "first_k_dense_replace": 1} | LATENT, TOWER),
    "mistral-small-3": ("mistral3", {"model_type": "mistral", "sliding_window": None}, TOWER),
    "ministral-3": ("mistral3", {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE}, TOWER),
}


def write(folder, name):
    """Returns the prompt's logprobs."""
    model_type, text, tower = MODELS[name]
    fields = {"text_config": TEXT | text, "vision_config": dict(tower), "tie_word_embeddings": False}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **fields), dtype=torch.float32)
    randomize(model.eval())
    model.save_pretrained(folder)
    with torch.inference_mode():
        rows = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return pytest.approx(rows[torch.arange(len(PROMPT) - 1), PROMPT[1:]].tolist(), abs=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_the_text_model_scores_text_as_the_whole_model_does(tmp_path, name):
    expected = write(tmp_path, name)
    assert LocalPipeline(tmp_path).greedy(PROMPT, 1).prompt_logprobs == expected


def test_stacks_of_experts_are_read_whichever_way_they_lie(tmp_path):
    expected = write(tmp_path, "qwen3-vl-moe")
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    stacks = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    assert len(stacks) == 4
    save_file(tensors | stacks, path)
    assert LocalPipeline(tmp_path, tp=2).greedy(PROMPT, 1).prompt_logprobs == expected


@pytest.mark.parametrize(
    "prefix", ["model.language_model.", "language_model.model.", "language_model.", "model.language_model.model."]
)
def test_the_text_model_is_found_under_each_writers_prefix(prefix):
    assert text_name(f"{prefix}layers.0.mlp.up_proj.weight") == "model.layers.0.mlp.up_proj.weight"
    assert text_name(f"{prefix}lm_head.weight") == "lm_head.weight"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text_config": TEXT | {"model_type": "mistral4"}}, "'mistral4', but Baton needs mistral or ministral3"),
        ({"text_config": TEXT, "architectures": ["Mistral3ForSequenceClassification"]}, "SequenceClassification"),
        ({"text_config": TEXT | {"rope_parameters": MINISTRAL_ROPE}}, "llama_4_scaling_beta"),
    ],
)
def test_another_model_in_the_same_wrapper_is_refused(tmp_path, fields, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3"} | fields))
    with pytest.raises(UserError, match=cause):
        read_config(tmp_path)
