"""--quantization on an unquantized checkpoint."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.files import WEIGHTS
from baton.common.checkpoints.formats import rounded
from baton.common.checkpoints.formats.rounded import GROUPS, Rounded, Rounding
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.successor import take_successor
from baton.common.checkpoints.weights import FileReader, load_weights
from baton.common.errors import UserError
from baton.common.models.dense import Dense
from baton.common.models.format import Part
from baton.common.models.shard import model_shard, tp_obstacle
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.reference.kernels import ReferenceKernels
from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from benchmarks.harness.families import WRITERS
from benchmarks.harness.mtp import Mtp
from benchmarks.harness.quantized import ROUTERS, write_quantized
from tests.support.drafts import draft_after_transfer
from tests.support.native import needs_native, same_bits
from tests.support.pipelines import CPU_KERNELS, LocalPipeline, assert_close, new_store

PROMPT = random_prompt(24)
DOWN = "model.layers.0.mlp.down_proj"
every_kind = pytest.mark.parametrize("kind", GROUPS)


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """The last group of most matrices is short, and two ranks cut through groups."""
    sizes = {"hidden_size": 144, "intermediate_size": 208, "head_dim": 16, "vocab_size": 389}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("ragged")
    return write_checkpoint(folder, "qwen2", num_hidden_layers=2, tie_word_embeddings=True, **sizes, **heads)


def read(checkpoint, *parts, is_table=False):
    stored = checkpoint.config.format.in_memory(Dense(), parts, is_table=is_table)
    return stored.read(FileReader(checkpoint.tensors, "bfloat16"), parts)


@pytest.fixture(scope="module")
def expected(ragged, tmp_path_factory):
    """From transformers, on a copy in which each whole matrix was rounded."""

    @functools.cache
    def make(kind):
        checkpoint = pin_checkpoint(str(ragged), quantization=kind)
        tensors = load_file(ragged / WEIGHTS)
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                whole = Part(name.removesuffix(".weight"), tuple(tensor.shape), *((0, size) for size in tensor.shape))
                tensors[name] = read(checkpoint, whole, is_table=".layers." not in name).dequantize().contiguous()
        folder = shutil.copytree(ragged, tmp_path_factory.mktemp(kind), dirs_exist_ok=True)
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
        return Oracle(folder).greedy(PROMPT, 3)

    return make


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize(("kind", "tp", "pp"), [("int8", 2, 1), ("int4", 1, 1), ("int4", 2, 2), ("fp8", 2, 1)])
def test_a_model_runs_as_its_rounded_weights_do_in_transformers(ragged, expected, kernels, kind, tp, pp):
    pipeline = LocalPipeline(ragged, tp=tp, pp=pp, kernels=kernels, quantization=kind)
    assert_close(pipeline.greedy(PROMPT, 3), expected(kind))


@every_kind
def test_any_share_has_the_weights_of_the_whole_matrix(ragged, kind, monkeypatch):
    checkpoint = pin_checkpoint(str(ragged), quantization=kind)
    part = Part(DOWN, (144, 208), (0, 144), (0, 208))
    whole = read(checkpoint, part).dequantize()
    monkeypatch.setattr(rounded, "SLAB", 1000)
    for outputs, inputs in (((0, 144), (0, 128)), ((8, 24), (48, 144)), ((3, 16), (192, 208))):
        share = read(checkpoint, replace(part, outputs=outputs, inputs=inputs))
        assert torch.equal(share.dequantize(), whole[slice(*outputs), slice(*inputs)])
    joined = read(checkpoint, replace(part, outputs=(100, 105)), replace(part, outputs=(1, 12)))
    assert torch.equal(joined.dequantize(), torch.cat([whole[100:105], whole[1:12]]))


@needs_native
@every_kind
@pytest.mark.parametrize("arithmetic", ["int16", "float32"])
def test_the_plan_counts_what_the_kernels_hold(ragged, kind, arithmetic):
    checkpoint = pin_checkpoint(str(ragged), quantization=kind)
    for inputs in ((0, 128), (48, 208)):
        part = Part(DOWN, (144, 208), (0, 128), inputs)
        planned = checkpoint.config.format.in_memory(Dense(), [part]).nbytes(*part.shape, "bfloat16")
        for kernels in NativeKernels(1, arithmetic=arithmetic), ReferenceKernels():
            assert kernels.pack(read(checkpoint, part)).nbytes == planned


@pytest.mark.parametrize(
    "family",
    [
        "gpt-oss",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("granite-moe", "deepseek-v32", "nemotron-h-moe", "qwen3-next", "gemma4")
        ),
    ],
)
def test_experts_and_other_kinds_of_layer_are_rounded_alike_under_tp(family, tmp_path):
    folder = WRITERS[family](tmp_path)
    alone, divided = (LocalPipeline(folder, tp=tp, quantization="int4") for tp in (1, 2))
    assert_close(divided.greedy(PROMPT, 2), alone.greedy(PROMPT, 2))

    shard, reader = alone.runners[0].weights.shard, FileReader(pin_checkpoint(str(folder)).tensors, "float32")
    assert shard.head.format.kind == shard.embedding.format.kind == "int8"
    for matrix in shard.matrices():
        if not matrix.name.endswith((*ROUTERS, "kv_b_proj", "weights_proj")):
            exact, held = (each.read(reader, matrix.parts) for each in (matrix.format.stored, matrix.format))
            assert 0.05 < (held.dequantize() - exact).norm() / exact.norm() < 0.1, matrix.name


def test_inputs_that_no_kernel_takes_quantized_stay_unrounded_or_rule_a_width_out(ragged):
    config = pin_checkpoint(str(ragged), quantization="int4").config
    odd = model_shard(replace(config, intermediate_size=200), (0, 1)).parameters
    assert odd[DOWN].format == Dense() and isinstance(odd["model.layers.0.mlp.gate_proj"].format, Rounded)
    assert "int4 runs of 16 inputs" in tp_obstacle(replace(config, head_size=8), 2)


def test_each_choice_has_its_own_version_and_its_own_weights_in_a_store(ragged):
    versions, downs = set(), []
    with new_store() as store:
        for kind in (None, *GROUPS):
            checkpoint = pin_checkpoint(str(ragged), quantization=kind)
            options = resolve(Options(quantization=kind), checkpoint.config, gpus=0)
            versions.add(checkpoint.fingerprint(options))
            load = functools.partial(load_weights, model_shard(checkpoint.config, (0, 1)), checkpoint.tensors)
            kernels, x = ReferenceKernels(), torch.ones(1, 208)
            shared, own = (kernels.linear(x, load(kernels, "bfloat16", each).by_name[DOWN]) for each in (store, None))
            assert same_bits(shared, own)
            downs.append(own.sum().item())
    assert len(versions) == len(set(downs)) == 4


def test_a_rollout_and_a_drafter_are_rounded_as_the_model_is(tiny_model, tmp_path):
    serving = pin_checkpoint(str(tiny_model), draft=str(tiny_model), quantization="int4")
    new = take_successor(serving, str(shutil.copytree(tiny_model, tmp_path / "next")), None)
    assert new.config.format == new.config.draft.format == new.draft.config.format == Rounding("int4")
    with pytest.raises(UserError, match="differs from the serving model in its config's format"):
        take_successor(serving, str(write_quantized(tiny_model, tmp_path / "awq", "awq")), None)


@pytest.mark.slow
def test_rounded_mtp_layers_draft_alike_under_tp_and_change_with_a_rollout(tmp_path):
    folder = Mtp(tmp_path / "old", "qwen3.5").folder
    flags = {"speculative_algorithm": "mtp", "page_size": 4, "quantization": "int4"}
    prefill = LocalPipeline(folder, "prefill", **flags)
    alone, divided = (draft_after_transfer(prefill, LocalPipeline(folder, tp=tp, **flags), PROMPT)[1] for tp in (1, 2))
    torch.testing.assert_close(divided, alone, atol=1e-3, rtol=0)

    serving = pin_checkpoint(str(folder), mtp=True, quantization="int4")
    new = take_successor(serving, str(shutil.copytree(folder, tmp_path / "new")), None)
    assert (new.draft.folder.name, new.draft.config.format) == ("new", Rounding("int4"))


@pytest.mark.parametrize(("scheme", "agrees"), [("awq", "int4"), ("compressed-fp8-channel", "fp8")])
def test_a_quantized_checkpoint_stays_as_it_is_and_another_width_is_refused(tiny_model, tmp_path, scheme, agrees):
    folder = str(write_quantized(tiny_model, tmp_path, scheme))
    for flag in (agrees, "compressed-tensors"):
        assert pin_checkpoint(folder, quantization=flag).config == pin_checkpoint(folder).config
    for flag in GROUPS.keys() - {agrees}:
        with pytest.raises(UserError, match=f"--quantization {flag} conflicts with the checkpoint, which holds"):
            pin_checkpoint(folder, quantization=flag)
