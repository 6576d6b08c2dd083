import asyncio
import socket
from unittest import mock

import grpc
import pytest

from baton.deploy.engine import watchdog
from baton.deploy.engine.watchdog import Head, Watchdog, probe
from baton.router.cluster import Cluster
from tests.router.test_cluster import DECODE, Stream, follow, until
from tests.support.schedulers import resolved


def test_a_head_that_answers_one_that_stalls_and_one_that_is_gone_are_told_apart(monkeypatch):
    async def look():
        server = grpc.aio.server()
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        assert await probe(f"127.0.0.1:{port}") is Head.ANSWERS
        await server.stop(0)
        monkeypatch.setattr(watchdog, "_PROBE_SECONDS", 0.5)
        with socket.create_server(("127.0.0.1", 0)) as stalled, socket.socket() as gone:
            gone.bind(("127.0.0.1", 0))
            assert await probe(f"127.0.0.1:{stalled.getsockname()[1]}") is Head.SILENT
            assert await probe(f"127.0.0.1:{gone.getsockname()[1]}") is Head.GONE

    asyncio.run(look())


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


def test_a_silent_driver_is_woken_and_then_replaced_but_not_while_it_may_wait_for_the_head(head):
    async def watch():
        driver = mock.AsyncMock(wake=mock.Mock())
        watching = asyncio.create_task(Watchdog(driver, Cluster(resolved(watchdog_timeout=30), 1)).run())
        await pass_seconds(head, 100)
        assert not driver.wake.called
        driver.pulse, head.return_value = asyncio.Event().wait, Head.SILENT
        await pass_seconds(head, 100)
        assert driver.wake.called
        head.return_value = Head.ANSWERS
        await pass_seconds(head, 25)
        assert not driver.replace.called
        await pass_seconds(head, 10)
        assert driver.replace.call_count == 1
        watching.cancel()

    asyncio.run(watch())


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
