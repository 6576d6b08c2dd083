import shutil

import pytest
import torch

from baton.common import release
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.tiers import key
from baton.common.tiers.key import CacheKey, describe_platform
from baton.kernels.arithmetic import native_is_built
from benchmarks.harness.checkpoints import write_checkpoint
from benchmarks.harness.families import WRITERS

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def checkpoint(tiny_model):
    return pin_checkpoint(str(tiny_model))


def key_of(checkpoint, platform="native", **flags):
    options = resolve(Options(**{"kernels": "native"} | flags), checkpoint.config, gpus=0)
    paging = plan_pipeline(checkpoint.config, options, "decode", 1 << 40).paging
    return CacheKey(options, paging, lambda: checkpoint.fingerprint(options), platform)


def test_every_setting_that_can_change_a_bit_has_a_key_of_its_own(checkpoint, tiny_model, tmp_path):
    settings = [
        {},
        {"dtype": "float16"},
        {"kv_cache_dtype": "fp8"},
        {"cpu_arithmetic": "float32"},
        {"kernels": "reference"},
        {"page_size": 8},
        {"enable_deterministic_inference": True},
        {"prefill_tp": 2},
        {"decode_tp": 2},
        {"decode_tp": 2, "prefill_replicas": 0},
        {"prefill_tp": 2, "decode_tp": 2},
        {"prefill_tp": 2, "decode_tp": 2, "enable_expert_parallel": True},
        {"platform": "native on another processor"},
    ]
    keys = [key_of(checkpoint, **flags)() for flags in settings]
    keys.append(key_of(pin_checkpoint(str(write_checkpoint(tmp_path, seed=1))))())
    keys.append(key_of(pin_checkpoint(str(tiny_model), draft=str(tmp_path)))())
    keys.append(key_of(pin_checkpoint(str(tiny_model), quantization="int8"), quantization="int8")())
    assert len(set(keys)) == len(keys)


def test_layouts_sizes_and_the_models_path_leave_the_key_alone(checkpoint, tiny_model, tmp_path):
    layout = {"prefill_pp": 3, "decode_pp": 2, "decode_replicas": 2, "kv_transport": "torch"}
    sizes = {"chunked_prefill_size": 48, "max_total_tokens": 999, "context_length": 512, "max_running_requests": 3}
    folder = {"kv_cache_dir": tmp_path, "kv_cache_dir_size": 1}
    others = [layout, sizes, folder, {"prefill_replicas": 0}, {"speculative_algorithm": "none"}]
    assert {key_of(checkpoint, **flags)() for flags in others} == {key_of(checkpoint)()}
    copy = pin_checkpoint(str(shutil.copytree(tiny_model, tmp_path / "copy")))
    assert key_of(copy)() == key_of(checkpoint)()


@pytest.mark.parametrize(
    ("family", "flags"), [("lfm2", {"speculative_num_draft_tokens": 3}), ("gemma3", {"context_length": 20})]
)
def test_a_setting_that_changes_the_groups_changes_the_key(tmp_path, family, flags):
    checkpoint = pin_checkpoint(str(WRITERS[family](tmp_path)))
    assert key_of(checkpoint, **flags)() != key_of(checkpoint)()


def test_the_options_that_the_key_leaves_out_exist():
    assert ResolvedOptions.model_fields.keys() >= key._HARMLESS


@pytest.mark.parametrize(
    "source", ["kernels/cpu/src/ops.h", "kernels/cuda/attention.py", "common/models/rope_table.py"]
)
def test_any_change_to_the_code_changes_the_key(checkpoint, tmp_path, monkeypatch, source):
    copy = tmp_path / source
    copy.parent.mkdir(parents=True)
    shutil.copy(release.PACKAGE / source, copy)
    monkeypatch.setattr(release, "PACKAGE", tmp_path)
    monkeypatch.setattr(key, "release", release.release.__wrapped__)
    before = key_of(checkpoint)()
    copy.write_text(copy.read_text() + "\n")
    assert key_of(checkpoint)() != before


def test_mixed_hardware_shares_no_key_with_either_kind(checkpoint):
    first, second = key_of(checkpoint, "avx2"), key_of(checkpoint, "avx512")
    alone = first(), second()
    for each in (first, second):
        each.add_platforms(["avx2", "avx512"])
    assert first() == second() not in alone


def test_the_platform_tells_kernel_sets_cards_and_instruction_sets_apart(monkeypatch):
    platforms = [describe_platform("reference", CPU)]
    for card in ("A100", "H100"):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _, card=card: card)
        platforms.append(describe_platform("reference", torch.device("cuda")))
    for isa in ("avx2", "avx512") if native_is_built() else ():
        monkeypatch.setattr("baton.kernels.cpu._native.isas", lambda isa=isa: {isa: 1})
        platforms.append(describe_platform("native", CPU))
    assert len(set(platforms)) == len(platforms)
