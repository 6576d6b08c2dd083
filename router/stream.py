"""A router's stream to one epoch of a pipeline. When it breaks it is opened again, until the epoch is over."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from enum import Enum, auto
from typing import Protocol

from baton.common import messages as m
from baton.common.scheduler.switchboard import TIMEOUTS_OF_SILENCE
from baton.common.transfer.control import ControlClient
from baton.router.dispatch.records import Pipeline
from baton.router.membership import StreamFailure

log = logging.getLogger(__name__)

_COMMANDS_PER_MESSAGE = 64
_EVENTS_PER_TURN = 64
_PAUSE_SECONDS = 0.5  # before a stream is opened again


class Receiver(Protocol):
    def stream_up(self, pipeline: Pipeline) -> None: ...

    def stream_down(self, pipeline: Pipeline, reason: str) -> None:
        """The pipeline has dropped this router's requests, or will."""

    def take_report(self, pipeline: Pipeline, report: m.Report) -> None: ...


class _State(Enum):
    UP = auto()
    DOWN = auto()  # until a new stream brings a report
    CLOSED = auto()  # for good: the receiver hears nothing more


class PipelineStream:
    def __init__(
        self, pipeline: Pipeline, connect: Callable[[], ControlClient], receiver: Receiver, timeout: float
    ) -> None:
        self.pipeline = pipeline
        self._state = _State.UP  # the supervisor vouches for the first stream; a later one must bring a report first
        self.failure: StreamFailure | None = None
        self._connect = connect
        self._receiver = receiver
        self._timeout = timeout
        self._commands: list[m.Command] = []
        self._pending = asyncio.Event()
        self._queries: dict[int, asyncio.Future[None]] = {}
        self._probes = 0  # sent since the last report
        self._has_worked = False  # the present stream has brought a report, and has not been silent since
        self.task = asyncio.create_task(self._run())

    @property
    def up(self) -> bool:
        return self._state is _State.UP

    def send(self, commands: list[m.Command]) -> None:
        assert self.up, f"the stream to {self.pipeline.id} is down"
        self._commands += commands
        self._pending.set()

    async def query(self, number: int) -> None:
        """Returns once the pipeline has audited itself and reported, or the stream is down."""
        if not self.up:
            return
        answer = self._queries[number] = asyncio.get_running_loop().create_future()
        self.send([m.Query(number)])
        try:
            await answer
        finally:
            del self._queries[number]

    def close(self) -> None:
        self.task.cancel()
        self._go_down(_State.CLOSED)

    def _go_down(self, state: _State) -> None:
        self._state = state
        self._commands = []
        for number in self._queries:
            self._note_answer(number)

    def _note_answer(self, number: int) -> None:
        if (answer := self._queries.get(number)) and not answer.done():
            answer.set_result(None)

    async def _run(self) -> None:
        try:
            await self._keep_open()
        except Exception as error:  # our own fault, but a fresh epoch is still the way back to a known state
            log.exception("The router failed on its stream to %s", self.pipeline.id)
            self._give_up(StreamFailure(f"{type(error).__name__} in the router", fatal=True))

    def _give_up(self, failure: StreamFailure) -> None:
        """The present stream is of no more use."""
        if self._state is _State.CLOSED:
            return
        # The pipeline may only have dropped this router for a pause. A second stream finds that out.
        if failure.fatal or not self._has_worked:
            self.failure = failure
        self._go_down(_State.DOWN)
        self._receiver.stream_down(self.pipeline, failure.reason)

    async def _keep_open(self) -> None:
        while True:
            client, self._has_worked = self._connect(), False
            try:
                failure = await self._carry(client)
                self._give_up(failure)
            finally:
                await client.close()
            if failure.fatal:
                return
            if self.failure:
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _carry(self, client: ControlClient) -> StreamFailure:
        """Returns when the stream is of no more use."""
        writer = asyncio.create_task(self._write(client))
        listener = asyncio.create_task(self._listen(client))
        prober = asyncio.create_task(self._probe())
        try:
            await asyncio.wait([listener, prober], return_when=asyncio.FIRST_COMPLETED)
            if listener.done():  # if both are, only this one's failure can be fatal
                return listener.result()
            return prober.result()
        finally:
            for task in (writer, listener, prober):
                task.cancel()

    async def _listen(self, client: ControlClient) -> StreamFailure:
        try:
            while True:
                report = await client.receive()
                async for part in _in_turns(report):
                    # `close` cancels this task's parent, so a report that had arrived by then still gets here.
                    if self._state is _State.CLOSED:
                        return StreamFailure("its epoch is over", fatal=False)
                    self._take(part)
                for event in report.events:
                    if isinstance(event, m.Answered):
                        self._note_answer(event.number)
                    elif isinstance(event, m.Broken):
                        reason = f"its audit failed: {event.detail}" if event.cause == "audit" else event.detail
                        return StreamFailure(reason, fatal=True)
        except ConnectionError as error:
            return StreamFailure(str(error), fatal=False)

    def _take(self, report: m.Report) -> None:
        self._probes, self._has_worked = 0, True
        if self._state is _State.DOWN:
            self._state, self.failure = _State.UP, None
            self._receiver.stream_up(self.pipeline)
        self._receiver.take_report(self.pipeline, report)

    async def _probe(self) -> StreamFailure:
        """Returns once the stream is silent. A network may drop it without a word while the stages look healthy.

        Probes are a watchdog timeout apart, so that the watchdog is the one to name a slow step or a frozen stage.
        """
        self._probes = 0
        while self._probes < TIMEOUTS_OF_SILENCE:
            self._probes += 1
            self._commands.append(m.Query(0, audit=False))
            self._pending.set()
            await asyncio.sleep(self._timeout)
        self._has_worked = False
        silence = TIMEOUTS_OF_SILENCE * self._timeout
        return StreamFailure(f"its stream to the router has been silent for {silence:.0f} s", fatal=False)

    async def _write(self, client: ControlClient) -> None:
        with contextlib.suppress(ConnectionError):  # `_listen` hears of it too
            while await self._pending.wait():
                self._pending.clear()
                commands, self._commands = self._commands, []
                for start in range(0, len(commands), _COMMANDS_PER_MESSAGE):
                    await client.send(commands[start : start + _COMMANDS_PER_MESSAGE])


async def _in_turns(report: m.Report) -> AsyncIterator[m.Report]:
    """A step may begin or end hundreds of requests. In parts, its first tokens also leave sooner."""
    for start in range(0, len(report.events) or 1, _EVENTS_PER_TURN):
        if start:
            await asyncio.sleep(0)
        yield m.Report(report.events[start : start + _EVENTS_PER_TURN], report.status, report.others_load)
