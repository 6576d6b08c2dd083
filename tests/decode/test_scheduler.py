from baton.common import messages as m
from baton.decode.scheduler import DecodeScheduler
from tests.support.schedulers import events, layout, limits, run, steps


def start(*lengths, max_tokens=1000, local=True, **changes):
    scheduler = DecodeScheduler(layout("decode-0"), limits(**changes))
    for request, length in enumerate(lengths, 1):
        scheduler.command(m.Open(request, 1, [request] * length, length, m.Sampling(max_tokens), local=local))
    return scheduler


def test_a_grant_reserves_the_prompt_and_headroom_not_the_whole_answer():
    scheduler = start(32, local=False)
    steps(scheduler)
    assert scheduler.pool.counts().held == 4


def test_only_a_prompt_with_more_than_the_local_limit_goes_to_prefill():
    scheduler = start(9, 10, local=False, local_tokens=8)
    steps(scheduler)
    assert [grant.remote for grant in events(scheduler, m.Granted)] == [False, True]


def test_grants_that_wait_for_prefill_pin_at_most_half_the_pool():
    scheduler = start(*[128] * 10, local=False)
    steps(scheduler)
    assert (len(events(scheduler, m.Granted)), scheduler.pool.counts().held) == (3, 30)


def test_a_full_pool_preempts_the_youngest_and_the_oldest_finishes():
    scheduler = start(8, 8, 8, max_tokens=150, blocks=12)
    run(scheduler)
    heard = scheduler.take_events()
    assert [(each.request, each.cause) for each in heard if isinstance(each, m.Closed)] == [
        (3, "preempted"),
        (2, "preempted"),
    ]
    assert [each.request for each in heard if isinstance(each, m.Generated) and each.finish] == [1]


def test_a_hit_never_covers_the_last_token():
    scheduler = start(32, max_tokens=1)
    run(scheduler)
    scheduler.command(m.Open(2, 1, [1] * 32, 32, m.Sampling(1), local=True))
    assert [(work.start, len(work.tokens)) for work in run(scheduler)] == [(16, 16)]


def test_a_supply_that_is_sent_in_full_leaves_the_scheduler_at_rest():
    scheduler = start(33, max_tokens=1)
    run(scheduler)
    scheduler.command(m.Open(2, 1, [1] * 64, 64, m.Sampling(1)))
    steps(scheduler)
    scheduler.command(m.Supply(2, 1, 0, 32, layout("prefill-0")))
    assert [(send.start, send.end) for step in steps(scheduler) for send in step.sends] == [(0, 16), (16, 32)]
