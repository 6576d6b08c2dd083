import pytest

from baton.common import messages as m
from baton.common.scheduler.followers import PATIENCE
from baton.common.scheduler.keys import extend_keys, is_landmark
from baton.decode.scheduler import DecodeScheduler
from tests.support.schedulers import events, layout, limits, steps

PREFIX = list(range(256))


def granted(scheduler, now):
    steps(scheduler, now)
    return [each.request for each in events(scheduler, m.Granted)]


def behind_a_stuck_leader(*prompts, priority=0):
    """Nothing of request 1's prompt ever comes from prefill."""
    scheduler = DecodeScheduler(layout("decode-0"), limits(pages=2048))
    for number, prompt in enumerate([[*PREFIX, 1], *prompts], 1):
        call = m.Call(number, priority if number > 1 else 0)
        scheduler.command(m.Open(number, 1, prompt, len(prompt), m.Sampling(1), call=call))
        if number == 1:
            assert granted(scheduler, 0) == [1]
    return scheduler


def test_when_a_leader_stands_still_one_follower_takes_over_and_the_others_follow_that():
    scheduler = behind_a_stuck_leader([*PREFIX, 2], [*PREFIX, 3])
    patience = PATIENCE * scheduler.limits.transfer_timeout
    assert [granted(scheduler, now) for now in (0, 0, 0.9 * patience, patience)] == [[], [], [], [2]]
    assert scheduler.status().waiting == 1


def test_a_prefix_that_is_a_tenth_of_the_prompt_gets_a_tenth_of_the_patience():
    scheduler = behind_a_stuck_leader(PREFIX + [2] * (9 * len(PREFIX) + 1))
    patience = PATIENCE * scheduler.limits.transfer_timeout / 10
    assert [granted(scheduler, now) for now in (0, 0, 0.9 * patience, 1.1 * patience)] == [[], [], [], [2]]


@pytest.mark.parametrize(("prompt", "priority"), [([*PREFIX[:48], 2], 0), ([*PREFIX, 2], -1)], ids=["short", "urgent"])
def test_nobody_waits_for_a_short_prefix_or_a_less_urgent_request(prompt, priority):
    assert granted(behind_a_stuck_leader(prompt, priority=priority), 0) == [2]


@pytest.mark.parametrize("page", [1, 3, 16, 256])
def test_a_landmark_is_never_far_and_does_not_depend_on_how_the_keys_were_grown(page):
    tokens, whole, grown = list(range(8192)), [], []
    extend_keys(whole, tokens, page, len(tokens) // page)
    for blocks in (*range(0, len(whole), 7), len(whole)):
        extend_keys(grown, tokens, page, blocks)
    assert grown == whole
    landmark = 0
    for edge, key in enumerate(whole, 1):
        landmark = edge if is_landmark(key) else landmark
        assert (edge - landmark) * page <= min(256, edge * page / 8)
    assert sum(map(is_landmark, whole)) < 128
