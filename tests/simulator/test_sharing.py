"""Bugs planted in the sharing of prefixes. Each has a seed at which to begin the search, which only saves time."""

import logging

import msgspec
import pytest

from baton.common import messages as m
from baton.common.scheduler import sequence
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.followers import Followers
from baton.common.scheduler.holdings import Holdings
from baton.common.scheduler.sequence import Phase
from baton.router.dispatch.lifecycle import Lifecycle
from tests.simulator.test_simulator import assert_caught


def ignores_the_salt(cache_salt, *, has_short_rope):
    return b"short" if has_short_rope else b""


def waits_as_long_as_the_leader_lives(followers, wait, now):
    return wait.leader.phase is Phase.RELEASED or wait.leader.done >= wait.end


def tells_nobody(holdings, *what):
    pass


def tells_a_new_stream_only_its_terms(holdings, everything=Holdings.everything):
    return msgspec.structs.replace(everything(holdings), gained=b"")


def exports_the_rows_but_another_snapshot(scheduler, export, begin=Scheduler._begin_export):
    """It does not copy the cached snapshot into the block that it sends."""
    answer = begin(scheduler, export)
    copies = scheduler._bookkeeping.copies
    for index, (owner, pending) in enumerate(copies):
        if owner is export:
            copies[index] = owner, type(pending)(m.Copy([], []), pending.blocks)
    return answer


def forgets_the_source(lifecycle, request, leave=Lifecycle.leave_prefill):
    """Its export is never aborted."""
    if fetch := request.attempt.fetch:
        del fetch.source.requests[request.number]
        request.attempt.fetch = None
    leave(lifecycle, request)


BUGS = [
    (sequence, "first_link", ignores_the_salt, "a prefix crossed from one salt to another", 71),
    (Followers, "_is_over", waits_as_long_as_the_leader_lives, "it waits for a prefix without a bound", 7),
    (Holdings, "lose", tells_nobody, "a router is wrong about what a pipeline has", 68),
    (Holdings, "end_claim", tells_nobody, "a claim outlives its request", 27),
    (Holdings, "everything", tells_a_new_stream_only_its_terms, "a router is wrong about what a pipeline has", 27),
    (Scheduler, "_begin_export", exports_the_rows_but_another_snapshot, "promise 4: other bits|not finite", 81),
    (Lifecycle, "leave_prefill", forgets_the_source, "promise 2: a request outlives its router", 7),
]


@pytest.mark.parametrize(("owner", "name", "bug", "finding", "seed"), BUGS, ids=[each[1] for each in BUGS])
def test_a_planted_bug_in_sharing_is_caught(monkeypatch, caplog, owner, name, bug, finding, seed):
    caplog.set_level(logging.CRITICAL, "baton")
    monkeypatch.setattr(owner, name, bug)
    assert_caught(finding, first=seed)
