import pytest

from baton.common import messages as m
from baton.router.backend import OverloadedError, Prompt
from baton.router.dispatch.dispatcher import Dispatcher
from baton.router.dispatch.records import MAX_BACKLOG_BYTES, Pipeline
from baton.router.dispatch.settings import Settings
from baton.router.dispatch.traces import RECENT_PROMPTS
from baton.router.dispatch.waits import Backlog
from tests.support.schedulers import layout

STATUS = m.Status(m.Blocks(0, 0, 0, 0), 0, 0, {})


class Router:
    """A dispatcher whose decode pipelines are played by the test."""

    def __init__(self, replicas=1, max_queued=100, colocated=True, **settings):
        self.dispatcher = Dispatcher(Settings(max_queued, **settings), colocated=colocated)
        self.now, self.errors = 0, []
        self.failed, self.commands = [], {}
        self.pipelines = [self.start(f"decode-{number}") for number in range(replicas)]

    def start(self, name="decode-0"):
        pipeline = Pipeline(name.partition("-")[0], layout(name))
        self.dispatcher.pipeline_up(pipeline)
        self.report(pipeline, m.Prefixes(terms=m.CacheTerms(16, least_tokens=64, chunk_tokens=256)))
        return pipeline

    def submit(self, name, prompt=(1, 2, 3), n=1, prompts=1, priority=0, **sampling):
        settings = m.Sampling(4, **sampling)
        batch = [Prompt(name, list(prompt), settings, index, n, priority=priority) for index in range(prompts)]
        self.dispatcher.submit(batch, 0)

    def flush(self):
        outputs = self.dispatcher.take_outputs(self.now)
        self.errors += [event.error for _, _, event in outputs.deliveries if isinstance(event, m.Failed)]
        self.failed += [prompt.call_id for prompt, _, event in outputs.deliveries if isinstance(event, m.Failed)]
        for pipeline, commands in outputs.commands.items():
            self.commands.setdefault(pipeline, []).extend(commands)

    def take_commands(self):
        self.flush()
        commands, self.commands = self.commands, {}
        return commands

    def report(self, pipeline, *events):
        self.dispatcher.report(pipeline, m.Report(list(events), STATUS), self.now)

    def grant(self, remote=False):
        """Grant what was opened, and return it by pipeline."""
        opened = {}
        for pipeline, commands in self.take_commands().items():
            for command in commands:
                if isinstance(command, m.Open):
                    opened.setdefault(pipeline, []).append(command)
                    self.report(pipeline, m.Granted(command.request, command.attempt, 0, remote))
        return opened

    def crash(self):
        self.dispatcher.pipeline_down(self.pipelines[0], 0, "killed")
        self.pipelines[0] = self.start()
        self.flush()


def test_only_requests_without_a_grant_count_against_the_queue():
    router = Router(max_queued=2)
    router.submit("a")
    router.submit("b")
    with pytest.raises(OverloadedError, match="--max-queued-requests is 2"):
        router.submit("c")
    router.grant()
    router.submit("c")
    assert (router.dispatcher.queue.queued, router.dispatcher.queue.running) == (1, 2)


@pytest.mark.parametrize(
    ("heavy", "least_bytes"),
    [
        ({"prompt": range(8000), "n": 1, "prompts": 256}, 8000 * 40),
        ({"grammar": "x" * 2**18}, 2**18),
        ({"logit_bias": tuple((token, 1.0) for token in range(4096))}, 4096 * 100),
    ],
    ids=["prompt", "grammar", "logit_bias"],
)
def test_a_pipeline_is_sent_no_more_of_the_queue_than_it_has_memory_for(heavy, least_bytes):
    router = Router()
    router.submit("a", **{"n": 128, "prompts": 2} | heavy)
    router.submit("b")
    rounds = []
    while opened := router.grant():
        rounds.append([each.request for each in opened[router.pipelines[0]]])
    assert (max(map(len, rounds)) - 1) * least_bytes < MAX_BACKLOG_BYTES
    assert 257 in rounds[0], "the second call waited for the first"
    assert [request for requests in rounds for request in requests if request != 257] == list(range(1, 257))


def test_a_request_is_running_until_its_last_choice_ends():
    router = Router()
    router.submit("a", n=2)
    router.grant()
    router.report(router.pipelines[0], m.Generated(1, 1, 9, finish="stop"))
    assert router.dispatcher.queue.running == 1
    router.report(router.pipelines[0], m.Generated(2, 1, 9, finish="stop"))
    assert router.dispatcher.queue.running == 0


def test_each_prompt_of_a_batch_counts_against_what_the_router_remembers():
    router = Router()
    for name, prompts in (("a", 1), ("b", RECENT_PROMPTS + 1), ("c", RECENT_PROMPTS - 1), ("d", 1)):
        router.submit(name, prompts=prompts)
        router.dispatcher.abort(name, None, None, 0)
        assert len(router.dispatcher.trace_log.traces(name)) == prompts
    assert list(router.dispatcher.trace_log.recent) == ["c", "d"]


def test_a_request_follows_its_prefix_and_a_new_one_goes_where_the_load_is_least():
    router = Router(replicas=2)
    homes = []
    for name, prompt in (("a", [1] * 640), ("b", [2] * 64), ("c", [1] * 700), ("d", [3] * 64)):
        router.submit(name, prompt)
        homes += [pipeline.id for pipeline in router.grant()]
    assert homes == ["decode-0", "decode-1", "decode-0", "decode-1"]


def test_a_stream_continues_with_the_tokens_that_were_sent():
    router = Router()
    router.submit("a")
    router.grant()
    router.report(router.pipelines[0], m.Generated(1, 1, 9))
    router.crash()
    (opened,) = router.grant()[router.pipelines[0]]
    assert (opened.attempt, opened.tokens, opened.prompt_length) == (2, [1, 2, 3, 9], 3)


def test_a_request_that_kills_its_pipeline_a_chunk_later_each_time_takes_no_other_with_it():
    router = Router()
    router.submit("poison", range(100))
    router.submit("innocent")
    for progress in (16, 32, 48, 48, 48):
        opened = router.grant()[router.pipelines[0]]
        router.report(router.pipelines[0], m.Committed(1, opened[0].attempt, 0, progress, "decode-0"))
        router.crash()
    assert router.failed == ["poison"]
    assert [(each.request, each.attempt, each.isolated) for each in router.grant()[router.pipelines[0]]] == [
        (2, 3, True)
    ]


@pytest.mark.parametrize(("shrunk", "attempts"), [(False, 3), (True, 48)])
def test_retries_end_but_a_step_that_can_still_shrink_gets_more_of_them(shrunk, attempts):
    router = Router()
    router.submit("a")
    while opened := router.grant():
        (last,) = opened[router.pipelines[0]]
        router.report(router.pipelines[0], m.Closed(1, last.attempt, "step", "MemoryError", shrunk))
    assert (router.failed, last.attempt) == (["a"], attempts)


def test_a_request_that_kills_its_pipeline_before_its_grant_is_reported_takes_no_other_with_it():
    router, crashes = Router(), 0
    router.submit("innocent")
    router.submit("poison")
    while "poison" not in router.failed:
        commands = router.take_commands()[router.pipelines[0]]
        opened = {each.request: each for each in commands if isinstance(each, m.Open)}
        if innocent := opened.get(1):
            router.report(router.pipelines[0], m.Granted(1, innocent.attempt, 0, False))
        if 2 in opened:
            router.crash()
            assert (crashes := crashes + 1) <= 5
        else:
            router.report(router.pipelines[0], m.Generated(1, innocent.attempt, 9, finish="stop"))
    assert router.failed == ["poison"]


def sent(router, kind):
    """The pipeline and the command, for each of that kind."""
    commands = router.take_commands().items()
    return [(pipeline, each) for pipeline, sent in commands for each in sent if isinstance(each, kind)]


def test_every_prefill_pipeline_gets_work_whatever_the_ratio_of_roles():
    router = Router(colocated=False)
    prefills = [router.start(f"prefill-{number}") for number in range(5)]
    for number in range(20):
        router.submit(str(number), [number] * 100)
    router.grant(remote=True)
    assert [len(prefill.requests) for prefill in prefills] == [4] * 5


def test_a_batch_beyond_the_limit_leaves_half_of_the_queue_to_others():
    router = Router(max_queued=100)
    router.submit("batch", prompts=1500)
    for number in range(50):
        router.submit(str(number))
    with pytest.raises(OverloadedError):
        router.submit("one too many")


def test_calls_that_wait_in_the_router_go_by_priority_and_then_take_turns():
    router = Router()
    router.dispatcher.pipeline_down(router.pipelines[0], 0, None)
    for name, priority in (("a", 0), ("late", 1), ("b", 0), ("urgent", -1)):
        router.submit(name, prompts=2, priority=priority)
    decode = router.start()
    names = [decode.requests[each.request].prompt.call_id for _, each in sent(router, m.Open)]
    assert names == ["urgent", "urgent", "a", "b", "a", "b", "late", "late"]


def test_a_request_moves_off_a_decode_pipeline_that_prefill_cannot_reach_and_new_ones_avoid_it():
    router = Router(replicas=2, colocated=False)
    prefill = router.start("prefill-0")
    router.submit("a")
    (cut_off,) = router.grant(remote=True)
    router.report(prefill, m.Closed(1, 1, "transfer", "no answer", unreachable=True))
    router.submit("b")
    assert [(pipeline is cut_off, each.request) for pipeline, each in sent(router, m.Open)] == [(False, 1), (False, 2)]
    router.now = 301
    router.flush()
    router.submit("c", [9] * 50)
    assert [pipeline for pipeline, _ in sent(router, m.Open)] == [cut_off]


def test_decode_reads_the_prompts_itself_once_prefill_has_been_down_for_a_timeout():
    router = Router(colocated=False)
    router.submit("a")
    router.grant(remote=True)
    router.now = 29
    assert not sent(router, m.Regrant)
    assert router.dispatcher.backlog()["prefill"].requests == 1
    assert router.dispatcher.trace_log.traces("a")[0].timeline[-1]["cause"] == "down"
    router.now = 30
    assert [each.local for _, each in sent(router, m.Regrant)] == [True]
    router.start("prefill-0")
    router.flush()
    router.submit("b")
    assert [each.local for _, each in sent(router, m.Open)] == [False]


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(("problem", "deadline"), [(None, 600), ("The weights have changed.", 40)])
def test_a_request_that_needs_a_role_that_stays_down_gets_an_error(role, problem, deadline):
    router = Router(replicas=int(role == "prefill"), colocated=role == "decode", local_fallback=False)
    router.submit("a")
    router.grant(remote=True)
    if problem:
        router.dispatcher.outages.note_problem(role, problem, 10)
    for router.now in (deadline - 1, deadline):
        assert not router.failed
        router.flush()
    (error,) = router.errors
    assert error.code == "unavailable" and f"No {role} pipeline" in error.message and (problem or "") in error.message


@pytest.mark.parametrize(("guilty", "most_crashes"), [(None, 2), (1, 2 + 7), (37, 2 + 7), (64, 2 + 7)])
def test_a_guilty_request_among_64_is_found_in_a_logarithmic_number_of_rounds(guilty, most_crashes):
    router, rounds, crashes = Router(), 0, 0
    for number in range(1, 65):
        router.submit(str(number))
    while opened := router.grant().get(router.pipelines[0]):
        rounds += 1
        if crashes < 2 or any(each.request == guilty for each in opened):
            crashes += 1
            router.crash()
        else:
            router.report(
                router.pipelines[0], *(m.Generated(each.request, each.attempt, 9, finish="stop") for each in opened)
            )
    assert router.dispatcher.idle and router.failed == ([str(guilty)] if guilty else [])
    assert crashes <= most_crashes and rounds <= 2 * most_crashes


def test_a_suspect_is_not_given_up_for_the_crashes_of_a_client_that_keeps_sending_poison():
    router = Router()
    router.submit("innocent")
    for crash in range(10):
        if crash >= 2:
            router.submit(f"poison {crash}")
        opened = router.grant()[router.pipelines[0]]
        if crash >= 2 and [each.request for each in opened] == [1]:
            break
        router.crash()
    router.report(router.pipelines[0], m.Generated(1, opened[0].attempt, 9))
    assert (router.failed, crash) == ([], 3)
    assert router.grant(), "the others go on once it is cleared"


def test_only_a_request_that_has_had_a_grant_skips_the_queue_after_a_crash():
    router = Router()
    router.submit("running")
    router.grant()
    router.submit("waiting")
    router.take_commands()
    router.crash()
    assert [each.resumed for _, each in sent(router, m.Open)] == [True, False]


def test_a_replacement_that_is_under_way_again_gets_the_longer_deadline():
    router = Router(replicas=0)
    router.submit("a")
    router.flush()
    router.dispatcher.outages.note_problem("decode", "No room.", 10)
    router.dispatcher.outages.note_problem("decode", None, 20)
    router.now = 100
    router.flush()
    assert not router.failed


def test_waiting_is_charged_to_the_role_that_causes_it():
    router = Router()
    for name, length in (("a", 10), ("b", 20), ("c", 40)):
        router.submit(name, [1] * length)
    causes = ("prefill", "prefill", "decode_memory")
    router.report(router.pipelines[0], *(m.Waiting(number, 1, cause) for number, cause in enumerate(causes, 1)))
    assert router.dispatcher.backlog() == {"prefill": Backlog(2, 30), "decode": Backlog(1, 40)}
    router.grant()
    assert router.dispatcher.backlog() == {"prefill": Backlog(0, 0), "decode": Backlog(0, 0)}


def test_tokens_that_prefill_must_replay_count_as_its_load():
    router = Router(colocated=False)
    prefill = router.start("prefill-0")
    router.submit("a", prompt=range(1000))
    (opened,) = router.take_commands()[router.pipelines[0]]
    router.report(router.pipelines[0], m.Granted(opened.request, opened.attempt, 960, True, replay=900))
    assert prefill.load == 1000 - 60
