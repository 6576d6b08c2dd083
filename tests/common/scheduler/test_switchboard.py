import pytest

from baton.common import messages as m
from baton.common.scheduler.holdings import Holdings
from baton.common.scheduler.switchboard import Switchboard, decode_load
from tests.support.schedulers import limits

STATUS = m.Status(m.Blocks(1, 1, 0, 0), 0, 0, {})
TIMEOUT = 10


class Stream:
    def __init__(self, router):
        self.router, self.reports, self.dropped = router, [], False
        self.send = self.reports.append

    def drop(self):
        self.dropped = True


@pytest.fixture
def pipeline():
    """Routers 0 and 1 have opened requests 10 and 11."""
    obeyed, streams = [], [Stream(0), Stream(1)]
    board = Switchboard(obeyed.append, TIMEOUT, Holdings(limits()))
    for stream in streams:
        board.connect(stream, 0)
        board.commands(stream, [m.Open(10 + stream.router, 1, [5] * (1 + stream.router), 1, m.Sampling(1))], 0)
    board.report([], lambda: STATUS, to_all=False)
    for heard in (obeyed, *(stream.reports for stream in streams)):
        heard.clear()
    return board, obeyed, *streams


def test_a_router_hears_its_own_events_and_answers_and_the_load_of_the_others(pipeline):
    board, _, first, second = pipeline
    board.report([m.Generated(10, 1, 7)], lambda: STATUS, to_all=False)
    assert first.reports == [m.Report([m.Generated(10, 1, 7)], STATUS, decode_load(2))]
    assert not second.reports, "another router's tokens cost it nothing"
    board.commands(second, [m.Query(1)], 0)
    board.commands(first, [m.Query(2), m.Abort(10)], 0)
    broken = m.Broken("audit", "")
    board.report([m.Answered(1), m.Answered(2), m.Generated(10, 1, 7), broken], lambda: STATUS, to_all=False)
    assert first.reports[-1].events == [m.Answered(2), broken]
    assert second.reports == [m.Report([m.Answered(1), broken], STATUS, 0)]


@pytest.mark.parametrize("how", ["ends", "goes silent", "is replaced"])
def test_a_stream_that_is_lost_takes_its_own_requests_and_no_others(pipeline, how):
    board, obeyed, first, second = pipeline
    board.commands(second, [], 1)
    board.drop_silent(3 * TIMEOUT - 1)
    assert not obeyed
    if how == "ends":
        board.disconnect(first)
    elif how == "goes silent":
        board.drop_silent(3 * TIMEOUT)
    else:
        board.connect(Stream(first.router), 1)
    board.commands(first, [m.Open(12, 1, [5], 1, m.Sampling(1))], 1)
    assert (obeyed, first.dropped, second.dropped) == ([m.Abort(10)], True, False)


def test_after_the_weights_change_a_router_that_missed_the_pause_loses_its_stream_and_runs_nothing(pipeline):
    board, obeyed, first, second = pipeline
    board.commands(first, [m.Abort(10)], 0)
    board.take_only("new")
    assert (first.dropped, second.dropped, obeyed) == (False, True, [m.Abort(10), m.Abort(11)])
    obeyed.clear()
    new, old = (m.Open(12, 1, [5], 1, m.Sampling(1), version=version) for version in ("new", "old"))
    board.commands(first, [new, m.Abort(12), old], 0)
    assert (first.dropped, obeyed) == (True, [new, m.Abort(12)])
