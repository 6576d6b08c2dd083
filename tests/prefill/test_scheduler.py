from collections import deque

from baton.common import messages as m
from baton.prefill.scheduler import PrefillScheduler
from tests.support.schedulers import events, finish, layout, limits, run, steps

DECODE = layout("decode-0")


def read(request, length, start=0):
    return m.Read(request, 1, [request] * length, start, DECODE)


def test_a_prompt_of_19_tokens_is_issued_as_16_and_2_while_the_first_is_in_flight():
    scheduler = PrefillScheduler(layout("prefill-0", 2), limits())
    scheduler.command(read(1, 19))
    assert [(work.start, len(work.tokens)) for step in steps(scheduler) for work in step.works] == [(0, 16), (16, 2)]


def test_eight_chunks_pass_four_stages_in_eleven_slots():
    scheduler = PrefillScheduler(layout("prefill-0", 4), limits())
    scheduler.command(read(1, 8 * 16 + 1))
    stages, slots = deque([scheduler.next_step(0), None, None, None]), 0
    while any(stages):
        slots += 1
        if step := stages.pop():
            finish(scheduler, step)
        stages.appendleft(scheduler.next_step(0))
    assert (slots, scheduler.counters["steps"]) == (11, 8)


def test_chunks_shrink_as_attention_grows_and_keep_their_cost():
    scheduler = PrefillScheduler(
        layout("prefill-0"), limits(blocks=256, chunk_tokens=512, attention_knee=1000.0, credit_tokens=4096)
    )
    scheduler.command(read(1, 2400))
    works = run(scheduler)[:-1]
    costs = [len(work.tokens) * (1000 + work.start + len(work.tokens) / 2) for work in works]
    assert len(works[0].tokens) == 512 > 2 * len(works[-1].tokens)
    assert 0.9 * costs[0] < min(costs) <= max(costs) == costs[0]


def test_a_short_prompt_passes_a_long_one_but_a_stream_of_them_cannot_starve_it():
    scheduler = PrefillScheduler(layout("prefill-0"), limits(blocks=512, max_running=512, credit_tokens=10_000))
    scheduler.command(read(1, 161))
    order = []
    for request in range(2, 100):
        scheduler.command(read(request, 17))
        step = scheduler.next_step(0)
        order += [work.request for work in step.works]
        finish(scheduler, step)
    assert order[:3] == [2, 3, 4]
    assert order.count(1) == 10


def test_no_chunk_is_issued_without_credit_and_a_release_gives_it_back():
    scheduler = PrefillScheduler(layout("prefill-0"), limits(credit_tokens=32))
    scheduler.command(read(1, 100))
    assert len(run(scheduler)) == 2
    scheduler.command(m.Release(1, 1, 0))
    assert [work.start for work in run(scheduler)] == [32]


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
    finish(scheduler, scheduler.next_step(0), error="MemoryError")
    assert events(scheduler, m.Closed) == [m.Closed(1, 1, "step", "MemoryError", shrunk=True)]
    assert scheduler.pool.counts().held == 0
    scheduler.command(read(1, 17))
    assert [len(work.tokens) for work in run(scheduler)] == [8, 8]


def test_nothing_enters_the_cache_behind_a_step_whose_reply_was_lost():
    scheduler = PrefillScheduler(layout("prefill-0", 2), limits())
    scheduler.command(read(1, 33))
    _, second = steps(scheduler)
    finish(scheduler, second)
    assert events(scheduler, m.Broken) == [m.Broken("step 1 never returned")]
    scheduler.command(m.Read(2, 1, [1] * 33, 0, DECODE))
    steps(scheduler)
    assert events(scheduler, m.Admitted) == [m.Admitted(2, 1, cached=0)]
