"""One simulated pipeline: the real scheduler, driver and stages, around a model that only takes time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from baton.common import messages as m
from baton.common.payload import Payload
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.driver import Driver
from baton.common.scheduler.switchboard import Stream
from baton.common.stage.model import Forward, Model
from baton.common.stage.stage import Post, Stage
from baton.decode.scheduler import DecodeScheduler
from baton.deploy.sizing.clock import Clock
from baton.deploy.sizing.specs import PipelineSpec
from baton.prefill.scheduler import PrefillScheduler

_SCHEDULERS: dict[m.Role, Callable[..., Scheduler[Any]]] = {"prefill": PrefillScheduler, "decode": DecodeScheduler}
_SAMPLE = m.Sample(0)


@dataclass(frozen=True)
class _NoKV:
    nbytes: int = 0


class _NoModel:
    fingerprint = ""

    def forward(self, works: Sequence[m.Work], hidden: None) -> Forward:
        return Forward(samples=lambda: [_SAMPLE for work in works if work.sample])

    def read_kv(self, *where: Any) -> _NoKV:
        return _NoKV()

    def checksum(self, *anything: Any) -> int:
        return 0

    begin = end = extend_tables = write_kv = copy = checksum


class SimulatedPipeline:
    def __init__(self, name: str, role: m.Role, spec: PipelineSpec, clock: Clock, post: Post) -> None:
        shards = [m.Shard(f"{name}/{index}", "", stage.layers, (0, 1)) for index, stage in enumerate(spec.stages)]
        self.layout = m.Layout(name, 1, 1, tuple(shards))
        self.role, self.spec = role, spec
        self.scheduler = _SCHEDULERS[role](self.layout, spec.limits)
        self.driver = Driver(self.scheduler, take_step=self._take_step, send_mail=self._send_mail)
        self.steps = 0
        self.rows = 0
        self._clock = clock
        self._post = post
        model = cast(Model, _NoModel())
        self._stages = [
            Stage(self.layout, index, model, post, lambda to: None, lambda: clock.now) for index in range(len(shards))
        ]
        self._free_at = [0.0] * len(shards)
        self._is_busy = False  # like the real first stage, it plans a step only when it can run it

    def obey(self, stream: Stream, commands: list[m.Command]) -> None:
        self._clock.timed(self.role, self.driver.routers.commands, stream, commands, self._clock.now)
        self._turn()

    def receive(self, index: int, message: m.StageMessage, payload: Payload | None) -> None:
        if isinstance(message, m.Relay):
            self._queue(index, message)
        elif isinstance(message, m.Piece):
            self._stages[index].receive(message, payload)
        else:
            self._clock.timed(self.role, self.scheduler.message, message, self._clock.now)
            self._turn()

    def tick(self) -> None:
        """Tells idle routers what has changed. The real tick also audits the pool, which no prediction needs."""
        self.driver.routers.report([], self.scheduler.status, to_all=True)

    def _turn(self) -> None:
        if not self._is_busy:
            self._clock.timed(self.role, self.driver.turn, self._clock.now)

    def _take_step(self, step: m.Step) -> bool:
        self.steps += bool(step.works)
        self.rows += sum(len(work.tokens) for work in step.works)
        self._is_busy = True
        self._queue(0, m.Relay(step))
        return False

    def _send_mail(self, to: m.Shard, message: m.StageMessage) -> None:
        self._post(to, message, None)

    def _queue(self, index: int, relay: m.Relay) -> None:
        seconds = self.spec.stages[index].step_seconds(relay.step)
        self._free_at[index] = max(self._clock.now, self._free_at[index]) + seconds
        self._clock.at(self._free_at[index], self._finish, index, relay)

    def _finish(self, index: int, relay: m.Relay) -> None:
        stage = self._stages[index]
        stage.run(relay, None)
        if stage.unsettled:
            stage.settle()
        if index == 0:
            self._is_busy = False
            if len(self._stages) > 1:  # a lone stage first hears its own reply
                self._turn()
