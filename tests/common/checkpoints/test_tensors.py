"""Checkpoints as they are published, and as they get damaged."""

import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import EMBEDDING, HEAD, INDEX, WEIGHTS
from baton.common.checkpoints.tensors import checked_tensors
from baton.common.errors import UserError
from benchmarks.harness.checkpoints import Oracle, edit_config, random_prompt, write_checkpoint
from tests.support.pipelines import LocalPipeline, assert_close
from tests.support.shapes import AWQ

PROMPT = random_prompt(20)
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {
        "whole": write_checkpoint(tmp_path_factory.mktemp("whole"), tie_word_embeddings=True),
        "sharded": write_checkpoint(
            tmp_path_factory.mktemp("sharded"), tie_word_embeddings=True, max_shard_size="400KB"
        ),
    }


@pytest.fixture(scope="module")
def expected(originals):
    return run(originals["whole"])


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals["whole"], tmp_path / "whole")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals["sharded"], tmp_path / "sharded")


def run(folder, **flags):
    return LocalPipeline(folder, **flags).greedy(PROMPT, 3)


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def refusal(folder):
    with pytest.raises(UserError) as raised:
        checked_tensors(folder, read_config(folder))
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_shards_load_as_the_single_file_does(sharded, expected):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    (sharded / "consolidated.safetensors").write_bytes(b"a second copy, in Mistral's own naming")
    assert run(sharded, pp=3) == expected


def test_rows_that_take_several_reads_load_alike(folder, expected, monkeypatch):
    monkeypatch.setattr("baton.common.checkpoints.grid.DIGEST_SPAN", 1300)
    assert_close(run(folder, tp=2), expected, 1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(8, 32)}),
        lambda tensors: tensors.update({UP: tensors[UP].float()}),
    ],
    ids=["both tied names", "the other tied name", "stored frequencies", "stored angles", "mixed dtypes"],
)
def test_harmless_differences_give_the_same_model(folder, expected, change):
    rewrite(folder, change)
    pipeline = LocalPipeline(folder)
    assert pipeline.runners[0].weights.head is pipeline.runners[0].weights.embedding
    assert pipeline.greedy(PROMPT, 3) == expected


def test_a_head_of_its_own_is_used_even_if_the_config_says_tied(folder):
    rewrite(folder, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0)}))
    assert_close(run(folder), Oracle(folder).greedy(PROMPT, 3))


def test_the_stored_dtype_beats_the_configs_and_the_flag_beats_both(folder, expected):
    edit_config(folder, dtype="float16")
    assert read_config(folder).dtype == "bfloat16"
    narrow, wide = LocalPipeline(folder), LocalPipeline(folder, dtype="float32")
    assert wide.runners[0].weights.head.nbytes == 2 * narrow.runners[0].weights.head.nbytes
    assert_close(wide.greedy(PROMPT, 3), expected, 1e-4)


def test_the_fingerprint_follows_weights_config_and_dtypes_but_not_files_or_layout(folder, sharded):
    def fingerprint(folder, **flags):
        return LocalPipeline(folder, **flags).runners[-1].fingerprint

    seen = [fingerprint(folder)]
    assert fingerprint(sharded, role="prefill", pp=3, page_size=4, kernels="reference") == seen[0]
    seen += [fingerprint(folder, dtype="float16"), fingerprint(folder, kv_cache_dtype="float16")]
    edit_config(folder, rms_norm_eps=1e-5)
    seen.append(fingerprint(folder))
    rewrite(folder, lambda tensors: tensors[UP].mul_(1.1))
    assert len({*seen, fingerprint(folder)}) == 5


def test_integers_are_the_default_arithmetic_and_have_a_fingerprint_of_their_own(folder):
    def pipeline(**flags):
        return LocalPipeline(folder, **{"kv_cache_dtype": "auto"} | flags)

    default, plain = pipeline(), pipeline(cpu_arithmetic="float32")
    assert (default.options.arithmetic, plain.options.arithmetic) == ("int16", "float32")
    assert plain.options.kv_cache_dtype == "float16"
    assert default.runners[-1].fingerprint != plain.runners[-1].fingerprint
    integers, floats = default.greedy(PROMPT, 3), plain.greedy(PROMPT, 3)
    assert_close(integers, floats, 1e-2)
    assert (integers != floats) == (default.runners[-1].kernels_name == "native")
    for flags in ({"dtype": "float32"}, {"kv_cache_dtype": "float32"}, {"kernels": "reference"}):
        options = pipeline(**flags).options
        assert options.arithmetic == "float32" and options.kv_cache_dtype != "int16"


def test_a_missing_shard_is_named(sharded):
    lost = sorted(sharded.glob("*.safetensors"))[1]
    lost.unlink()
    assert f"{lost.name} is missing" in refusal(sharded)


def test_shards_that_were_saved_beside_an_older_single_file_are_refused_by_both_names(folder):
    write_checkpoint(folder, seed=1, tie_word_embeddings=True, max_shard_size="400KB")
    assert re.search(f"two sets of weights, model-00001-of-.* and also {WEIGHTS};", refusal(folder))
    (folder / INDEX).unlink()  # which is written last
    assert "model-00001-of-" in refusal(folder)
    (folder / WEIGHTS).unlink()
    assert f"but no {INDEX}" in refusal(folder)


def test_shards_that_the_index_does_not_name_are_refused(sharded):
    (sharded / "model-00001-of-00099.safetensors").touch()
    assert "and also model-00001-of-00099.safetensors" in refusal(sharded)


def test_a_single_file_that_was_saved_over_shards_is_served_despite_their_index(sharded, folder, expected):
    for shard in sharded.glob("*.safetensors"):
        shard.unlink()
    shutil.copy(folder / WEIGHTS, sharded)
    assert run(sharded) == expected


def test_a_tensor_in_two_shards_is_refused(sharded):
    first, second, *_ = sorted(sharded.glob("*.safetensors"))
    shutil.copy(first, second)
    assert "in both" in refusal(sharded)


@pytest.mark.parametrize("name", ["../whole/model.safetensors", "weights.bin", 3])
def test_an_index_names_only_safetensors_beside_it(sharded, folder, name):
    edit_config(sharded, file=INDEX, weight_map={UP: name})
    assert "not a safetensors file beside it" in refusal(sharded)


@pytest.mark.parametrize("length", [0, 5, 200, 100_000, -1])
def test_a_truncated_file_is_named(folder, length):
    path = folder / WEIGHTS
    os.truncate(path, length % path.stat().st_size)
    assert f"{WEIGHTS} is truncated" in refusal(folder)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"dtype"', b'"dtype '), (b"[384,128]", b"[385,128]"), (b"embed", b"\xffmbed")]
)
def test_a_damaged_header_is_named(folder, old, new):
    path = folder / WEIGHTS
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert "damaged safetensors header" in refusal(folder)


def test_a_clone_without_git_lfs_is_recognised(folder):
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert "git lfs pull" in refusal(folder)


def test_pickled_weights_are_not_loaded(folder):
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    assert "no pickled" in refusal(folder)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"intermediate_size": 512}, "has the shape [256, 128], but the config calls for [512, 128]"),
        ({"num_hidden_layers": 5}, "lacks the tensor model.layers.4."),
        ({"num_hidden_layers": 3}, "'model.layers.3.input_layernorm.weight' and 8 more"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"quantization_config": AWQ}, "q_proj.qweight"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(folder, fields, cause):
    edit_config(folder, **fields)
    assert cause in refusal(folder)


def test_8_bit_floats_without_their_scales_are_refused(folder):
    rewrite(folder, lambda tensors: tensors.update({UP: tensors[UP].to(torch.float8_e4m3fn)}))
    assert "F8_E4M3" in refusal(folder)
