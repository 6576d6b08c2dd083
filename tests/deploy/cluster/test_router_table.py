import asyncio
import pickle
from dataclasses import replace

import pytest

from baton.deploy.cluster.modes import Named
from baton.deploy.cluster.router_table import RouterTable
from baton.router.membership import Question, RouterInfo, StreamFailure

EPOCH = ("decode-0", 1)


class World:
    def __init__(self, state):
        self.state, self.now, self.saved = state, 0, None
        self.routers = RouterTable(state, self.save, lambda: self.now)
        for _ in range(2):
            self.check_in(self.routers.take_number())

    def save(self, state):
        self.saved = pickle.dumps(state)

    def check_in(self, router, revision=None, **fields):
        revision = self.state.revision if revision is None else revision
        self.routers.check_in(RouterInfo(router, f"host:{router}", revision, **fields))


@pytest.fixture
def world(state):
    state.spec = replace(state.spec, mode=Named("test"))
    return World(state)


async def is_done(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return task.done()


def test_a_pipeline_is_replaced_only_if_it_is_broken_or_no_router_can_reach_it(world):
    silent, broken = {EPOCH: StreamFailure("silent", False)}, {EPOCH: StreamFailure("broken", True)}
    world.check_in(0, stream_failures=silent)
    assert world.routers.stream_failure(EPOCH) is None
    world.check_in(1, stream_failures=silent)
    assert (world.routers.stream_failure(EPOCH), world.routers.stream_failure(("decode-0", 2))) == ("silent", None)
    world.check_in(0)
    world.check_in(1, stream_failures=broken)
    assert world.routers.stream_failure(EPOCH) == "broken"


@pytest.mark.parametrize("restarted", [False, True])
def test_a_change_waits_until_each_router_has_heard_of_it_or_is_forgotten(world, restarted):
    async def drain():
        if restarted:
            world.state = pickle.loads(world.saved)
            world.routers = RouterTable(world.state, world.save, lambda: world.now)
        world.routers.publish()
        drained = asyncio.create_task(world.routers.until_all_have_heard())
        world.check_in(0)
        assert not await is_done(drained)
        world.check_in(1, world.state.revision - 1)
        assert not await is_done(drained)
        world.now += Named.router_lease + 1
        world.check_in(0, wants_trial=True)
        assert await is_done(drained)
        assert list(world.state.routers) == [0]

    asyncio.run(drain())


def test_one_router_at_a_time_has_the_turn_for_trials(world):
    turns = []
    for router, wants in ((1, True), (0, True), (1, False), (1, True)):
        world.check_in(router, wants_trial=wants)
        turns.append(world.state.trial_router)
    world.routers.leave(0)
    assert [*turns, world.state.trial_router] == [1, 1, 0, 0, 1]


def test_a_question_reaches_the_other_routers_but_none_that_has_gone_quiet(world):
    async def ask():
        world.now += 5
        world.check_in(0)
        world.check_in(2)
        asking = asyncio.create_task(world.routers.ask(0, Question("counts", ())))
        (key,) = (await world.routers.news(2, world.state.revision)).questions
        world.routers.answer(2, key, "three")
        assert await is_done(asking)
        return asking.result()

    assert asyncio.run(ask()) == {2: "three"}


def test_the_only_router_of_a_plain_cluster_is_waited_for_however_long_it_is_paused(state):
    world = World(state)
    world.now = 1e6
    world.routers._forget_silent_routers()
    assert len(state.routers) == 2
