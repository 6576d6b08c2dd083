"""A checkpoint's own multi-token-prediction layers, against plain torch."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.successor import take_successor
from baton.common.errors import UserError
from baton.common.models.dense import Dense
from baton.common.plan.sharing import stored_bytes
from baton.kernels.cpu.kernels import available
from benchmarks.harness.checkpoints import edit_config, write_checkpoint
from benchmarks.harness.families import WRITERS
from benchmarks.harness.mtp import KINDS, Mtp
from benchmarks.harness.quantized import write_quantized
from tests.support.drafts import (
    GUESSES,
    PROMPT,
    assert_plain_logits_after_transfer,
    assert_plain_logits_and_same_answers,
    draft_after_transfer,
)
from tests.support.pipelines import LocalPipeline, on_ranks

pytestmark = pytest.mark.skipif(not available(), reason="the native kernels are not built")
MTP = {"speculative_algorithm": "mtp", "page_size": 4}


def every_kind(*quick):
    return [kind if kind in quick else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]


@pytest.fixture(scope="module")
def plain_of(tmp_path_factory):
    return functools.cache(lambda kind: Mtp(tmp_path_factory.mktemp("mtp"), kind))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path, {"format": "pt"})
    return folder


def without_mtp(tensors):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}


@pytest.mark.parametrize("kind", every_kind("glm-5.2", "qwen3.5"))
def test_the_logits_stay_right_through_rejections_and_cache_hits_and_no_bit_changes(plain_of, kind):
    plain, flags = plain_of(kind), {"kernels": "native", "speculative_num_draft_tokens": GUESSES, "pp": 2}
    drafting, without = LocalPipeline(plain.folder, **MTP, **flags), LocalPipeline(plain.folder, page_size=4, **flags)
    assert_plain_logits_and_same_answers(plain, drafting, without)


@pytest.mark.parametrize("kind", every_kind("nemotron-3"))
def test_the_logits_are_right_after_a_transfer_between_other_layouts(plain_of, kind):
    plain, flags = plain_of(kind), MTP | {"kernels": "reference"}
    prefill, decode = LocalPipeline(plain.folder, "prefill", pp=3, **flags), LocalPipeline(plain.folder, tp=2, **flags)
    assert_plain_logits_after_transfer(plain, prefill, decode)


@pytest.mark.parametrize(
    ("kind", "scheme", "leave"),
    [
        ("glm-5.2", "fp8-block", ("weights_proj", "eh_proj", "embed_tokens", "shared_head.head", "kv_b_proj")),
        pytest.param("glm-4.5", "compressed-int4", (), marks=pytest.mark.slow),  # the fusion too
        pytest.param("nemotron-3", "modelopt-mixed", ("eh_proj",), marks=pytest.mark.slow),
        pytest.param("qwen3.5-moe", "modelopt-nvfp4", (), marks=pytest.mark.slow),
        pytest.param("qwen3-next", "fp8-tensor", ("mtp.layers.0.self_attn.o_proj",), marks=pytest.mark.slow),
    ],
)
def test_quantized_layers_give_the_logits_of_the_values_that_they_stand_for(plain_of, tmp_path, kind, scheme, leave):
    def logits(folder):
        flags = MTP | {"kernels": "reference", "dtype": "float32"}
        return draft_after_transfer(LocalPipeline(folder, "prefill", **flags), LocalPipeline(folder, **flags), PROMPT)[
            1
        ]

    quantize = functools.partial(write_quantized, plain_of(kind).folder, name=scheme, group=32, leave=leave)
    quantized, wide = quantize(tmp_path / "quantized"), quantize(tmp_path / "wide", dequantized=True)
    assert pin_checkpoint(str(quantized), mtp=True).config.draft.format != Dense()
    torch.testing.assert_close(logits(quantized), logits(wide), atol=1e-3, rtol=0)


def test_layers_that_a_quantizer_left_wide_without_saying_so_are_read_as_they_are(plain_of, tmp_path):
    source = plain_of("qwen3.5").folder
    wide = {name: tensor for name, tensor in load_file(source / "model.safetensors").items() if "mtp." in name}
    edit_tensors(write_quantized(source, tmp_path, "fp8-tensor"), lambda tensors: without_mtp(tensors) | wide)
    config = pin_checkpoint(str(tmp_path), mtp=True).config
    assert config.format != Dense() == config.draft.format


@pytest.mark.parametrize(("role", "tp"), [("prefill", 1), ("decode", 1), ("decode", 2)])
def test_the_plan_counts_the_layers_and_what_they_borrow_and_warm_up_runs_them(plain_of, role, tp, caplog):
    flags = {"kernels": "reference", "max_running_requests": 2, "max_total_tokens": 64, "dtype": "float32"}
    pipeline = LocalPipeline(plain_of("qwen3.5").folder, role, pp=2, tp=tp, **MTP, **flags)
    on_ranks(lambda rank: pipeline.stages[-1][rank].warm_up(), tp)
    runner, shard = pipeline.stages[-1][0], pipeline.plan.shards[tp]
    held = [each for part in (runner, runner.draft_model) for each in part.weights.by_name.values()]
    assert shard.weight_bytes == sum(each.nbytes for each in held)
    assert shard.weight_bytes == stored_bytes(pipeline.config, pipeline.options, [(role, tp)])
    assert shard.pool_bytes == runner.pages.memory.nbytes
    assert "The drafter failed" not in caplog.text


def test_a_model_without_such_layers_is_refused_with_what_to_use_instead(plain_of, tiny_model, tmp_path):
    def refusal(model, draft=None):
        with pytest.raises(UserError) as error:
            pin_checkpoint(str(model), draft=draft and str(draft), mtp=True)
        return str(error.value)

    assert "has no multi-token-prediction layers; use --speculative-algorithm ngram" in refusal(tiny_model)
    minimax = WRITERS["minimax-m2"](tmp_path / "minimax")  # its config names modules that were never published
    edit_config(minimax, use_mtp=True, num_mtp_modules=3, mtp_transformer_layers=1)
    assert "has no multi-token-prediction layers" in refusal(minimax)

    model = shutil.copytree(plain_of("qwen3.5").folder, tmp_path / "model")
    other = write_checkpoint(tmp_path / "other", num_hidden_layers=1, hidden_size=64)
    assert "are for a model of another size" in refusal(other, draft=model)
    edit_tensors(model, lambda tensors: {name: each for name, each in tensors.items() if name != "mtp.fc.weight"})
    assert "lacks the tensor mtp.fc.weight" in refusal(model)
    assert "was saved without its multi-token-prediction layers" in refusal(edit_tensors(model, without_mtp))
    edit_config(model, mtp_num_hidden_layers=0)
    assert "has no multi-token-prediction layers" in refusal(model)


def test_a_copy_without_the_layers_can_take_them_from_the_original(plain_of, tmp_path):
    plain = plain_of("qwen3.5")
    copy = edit_tensors(shutil.copytree(plain.folder, tmp_path / "copy"), without_mtp)
    flags = MTP | {"draft": plain.folder, "kernels": "native"}
    assert_plain_logits_after_transfer(plain, LocalPipeline(copy, "prefill", **flags), LocalPipeline(copy, **flags))


def test_a_rollout_takes_the_new_checkpoints_layers_or_keeps_the_old_if_it_has_none(plain_of, tmp_path):
    def fusion(checkpoint):
        return checkpoint.draft.tensors["mtp.fc.weight"].content()

    old = write_quantized(plain_of("qwen3.5").folder, tmp_path / "old", "fp8-tensor")
    serving = pin_checkpoint(str(old), mtp=True)
    new = shutil.copytree(serving.folder, tmp_path / "new")
    edit_tensors(new, lambda tensors: tensors | {"mtp.fc.weight": 2 * tensors["mtp.fc.weight"]})
    assert (
        fusion(take_successor(serving, str(new), None)) == fusion(pin_checkpoint(str(new), mtp=True)) != fusion(serving)
    )
    edit_tensors(new, without_mtp)
    assert take_successor(serving, str(new), None).draft == serving.draft
