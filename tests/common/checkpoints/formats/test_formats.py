"""Each weight format against its own dequantized weights, and against the libraries that write it."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import INDEX, WEIGHTS, read_tensors
from baton.common.checkpoints.formats import read_format
from baton.common.checkpoints.formats.scope import Modules
from baton.common.checkpoints.tensors import check_index, checked_tensors
from baton.common.checkpoints.unstack import unstacked
from baton.common.checkpoints.weights import FileReader
from baton.common.errors import UserError
from baton.common.models.dense import Dense
from baton.common.models.format import Part
from baton.common.models.shard import tp_obstacle
from baton.common.models.stacks import FUSED_STACKS
from benchmarks.harness.checkpoints import Oracle, edit_config, random_prompt, write_checkpoint
from benchmarks.harness.quantized import schemes, write_quantized
from tests.support.pipelines import CPU_KERNELS, LocalPipeline, assert_close
from tests.support.shapes import write_shape

PROMPT = random_prompt(40)
OTHERS = Path(__file__).with_name("written_by_others")
SAMPLES = {
    name: (path.parent, settings)
    for path in sorted(OTHERS.rglob("settings.json"))
    for name, settings in json.loads(path.read_text())["settings"].items()
}
ROUNDING = {
    "compressed-int4": 2**-11,  # its float32 scales are kept in 16 bits
    "compressed-int4-asymmetric": 2**-11,
    "compressed-nvfp4": 2**-7,  # the library dequantizes to bfloat16
    "modelopt-nvfp4": 2**-22,  # the library multiplies the two scales first
}
FP8, GPTQ = (schemes(128)[name].settings for name in ("fp8-block", "gptq"))
INT4_GROUP = schemes(128)["compressed-int4"].settings["config_groups"]["group_0"]
UP = "model.layers.1.mlp.up_proj"

MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 224}),
    "ragged": ("qwen2", {"hidden_size": 144, "intermediate_size": 208}),  # the last blocks are short, both ways
    "fused": ("phi3", {}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "intermediate_size": 96}),
    "qwen-moe": ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def make(model):
        family, overrides = MODELS[model]
        return write_checkpoint(tmp_path_factory.mktemp(model), family, num_hidden_layers=2, **overrides)

    return make


@pytest.fixture(scope="module")
def case(tmp_path_factory, original):
    @functools.cache
    def make(model, scheme, group, leave):
        write = functools.partial(write_quantized, original(model), name=scheme, group=group, leave=leave)
        wide = write(tmp_path_factory.mktemp("dequantized"), dequantized=True)
        return write(tmp_path_factory.mktemp(scheme)), Oracle(wide).greedy(PROMPT, 3)

    return make


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize(
    ("model", "scheme", "group", "tp", "leave"),
    [
        ("llama", "fp8-block", 32, 4, ("1.mlp.down_proj",)),
        ("ragged", "fp8-block", 128, 1, ()),
        ("ragged", "compressed-fp8-block", 64, 2, ()),
        ("llama", "fp8-tensor", 32, 2, ("o_proj",)),
        ("fused", "compressed-fp8-tensor", 32, 2, ()),
        ("fused", "compressed-fp8-channel", 32, 2, ("0.mlp.gate_up_proj",)),
        ("llama", "compressed-int4", 32, 1, ("gate_proj", "up_proj")),
        ("fused", "compressed-int4-asymmetric", 64, 2, ()),
        ("llama", "gptq", 32, 2, ("0.mlp.down_proj",)),
        ("fused", "awq", 128, 1, ("o_proj",)),
        ("qwen-moe", "fp8-block", 32, 2, ()),
        ("mixtral", "compressed-fp8-tensor", 32, 1, ()),
        ("qwen-moe", "modelopt-fp8", 32, 1, ()),
        ("qwen-moe", "compressed-int4", 32, 1, ()),
        ("mixtral", "gptq", 32, 2, ()),
    ],
)
def test_a_format_matches_its_dequantized_weights(case, model, scheme, group, tp, leave, kernels):
    folder, expected = case(model, scheme, group, leave)
    pipeline = LocalPipeline(folder, tp=tp, kernels=kernels)
    assert_close(pipeline.greedy(PROMPT, 3), expected, 2e-3)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize("scheme", ["fp8-block", "compressed-fp8-channel", "gptq"])
def test_the_plan_counts_the_weights_and_the_fp8_pool_that_are_loaded(original, tmp_path, scheme, kernels):
    folder = write_quantized(original("llama"), tmp_path, scheme, leave=["0.mlp.down_proj"])
    pipeline = LocalPipeline(folder, kernels=kernels, context_length=16, kv_cache_dtype="fp8")
    [runner], [shard] = pipeline.runners, pipeline.plan.shards
    loaded = sum(weight.nbytes for weight in runner.weights.by_name.values())
    assert 0.9 * shard.weight_bytes < loaded <= shard.weight_bytes
    layers, kv_heads, head_size = 2, 2, 32
    token_bytes = layers * kv_heads * 2 * head_size  # a byte for each number of a key and a value
    assert runner.pages.memory.nbytes == shard.pool_bytes == pipeline.plan.tokens * token_bytes


@pytest.mark.parametrize("name", SAMPLES)
def test_a_matrix_is_read_as_the_library_that_wrote_it_reads_it(name):
    folder, settings = SAMPLES[name]
    formats, expected = read_format(settings, folder), load_file(folder / WEIGHTS)[f"dequantized.{name}"]
    own = [(key, each) for key, each in read_tensors(folder).items() if key.startswith(f"{name}.")]
    tensors = {formats.tensor_name(key): each for key, each in unstacked(own, FUSED_STACKS)}
    module = min(tensors).rpartition(".")[0]
    stored_format = formats.of_module(module)
    whole, corner = Part(module, (32, 64), (0, 32), (0, 64)), Part(module, (32, 64), (8, 32), (32, 64))

    reader = FileReader(dict(tensors), "float32")
    tolerance = {"rtol": ROUNDING.get(name, 0), "atol": 0}
    expected = expected.float()
    torch.testing.assert_close(stored_format.read(reader, [whole]).dequantize(), expected, **tolerance)
    torch.testing.assert_close(stored_format.read(reader, [corner]).dequantize(), expected[8:, 32:], **tolerance)
    for wanted in stored_format.tensors(whole):
        stored = tensors.pop(wanted.name)
        assert stored.shape in (wanted.shape, *wanted.other_shapes)
        assert stored.dtype in wanted.dtypes
    assert [key for key, stored in tensors.items() if not formats.can_skip(key, stored)] == []


def compressed(weights=(), targets=("Linear",), **fields):
    settings = schemes(128)["compressed-int4"].settings
    group = {"targets": targets, "weights": settings["config_groups"]["group_0"]["weights"] | dict(weights)}
    return settings | {"config_groups": {"group_0": group}} | fields


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "quark"}, "'quark' is not supported.*fp8"),
        ({"quant_algo": "NVFP4_AWQ", "config_groups": {}}, "ModelOpt with quant_algo 'NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 with group_size 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs its quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {UP: {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"scale_fmt": "e4m3"}, "scale_fmt 'e4m3'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8 | {"weight_block_size": [128, 100]}, "blocks of width 100"),
        (FP8 | {"ignored_layers": "lm_head"}, "ignored_layers"),
        (FP8 | {"ignored_layers": [UP]}, f"different formats for .*gate_proj and {UP}"),
        (GPTQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"group_size": -1}, "group_size -1"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "down_proj"),
        (compressed({"num_bits": 8}), "int8"),
        (compressed({"type": "float"}), "float4"),
        (compressed({"actorder": "group"}), "actorder 'group'"),
        (compressed({"strategy": "channel"}), "strategy 'channel'"),
        (compressed({"type": "float"}, format="nvfp4-pack-quantized"), "float4 .* group_size 128"),
        (compressed({"type": "float", "num_bits": 8, "strategy": "token"}, format="float-quantized"), "'token'"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed({"dynamic": True}), "dynamic"),
        (compressed({"sub_block_structure": [1, 8]}), "sub_block_structure"),
        (compressed(config_groups={"only": INT4_GROUP | {"format": "marlin-24"}}), "marlin-24"),
        (compressed(targets=["Linear", "Embedding"]), "quantized embedding"),
        (compressed(ignore=["lm_head", "re:("]), "bad pattern"),
        (compressed(config_groups={}), "0 schemes"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
    ],
)
def test_unsupported_settings_are_refused_in_one_line_from_the_config_alone(tmp_path, settings, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        read_config(write_shape(tmp_path, "qwen2.5-7b", quantization_config=settings))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("entry", "covered"),
    [
        (UP, True),
        ("up_proj", True),
        ("model.layers.1", True),
        ("model.layers.*.mlp", True),
        ("re:.*up_proj$", True),
        ("model.layers.1.*", True),
        ("*.mlp.*", True),
        (".*up_proj", True),
        (r"model\.layers\.\d+\.mlp", True),
        ("language_model.model.layers.1.mlp.up_proj", True),
        ("model.language_model.layers.1.mlp*", True),
        (r"re:model\.language_model\.layers\.1\.", True),
        ("re:.*language_model.*_proj", True),
        ("re:language_model.*proj$", True),
        ("mlp.up", False),
        ("*.mlp.up", False),
        ("model.layers.11", False),
        ("re:up_proj", False),
        ("vision_tower.layers.1.mlp.up_proj", False),
    ],
)
def test_an_ignore_list_matches_whole_words_or_patterns(entry, covered):
    assert (UP in Modules.listed([entry])) == covered


def test_a_wildcard_after_a_dot_leaves_out_the_layers_whose_numbers_start_alike():
    assert "model.layers.10.mlp.up_proj" not in Modules.listed(["model.layers.1.*"])
    assert "model.layers.10.mlp.up_proj" in Modules.listed(["model.layers.1*"])


def test_gptq_settings_are_found_where_early_checkpoints_kept_them(tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": false}')
    assert read_format(None, tmp_path) == read_format(GPTQ, tmp_path)


def test_a_methods_own_file_adds_what_the_config_leaves_out(tmp_path):
    second = GPTQ | {"checkpoint_format": "gptq_v2"}
    expected = read_format(second, tmp_path), read_format(FP8, tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps(second))
    assert (read_format(GPTQ, tmp_path), read_format(FP8, tmp_path)) == expected


def write_modelopt_settings(folder, algorithm, excluded):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}
    content = {"producer": {"name": "modelopt"}, "quantization": settings}
    (folder / "hf_quant_config.json").write_text(json.dumps(content))


def test_fp8_that_only_modelopts_own_file_describes_is_served(case, tmp_path):
    written, expected = case("llama", "fp8-tensor", 32, ("o_proj",))
    folder = shutil.copytree(written, tmp_path / "model")
    edit_config(folder, without=["quantization_config"])
    write_modelopt_settings(folder, "FP8", ["lm_head", "model.layers.*.self_attn.o_proj*"])
    assert_close(LocalPipeline(folder).greedy(PROMPT, 3), expected, 2e-3)


@pytest.mark.parametrize("algorithm", ["NVFP4_SVD", "W4A8_AWQ"])
def test_modelopts_other_formats_are_refused_by_name_and_never_planned_as_bfloat16(tmp_path, algorithm):
    write_modelopt_settings(write_shape(tmp_path, "llama-3.1-70b"), algorithm, ["lm_head"])
    with pytest.raises(UserError, match=f"ModelOpt with quant_algo '{algorithm}'"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    "settings", [compressed(), compressed(quant_method=None), {"quantization_config": compressed()}]
)
def test_a_compression_config_is_read_as_a_quantization_config(tmp_path, settings):
    expected = read_config(write_shape(tmp_path, "qwen2.5-7b", quantization_config=compressed()))
    assert read_config(write_shape(tmp_path, "qwen2.5-7b", compression_config=settings)) == expected


def test_a_quantized_router_is_refused_from_the_index_alone(original, tmp_path):
    folder = write_quantized(original("qwen-moe"), tmp_path, "gptq")
    names = dict.fromkeys(read_tensors(folder), "first.safetensors")
    (folder / WEIGHTS).unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": names}))
    check_index(folder, read_config(folder))
    (folder / INDEX).write_text(json.dumps({"weight_map": names}).replace("mlp.gate.weight", "mlp.gate.qweight"))
    with pytest.raises(UserError, match=r"lacks the tensor model\.layers\.0\.mlp\.gate\.weight"):
        check_index(folder, read_config(folder))


def test_only_the_targets_are_quantized(tmp_path):
    stored_format = read_format(compressed(targets=["re:.*mlp"], ignore=[]), tmp_path)
    modules = UP, "model.layers.1.self_attn.o_proj"
    assert [stored_format.of_module(module) != Dense() for module in modules] == [True, False]


def test_tp_may_not_cut_through_the_inputs_of_an_fp8_block(tmp_path):
    config = read_config(write_shape(tmp_path, "qwen2.5-7b", head_dim=64, quantization_config=FP8))
    assert tp_obstacle(config, 2) is None
    assert "FP8 blocks of 128 inputs" in tp_obstacle(config, 4)


@pytest.mark.parametrize(
    ("suffix", "tensor"), [("g_idx", torch.arange(128, dtype=torch.int32) % 4), ("bias", torch.eye(256)[255])]
)
def test_gptq_tensors_that_would_change_the_model_are_not_skipped(original, tmp_path, suffix, tensor):
    folder = write_quantized(original("fused"), tmp_path, "gptq")
    name = f"model.layers.1.self_attn.qkv_proj.{suffix}"
    save_file(load_file(folder / WEIGHTS) | {name: tensor}, folder / WEIGHTS)
    with pytest.raises(UserError, match=name):
        checked_tensors(folder, read_config(folder))


def test_the_second_gptq_format_stores_its_zero_points_as_they_are():
    def read(version):
        stored_format = read_format(SAMPLES["autogptq"][1] | {"checkpoint_format": version}, OTHERS).of_module(UP)
        part = Part("autogptq", (32, 64), (0, 32), (0, 64))
        return stored_format.read(FileReader(read_tensors(OTHERS), "float32"), [part])

    first, second = read("gptq"), read("gptq_v2")
    assert torch.equal(second.dequantize() - first.dequantize(), first.scales.T.float().repeat_interleave(32, 1))


def test_fp8_scales_of_another_block_size_are_refused(original, tmp_path):
    folder = write_quantized(original("llama"), tmp_path, "fp8-block", 32)
    edit_config(folder, quantization_config=FP8)
    with pytest.raises(UserError, match=r"weight_scale_inv .* has the shape"):
        checked_tensors(folder, read_config(folder))
