import asyncio
from unittest import mock

import pytest

from baton.common.errors import UserError
from baton.deploy.cluster.deadman import Head
from baton.deploy.command.cli import parse_serve_args
from baton.deploy.engine import watchdog
from baton.deploy.engine.driver import Driver
from baton.deploy.engine.watchdog import Watchdog
from baton.router.cluster import Cluster
from tests.router.test_cluster import DECODE, Stream, follow, until
from tests.support.schedulers import resolved


@pytest.fixture
def head(monkeypatch):
    """Its `return_value` is what each probe finds. The watchdog's seconds pass at once."""
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))
    monkeypatch.setattr(watchdog, "probe", mock.AsyncMock(return_value=Head.ANSWERS))
    return watchdog.probe


async def pass_seconds(head, seconds):
    end = head.await_count + seconds
    await until(lambda: head.await_count >= end)


def test_a_silent_driver_is_woken_and_then_replaced_but_not_while_it_is_busy_or_may_wait_for_the_head(head):
    async def watch():
        driver = mock.AsyncMock(wake=mock.Mock(), is_busy=lambda: False)
        watching = asyncio.create_task(Watchdog(driver, Cluster(resolved(watchdog_timeout=30), 1)).run())
        await pass_seconds(head, 100)
        assert not driver.wake.called
        driver.pulse, head.return_value = asyncio.Event().wait, Head.SILENT
        await pass_seconds(head, 100)
        assert driver.wake.called
        driver.is_busy, head.return_value = lambda: True, Head.ANSWERS
        await pass_seconds(head, 1000)
        driver.is_busy = lambda: False
        await pass_seconds(head, 25)
        assert not driver.replace.called
        await pass_seconds(head, 10)
        assert driver.replace.call_count == 1
        watching.cancel()

    asyncio.run(watch())


def test_if_no_driver_can_take_over_calls_get_an_error_and_do_not_wait():
    async def replace():
        driver = Driver(parse_serve_args(["model"]), print)
        with (
            mock.patch("baton.deploy.engine.driver._RELEASE", "0.0.1+old"),
            pytest.raises(UserError, match="restart it"),
        ):
            await driver.replace()
        with pytest.raises(UserError, match="has ended"):
            await asyncio.wait_for(driver.membership(), 30)
        await driver.close()

    asyncio.run(replace())


@pytest.mark.parametrize(("patience", "seconds"), [(None, 5), ("600", 545)])
def test_a_router_is_not_ready_from_well_before_ray_gives_its_head_up(head, monkeypatch, patience, seconds):
    if patience:
        monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", patience)

    async def watch():
        cluster = Cluster(resolved(), 1)
        follow(cluster, lambda _: Stream(10**6), DECODE)
        cluster.dispatcher.set_colocated(True)
        watching = asyncio.create_task(Watchdog(mock.AsyncMock(), cluster).run())
        for found, lasts, is_ready in (
            (Head.SILENT, 1000, True),
            (Head.GONE, seconds - 1, True),
            (Head.GONE, 3, False),
            (Head.ANSWERS, 2, True),
        ):
            head.return_value = found
            await pass_seconds(head, lasts)
            assert (cluster.ready, cluster.open) == (is_ready, True)
        watching.cancel()

    asyncio.run(watch())
