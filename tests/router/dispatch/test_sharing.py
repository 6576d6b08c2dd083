"""A prefix is computed once. Real routers and schedulers, on the clock and the cost model of `deploy/sizing/`."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from baton.common import messages as m
from baton.common.retention import Group, Keeps, Paging, Retention
from baton.deploy.sizing.simulation import Simulation
from baton.router.backend import Prompt
from benchmarks.simulated import KV_BYTES, NETWORK, PAGE, llama_pipeline

CHUNK = 512
ROWS = Group(nbytes=KV_BYTES)
WINDOW = Group(Retention(Keeps.WINDOW, 1024), nbytes=KV_BYTES)
SNAPSHOT = Group(Retention(Keeps.SNAPSHOT), pages=32, nbytes=500 * KV_BYTES)
MODELS = {"dense": (ROWS,), "hybrid": (ROWS, SNAPSHOT), "sliding": (ROWS, WINDOW), "windows alone": (WINDOW,)}
LAYOUTS = {"disaggregated": {"prefill": 3, "decode": 2}, "colocated": {"decode": 3}}
PAIR = {"prefill": 1, "decode": 1}

every_model = pytest.mark.parametrize("model", MODELS)
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def start(model, layout, routers=2, pool_tokens=200_000):
    specs = {}
    for role in layout:
        spec = llama_pipeline(role, pool_tokens, running=16)
        limits = replace(spec.limits, paging=Paging(PAGE, MODELS[model], 3 * CHUNK), chunk_tokens=CHUNK)
        specs[role] = replace(spec, limits=limits)
    cluster = Simulation(specs, NETWORK, routers=routers)
    for role, count in layout.items():
        for _ in range(count):
            cluster.add(role)
    cluster.run()
    return cluster


def text(length, seed):
    return random.Random(seed).choices(range(1, 1000), k=length)


def submit(cluster, prompts, router=None, answer=2):
    for prompt in prompts:
        cluster.submit(cluster.clock.now, prompt.copy, answer, router)


def computed(cluster):
    return sum(each.scheduler.counters["prompt_tokens_computed"] for each in cluster.pipelines)


def share_computed(cluster, prompts, router=None, answer=2):
    before = computed(cluster)
    submit(cluster, prompts, router, answer)
    cluster.run()
    return (computed(cluster) - before) / sum(map(len, prompts))


def origins(cluster):
    return sum((Counter(trace.cached_from) for trace in cluster.traces), Counter())


def siblings(count, shared=12_000):
    prefix = text(shared, "shared")
    return [prefix + text(100, seed) for seed in range(count)]


@every_model
@every_layout
@pytest.mark.parametrize(("routers", "most"), [(1, 0.095), (4, 0.13)])
def test_twelve_requests_at_once_compute_their_prompt_once(model, layout, routers, most):
    cluster = start(model, layout, routers)
    assert share_computed(cluster, siblings(12)) < most  # 9.1% is needed
    assert origins(cluster)["waited"] > 8 * 12_000
    assert {trace.attempts for trace in cluster.traces} == {1}


@every_model
@every_layout
def test_a_second_turn_through_another_router_computes_only_what_is_new(model, layout):
    cluster, chats = start(model, layout), [text(2000, seed) for seed in range(6)]
    share_computed(cluster, chats, router=0, answer=20)
    turns = [chat + [0] * 20 + text(40, "question") for chat in reversed(chats)]
    assert share_computed(cluster, turns, router=1) < 0.03  # 2% is needed


@every_model
@every_layout
def test_a_prefix_on_a_busy_pipeline_is_fetched_from_there(model, layout):
    cluster, chat = start(model, layout), text(2000, "chat")
    share_computed(cluster, [chat])
    for pipeline, record in cluster.routers[1].records.items():
        record.load += 100_000 * bool(pipeline.rows)
    assert share_computed(cluster, [chat + text(100, "question")], router=1) < 0.06
    assert origins(cluster).keys() == {"pipeline"}
    assert cluster.traces[-1].attempts == 1


@every_model
@every_layout
def test_those_that_wait_go_on_from_where_an_aborted_request_stopped(model, layout):
    cluster = start(model, layout, routers=1)
    submit(cluster, siblings(4))
    cluster.run(until=cluster.clock.now + 0.15)
    wasted = computed(cluster)
    assert 2000 < wasted < 10_000
    router = cluster.routers[0]
    router.take(router.dispatcher.abort, "0", None, None)
    cluster.run()
    assert [trace.outcome for trace in cluster.traces] == ["aborted"] + ["length"] * 3
    assert computed(cluster) < 12_400 + 2 * CHUNK + (0 if model == "dense" else wasted)


@every_layout
def test_tenants_with_different_salts_share_nothing_and_wait_for_nothing(layout):
    cluster, prompt = start("dense", layout), text(2000, "prompt")
    for turn in range(2):
        for number, router in enumerate(cluster.routers):
            salt = f"tenant {turn}, {number}"
            router.take(router.dispatcher.submit, [Prompt(salt, prompt, m.Sampling(1), cache_salt=salt)])
        cluster.run()
    assert computed(cluster) == 4 * len(prompt)
    assert not any(each.scheduler.counters["prefix_waits"] for each in cluster.pipelines)


def test_two_roles_remember_more_prompts_than_either_has_room_for():
    cluster = start("dense", PAIR, routers=1, pool_tokens=24 * 256)
    prompts = [text(257, seed) for seed in range(60)]
    for prompt in prompts:
        share_computed(cluster, [prompt], answer=1)
    remembered = {name for each in cluster.pipelines for _, name in each.scheduler.pool._block_of}
    assert len(remembered) * PAGE > 29 * 256


def test_routers_that_choose_at_the_same_moment_take_different_pipelines():
    cluster = start("dense", LAYOUTS["colocated"], routers=3)
    share_computed(cluster, [text(100, seed) for seed in range(3)])
    assert all(pipeline.rows for pipeline in cluster.pipelines)


def test_a_router_that_joins_late_learns_what_is_there_and_a_flush_empties_it():
    cluster, chats = start("dense", LAYOUTS["colocated"]), [text(2000, seed) for seed in range(3)]
    late = cluster.routers[1]
    for pipeline in cluster.pipelines:
        pipeline.driver.routers._lines.pop(late._streams[late.records[pipeline]])
        late.detach(pipeline)
    share_computed(cluster, chats, router=0)
    assert not len(late.dispatcher.prefixes)
    for pipeline in cluster.pipelines:
        late.attach(pipeline)
    cluster.run()
    assert share_computed(cluster, chats[::-1], router=1) < 0.01
    assert origins(cluster).keys() == {"pool"}
    for record in late.records.values():
        late.take(lambda now, record=record: late.dispatcher.send(record, m.Flush()))
    cluster.run()
    assert [len(router.dispatcher.prefixes) for router in cluster.routers] == [0, 0]
