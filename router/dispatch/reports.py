"""What each event in a pipeline's report means for its request.

A grant or a transfer counts only if it names the request's present attempt. A commit or a token counts if it names
any attempt of the present stay, since decode keeps those when an attempt fails.
"""

from baton.common import messages as m
from baton.router.dispatch import roll_call
from baton.router.dispatch.commands import supply_command
from baton.router.dispatch.lifecycle import Lifecycle
from baton.router.dispatch.records import Fetch, Phase, Pipeline, Request
from baton.router.dispatch.settings import Settings

_TIMEOUTS_TO_AVOID_A_LINK = 10


class ReportHandler:
    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        self._settings = settings
        self._lifecycle = lifecycle
        self._sharing = lifecycle.sharing
        self._waits, self._placement, self._retries = lifecycle.waits, lifecycle.placement, lifecycle.retries

    def take(self, pipeline: Pipeline, report: m.Report, now: float) -> None:
        pipeline.status, pipeline.others_load = report.status, report.others_load
        handle = self._from_decode if pipeline.role == "decode" else self._from_prefill
        for event in report.events:
            if isinstance(event, m.Prefixes):
                if self._sharing.has_foreign_claim(event):
                    self._placement.note_foreign_choice(pipeline)
                for rival in self._sharing.take_news(pipeline, event):
                    self._lifecycle.make_way(rival, now)
            elif isinstance(event, m.Answered):
                pipeline.unanswered_roll_calls = 0
                lost = roll_call.lost_requests(pipeline, event)
                self._lifecycle.retry_missing(lost, pipeline, "does not know it", now)
            elif isinstance(event, m.Broken):
                if event.cause == "audit":
                    self._lifecycle.totals.add(pipeline.id, "audit_failures")
            elif request := pipeline.requests.get(event.request):
                if request.attempt.fetch and request.fetches_from(pipeline):
                    self._from_source(request, request.attempt.fetch, event, now)
                else:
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
            case m.Reused() if is_present:
                request.attempt.reused[event.origin] += event.tokens
            case m.Parted():
                request.stay.points += (event.position,)
                if prefill := request.attempt.prefill:
                    self._lifecycle.send(prefill, m.Keep(request.number, event.position))
            case m.Failed():
                self._lifecycle.fail(request, event.error, now)
            case m.Closed(cause="transfer") if is_present and request.attempt.fetch:
                self._lifecycle.end_fetch(request, now)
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
                self._note_hit(request, prefill, event.cached, now)
                request.trace.mark(now, "admitted", prefill.id, cached=event.cached)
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
            case m.Reused():
                attempt.reused[event.origin] += event.tokens
            case m.Closed():
                self._on_closed(request, prefill, event, now, keep_stay=True)

    def _from_source(self, request: Request, fetch: Fetch, event: m.RequestEvent, now: float) -> None:
        if event.attempt != request.attempt.number:
            return
        match event:
            case m.Admitted():
                self._waits.end(request)
                request.trace.mark(now, "admitted", fetch.source.id, cached=event.cached)
                fetch.end, fetch.idle_roll_calls = event.cached, 0
                if fetch.reached >= fetch.end:  # it has nothing more, or decode's commits have overtaken this
                    self._lifecycle.end_fetch(request, now)
            case m.Waiting(cause=cause) if cause:
                self._waits.begin(request, cause, now)
            case m.Reused():
                request.attempt.reused[event.origin] += event.tokens
            case m.Closed():
                if event.unreachable:
                    self._note_cut(fetch.source, request.decode, now)
                self._lifecycle.end_fetch(request, now)

    def _note_hit(self, request: Request, pipeline: Pipeline, end: int, now: float) -> None:
        request.trace.reuse(now, pipeline.id, end, request.attempt.reused)
        request.attempt.reused.clear()

    def _note_cut(self, sender: Pipeline, decode: Pipeline, now: float) -> None:
        self._placement.note_cut(sender, decode, until=now + _TIMEOUTS_TO_AVOID_A_LINK * self._settings.timeout)

    def _on_waiting(self, request: Request, pipeline: Pipeline, event: m.Waiting, now: float) -> None:
        if event.cause is None:
            self._waits.end(request)
            request.trace.mark(now, "reading", pipeline.id)
            return
        self._waits.begin(request, event.cause, now)
        if request.phase is Phase.OPENING and event.cause != "prefix":
            self._waits.note_refusal(event.cause)

    def _on_grant(self, request: Request, grant: m.Granted, now: float) -> None:
        if request.choice == 0:  # the others share its blocks, which is no cache hit
            self._note_hit(request, request.decode, grant.start - grant.replay, now)
        request.trace.mark(now, "granted", request.decode.id, start=grant.start)
        self._waits.end(request)
        self._placement.note_grant(request)
        self._lifecycle.may_advance = True
        request.attempt.start, request.attempt.resume = grant.start, grant.start - grant.replay
        self._lifecycle.queue.stop_counting(request.prompt)
        request.has_had_a_grant = True
        request.phase = Phase.GRANTED if grant.remote else Phase.DECODING
        self._lifecycle.advance(request, now)
        has_no_choices = request.prompt.n == 1  # they would stay behind, and read the prompt themselves
        if not grant.remote and self._lifecycle.fleet.colocated and has_no_choices:
            self._sharing.note_reading(request, request.decode)
            self._lifecycle.make_way(request, now)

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
        if fetch := request.attempt.fetch:
            fetch.source.commits_of_its_chunks += commit.attempt == request.attempt.number
            fetch.idle_roll_calls = 0
        if commit.resumable:
            self._on_resumable(request, commit.attempt, commit.end, now)
        else:
            self._waits.mark(request, now)

    def _on_resumable(self, request: Request, attempt: int, position: int, now: float) -> None:
        is_present, fetch = attempt == request.attempt.number, request.attempt.fetch
        if fetch and is_present:
            fetch.reached = position
            if position in (fetch.end, len(request.tokens) - 1):
                self._lifecycle.end_fetch(request, now)
            return
        if request.attempt.prefill and is_present and position == len(request.tokens) - 1:
            self._lifecycle.leave_prefill(request)
            self._waits.end(request)
            request.phase = Phase.DECODING
        self._waits.mark(request, now)

    def _on_token(self, request: Request, token: m.Generated, now: float) -> None:
        if request.stay and not request.stay.has_generated:
            request.stay.has_generated = True
            self._sharing.end_claim(request, request.decode)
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
                self._note_cut(prefill, request.decode, now)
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
