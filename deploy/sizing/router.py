"""One simulated router: the real dispatcher, with a stream to each pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton.common import messages as m
from baton.deploy.sizing.clock import Clock
from baton.deploy.sizing.pipeline import SimulatedPipeline
from baton.deploy.sizing.processes import Process
from baton.deploy.sizing.specs import Network, RouterCosts
from baton.router.backend import Prompt
from baton.router.dispatch.dispatcher import Dispatcher
from baton.router.dispatch.records import Pipeline
from baton.router.dispatch.traces import Trace
from baton.router.load import LoadMeter


@dataclass(eq=False)
class _Stream:
    """The pipeline's end. It never breaks."""

    router: int
    pipeline: SimulatedPipeline
    send: Callable[[m.Report], None]

    def drop(self) -> None:
        raise AssertionError("a sound stream was dropped")


class SimulatedRouter:
    def __init__(
        self,
        number: int,
        dispatcher: Dispatcher,
        clock: Clock,
        process: Process,
        network: Network,
        costs: RouterCosts,
        on_end: Callable[[Trace], None],
    ) -> None:
        self.dispatcher = dispatcher
        self.meter = LoadMeter(dispatcher)
        self.records: dict[SimulatedPipeline, Pipeline] = {}
        self._number = number
        self._clock = clock
        self._process = process
        self._network = network
        self._costs = costs
        self._on_end = on_end
        self._streams: dict[Pipeline, _Stream] = {}

    def attach(self, pipeline: SimulatedPipeline) -> None:
        record = self.records[pipeline] = Pipeline(pipeline.role, pipeline.layout)

        def send(report: m.Report) -> None:
            self._clock.after(self._network.message_seconds, self._hear, record, report)

        stream = self._streams[record] = _Stream(self._number, pipeline, send)
        pipeline.driver.routers.connect(stream, self._clock.now)
        self.dispatcher.pipeline_up(record)
        pipeline.tick()
        self._flush()

    def detach(self, pipeline: SimulatedPipeline) -> None:
        record = self.records.pop(pipeline)
        self.dispatcher.pipeline_down(record, self._clock.now, failure=None)
        del self._streams[record]
        self._flush()

    def submit(self, prompt: Prompt) -> None:
        seconds = self._costs.request + len(prompt.tokens) * self._costs.prompt_token
        self._process.do(seconds, 0, self._open, prompt, self._clock.now)

    def take(self, act: Callable[..., None], *arguments: Any) -> None:
        """Gives the dispatcher one input, with the time as its last argument, and carries out what follows."""
        self._clock.timed("router", act, *arguments, self._clock.now)
        self._flush()

    def _open(self, prompt: Prompt, arrived: float) -> None:
        self.take(self.dispatcher.submit, [prompt])
        for trace in self.dispatcher.trace_log.traces(prompt.call_id):
            trace.arrived = arrived  # its client has also waited for the router

    def _hear(self, record: Pipeline, report: m.Report) -> None:
        seconds = self._costs.report + len(report.events) * self._costs.event
        self._process.do(seconds, 0, self._read, record, report)

    def _read(self, record: Pipeline, report: m.Report) -> None:
        if record in self._streams:
            self.take(self.dispatcher.report, record, report)

    def _flush(self) -> None:
        outputs = self._clock.timed("router", self.dispatcher.take_outputs, self._clock.now)
        self.meter.observe(outputs)
        for trace in outputs.ended:
            trace.timeline.clear()
            self._on_end(trace)
        for record, commands in outputs.commands.items():
            stream = self._streams[record]
            self._clock.after(self._network.message_seconds, stream.pipeline.obey, stream, commands)
