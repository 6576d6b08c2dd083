"""The host's one copy of the weights."""

import gc
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from baton.common.checkpoints import store as module
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.store import load_through_store
from baton.common.checkpoints.weights import load_weights
from baton.common.errors import UserError
from baton.common.models.shard import model_shard
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from baton.common.plan.sharing import all_shards, stored_bytes, uses_store
from baton.common.plan.split import split_layers
from baton.kernels.cpu.memory import HUGE_PAGE, Arena
from baton.kernels.select import select_kernels
from benchmarks.harness.checkpoints import write_checkpoint
from tests.support.pipelines import CPU_KERNELS, new_store

CPU = torch.device("cpu")


@pytest.fixture
def store():
    with new_store() as path:
        yield path


def load(store, **makers):
    return load_through_store(store, makers, CPU)


def never():
    raise AssertionError("a stored weight was made again")


def kernels_for(name, config, arithmetic="float32"):
    return select_kernels(name, CPU, torch.float32, {config.head_size}, threads=1, share=None, arithmetic=arithmetic)


def mapping_of(tensor):
    """Its line of /proc/self/maps, as permissions and name."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = line.split()
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= tensor.data_ptr() < end:
            return permissions, " ".join(name)
    return None


def test_any_structure_of_tensors_comes_back_on_shared_pages_that_no_stage_can_write(store):
    matrix = torch.arange(3 * HUGE_PAGE // 4, dtype=torch.float32).view(96, -1)
    given = {"whole": matrix, "turned": matrix.T, "gaps": matrix[::2, 5:9], "narrow": matrix[0, :7].bfloat16()}
    load(store, other=lambda: torch.ones(3), weight=lambda: (given, "label"))
    ((found, label),) = load(store, weight=never)
    assert label == "label"
    assert found["turned"].stride() == matrix.T.stride()
    for name, tensor in given.items():
        assert torch.equal(found[name], tensor)
        assert found[name].data_ptr() % 64 == 0
        assert mapping_of(found[name]) == ("r--s", "/memfd:weights (deleted)")


def test_stages_that_start_together_divide_the_work_and_make_each_weight_once(store):
    both_at_work, made = threading.Barrier(2, timeout=60), []

    def maker(number):
        def make():
            made.append(number)
            both_at_work.wait()
            return torch.full((5,), number)

        return make

    with ThreadPoolExecutor(2) as stages:
        loads = [stages.submit(load, store, first=maker(1), second=maker(2)) for _ in range(2)]
        assert [[int(weight[0]) for weight in each.result()] for each in loads] == [[1, 2], [1, 2]]
    assert sorted(made) == [1, 2]


def test_a_record_that_was_cut_short_is_made_again(store, monkeypatch):
    load(store, first=lambda: torch.ones(3))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "make_resident", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        load(store, second=lambda: [torch.zeros(1000)] * 20)
    third, second, first = load(store, third=lambda: torch.tensor([3]), second=lambda: torch.tensor([2]), first=never)
    assert (first.tolist(), second.tolist(), third.tolist()) == ([1, 1, 1], [2], [3])


def test_a_store_that_cannot_grow_names_the_cause(store):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (HUGE_PAGE, before[1]))
    try:
        with pytest.raises(UserError, match="shared memory: File too large"):
            load(store, weight=lambda: torch.ones(HUGE_PAGE))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_an_arena_keeps_no_memory_once_its_weights_have_moved():
    arena = Arena()
    first, second = arena.take(100), arena.take(100)
    assert second.data_ptr() == first.data_ptr() + 128
    first.fill_(1)
    del first, second
    gc.collect()
    assert not arena.take(100).any() and arena._used == 128


@pytest.mark.parametrize("name", CPU_KERNELS)
def test_any_split_of_a_stored_model_loads_without_its_files_and_adds_nothing(store, tiny_model, tmp_path, name):
    checkpoint = pin_checkpoint(str(shutil.copytree(tiny_model, tmp_path / "model")))
    config, kernels = checkpoint.config, kernels_for(name, checkpoint.config)

    def load_layers(*layers):
        return load_weights(model_shard(config, layers), checkpoint.tensors, kernels, "float32", store)

    first = load_layers(0, 1)
    load_layers(1, config.layers)
    stored = store.read_bytes()
    shutil.rmtree(tmp_path / "model")
    whole = load_layers(0, config.layers)
    assert store.read_bytes() == stored
    tokens = torch.arange(5)
    assert torch.equal(kernels.embed(whole.embedding, tokens), kernels.embed(first.embedding, tokens))


def test_two_models_of_one_shape_do_not_share_weights(store, tmp_path):
    rows = []
    for seed in (1, 2):
        checkpoint = pin_checkpoint(str(write_checkpoint(tmp_path / str(seed), seed=seed)))
        kernels = kernels_for("reference", checkpoint.config)
        weights = load_weights(model_shard(checkpoint.config, (0, 1)), checkpoint.tensors, kernels, "float32", store)
        rows.append(kernels.embed(weights.embedding, torch.arange(5)))
    assert not torch.equal(*rows)


@pytest.mark.parametrize("layout", [{"prefill_pp": 3, "decode_pp": 2}, {"prefill_pp": 1, "decode_tp": 2}])
@pytest.mark.parametrize("name", CPU_KERNELS)
def test_the_plan_counts_what_the_store_holds(store, tiny_model, name, layout):
    checkpoint = pin_checkpoint(str(tiny_model))
    config = checkpoint.config
    options = resolve(Options(kernels=name, **layout), config, gpus=0)
    kernels = kernels_for(name, config, options.arithmetic)
    for role, index in all_shards(options):
        stage, rank = divmod(index, options.tp(role))
        layers = split_layers(config, options, role)[stage]
        shard = model_shard(config, layers, options.context_length, options.tp(role), rank)
        load_weights(shard, checkpoint.tensors, kernels, options.dtype, store)
    with store.open("rb") as file:
        held = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
    assert stored_bytes(config, options, all_shards(options)) == pytest.approx(held, rel=0.03)


def test_beside_a_gpu_only_a_host_with_memory_to_spare_keeps_a_copy(tiny_model):
    config = pin_checkpoint(str(tiny_model)).config
    on_cpu, on_gpu = (resolve(Options(), config, gpus=gpus) for gpus in (0, 2))
    size = stored_bytes(config, on_gpu, all_shards(on_gpu))
    assert uses_store(config, on_cpu, size)
    assert uses_store(config, on_gpu, 4 * size) and not uses_store(config, on_gpu, 3 * size)
