"""A fetch can only save time. However it fails, the request goes on from what has come, and nobody is blamed."""

import pytest

from baton.common import messages as m
from baton.router.dispatch.names import PromptNames
from tests.router.dispatch.test_dispatcher import Router, sent

PROMPT = list(range(1025))


@pytest.fixture
def fetching():
    """Request 1 is on decode-0, and has had 256 of the 1,024 tokens that the busy decode-1 has."""
    router = Router(replicas=2)
    decode, source = router.pipelines
    router.report(source, m.Prefixes(gained=PromptNames(PROMPT, b"", source.terms).rows.tobytes()))
    source.others_load = 100_000
    router.submit("a", PROMPT)
    assert list(router.grant(remote=True)) == [decode]
    assert [(pipeline, each.cached_only) for pipeline, each in sent(router, m.Read)] == [(source, True)]
    router.report(decode, m.Committed(1, 1, 0, 256, source.id))
    return router, decode, source


@pytest.mark.parametrize("how", ["crashes", "freezes", "has no more", "drops it", "sends a bad piece"])
def test_a_request_goes_on_without_blame_if_its_source(fetching, how):
    router, decode, source = fetching
    if how == "crashes":
        router.dispatcher.pipeline_down(source, 0, "killed")
    elif how == "freezes":
        router.dispatcher.call_roll(0)
        assert not sent(router, m.Regrant)
        router.dispatcher.call_roll(0)
    elif how == "has no more":
        router.report(source, m.Admitted(1, 1, 256))
    elif how == "drops it":
        router.report(source, m.Closed(1, 1, "preempted"))
    else:
        router.report(decode, m.Closed(1, 1, "transfer"))
    assert sent(router, m.Regrant) == [(decode, m.Regrant(1, 2, local=True))]
    request = decode.requests[1]
    assert (request.failures.count, request.trace.attempts, source.requests) == (0, 1, {})
    assert request.trace.cached_from == {"pipeline": 256}


def test_a_wait_for_a_prefix_at_the_source_lasts_only_while_the_source_answers(fetching):
    router, _, source = fetching
    router.report(source, m.Waiting(1, 1, "prefix"))
    for _ in range(5):
        router.dispatcher.call_roll(0)
        router.report(source, m.Answered(0))
    assert not sent(router, m.Regrant)
    for _ in range(3):
        router.dispatcher.call_roll(0)
    assert sent(router, m.Regrant)
