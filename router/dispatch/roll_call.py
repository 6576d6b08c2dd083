"""A router's check that each request it waits on is known to the pipeline that should have it.

No fault that Baton knows of loses a request, so this is the net under the bugs that it does not know of.

A stream is ordered both ways, and a pipeline sends an event for each sequence that it drops unasked. So the commands
of an attempt arrive before the roll call that names it, and the event that ends it arrives before the answer. An
attempt that is missing in the answer, and is still the present one, is therefore lost. No clock is involved.

It compares only who has which attempt. So it does not notice one lost message about an attempt that both sides know,
such as a `Granted` or a `Supply`.
"""

from baton.common import messages as m
from baton.common.scheduler.switchboard import TIMEOUTS_OF_SILENCE
from baton.router.dispatch.records import Pipeline, Request

CALLS_PER_TIMEOUT = 6
# Longer than a stream may be silent, so that a slow step or a cut network is named as what it is.
MOST_UNANSWERED = (TIMEOUTS_OF_SILENCE + 2) * CALLS_PER_TIMEOUT


def query(pipeline: Pipeline) -> m.Query:
    expected = tuple((number, request.attempt.number) for number, request in pipeline.requests.items())
    return m.Query(0, audit=False, expected=expected)


def lost_requests(pipeline: Pipeline, answer: m.Answered) -> list[Request]:
    lost = []
    for number, attempt in answer.missing:
        request = pipeline.requests.get(number)
        if request and request.attempt.number == attempt:
            lost.append(request)
    return lost
