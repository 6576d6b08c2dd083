import pytest

from baton.common import messages as m
from baton.common.retention import Group, Keeps, Paging, Retention
from baton.common.scheduler.pool import BlockPool
from baton.common.scheduler.tables import Tables
from baton.decode.scheduler import DecodeScheduler
from tests.support.schedulers import layout, limits, run


def sliding_and_full(window):
    return Paging(16, (Group(), Group(Retention(Keeps.WINDOW, window), pages=5)), ahead_tokens=32)


@pytest.mark.parametrize("points", [[4095], [4080, 4095], [1500, 3000, 4080, 4095], [1000, 2000, 3500, 4095]])
def test_a_request_that_has_received_its_prompt_holds_what_the_plan_counts(points):
    paging, pool = sliding_and_full(1024), BlockPool(4096)
    tables = Tables(pool, paging)
    assert tables.open(tables.last_resume_point([]), 4096, receives=True)
    for last, point in zip([0, *points], points, strict=False):
        tables.make_room_for_point(last, point)
        tables.point(last, point)
        tables.slide(point, [], [])
    assert tables.reach == 4096
    assert pool.counts().held <= paging.pages_while_generating(4096)


@pytest.mark.parametrize("window", [24, 32])
def test_the_next_turn_finds_a_long_answer_cached_wherever_in_a_block_it_ends(window):
    for answer in range(80, 96):
        scheduler = DecodeScheduler(layout("decode-0"), limits(paging=sliding_and_full(window), pages=256))
        scheduler.command(m.Open(1, 1, [1] * 40, 40, m.Sampling(answer), local=True))
        run(scheduler)
        turn = [1] * 40 + [7] * answer + [2] * 10
        scheduler.command(m.Open(2, 1, turn, len(turn), m.Sampling(1), local=True))
        assert run(scheduler)[0].start == (40 + answer - 1) // 16 * 16
