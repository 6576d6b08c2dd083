from baton.common import messages as m
from baton.router.dispatch.fleet import VERSION_GONE, Versions
from baton.router.dispatch.numbers import RequestNumbers
from tests.router.dispatch.test_dispatcher import Router


def test_request_numbers_order_by_arrival_across_routers_and_never_repeat_when_a_clock_is_set_back():
    first, second, now = RequestNumbers(7, 1024), RequestNumbers(2, 1024), 2e9
    batch, tied, later = first.take(3, now), second.take(3, now), second.take(1, now + 1)
    after_a_step_back = first.take(1, now - 60)
    assert tied[0] < batch[0] < batch[2] < after_a_step_back[0] < later[0] < 2**63
    assert len({*batch, *tied}) == 6


def test_a_request_goes_where_other_routers_have_put_least():
    router = Router(replicas=2)
    router.pipelines[0].others_load = 10_000
    for name in "abc":
        router.submit(name, [ord(name)] * 3)
    assert list(router.grant()) == [router.pipelines[1]]


def test_a_suspect_waits_for_its_routers_turn():
    router = Router()
    router.dispatcher.set_peers(has_peers=True, has_turn=False)
    router.submit("a")
    for _ in range(2):
        assert router.grant() and not router.dispatcher.wants_trial
        router.crash()
    assert router.dispatcher.wants_trial and not router.grant()
    router.dispatcher.set_peers(has_peers=True, has_turn=True)
    assert [each.isolated for each in router.grant()[router.pipelines[0]]] == [True]


def test_a_call_keeps_its_version_through_a_retry_and_fails_rather_than_change_it():
    router = Router(replicas=3)
    first, second, new = router.pipelines
    new.version, dispatcher = "new", router.dispatcher
    router.submit("old call")
    assert list(router.grant()) == [first]
    dispatcher.set_versions(Versions("new", frozenset({("", "decode"), ("new", "decode")})), 0)
    router.submit("new call")
    assert (list(router.grant()), dispatcher.versions_in_use()) == ([new], {"", "new"})
    router.report(first, m.Generated(1, 1, 9))
    dispatcher.pipeline_down(first, 0, None)
    assert list(router.grant()) == [second]
    dispatcher.set_versions(Versions("new", frozenset({("new", "decode")})), 0)
    assert (router.grant(), router.errors, dispatcher.versions_in_use()) == ({}, [VERSION_GONE], {"new"})
