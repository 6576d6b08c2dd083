"""The dispatcher on an event loop: its clock, its streams to the pipelines, and the `Backend` that fronts call."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol

import msgspec

from baton.common import messages as m
from baton.common.options import ResolvedOptions
from baton.common.transfer.control import MAX_ROUTERS, ControlClient
from baton.router.backend import Listener, OverloadedError, Prompt, UnavailableError
from baton.router.controls import Control, Controls
from baton.router.dispatch.dispatcher import Dispatcher
from baton.router.dispatch.fleet import Versions
from baton.router.dispatch.outputs import Outputs
from baton.router.dispatch.records import Pipeline
from baton.router.dispatch.roll_call import CALLS_PER_TIMEOUT
from baton.router.dispatch.settings import Settings
from baton.router.load import LoadMeter, Reading
from baton.router.membership import Decision, Desired, Membership, PipelineInfo, Question, RouterInfo
from baton.router.stream import PipelineStream
from baton.router.waking import Waking

log = logging.getLogger(__name__)

_LISTENER_FAILED = m.Error("internal", "The server met an internal error; its log has the details.")
_QUERY_SECONDS = 5.0
_OUTAGE_CHECK_SECONDS = 0.25


class Observer(Protocol):
    """Takes what metrics need."""

    def observe(self, outputs: Outputs) -> None: ...

    def refused(self, prompts: int) -> None: ...


class Cluster:
    """One router's view of it."""

    def __init__(self, options: ResolvedOptions, max_queued: int, router: int = 0, address: str = "") -> None:
        self.options = options
        self.router = router
        settings = Settings(
            max_queued=max_queued,
            timeout=options.watchdog_timeout,
            local_fallback=options.local_prefill_tokens > 0,
            router=router,
            most_routers=MAX_ROUTERS,
        )
        self.dispatcher = Dispatcher(settings, colocated=not options.prefill_replicas)
        self.open = False  # to new requests
        self.is_ending = False  # it still serves, but a load balancer should turn to another
        self.observer: Observer | None = None

        # From the membership
        self.revision = -1
        self.pipeline_infos: dict[str, PipelineInfo] = {}
        self.routers = {router: address}
        self.pool_tokens = 0
        self.models: dict[str, tuple[str, str | None]] = {}  # each version's, with its revision
        self.desired: Desired | None = None
        self.waiting_for: list[str] = []
        self.decisions: list[Decision] = []
        self.live: dict[str, Pipeline] = {}  # the present epoch of each pipeline that has one

        # Through the supervisor
        self.scale: Callable[[int | None, int | None], Awaitable[None]] | None = None  # raises UserError
        self.roll_out: Callable[[str, str | None, float | None], Awaitable[str]] | None = None  # likewise
        self.retire: Callable[[str], Awaitable[None]] | None = None  # likewise
        self.control: Callable[[Control], Awaitable[str]] | None = None  # likewise
        self.ask: Callable[[Question], Awaitable[dict[int, Any]]] | None = None
        self.answerers: dict[str, Callable[..., Any]] = {"counts": self._counts, "load": self._read_load}
        self._meter: LoadMeter | None = LoadMeter(self.dispatcher) if options.autoscales else None
        self.router_info_changed = asyncio.Event()

        self.waking = Waking(self._apply_versions)

        self._address = address
        self._versions = Versions()  # as the supervisor last gave them
        self._listeners: dict[str, Listener] = {}  # of the calls that have not ended
        self._streams: dict[Pipeline, PipelineStream] = {}
        self._has_turned_away = False  # a caller, since the last version served
        self._queries = 0
        self._flush_due = False
        self._outage_timer: asyncio.TimerHandle | None = None
        self._roll_call_timer: asyncio.TimerHandle | None = None

    # Backend

    @property
    def model(self) -> str | None:
        """While a rollout makes calls wait, it is the one from before, which is listed first."""
        serving = self.dispatcher.fleet.versions.serving
        return next((model for version, (model, _) in self.models.items() if serving in (version, None)), None)

    @property
    def controls(self) -> Controls:
        return self.dispatcher.fleet.versions.controls

    @property
    def holds_calls(self) -> bool:
        return self.controls.holds_calls

    @property
    def weight_version(self) -> str | None:
        version = self.dispatcher.fleet.versions.serving or next(iter(self.models), None)
        return version and self.controls.weight_version(version)

    @property
    def context_length(self) -> int:
        return self.options.context_length

    @property
    def ready(self) -> bool:
        self.waking.check()
        fleet = self.dispatcher.fleet
        reads_prompts = fleet.colocated or fleet.has("prefill") or fleet.falls_back(time.time())
        has_decode = self._versions.serving is not None and fleet.has("decode")
        return self.open and not self.is_ending and has_decode and reads_prompts

    def note_turned_away(self) -> None:
        self._has_turned_away = self._versions.serving is None

    @property
    def problem(self) -> str | None:
        """Why no request can be served, and the cure: a role that all need is down, and cannot be replaced."""
        self.waking.check()
        if self.waking.is_stale:
            return None
        needed: list[m.Role] = ["decode"] if self.options.local_prefill_tokens else ["decode", "prefill"]
        return next(filter(None, map(self._problem_of, needed)), None)

    def _problem_of(self, role: m.Role) -> str | None:
        if role not in self.dispatcher.outages:
            return None
        return next((each.problem for each in self.pipeline_infos.values() if each.role == role and each.problem), None)

    def submit(self, prompts: Sequence[Prompt], listener: Listener) -> None:
        if not self.open:
            raise UnavailableError("The server is starting or shutting down.")
        if problem := self.problem:
            raise UnavailableError(problem)
        try:
            self.dispatcher.submit(prompts, time.time())
        except OverloadedError:
            if self.observer:
                self.observer.refused(len(prompts))
            raise
        self._listeners[prompts[0].call_id] = listener
        self.note_turned_away()  # if it must wait, that counts even if it soon gives up
        self.flush_soon()

    def abort(self, call_id: str, index: int | None = None, choice: int | None = None) -> None:
        self.dispatcher.abort(call_id, index, choice, time.time())
        self.flush_soon()

    async def flush_cache(self) -> None:
        """A pipeline whose stream is down, or breaks now, is told when it is back, before any request."""
        self.dispatcher.flushes.flush(time.time())
        await self._query()

    async def state(self) -> dict[str, Any]:
        silent, counts = await asyncio.gather(self._query(), self.ask_peers("counts"))
        counts[self.router] = self._counts()
        total: Counter[str] = Counter()
        for each in counts.values():
            total.update(each)
        routers = [
            {"id": number, "address": address, "requests": counts.get(number)}
            for number, address in sorted(self.routers.items())
        ]
        return self.own_state(silent) | {"requests": dict(total), "routers": routers}

    async def ask_peers(self, topic: str, *arguments: object) -> dict[int, Any]:
        """What the other routers' `answerers` say, by their numbers."""
        if self.ask is None or len(self.routers) == 1:
            return {}
        return await self.ask(Question(topic, arguments))

    def own_state(self, silent: Collection[str] = ()) -> dict[str, Any]:
        """The state as last reported, with this router's requests. `silent` pipelines are not answering."""
        dispatcher = self.dispatcher
        issued, committed, released = (
            int(dispatcher.totals.sum(f"chunks_{what}")) for what in ("issued", "committed", "released")
        )
        starting = [name for name, info in self.pipeline_infos.items() if info.state == "starting"]
        return {
            "pipelines": [
                self._describe(info, info.id in silent)
                for info in sorted(self.pipeline_infos.values(), key=lambda info: info.role == "decode")
            ],
            "versions": [
                {
                    "id": version,
                    "model": model,
                    "revision": revision,
                    "weight_version": self.controls.weight_version(version),
                    "serving": version == dispatcher.fleet.versions.serving,
                }
                for version, (model, revision) in self.models.items()
            ],
            "paused": self.controls.paused,
            "released": sorted(self.controls.released),
            "wanted": self._describe_desired(),
            "waiting_for": [*self.waiting_for, *(f"{name} to start" for name in starting)],
            "decisions": list(map(asdict, self.decisions)),
            "chunks": {"open": issued - released, "committed": committed, "released": released},
            "requests": self._counts(),
        }

    def _describe_desired(self) -> dict[str, Any] | None:
        if (desired := self.desired) is None:
            return None
        return {
            "version": desired.version,
            "prefill": desired.pipelines["prefill"],
            "decode": desired.pipelines["decode"],
            "retired": sorted(desired.retired),
            "drain_timeout": desired.drain_timeout,
        }

    def _read_load(self) -> Reading:
        assert self._meter, "only a cluster that autoscales asks"
        return self._meter.read()

    def _counts(self) -> dict[str, int]:
        return {"queued": self.dispatcher.queue.queued, "running": self.dispatcher.queue.running}

    def _describe(self, info: PipelineInfo, silent: bool) -> dict[str, Any]:
        counters = self.dispatcher.totals.of(info.id)
        live = self.live.get(info.id)
        status = live.status if live else None
        blocks = status.blocks if status else m.Blocks(info.blocks, info.blocks, 0, 0)
        return {
            "id": info.id,
            "role": info.role,
            "epoch": info.epoch,
            "state": "unresponsive" if silent else info.state,
            "version": info.version,
            "problem": info.problem,
            "stages": info.stages,
            "blocks": msgspec.structs.asdict(blocks),
            "pool_tokens": info.pool_tokens,
            "kernels": info.kernels,
            "kv_bytes_sent": {self.options.kv_transport: int(counters["kv_bytes_sent"])},
            "prompt_tokens_computed": int(counters["prompt_tokens_computed"]),
            "counters": dict(sorted(counters.items())),
        }

    async def _query(self) -> list[str]:
        """Have every pipeline audit itself and report. Returns those that did not answer in time."""
        self.flush()  # so that the answer covers all commands so far
        self._queries += 1
        answers = {stream: asyncio.create_task(stream.query(self._queries)) for stream in self._streams.values()}
        try:
            if answers:
                await asyncio.wait(answers.values(), timeout=_QUERY_SECONDS)
            present = [stream for stream in answers if stream.pipeline in self._streams]
            return [stream.pipeline.id for stream in present if not (stream.up and answers[stream].done())]
        finally:
            for answer in answers.values():
                answer.cancel()

    # With the supervisor

    def router_info(self) -> RouterInfo:
        streams = self._streams.values()
        return RouterInfo(
            router=self.router,
            address=self._address,
            revision=self.revision,
            busy=frozenset(pipeline.id for pipeline in self._streams if pipeline.requests),
            versions=self.dispatcher.versions_in_use(),
            wants_trial=self.dispatcher.wants_trial,
            stream_failures={each.pipeline.layout.identity: each.failure for each in streams if each.failure},
            holds_calls=self._has_turned_away or self.dispatcher.holds_calls,
        )

    def follow(self, membership: Membership, connect: Callable[[str], ControlClient]) -> None:
        dispatcher, before = self.dispatcher, self.pipeline_infos
        self.revision = membership.revision
        self.pipeline_infos = membership.pipeline_infos
        self.pool_tokens = membership.pool_tokens
        self.models, self.decisions = membership.models, membership.decisions
        self.desired, self.waiting_for = membership.desired, membership.waiting_for
        self._has_turned_away &= membership.serving is None
        self.routers = membership.routers | {self.router: self._address}
        has_peers = len(self.routers) > 1
        dispatcher.set_routers(self.routers)
        dispatcher.set_peers(has_peers=has_peers, has_turn=not has_peers or membership.trial_router == self.router)
        dispatcher.set_colocated(membership.colocated)
        listed = frozenset(
            (each.version, each.role) for each in self.pipeline_infos.values() if each.state != "draining"
        )
        self._versions = Versions(membership.serving, listed, membership.controls)
        self._apply_versions()
        for name in before.keys() - self.pipeline_infos.keys():
            self._detach(name, None)
        for name, info in self.pipeline_infos.items():
            restarts = info.restarts - (before[name].restarts if name in before else 0)
            if restarts > 0:
                dispatcher.totals.add(name, "restarts", restarts)
            if name in self.live and self.live[name].layout != info.layout:
                self._detach(name, f"{name} was lost: {info.loss}" if restarts > 0 else None)
            if info.layout:
                pipeline = self.live.get(name) or self._attach(info, info.layout, connect)
                pipeline.accepting = info.state == "ready"
                pipeline.version = info.version  # a trainer changes it within an epoch
        self.flush()
        self.router_info_changed.set()

    def _apply_versions(self) -> None:
        versions = self._versions
        if self.waking.is_stale:  # new calls wait, as in a rollout, and no outage counts
            versions = replace(versions, serving=None)
        self.dispatcher.set_versions(versions, time.time())
        self.flush_soon()

    def _attach(self, info: PipelineInfo, layout: m.Layout, connect: Callable[[str], ControlClient]) -> Pipeline:
        pipeline = self.live[info.id] = Pipeline(info.role, layout, version=info.version)
        timeout = self.options.watchdog_timeout
        self._streams[pipeline] = PipelineStream(pipeline, partial(connect, info.address), self, timeout)
        self.dispatcher.pipeline_up(pipeline)
        return pipeline

    def _detach(self, name: str, failure: str | None) -> None:
        if pipeline := self.live.pop(name, None):
            self._streams.pop(pipeline).close()
            self.dispatcher.pipeline_down(pipeline, time.time(), failure)

    async def close(self) -> None:
        """The pipelines then drop whatever this router has left on them."""
        tasks = [stream.task for stream in self._streams.values()]
        for name in list(self.live):
            self._detach(name, None)
        await asyncio.gather(*tasks, return_exceptions=True)

    # From the streams

    def stream_up(self, pipeline: Pipeline) -> None:
        self.dispatcher.pipeline_up(pipeline)
        self.router_info_changed.set()

    def stream_down(self, pipeline: Pipeline, reason: str) -> None:
        # A pipeline that drains is about to be killed, and its stream may tell of that before the supervisor does.
        failure = f"{pipeline.id} was lost: {reason}" if pipeline.accepting else None
        self.router_info_changed.set()
        self.waking.check()
        self.dispatcher.stream_down(pipeline, time.time(), failure)
        self.flush()

    def take_report(self, pipeline: Pipeline, report: m.Report) -> None:
        self.dispatcher.report(pipeline, report, time.time())
        self.flush()

    # The dispatcher's outputs

    def fail_all(self, message: str) -> None:
        """End every call with an error, and tell its listener now."""
        for call_id in list(self._listeners):
            self.dispatcher.fail(call_id, m.Error("internal", message), time.time())
        self.flush()

    def flush_soon(self) -> None:
        """Send the dispatcher's commands once the present callback is over, so that they travel together."""
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        """Act on the dispatcher's outputs."""
        self._flush_due = False
        self.waking.check()
        outputs = self.dispatcher.take_outputs(time.time())
        for pipeline, commands in outputs.commands.items():
            self._send(pipeline, commands)
        for prompt, choice, event in outputs.deliveries:
            self._deliver(prompt, choice, event)
        for trace in outputs.ended:
            if trace.id not in self.dispatcher.trace_log.live:
                self._listeners.pop(trace.id, None)
        for warning in outputs.warnings:
            log.warning("%s", warning)
        for error in outputs.errors:
            log.error("%s", error)
        if self.observer:
            self.observer.observe(outputs)
        if self._meter:
            self._meter.observe(outputs)
        may_have_requests = self.open or not self.dispatcher.idle  # or the timer would outlive a closed engine
        if self.dispatcher.outages and may_have_requests and not self._outage_timer:
            self._outage_timer = asyncio.get_running_loop().call_later(_OUTAGE_CHECK_SECONDS, self._check_outages)
        if not (self._roll_call_timer or self.dispatcher.idle):
            period = self.options.watchdog_timeout / CALLS_PER_TIMEOUT
            self._roll_call_timer = asyncio.get_running_loop().call_later(period, self._call_roll)

    def _call_roll(self) -> None:
        self._roll_call_timer = None
        self.dispatcher.call_roll(time.time())
        self.flush()

    def _send(self, pipeline: Pipeline, commands: list[m.Command]) -> None:
        """The dispatcher has no command for a pipeline that it knows to be down, so one with no stream is a bug."""
        stream = self._streams.get(pipeline)
        if stream and stream.up:
            stream.send(commands)
            return
        kinds = ", ".join(sorted({type(command).__name__ for command in commands}))
        log.error(
            "%s epoch %d has no stream for its commands (%s), so its requests move. This is a bug in Baton.",
            pipeline.id,
            pipeline.layout.epoch,
            kinds,
        )
        self.dispatcher.totals.add(pipeline.id, "missing_requests", len(pipeline.requests))
        self.dispatcher.stream_down(pipeline, time.time(), failure=None)
        self.flush_soon()

    def _check_outages(self) -> None:
        """The deadlines of waiting requests must pass even though no pipeline reports."""
        self._outage_timer = None
        for role in self.dispatcher.pipelines:
            self.dispatcher.outages.note_problem(role, self._problem_of(role), time.time())
        self.flush()

    def _deliver(self, prompt: Prompt, choice: int, event: m.Generated | m.Failed) -> None:
        """A listener that raises ends its own call, and nothing else."""
        listener = self._listeners.get(prompt.call_id)
        if listener is None:
            return
        try:
            listener(prompt, choice, event)
        except Exception:
            log.exception("request %s could not take its token", prompt.call_id)
            del self._listeners[prompt.call_id]
            self.dispatcher.fail(prompt.call_id, _LISTENER_FAILED, time.time())
            self.flush_soon()
            failed = m.Failed(event.request, event.attempt, _LISTENER_FAILED)
            asyncio.get_running_loop().call_soon(listener, prompt, choice, failed)
