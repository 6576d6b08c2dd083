"""One real engine, whose Ray driver and Ray head stall, freeze and die."""

import asyncio
import shutil
from unittest import mock

import psutil
import pytest

from baton.common.errors import UserError
from baton.deploy.engine import watchdog
from baton.deploy.engine.driver import Driver
from baton.deploy.engine.engine import open_engine
from baton.router.intake.errors import RequestError
from benchmarks.harness.cluster import is_alive, wait_for
from tests.deploy.engine.test_engine import left_alone, read_all, run_off_the_main_thread, smallest, submitted, text_of

pytestmark = pytest.mark.slow


async def until(condition):
    await asyncio.to_thread(wait_for, condition, "the next step")


def find(processes, word):
    (process,) = [each for each in processes if is_alive(each) and word in " ".join(each.cmdline()[:4])]
    return process


def suspend_decode(engine):
    psutil.Process(engine.cluster.pipeline_infos["decode-0"].stages[0]["pid"]).suspend()


async def a_stopped_driver_is_woken(engine, processes):
    driver = find(processes, "driver_main")
    driver.suspend()
    await until(lambda: driver.status() != psutil.STATUS_STOPPED)


async def a_stalled_head_holds_up_only_a_change_of_scale(engine, processes, text):
    head = find(processes, "gcs_server")
    head.suspend()
    scaling = asyncio.create_task(engine.cluster.scale(None, 2))
    await asyncio.sleep(3)
    assert (await text_of(engine), engine.cluster.ready, scaling.done()) == (text, True, False)
    head.resume()
    await scaling
    await engine.cluster.scale(None, 1)


async def freeze_driver(processes):
    """In a way that no signal mends. Returns once another has taken over."""
    with mock.patch.object(Driver, "wake"), mock.patch.object(watchdog, "frozen_after", lambda _: 2):
        driver = find(processes, "driver_main")
        driver.suspend()
        await until(lambda: not is_alive(driver))


async def a_frozen_driver_is_replaced_under_a_stream(engine, processes, text):
    suspend_decode(engine)
    async with submitted(engine, 8) as generation:
        await freeze_driver(processes)
        assert "".join(delta.text for delta in await read_all(generation)) == text
    assert [(each.id, each.epoch) for each in engine.cluster.pipeline_infos.values()] == [("decode-0", 2)]
    await until(lambda: not any(map(is_alive, processes)))


async def a_lost_head_ends_each_stream(engine, processes):
    suspend_decode(engine)
    async with submitted(engine, 8) as generation:
        find(processes, "gcs_server").kill()
        await until(lambda: engine.cluster.is_ending)
        assert not engine.cluster.ready
        with pytest.raises(RequestError):
            await read_all(generation)
    with pytest.raises(UserError):
        await engine.failure()


def test_an_engine_outlives_a_frozen_supervisor_and_a_stalled_head_but_not_a_lost_one(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "15")
    model = shutil.copytree(tiny_model, tmp_path / "model")

    async def use(check):
        async with open_engine(smallest(model)) as engine:
            await engine.start()
            text = await text_of(engine)
            await a_stopped_driver_is_woken(engine, check())
            await a_stalled_head_holds_up_only_a_change_of_scale(engine, check(), text)
            shutil.rmtree(model)
            await a_frozen_driver_is_replaced_under_a_stream(engine, check(), text)
            processes = check()
            await a_lost_head_ends_each_stream(engine, processes)
        return processes

    with left_alone() as check:
        processes = run_off_the_main_thread(use(check))
        wait_for(lambda: not any(map(is_alive, processes)), "the sweeper")
