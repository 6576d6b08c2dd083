"""Bugs in a work that is planned before the one ahead of it has returned. The simulator must catch each."""

import logging

import pytest

from baton.common.scheduler.inflight import InflightStep
from baton.decode import lookahead
from tests.simulator.test_simulator import assert_caught


def expects_no_late_mask(sequence, work, follow=lookahead.follow):
    follow(sequence, work)
    sequence.slack = work.drafted


def keeps_the_planned_start(step, samples, after, fill_in=lookahead.fill_in):
    fill_in(step, samples, None)


def does_nothing(*_):
    pass


@pytest.mark.parametrize(
    ("owner", "method", "bug", "finding", "first"),
    [
        (lookahead, "follow", expects_no_late_mask, "promise 4: other bits", 353),
        (lookahead, "fill_in", keeps_the_planned_start, "promise 4: a cached block is written", 353),
        (InflightStep, "leave_out_closed", does_nothing, "promise 2: a step runs a request that has ended", 203),
    ],
    ids=["a late mask", "a rejected draft", "a request that ends while its step is held"],
)
def test_a_planted_bug_is_caught_with_a_seed_that_replays_it(monkeypatch, caplog, owner, method, bug, finding, first):
    caplog.set_level(logging.CRITICAL, "baton")
    monkeypatch.setattr(owner, method, bug)
    assert_caught(finding, first=first)
