import asyncio
import logging
from collections import Counter

import pytest

from baton.deploy.cluster.pipelines import Pipelines
from baton.deploy.cluster.supervisor import Supervisor
from baton.router.member import Member
from baton.router.stream import PipelineStream, _State
from tests.simulator import orderings

SEEDS = range(60)
FAULTS = ("first stage died", "later stage died", "stream broken", "stream silent", "load failed")
PATHS = [*(f"fault: {name}" for name in FAULTS), "stopped in the midst", "ended: complete"]
PATHS += ["no room", *(f"wish: {name}" for name in ("scale", "rollout", "retire", "replaced", "refused"))]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "baton")


def test_in_any_order_every_request_ends_and_nothing_outlives_the_server():
    seen = Counter()
    for seed in SEEDS:
        seen.update(orderings.simulate(seed))
    assert [path for path in PATHS if seen[path] < 3] == []


def test_a_seed_replays_exactly():
    assert orderings.simulate(7) == orderings.simulate(7) != orderings.simulate(8)


def closes_as_if_it_might_come_back(stream):
    """So a report that has already arrived brings a dead epoch back."""
    stream.task.cancel()
    stream._go_down(_State.DOWN)


def kills_in_a_task_that_may_be_cancelled(pipelines, name):
    killing = asyncio.create_task(asyncio.to_thread(pipelines._state.groups.pop(name).kill))
    asyncio.current_task().add_done_callback(lambda _: killing.cancel())


NEVER_SET = property(lambda _: False, lambda *_: None)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "finding"),
    [
        (PipelineStream, "close", closes_as_if_it_might_come_back, "the dispatcher has a pipeline with no stream"),
        (Pipelines, "_kill_group", kills_in_a_task_that_may_be_cancelled, "a pipeline outlives the server"),
        (Supervisor, "_stopped", NEVER_SET, "(a pipeline|ask) outlives the server"),
        (Member, "_has_left", NEVER_SET, "(a stream|PipelineStream._run) outlives|a router that has left"),
    ],
    ids=["a late report", "a cancelled kill", "a change after the stop", "news after leaving"],
)
def test_a_planted_race_is_caught_with_a_seed_that_replays_it(monkeypatch, owner, name, bug, finding):
    monkeypatch.setattr(owner, name, bug, raising=False)
    with pytest.raises(AssertionError, match=finding) as caught:
        for seed in range(300):
            orderings.simulate(seed)
    assert f"--first {seed} " in caught.value.__notes__[0]
    with pytest.raises(AssertionError, match=finding):
        orderings.simulate(seed)


def test_requests_are_served_even_if_dead_epochs_come_back(monkeypatch, caplog):
    monkeypatch.setattr(PipelineStream, "close", closes_as_if_it_might_come_back)
    monkeypatch.setattr(orderings.AsyncWorld, "has_unknown_bugs", True)
    caplog.set_level(logging.ERROR, "baton")
    assert sum(orderings.simulate(seed)["recovery: found missing"] for seed in range(20, 30))
    assert "has no stream for its commands" in caplog.text
