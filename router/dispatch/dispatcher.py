"""Moves each request through its phases, which `records.py` draws. Reports go in, and `Outputs` come out.

A grant or a transfer counts only if it names the request's present attempt. A commit or a token counts if it names
any attempt of the present stay, since decode keeps those when an attempt fails.
"""

import math
from collections.abc import Sequence

from baton.common import messages as m
from baton.common.scheduler.pool import digest_salt
from baton.common.tokens import SharedPrompt, Tokens
from baton.router.backend import Prompt
from baton.router.dispatch import roll_call
from baton.router.dispatch.commands import open_command, parent_of, read_command, supply_command
from baton.router.dispatch.fleet import VERSION_GONE, Fleet, Versions
from baton.router.dispatch.numbers import RequestNumbers
from baton.router.dispatch.outputs import Outputs
from baton.router.dispatch.placement import Placement, Policy, by_prefix_and_load
from baton.router.dispatch.queue import RequestQueue
from baton.router.dispatch.records import Attempt, Phase, Pipeline, Request, WaitCause
from baton.router.dispatch.retry import RetryPolicy
from baton.router.dispatch.settings import Settings
from baton.router.dispatch.totals import Totals
from baton.router.dispatch.traces import Outcome, Trace, TraceLog
from baton.router.dispatch.waits import Backlog, Waits

_TIMEOUTS_TO_AVOID_A_LINK = 10
_WINDOW = 256  # of the queue's head, that a round looks at


class Dispatcher:
    def __init__(self, settings: Settings, colocated: bool, policy: Policy = by_prefix_and_load) -> None:
        self.fleet = Fleet(settings, colocated)
        self.pipelines, self.outages = self.fleet.pipelines, self.fleet.outages
        self.queue = RequestQueue(settings.max_queued)
        self.trace_log = TraceLog()
        self.totals = Totals()
        self._settings = settings
        self._waits = Waits(self.outages)
        self._placement = Placement(policy)
        self._retries = RetryPolicy()
        self._calls: dict[str, dict[int, Request]] = {}  # the requests of each API call that have not ended
        self._outputs = Outputs()
        self._may_advance = False
        self._numbers = RequestNumbers(settings.router, settings.most_routers)

    @property
    def idle(self) -> bool:
        return not self._calls

    def backlog(self) -> dict[m.Role, Backlog]:
        return self._waits.backlog()

    def versions_in_use(self) -> frozenset[str]:
        versions = (next(iter(requests.values())).prompt.version for requests in self._calls.values())
        return frozenset(version for version in versions if version is not None)

    @property
    def wants_trial(self) -> bool:
        return self._retries.has_suspects

    def take_outputs(self, now: float) -> Outputs:
        """Call after any input, and from time to time while there is an outage."""
        self._placement.forget_old_cuts(now)
        self._check_outages(now)
        while self._may_advance:
            self._may_advance = False
            for _, request in sorted(self.queue.parked.items()):
                self._advance(request, now)
            self._open_new_requests(now)
        outputs, self._outputs = self._outputs, Outputs()
        return outputs

    def send(self, pipeline: Pipeline, command: m.Command) -> None:
        self._outputs.commands.setdefault(pipeline, []).append(command)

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
        self._open_new_requests(now)
        for request in self._calls[prompts[0].call_id].values():
            if request.phase is Phase.QUEUED:
                self._waits.begin(request, "queue", now)

    def abort(self, call_id: str, index: int | None, choice: int | None, now: float) -> None:
        # The request path ends a single choice only when that choice has met a stop string.
        outcome: Outcome = "aborted" if choice is None else "stop"
        for request in list(self._calls.get(call_id, {}).values()):
            if index in (None, request.prompt.index) and choice in (None, request.choice):
                self._end(request, outcome, now)

    def fail(self, call_id: str, error: m.Error, now: float) -> None:
        for request in list(self._calls.get(call_id, {}).values()):
            self._fail(request, error, now)

    def _add_request(
        self, number: int, call: m.Call, prompt: Prompt, choice: int, first: Request | None, now: float
    ) -> Request:
        trace = Trace(prompt.call_id, len(prompt.tokens), now, choice)
        shared = first.tokens.prompt if first else SharedPrompt(prompt.tokens)
        request = Request(number, call, prompt, choice, Tokens(shared), trace, first)
        if first:
            request.prefix_keys = first.prefix_keys
        self._calls.setdefault(prompt.call_id, {})[request.number] = request
        self.queue.add(request)
        return request

    # Inputs from the supervisor

    def pipeline_up(self, pipeline: Pipeline) -> None:
        self.pipelines[pipeline.role].append(pipeline)
        self.totals.follow(pipeline)
        pipeline.unanswered_roll_calls = 0
        self._may_advance = True

    def pipeline_down(self, pipeline: Pipeline, now: float, failure: str | None) -> None:
        """Its epoch is over. Without a `failure` it was retired on purpose, and nobody is to blame."""
        self.stream_down(pipeline, now, failure)
        self.totals.retire(pipeline)
        for peer in self.pipelines["decode" if pipeline.role == "prefill" else "prefill"]:
            self.send(peer, m.Forget(pipeline.layout))

    def stream_down(self, pipeline: Pipeline, now: float, failure: str | None) -> None:
        """Move its requests elsewhere. It may still serve other routers, and come up here again."""
        if pipeline not in self.pipelines[pipeline.role]:
            return
        self.pipelines[pipeline.role].remove(pipeline)
        self._check_outages(now)
        requests = [request for _, request in sorted(pipeline.requests.items())]
        for request in requests:
            crashed = failure is not None
            request.trace.mark(now, "lost", pipeline.id, crashed=crashed, last_token=request.trace.last_token)
            if crashed:
                assert request.stay
                beside_others = len(requests) > 1 or self._retries.has_peers
                self._retries.note_crash(request, has_run=request.stay.granted, beside_others=beside_others)
        for request in requests:  # only now are all the suspects known
            self._retry(request, pipeline, failure, now, keep_stay=pipeline.role == "prefill")
        self._outputs.commands.pop(pipeline, None)  # it drops a lost stream's requests by itself

    def set_colocated(self, colocated: bool) -> None:
        self.fleet.colocated = colocated
        self._may_advance = True

    def set_versions(self, versions: Versions, now: float) -> None:
        self.fleet.versions = versions
        self._may_advance = True
        for request in [each for each in self.queue.new if self.fleet.is_gone(each.prompt.version)]:
            self._fail(request, VERSION_GONE, now)

    def set_peers(self, *, has_peers: bool, has_turn: bool) -> None:
        """Whether there are other routers, and whether this one may begin a trial."""
        self._retries.has_peers, self._retries.has_turn = has_peers, has_turn
        self._may_advance = True

    def _check_outages(self, now: float) -> None:
        if self.fleet.update_outages(now):
            for requests in self._calls.values():
                for request in requests.values():
                    self._waits.mark(request, now)
        if self.outages.has_lasted("prefill", now):
            self._may_advance = True
        if error := self.outages.error("decode", now):
            for request in [*self.queue.parked.values(), *self.queue.new]:
                self._fail(request, error, now)

    # Inputs from the pipelines

    def report(self, pipeline: Pipeline, report: m.Report, now: float) -> None:
        pipeline.status, pipeline.others_load = report.status, report.others_load
        handle = self._from_decode if pipeline.role == "decode" else self._from_prefill
        for event in report.events:
            if isinstance(event, m.Answered):
                pipeline.unanswered_roll_calls = 0
                self._retry_missing(roll_call.lost_requests(pipeline, event), pipeline, "does not know it", now)
            elif isinstance(event, m.Broken):
                if event.cause == "audit":
                    self.totals.add(pipeline.id, "audit_failures")
            elif request := pipeline.requests.get(event.request):
                handle(request, pipeline, event, now)

    def _from_decode(self, request: Request, decode: Pipeline, event: m.RequestEvent, now: float) -> None:
        assert request.stay
        if event.attempt < request.stay.first_attempt:
            return
        is_present = event.attempt == request.attempt.number
        match event:
            case m.Generated():
                self._on_token(request, event, now)
            case m.Committed():
                self._on_commit(request, event, now)
            case m.Resumable():
                self._on_resumable(request, event.attempt, event.position, now)
            case m.Granted() if is_present:
                self._on_grant(request, event, now)
            case m.Waiting() if is_present:
                self._on_waiting(request, decode, event, now)
            case m.Failed():
                self._fail(request, event.error, now)
            case m.Closed(cause="transfer") if is_present:
                self._on_closed(request, decode, event, now, keep_stay=True)
            case m.Closed(cause="preempted" | "outgrown" | "step"):
                self._on_closed(request, decode, event, now, keep_stay=False)

    def _from_prefill(self, request: Request, prefill: Pipeline, event: m.RequestEvent, now: float) -> None:
        attempt = request.attempt
        if event.attempt != attempt.number:
            return
        match event:
            case m.Admitted():
                request.trace.mark(now, "admitted", prefill.id, cached=event.cached)
                if attempt.number == 1:
                    request.trace.cached_tokens = max(request.trace.cached_tokens, event.cached)
                self._waits.end(request)
                if event.cached < attempt.resume:
                    self.send(request.decode, supply_command(request, event, prefill))
                elif event.cached == attempt.resume:
                    self._waits.begin(request, "prefill", now)
            case m.Committed():
                request.trace.mark(now, "fetched", prefill.id, start=event.start, end=event.end)
                self._waits.end(request)
                if event.resumable and event.end == attempt.resume:
                    self._waits.begin(request, "prefill", now)
            case m.Resumable():
                self._waits.end(request)
                self._waits.begin(request, "prefill", now)
            case m.Waiting():
                self._on_waiting(request, prefill, event, now)
            case m.Closed():
                self._on_closed(request, prefill, event, now, keep_stay=True)

    def _on_waiting(self, request: Request, pipeline: Pipeline, event: m.Waiting, now: float) -> None:
        if event.cause is None:
            self._waits.end(request)
            request.trace.mark(now, "reading", pipeline.id)
            return
        self._waits.begin(request, event.cause, now)
        if request.phase is Phase.OPENING:
            self._waits.note_refusal(event.cause)

    def _on_grant(self, request: Request, grant: m.Granted, now: float) -> None:
        request.trace.mark(now, "granted", request.decode.id, start=grant.start)
        self._waits.end(request)
        self._placement.note_grant(request)
        self._may_advance = True
        request.attempt.start, request.attempt.resume = grant.start, grant.start - grant.replay
        if self.queue.stop_counting(request.prompt):
            request.trace.cached_tokens = request.attempt.resume
        request.has_had_a_grant = True
        request.phase = Phase.GRANTED if grant.remote else Phase.DECODING
        self._advance(request, now)

    def _on_commit(self, request: Request, commit: m.Committed, now: float) -> None:
        request.trace.commit(now, request.decode.id, commit)
        self._retries.note_commit(request, commit.end)
        if request.prompt_logprobs is not None:
            known = len(request.prompt_logprobs) - commit.start  # from an earlier stay
            request.prompt_logprobs += commit.prompt_logprobs[known:]
        prefill = request.attempt.prefill
        if prefill and commit.attempt == request.attempt.number:
            prefill.commits_of_its_chunks += 1
            self._placement.note_commit(request, prefill, commit.end)
        if commit.resumable:
            self._on_resumable(request, commit.attempt, commit.end, now)
        else:
            self._waits.mark(request, now)

    def _on_resumable(self, request: Request, attempt: int, position: int, now: float) -> None:
        if request.attempt.prefill and attempt == request.attempt.number and position == len(request.tokens) - 1:
            self._leave_prefill(request)
            self._waits.end(request)
            request.phase = Phase.DECODING
        self._waits.mark(request, now)

    def _on_token(self, request: Request, token: m.Generated, now: float) -> None:
        request.tokens.append(token.token)
        self._outputs.deliver_token(request, token, now)
        self._retries.note_token(request)
        self._may_advance |= self._retries.dismiss(request)
        if token.finish:
            self._end(request, token.finish, now)

    def _on_closed(self, request: Request, pipeline: Pipeline, event: m.Closed, now: float, keep_stay: bool) -> None:
        request.trace.mark(now, "closed", pipeline.id, cause=event.cause, last_token=request.trace.last_token)
        if event.cause in ("preempted", "outgrown"):
            self._retry(request, pipeline, None, now, keep_stay=False)
            return
        request.failures.avoid = (pipeline,)
        if event.cause == "transfer":
            self._retries.note_lost_work(request)
            prefill = request.attempt.prefill
            request.failures.avoid = (prefill, request.decode) if prefill else ()
            if prefill and event.unreachable:
                until = now + _TIMEOUTS_TO_AVOID_A_LINK * self._settings.timeout
                self._placement.note_cut(prefill, request.decode, until)
                keep_stay = not self._can_move(request)
        elif event.shrunk:
            self._retries.note_shortage(request)
        else:
            self._retries.note_crash(request, has_run=True, beside_others=False)  # an isolated request shares no step
        self._retry(request, pipeline, event.detail, now, keep_stay=keep_stay)

    def _can_move(self, request: Request) -> bool:
        """Whether there is another decode pipeline that prefill can reach."""
        version = request.prompt.version
        others = [each for each in self.fleet.accepting("decode", version) if each is not request.decode]
        return bool(self._placement.reachable(others, self.fleet.accepting("prefill", version)))

    # The check that no request is lost, which `roll_call.py` explains

    def call_roll(self, now: float) -> None:
        """Call this `CALLS_PER_TIMEOUT` times in each timeout."""
        for pipeline in (*self.pipelines["prefill"], *self.pipelines["decode"]):
            if pipeline.unanswered_roll_calls == roll_call.MOST_UNANSWERED:
                pipeline.unanswered_roll_calls = 0
                self._retry_missing(list(pipeline.requests.values()), pipeline, "does not answer for it", now)
            elif pipeline.requests:
                pipeline.unanswered_roll_calls += 1
                self.send(pipeline, roll_call.query(pipeline))

    def _retry_missing(self, requests: list[Request], pipeline: Pipeline, finding: str, now: float) -> None:
        for request in requests:
            failure = f"{pipeline.id} {finding}, which is a bug in Baton"
            request.trace.mark(now, "closed", pipeline.id, cause="missing", last_token=request.trace.last_token)
            request.failures.avoid = (pipeline,)
            self.totals.add(pipeline.id, "missing_requests")
            self._retries.note_lost_work(request)
            self._retry(request, pipeline, failure, now, keep_stay=pipeline.role == "prefill")

    # Commands that move a request to its next phase

    def _advance(self, request: Request, now: float) -> None:
        """Send the command that the request is ready for, or park it until something changes."""
        self.queue.parked.pop(request.number, None)
        if request.phase is Phase.QUEUED and self.fleet.is_gone(request.prompt.version):
            self._fail(request, VERSION_GONE, now)
        elif not self._retries.may_run(request):
            self._park(request, "retry", now)
        elif request.phase is Phase.QUEUED and not self._open(request, now):
            self._park(request, "queue", now)
        elif request.phase is Phase.GRANTED:
            self._read(request, now)

    def _park(self, request: Request, cause: WaitCause, now: float) -> None:
        self.queue.parked[request.number] = request
        self._waits.begin(request, cause, now)

    def _open_new_requests(self, now: float) -> None:
        refused_calls: set[int] = set()
        while True:
            waiting = len(self.queue.new)
            for request in self.queue.new.first(_WINDOW):
                if request.call.number not in refused_calls and self._open(request, now):
                    self.queue.new.charge(request)
                    self.queue.new.discard(request)
                else:
                    refused_calls.add(request.call.number)
            if len(self.queue.new) == waiting:
                return

    def _begin_attempt(self, request: Request) -> None:
        request.attempt = Attempt(request.attempt.number + 1)
        request.trace.attempts = request.attempt.number
        request.phase = Phase.OPENING
        self._waits.end(request)

    def _must_read_locally(self, request: Request, now: float) -> bool:
        is_last_resort = self._settings.local_fallback and self._retries.is_last_transfer(request)
        return is_last_resort or self.fleet.reads_locally(request.prompt.version, now)

    def _open(self, request: Request, now: float) -> bool:
        version = request.prompt.version
        if version is None:
            version = self.fleet.versions.serving
        decodes, prefills = self.fleet.accepting("decode", version), self.fleet.accepting("prefill", version)
        candidates = self._placement.reachable(decodes, prefills) or decodes
        quarantined = self._retries.quarantined_pipeline()
        candidates = [pipeline for pipeline in candidates if pipeline is not quarantined]
        parent = parent_of(request, candidates)
        if parent:
            candidates = [parent.decode]
        if request.attempt.number == 0:  # a retry has waited for its turn before
            candidates = [pipeline for pipeline in candidates if pipeline.has_room_for(request)]
        if not candidates:
            return False
        if request.prompt.version is None:
            for sibling in self._calls[request.prompt.call_id].values():
                sibling.prompt.version = version
        request.trace.chunks = []
        self._begin_attempt(request)
        decode = self._placement.join_decode(request, candidates, shares_prompt=parent is not None)
        command = open_command(
            request,
            parent,
            local=self._must_read_locally(request, now),
            isolated=self._retries.is_isolated(request),
            prefill_pipelines=max(1, math.ceil(len(prefills) / len(decodes))),
        )
        self.send(decode, command)
        return True

    def _regrant(self, request: Request, now: float) -> None:
        self._begin_attempt(request)
        local = self._must_read_locally(request, now)
        isolated = self._retries.is_isolated(request)
        self.send(request.decode, m.Regrant(request.number, request.attempt.number, local=local, isolated=isolated))

    def _read(self, request: Request, now: float) -> None:
        if self.fleet.reads_locally(request.prompt.version, now):  # which was not so when it was opened
            self._regrant(request, now)
        elif candidates := self.fleet.accepting("prefill", request.prompt.version):
            self._send_to_prefill(request, candidates)
            self._waits.begin(request, "prefill", now)
        elif error := self.outages.error("prefill", now):
            self._fail(request, error, now)
        else:
            self._park(request, "prefill", now)

    def _send_to_prefill(self, request: Request, candidates: list[Pipeline]) -> None:
        self._waits.end(request)
        prefill = self._placement.join_prefill(request, candidates)
        request.phase = Phase.PREFILLING
        self.send(prefill, read_command(request, isolated=self._retries.is_isolated(request)))

    # The one recovery path, and the one ending

    def _retry(self, request: Request, where: Pipeline, failure: str | None, now: float, *, keep_stay: bool) -> None:
        """Close the attempt and begin the next. With `keep_stay`, decode still holds the request and its commits."""
        self._may_advance = True
        if failure is not None:
            self._outputs.warnings.append(f"request {request.trace.id}, attempt {request.attempt.number}: {failure}")
            if self._retries.gives_up(request):
                message = f"The request failed {request.failures.count} times. The last failure: {failure}"
                self._fail(request, m.Error("internal", message), now)
                return
            self.totals.add(where.id, "retries")
        self._leave_prefill(request)
        self._waits.end(request)
        # A suspect that must wait gives up its blocks: those on trial may need them.
        if keep_stay and self._retries.may_run(request):
            self._regrant(request, now)
        else:
            self._leave_decode(request)
            request.phase = Phase.QUEUED
        self._advance(request, now)

    def _leave_prefill(self, request: Request) -> None:
        if prefill := request.attempt.prefill:
            self.send(prefill, m.Abort(request.number))
            self._placement.leave_prefill(request, prefill)

    def _leave_decode(self, request: Request) -> None:
        if request.stay:
            self.send(request.decode, m.Abort(request.number))
            self._placement.leave_decode(request)
            self._may_advance = True

    def _fail(self, request: Request, error: m.Error, now: float) -> None:
        self._outputs.errors.append(f"request {request.trace.id} failed: {error.message}")
        failed = m.Failed(request.number, request.attempt.number, error)
        self._outputs.deliveries.append((request.prompt, request.choice, failed))
        self._end(request, "error", now)

    def _end(self, request: Request, outcome: Outcome, now: float) -> None:
        """Every request leaves through here, once. Each pipeline that still has it is told to drop it."""
        self._leave_prefill(request)
        self._leave_decode(request)
        self._may_advance |= self._retries.dismiss(request)
        self._waits.end(request)
        self.queue.remove(request)
        request.phase = Phase.ENDED
        request.trace.ended = now
        request.trace.outcome = outcome
        self._outputs.ended.append(request.trace)
        call_id = request.prompt.call_id
        del self._calls[call_id][request.number]
        if not self._calls[call_id]:
            del self._calls[call_id]
            self.trace_log.archive(call_id)
