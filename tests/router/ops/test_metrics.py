import itertools
import re
from unittest import mock

import pytest

from baton.common import messages as m
from baton.router.backend import OverloadedError, Prompt
from baton.router.ops import metrics as metrics_module
from baton.router.ops.metrics import Metrics
from tests.router.ops.exposition import samples
from tests.router.ops.stories import EPOCH, Story

MODEL = 'a "model"\\with\nodd marks'
ROLES = ("prefill", "decode")


@pytest.fixture
def story():
    story, ticks = Story(), itertools.count()
    story.clock = lambda: next(ticks)
    story.metrics = story.cluster.observer = Metrics(story.cluster, MODEL, lambda: story.clock())
    story.scrape = lambda: samples(story.metrics.render().decode())
    return story


def test_the_gateways_gauges_follow_the_queue_and_the_fuller_role(story):
    story.arrive(0, prompts=[33, 33, 33])
    story.grant(1)
    story.up("decode-1")
    story.status("prefill-0", held=10, cached=90)
    story.status("decode-0", held=50)
    names = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
    assert [story.scrape()[f"vllm:{name}", MODEL] for name in names] == [2, 1, 0.25]
    story.status("prefill-0", held=100)
    assert story.scrape()["vllm:kv_cache_usage_perc", MODEL] == 1


def test_a_scrape_sends_nothing_to_a_pipeline(story):
    story.scrape()
    assert not story.flush(0).commands


def test_the_phases_add_up_to_the_time_to_first_token(story):
    story.arrive(0)
    story.read_prompt()
    story.token(5.25)
    story.token(7.25, "length")
    seen = story.scrape()
    phases = [seen["baton_first_token_phase_seconds_sum", phase] for phase in ("queue", "prefill", "transfer")]
    assert (phases, seen["baton_time_to_first_token_seconds_sum",]) == ([1, 3.5, 0.5], 5)
    assert [seen["baton_token_gap_seconds_bucket", edge] for edge in ("0.1", "0.25", "1.0", "+Inf")] == [0, 1, 1, 2]
    assert seen["baton_request_duration_seconds_sum",] == 7.25


def test_a_prompt_counts_once_and_every_choices_tokens_count(story):
    story.arrive(0, n=3)
    for choice in story.choices:
        story.choice = choice
        story.grant(1, start=16, remote=False)
        story.token(2)
        story.token(3, "stop")
    seen = story.scrape()
    assert [seen[f"baton_{kind}_tokens_total",] for kind in ("prompt", "cached_prompt", "generated")] == [33, 16, 6]
    assert seen["baton_requests_total", "stop"] == seen["baton_time_to_first_token_seconds_count",] == 1
    assert [seen[f"vllm:request_{kind}generation_tokens_sum", MODEL] for kind in ("", "max_num_")] == [6, 2]


def test_vllms_dashboard_finds_its_series(story):
    story.arrive(0)
    story.read_prompt()
    story.token(5.5)
    story.token(7, "length")
    seen = story.scrape()
    sums = {
        "e2e_request_latency_seconds": 7,
        "time_to_first_token_seconds": 5,
        "inter_token_latency_seconds": 2,
        "request_time_per_output_token_seconds": 1,
        "request_queue_time_seconds": 1,
        "request_prefill_time_seconds": 4,
        "request_decode_time_seconds": 2,
        "request_prompt_tokens": 33,
        "request_generation_tokens": 3,
        "request_max_num_generation_tokens": 3,
    }
    assert {name: seen[f"vllm:{name}_sum", MODEL] for name in sums} == sums
    totals = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
    assert [seen[f"vllm:{name}_total", MODEL] for name in totals] == [33, 3, 33, 0]
    assert seen["vllm:request_success_total", "length", MODEL] == 1


def test_requests_that_never_got_a_token_are_counted_by_outcome(story):
    story.arrive(0, "a")
    story.dispatcher.abort("a", None, None, EPOCH)
    story.arrive(0, "b", prompts=[3, 3])
    story.cluster.open = True
    with pytest.raises(OverloadedError):
        story.cluster.submit([Prompt("c", [7], m.Sampling(1), index) for index in range(7)], print)
    story.dispatcher.fail("b", m.Error("internal", "no"), EPOCH)
    story.flush(0)
    outcomes = ("aborted", "error", "refused", "stop")
    assert [story.scrape()["baton_requests_total", outcome] for outcome in outcomes] == [1, 2, 7, 0]


def test_counters_outlive_an_epoch_and_a_pipeline(story):
    story.arrive(0)
    story.grant(0)
    story.status("prefill-0", prompt_tokens_computed=16)
    story.down(1, "prefill-0")
    assert story.scrape()["baton_pipeline_up", "prefill-0", "prefill"] == 0
    del story.cluster.pipeline_infos["prefill-0"]
    seen = story.scrape()
    assert seen["baton_computed_prompt_tokens_total", "prefill-0"] == 16
    assert seen["baton_retries_total", "prefill-0"] == 1
    assert ("baton_pipeline_up", "prefill-0", "prefill") not in seen


def test_idle_time_never_falls_when_a_long_step_is_reported(story):
    idle = []
    for now, busy in ((10, 2), (20, 2), (21, 13), (30, 13)):
        story.clock = lambda now=now: now
        story.status("prefill-0", busy_seconds_1=busy)
        idle.append(story.scrape()["baton_stage_idle_seconds_total", "prefill-0", "1"])
    assert idle == [8, 18, 18, 18]
    assert story.scrape()["baton_stage_idle_seconds_total", "prefill-0", "0"] == 30


def test_a_costly_rendering_is_reused_but_the_gateways_gauges_are_not(story):
    story.clock = lambda: 100
    with mock.patch.object(metrics_module.time, "thread_time", side_effect=[0, 0.1]):
        story.scrape()
    story.status("decode-0", held=50)
    seen = story.scrape()
    assert (seen["vllm:kv_cache_usage_perc", MODEL], seen["baton_pool_blocks", "decode-0", "held"]) == (0.5, 0)
    story.clock = lambda: 102
    assert story.scrape()["baton_pool_blocks", "decode-0", "held"] == 50


def test_waiting_is_counted_by_cause_even_for_a_request_that_gave_up(story):
    story.arrive(0, "answered")
    story.wait(0, "decode-0", "prefill")
    story.grant(4, remote=False)
    story.token(5, "length")
    story.arrive(10, "gave up")
    story.wait(10, "decode-0", "decode_memory")
    story.abort(17)
    seen = story.scrape()
    assert [seen["baton_wait_seconds_total", cause] for cause in ("prefill", "decode_memory", "link")] == [4, 7, 0]


def test_a_request_that_decode_holds_back_for_prefill_is_prefills_backlog(story):
    def backlog():
        seen = story.scrape()
        return [[seen[f"baton_role_backlog_{unit}", role] for unit in ("requests", "tokens")] for role in ROLES]

    story.arrive(0, prompts=[33])
    story.wait(0, "decode-0", "prefill")
    assert backlog() == [[1, 33], [0, 0]]
    story.wait(1, "decode-0", "decode_memory")
    assert backlog() == [[0, 0], [1, 33]]
    story.abort(2)
    assert backlog() == [[0, 0], [0, 0]]


def test_a_roles_utilisation_is_recent_and_follows_each_pipelines_busiest_stage(story):
    def busy_at(now):
        story.clock = lambda: now
        return story.scrape()["baton_role_busy_ratio", "prefill"]

    story.up("prefill-1")
    busy_at(100)
    story.status("prefill-0", held=50, busy_seconds_0=2, busy_seconds_1=8)
    assert busy_at(110) == (0.8 + 0) / 2
    assert story.scrape()["baton_role_pool_usage_ratio", "prefill"] == 0.25
    assert 0 < busy_at(115) < 0.4
    assert busy_at(120) == 0
    story.status("prefill-1", busy_seconds_0=25)  # one long step
    assert busy_at(130) == (0 + 1) / 2


@pytest.mark.parametrize(("cause", "counted"), [("audit", 1), ("lost_step", 0)])
def test_only_a_real_mismatch_counts_as_a_failed_audit(story, cause, counted):
    story.up("decode-1")
    pipeline = story.cluster.live["decode-1"]
    story.cluster.take_report(pipeline, m.Report([m.Broken(cause, "the detail")], pipeline.status))
    assert story.scrape()["baton_audit_failures_total", "decode-1"] == counted


def test_each_series_says_how_to_combine_it_across_routers(story):
    text = Metrics(story.cluster, "tiny").render().decode()
    rules = dict(re.findall(r"(?m)^# HELP (\S+) .* Across routers: (sum|max)\.$", text))
    assert len(rules) == text.count("# HELP")
    own = (
        "baton_generated_tokens_total",
        "baton_retries_total",
        "baton_role_backlog_tokens",
        "vllm:num_requests_running",
    )
    shared = ("baton_preemptions_total", "baton_pool_blocks", "baton_role_busy_ratio", "vllm:kv_cache_usage_perc")
    assert ({rules[name] for name in own}, {rules[name] for name in shared}) == ({"sum"}, {"max"})
