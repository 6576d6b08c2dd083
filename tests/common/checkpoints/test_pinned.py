import json
import os
import random
import shutil

import pytest

from baton.common.checkpoints import grid
from baton.common.checkpoints import pinned as module
from baton.common.checkpoints.files import WEIGHTS
from baton.common.checkpoints.generation import GENERATION_CONFIG
from baton.common.checkpoints.pinned import pin_checkpoint, with_tokenizer
from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from benchmarks.harness.families import WRITERS

UP = "model.layers.1.mlp.up_proj.weight"
SPAN = 1000  # so that a small tensor has many, and a short one at its end


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "DIGEST_SPAN", SPAN)
    return shutil.copytree(tiny_model, tmp_path / "model")


def fingerprint(folder):
    checkpoint = pin_checkpoint(str(folder))
    return checkpoint.fingerprint(resolve(Options(), checkpoint.config, gpus=0))


def read(stored, start=0, length=None):
    buffer = bytearray(stored.nbytes - start if length is None else length)
    stored.read_into(memoryview(buffer), start)
    return buffer


def flip_a_bit(path, position):
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, position)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)


def test_any_stretch_of_a_tensor_reads_as_it_is_on_disk(folder):
    stored = pin_checkpoint(str(folder)).tensors[UP]
    whole = stored.path.read_bytes()[stored.offset : stored.offset + stored.nbytes]
    rng = random.Random(0)
    edges = [0, 1, SPAN - 1, SPAN, SPAN + 1, stored.nbytes - 1, stored.nbytes, *rng.sample(range(stored.nbytes), 8)]
    for start in edges:
        for end in (edge for edge in edges if edge > start):
            assert read(stored, start, end - start) == whole[start:end]


def test_one_flipped_bit_in_any_tensor_changes_the_fingerprint_and_is_never_loaded(folder):
    before = fingerprint(folder)
    rng = random.Random(0)
    for stored in pin_checkpoint(str(folder)).tensors.values():
        position = rng.choice([0, stored.nbytes - 1, rng.randrange(stored.nbytes)])
        flip_a_bit(stored.path, stored.offset + position)
        assert fingerprint(folder) != before
        with pytest.raises(UserError, match=f"{WEIGHTS} differs .* put the original file back"):
            read(stored, position, 1)
        flip_a_bit(stored.path, stored.offset + position)
    assert fingerprint(folder) == before


def test_the_tokenizer_the_templates_and_the_configs_are_in_the_checkpoint_and_its_fingerprint(folder):
    checkpoint = pin_checkpoint(str(folder))
    assert checkpoint.files == {path.name: path.read_bytes() for path in folder.iterdir() if path.name != WEIGHTS}
    seen = {fingerprint(folder)}
    for name, content in checkpoint.files.items():
        if name == GENERATION_CONFIG:  # of which only the EOS ids count
            (folder / name).write_text(json.dumps(json.loads(content) | {"eos_token_id": 7}))
        else:
            (folder / name).write_bytes(content + b" ")
        seen.add(fingerprint(folder))
    assert len(seen) == 1 + len(checkpoint.files)


@pytest.mark.parametrize(
    ("damage", "cause"), [(os.unlink, "No such file"), (lambda path: os.truncate(path, 9), "differs")]
)
def test_a_file_that_is_gone_or_cut_short_is_named(folder, damage, cause):
    stored = pin_checkpoint(str(folder)).tensors[UP]
    damage(stored.path)
    with pytest.raises(UserError, match=f"{WEIGHTS}.*{cause}"):
        read(stored)


def test_a_link_to_the_folder_is_followed_once(folder, tmp_path):
    link = tmp_path / "current"
    link.symlink_to(folder)
    checkpoint = pin_checkpoint(str(link))
    original = read(checkpoint.tensors[UP])
    link.unlink()
    link.symlink_to(tmp_path / "next")
    assert read(checkpoint.on_this_host().tensors[UP]) == original


def test_held_weights_outlive_their_deletion_and_replacement(folder):
    with pin_checkpoint(str(folder)).with_weights_held() as checkpoint:
        stored = checkpoint.tensors[UP]
        original = read(stored)
        stored.path.unlink()
        assert read(stored) == original
        stored.path.write_bytes(bytes(stored.offset + stored.nbytes))
        assert read(stored) == original


def test_held_weights_that_were_overwritten_are_refused_until_a_copy_of_the_original_is_back(folder, tiny_model):
    with pin_checkpoint(str(folder)).with_weights_held() as checkpoint:
        stored = checkpoint.tensors[UP]
        original = read(stored)
        flip_a_bit(stored.path, stored.offset)
        with pytest.raises(UserError, match=f"{stored.path} differs"):
            read(stored)
        stored.path.unlink()
        shutil.copy(tiny_model / WEIGHTS, folder)
        assert read(stored) == original


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json", "added_tokens.json"])
def test_a_folder_that_changes_during_the_start_is_refused(folder, monkeypatch, name):
    checked_tensors = module.checked_tensors

    def check_and_then_change(*arguments):
        tensors = checked_tensors(*arguments)
        (folder / name).touch()
        return tensors

    monkeypatch.setattr(module, "checked_tensors", check_and_then_change)
    with pytest.raises(UserError, match="changed while Baton was reading it"):
        pin_checkpoint(str(folder))


def test_the_fingerprint_follows_the_context_length_only_where_that_changes_the_keys(tmp_path):
    checkpoint = pin_checkpoint(str(WRITERS["phi4-mini"](tmp_path)))
    shorter, original, longer = (
        checkpoint.fingerprint(resolve(Options(context_length=length), checkpoint.config, gpus=0))
        for length in (63, 64, 65)
    )
    assert shorter == original != longer


@pytest.mark.parametrize("kept", ["config.json", "tokenizer_config.json"])
def test_a_folder_without_a_tokenizer_names_the_flag_that_supplies_one(folder, kept):
    checkpoint = pin_checkpoint(str(folder))
    checkpoint.check_has_tokenizer()
    for name in checkpoint.files.keys() - {"config.json", "generation_config.json", kept}:
        (folder / name).unlink()
    with pytest.raises(UserError, match="has no tokenizer; name one with --tokenizer"):
        pin_checkpoint(str(folder)).check_has_tokenizer()


def test_another_tokenizer_replaces_all_of_the_models_own_and_none_of_its_configs(folder, tmp_path):
    (folder / "chat_template.jinja").write_text("the model's")
    other = tmp_path / "other"
    other.mkdir()
    checkpoint = pin_checkpoint(str(folder))
    with pytest.raises(UserError, match=r"holds tokenizer\.json"):
        with_tokenizer(checkpoint, str(other))
    for name in ("tokenizer.json", "config.json"):
        (other / name).write_text("theirs")
    held = with_tokenizer(checkpoint, str(other)).files
    assert (held["tokenizer.json"], held["config.json"]) == (b"theirs", checkpoint.files["config.json"])
    assert "chat_template.jinja" not in held
