"""Rollouts on pipelines that the test plays, for a router that checks in by itself. Ray never starts."""

import asyncio
import pickle
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest

from baton.common.errors import UserError
from baton.deploy.cluster.rollout import Rollout
from baton.deploy.cluster.rollouts import Rollouts
from baton.deploy.cluster.router_table import RouterTable
from baton.deploy.cluster.shares import NoRoomError
from baton.deploy.cluster.state import Version
from baton.router.membership import PipelineInfo, RouterInfo


class World:
    """It has room for so many pipelines. The router has a call on the old version while `has_old_call()`."""

    def __init__(self, state, room=4, new_loads=True):
        self.state, self.room, self.new_loads = state, room, new_loads
        self.old, self.has_old_call = state.rollout.old, lambda: False
        self.stores, self.add_as_lost, self.saved = Mock(), Mock(side_effect=AssertionError("it gave up")), []
        self.routers = RouterTable(state, lambda state: self.saved.append(pickle.dumps(state)))

    async def add(self, counts, version, patience):
        pipeline_infos = self.state.pipeline_infos
        if len(pipeline_infos) + sum(counts.values()) > self.room:
            raise NoRoomError("No room.")
        if version == "new" and not self.new_loads:
            raise UserError("It does not load.")
        for role in Counter(counts).elements():
            name = next(name for name in "abcd" if name not in pipeline_infos)
            pipeline_infos[name] = PipelineInfo(name, role, state="ready", version=version)

    async def retire(self, info):
        del self.state.pipeline_infos[info.id]
        self.routers.publish()

    async def finish(self):
        finishing = asyncio.create_task(Rollouts(self.state, self.routers, self).finish())
        async with asyncio.timeout(60):
            while not finishing.done():
                versions = frozenset({self.old} if self.has_old_call() else ())
                self.routers.check_in(RouterInfo(0, "host", self.state.revision, versions=versions))
                await asyncio.sleep(0.001)
        return finishing.result()


@pytest.fixture(autouse=True)
def rollout_of_two_pipelines(state):
    state.spec = replace(state.spec, options=state.options.model_copy(update={"watchdog_timeout": 0.01}))
    state.pipeline_infos = {name: PipelineInfo(name, "decode", state="ready", version=state.serving) for name in "ab"}
    state.versions["new"] = Version("new-model", None, state.current.checkpoint)
    state.rollout = Rollout(state.serving, "new", {"decode": 2})


def test_an_old_pipeline_that_cannot_be_replaced_holds_up_neither_its_calls_nor_the_rollout(state):
    world, seen = World(state), []
    state.pipeline_infos["a"].problem = "It cannot be replaced: its host is gone."

    def has_old_call():
        seen.append("".join(state.pipeline_infos))
        return "a" in state.pipeline_infos

    world.has_old_call = has_old_call
    assert asyncio.run(world.finish()) is None
    assert "bcd" in seen, "a sound pipeline stays until the last call has ended"
    assert list(state.pipeline_infos) == ["c", "d"]


@pytest.mark.parametrize("room", [2, 3, 4])
@pytest.mark.parametrize("new_loads", [True, False])
def test_from_any_saved_state_the_next_supervisor_ends_on_the_same_version(state, room, new_loads):
    first = World(state, room, new_loads)
    ending = "new" if new_loads else first.old
    asyncio.run(first.finish())
    unfinished = [each for each in map(pickle.loads, first.saved) if each.rollout]
    assert unfinished
    for saved in unfinished:
        asyncio.run(World(saved, room, new_loads).finish())
        assert [saved.serving, *(each.version for each in saved.pipeline_infos.values())] == [ending] * 3
        assert (("new-model", None) in saved.models) == new_loads, "a router may join only with a model that served"
