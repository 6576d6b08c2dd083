from baton.common import messages as m
from baton.router.backend import Prompt
from baton.router.controls import Controls
from baton.router.dispatch.fleet import Versions
from baton.router.dispatch.holding import ABORTED
from tests.router.dispatch.test_dispatcher import Router


def tell(router, version="", **controls):
    for pipeline in router.pipelines:
        pipeline.version = version
    router.dispatcher.set_versions(Versions(version, frozenset({(version, "decode")}), Controls(**controls)), 0)


def running(**fields):
    """A router whose one request has had the token 9."""
    router, prompt = Router(), Prompt("a", [1, 2, 3], m.Sampling(4), **fields)
    router.dispatcher.submit([prompt], 0)
    ((pipeline, (opened,)),) = router.grant().items()
    router.report(pipeline, m.Generated(opened.request, 1, 9))
    return router, prompt, opened


def test_a_paused_call_leaves_its_pipeline_and_goes_on_with_its_tokens_under_the_next_version():
    router, prompt, opened = running()
    tell(router, paused=True)
    router.submit("arrives meanwhile")
    assert router.take_commands() == {router.pipelines[0]: [m.Abort(opened.request)]}
    assert not router.dispatcher.versions_in_use()
    tell(router, "new", paused=True)
    assert not router.take_commands()
    tell(router, "new", weight_versions={"new": "step 7"})
    resumed, later = router.grant()[router.pipelines[0]]
    assert (list(resumed.tokens), resumed.version, later.version) == ([1, 2, 3, 9], "new", "new")
    assert (prompt.weight_version, router.errors) == ("step 7", [])


def test_a_pause_that_aborts_ends_the_calls_so_far_and_not_those_that_come_during_it():
    router, _, _ = running()
    tell(router, paused=True, aborts=1)
    router.submit("b")
    tell(router, "new", paused=True, aborts=1)
    assert (router.grant(), router.failed, router.errors) == ({}, ["a"], [ABORTED])
    tell(router, "new", aborts=1)
    assert router.grant()


def test_calls_wait_until_both_the_pause_and_the_release_of_memory_are_over():
    router, _, _ = running()
    tell(router, paused=True, released=frozenset({"kv_cache"}))
    tell(router, released=frozenset({"kv_cache"}))
    assert not router.grant()
    tell(router)
    assert router.grant()


def test_an_abort_names_a_whole_rid_or_reply_id():
    router, _, _ = running(rid="mine-10")
    router.submit("b")
    for name, ended in (("mine-1", []), ("mine-10", ["a"]), ("b", ["a", "b"])):
        router.dispatcher.abort_by_name(name, 0)
        router.flush()
        assert router.failed == ended
    assert router.dispatcher.idle
