from baton.common import messages as m
from baton.router.dispatch.roll_call import MOST_UNANSWERED
from tests.router.dispatch.test_dispatcher import Router


def call_roll(router):
    router.dispatcher.call_roll(router.now)
    return router.take_commands()


def kinds(commands):
    return [type(command) for command in commands]


def test_an_idle_pipeline_is_not_asked():
    assert call_roll(Router()) == {}


def test_a_request_that_decode_does_not_know_goes_on_elsewhere_from_its_last_token():
    router = Router(replicas=2)
    router.submit("a")
    ((decode, (opened,)),) = router.grant().items()
    router.report(decode, m.Generated(opened.request, 1, 7))
    (query,) = call_roll(router)[decode]
    router.report(decode, m.Answered(0, missing=query.expected))
    commands = router.take_commands()
    assert commands.pop(decode) == [m.Abort(opened.request)]
    ((again,),) = commands.values()
    assert (again.attempt, again.tokens) == (2, [1, 2, 3, 7])
    assert router.dispatcher.totals.of(decode.id)["missing_requests"] == 1


def test_a_request_that_prefill_does_not_know_keeps_its_place_on_decode():
    router = Router(colocated=False)
    prefill, (decode,) = router.start("prefill-0"), router.pipelines
    router.submit("a")
    router.grant(remote=True)
    query = call_roll(router)[prefill][-1]
    router.report(prefill, m.Answered(0, missing=query.expected))
    commands = router.take_commands()
    assert (kinds(commands[prefill]), kinds(commands[decode])) == ([m.Abort], [m.Regrant])


def test_a_request_on_a_pipeline_that_never_answers_ends_with_an_error():
    router = Router()
    router.submit("a")
    for _ in range(3 * MOST_UNANSWERED):
        call_roll(router)
    assert not router.errors
    for _ in range(3):
        call_roll(router)
    (error,) = router.errors
    assert "decode-0 does not answer for it" in error.message


def test_a_request_may_wait_for_any_time_on_a_pipeline_that_knows_it():
    router = Router()
    router.submit("a")
    router.take_commands()
    (decode,) = router.pipelines
    for _ in range(3 * MOST_UNANSWERED):
        assert kinds(call_roll(router)[decode]) == [m.Query]
        router.report(decode, m.Answered(0))
