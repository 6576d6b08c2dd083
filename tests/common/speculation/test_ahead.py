from itertools import count

import pytest

from baton.common.messages import Open, Sample, Sampling, Work
from baton.common.speculation.ahead import AheadSpeculator
from baton.common.speculation.length import Prices
from baton.common.speculation.lookup import Lookup

CYCLE = [1, 2, 3, 4, 5, 6, 7] * 9
OPENED = Open(0, 1, CYCLE, len(CYCLE), Sampling(99), 0)


@pytest.fixture
def launched():
    """A speculator, and the way to read its first step, which draws a 1."""
    speculator = AheadSpeculator(Lookup(), Prices(knee_rows=128.0, stages=1), clock=count(1).__next__)
    speculator.begin(OPENED)
    work = Work(0, len(CYCLE) - 1, CYCLE[-1:], sample=True, draft_room=3)
    return speculator, speculator.launch([work], lambda: [Sample(1)], began=0.0)


@pytest.mark.parametrize(
    ("in_flight", "draft"),
    [(None, (2, 3, 4)), ([], (3, 4, 5)), ([2, 3], (5, 6, 7)), ([2, 9, 9], (4, 5, 6))],
    ids=["nothing", "no draft", "a draft that it expects to be accepted", "one that it expects to be rejected"],
)
def test_a_lookup_goes_on_from_what_the_work_in_flight_will_draw(launched, in_flight, draft):
    speculator, read = launched
    if in_flight is not None:
        speculator.launch([Work(0, len(CYCLE), [1, *in_flight], sample=True, drafted=len(in_flight))], list, began=0.0)
    assert read() == [Sample(1, draft=draft)]


@pytest.mark.parametrize("begins_anew", [False, True])
def test_a_request_that_ends_before_its_step_is_read_gets_no_draft(launched, caplog, begins_anew):
    speculator, read = launched
    speculator.end(0)
    if begins_anew:
        speculator.begin(OPENED)
    assert (read(), caplog.text) == ([Sample(1)], "")
