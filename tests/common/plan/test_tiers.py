import pytest

from baton.common.checkpoints.config import read_config
from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.plan.tiers import FOLDER_PROCESS_BYTES, host_pages
from baton.deploy.command.cli import main
from tests.support.shapes import write_shape

GIB = 1 << 30


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return write_shape(tmp_path_factory.mktemp("shape") / "model", "llama-3.1-70b")


def plan(shape, share=80 * GIB, gpus=64, **flags):
    config = read_config(shape)
    options = resolve(Options(decode_pp=2, decode_tp=2, **flags), config, gpus=gpus)
    return plan_pipeline(config, options, "decode", share)


def kept_bytes(made):
    return [host_pages(made.tiers) * shard.pages.page_bytes for shard in made.shards]


def test_each_flag_means_what_it_means_to_its_own_server(shape):
    assert sum(kept_bytes(plan(shape, kv_offloading_size=40))) == pytest.approx(40 * GIB, rel=1e-3)
    for_each_rank = plan(shape, enable_hierarchical_cache=True, hicache_size=10)
    assert max(kept_bytes(for_each_rank)) == pytest.approx(1e10, rel=1e-3)
    for flags, ratio in (({}, 2), ({"hicache_ratio": 3}, 3)):
        made = plan(shape, enable_hierarchical_cache=True, **flags)
        assert host_pages(made.tiers) == ratio * made.pages
    assert not plan(shape, hicache_size=10).tiers
    assert not plan(shape, kv_offloading_size=40, disable_radix_cache=True).tiers
    with pytest.raises(UserError, match="give one"):
        plan(shape, kv_offloading_size=1, enable_hierarchical_cache=True)


def test_the_tier_is_beside_a_gpus_share_and_within_a_cpus(shape):
    made = plan(shape, kv_offloading_size=400)
    assert sum(each.host_bytes for each in made.shards) > 400 * GIB
    assert all(each.total_bytes <= 80 * GIB for each in made.shards)
    without, with_it = (plan(shape, 200 * GIB, 0, kv_offloading_size=size).shards[0] for size in (None, 40))
    assert with_it.total_bytes > without.total_bytes + 9.9 * GIB
    with pytest.raises(UserError, match=r"cache tiers 2\d\d.*lower --kv-offloading-size"):
        plan(shape, 200 * GIB, 0, kv_offloading_size=1000)


def test_the_printed_plan_shows_the_tier(shape, capsys):
    with pytest.raises(SystemExit):
        main(["plan", str(shape), "--device-memory", "80GiB", "--tp-size", "4", "--kv-offloading-size", "64"])
    printed = capsys.readouterr().out
    assert "cache tiers" in printed and "decode host tier: 64.00 GiB for each pipeline" in printed


def test_the_folders_processes_are_in_the_plan(shape):
    without, with_it = (plan(shape, kv_cache_dir=path) for path in (None, "/kv"))
    assert [tier.name for tier in with_it.tiers] == ["folder"]
    assert with_it.shards[0].host_bytes > without.shards[0].host_bytes + 2 * FOLDER_PROCESS_BYTES
