"""One simulated pipeline: the real scheduler, driver and stages, around a model that only takes time."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from baton.common import messages as m
from baton.common.payload import Payload
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.driver import Driver
from baton.common.scheduler.switchboard import Stream
from baton.common.stage.model import Forward, Model
from baton.common.stage.stage import Post, Stage
from baton.common.tiers.store import Store
from baton.decode.scheduler import DecodeScheduler
from baton.deploy.sizing.clock import Clock
from baton.deploy.sizing.host_tier import SimulatedHostStore
from baton.deploy.sizing.processes import Hardware
from baton.deploy.sizing.specs import PipelineSpec
from baton.prefill.scheduler import PrefillScheduler

_SCHEDULERS: dict[m.Role, Callable[..., Scheduler[Any]]] = {"prefill": PrefillScheduler, "decode": DecodeScheduler}
_SAMPLE = m.Sample(0)


@dataclass(frozen=True)
class _NoKV:
    nbytes: int = 0


@dataclass(frozen=True)
class _NoModel:
    groups: range
    fingerprint = ""

    def forward(self, works: Sequence[m.Work], hidden: None) -> Forward:
        return Forward(samples=lambda: [_SAMPLE for work in works if work.sample])

    def read_kv(self, *where: Any) -> _NoKV:
        return _NoKV()

    def checksum(self, *anything: Any) -> int:
        return 0

    begin = end = extend_tables = write_kv = read_blocks = write_blocks = copy = checksum


class SimulatedPipeline:
    """Its first stage follows the loop of `HeadWorker`: take the inbox, plan one step, and run it."""

    def __init__(
        self, name: str, role: m.Role, spec: PipelineSpec, clock: Clock, hardware: Hardware, post: Post
    ) -> None:
        shards = [m.Shard(f"{name}/{index}", "", stage.layers, (0, 1)) for index, stage in enumerate(spec.stages)]
        self.layout = m.Layout(name, 1, 1, tuple(shards))
        self.role, self.spec = role, spec
        self.scheduler = _SCHEDULERS[role](self.layout, spec.limits)
        self.driver = Driver(self.scheduler, take_step=self._take_step, send_mail=self._send_mail)
        self.steps = 0
        self.rows = 0
        self._clock = clock
        self._post = post
        model = cast(Model, _NoModel(range(len(spec.limits.paging.groups))))
        posts = [self._post_from_head] + [post] * (len(shards) - 1)
        self._stages = [
            Stage(self.layout, index, model, own_post, lambda to: None, self._stage_time, self._open_stores(index))
            for index, own_post in enumerate(posts)
        ]
        # On shared cores the later stages go first, so that chunks finish in order.
        self._processes = [hardware.process(is_urgent=role == "decode") for _ in shards][::-1]
        self._inbox: deque[Callable[[], None]] = deque()
        self._is_busy = False
        self._last_ends = [0.0] * len(shards)
        self._step_began: list[float] = []
        self._python_owed = 0.0  # by the first stage, for the pieces that it took in this turn
        self._planned: m.Step | None = None

    def _open_stores(self, index: int) -> dict[m.TierName, Store]:
        if not self.spec.limits.tiers:
            return {}
        first, end = self.spec.stages[index].layers
        part = (end - first) / (self.spec.stages[-1].layers[1] * self.spec.tp)
        seconds_per_byte = part / self.spec.host_bytes_per_second
        store = SimulatedHostStore(self._clock, self.spec.limits.paging, seconds_per_byte, self._wake)
        return {"host": cast(Store, store)}

    def obey(self, stream: Stream, commands: list[m.Command]) -> None:
        self._inbox.append(lambda: self.driver.routers.commands(stream, commands, self._clock.now))
        self._wake()

    def receive(self, index: int, message: m.StageMessage, payload: Payload | None) -> None:
        if index == 0:
            self._inbox.append(partial(self._take, message, payload))
            self._wake()
        elif isinstance(message, m.Relay):
            self._queue(index, message)
        elif isinstance(message, m.Piece):
            self._processes[index].do(self._intake_seconds(message), 0, self._stages[index].receive, message, payload)

    def tick(self) -> None:
        """Tells idle routers what has changed. The real tick also audits the pool, which no prediction needs."""
        self.driver.routers.report([], self.scheduler.status, to_all=True)

    def bytes_of(self, piece: m.Piece) -> float:
        """That one rank gets."""
        layers = self.spec.stages[-1].layers[1]
        return piece.nbytes * (piece.layers[1] - piece.layers[0]) / (layers * self.spec.tp)

    def _intake_seconds(self, piece: m.Piece) -> float:
        return self.bytes_of(piece) * self.spec.seconds_per_byte_received

    def _wake(self) -> None:
        if not self._is_busy:
            self._turn()

    def _turn(self) -> None:
        self._clock.timed(self.role, self._plan)
        step, self._planned = self._planned, None
        self._is_busy = bool(step or self._inbox)
        if self._python_owed:
            self._processes[0].do(self._python_owed, 0, lambda: None)
            self._python_owed = 0.0
        if step:
            self._queue(0, m.Relay(step))
        elif self._inbox:
            self._processes[0].do(0, 0, self._turn)

    def _plan(self) -> None:
        for _ in range(len(self._inbox)):
            self._inbox.popleft()()
        self.driver.turn(self._clock.now)

    def _take(self, message: m.StageMessage, payload: Payload | None) -> None:
        if isinstance(message, m.Piece):
            self._python_owed += self._intake_seconds(message)
            self._stages[0].receive(message, payload)
        else:
            self.scheduler.message(message, self._clock.now)

    def _take_step(self, step: m.Step) -> bool:
        self.steps += bool(step.works)
        self.rows += sum(len(work.tokens) for work in step.works)
        self._planned = step
        return False

    def _send_mail(self, to: m.Shard, message: m.StageMessage) -> None:
        self._post(to, message, None)

    def _post_from_head(self, to: m.Shard, message: m.StageMessage, payload: Payload | None) -> None:
        if to is self.layout.shards[0]:
            self._inbox.append(partial(self._take, message, payload))
        else:
            self._post(to, message, payload)

    def _queue(self, index: int, relay: m.Relay) -> None:
        stage = self.spec.stages[index]
        python, kernels = stage.python_seconds(relay.step), stage.step_seconds(relay.step)
        if self.spec.launches_ahead:
            python = max(python - kernels, 0.0)
        self._processes[index].do(python, kernels, self._finish, index, relay, self._clock.now)

    def _stage_time(self) -> float:
        """A step runs when its time is over, so the first look at the clock must tell when that began."""
        return self._step_began.pop() if self._step_began else self._clock.now

    def _finish(self, index: int, relay: m.Relay, queued: float) -> None:
        stage = self._stages[index]
        self._step_began.append(max(queued, self._last_ends[index]))
        self._last_ends[index] = self._clock.now
        stage.run(relay, None)
        if stage.unsettled:
            stage.settle()
        if index == 0:
            self._turn()
