"""One named cluster, from its first router to `baton stop`. The tests run in order, and each leaves two routers."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from baton.deploy.command.cli import parse_serve_args
from baton.deploy.engine.engine import open_engine
from benchmarks.harness.checkpoints import write_checkpoint
from benchmarks.harness.cluster import is_alive, wait_for
from benchmarks.harness.named import named_cluster
from tests.deploy.engine.test_engine import text_of
from tests.deploy.engine.test_takeover import freeze_driver
from tests.support.streams import Stream, bits

FLAGS = ["--prefill-pp=1", "--max-total-tokens=8192", "--chunked-prefill-size=32", "--local-prefill-tokens=0"]
FLAGS += ["--speculative-algorithm=none"]
PROMPT, TOKENS, SAMPLING = list(range(3, 103)), 600, {"temperature": 1, "seed": 7}


@pytest.fixture(scope="module")
def world(tiny_model):
    with named_cluster() as cluster:
        first = cluster.ready_router(tiny_model, *FLAGS)
        expected = bits(first.complete(PROMPT, TOKENS, **SAMPLING))
        second = cluster.ready_router(tiny_model, *FLAGS)
        yield SimpleNamespace(cluster=cluster, first=first, second=second, expected=expected)
        print(first.log, second.log)


def epochs(router):
    return {pipeline["id"]: pipeline["epoch"] for pipeline in router.state()["pipelines"]}


def held_stream(world, router):
    """A stream that stays unfinished until decode gets SIGCONT."""
    decode = world.cluster.stage(router.pipeline("decode-0"), 0)
    stream = Stream(router, PROMPT, TOKENS, **SAMPLING).advance()
    decode.send_signal(signal.SIGSTOP)
    return stream, decode


def test_any_router_answers_for_the_whole_cluster(world):
    first, second = world.first, world.second
    reply = second.complete(PROMPT, 8, **SAMPLING)
    assert bits(reply) == world.expected[:8]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 96, "the first router warmed the caches"
    assert [(each["id"], each["address"]) for each in first.state()["routers"]] == [
        (number, router.url.removeprefix("http://")) for number, router in enumerate((first, second))
    ]
    assert first.trace(reply["id"]) == second.trace(reply["id"])
    assert [row["router"] for row in first.get("/admin/requests")["requests"]] == [1, 0]
    assert "last prompt" in first.http.get(f"/admin/requests/{reply['id']}?index=1").text
    assert first.http.get("/admin/requests/no-such-id").status_code == 404
    first.http.post("/flush_cache").raise_for_status()
    assert second.complete(PROMPT, 1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_killed_router_costs_only_its_own_connections_even_if_it_started_the_cluster(world, tiny_model):
    doomed, survivor = world.first, world.second
    Stream(doomed, PROMPT, TOKENS, **SAMPLING).advance()
    stream, decode = held_stream(world, survivor)
    doomed.process.kill()
    decode.send_signal(signal.SIGCONT)
    assert stream.bits() == world.expected
    assert survivor.trace(stream.id)["attempts"] == 1
    survivor.assert_clean()
    world.first = world.cluster.ready_router(tiny_model, *FLAGS)
    assert epochs(world.first) == {"prefill-0": 1, "decode-0": 1}


def test_a_killed_supervisor_costs_nothing_and_the_next_one_replaces_a_stage_that_died_meanwhile(world):
    cluster, first, second = world.cluster, world.first, world.second
    prefill = cluster.stage(first.pipeline("prefill-0"), 0)
    stream, decode = held_stream(world, first)
    cluster.supervisor().kill()
    prefill.kill()
    decode.send_signal(signal.SIGCONT)
    assert stream.bits() == world.expected
    assert first.trace(stream.id)["attempts"] == 1
    assert bits(second.complete([2, *PROMPT], 8)) == bits(first.complete([2, *PROMPT], 8))
    assert epochs(first) == epochs(second) == {"prefill-0": 2, "decode-0": 1}
    assert first.metric("baton_restarts_total") == second.metric("baton_restarts_total") == 1
    assert "supervisor: prefill-0 epoch 2 is ready" in second.log
    assert second.log.count("supervisor: The last supervisor died") == 1
    first.assert_clean()


def test_a_change_of_scale_through_one_router_holds_for_the_other(world):
    world.first.http.post("/admin/scale", json={"prefill": 0}).raise_for_status()
    wait_for(lambda: epochs(world.second) == {"decode-0": 1}, "the other router to hear of it")
    assert bits(world.second.complete(PROMPT, 8, **SAMPLING)) == world.expected[:8]


def test_a_rollout_outlives_its_supervisor_and_moves_both_routers(world, tmp_path):
    first, second = world.first, world.second
    old = second.complete(PROMPT, 8, **SAMPLING)
    body = {"model": str(write_checkpoint(tmp_path, seed=1))}
    with ThreadPoolExecutor(1) as operator:
        call = operator.submit(first.http.post, "/admin/rollout", json=body)
        wait_for(lambda: "supervisor: Rolling out" in second.log and "decode-1" in epochs(second), "a new pipeline")
        world.cluster.supervisor().kill()
        (version,) = call.result().raise_for_status().json()["versions"]
    replies = [router.complete(PROMPT, 8, **SAMPLING) for router in (first, second)]
    assert [reply["system_fingerprint"] for reply in replies] == [version["id"]] * 2
    assert bits(replies[0]) == bits(replies[1]) != bits(old)
    wait_for(lambda: len(world.cluster.processes("ray::Decode")) == 1, "the other stages to end")


def test_a_frozen_holder_of_weights_is_noticed_and_replaced(world):
    cluster, first = world.cluster, world.first
    expected = bits(first.complete(PROMPT, 8, **SAMPLING))
    (holder,), (decode,) = cluster.processes("ray::StoreHold"), first.state()["pipelines"]
    holder.send_signal(signal.SIGSTOP)
    cluster.stage(decode, 0).kill()
    assert bits(first.complete(PROMPT, 8, **SAMPLING)) == expected
    assert "holds a host's weights has not answered" in first.log
    wait_for(lambda: not is_alive(holder), "the frozen holder to give up its memory")


def test_a_frozen_supervisor_is_replaced_and_a_router_that_slept_through_a_rollout_serves(world, tiny_model):
    cluster, first, second = world.cluster, world.first, world.second
    supervisor = cluster.supervisor()
    supervisor.send_signal(signal.SIGSTOP)
    second.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as client:
        call = client.submit(second.complete, PROMPT, 8, **SAMPLING)  # it waits in the router's socket
        try:
            first.http.post("/admin/rollout", json={"model": str(tiny_model)}, timeout=None).raise_for_status()
        finally:
            second.process.send_signal(signal.SIGCONT)
        assert bits(call.result()) == world.expected[:8]
    assert not is_alive(supervisor)


def test_a_router_replaces_its_frozen_ray_driver_and_no_pipeline_notices(world, tiny_model, monkeypatch):
    for name, value in world.cluster.environment.items():
        monkeypatch.setenv(name, value)
    before = epochs(world.first)

    async def use():
        async with open_engine(parse_serve_args([str(tiny_model), *FLAGS, *world.cluster.flags])) as engine:
            await engine.start()
            text = await text_of(engine)
            await freeze_driver(psutil.Process().children())
            assert len(await engine.cluster.ask_peers("counts")) == 2
            assert await text_of(engine) == text

    asyncio.run(use())
    assert epochs(world.first) == before


def test_stop_ends_every_process_and_router_of_the_cluster(world):
    cluster = world.cluster
    processes = [cluster.supervisor(), *cluster.processes("ray::Decode"), *cluster.processes("ray::StoreHold")]
    assert cluster.stop().returncode == 0
    wait_for(lambda: not any(map(is_alive, processes)), "the cluster's processes to end")
    for router in (world.first, world.second):
        assert router.process.wait(60) == 0
        assert "has been stopped" in router.log and "Traceback" not in router.log
