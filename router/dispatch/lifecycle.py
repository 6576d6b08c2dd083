"""Moves each request through its phases, which `records.py` draws, with one way to retry it and one way to end it."""

import math

from baton.common import messages as m
from baton.router.dispatch.commands import open_command, parent_of, read_command
from baton.router.dispatch.fleet import VERSION_GONE, Fleet
from baton.router.dispatch.outputs import Outputs
from baton.router.dispatch.placement import Placement, Policy
from baton.router.dispatch.queue import RequestQueue
from baton.router.dispatch.records import Attempt, Fetch, Phase, Pipeline, Request, WaitCause
from baton.router.dispatch.retry import RetryPolicy
from baton.router.dispatch.settings import Settings
from baton.router.dispatch.sharing import Sharing
from baton.router.dispatch.totals import Totals
from baton.router.dispatch.traces import Outcome, TraceLog
from baton.router.dispatch.waits import Waits

_WINDOW = 256  # of the queue's head, that a round looks at


class Lifecycle:
    def __init__(self, settings: Settings, fleet: Fleet, policy: Policy) -> None:
        self.fleet = fleet
        self.queue = RequestQueue(settings.max_queued)
        self.trace_log = TraceLog()
        self.totals = Totals()
        self.waits = Waits(fleet.outages)
        self.sharing = Sharing(settings, fleet)
        self.placement = Placement(policy, self.sharing)
        self.retries = RetryPolicy()
        self.calls: dict[str, dict[int, Request]] = {}  # the requests of each API call that have not ended
        self.outputs = Outputs()
        self.may_advance = False  # something has changed that a waiting request may be waiting for
        self._settings = settings

    def send(self, pipeline: Pipeline, command: m.Command) -> None:
        self.outputs.commands.setdefault(pipeline, []).append(command)

    # Commands that move a request to its next phase

    def advance_waiting(self, now: float) -> None:
        while self.may_advance:
            self.may_advance = False
            for _, request in sorted(self.queue.parked.items()):
                self.advance(request, now)
            self.open_new_requests(now)

    def advance(self, request: Request, now: float) -> None:
        """Send the command that the request is ready for, or park it until something changes."""
        self.queue.parked.pop(request.number, None)
        if request.phase is Phase.QUEUED and self.fleet.is_gone(request.prompt.version):
            self.fail(request, VERSION_GONE, now)
        elif not self.retries.may_run(request):
            self._park(request, "retry", now)
        elif request.phase is Phase.QUEUED and not self._open(request, now):
            self._park(request, "queue", now)
        elif request.phase is Phase.GRANTED:
            self._read(request, now)

    def _park(self, request: Request, cause: WaitCause, now: float) -> None:
        self.queue.parked[request.number] = request
        self.waits.begin(request, cause, now)

    def open_new_requests(self, now: float) -> None:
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
        request.trace.attempts = request.attempt.number - request.detours
        request.phase = Phase.OPENING
        self.waits.end(request)

    def _must_read_locally(self, request: Request, now: float) -> bool:
        is_last_resort = self._settings.local_fallback and self.retries.is_last_transfer(request)
        return is_last_resort or self.fleet.reads_locally(request.prompt.version, now)

    def _open(self, request: Request, now: float) -> bool:
        version = request.prompt.version
        if version is None:
            version = self.fleet.versions.serving
        decodes, prefills = self.fleet.accepting("decode", version), self.fleet.accepting("prefill", version)
        candidates = self.placement.reachable(decodes, prefills) or decodes
        quarantined = self.retries.quarantined_pipeline()
        candidates = [pipeline for pipeline in candidates if pipeline is not quarantined]
        parent = parent_of(request, candidates)
        if parent:
            candidates = [parent.decode]
        if request.attempt.number == 0:  # a retry has waited for its turn before
            candidates = [pipeline for pipeline in candidates if pipeline.has_room_for(request)]
        if not candidates:
            return False
        if request.prompt.version is None:
            weight_version = version and self.fleet.versions.controls.weight_version(version)
            for sibling in self.calls[request.prompt.call_id].values():
                sibling.prompt.version, sibling.prompt.weight_version = version, weight_version
        request.trace.chunks = []
        self._begin_attempt(request)
        cached = self.placement.join_decode(request, candidates, shares_prompt=parent is not None)
        will_fetch = parent is None and self.fleet.colocated and self._source(request, cached) is not None
        command = open_command(
            request,
            parent,
            local=self._must_read_locally(request, now) and not will_fetch,
            isolated=self.retries.is_isolated(request),
            prefill_pipelines=max(1, math.ceil(len(prefills) / len(decodes))),
            claim=b"" if parent else self.sharing.claim(request, request.decode),
        )
        self.send(request.decode, command)
        return True

    def _regrant(self, request: Request, now: float) -> None:
        self._begin_attempt(request)
        local = self._must_read_locally(request, now)
        isolated = self.retries.is_isolated(request)
        self.send(request.decode, m.Regrant(request.number, request.attempt.number, local=local, isolated=isolated))

    def _read(self, request: Request, now: float) -> None:
        if self.fleet.reads_locally(request.prompt.version, now):  # it was opened for a fetch, or before that was so
            if not self._fetch(request, request.attempt.resume, now):
                if self.fleet.colocated:  # its source has gone, or lost the prefix
                    request.detours += 1
                self._regrant(request, now)
        elif candidates := self.fleet.accepting("prefill", request.prompt.version):
            prefill, cached = self.placement.choose_prefill(request, candidates)
            if not self._fetch(request, max(request.attempt.resume, cached), now):
                self._send_to_prefill(request, prefill, cached)
                self.waits.begin(request, "prefill", now)
        elif error := self.fleet.outages.error("prefill", now):
            self.fail(request, error, now)
        else:
            self._park(request, "prefill", now)

    def _send_to_prefill(self, request: Request, prefill: Pipeline, cached: int) -> None:
        assert request.stay
        self.waits.end(request)
        self.placement.join_prefill(request, prefill, cached)
        request.phase = Phase.PREFILLING
        claim = self.sharing.claim(request, prefill)
        self.sharing.note_reading(request, prefill)
        self.send(prefill, read_command(request, isolated=self.retries.is_isolated(request), claim=claim))
        for position in request.stay.points:
            self.send(prefill, m.Keep(request.number, position))

    # Detours, which save computing. None counts as an attempt, and nobody is to blame if one fails.

    def _source(self, request: Request, known: int) -> Pipeline | None:
        if not request.names:
            return None
        version = request.prompt.version
        pipelines = [*self.fleet.accepting("prefill", version), *self.fleet.accepting("decode", version)]
        return self.placement.choose_source(request, known, pipelines)

    def _fetch(self, request: Request, known: int, now: float) -> bool:
        """Begin one, if a pipeline has much more than the `known` tokens."""
        source = self._source(request, known)
        if source is None:
            return False
        assert request.stay
        request.stay.sources += (source,)
        request.attempt.fetch = Fetch(source, reached=request.attempt.resume)
        request.phase = Phase.FETCHING
        source.requests[request.number] = request
        self.waits.end(request)
        request.trace.mark(now, "fetching", source.id)
        self.send(source, read_command(request))
        return True

    def end_fetch(self, request: Request, now: float) -> None:
        """Go on from what has come, however much that is."""
        fetch = request.attempt.fetch
        assert fetch
        waited = request.attempt.reused["waited"]
        request.trace.reuse(now, fetch.source.id, fetch.reached, {"waited": waited, "pipeline": fetch.reached})
        self.leave_prefill(request)
        if fetch.reached == len(request.tokens) - 1:
            self.waits.end(request)
            request.phase = Phase.DECODING
        else:
            request.detours += 1
            self._regrant(request, now)

    def make_way(self, request: Request, now: float) -> None:
        """If an older request is reading the same prefix elsewhere, stop computing it and be placed again."""
        rival = self.sharing.rival(request)
        if rival is None:
            return
        assert request.stay
        request.moves += 1
        request.moved_for = rival
        request.trace.accounted = request.reached
        request.detours += 1
        request.stay.sources = ()
        request.trace.mark(now, "moved", (request.attempt.prefill or request.decode).id)
        if request.phase is Phase.PREFILLING:
            self.leave_prefill(request)
            self._regrant(request, now)
        else:
            self._leave_decode(request)
            request.phase = Phase.QUEUED
            self.advance(request, now)

    # The one recovery path, and the one ending

    def retry(self, request: Request, where: Pipeline, failure: str | None, now: float, *, keep_stay: bool) -> None:
        """Close the attempt and begin the next. With `keep_stay`, decode still holds the request and its commits."""
        self.may_advance = True
        if failure is not None:
            self.outputs.warnings.append(f"request {request.trace.id}, attempt {request.attempt.number}: {failure}")
            if self.retries.gives_up(request):
                message = f"The request failed {request.failures.count} times. The last failure: {failure}"
                self.fail(request, m.Error("internal", message), now)
                return
            self.totals.add(where.id, "retries")
        self.leave_prefill(request)
        self.waits.end(request)
        # A suspect that must wait gives up its blocks: those on trial may need them.
        if keep_stay and self.retries.may_run(request):
            self._regrant(request, now)
        else:
            self._leave_decode(request)
            request.phase = Phase.QUEUED
        self.advance(request, now)

    def retry_missing(self, requests: list[Request], pipeline: Pipeline, finding: str, now: float) -> None:
        for request in requests:
            failure = f"{pipeline.id} {finding}, which is a bug in Baton"
            request.trace.mark(now, "closed", pipeline.id, cause="missing", last_token=request.trace.last_token)
            request.failures.avoid = (pipeline,)
            self.totals.add(pipeline.id, "missing_requests")
            self.retries.note_lost_work(request)
            self.retry(request, pipeline, failure, now, keep_stay=pipeline is not request.decode)

    def leave_prefill(self, request: Request) -> None:
        """Or the source of its fetch."""
        if prefill := request.attempt.prefill:
            self.send(prefill, m.Abort(request.number))
            self.placement.leave_prefill(request, prefill)
        if fetch := request.attempt.fetch:
            self.send(fetch.source, m.Abort(request.number))
            del fetch.source.requests[request.number]
            request.attempt.fetch = None

    def _leave_decode(self, request: Request) -> None:
        if request.stay:
            self.send(request.decode, m.Abort(request.number))
            self.placement.leave_decode(request)
            self.may_advance = True

    def fail(self, request: Request, error: m.Error, now: float) -> None:
        self.outputs.errors.append(f"request {request.trace.id} failed: {error.message}")
        failed = m.Failed(request.number, request.attempt.number, error)
        self.outputs.deliveries.append((request.prompt, request.choice, failed))
        self.end(request, "error", now)

    def end(self, request: Request, outcome: Outcome, now: float) -> None:
        """Every request leaves through here, once. Each pipeline that still has it is told to drop it."""
        self.leave_prefill(request)
        self._leave_decode(request)
        self.may_advance |= self.retries.dismiss(request)
        self.waits.end(request)
        self.queue.remove(request)
        request.phase = Phase.ENDED
        request.trace.ended = now
        request.trace.outcome = outcome
        self.outputs.ended.append(request.trace)
        call_id = request.prompt.call_id
        del self.calls[call_id][request.number]
        if not self.calls[call_id]:
            del self.calls[call_id]
            self.trace_log.archive(call_id)
