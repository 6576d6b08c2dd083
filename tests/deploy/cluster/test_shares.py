"""A host's memory and cores, while a rollout has two versions on it."""

from types import SimpleNamespace as Fake

import pytest

from baton.common.checkpoints.config import read_config
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from baton.common.runtime.actor import Host
from baton.deploy.cluster.shares import NoRoomError, Shares
from tests.support.shapes import write_shape

GIB = 1 << 30


@pytest.fixture
def shares(tmp_path):
    """For 14.2 GiB of weights."""
    config = read_config(write_shape(tmp_path, "qwen2.5-7b"))
    options = Options(prefill_pp=1, kernels="reference", max_total_tokens=1024, mem_fraction_static=1)
    return Shares(config, resolve(options, config, gpus=0), tmp_path)


def group(name, version, memory=24 * GIB):
    return Fake(role=name.partition("-")[0], pipeline=name, version=version, hosts=[Host("a", 1, 48, "a", memory)])


def test_pipelines_of_one_version_need_its_weights_once_and_a_kept_version_counts_until_it_is_dropped(shares):
    old = [group(name, "old") for name in ("prefill-0", "decode-0", "decode-1")]
    for each in old:
        shares.plan(each, old)
    new = group("decode-0", "new")
    with pytest.raises(NoRoomError, match="would need"):
        shares.plan(new, [new])
    shares.keep_only({"new"})
    assert shares.plan(new, [new]).tokens == 1024


def test_the_host_tiers_of_all_the_gpus_of_a_host_must_fit_its_memory(tmp_path):
    config = read_config(write_shape(tmp_path, "qwen2.5-7b"))
    shares = Shares(config, resolve(Options(kv_offloading_size=40), config, gpus=8), tmp_path)
    groups = [group(f"decode-{number}", "only") for number in range(3)]
    for number, each in enumerate(groups):
        each.hosts = [Host("a", 1, 48, f"gpu {number}", 80 * GIB, memory_bytes=128 * GIB)]
    shares.plan(groups[1], groups[:2])
    with pytest.raises(NoRoomError, match="of host memory; lower --kv-offloading-size"):
        shares.plan(groups[2], groups)


def test_an_update_in_place_needs_room_for_a_second_store_beside_what_a_trainer_has_sent(shares):
    small, large = group("decode-0", "old"), group("decode-0", "old", 64 * GIB)
    shares.plan(small, [small])
    with pytest.raises(NoRoomError, match="With a second copy of the weights"):
        shares.room_for_update([small])
    room = shares.room_for_update([large])
    shares.received["old"] = 14 * GIB
    assert shares.room_for_update([large]) == room - 14 * GIB > 0


def on_a_gpu(tmp_path, host_memory=128 * GIB, **flags):
    config = read_config(write_shape(tmp_path, "qwen2.5-7b"))
    shares, decode = Shares(config, resolve(Options(**flags), config, gpus=1), tmp_path), group("decode-0", "old")
    decode.hosts = [Host("a", 1, 48, "gpu", 40 * GIB, memory_bytes=host_memory)]
    shares.plan(decode, [decode])
    return shares, [decode]


def test_beside_gpus_a_second_store_must_fit_what_the_host_tier_leaves(tmp_path):
    shares, groups = on_a_gpu(tmp_path, kv_offloading_size=90)
    assert 0 < shares.room_for_update(groups) < 10 * GIB
    shares, groups = on_a_gpu(tmp_path, kv_offloading_size=105)
    with pytest.raises(NoRoomError, match=r"second copy of the weights.* lower --kv-offloading-size"):
        shares.room_for_update(groups)


@pytest.mark.parametrize(("receivers", "tensor_gib"), [(3, 1), (1, 3)])
def test_nccl_receivers_must_fit_what_the_stages_leave_of_a_gpu_and_the_cure_works(tmp_path, receivers, tensor_gib):
    shares, groups = on_a_gpu(tmp_path)
    shares.check_nccl_receivers(groups, {"gpu": 2}, GIB)
    with pytest.raises(NoRoomError, match="start with --mem-fraction-static") as refusal:
        shares.check_nccl_receivers(groups, {"gpu": receivers}, tensor_gib * GIB)
    shares, groups = on_a_gpu(tmp_path, mem_fraction_static=float(str(refusal.value).split()[-1].rstrip(".")))
    shares.check_nccl_receivers(groups, {"gpu": receivers}, tensor_gib * GIB)


def test_a_new_version_gets_the_threads_that_it_will_have_when_the_old_has_gone(shares):
    old = [group(name, "old") for name in ("prefill-0", "decode-0", "decode-1")]
    new = [group(name, "new") for name in ("prefill-1", "decode-2", "decode-3")]
    for starting, beside in ((old[0], old), (new[0], old + new), (new[1], [*old[:2], new[1]]), (new[2], new)):
        assert [cores.threads for cores in shares.cores(starting, beside)] == [16]


@pytest.mark.parametrize(("built", "head_size", "threads"), [(True, 64, 6), (False, 64, 2), (True, 72, 2)])
def test_where_the_native_kernels_cannot_run_the_stages_divide_the_cores(
    tmp_path, monkeypatch, built, head_size, threads
):
    """The native ones take turns on all the cores. The reference cannot, so its threads would fight for them."""
    monkeypatch.setattr("baton.common.plan.resolve.native_is_built", lambda: built)
    config = read_config(write_shape(tmp_path, "smollm2-135m", head_dim=head_size))
    shares = Shares(config, resolve(Options(), config, gpus=0), tmp_path)
    groups = [group(name, "only") for name in ("prefill-0", "decode-0")]
    groups[0].hosts, groups[1].hosts = ([Host("a", 1, 6, "a", GIB)] * stages for stages in (2, 1))
    assert [cores.threads for each in groups for cores in shares.cores(each, groups)] == [threads] * 3


def test_the_first_prefill_pipeline_of_a_colocated_server_brings_decodes_staging_into_the_plan(tmp_path):
    config = read_config(write_shape(tmp_path, "qwen2.5-7b"))
    flags = {"prefill_pp": 1, "kernels": "reference", "max_total_tokens": 1024, "mem_fraction_static": 1}

    def plan(prefill_replicas, decode_memory):
        options = resolve(Options(**flags, prefill_replicas=prefill_replicas), config, gpus=0)
        shares, decode, prefill = (
            Shares(config, options, tmp_path),
            group("decode-0", "v", decode_memory),
            group("prefill-0", "v"),
        )
        prefill.hosts = [Host("b", 1, 48, "b", 24 * GIB)]
        (alone,) = shares.plan(decode, [decode]).shards
        shares.plan(prefill, [decode, prefill])
        return alone, shares.plans["decode"].shards[0]

    alone, with_prefill = plan(0, 24 * GIB)
    assert alone.staging_bytes < with_prefill.staging_bytes == plan(1, 24 * GIB)[1].staging_bytes
    with pytest.raises(NoRoomError, match=r"the stages on a would need .* smaller --max-total-tokens"):
        plan(0, with_prefill.total_bytes - (1 << 20))
