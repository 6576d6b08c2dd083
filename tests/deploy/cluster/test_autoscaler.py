"""The autoscaler against a cluster of a few formulas, whose pipelines take five minutes to start."""

import itertools
import math
import random
from collections import Counter

import pytest
from pydantic import ValidationError

from baton.common.options import Options
from baton.common.plan.layout import choose_layout
from baton.deploy.cluster.autoscaler import Autoscaler
from baton.deploy.cluster.demand import Sample
from baton.deploy.command.cli import parse_serve_args
from baton.deploy.config import Config
from baton.router.load import Traffic, Usage

LIMITS = {"ttft": 10, "tpot": 0.05}
ELASTIC = {**LIMITS, "max_prefill_replicas": 64, "max_decode_replicas": 64}
TOKEN_SECONDS, STEP_SECONDS, STREAM_SECONDS = 1e-4, 0.01, 0.001
START_SECONDS, HOUR = 300, 3600


class Cluster:
    def __init__(self, seed=0, **flags):
        options = Options(**flags)
        self.autoscaler, self.rng = Autoscaler(options), random.Random(seed)
        self.history = [{role: options.replicas(role) for role in ("prefill", "decode")}]
        self.decisions, self.unread, self.tpot = [], 0, 0

    @property
    def wanted(self):
        return self.history[-1]

    def ready(self, role):
        return min(each[role] for each in self.history[-round(START_SECONDS / self.autoscaler.interval) :])

    def run(self, seconds, rate, prompt=4000, answer=300):
        interval = self.autoscaler.interval
        for _ in range(round(seconds / interval)):
            count = max(round(self.rng.gauss(rate * interval, math.sqrt(rate * interval))), 0)
            prompts = Counter(self.rng.choices((prompt // 4, prompt, 4 * prompt), (4, 4, 1), k=count))
            self.unread += sum(prompts.elements())
            read = min(self.unread, (self.ready("prefill") or self.ready("decode")) * interval / TOKEN_SECONDS)
            self.unread -= read
            decodes, gaps = self.ready("decode"), count * answer
            self.tpot = STEP_SECONDS / max(1 - gaps * STREAM_SECONDS / interval / decodes, 0.01)
            traffic = Traffic(prompts, gaps, gaps * self.tpot, unread_tokens=self.unread)
            sample = Sample(interval, decodes, traffic, Usage(read * TOKEN_SECONDS, read, 0, 0, STEP_SECONDS))
            self.history.append(self.wanted)
            if decision := self.autoscaler.decide(sample, self.wanted, len(self.history) * interval):
                self.decisions.append(decision)
                self.history[-1] = {"prefill": decision.prefill, "decode": decision.decode}
        return self

    def reversals(self):
        turns = 0
        for role in self.wanted:
            counts = [count for count, _ in itertools.groupby(each[role] for each in self.history)]
            turns = max(turns, sum((a < b) != (b < c) for a, b, c in zip(counts, counts[1:], counts[2:], strict=False)))
        return turns


@pytest.mark.parametrize(("rate", "first"), [(0.5, 40), (3, 1), (7, 40), (20, 1)])
def test_a_steady_load_gets_enough_pipelines_and_few_more_and_then_no_change(rate, first):
    cluster = Cluster(**ELASTIC, prefill_replicas=first, decode_replicas=first).run(HOUR, rate)
    cluster.history = cluster.history[-60:]
    cluster.run(HOUR, rate)
    assert cluster.reversals() <= 1
    for role, busy in ("prefill", rate * 4000 * TOKEN_SECONDS), ("decode", rate * 300 * STREAM_SECONDS / 0.8):
        assert busy < cluster.wanted[role] <= 1.6 * busy + 1


def test_a_step_in_the_load_is_met_within_two_minutes_and_the_slow_start_causes_no_overshoot():
    cluster = Cluster(**ELASTIC, prefill_replicas=2, decode_replicas=2).run(HOUR, 3).run(120, 20)
    assert cluster.wanted["prefill"] > 20 * 4000 * TOKEN_SECONDS
    cluster.run(2 * HOUR, 20)
    assert all(max(each[role] for each in cluster.history) <= count + 2 for role, count in cluster.wanted.items())
    assert cluster.unread == 0 and cluster.tpot < LIMITS["tpot"]
    assert "prefill from 2 to" in next(each.reason for each in cluster.decisions if "prefill" in each.reason)


def test_a_pipeline_that_is_added_for_the_limit_and_not_for_the_work_names_the_limit():
    decision = Cluster(**ELASTIC | {"ttft": 0.5}).run(HOUR, 1).decisions[0]
    assert decision.prefill > 1 and "--ttft" in decision.reason


def test_bursts_that_come_again_within_the_delay_keep_their_pipelines():
    cluster = Cluster(**ELASTIC)
    for _ in range(8):
        cluster.run(180, 15).run(420, 2)
    assert cluster.reversals() == 0
    assert cluster.run(1500, 0).wanted == {"prefill": 1, "decode": 1}


def test_the_bounds_hold_and_a_role_without_one_does_not_grow():
    cluster = Cluster(**LIMITS, max_decode_replicas=4, min_decode_replicas=2, decode_replicas=3)
    assert cluster.run(HOUR, 50).wanted == {"prefill": 1, "decode": 4}
    assert cluster.run(HOUR, 0).wanted == {"prefill": 1, "decode": 2}


def test_a_colocated_cluster_grows_for_its_prompts_and_stays_colocated():
    cluster = Cluster(**LIMITS, prefill_replicas=0, max_decode_replicas=64).run(HOUR, 10, answer=1)
    assert cluster.wanted["prefill"] == 0 and 4 < cluster.wanted["decode"] < 8


@pytest.mark.parametrize("rate", [10, 40], ids=["enough devices", "too few"])
def test_fixed_devices_follow_the_work_from_one_role_to_the_other(rate):
    cluster = Cluster(**LIMITS, fixed_devices=True, prefill_pp=2, prefill_replicas=4, decode_replicas=8)
    assert cluster.run(HOUR, rate, prompt=4800, answer=50).wanted["prefill"] >= 6
    assert cluster.run(HOUR, rate, prompt=500, answer=800).wanted["decode"] >= 10
    assert cluster.reversals() == 1
    assert all(15 <= 2 * each["prefill"] + each["decode"] <= 16 for each in cluster.history)


def test_no_fixed_device_stays_idle_while_a_role_that_could_use_it_is_short():
    cluster = Cluster(**LIMITS, fixed_devices=True, prefill_pp=4, prefill_replicas=3, decode_replicas=4)
    cluster.history = [{"prefill": 3, "decode": 1}]
    assert cluster.run(HOUR, 20, prompt=40000, answer=300).wanted == {"prefill": 3, "decode": 4}


def test_pipelines_that_an_operator_adds_stay_for_the_delay():
    cluster = Cluster(**ELASTIC).run(HOUR, 0)
    cluster.history.append({"prefill": 1, "decode": 5})
    assert cluster.run(590, 0).wanted["decode"] == 5
    assert cluster.run(30, 0).wanted["decode"] == 1


def serve(flags):
    return parse_serve_args(f"m --ttft 1.5s --tpot 50ms {flags}".split())


def test_limits_take_units_and_a_role_starts_at_its_minimum():
    config = serve("--min-decode-replicas 2 --max-decode-replicas 4 --min-prefill-replicas 3 --max-prefill-replicas 4")
    assert (config.ttft, config.tpot, config.prefill_replicas, config.decode_replicas) == (1.5, 0.05, 3, 2)


@pytest.mark.parametrize(
    ("flags", "prefill"),
    [("--fixed-devices", 1), ("--max-prefill-replicas 4", 1), ("--no-fixed-devices --max-decode-replicas 4", 0)],
)
def test_a_role_that_is_to_be_scaled_is_not_dropped_for_want_of_gpus(flags, prefill):
    assert choose_layout(serve(flags).options(), 8, 1).prefill_replicas == prefill


def test_a_colocated_pipeline_that_will_get_peers_can_share_prefixes_with_them():
    assert serve("--prefill-replicas 0 --max-decode-replicas 2").moves_kv


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"ttft": 1}, "--ttft needs --max-prefill-replicas"),
        ({"max_decode_replicas": 2, "ttft": 1}, "both --ttft and --tpot"),
        ({**ELASTIC, "min_decode_replicas": 2}, "--decode-replicas is 1, but must be at least"),
        ({**ELASTIC, "prefill_replicas": 0}, "no prefill pipelines to scale"),
    ],
)
def test_half_a_wish_for_autoscaling_is_refused(flags, cause):
    with pytest.raises(ValidationError, match=cause):
        Config(**flags)
