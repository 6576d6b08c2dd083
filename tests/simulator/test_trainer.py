"""A trainer's controls under faults, and bugs in them that the simulator must catch."""

import logging
from collections import Counter

import pytest
from msgspec.structs import replace

from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.driver import Driver
from baton.common.scheduler.switchboard import Switchboard
from baton.deploy.cluster.refits import Refits
from baton.router.dispatch import holding
from tests.simulator.trainer import simulate

SEEDS = range(14)
PATHS = ["update committed", "update failed", "memory lent", "call spans versions", "ended: aborted by a pause"]
PATHS += ["fault: router misses a pause", "stream dropped for its version", "close waits for steps"]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "baton")


def test_every_seed_keeps_the_promises_and_every_path_is_taken():
    seen = Counter()
    for seed in SEEDS:
        seen.update(simulate(seed))
    assert [path for path in PATHS if not seen[path]] == []


def keeps_the_cache(driver):
    driver.routers.take_only("closed")
    return driver._scheduler.is_at_rest


def takes_any_version(switchboard, stream, commands, now, take=Switchboard.commands):
    if switchboard._version not in (None, "closed"):
        right = {"version": switchboard._version}
        commands = [replace(each, **right) if hasattr(each, "version") else each for each in commands]
    take(switchboard, stream, commands, now)


def keeps_prompt_logprobs(lifecycle, now, take_back=holding._take_back):
    scored = {request: request.prompt_logprobs for request in holding._requests(lifecycle)}
    take_back(lifecycle, now)
    for request, logprobs in scored.items():
        request.prompt_logprobs = logprobs


def waits_for_no_router(refits, pipelines, heard, revision, step=Refits.step):
    return step(refits, pipelines, (), revision)


def commits_after_a_failure(refits, task, failure=None, filled=Refits.filled):
    filled(refits, task, None)


def forgets_what_it_closed(refits):
    refits.__dict__.update(update=None, _busy=set(), _fits={})


BUGS = [  # each with the first seed to try, which only saves time
    (Driver, "try_to_close", keeps_the_cache, "promise 4", 12),
    (Scheduler, "is_at_rest", True, "promise 4|has been lent", 13),
    (Switchboard, "commands", takes_any_version, "promise 4", 8),
    (holding, "_take_back", keeps_prompt_logprobs, "other prompt logprobs", 21),
    (Refits, "step", waits_for_no_router, "a router still uses it", 0),
    (Refits, "filled", commits_after_a_failure, "before it was whole", 0),
    (Refits, "take_over", forgets_what_it_closed, "a pipeline is closed", 6),
]


@pytest.mark.parametrize(("owner", "name", "bug", "finding", "first"), BUGS, ids=[each[1] for each in BUGS])
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, finding, first):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(first, first + 2500):
            simulate(seed)
