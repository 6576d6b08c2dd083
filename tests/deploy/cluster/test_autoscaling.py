"""The autoscaler's loop, with routers and an autoscaler that the test plays."""

import asyncio
import random
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

from baton.common.errors import UserError
from baton.deploy.cluster import autoscaling, stores
from baton.deploy.cluster.tasks import cancel
from baton.router.load import Reading, Traffic, Usage
from baton.router.membership import Decision, PipelineInfo
from tests.simulator.event_loop import SeededLoop

GROW = Decision(0, 0, 5, "decode from 1 to 5")


@pytest.fixture
def loop(state, monkeypatch):
    """Its cluster has room for three pipelines."""

    def resize(counts):
        if counts["decode"] > 3:
            raise UserError("It is full.")
        state.reconciler.desired = replace(state.reconciler.desired, pipelines=dict(counts))

    state.started = True
    state.pipeline_infos["decode-0"] = PipelineInfo("decode-0", "decode", 1, "ready", state.serving, layout="any")
    state.groups["decode-0"] = Mock(hosts=[Mock(node="used")])
    monkeypatch.setattr(autoscaling, "Autoscaler", lambda options: Mock(interval=1))
    routers = Mock(ask=AsyncMock(return_value={0: Reading(Traffic(), Usage(0, 0, 0, 0, 0))}))
    return autoscaling.Autoscaling(state, routers, Mock(), resize)


def run(loop, seconds):
    async def main():
        task = asyncio.create_task(loop.run())
        await asyncio.sleep(seconds + 0.5)
        await cancel(task)

    SeededLoop(random.Random(0)).run(main(), until=100, after_each=lambda: None)


def test_a_decision_that_does_not_fit_is_carried_out_in_part_and_told_once(state, loop):
    loop._autoscaler.decide.return_value = GROW
    run(loop, 6)
    assert state.reconciler.desired.pipelines == {"prefill": 0, "decode": 3}
    assert state.membership().decisions == [Decision(0, 0, 3, f"{GROW.reason}. There is no room for all. It is full.")]


@pytest.mark.parametrize("fixed_devices", [False, True])
def test_a_refused_decision_takes_no_pipeline_away_for_nothing(state, loop, fixed_devices):
    def resize(counts):
        assert min(counts.values()) >= 1, "it would count down for ever"
        if counts["decode"] > 3 or not fixed_devices:
            raise UserError("It is full.")
        state.reconciler.desired = replace(state.reconciler.desired, pipelines=dict(counts))

    before = {"prefill": 2, "decode": 3}
    state.reconciler.desired = replace(state.reconciler.desired, pipelines=before)
    loop._state = Mock(reconciler=state.reconciler, options=Mock(fixed_devices=fixed_devices), decisions=[])
    loop._resize = resize
    loop._carry_out(Decision(0, 1, 5, "a move"))
    assert state.reconciler.desired.pipelines == before


def test_nothing_is_decided_while_no_version_serves(state, loop):
    state.reconciler.serving = None
    run(loop, 6)
    loop._autoscaler.decide.assert_not_called()


def test_a_host_without_a_stage_is_left_with_no_actor(loop, monkeypatch):
    monkeypatch.setattr(stores, "ray", Mock())
    loop._stores = stores.RemoteStores(1, detached=False)
    loop._stores._holders = {"used": "its holder", "idle": "the other holder"}
    loop._autoscaler.decide.return_value = None
    run(loop, 6)
    stores.ray.kill.assert_called_once_with("the other holder")
