"""Tiers under faults, and bugs in them that the simulator must catch."""

import logging
from collections import Counter

import pytest

from baton.common.scheduler.tiers.loading import Loader
from baton.common.scheduler.tiers.saving import Saver
from baton.common.scheduler.tiers.tier import Calls, Tier
from baton.common.scheduler.tiers.tiers import Tiers
from baton.router.dispatch.flushes import Flushes
from tests.simulator.tiers import COUNTED, RATES, simulate

SEEDS = [*range(48), 98]  # the last one damages a folder
PATHS = [f"fault: {fault.replace('_', ' ')}" for fault in RATES] + ["folder: has an answered prompt"]
PATHS += [f"{tier}: {what.replace('_', ' ')}" for tier in ("host", "folder") for what in COUNTED]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "baton")


@pytest.mark.slow
def test_every_seed_keeps_the_promises_and_every_path_is_taken():
    seen = Counter()
    for seed in SEEDS:
        seen.update(simulate(seed))
    assert [path for path in PATHS if not seen[path]] == []


def believes_the_last_shard(calls, answer, now, take=Calls.take):
    calls._open[answer.number].good = answer.good
    take(calls, answer, now)


def publishes_after_a_failed_step(loader, work, now, *, has_failed, returned=Loader.step_returned):
    returned(loader, work, now, has_failed=False)


def publishes_a_whole_batch(loader, staged, publish=Loader._publish):
    publish(loader, staged._replace(intact=len(staged.entries)))


def keeps_loading_after_a_flush(loader):
    pass


def tells_no_new_pipeline(flushes, pipeline):
    pass


def waits_without_end(tier, now):
    return False


def keeps_the_blocks_of_an_aborted_load(loader, sequence, forget=Loader.forget):
    if loader.is_waiting(sequence):
        loader._searches[sequence].job.held = []
    return forget(loader, sequence)


def ignores_its_budget(saver, work, plan=Saver.plan):
    writing, saver._writing_bytes = saver._writing_bytes, 0
    plan(saver, work)
    saver._writing_bytes += writing


def skips_the_first_block(tiers, sequence, offer=Tiers.offer):
    keys, sequence.block_keys = sequence.block_keys, sequence.block_keys[1:]
    offer(tiers, sequence)
    sequence.block_keys = keys


BUGS = [  # each with the first seed to try, which only saves time
    (Calls, "take", believes_the_last_shard, "promise [34]", 20),
    (Loader, "step_returned", publishes_after_a_failed_step, "promise [34]", 43),
    (Loader, "_publish", publishes_a_whole_batch, "promise [34]", 119),
    (Loader, "flush", keeps_loading_after_a_flush, "from before a flush", 0),
    (Flushes, "greet", tells_no_new_pipeline, "from before a flush", 127),
    (Tier, "has_just_become_late", waits_without_end, "never comes to rest|waits for a tier", 5),
    (Loader, "forget", keeps_the_blocks_of_an_aborted_load, "promise 2", 1),
    (Saver, "plan", ignores_its_budget, "writes hold more than the plan", 2),
    (Tiers, "offer", skips_the_first_block, "is not in the folder", 14),
]


@pytest.mark.parametrize(("owner", "method", "bug", "finding", "first"), BUGS, ids=[each[2].__name__ for each in BUGS])
def test_a_planted_bug_is_caught(monkeypatch, owner, method, bug, finding, first):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(first, first + 2500):
            simulate(seed)
