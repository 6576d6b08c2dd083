"""What each event in a pipeline's report means for its request.

A grant or a transfer counts only if it names the request's present attempt. A commit or a token counts if it names
any attempt of the present stay, since decode keeps those when an attempt fails.
"""

from baton.common import messages as m
from baton.router.dispatch import roll_call
from baton.router.dispatch.commands import supply_command
from baton.router.dispatch.lifecycle import Lifecycle
from baton.router.dispatch.records import Phase, Pipeline, Request
from baton.router.dispatch.settings import Settings

_TIMEOUTS_TO_AVOID_A_LINK = 10


class ReportHandler:
    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        self._settings = settings
        self._lifecycle = lifecycle
        self._waits, self._placement, self._retries = lifecycle.waits, lifecycle.placement, lifecycle.retries

    def take(self, pipeline: Pipeline, report: m.Report, now: float) -> None:
        pipeline.status, pipeline.others_load = report.status, report.others_load
        handle = self._from_decode if pipeline.role == "decode" else self._from_prefill
        for event in report.events:
            if isinstance(event, m.Answered):
                pipeline.unanswered_roll_calls = 0
                lost = roll_call.lost_requests(pipeline, event)
                self._lifecycle.retry_missing(lost, pipeline, "does not know it", now)
            elif isinstance(event, m.Broken):
                if event.cause == "audit":
                    self._lifecycle.totals.add(pipeline.id, "audit_failures")
            elif request := pipeline.requests.get(event.request):
                handle(request, pipeline, event, now)

    def _from_decode(self, request: Request, decode: Pipeline, event: m.RequestEvent, now: float) -> None:
        assert request.stay
        if event.attempt < request.stay.first_attempt:
            return
        if isinstance(event, m.Generated):  # nearly every event, and a class pattern is slow
            self._on_token(request, event, now)
            return
        is_present = event.attempt == request.attempt.number
        match event:
            case m.Committed():
                self._on_commit(request, event, now)
            case m.Resumable():
                request.trace.commit_point(now, decode.id, event.position)
                self._on_resumable(request, event.attempt, event.position, now)
            case m.Granted() if is_present:
                self._on_grant(request, event, now)
            case m.Waiting() if is_present:
                self._on_waiting(request, decode, event, now)
            case m.Failed():
                self._lifecycle.fail(request, event.error, now)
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
                    self._lifecycle.send(request.decode, supply_command(request, event, prefill))
                elif event.cached == attempt.resume:
                    self._waits.begin(request, "prefill", now)
            case m.Committed():
                request.trace.mark(now, "fetched", prefill.id, start=event.start, end=event.end)
                self._waits.end(request)
                if event.resumable and event.end == attempt.resume:
                    self._waits.begin(request, "prefill", now)
            case m.Resumable():
                request.trace.mark(now, "resumable", prefill.id, end=event.position)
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
        self._lifecycle.may_advance = True
        request.attempt.start, request.attempt.resume = grant.start, grant.start - grant.replay
        if self._lifecycle.queue.stop_counting(request.prompt):
            request.trace.cached_tokens = request.attempt.resume
        request.has_had_a_grant = True
        request.phase = Phase.GRANTED if grant.remote else Phase.DECODING
        self._lifecycle.advance(request, now)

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
            self._lifecycle.leave_prefill(request)
            self._waits.end(request)
            request.phase = Phase.DECODING
        self._waits.mark(request, now)

    def _on_token(self, request: Request, token: m.Generated, now: float) -> None:
        request.tokens.append(token.token)
        self._lifecycle.outputs.deliver_token(request, token, now)
        self._retries.note_token(request)
        self._lifecycle.may_advance |= self._retries.dismiss(request)
        if token.finish:
            self._lifecycle.end(request, token.finish, now)

    def _on_closed(self, request: Request, pipeline: Pipeline, event: m.Closed, now: float, keep_stay: bool) -> None:
        request.trace.mark(now, "closed", pipeline.id, cause=event.cause, last_token=request.trace.last_token)
        if event.cause in ("preempted", "outgrown"):
            self._lifecycle.retry(request, pipeline, None, now, keep_stay=False)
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
        self._lifecycle.retry(request, pipeline, event.detail, now, keep_stay=keep_stay)

    def _can_move(self, request: Request) -> bool:
        """Whether there is another decode pipeline that prefill can reach."""
        version = request.prompt.version
        others = [each for each in self._lifecycle.fleet.accepting("decode", version) if each is not request.decode]
        return bool(self._placement.reachable(others, self._lifecycle.fleet.accepting("prefill", version)))
