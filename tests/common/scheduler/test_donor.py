"""A prompt that nearly fills the pool, and the short ones that come while it is read."""

import pytest

from baton.common import messages as m
from baton.decode.scheduler import DecodeScheduler
from baton.prefill.scheduler import PrefillScheduler
from tests.support.schedulers import events, finish, layout, limits, next_step, run, steps

POOL = 32_768
LIMITS = limits(pages=POOL // 16, chunk_tokens=256)


def ask(scheduler, request, length, max_tokens=1, local=True):
    scheduler.command(m.Open(request, 1, [request] * length, length, m.Sampling(max_tokens), local=local))


def advance(scheduler, count):
    """The events of that many steps that run tokens."""
    while count and (step := next_step(scheduler)):
        finish(scheduler, step)
        count -= bool(step.works)
    scheduler.audit()
    return scheduler.take_events()


def finished(heard):
    assert not any(isinstance(each, m.Broken) for each in heard)
    return [each.request for each in heard if isinstance(each, m.Generated) and each.finish]


def decode_with(*lengths, local=True):
    scheduler = DecodeScheduler(layout("decode-0"), LIMITS)
    for request, length in enumerate(lengths, 1):
        ask(scheduler, request, length, local=local)
    advance(scheduler, 10)
    return scheduler


@pytest.mark.parametrize("lengths", [(POOL - 1,), (POOL - 560,), (16_300, 16_300), (POOL - 100, POOL - 100)], ids=str)
def test_each_short_request_is_answered_in_its_usual_steps_and_the_long_ones_still_finish(lengths):
    scheduler = decode_with(*lengths)
    done = []
    for request, max_tokens in enumerate([60] + [2] * 18, 10):
        ask(scheduler, request, 500, max_tokens)
        done += finished(advance(scheduler, 3 + max_tokens))
        assert request in done
    done += finished(advance(scheduler, 1000))
    assert [request for request in done if request < 10] == list(range(1, len(lengths) + 1))
    assert not (scheduler.counters["preemptions"] or scheduler.pool.counts().held)


@pytest.mark.parametrize("lengths", [(POOL - 1,), (8150, 8150)], ids=str)
def test_a_short_prompt_is_granted_while_long_ones_wait_for_prefill(lengths):
    scheduler = decode_with(*lengths, local=False)
    ask(scheduler, 10, 500, local=False)
    steps(scheduler)
    assert events(scheduler, m.Granted) == [m.Granted(10, 1, 0, remote=True)]


def test_prefill_reads_a_short_prompt_before_the_rest_of_one_that_fills_its_pool():
    scheduler = PrefillScheduler(layout("prefill-0"), LIMITS)
    scheduler.command(m.Read(1, 1, [1] * POOL, 0, layout("decode-0")))
    advance(scheduler, 10)
    scheduler.command(m.Read(2, 1, [2] * 500, 0, layout("decode-0")))
    advance(scheduler, 3)
    assert scheduler._sequences[2].done == 499
    scheduler.command(m.Abort(2))
    assert sum(len(work.tokens) for work in run(scheduler)) > POOL // 2
    assert scheduler._sequences[1].done == POOL - 1


def test_a_donor_that_reaches_its_last_block_preempts_whoever_still_has_the_rest():
    scheduler = decode_with(POOL - 1)
    ask(scheduler, 2, 500, max_tokens=5000)
    heard = advance(scheduler, 1000)
    assert [each for each in heard if isinstance(each, m.Closed)] == [m.Closed(2, 1, "preempted")]
    assert finished(heard) == [1]


def test_an_endless_stream_of_short_requests_starves_no_long_one():
    scheduler, done = decode_with(POOL - 1, POOL - 1), []
    for request in range(10, 2000):
        ask(scheduler, request, 100, max_tokens=3)
        done += finished(advance(scheduler, 2))
        if 2 in done:
            break
    assert {1, 2} < set(done)


def test_a_long_prompt_that_has_waited_for_its_turn_still_lets_a_short_one_pass():
    scheduler = decode_with(15_000, 15_000)
    assert finished(advance(scheduler, 85)) == [1]
    ask(scheduler, 3, 500)
    assert finished(advance(scheduler, 4)) == [3]


def test_an_isolated_donor_gets_back_the_block_of_its_last_token():
    scheduler = DecodeScheduler(layout("decode-0"), limits(pages=10))
    scheduler.command(m.Open(1, 1, [1] * 145, 145, m.Sampling(1), local=True, isolated=True))
    ask(scheduler, 2, 2, max_tokens=14)
    assert finished(advance(scheduler, 100)) == [1]
    assert scheduler.counters["preemptions"] == 1
