"""The production routers, schedulers and stages on a simulated clock, with step times from a cost model."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping

from baton.common import messages as m
from baton.common.payload import Payload
from baton.common.scheduler.driver import TICK_SECONDS
from baton.deploy.sizing.clock import Clock
from baton.deploy.sizing.pipeline import SimulatedPipeline
from baton.deploy.sizing.processes import Hardware, OwnDevices, SharedCores
from baton.deploy.sizing.router import SimulatedRouter
from baton.deploy.sizing.specs import Network, PipelineSpec, RouterCosts
from baton.router.backend import Prompt
from baton.router.dispatch.dispatcher import Dispatcher
from baton.router.dispatch.placement import Policy, by_prefix_and_load
from baton.router.dispatch.settings import Settings
from baton.router.dispatch.traces import Trace

_NO_QUEUE_LIMIT = 1 << 30
_FREE_ROUTER = RouterCosts()


class Simulation:
    """It starts with no pipeline. Without a spec for prefill, it is colocated."""

    def __init__(
        self,
        specs: Mapping[m.Role, PipelineSpec],
        network: Network,
        *,
        routers: int = 1,
        router_costs: RouterCosts = _FREE_ROUTER,
        policy: Policy = by_prefix_and_load,
        shared_cores: int | None = None,
    ) -> None:
        """With `shared_cores`, every process runs on one host that has that many."""
        self.clock = Clock()
        self._hardware: Hardware = SharedCores(self.clock, shared_cores) if shared_cores else OwnDevices(self.clock)
        self.pipelines: list[SimulatedPipeline] = []  # with those that drain, but not those that have gone
        self.traces: list[Trace] = []  # of the requests that have ended
        self.routers = []
        for number in range(routers):
            settings = Settings(max_queued=_NO_QUEUE_LIMIT, router=number, most_routers=routers)
            dispatcher = Dispatcher(settings, colocated="prefill" not in specs, policy=policy)
            dispatcher.set_routers(range(routers))
            process = self._hardware.process()
            router = SimulatedRouter(number, dispatcher, self.clock, process, network, router_costs, self.traces.append)
            self.routers.append(router)
        self._specs = specs
        self._network = network
        self._shards: dict[str, tuple[SimulatedPipeline, int]] = {}
        self._last_relay: dict[str, float] = {}  # when it reaches each shard
        self._added: Counter[m.Role] = Counter()
        self._calls = itertools.count()
        self._is_ticking = False

    def add(self, role: m.Role) -> SimulatedPipeline:
        """It is ready at once. For one that takes time to start, call this from `clock.after`."""
        name = f"{role}-{self._added[role]}"
        self._added[role] += 1
        pipeline = SimulatedPipeline(name, role, self._specs[role], self.clock, self._hardware, self._post)
        self.pipelines.append(pipeline)
        self._shards |= {shard.name: (pipeline, index) for index, shard in enumerate(pipeline.layout.shards)}
        for router in self.routers:
            router.attach(pipeline)
        return pipeline

    def drain(self, pipeline: SimulatedPipeline, on_gone: Callable[[], None] = lambda: None) -> None:
        """It takes no new request, and goes when its last one has ended."""
        records = [router.records[pipeline] for router in self.routers]
        for record in records:
            record.accepting = False
        if any(record.requests for record in records):
            self.clock.after(TICK_SECONDS, self.drain, pipeline, on_gone)
            return
        self.pipelines.remove(pipeline)
        for shard in pipeline.layout.shards:
            del self._shards[shard.name]
        for router in self.routers:
            router.detach(pipeline)
        on_gone()

    def submit(self, arrival: float, prompt: Callable[[], list[int]], tokens: int, router: int | None = None) -> None:
        """Routers take turns, unless one is named. The prompt is made on arrival, which saves memory."""
        call = next(self._calls)
        entry = self.routers[call % len(self.routers) if router is None else router]

        def arrive() -> None:
            entry.submit(Prompt(str(call), prompt(), m.Sampling(tokens)))
            if len(self.routers) > 1 and not self._is_ticking:
                self._is_ticking = True
                self.clock.after(TICK_SECONDS, self._tick)

        self.clock.at(arrival, arrive)

    def run(self, until: float = math.inf) -> None:
        self.clock.run(until)
        assert until < math.inf or self.is_idle, "a request is stuck"

    @property
    def is_idle(self) -> bool:
        return all(router.dispatcher.idle for router in self.routers)

    def steps(self, role: m.Role) -> int:
        return sum(pipeline.steps for pipeline in self.pipelines if pipeline.role == role)

    def rows(self, role: m.Role) -> int:
        """The tokens that the role has computed."""
        return sum(pipeline.rows for pipeline in self.pipelines if pipeline.role == role)

    def _tick(self) -> None:
        """A router learns the others' load from this, on pipelines where it has no request."""
        for pipeline in self.pipelines:
            pipeline.tick()
        self._is_ticking = not self.is_idle
        if self._is_ticking:
            self.clock.after(TICK_SECONDS, self._tick)

    def _post(self, to: m.Shard, message: m.StageMessage, payload: Payload | None) -> None:
        if to.name not in self._shards:
            return
        pipeline, index = self._shards[to.name]
        network = self._network
        seconds, nbytes = network.hop_seconds, 0.0
        if isinstance(message, m.Relay):
            nbytes = sum(len(work.tokens) for work in message.step.works) * pipeline.spec.stages[index].row_bytes
        elif isinstance(message, m.Piece):
            links = min(spec.tp for spec in self._specs.values())
            seconds, nbytes = network.message_seconds, pipeline.bytes_of(message) * pipeline.spec.tp / links
        elif isinstance(message, m.Borrow | m.Loan):
            seconds = network.message_seconds
        seconds += nbytes / network.bytes_per_second
        self._hardware.disturb(seconds)  # within a host, a link is a copy
        due = self.clock.now + seconds
        if isinstance(message, m.Relay):  # a small step may not pass a large one
            due = self._last_relay[to.name] = max(due, self._last_relay.get(to.name, 0.0))
        self.clock.at(due, pipeline.receive, index, message, payload)
