"""The router's state machine. Calls, changes of the fleet and reports go in, and `Outputs` come out.

`lifecycle.py` moves the requests, and `reports.py` reads what the pipelines say about them.
"""

from collections.abc import Collection, Iterator, Sequence

from baton.common import messages as m
from baton.common.scheduler.keys import digest_salt
from baton.common.tokens import SharedPrompt, Tokens
from baton.router.backend import Prompt
from baton.router.dispatch import holding, roll_call
from baton.router.dispatch.departures import Departures
from baton.router.dispatch.fleet import VERSION_GONE, Fleet, Versions
from baton.router.dispatch.flushes import Flushes
from baton.router.dispatch.lifecycle import Lifecycle
from baton.router.dispatch.numbers import RequestNumbers
from baton.router.dispatch.outputs import Outputs
from baton.router.dispatch.placement import Policy, by_prefix_and_load, divide_among_routers
from baton.router.dispatch.records import Phase, Pipeline, Request
from baton.router.dispatch.reports import ReportHandler
from baton.router.dispatch.settings import Settings
from baton.router.dispatch.traces import Outcome, Trace
from baton.router.dispatch.waits import Backlog

_ROLL_CALLS_FOR_A_FETCH = 2  # without a commit


class Dispatcher:
    def __init__(self, settings: Settings, colocated: bool, policy: Policy = by_prefix_and_load) -> None:
        self.fleet = Fleet(settings, colocated)
        self.pipelines, self.outages = self.fleet.pipelines, self.fleet.outages
        self._lifecycle = lifecycle = Lifecycle(settings, self.fleet, policy)
        self.queue, self.trace_log, self.totals = lifecycle.queue, lifecycle.trace_log, lifecycle.totals
        self._waits, self._placement, self._retries = lifecycle.waits, lifecycle.placement, lifecycle.retries
        self.prefixes = lifecycle.sharing.index
        self._reports = ReportHandler(settings, lifecycle)
        self.flushes = Flushes(self.fleet, lifecycle.send)
        self._departures = Departures(self.fleet, lifecycle.send)
        self._router, self._routers = settings.router, {settings.router}
        self._numbers = RequestNumbers(settings.router, settings.most_routers)

    @property
    def idle(self) -> bool:
        return not self._lifecycle.calls

    def backlog(self) -> dict[m.Role, Backlog]:
        return self._waits.backlog()

    def requests(self) -> Iterator[Request]:
        return (request for requests in self._lifecycle.calls.values() for request in requests.values())

    def versions_in_use(self) -> frozenset[str]:
        versions = (next(iter(requests.values())).prompt.version for requests in self._lifecycle.calls.values())
        return frozenset(version for version in versions if version is not None)

    @property
    def holds_calls(self) -> bool:
        """Whether a call waits because no version serves."""
        return self.fleet.versions.serving is None and any(each.prompt.version is None for each in self.queue.new)

    @property
    def wants_trial(self) -> bool:
        return self._retries.has_suspects

    def take_outputs(self, now: float) -> Outputs:
        """Call after any input, and from time to time while there is an outage."""
        self._placement.forget_old_cuts(now)
        self._check_outages(now)
        self._lifecycle.advance_waiting(now)
        outputs, self._lifecycle.outputs = self._lifecycle.outputs, Outputs()
        return outputs

    def send(self, pipeline: Pipeline, command: m.Command) -> None:
        self._lifecycle.send(pipeline, command)

    # Inputs from the request path

    def submit(self, prompts: Sequence[Prompt], now: float) -> None:
        self.queue.check_room(len(prompts))
        numbers = self._numbers.take(sum(prompt.n for prompt in prompts), now)
        call = m.Call(numbers[0], prompts[0].priority, digest_salt(prompts[0].cache_salt))
        unused = iter(numbers)
        for prompt in prompts:
            first = self._add_request(next(unused), call, prompt, 0, None, now)
            self.trace_log.add(first.trace)
            if prompt.top_logprobs is not None:
                first.prompt_logprobs = []
            for choice in range(1, prompt.n):
                self._add_request(next(unused), call, prompt, choice, first, now)
        self._lifecycle.open_new_requests(now)
        for request in self._lifecycle.calls[prompts[0].call_id].values():
            if request.phase is Phase.QUEUED:
                self._waits.begin(request, "queue", now)

    def abort(self, call_id: str, index: int | None, choice: int | None, now: float) -> None:
        # The request path ends a single choice only when that choice has met a stop string.
        outcome: Outcome = "aborted" if choice is None else "stop"
        for request in list(self._lifecycle.calls.get(call_id, {}).values()):
            if index in (None, request.prompt.index) and choice in (None, request.choice):
                self._lifecycle.end(request, outcome, now)

    def abort_by_name(self, name: str | None, now: float) -> None:
        holding.abort(self._lifecycle, name, now)

    def fail(self, call_id: str, error: m.Error, now: float) -> None:
        for request in list(self._lifecycle.calls.get(call_id, {}).values()):
            self._lifecycle.fail(request, error, now)

    def _add_request(
        self, number: int, call: m.Call, prompt: Prompt, choice: int, first: Request | None, now: float
    ) -> Request:
        trace = Trace(prompt.call_id, len(prompt.tokens), now, choice, prompt.client_request_id)
        shared = first.tokens.prompt if first else SharedPrompt(prompt.tokens)
        request = Request(number, call, prompt, choice, Tokens(shared), trace, first)
        self._lifecycle.calls.setdefault(prompt.call_id, {})[request.number] = request
        self.queue.add(request)
        return request

    # Inputs from the supervisor

    def pipeline_up(self, pipeline: Pipeline) -> None:
        self.pipelines[pipeline.role].append(pipeline)
        divide_among_routers(self.pipelines[pipeline.role], self._router, self._routers)
        self.prefixes.add(pipeline)
        self.totals.follow(pipeline)
        self.flushes.greet(pipeline)
        self._departures.greet(pipeline)
        pipeline.unanswered_roll_calls = 0
        self._lifecycle.may_advance = True

    def pipeline_down(self, pipeline: Pipeline, now: float, failure: str | None) -> None:
        """Its epoch is over. Without a `failure` it was retired on purpose, and nobody is to blame."""
        self.stream_down(pipeline, now, failure)
        self.totals.retire(pipeline)
        self._departures.announce(pipeline)

    def stream_down(self, pipeline: Pipeline, now: float, failure: str | None) -> None:
        """Move its requests elsewhere. It may still serve other routers, and come up here again."""
        if pipeline not in self.pipelines[pipeline.role]:
            return
        self.pipelines[pipeline.role].remove(pipeline)
        self.prefixes.remove(pipeline)
        self._check_outages(now)
        for request in [each for each in pipeline.requests.values() if each.fetches_from(pipeline)]:
            self._lifecycle.end_fetch(request, now)
        requests = [request for _, request in sorted(pipeline.requests.items())]
        for request in requests:
            crashed = failure is not None
            request.trace.mark(now, "lost", pipeline.id, crashed=crashed, last_token=request.trace.last_token)
            if crashed:
                assert request.stay
                beside_others = len(requests) > 1 or self._retries.has_peers
                self._retries.note_crash(request, has_run=request.stay.granted, beside_others=beside_others)
        for request in requests:  # only now are all the suspects known
            self._lifecycle.retry(request, pipeline, failure, now, keep_stay=pipeline.role == "prefill")
        self._lifecycle.outputs.commands.pop(pipeline, None)  # it drops a lost stream's requests by itself

    def set_colocated(self, colocated: bool) -> None:
        self.fleet.colocated = colocated
        self._lifecycle.may_advance = True

    def set_versions(self, versions: Versions, now: float) -> None:
        before, self.fleet.versions = self.fleet.versions, versions
        self._lifecycle.may_advance = True
        holding.follow(self._lifecycle, before.controls, now)
        for call_id, requests in list(self._lifecycle.calls.items()):
            if self.fleet.is_gone(next(iter(requests.values())).prompt.version):
                self.fail(call_id, VERSION_GONE, now)

    def set_routers(self, routers: Collection[int]) -> None:
        self._routers = {self._router, *routers}
        for pipelines in self.pipelines.values():
            divide_among_routers(pipelines, self._router, self._routers)

    def set_peers(self, *, has_peers: bool, has_turn: bool) -> None:
        """Whether there are other routers, and whether this one may begin a trial."""
        self._retries.has_peers, self._retries.has_turn = has_peers, has_turn
        self._lifecycle.may_advance = True

    def _check_outages(self, now: float) -> None:
        if self.fleet.update_outages(now):
            for requests in self._lifecycle.calls.values():
                for request in requests.values():
                    self._waits.mark(request, now)
        if self.outages.has_lasted("prefill", now):
            self._lifecycle.may_advance = True
        if error := self.outages.error("decode", now):
            for request in [*self.queue.parked.values(), *self.queue.new]:
                self._lifecycle.fail(request, error, now)

    # Inputs from the pipelines

    def report(self, pipeline: Pipeline, report: m.Report, now: float) -> None:
        self.flushes.hear(report.status)
        self._reports.take(pipeline, report, now)

    # The check that no request is lost, which `roll_call.py` explains

    def call_roll(self, now: float) -> None:
        """Call this `CALLS_PER_TIMEOUT` times in each timeout."""
        for pipeline in (*self.pipelines["prefill"], *self.pipelines["decode"]):
            if pipeline.unanswered_roll_calls == roll_call.MOST_UNANSWERED:
                pipeline.unanswered_roll_calls = 0
                self._lifecycle.retry_missing(list(pipeline.requests.values()), pipeline, "does not answer for it", now)
            elif pipeline.requests:
                pipeline.unanswered_roll_calls += 1
                self.send(pipeline, roll_call.query(pipeline))
                self._end_idle_fetches(pipeline, now)

    def _end_idle_fetches(self, source: Pipeline, now: float) -> None:
        """A request can do without its fetch, so it waits for no timeout. A sound source bounds its own waits."""
        for request in [each for each in source.requests.values() if each.fetches_from(source)]:
            fetch = request.attempt.fetch
            assert fetch
            if request.waits_for != "prefix" or not source.is_answering:
                fetch.idle_roll_calls += 1
            if fetch.idle_roll_calls == _ROLL_CALLS_FOR_A_FETCH:
                self._lifecycle.end_fetch(request, now)
