"""The simulator's own supervisor. It replaces pipelines, rolls out versions, and tells each router in its own time."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from baton.deploy.cluster.rollout import Abandon, Done, Drain, Retire, Rollout, Serve, Start
from baton.router.dispatch.fleet import Versions
from baton.router.dispatch.retry import next_turn
from tests.simulator.routers import Router


@dataclass
class PipelineInfo:
    id: str
    role: str
    version: str
    node: object = None
    accepting: bool = True

    @property
    def state(self):
        return "ready" if self.node else "starting"


class Membership(NamedTuple):
    revision: int
    accepting: dict  # by node
    colocated: bool
    versions: Versions
    routers: int
    trial_router: int | None


class Supervisor:
    def __init__(self, world, make_node):
        self.world, self._make_node = world, make_node
        self.pipeline_infos, self.routers = {}, []
        self.colocated = not world.scenario.replicas["prefill"]
        self.serving, self.trial_router = "v0", None
        self.away_until = 0.0  # while it is being restarted, the routers hear nothing
        self._revision, self._names, self._numbers = 0, itertools.count(), itertools.count()
        self._rollouts, self._versions = [], itertools.count(1)
        self._add_pipelines("v0", world.scenario.replicas)
        for _ in range(world.scenario.routers):
            self.add_router()
        for router in self.routers:
            router.follow(self._membership())

    @property
    def nodes(self):
        return [info.node for info in self.pipeline_infos.values() if info.node]

    def _membership(self):
        pipeline_infos = self.pipeline_infos.values()
        listed = frozenset((info.version, info.role) for info in pipeline_infos)
        accepting = {info.node: info.accepting for info in pipeline_infos if info.node}
        versions = Versions(self.serving, listed)
        return Membership(self._revision, accepting, self.colocated, versions, len(self.routers), self.trial_router)

    def publish(self):
        self._revision += 1
        membership = self._membership()
        for router in self.routers:
            self.world.at(max(self.world.soon(), self.away_until), router.follow, membership)

    def hear_routers(self):
        turn = next_turn(self.trial_router, [each.number for each in self.routers if each.dispatcher.wants_trial])
        if turn != self.trial_router:
            self.trial_router = turn
            self.publish()
        if self._rollouts and next(self._rollouts[0], "done") == "done":
            del self._rollouts[0]

    def add_router(self):
        self.routers.append(Router(self.world, next(self._numbers)))
        self.publish()
        self.routers[-1].follow(self._membership())

    # Pipelines

    def _add_pipelines(self, version, counts):
        for role, count in counts.items():
            for _ in range(count):
                name = f"{role}-{next(self._names)}"
                self.pipeline_infos[name] = PipelineInfo(name, role, version)
                self._start(name, 1)

    def _start(self, name, epoch):
        if info := self.pipeline_infos.get(name):
            info.node = self._make_node(self.world, info.role, name, epoch, info.version)
            info.accepting = True
            self.publish()

    def drain(self, node):
        self.pipeline_infos[node.name].accepting = False
        self.publish()

    def replace(self, node, failure):
        if node in self.nodes:
            world = self.world
            node.end(failure)
            self.pipeline_infos[node.name].node = None
            self.publish()
            delay = world.scenario.restart_delay + world.rng.random() * 5
            world.at(world.now + delay, self._start, node.name, node.layout.epoch + 1)

    # Rollouts

    def roll_out(self):
        self._rollouts.append(self._rollout(f"v{next(self._versions)}"))

    def _rollout(self, new):
        """Takes the steps of the production machine. Yields while it waits."""
        world, wanted = self.world, self.world.scenario.replicas
        rollout = Rollout(self.serving, new, wanted)
        room = sum(wanted.values()) * world.rng.choice((1, 2))
        while not isinstance(step := rollout.next_action(self.pipeline_infos.values(), self.serving), Done):
            match step:
                case Start() if len(self.pipeline_infos) + sum(step.counts.values()) > room:
                    rollout.found_no_room(step, "no room")
                case Start():
                    yield from self._try_to_start(step, rollout)
                case Serve():
                    self.serving = step.version
                    world.seen["calls wait for a rollout"] += not step.version
                case Retire():
                    info = self.pipeline_infos[step.pipeline]
                    info.accepting = False
                    yield from self._until_routers_know(lambda _: True)
                    self._remove(step.pipeline)
                    rollout.expect_room_of(info.role)
                    world.seen["pipeline retired to make room"] += 1
                case Drain():
                    yield from self._until_routers_know(lambda in_use: step.version not in in_use)
                    self._remove(*step.pipelines)
                    rollout.expect_all_room()
                case Abandon():
                    self._add_pipelines(step.version, step.counts)
            self.publish()
        assert {info.version for info in self.pipeline_infos.values()} == {self.serving} == {step.version}
        world.seen["rollout went back"] += step.version != new
        world.seen["rollout beside the old" if room > sum(wanted.values()) else "rollout in place of the old"] += 1

    def _try_to_start(self, start, rollout):
        """Routers hear of the pipelines even if one of them then fails to load, and all are taken away."""
        before = set(self.pipeline_infos)
        self._add_pipelines(start.version, start.counts)
        yield
        if self.world.rng.random() < 0.2:
            self._remove(*sorted(self.pipeline_infos.keys() - before))
            rollout.failed("a load failed")
        else:
            rollout.started()

    def _until_routers_know(self, holds_of_versions_in_use):
        self.publish()
        revision = self._revision
        while not all(
            each.revision >= revision and holds_of_versions_in_use(each.dispatcher.versions_in_use())
            for each in self.routers
        ):
            yield

    def _remove(self, *names):
        for name in names:
            if node := self.pipeline_infos.pop(name).node:
                node.end(None)

    def assert_done(self):
        assert not self._rollouts, "a rollout never ends"
