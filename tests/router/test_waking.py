"""A router whose clock jumps, as after SIGSTOP, and a supervisor that has gone on without it."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest import mock

import pytest

from baton.common import messages as m
from baton.router import waking
from baton.router.backend import Prompt
from baton.router.cluster import Cluster
from baton.router.member import Member
from baton.router.membership import Membership
from tests.router.test_cluster import DECODE, Stream, until
from tests.support.schedulers import layout, resolved

OLD = replace(DECODE, version="old")
NEW = replace(DECODE, id="decode-1", layout=layout("decode-1"), version="new")
DOWN = replace(OLD, state="starting", layout=None, restarts=1, problem="The disk is full.")


def membership(revision, info):
    return Membership(revision, {info.id: info}, {}, True, 1024, info.version, None)


@asynccontextmanager
async def paused_router(before, supervisors_answer):
    """Yields it at the moment of waking, with the stream to whichever pipeline it opens."""
    cluster, stream = Cluster(resolved(prefill_replicas=0), 8), Stream(0)
    supervisor = mock.AsyncMock(membership=supervisors_answer, news=lambda *_: asyncio.Future())
    member = Member(cluster, supervisor, None)
    member._connect = lambda _: stream
    member._follow(membership(1, before))
    member.has_routes.set()
    cluster.open = True
    running = asyncio.create_task(member.run())
    await asyncio.sleep(0.01)
    cluster.waking._clock = lambda: time.time() + 3600
    yield cluster, stream
    running.cancel()


@pytest.mark.parametrize("before", [OLD, DOWN], ids=["a rollout", "an outage"])
def test_the_first_call_after_a_pause_is_served_by_what_runs_now(before):
    async def serve():
        async with paused_router(before, mock.AsyncMock(return_value=membership(2, NEW))) as (cluster, _):
            prompt, heard = Prompt("a", [1], m.Sampling(9)), []
            cluster.submit([prompt], lambda *event: heard.append(event))
            assert cluster.ready
            await until(lambda: prompt.version or heard)
            assert (prompt.version, heard) == ("new", [])

    asyncio.run(serve())


def test_without_a_supervisor_a_router_that_wakes_serves_on_what_it_knew(monkeypatch):
    monkeypatch.setattr(waking, "_CATCH_UP_SECONDS", 0.01)

    async def serve():
        async with paused_router(OLD, asyncio.Future) as (cluster, stream):
            cluster.submit([Prompt("a", [1], m.Sampling(9))], print)
            await until(lambda: any(isinstance(each, m.Open) for each in stream.swallowed))

    asyncio.run(serve())
