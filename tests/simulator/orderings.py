"""The asyncio code around the state machines, under seeded orderings.

The supervisor with its parts, and each router's member, cluster and streams, are the production ones.
They run on `SeededLoop`, against the simulator's nodes and clients. Faults between pipelines are left to `world.py`.
"""

import asyncio
import heapq
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace as Fake
from unittest import mock

from baton.common.errors import UserError
from baton.deploy.cluster.modes import Named, OnRay
from baton.deploy.cluster.state import ClusterSpec, State, Version
from baton.deploy.cluster.supervisor import Supervisor
from baton.router.backend import OverloadedError, UnavailableError
from baton.router.cluster import Cluster
from baton.router.member import Member
from tests.simulator import model, remote
from tests.simulator.checks import Client
from tests.simulator.event_loop import SeededLoop
from tests.simulator.scenario import FAULTS_END
from tests.simulator.world import World
from tests.support.schedulers import resolved

TIMEOUT = 20.0  # the watchdog's
LONGEST_RUN = 3000.0
VERSIONS = ("v0", "v1", "v2")


class Router:
    """As `baton serve` starts and stops one."""

    def __init__(self, world, number, supervisor):
        self.world, self.clients = world, []
        self.cluster = Cluster(world.options, world.scenario.max_queued, number)
        self.member = Member(self.cluster, supervisor, credentials=None)
        self.member.has_routes.set()
        self.tasks = [asyncio.create_task(self.member.run()), asyncio.create_task(self.poll())]

    async def start(self):
        await self.member.start()
        self.cluster.open = True

    async def poll(self):
        while self.world.now < 0.6 * FAULTS_END:
            self.world.spawn(self.cluster.state())
            await asyncio.sleep(5)

    async def stop(self):
        self.cluster.open = False
        self.world.is_stopping = True
        self.cluster.fail_all("It shut down.")
        for task in self.tasks:
            task.cancel()
        for result in await asyncio.gather(*self.tasks, return_exceptions=True):
            assert not isinstance(result, Exception), result
        await self.member.leave()

    def submit(self, name, request):
        prompts = request.as_prompts(name)
        clients = [Client(request, prompt.tokens, self.world) for prompt in prompts]

        def listener(prompt, choice, event):
            if self.world.is_stopping:
                return
            try:
                clients[prompt.index].receive(prompt, choice, event)
            except AssertionError as error:  # the cluster would take it for the listener's own fault
                self.world.loop.call_exception_handler({"exception": error})

        with suppress(OverloadedError, UnavailableError):
            self.cluster.submit(prompts, listener)
            self.clients += clients

    def check(self):
        """Holds between any two callbacks."""
        placeable = [each for pipelines in self.cluster.dispatcher.pipelines.values() for each in pipelines]
        reachable = [pipeline for pipeline, stream in self.cluster._streams.items() if stream.up]
        assert set(placeable) <= set(reachable), "promise 6: the dispatcher has a pipeline with no stream"
        assert len(placeable) == len(reachable), "the dispatcher lacks a pipeline, or has one twice"

    def is_at_rest(self, state):
        cluster = self.cluster
        up = {each.layout.identity for pipelines in cluster.dispatcher.pipelines.values() for each in pipelines}
        listed = {(each.id, each.epoch) for each in state.pipeline_infos.values()}
        return cluster.ready and up >= listed and all(all(client.ended) for client in self.clients)


class AsyncWorld(World):
    def populate(self, seed):
        scenario = self.scenario
        scenario.rates, scenario.restart_delay = {}, 0
        self.loop = SeededLoop(self.rng)
        self.groups, self.streams, self.routers, self.errands = [], [], [], []
        self.has_started = self.is_stopping = False
        self.room = self.rng.choice((6, 6, 100))  # pipelines
        self.options = resolved(
            prefill_replicas=scenario.replicas["prefill"],
            decode_replicas=scenario.replicas["decode"],
            local_prefill_tokens=int(scenario.local_fallback),
            watchdog_timeout=TIMEOUT,
        )

    def run(self):
        with (
            mock.patch("baton.router.cluster.time", self.loop),
            mock.patch("baton.router.member.ControlClient", partial(remote.Stream, self)),
            mock.patch("baton.deploy.cluster.pipelines.ActorGroup", partial(remote.Group, self)),
            mock.patch("baton.deploy.cluster.pipelines.ray", Fake(cluster_resources=dict, put=id)),
            mock.patch("baton.deploy.cluster.modes.RemoteStores"),
            mock.patch("baton.deploy.cluster.versions.Versions.read", self.read),
            mock.patch("ray.init", side_effect=AssertionError("the simulator would have started Ray")),
            mock.patch("baton.deploy.cluster.modes.placement_group_table", dict),
        ):
            self.loop.run(self.serve(), until=LONGEST_RUN, after_each=self.check)
        return self.seen

    def check(self):
        if not self.has_unknown_bugs:
            for router in self.routers:
                router.check()

    def make_supervisor(self):
        spec = ClusterSpec(
            mode=Named("simulated") if self.scenario.routers > 1 else OnRay(),
            options=self.options,
            draft=(None, None),
            credentials=None,
            actors={"prefill": None, "decode": None},
            scratch=Path(),
            gpus=0,
            placement_timeout=TIMEOUT,
            replacement_timeout=LONGEST_RUN,
            log_level="critical",
        )
        state = State.first(spec, Version("v0", None, remote.Checkpoint("v0")))
        state.shares = remote.Shares()
        return Supervisor(state, clock=self.loop.time)

    async def read(self, model, revision):
        await self.pause()
        return remote.Checkpoint(model), True

    async def serve(self):
        supervisor = self.make_supervisor()
        is_named = self.scenario.routers > 1
        calls = remote.DistantSupervisor(self, supervisor) if is_named else supervisor
        for _ in range(self.scenario.routers):
            self.routers.append(Router(self, await supervisor.take_number(), calls))
        await asyncio.gather(*(router.start() for router in self.routers))
        self.has_started = True
        self.plan_traffic_and_faults()
        if self.rng.random() < 0.3:
            self.seen["stopped in the midst"] += 1
            await asyncio.sleep(self.rng.uniform(0, self.faults_end - self.now))
            self.change()
        else:
            await self.come_to_rest(supervisor.state)
        await asyncio.gather(*(router.stop() for router in self.routers))
        await supervisor.stop()
        await asyncio.sleep(FAULTS_END)  # for the calls that are still under way
        assert all(group.killed for group in self.groups), "a pipeline outlives the server"
        assert all(stream.is_closed for stream in self.streams), "a stream outlives its router"
        # A distant supervisor may get a check-in after the farewell, and then goes by the lease.
        assert is_named or not supervisor.state.routers, "a router that has left is still listed"

    def plan_traffic_and_faults(self):
        scenario, rng, start = self.scenario, self.rng, self.now
        for number, request in enumerate(scenario.requests):
            self.at(start + request.at, self.submit, str(number), request)
        for act in (self.crash_any, self.break_stream, self.change, self.change, self.flush_caches):
            for _ in range(rng.choice((0, 1, 2, 3))):
                self.at(start + rng.choice(scenario.requests).at + rng.uniform(0, 6), act)
        self.faults_end = start + max(request.at for request in scenario.requests) + 7

    async def come_to_rest(self, state):
        await asyncio.sleep(self.faults_end - self.now)
        while not self.is_at_rest(state):
            await asyncio.sleep(1)
        for router in self.routers:
            self.seen["recovery: found missing"] += int(router.cluster.dispatcher.totals.sum("missing_requests"))
        assert self.has_unknown_bugs or not self.seen["recovery: found missing"], "promise 6: a request was lost"

    def is_at_rest(self, state):
        nodes = [group.node for group in state.groups.values()]
        return (
            all(errand.done() for errand in self.errands)
            and not (state.reconciler.is_rolling_out or state.reconciler.waiting_for())
            and all(node and node.alive and not node.scheduler.pool.counts().held for node in nodes)
            and all(router.is_at_rest(state) for router in self.routers)
        )

    # Time

    @property
    def now(self):
        return self.loop.time()

    def at(self, time, act, *arguments):
        """The loop decides when among its callbacks, and the world's own queue keeps each link in order."""
        super().at(time, act, *arguments)
        self.loop.call_at(time, self.act_once)

    def act_once(self):
        _, _, act, arguments = heapq.heappop(self._queue)
        act(*arguments)

    async def pause(self):
        await asyncio.sleep(self.rng.choice((0, 0, 0, 0.25, 0.5)))

    def spawn(self, work):
        """As the handler of an HTTP call, which nobody cancels."""
        self.errands.append(asyncio.create_task(work))

    # Faults, and what operators do

    def any_router(self):
        return self.rng.choice(self.routers)

    def crash_any(self):
        if alive := [group.node for group in self.groups if group.node and group.node.alive]:
            self.faults += 1
            self.crash(self.rng.choice(alive), "crash")

    def crash(self, node, kind):
        """Its streams break only if it was the first stage that died."""
        (group,) = [group for group in self.groups if group.node is node]
        self.at(self.now + self.rng.choice((0, 0, 0.5, 3)), group.lost.set)
        if self.rng.random() < 0.5:
            self.seen["fault: first stage died"] += 1
            node.alive = False
            for stream in node.streams:
                stream.cut(silently=False)
        else:
            self.seen["fault: later stage died"] += 1
            node.stages_run = False

    def break_stream(self):
        if streams := [stream for stream in self.streams if not stream.is_cut]:
            silently = self.rng.random() < 0.1
            self.seen["fault: stream silent" if silently else "fault: stream broken"] += 1
            self.faults += 1
            self.rng.choice(streams).cut(silently)

    def change(self):
        async def ask(kind, call):
            try:
                await call
            except UserError as error:
                self.seen["wish: replaced" if "has replaced" in str(error) else "wish: refused"] += 1
            else:
                self.seen[f"wish: {kind}"] += 1

        rng, router = self.rng, self.any_router()
        match rng.choice(("scale", "rollout", "retire")):
            case "scale":
                prefill = rng.randrange(3) if self.options.prefill_replicas else None
                self.spawn(ask("scale", router.member.scale(prefill, rng.randint(1, 3))))
            case "rollout":
                self.cut_versions |= set(VERSIONS)  # `supervisor.py` checks when a call may be cut
                self.spawn(ask("rollout", router.member.roll_out(rng.choice(VERSIONS), None, rng.choice((None, 1)))))
            case "retire":
                self.spawn(ask("retire", router.member.retire(rng.choice(["", *router.cluster.pipeline_infos]))))

    def flush_caches(self):
        self.spawn(self.any_router().cluster.flush_cache())


def simulate(seed):
    """Run one seed, and return how often each fault fired."""
    model.forget_digests()
    try:
        return AsyncWorld(seed).run()
    except Exception as error:
        error.add_note(f"Replay with: python -m tests.simulator --orderings --first {seed} --seeds 1")
        raise
