import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.files import WEIGHTS
from baton.common.checkpoints.pinned import pin_checkpoint, with_tokenizer
from baton.common.checkpoints.successor import take_successor
from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from benchmarks.harness.checkpoints import write_checkpoint

TENSOR = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def serving(tiny_model):
    return pin_checkpoint(str(tiny_model))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "next")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_last_weight(folder, value, dtype=torch.bfloat16):
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(folder / WEIGHTS).items()}
    tensors[TENSOR][-1, -1] = value
    save_file(tensors, folder / WEIGHTS)


def version(checkpoint):
    return checkpoint.fingerprint(resolve(Options(), checkpoint.config, gpus=0))


def test_the_same_bytes_are_the_same_version_and_one_other_weight_is_another(serving, folder):
    assert version(take_successor(serving, str(folder), None)) == version(serving)
    set_last_weight(folder, 7.0)
    assert version(take_successor(serving, str(folder), None)) != version(serving)


def test_a_trainers_float32_weights_without_a_tokenizer_take_over_the_servers(serving, folder):
    set_last_weight(folder, 7.0, torch.float32)
    for path in [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]:
        path.unlink()
    new = take_successor(serving, str(folder), None)
    assert (new.config, new.files["tokenizer.json"]) == (serving.config, serving.files["tokenizer.json"])


def test_a_tokenizer_that_was_saved_again_is_the_same_but_another_template_is_not(serving, folder):
    edit(folder / "tokenizer.json")
    edit(folder / "tokenizer_config.json", padding_side="left")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(UserError, match="differs from the serving model in its chat template"):
        take_successor(serving, str(folder), None)


def test_a_template_that_comes_without_a_tokenizer_is_compared_too(serving, folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(UserError, match="its chat template"):
        take_successor(serving, str(folder), None)


def test_other_sampling_defaults_are_refused_since_they_would_not_apply(serving, folder):
    edit(folder / "generation_config.json", transformers_version="9.0")
    assert version(take_successor(serving, str(folder), None)) == version(serving)
    edit(folder / "generation_config.json", temperature=0.3)
    with pytest.raises(UserError, match=r"generation_config\.json's temperature"):
        take_successor(serving, str(folder), None)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json", "tokenizer_config.json"])
def test_a_folder_has_the_same_version_after_a_rollout_as_after_a_restart(serving, folder, file):
    set_last_weight(folder, 7.0)
    edit(folder / file, transformers_version="9.0")
    assert version(take_successor(serving, str(folder), None)) == version(pin_checkpoint(str(folder)))


def test_the_servers_sampling_defaults_do_not_follow_a_folder_into_its_version(folder):
    edit(folder / "generation_config.json", temperature=0.6)
    serving = pin_checkpoint(str(folder))
    set_last_weight(folder, 7.0)
    edit(folder / "generation_config.json", temperature=None)
    assert version(take_successor(serving, str(folder), None)) == version(pin_checkpoint(str(folder)))


def test_the_dtype_of_the_first_weights_stays_in_the_version(serving, folder):
    """Gemma rounds its embedding scale to it."""
    set_last_weight(folder, 7.0, torch.float32)
    options = resolve(Options(dtype="bfloat16"), serving.config, gpus=0)
    rolled_out, restarted = take_successor(serving, str(folder), None), pin_checkpoint(str(folder))
    assert rolled_out.fingerprint(options) != restarted.fingerprint(options)


def test_shards_that_were_saved_beside_the_serving_file_are_refused(folder):
    serving = pin_checkpoint(str(folder))
    write_checkpoint(folder, seed=1, max_shard_size="600KB")
    with pytest.raises(UserError, match=f"model-00001-of-.* and also {WEIGHTS}"):
        take_successor(serving, str(folder), None)


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "adapter_model.safetensors", "model.pt"]
)
def test_weights_in_a_file_that_would_not_be_loaded_are_refused_if_they_are_newer(serving, folder, name):
    for path in (name, "optimizer.pt", "training_args.bin"):
        (folder / path).touch()
    with pytest.raises(UserError, match=f"{WEIGHTS} .* not the newer {name};"):
        take_successor(serving, str(folder), None)
    os.utime(folder / name, (0, 0))
    assert version(take_successor(serving, str(folder), None)) == version(serving)


def test_a_folder_whose_shards_are_saved_only_in_part_is_refused_until_it_is_whole(tmp_path):
    folder, trained = (write_checkpoint(tmp_path / str(seed), seed=seed, max_shard_size="800KB") for seed in (0, 1))
    serving = pin_checkpoint(str(folder))
    first, last = sorted(trained.glob("*.safetensors"))
    shutil.copy(first, folder)
    with pytest.raises(UserError, match=f"new weights in {first.name}, but still the old {last.name}"):
        take_successor(serving, str(folder), None)
    shutil.copy(last, folder)
    assert version(take_successor(serving, str(folder), None)) == version(pin_checkpoint(str(trained)))


def test_the_drafter_and_a_tokenizer_from_elsewhere_stay(tiny_model, folder):
    serving = with_tokenizer(pin_checkpoint(str(tiny_model), draft=str(tiny_model)), str(tiny_model))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    new = take_successor(serving, str(folder), None)
    assert (new.draft, version(new)) == (serving.draft, version(serving))


def test_a_drafter_whose_file_was_replaced_is_still_read_from_the_original(tiny_model, folder):
    with pin_checkpoint(str(tiny_model), draft=str(folder)).with_weights_held() as serving:
        original = serving.draft.tensors[TENSOR].content()
        (folder / WEIGHTS).unlink()
        (folder / WEIGHTS).write_bytes(b"another file")
        with take_successor(serving, str(tiny_model), None).with_weights_held() as new:
            assert new.draft.tensors[TENSOR].content() == original


def test_another_architecture_is_refused_by_the_setting_that_differs(serving, folder):
    edit(folder / "config.json", rms_norm_eps=0.5)
    with pytest.raises(UserError, match=r"its config's eps \(0.5, not "):
        take_successor(serving, str(folder), None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_weights_that_have_diverged_are_refused(serving, folder, dtype, value):
    set_last_weight(folder, value, dtype)
    with pytest.raises(UserError, match=f"{TENSOR} in .* holds NaN or infinity"):
        take_successor(serving, str(folder), None)
