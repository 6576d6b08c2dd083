import pickle
import random
import re
from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path

import pytest

from baton.common.checkpoints.config import read_config
from baton.common.errors import UserError
from baton.common.grammar.tiers import pool_bytes
from baton.common.options import Options
from baton.common.plan.flow import window_bytes
from baton.common.plan.limits import scheduler_limits
from baton.common.plan.memory import plan_pipeline, share_bytes
from baton.common.plan.resolve import resolve
from baton.common.plan.split import split_by_cost
from baton.deploy.command.cli import main
from tests.support.shapes import SHAPES, write_shape

GIB = 1 << 30


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return {name: write_shape(folder / name, name) for name in SHAPES}


@pytest.fixture
def plan(shapes):
    def make(shape, role="decode", share=64 * GIB, gpus=0, **flags):
        config = read_config(shapes[shape])
        return plan_pipeline(config, resolve(Options(**flags), config, gpus=gpus), role, share)

    return make


def test_shards_on_one_device_divide_its_fraction():
    assert share_bytes(24 * GIB, Options(mem_fraction_static=0.5), 3) == 4 * GIB


def test_every_plan_tiles_the_model_and_fills_a_gpu_without_passing_its_share(plan):
    rng = random.Random(0)
    for _ in range(100):
        role, pp, tp = rng.choice(["prefill", "decode"]), rng.randint(4, 80), rng.choice([1, 2, 4, 8, 16])
        share, page = rng.randrange(60 * GIB, 80 * GIB), rng.choice([1, 16, 100])
        made = plan("llama-3.1-70b", role, share, 9999, page_size=page, **{f"{role}_pp": pp, f"{role}_tp": tp})
        assert [(shard.stage, shard.rank) for shard in made.shards] == [divmod(index, tp) for index in range(pp * tp)]
        edges = [0] + [shard.layers[1] for shard in made.shards[::tp]]
        assert [shard.layers for shard in made.shards[::tp]] == list(pairwise(edges))
        assert edges == sorted({*edges, 80})
        held = [head for shard in made.shards[:tp] for head in range(*shard.heads)]
        assert held == sorted([*range(8)] * max(tp // 8, 1))
        for shard in made.shards:
            heads, layers = len(range(*shard.heads)), len(range(*shard.layers))
            assert shard.pool_bytes == made.tokens * layers * heads * 128 * 2 * 2
            assert shard.total_bytes <= share
            assert shard.margin_bytes <= 0.05 * share
        full = any(shard.total_bytes + shard.pages.page_bytes > share for shard in made.shards)
        assert full or made.tokens >= 1 << 22
    assert pickle.loads(pickle.dumps(made)) == made


@pytest.mark.parametrize(
    ("role", "pp", "counts"),
    [("prefill", 2, [15, 15]), ("prefill", 3, [10, 10, 10]), ("prefill", 4, [7, 7, 8, 8]), ("decode", 2, [19, 11])],
)
def test_layers_are_divided_by_cost(plan, role, pp, counts):
    """SmolLM2's LM head weighs as much as eight of its layers."""
    assert [len(range(*shard.layers)) for shard in plan("smollm2-135m", role, **{f"{role}_pp": pp}).shards] == counts


def test_unequal_layers_are_divided_so_that_no_other_cut_has_a_faster_slowest_stage():
    rng = random.Random(0)
    for _ in range(200):
        costs = [rng.choice([1, 2, 9, 30]) for _ in range(rng.randint(1, 9))]
        stages = rng.randint(1, len(costs))
        cuts = [list(pairwise((0, *inner, len(costs)))) for inner in combinations(range(1, len(costs)), stages - 1)]
        slowest = [max(sum(costs[start:end]) for start, end in cut) for cut in cuts]
        assert slowest[cuts.index(split_by_cost(costs, stages))] == min(slowest)


@pytest.mark.parametrize(("shape", "parameters"), [("smollm2-135m", 134_515_008), ("qwen2.5-7b", 7_615_616_512)])
def test_weights_weigh_what_the_published_models_do(plan, shape, parameters):
    [shard] = plan(shape, context_length=16, cpu_arithmetic="float32").shards
    assert shard.weight_bytes == pytest.approx(2 * parameters, rel=1e-3)


def test_a_cpu_pool_is_modest_but_holds_the_context_if_it_can(plan):
    assert plan("smollm2-135m").tokens == 65536
    assert plan("qwen2.5-7b", context_length=4096).shards[0].pool_bytes == pytest.approx(1.5 * GIB, rel=0.001)
    assert plan("qwen2.5-7b").tokens == 32768
    assert 256 < plan("qwen2.5-7b", share=17 * GIB, cpu_arithmetic="float32").tokens < 32768


def test_a_default_cpu_pool_leaves_half_of_the_spare_memory_to_other_programs(plan):
    plan, share = partial(plan, cpu_arithmetic="float32"), 18 * GIB + GIB // 2
    fixed = plan("qwen2.5-7b", share=share, context_length=4096, max_total_tokens=256).shards[0].total_bytes
    default = plan("qwen2.5-7b", share=share, context_length=4096)
    assert default.shards[0].total_bytes - fixed == pytest.approx((share - fixed) / 2, rel=0.01)
    assert plan("qwen2.5-7b", share=share).tokens == 32768 > default.tokens, "a whole context must still fit"


def test_a_pool_that_does_not_fit_is_refused_with_the_largest_that_does(plan):
    with pytest.raises(UserError, match=r"weights 197 MiB \+ worst step .* share of memory is 2.00 GiB") as refusal:
        plan("smollm2-135m", share=2 * GIB, max_total_tokens=10**6)
    largest = int(re.search(r"--max-total-tokens to (\d+)", str(refusal.value))[1])
    assert plan("smollm2-135m", share=2 * GIB, max_total_tokens=largest).tokens == largest
    with pytest.raises(UserError):
        plan("smollm2-135m", share=2 * GIB, max_total_tokens=largest + 16)


@pytest.mark.parametrize(
    ("share", "cure", "fraction_helps"), [(8, "--decode-pp", False), (18, "lower --chunked-prefill-size", True)]
)
def test_a_budget_too_small_names_the_flags_to_change(plan, share, cure, fraction_helps):
    with pytest.raises(UserError, match=f"--mem-fraction-static 0.9; .*{cure}") as refusal:
        plan("qwen2.5-7b", share=share * GIB, gpus=3)
    assert ("raise that fraction" in str(refusal.value)) == fraction_helps


def run_plan(folder, flags):
    with pytest.raises(SystemExit) as ending:
        main(["plan", str(folder), *flags.split()])
    return ending.value.code


def test_the_command_fails_with_arithmetic_that_adds_up(shapes):
    sentence = run_plan(shapes["qwen2.5-7b"], "--device-memory 16GiB")
    sizes = re.findall(r"([\d.]+) ([MG])iB", sentence)
    need, *terms, share = (float(number) / (1024 if unit == "M" else 1) for number, unit in sizes)
    assert (len(terms), share) == (6, 14.4)
    assert need == pytest.approx(sum(terms), abs=0.03)
    assert "\n" not in sentence and "--decode-pp" in sentence


@pytest.mark.parametrize(
    ("flags", "cure", "helps"),
    [
        ("--device-memory 24GiB --gpus 1 --prefill-pp 1", "--prefill-replicas 0", True),
        ("--device-memory 16GiB", "--prefill-replicas 0", False),
        ("--device-memory 24GiB --dtype float32", "--dtype bfloat16", True),
        ("--device-memory 16GiB", "--dtype bfloat16", False),
    ],
)
def test_a_refusal_offers_a_cure_only_where_it_helps(shapes, flags, cure, helps):
    assert (cure in run_plan(shapes["qwen2.5-7b"], flags)) == helps
    assert (run_plan(shapes["qwen2.5-7b"], f"{flags} {cure}") == 0) == helps


@pytest.mark.parametrize(("flags", "spare"), [({}, 4), ({"max_total_tokens": 4096}, 2)])
def test_attention_scratch_is_planned_for_the_pool_where_the_context_is_longer(plan, flags, spare):
    """Scratch for all 131,072 positions would take more than the 2 GiB that the pool may use in either case."""
    share = plan("llama-3.1-70b", share=200 * GIB, context_length=256, max_total_tokens=256).shards[0].total_bytes
    made = plan("llama-3.1-70b", share=share + spare * GIB, **flags)
    (short,) = plan("llama-3.1-70b", share=200 * GIB, context_length=made.tokens).shards
    assert made.tokens >= 4096
    assert made.shards[0].attention_bytes == short.attention_bytes
    assert made.shards[0].total_bytes <= made.share_bytes


@pytest.mark.parametrize(("gpus", "advised"), [(4, False), (8, True), (12, False)])
def test_a_second_prefill_stage_that_makes_shards_share_gpus_is_pointed_out(shapes, capsys, gpus, advised):
    assert run_plan(shapes["qwen2.5-7b"], f"--device-memory 80GiB --tp 4 --prefill-pp 2 --gpus {gpus}") == 0
    assert ("--prefill-pp 1" in capsys.readouterr().out) == advised


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--prefill-replicas 1", "--prefill-replicas 0"),
        ("--prefill-replicas 0 --max-total-tokens 2048", "raise --max-total-tokens"),
        ("--prefill-replicas 0", None),
    ],
)
def test_a_pool_smaller_than_the_context_is_announced_with_its_cure(shapes, capsys, flags, cure):
    assert run_plan(shapes["llama-2-13b-awq"], f"--device-memory 24GiB --gpus 1 {flags}") == 0
    printed = capsys.readouterr().out
    assert ("less than the context" in printed) == bool(cure)
    assert (cure or "decode pool") in printed.splitlines()[-1]


def test_a_cpu_plan_divides_the_cgroups_limit_among_all_shards(shapes, capsys, monkeypatch):
    monkeypatch.setattr("baton.common.plan.host.memory_bytes", lambda: 10 * GIB)
    assert run_plan(shapes["smollm2-135m"], "") == 0
    assert "3 shards on one host of 10.00 GiB: a share of 3.00 GiB each" in capsys.readouterr().out


def test_staging_follows_the_budgets_and_is_absent_when_nothing_is_sent(plan):
    (direct,), (through_host,) = (plan("qwen2.5-7b", gpus=3, kv_transport=way).shards for way in ("torch", "zmq"))
    assert direct.staging_bytes == (4 + 8 * 4 + 1) * 2048 // 16 * direct.pages.page_bytes
    assert through_host.staging_bytes + through_host.host_staging_bytes == direct.staging_bytes
    assert plan("qwen2.5-7b", gpus=1, prefill_replicas=0).shards[0].staging_bytes == 0


@pytest.mark.parametrize("prefills", [1, 2, 7, 40])
def test_ranks_that_share_a_gpu_plan_their_staging_there_and_a_window_for_every_other_rank(shapes, prefills):
    config = read_config(shapes["qwen2.5-7b"])
    flags = {"prefill_replicas": prefills, "prefill_pp": 1, "max_total_tokens": 4096}
    shared, through_host = (resolve(Options(**flags, kv_transport=way), config, gpus=1) for way in ("auto", "zmq"))
    (ours,), (theirs,) = (plan_pipeline(config, each, "prefill", 40 * GIB).shards for each in (shared, through_host))
    assert (shared.kv_transport, shared.links_fall_back) == ("ipc", True)
    assert ours.staging_bytes == theirs.staging_bytes + theirs.host_staging_bytes
    assert 0 < ours.runtime_bytes - theirs.runtime_bytes == prefills * window_bytes(shared) <= 256 << 20
    assert window_bytes(shared) % (2 << 20) == 0


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--device-memory 20GiB", "NCCL group: 2.14 GiB on each GPU, of 2.00 GiB left, so it is refused; start with"),
        ("--device-memory 20GiB --mem-fraction-static 0.89", "NCCL group: 2.14 GiB on each GPU, of 2.20 GiB left\n"),
        ("--device-memory 24GiB --device cpu", "left, so it is refused; lower --max-total-tokens"),
        ("--device-memory 64GiB --device cpu", "GiB left\n"),
    ],
)
def test_the_plan_shows_what_a_trainers_update_takes_and_whether_it_fits(shapes, capsys, flags, line):
    assert run_plan(shapes["qwen2.5-7b"], f"--prefill-replicas 0 {flags}") == 0
    printed = capsys.readouterr().out
    assert line in printed and re.search(r"in place: 1\d\.\d+ GiB of host memory for a second store", printed)


def test_grammar_workers_are_planned_once_and_never_on_a_gpu(plan):
    first, last = plan("smollm2-135m", gpus=0, decode_pp=2).shards
    assert (first.grammar_bytes, last.grammar_bytes, last.host_bytes) == (0, pool_bytes(49152), 0)
    assert last.total_bytes - replace(last, grammar_bytes=0).total_bytes == pool_bytes(49152)
    (shard,) = plan("smollm2-135m", gpus=1, prefill_replicas=0).shards
    assert (shard.grammar_bytes, shard.host_bytes) == (0, pool_bytes(49152) + shard.host_request_bytes)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("flags", [{"gpus": 1, "prefill_replicas": 0}, {"prefill_pp": 1}], ids=["colocated", "apart"])
def test_gemma_3_27b_holds_its_whole_context_on_one_card(plan, role, flags):
    made = plan("gemma-3-27b", role, 72 * GIB, **flags)
    assert made.tokens >= 131_072
    assert made.shards[0].total_bytes <= 72 * GIB
    full_block, sliding_block = (layers * 16 * 16 * 128 * 2 * 2 for layers in (10, 52))
    ideal = 4096 // 16 * full_block + 1024 // 16 * sliding_block
    assert 0.9 * made.shards[0].pool_bytes < (made.requests_that_fit(4096) + 1) * ideal


def test_max_total_tokens_is_the_longest_request_of_a_model_with_several_retentions(plan):
    made = plan("gemma-3-27b", "decode", 72 * GIB, max_total_tokens=50_000)
    assert made.tokens == 50_000
    assert made.paging.pages_for(50_000) == made.pages < made.paging.pages_for(50_001)


@pytest.mark.parametrize("gpus", [0, 3])
def test_a_model_with_only_snapshots_gets_a_pool_for_its_context_and_many_requests(tmp_path, gpus):
    config = read_config(write_shape(tmp_path, "smollm2-135m", model_type="lfm2", full_attn_idxs=[]))
    made = plan_pipeline(config, resolve(Options(), config, gpus=gpus), "decode", 8 * GIB)
    assert (made.tokens, made.requests_that_fit(4096)) == (8192, 256)


def test_the_loss_of_a_prefill_pipeline_costs_a_model_of_large_windows_a_bounded_part_of_its_prompt(tmp_path):
    config = read_config(write_shape(tmp_path, "llama-3.1-70b", model_type="mistral", sliding_window=4096))
    options = resolve(Options(prefill_tp=8, decode_tp=8), config, gpus=24)
    limits = scheduler_limits(config, options, plan_pipeline(config, options, "prefill", 72 * GIB))
    assert limits.tokens_between_points == 16384


def test_windows_that_cover_the_context_are_no_retention_of_their_own(plan):
    assert len(plan("gemma-3-27b", "decode", 72 * GIB, context_length=1024).paging.groups) == 1


def test_the_plans_in_the_manual_are_what_the_command_prints(shapes, capsys):
    manual = (Path(__file__).parents[3] / "docs/guides/memory.md").read_text()
    examples = re.findall(r"^\$ baton plan (\S+) (.*?)\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    assert len(examples) == 1
    for shape, flags, printed in examples:
        refusal = run_plan(shapes[shape], flags)
        assert (f"{refusal}\n" if refusal else capsys.readouterr().out) == printed


def test_the_deterministic_mode_plans_its_spans_and_the_copies_of_its_sums(plan):
    ordinary, deterministic = (
        plan("llama-3.1-70b", gpus=4, decode_tp=4, enable_deterministic_inference=flag).shards[0]
        for flag in (False, True)
    )
    assert deterministic.attention_bytes == 320 * 16 * 46 * (128 + 2) * 4  # 46 spans reach position 131,072
    assert deterministic.activation_bytes - ordinary.activation_bytes == (2048 + 256) * 2 * 8192 * 2


def test_the_tokens_of_a_full_batch_of_the_longest_prompts_are_in_the_plan(plan):
    shape = "smollm2-135m"
    flags = {"context_length": 8192, "max_total_tokens": 65_536}
    (shard,) = plan(shape, **flags).shards
    assert shard.total_bytes - replace(shard, request_bytes=0).total_bytes > 256 * 8192 * 4
    (shard,) = plan(shape, gpus=3, **flags).shards
    assert shard.request_bytes == 0
    assert shard.host_bytes - replace(shard, host_request_bytes=0).host_bytes > 256 * 8192 * 4


def test_a_large_model_that_starts_with_one_prefill_pipeline_has_staging_for_eight(plan):
    one, eight = (plan("qwen2.5-7b", gpus=20, prefill_replicas=count).shards[0] for count in (1, 8))
    assert one.staging_bytes == eight.staging_bytes > 8 * 4 * 2048 // 16 * one.pages.page_bytes


def test_default_staging_never_takes_the_room_of_the_longest_request(plan):
    for share in range(20 * GIB, 25 * GIB, GIB // 2):
        least = plan("qwen2.5-7b", share=share, gpus=3, kv_staging_chunks=8)
        assert plan("qwen2.5-7b", share=share, gpus=3).tokens >= min(least.tokens, 32_768)


def test_stages_are_even_in_bytes_where_even_times_would_leave_the_pool_short(tmp_path):
    """A token passes through as many weights in each layer, but the last 24 hold 16 times as many."""
    config = read_config(write_shape(tmp_path, "qwen3-30b-a3b-fp8", mlp_only_layers=list(range(24))))
    options = resolve(Options(), config, gpus=3)
    roomy, tight = (plan_pipeline(config, options, "prefill", share * GIB) for share in (64, 14))
    assert roomy.shards[0].layers == (0, 24)
    assert tight.shards[0].layers[1] > 30 and tight.tokens >= config.context_length
    assert tight.shards[0].total_bytes == pytest.approx(tight.shards[1].total_bytes, rel=0.1)
