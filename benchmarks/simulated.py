"""The production router, schedulers and stages on a simulated clock, with step times from a cost model."""

import heapq
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from baton.common import messages as m
from baton.common.retention import Group, Paging
from baton.common.scheduler.driver import Driver
from baton.common.scheduler.limits import Limits
from baton.common.stage.model import Forward
from baton.common.stage.stage import Stage
from baton.decode.scheduler import DecodeScheduler
from baton.prefill.scheduler import PrefillScheduler
from baton.router.backend import Prompt
from baton.router.dispatch.dispatcher import Dispatcher
from baton.router.dispatch.placement import Policy, by_prefix_and_load
from baton.router.dispatch.prefixes import Prefixes
from baton.router.dispatch.records import Pipeline
from baton.router.dispatch.settings import Settings
from baton.router.dispatch.traces import Trace

# The cost model: Llama-8B in 16 bits, on cards that sustain 400 TFLOP/s and 2.5 TB/s, linked at 25 GB/s.
# Links have no queue, and steps no launch overhead.
WEIGHTS_SECONDS = 16e9 / 2.5e12
TOKEN_SECONDS = 16e9 / 400e12
KNEE = 26_000  # the context at which a token's attention costs as much as its linear layers
KV_BYTES = 131_072
CONTEXT_SECONDS = KV_BYTES / 2.5e12
LINK_SECONDS = KV_BYTES / 25e9
MESSAGE_SECONDS = 0.0003

STAGES = {"prefill": 2, "decode": 1}
SENDING_CHUNKS = {"prefill": 8, "decode": 4}
STAGING_CHUNKS = {
    "prefill": 4,
    "decode": 32,
}  # the defaults of a server that starts with eight or more prefill pipelines
LAYERS = 2
PAGE, CHUNK = 16, 2048


def step_seconds(step: m.Step) -> float:
    """For the whole model: the longer of its arithmetic and its reads."""
    if not step.works:
        return 0.0
    arithmetic = sum(len(work.tokens) * (1 + (work.start + len(work.tokens) / 2) / KNEE) for work in step.works)
    context = sum(work.start for work in step.works)
    return max(arithmetic * TOKEN_SECONDS, WEIGHTS_SECONDS + context * CONTEXT_SECONDS)


@dataclass(frozen=True)
class _NoKV:
    nbytes: int = 0


class _NoModel:
    fingerprint = ""

    def extend_tables(self, works: Sequence[m.Work]) -> None:
        pass

    def forward(self, works: Sequence[m.Work], hidden: None) -> Forward:
        return Forward(samples=lambda: [m.Sample(0) for work in works if work.sample])

    def read_kv(self, *where: Any) -> _NoKV:
        return _NoKV()

    def checksum(self, *anything: Any) -> int:
        return 0

    begin = end = write_kv = copy = checksum


class _Stream:
    """From a pipeline to the one router. It never breaks."""

    router = 0

    def __init__(self, cluster: "SimulatedCluster", record: Pipeline) -> None:
        self._cluster = cluster
        self._record = record

    def send(self, report: m.Report) -> None:
        cluster = self._cluster
        cluster.after(MESSAGE_SECONDS, cluster.route, cluster.dispatcher.report, self._record, report)

    def drop(self) -> None:
        raise AssertionError("a sound stream was dropped")


class _Node:
    def __init__(self, cluster: "SimulatedCluster", role: m.Role, name: str, pool_tokens: int, running: int) -> None:
        each = LAYERS // STAGES[role]
        shards = [m.Shard(f"{name}/{at}", "", (at * each, (at + 1) * each), (0, 1)) for at in range(STAGES[role])]
        layout = m.Layout(name, 1, 1, tuple(shards))
        limits = Limits(
            pages=pool_tokens // PAGE,
            paging=Paging(PAGE, (Group(nbytes=KV_BYTES),)),
            chunk_tokens=CHUNK,
            max_running=running,
            sending_bytes=SENDING_CHUNKS[role] * CHUNK * KV_BYTES,
            staging_bytes=STAGING_CHUNKS[role] * CHUNK * KV_BYTES,
            transfer_timeout=1e9,
            attention_knee=KNEE,
        )
        self.cluster, self.role = cluster, role
        self.scheduler = (PrefillScheduler if role == "prefill" else DecodeScheduler)(layout, limits)
        self.record = Pipeline(role, layout, Prefixes(pool_tokens))
        self.driver = Driver(self.scheduler, take_step=self._take_step, send_mail=self._send_mail)
        self.stream = _Stream(cluster, self.record)
        self.driver.routers.connect(self.stream, cluster.now)
        self.stages = [
            Stage(layout, at, _NoModel(), cluster.post, lambda to: None, lambda: cluster.now)
            for at in range(len(shards))
        ]
        self.free_at = [0.0] * len(shards)
        self.busy = False  # like the real first stage, it plans a step only when it can run it
        cluster.shards |= {shard.name: (self, at) for at, shard in enumerate(shards)}

    def receive(self, index: int, message: m.StageMessage, payload: Any) -> None:
        if isinstance(message, m.Relay):
            self._queue(index, message)
        elif isinstance(message, m.Piece):
            self.stages[index].receive(message, payload)
        else:
            self.cluster.timed(self.role, self.scheduler.message, message, self.cluster.now)
            self._turn()

    def obey(self, commands: list[m.Command]) -> None:
        self.cluster.timed(self.role, self.driver.routers.commands, self.stream, commands, self.cluster.now)
        self._turn()

    def _turn(self) -> None:
        if not self.busy:
            self.cluster.timed(self.role, self.driver.turn, self.cluster.now)

    def _take_step(self, step: m.Step) -> bool:
        self.cluster.steps[self.role] += bool(step.works)
        self.cluster.rows[self.role] += sum(len(work.tokens) for work in step.works)
        self.busy = True
        self._queue(0, m.Relay(step))
        return False

    def _send_mail(self, to: m.Shard, message: m.StageMessage) -> None:
        self.cluster.after(MESSAGE_SECONDS, self.cluster.post, to, message, None)

    def _queue(self, index: int, relay: m.Relay) -> None:
        now = self.cluster.now
        self.free_at[index] = max(now, self.free_at[index]) + step_seconds(relay.step) / len(self.stages)
        self.cluster.at(self.free_at[index], self._finish, index, relay)

    def _finish(self, index: int, relay: m.Relay) -> None:
        stage = self.stages[index]
        stage.run(relay, None)
        if stage.unsettled:
            stage.settle()
        if index == 0:
            self.busy = False
            if len(self.stages) > 1:  # a lone stage first hears its own reply
                self._turn()


class SimulatedCluster:
    def __init__(
        self, pipelines: dict[m.Role, int], pool_tokens: int, running: int = 256, policy: Policy = by_prefix_and_load
    ) -> None:
        self.now = 0.0
        self.traces: list[Trace] = []
        self.seconds: Counter[str] = Counter()  # of real processor time in the router and each role's loops
        self.steps: Counter[str] = Counter()
        self.rows: Counter[str] = Counter()
        self.shards: dict[str, tuple[_Node, int]] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self.dispatcher = Dispatcher(Settings(max_queued=1 << 30), colocated=False, policy=policy)
        self._nodes = {}
        for role, number in [(role, number) for role, count in pipelines.items() for number in range(count)]:
            node = _Node(self, role, f"{role}-{number}", pool_tokens, running)
            self._nodes[node.record] = node
            self.dispatcher.pipeline_up(node.record)

    def submit(self, arrival: float, prompt: Callable[[], list[int]], tokens: int) -> None:
        def arrive() -> None:
            self.route(self.dispatcher.submit, [Prompt(str(next(self._order)), prompt(), m.Sampling(tokens))])

        self.at(arrival, arrive)

    def run(self) -> None:
        while self._events:
            self.now, _, act = heapq.heappop(self._events)
            act()
        assert self.dispatcher.idle and all(trace.outcome == "length" for trace in self.traces)

    def at(self, when: float, act: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when, next(self._order), partial(act, *arguments)))

    def after(self, seconds: float, act: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + seconds, act, *arguments)

    def timed(self, account: str, act: Callable[..., Any], *arguments: Any) -> Any:
        began = time.thread_time()
        result = act(*arguments)
        self.seconds[account] += time.thread_time() - began
        return result

    def route(self, act: Callable[..., None], *arguments: Any) -> None:
        self.timed("router", act, *arguments, self.now)
        outputs = self.timed("router", self.dispatcher.take_outputs, self.now)
        for trace in outputs.ended:
            trace.timeline.clear()
            self.traces.append(trace)
        for record, commands in outputs.commands.items():
            self.after(MESSAGE_SECONDS, self._nodes[record].obey, commands)

    def post(self, to: m.Shard, message: m.StageMessage, payload: Any) -> None:
        seconds = 0.0
        if isinstance(message, m.Piece):
            share = (message.layers[1] - message.layers[0]) / LAYERS
            seconds = MESSAGE_SECONDS + (message.tokens[1] - message.tokens[0]) * share * LINK_SECONDS
        node, index = self.shards[to.name]
        self.after(seconds, node.receive, index, message, payload)
