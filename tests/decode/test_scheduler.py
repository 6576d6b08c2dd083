import pytest

from baton.common import messages as m
from baton.decode.scheduler import DecodeScheduler
from tests.support.schedulers import events, finish, layout, limits, run, steps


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
    scheduler = start(8, 8, 8, max_tokens=150, pages=12)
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


def open_request(scheduler, request, length, max_tokens=4, **fields):
    scheduler.command(m.Open(request, 1, [request] * length, length, m.Sampling(max_tokens), **fields))


def granted(scheduler):
    steps(scheduler)
    return [grant.request for grant in events(scheduler, m.Granted)]


@pytest.mark.parametrize("long", [60_000, 70_000])
def test_short_prompts_pass_a_long_one_that_must_wait_for_prefill(long):
    scheduler = start(long, long, local=False, pages=131_072 // 16, local_tokens=16)
    assert granted(scheduler) == [1]
    open_request(scheduler, 3, 2)
    open_request(scheduler, 4, 200)
    assert granted(scheduler) == [3, 4]


def test_room_is_kept_for_a_request_that_has_been_passed_too_often():
    # In chunks so long that the first prompt is no donor.
    scheduler = start(16 * 60, 16 * 220, max_tokens=1, local=False, pages=256, chunk_tokens=512)
    assert granted(scheduler) == [1]
    passed = []
    for request in range(3, 40):
        open_request(scheduler, request, 8)
        passed += granted(scheduler)
    assert passed == list(range(3, 3 + scheduler.limits.max_passes))


def test_a_batch_leaves_room_so_that_another_call_is_granted_at_once():
    scheduler = start(pages=4096, max_running=256)
    for request in range(1, 2001):
        open_request(scheduler, request, 20, max_tokens=100, local=True, call=m.Call(1))
    assert granted(scheduler) == list(range(1, 249))
    open_request(scheduler, 2001, 20, local=True)
    assert granted(scheduler) == [2001]


def test_more_prefill_pipelines_get_more_grants():
    scheduler = start(pages=4096, max_running=256)
    for request in range(1, 200):
        open_request(scheduler, request, 20, prefill_pipelines=40)
    assert len(granted(scheduler)) == 160


def test_a_refusal_names_what_the_request_waits_for():
    scheduler = start(400, 400, local=False)
    open_request(scheduler, 3, 900, local=True)
    steps(scheduler)
    assert events(scheduler, m.Waiting) == [m.Waiting(2, 1, "prefill"), m.Waiting(3, 1, "decode_memory")]


def test_only_requests_with_the_same_salt_share_a_prefix():
    scheduler, starts = start(), []
    for request, salt in enumerate((b"a", b"b", b"", b"a"), 1):
        call = m.Call(request, cache_salt=salt)
        scheduler.command(m.Open(request, 1, [5] * 33, 33, m.Sampling(1), local=True, call=call))
        starts.append(run(scheduler)[0].start)
    assert starts == [0, 0, 0, 32]


def test_a_steps_size_does_not_grow_with_the_context():
    scheduler = start(16_384, max_tokens=40, pages=2048, chunk_tokens=2048)
    assert max(len(new.pages) for work in run(scheduler) if work.start >= 16_384 for new in work.new_blocks) == 1


def finish_a_request(scheduler, request):
    scheduler.command(m.Abort(request))
    for number, step in list(scheduler._inflight.items()):
        finish(scheduler, step.message(number))


def fill(scheduler, requests, **fields):
    """With requests that hold a place and wait for prefill, so that no step runs their tokens."""
    for request in requests:
        open_request(scheduler, request, 20, prefill_pipelines=1000, **fields)
    return granted(scheduler)


def test_the_choices_of_a_small_call_start_together_on_a_busy_pipeline():
    scheduler = start(pages=4096, max_running=256)
    fill(scheduler, range(1, 253))
    assert fill(scheduler, range(253, 257), call=m.Call(253)) == [253, 254, 255, 256]


def test_single_calls_cannot_keep_a_batch_out_of_the_places_that_are_kept_for_them():
    scheduler = start(pages=4096, max_running=256)
    fill(scheduler, range(1, 10), call=m.Call(1))
    fill(scheduler, range(10, 257))
    fill(scheduler, [257], call=m.Call(1))
    order = []
    for request in range(10, 30):
        finish_a_request(scheduler, request)
        order += fill(scheduler, [1000 + request])
    assert order.index(257) == scheduler.limits.max_passes


def test_a_short_prompt_behind_a_long_queue_for_prefill_gets_the_next_free_place():
    scheduler = start(pages=4096, max_running=40, local_tokens=16)
    for request in range(1, 400):
        open_request(scheduler, request, 100)
    granted(scheduler)
    for request in range(400, 408):
        open_request(scheduler, request, 2)
    assert len(granted(scheduler)) == 8
    open_request(scheduler, 500, 2)
    assert not granted(scheduler)
    finish_a_request(scheduler, 400)
    assert granted(scheduler) == [500]


def test_a_round_of_admission_looks_up_only_a_few_of_the_waiting_prompts(monkeypatch):
    scheduler = start(*[100] * 300, local=False, pages=4096)
    granted(scheduler)
    lookups, match = [], scheduler.pool.match
    monkeypatch.setattr(scheduler.pool, "match", lambda group, keys: lookups.append(keys) or match(group, keys))
    finish_a_request(scheduler, 1)
    assert granted(scheduler) == [33]
    assert len(lookups) < 20


def test_the_cause_of_a_whole_batchs_wait_follows_the_bottleneck():
    scheduler = start(pages=4096, max_running=30)
    for request in range(1, 100):
        open_request(scheduler, request, 20, call=m.Call(1))
    steps(scheduler)
    assert {each.cause for each in events(scheduler, m.Waiting)} == {"prefill"}
    fill(scheduler, [100, 101])
    steps(scheduler, now=1)
    assert {each.waits_for for each in scheduler._waiting._queue} == {"decode_memory"}


def test_a_request_that_only_waited_behind_its_own_call_is_tried_however_many_others_are_refused():
    scheduler = start(20, local=False, max_grants=1)
    open_request(scheduler, 2, 20, call=m.Call(2))
    open_request(scheduler, 3, 1, call=m.Call(2))
    for request in range(4, 14):
        open_request(scheduler, request, 20)
    steps(scheduler)
    scheduler.command(m.Abort(2))
    steps(scheduler)
    assert [grant.request for grant in events(scheduler, m.Granted)] == [1, 3]
