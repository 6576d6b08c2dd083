from collections import deque

import pytest

from baton.common import messages as m
from baton.prefill.scheduler import PrefillScheduler
from tests.support.schedulers import events, finish, layout, limits, next_step, run, steps

DECODE, OTHER = layout("decode-0"), layout("decode-1")
OUT_OF_MEMORY = m.StepError("MemoryError", out_of_memory=True)


def read(request, length, to=DECODE, **fields):
    return m.Read(request, 1, [request] * length, 0, to, **fields)


def test_a_prompt_of_19_tokens_is_issued_as_16_and_2_while_the_first_is_in_flight():
    scheduler = PrefillScheduler(layout("prefill-0", 2), limits())
    scheduler.command(read(1, 19))
    assert [(work.start, len(work.tokens)) for step in steps(scheduler) for work in step.works] == [(0, 16), (16, 2)]


def test_eight_chunks_pass_four_stages_in_eleven_slots():
    scheduler = PrefillScheduler(layout("prefill-0", 4), limits())
    scheduler.command(read(1, 8 * 16 + 1))
    stages, slots = deque([next_step(scheduler), None, None, None]), 0
    while any(stages):
        slots += 1
        if step := stages.pop():
            finish(scheduler, step)
        stages.appendleft(next_step(scheduler))
    assert (slots, scheduler.counters["steps"]) == (11, 8)


def test_chunks_shrink_as_attention_grows_and_keep_their_cost():
    scheduler = PrefillScheduler(layout("prefill-0"), limits(pages=256, chunk_tokens=512, attention_knee=1000.0))
    scheduler.command(read(1, 2400))
    works = run(scheduler)[:-1]
    costs = [len(work.tokens) * (1000 + work.start + len(work.tokens) / 2) for work in works]
    assert len(works[0].tokens) == 512 > 2 * len(works[-1].tokens)
    assert 0.9 * costs[0] < min(costs) <= max(costs) == costs[0]


def test_a_short_prompt_passes_a_long_one_but_a_stream_of_them_cannot_starve_it():
    scheduler = PrefillScheduler(layout("prefill-0"), limits(pages=512, max_running=512))
    scheduler.command(read(1, 161))
    order = []
    for request in range(2, 100):
        scheduler.command(read(request, 17))
        step = next_step(scheduler)
        order += [work.request for work in step.works]
        finish(scheduler, step)
    assert order[:3] == [2, 3, 4]
    assert order.count(1) == 10


def test_no_chunk_is_issued_beyond_half_the_budget_and_a_repayment_makes_room():
    scheduler = PrefillScheduler(layout("prefill-0"), limits(sending_bytes=64))
    scheduler.command(read(1, 100))
    assert len(run(scheduler)) == 2
    scheduler.message(m.Loan(("prefill-0", 1), link=1, number=1, lent=48, repaid=16), 0)
    assert [work.start for work in run(scheduler)] == [32]


@pytest.mark.parametrize("silent", [(), ("decode-0",)], ids=["after its loan", "before its loan"])
def test_a_frozen_decode_pipeline_holds_up_only_its_own_requests(silent):
    scheduler = PrefillScheduler(layout("prefill-0"), limits(sending_bytes=128))
    for request in (1, 2, 3):
        scheduler.command(read(request, 81))
    run(scheduler, silent)
    scheduler.command(read(4, 33, to=OTHER))
    assert [(work.request, work.start) for work in run(scheduler, silent)] == [(4, 0), (4, 16)]
    scheduler.take_events()
    steps(scheduler, now=1, silent=silent)
    assert {each.request for each in events(scheduler, m.Waiting) if each.cause == "link"} == {1, 2, 3}


def test_the_prompts_for_a_frozen_decode_pipeline_do_not_fill_the_pool():
    scheduler = PrefillScheduler(layout("prefill-0"), limits(pages=4096, chunk_tokens=2048))
    for request in range(1, 5):
        scheduler.command(read(request, 16_000))
    run(scheduler, silent=["decode-0"])
    scheduler.command(read(5, 2000, to=OTHER))
    assert [work.request for work in run(scheduler, silent=["decode-0"])] == [5]


def test_the_chunks_of_an_aborted_request_count_until_their_link_is_closed():
    scheduler = PrefillScheduler(layout("prefill-0"), limits(sending_bytes=64))
    issued = 0
    for request in range(1, 20):
        scheduler.command(read(request, 100))
        issued += len(run(scheduler))
        scheduler.command(m.Abort(request))
    assert issued == 2
    run(scheduler)
    closing = next_step(scheduler, now=30)
    assert (closing.closed_links, scheduler.counters["chunks_released"]) == ((DECODE,), 0)
    finish(scheduler, closing)
    assert scheduler.counters["chunks_released"] == 2


def test_a_link_that_does_not_answer_fails_its_requests_as_unreachable():
    scheduler = PrefillScheduler(layout("prefill-0"), limits())
    scheduler.command(read(1, 33))
    for now in (0, 29):
        assert not steps(scheduler, now, silent=["decode-0"])
    steps(scheduler, 30, silent=["decode-0"])
    assert [(each.request, each.unreachable) for each in events(scheduler, m.Closed)] == [(1, True)]


def test_a_short_prompt_does_not_wait_for_the_prompts_of_a_batch():
    scheduler = PrefillScheduler(layout("prefill-0"), limits())
    order = []
    for request in range(1, 200):
        scheduler.command(read(request, 17, call=None if request == 150 else m.Call(1)))
        while request > 28 and len(order) < request - 28:  # the batch keeps 28 prompts here
            step = next_step(scheduler)
            finish(scheduler, step)
            for work in step.works:
                order.append(work.request)
                scheduler.command(m.Abort(work.request))
    assert order.index(150) - (150 - 29) <= 1


def test_a_work_names_only_the_blocks_that_the_stages_do_not_know():
    scheduler = PrefillScheduler(layout("prefill-0"), limits(chunk_tokens=24))
    scheduler.command(read(1, 65))
    assert [(new.start // 16, new.pages) for work in run(scheduler) for new in work.new_blocks] == [
        (0, [0, 1]),
        (2, [2]),
        (3, [3]),
    ]


def test_an_aborted_prompt_keeps_its_blocks_until_its_last_step_returns():
    scheduler = PrefillScheduler(layout("prefill-0", 2), limits())
    scheduler.command(read(1, 33))
    first, second = steps(scheduler)
    scheduler.command(m.Abort(1))
    finish(scheduler, first)
    assert scheduler.pool.counts().held == 2
    finish(scheduler, second)
    assert scheduler.pool.counts().held == 0


def test_a_failed_step_releases_its_blocks_and_the_next_is_half_its_size():
    scheduler = PrefillScheduler(layout("prefill-0"), limits())
    scheduler.command(read(1, 17))
    finish(scheduler, next_step(scheduler), error=OUT_OF_MEMORY)
    assert events(scheduler, m.Closed) == [m.Closed(1, 1, "step", "MemoryError", shrunk=True)]
    assert scheduler.pool.counts().held == 0
    scheduler.command(read(1, 17))
    assert [len(work.tokens) for work in run(scheduler)] == [8, 8]


def test_a_step_that_fails_for_another_reason_shrinks_nothing():
    scheduler = PrefillScheduler(layout("prefill-0"), limits())
    scheduler.command(read(1, 17))
    finish(scheduler, next_step(scheduler), error=m.StepError("ValueError"))
    assert events(scheduler, m.Closed) == [m.Closed(1, 1, "step", "ValueError", shrunk=False)]
    scheduler.command(read(1, 17))
    assert [len(work.tokens) for work in run(scheduler)] == [16]


def test_nothing_enters_the_cache_behind_a_step_whose_reply_was_lost():
    scheduler = PrefillScheduler(layout("prefill-0", 2), limits())
    scheduler.command(read(1, 33))
    _, second = steps(scheduler)
    finish(scheduler, second)
    assert events(scheduler, m.Broken) == [m.Broken("lost_step", "step 1 never returned")]
    scheduler.command(m.Read(2, 1, [1] * 33, 0, DECODE))
    steps(scheduler)
    assert events(scheduler, m.Admitted) == [m.Admitted(2, 1, cached=0)]
