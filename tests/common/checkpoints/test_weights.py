"""What a rank reads of a checkpoint, and what it holds meanwhile."""

import os
import random
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from baton.common.checkpoints import grid, progress
from baton.common.checkpoints import stored as stored_module
from baton.common.checkpoints.files import WEIGHTS, read_tensors
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.weights import FileReader, load_weights
from baton.common.errors import UserError
from baton.common.models.format import Part
from baton.common.models.shard import model_shard
from baton.kernels.cpu.memory import CHUNK
from baton.kernels.select import select_kernels
from benchmarks.loading import CONFIG, new_store, write_checkpoint
from tests.support.pipelines import CPU_KERNELS

SMALL = CONFIG | {"hidden_size": 256, "head_dim": 32, "num_hidden_layers": 2, "num_experts": 8, "vocab_size": 1024}


def reader_of(folder, **tensors):
    save_file(tensors, folder / WEIGHTS)
    return FileReader({name: each.with_digests() for name, each in read_tensors(folder).items()}, "float32")


def cpu_kernels(name):
    return select_kernels(name, torch.device("cpu"), torch.bfloat16, set(), threads=1, share=None, arithmetic="float32")


@pytest.fixture
def taken(monkeypatch):
    """The length of all that is taken from a file, whether by a read or from a mapping."""
    lengths, matches = [], stored_module._matches

    def count_and_check(digests, number, content):
        lengths.append(content.nbytes)
        return matches(digests, number, content)

    monkeypatch.setattr(stored_module, "_matches", count_and_check)
    return lengths


@pytest.mark.parametrize("shape", [(300, 64), (77, 96), (1000, 7), (3, 2048), (5, 3)])
def test_any_rectangle_of_a_matrix_reads_as_it_is_stored(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(grid, "DIGEST_SPAN", 2000)
    matrix, rng = torch.randn(shape).bfloat16(), random.Random(0)
    reader = reader_of(tmp_path, a=torch.zeros(3, dtype=torch.uint8), matrix=matrix)
    for _ in range(40):
        rows, columns = (rng.choice([(0, size), sorted(rng.sample(range(size + 1), 2))]) for size in shape)
        expected = matrix[slice(*rows), slice(*columns)]
        target = torch.empty(expected.shape, dtype=rng.choice([torch.bfloat16, torch.float32]))
        reader.fill(target, "matrix", rows[0], columns[0])
        assert torch.equal(target, expected.to(target.dtype))


@pytest.mark.parametrize("damage", ["a flipped bit", "a truncation"])
def test_columns_that_have_changed_on_disk_are_never_loaded(tmp_path, damage):
    reader = reader_of(tmp_path, matrix=torch.ones(64, 256))
    size = (tmp_path / WEIGHTS).stat().st_size
    with (tmp_path / WEIGHTS).open("r+b") as file:
        if damage == "a truncation":
            file.truncate(size - 1)
        else:
            os.pwrite(file.fileno(), b"\x3e", size - 1)
    with pytest.raises(UserError, match="differs from the file that the router read"):
        reader.fill(torch.empty(64, 32), "matrix", 0, 224)


@pytest.mark.parametrize(("tp", "whole_experts"), [(2, False), (8, False), (8, True)])
def test_a_rank_reads_only_what_it_holds(tmp_path, taken, tp, whole_experts):
    write_checkpoint(tmp_path, SMALL)
    checkpoint, kernels = pin_checkpoint(str(tmp_path)), cpu_kernels("reference")
    shard = model_shard(checkpoint.config, (1, 2), 16, tp, tp - 1, whole_experts=whole_experts)
    held = sum(parameter.nbytes("bfloat16") for parameter in shard.parameters.values())
    before = psutil.Process().io_counters().read_chars
    load_weights(shard, checkpoint.tensors, kernels, "bfloat16")
    assert sum(taken) == pytest.approx(held, rel=0.01)
    assert psutil.Process().io_counters().read_chars - before < 1.05 * held


def test_a_rank_reads_only_its_own_scales(tmp_path, taken):
    scales = torch.rand(512, 256)
    reader = reader_of(tmp_path, **{"m.scale": scales})
    for outputs, inputs in [((384, 512), (0, 4096)), ((0, 512), (1024, 2048))]:
        taken.clear()
        read = reader.block_scales([Part("m", (512, 4096), outputs, inputs)], "scale", (1, 16))
        assert torch.equal(read, scales[slice(*outputs), inputs[0] // 16 : inputs[1] // 16].T)
        assert sum(taken) == scales.nbytes // 4


def test_the_check_logs_its_progress_and_a_load_counts_every_parameter_once(tmp_path, monkeypatch, caplog):
    for name in ("PERIOD_SECONDS", "LEAST_BYTES", "_SLOWDOWN"):
        monkeypatch.setattr(progress, name, 0)
    write_checkpoint(tmp_path, SMALL)
    with caplog.at_level("INFO", "baton"):
        checkpoint = pin_checkpoint(str(tmp_path))
    assert caplog.messages[-1].startswith(f"Checking {tmp_path}: ") and "(9" in caplog.messages[-1]
    shard = model_shard(checkpoint.config, (0, 1))
    with new_store() as store:
        for path in (None, store, store):
            counted = []
            load_weights(shard, checkpoint.tensors, cpu_kernels("reference"), "bfloat16", path, counted.append)
            assert counted == list(shard.parameters.values())


@pytest.mark.slow
@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_a_layer_of_experts_is_never_held_twice_on_its_way_into_the_store(tmp_path, kernels):
    def resident(key):
        return int(Path("/proc/self/status").read_text().partition(key)[2].split()[0]) << 10

    write_checkpoint(tmp_path, CONFIG | {"num_hidden_layers": 1, "vocab_size": 1024, "num_attention_heads": 8})
    checkpoint, kernels = pin_checkpoint(str(tmp_path)), cpu_kernels(kernels)
    shard = model_shard(checkpoint.config, (0, 1))
    held = sum(parameter.nbytes("bfloat16") for parameter in shard.parameters.values())
    largest = max(matrix.nbytes("bfloat16") for matrix in shard.matrices())
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident("VmRSS:")
    with new_store() as store:
        load_weights(shard, checkpoint.tensors, kernels, "bfloat16", store)
    assert 0.9 * held < resident("VmHWM:") - before < held + 2 * largest + CHUNK < 1.3 * held
