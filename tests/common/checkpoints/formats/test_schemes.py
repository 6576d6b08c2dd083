"""Whole models whose publishers quantize stacks, heads or only some modules, and in several formats."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.config import read_config, text_tensors
from baton.common.checkpoints.files import INDEX, WEIGHTS, read_tensors
from baton.common.checkpoints.formats import read_format
from baton.common.checkpoints.tensors import check_index, checked_tensors
from baton.common.checkpoints.weights import FileReader
from baton.common.errors import UserError
from baton.common.models.families.nemotron import NemotronH
from baton.common.models.shard import model_shard
from benchmarks.harness.checkpoints import Oracle, edit_config, random_prompt, write_checkpoint
from benchmarks.harness.families import WRITERS, write_gpt_oss
from benchmarks.harness.quantized import modelopt_nvfp4, schemes, write_quantized
from tests.support.pipelines import CPU_KERNELS, LocalPipeline, assert_close
from tests.support.shapes import write_shape

PROMPT = random_prompt(24)
MODELS = WRITERS | {
    "gpt-oss": functools.partial(write_gpt_oss, intermediate_size=96, num_hidden_layers=2),
    "tied": functools.partial(write_checkpoint, family="qwen2", num_hidden_layers=1, tie_word_embeddings=True),
    "llama": functools.partial(write_checkpoint, num_hidden_layers=2, attention_bias=True),
    "deepseek-v32": functools.partial(WRITERS["deepseek-v32"], dtype=torch.bfloat16),  # too coarse for kv_b_proj
    "stacked": lambda folder: stack(WRITERS["qwen3-moe"](folder)),
}


def stack(folder):
    """As transformers holds experts in memory."""
    weights = Oracle(folder).model.state_dict()
    save_file({name: tensor.bfloat16() for name, tensor in weights.items()}, folder / WEIGHTS)
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(lambda model: MODELS[model](tmp_path_factory.mktemp("original")))


@pytest.fixture(scope="module")
def case(tmp_path_factory, original):
    @functools.cache
    def make(model, scheme, head, leave):
        write = functools.partial(write_quantized, original(model), name=scheme, leave=leave, head=head)
        wide = write(tmp_path_factory.mktemp("dequantized"), dequantized=True)
        return write(tmp_path_factory.mktemp(scheme)), Oracle(wide).greedy(PROMPT, 2)

    return make


def formats_of(config):
    shard = model_shard(config, (0, config.layers))
    return {each.name: each.format for each in (*shard.matrices(), shard.head)}


slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CASES = pytest.mark.parametrize(
    ("model", "scheme", "head", "leave", "tp"),
    [
        ("gpt-oss", "mxfp4", False, (), 2),
        ("llama", "modelopt-nvfp4", True, ("0.mlp.down_proj",), 2),
        ("llama", "compressed-mixed", True, (), 1),
        slow("llama", "compressed-mxfp4", False, ("o_proj",), 2),
        slow("stacked", "fp8-ue8m0", False, (), 2),
        ("stacked", "modelopt-nvfp4", False, (), 1),
        slow("nemotron-h-moe", "modelopt-nvfp4", False, ("q_proj", "k_proj", "v_proj", "0.mixer.in_proj"), 2),
        slow("qwen3.5", "modelopt-mixed", False, ("in_proj_a", "in_proj_b"), 2),
        slow("deepseek-v32", "compressed-nvfp4", False, ("q_a_proj", "weights_proj"), 1),
    ],
)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@CASES
def test_a_model_matches_its_dequantized_weights(case, model, scheme, head, leave, tp, kernels):
    folder, expected = case(model, scheme, head, leave)
    assert_close(LocalPipeline(folder, tp=tp, kernels=kernels).greedy(PROMPT, 2), expected, 2e-3)


@CASES
def test_the_config_alone_plans_the_formats_that_are_stored(case, tmp_path, model, scheme, head, leave, tp):
    folder, _ = case(model, scheme, head, leave)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    assert formats_of(read_config(tmp_path)) == formats_of(read_config(folder))


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize("scheme", ["modelopt-nvfp4", "compressed-mxfp4", "compressed-int4"])
def test_4_bit_weights_stay_as_narrow_as_they_are_stored_and_planned(original, tmp_path, scheme, kernels):
    folder = write_quantized(original("llama"), tmp_path, scheme, head=True)
    pipeline = LocalPipeline(folder, kernels=kernels, context_length=16)
    [runner], [shard] = pipeline.runners, pipeline.plan.shards
    loaded = sum(weight.nbytes for weight in runner.weights.by_name.values())
    assert 0.97 * shard.weight_bytes < loaded <= shard.weight_bytes
    assert loaded < 1.1 * sum(each.nbytes for each in read_tensors(folder).values())


def test_the_tensors_names_tell_what_the_config_leaves_unsaid_even_from_the_index(case, tmp_path):
    written, _ = case("llama", "modelopt-nvfp4", True, ("0.mlp.down_proj",))
    (tmp_path / "config.json").write_bytes((written / "config.json").read_bytes())
    edit_config(tmp_path, quantization_config={"quant_algo": "NVFP4"})
    assert formats_of(read_config(tmp_path)) != formats_of(read_config(written))
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(read_tensors(written), "a.safetensors")}))
    check_index(tmp_path, read_config(tmp_path))
    assert formats_of(read_config(tmp_path)) == formats_of(read_config(written))


def test_every_process_describes_a_model_alike(original, tmp_path):
    folder = write_quantized(original("llama"), tmp_path, "modelopt-mixed", leave=["o_proj"])
    code = "import pathlib, sys; from baton.common.checkpoints import config; "
    code += "print(repr(config.read_config(pathlib.Path(sys.argv[1]))))"
    printed = subprocess.check_output([sys.executable, "-c", code, folder], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert printed.decode().strip() == repr(read_config(folder))


def test_a_checkpoint_with_nothing_quantized_is_refused_under_a_quantized_config(original, tmp_path):
    folder = write_quantized(original("llama"), tmp_path, "modelopt-nvfp4", leave=["_proj"])
    edit_config(folder, quantization_config={"quant_algo": "NVFP4"})
    with pytest.raises(UserError, match="q_proj"):
        checked_tensors(folder, read_config(folder))


def test_a_quantized_head_is_not_tied_to_the_embedding(original, tmp_path):
    folder = write_quantized(original("tied"), tmp_path, "compressed-nvfp4")
    assert read_config(folder).tied
    tensors = load_file(folder / WEIGHTS)
    head, _ = schemes()["compressed-nvfp4"].quantize(tensors["model.embed_tokens.weight"].float())
    save_file(tensors | {f"lm_head.{suffix}": each for suffix, each in head.items()}, folder / WEIGHTS)
    assert "lm_head.weight_packed" in checked_tensors(folder, read_config(folder))


@pytest.mark.parametrize(("shape", "expected"), [((), [0, 0]), ((6,), [4, 4]), ((6, 2), [8, 9])])
def test_a_stacks_scale_serves_all_experts_or_one_or_half_of_one(case, tmp_path, shape, expected):
    folder, _ = case("stacked", "modelopt-nvfp4", False, ())
    experts = "model.layers.0.mlp.experts"
    scales = torch.arange(torch.Size(shape).numel()).float().view(shape)
    save_file(load_file(folder / WEIGHTS) | {f"{experts}.gate_up_proj_weight_scale_2": scales}, tmp_path / WEIGHTS)
    reader = FileReader(text_tensors(tmp_path, read_config(folder).family), "float32")
    assert [reader.vector(f"{experts}.4.{half}_proj.weight_scale_2", 1) for half in ("gate", "up")] == expected


def test_modelopt_leaves_gpt_osss_stacks_transposed(original, tmp_path):
    folder = write_quantized(original("gpt-oss"), tmp_path, "mxfp4", leave=["_proj"])
    tensors, expected = load_file(folder / WEIGHTS), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors[name].float().mT
        parts, expected[name] = modelopt_nvfp4(stack.flatten(0, 1))
        tensors[name], tensors[f"{name}_weight_scale"] = (
            parts[suffix].unflatten(0, stack.shape[:2]).mT.contiguous() for suffix in ("weight", "weight_scale")
        )
        tensors[f"{name}_weight_scale_2"] = parts["weight_scale_2"]
    save_file(tensors, folder / WEIGHTS)
    edit_config(folder, quantization_config={"quant_algo": "NVFP4"})
    config = read_config(folder)
    reader = FileReader(checked_tensors(folder, config), "float32")
    *_, down = model_shard(config, (0, 1)).matrices()
    read = down.format.read(reader, down.parts).dequantize()
    torch.testing.assert_close(read, expected["model.layers.0.mlp.experts.down_proj"][: len(read)])


def described(formats, *modules):
    return [formats.of_module(f"model.layers.{module}").describe("wide") for module in modules]


@pytest.mark.parametrize("entry", ["backbone.layers.5.mixer*", r"re:backbone\..*5\.mixer\.q_", "model.layers.5.mixer"])
def test_a_list_names_modules_as_their_publisher_does(tmp_path, entry):
    formats = read_format({"quant_algo": "FP8", "ignore": [entry]}, tmp_path, NemotronH.own_names)
    assert described(formats, "5.self_attn.q_proj", "6.self_attn.q_proj") == ["wide", "FP8"]


def test_compressed_tensors_prefers_a_name_to_a_pattern_and_ignores_only_whole_names(tmp_path):
    settings = schemes()["compressed-mixed"].settings
    named = schemes()["compressed-int4"].settings["config_groups"]["group_0"]
    named = named | {"targets": ["model.language_model.layers.1.self_attn.o_proj"], "format": "pack-quantized"}
    settings |= {"config_groups": settings["config_groups"] | {"last": named}, "ignore": ["model.layers.0.self_attn"]}
    modules = "0.self_attn.o_proj", "1.self_attn.o_proj", "1.mlp.up_proj"
    assert described(read_format(settings, tmp_path), *modules) == ["FP8", "4-bit compressed-tensors", "NVFP4"]


def test_a_list_that_spares_one_expert_is_refused_from_the_config(tmp_path):
    settings = {"quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.1.mlp.experts.7*"]}
    fields = {"model_type": "qwen3_moe", "architectures": None, "num_experts": 8, "moe_intermediate_size": 64}
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.experts\.7\.gate_proj"):
        read_config(write_shape(tmp_path, "qwen2.5-7b", **fields, quantization_config=settings))
