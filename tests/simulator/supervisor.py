"""Drives the production reconciler. It plays the operator and the hosts, and tells each router in its own time."""

import itertools
import math
import pickle
import random
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.deploy.cluster.reconciler import LONGEST_HOLD_SECONDS, Reconciler
from baton.router.dispatch.fleet import Versions
from baton.router.dispatch.retry import next_turn
from baton.router.membership import Desired, RouterInfo
from tests.simulator.routers import Router
from tests.simulator.scenario import FAULTS_END, TRANSFER_TIMEOUT

PLACEMENT_TIMEOUT = 300.0
RESTART_SECONDS = 10.0  # of the supervisor


@dataclass(eq=False)
class Try:
    name: str
    number: int
    has_room: bool = False
    waits_for_room: bool = False
    node: object = None


class Membership(NamedTuple):
    revision: int
    accepting: dict  # by node
    colocated: bool
    versions: Versions
    routers: int
    trial_router: int | None
    version_of: dict  # by node


class Supervisor:
    def __init__(self, world, make_node):
        scenario = world.scenario
        self.world, self._make_node = world, make_node
        self.rng = rng = random.Random(f"supervisor {scenario.requests}")
        self.wished = Desired("v0", scenario.replicas)
        self.reconciler = Reconciler(self.wished, TRANSFER_TIMEOUT)
        self.routers, self.trial_router = [], None
        self.checks = ChangeChecks(self)
        pipelines = sum(scenario.replicas.values())
        self.room = pipelines + rng.choice((0, 0, 1, pipelines, 10))
        self._refuses_at_once = rng.random() < 0.5  # as one machine does; Ray waits for hosts
        self._has_changed = False  # the operator has wished for something
        self._away_until, self._wake_at = 0.0, math.inf
        self._tries = {}
        self._revision, self._numbers, self._versions = 0, itertools.count(), ["v0"]
        self._published = None
        self._step()
        for each in list(self._tries.values()):
            self._load(each)
        for _ in range(scenario.routers):
            self.add_router()
        for router in self.routers:
            router.follow(self._membership())

    @property
    def nodes(self):
        return [each.node for each in self._tries.values() if each.node]

    # With the routers

    @property
    def known_routers(self):
        return self.routers

    def _membership(self):
        reconciler, infos = self.reconciler, self.reconciler.pipelines
        listed = frozenset((each.version, each.role) for each in infos.values() if each.state != "draining")
        accepting = {node: infos[node.name].state == "ready" for node in self.nodes}
        versions = Versions(reconciler.serving, listed)
        version_of = {node: infos[node.name].version for node in self.nodes}
        colocated, routers = reconciler.colocated, len(self.routers)
        return Membership(self._revision, accepting, colocated, versions, routers, self.trial_router, version_of)

    def publish(self):
        self._revision += 1
        self._published = self._membership()
        for router in self.known_routers:
            self.world.at(max(self.world.soon(), self._away_until), router.follow, self._published)

    def hear_routers(self):
        turn = next_turn(self.trial_router, [each.number for each in self.known_routers if each.dispatcher.wants_trial])
        if turn != self.trial_router:
            self.trial_router = turn
            self.publish()
        if self._has_changed and self.reconciler.waiting_for():
            self._step()

    def add_router(self):
        self.routers.append(Router(self.world, next(self._numbers)))
        self.publish()
        self.routers[-1].follow(self._membership())

    def _info(self, router):
        busy = frozenset(record.id for record in router.records.values() if record.requests)
        dispatcher = router.dispatcher
        versions = dispatcher.versions_in_use()
        return RouterInfo(router.number, "", router.revision, busy, versions, holds_calls=dispatcher.holds_calls)

    # The loop

    def _step(self):
        world, reconciler = self.world, self.reconciler
        if world.now < self._away_until:
            return
        infos = [self._info(router) for router in self.known_routers]
        reconciler.step(infos, self._revision, world.now)
        for each in list(self._tries.values()):
            if reconciler.tries.get(each.name) != each.number:
                self._end(each, None)
        membership = self._membership()
        self.checks.step(membership.versions, infos)
        if membership != self._published:
            self.publish()
        for name, number in reconciler.tries.items():
            self._tries.setdefault(name, Try(name, number))
        self._place()
        if reconciler.wake_at < self._wake_at:
            self._wake_at = reconciler.wake_at
            world.at(max(self._wake_at, world.now), self._wake)

    def _wake(self):
        if self.world.now >= self._wake_at:
            self._wake_at = math.inf
            self._step()

    def _when_here(self, act, *arguments):
        """Whether the supervisor is. If not, the act is put off until it is back."""
        if self.world.now < self._away_until:
            self.world.at(self._away_until, act, *arguments)
        return self.world.now >= self._away_until

    def kill(self):
        """The next one has only what was saved."""
        self.reconciler = pickle.loads(pickle.dumps(self.reconciler))
        self._away_until = self.world.now + RESTART_SECONDS
        self.world.at(self._away_until, self._step)

    # The hosts

    def _place(self):
        """A lost pipeline finds the room that it had."""
        world, reconciler = self.world, self.reconciler
        for each in [each for each in self._tries.values() if not each.has_room]:
            infos = reconciler.pipelines
            others = [info for name, info in infos.items() if name != each.name and self._takes_room(info)]
            if not reconciler.is_new(infos[each.name]) or len(others) < self.room:
                each.has_room = True
                reconciler.found_room(each.name)
                if self.routers:
                    world.at(world.now + self._load_seconds(infos[each.name]), self._load, each)
            elif self._refuses_at_once:
                self._fail(each, lacks_room=True)
            elif not each.waits_for_room:
                each.waits_for_room = self.checks.has_met_obstacle = True
                reconciler.waits_for_room(each.name, "It needs a host.")
                world.at(world.now + PLACEMENT_TIMEOUT, self._give_up_placing, each)

    def _takes_room(self, info):
        return not self.reconciler.is_new(info) or (info.id in self._tries and self._tries[info.id].has_room)

    def _load_seconds(self, info):
        if self.reconciler.is_new(info) or not info.restarts:
            return self.rng.random() * 5
        return self.world.scenario.restart_delay + self.world.rng.random() * 5

    def _give_up_placing(self, each):
        if self._tries.get(each.name) is each and not each.has_room and self._when_here(self._give_up_placing, each):
            self._fail(each, lacks_room=True)
            self._step()

    def _load(self, each):
        world = self.world
        if self._tries.get(each.name) is not each or not self._when_here(self._load, each):
            return
        info = self.reconciler.pipelines[each.name]
        may_fail = self._has_changed and world.now < FAULTS_END and not world.scenario.restart_delay
        if may_fail and self.rng.random() < 0.1:
            self._fail(each, lacks_room=False)
        else:
            each.node = self._make_node(world, info.role, info.id, info.epoch, info.version)
            self.reconciler.started(each.name)
        self._step()

    def _fail(self, each, lacks_room):
        self.checks.has_met_obstacle = True
        self._end(each, None)
        self.reconciler.failed(each.name, "No room." if lacks_room else "Its load failed.", lacks_room=lacks_room)

    def _end(self, each, failure):
        del self._tries[each.name]
        if each.node:
            each.node.end(failure)

    def replace(self, node, failure):
        if node in self.nodes and self._when_here(self.replace, node, failure):
            self._end(self._tries[node.name], failure)
            self.reconciler.lost(node.name, failure)
            self._step()

    # The operator, who often changes their mind

    def roll_out(self):
        if self._when_here(self.roll_out):
            self._versions.append(f"v{len(self._versions)}")
            self._wish(version=self._versions[-1], drain_timeout=self.rng.choice((None, None, 0, 3, 20)))

    def cancel(self):
        if self._when_here(self.cancel):
            self.world.seen["wish: cancel"] += self.reconciler.is_rolling_out
            self._wish(version=self.rng.choice(self._versions[-3:-1] or ["v0"]), drain_timeout=None)

    def scale_or_retire(self):
        if not self._when_here(self.scale_or_retire):
            return
        rng, reconciler = self.rng, self.reconciler
        if rng.random() < 0.5:
            self.world.seen["wish: scale"] += 1
            counts = {"prefill": rng.randint(0, 3), "decode": rng.randint(1, 3)}
            self._wish(pipelines=counts, insist=sum(counts.values()) <= self.room and rng.random() < 0.5)
        elif reconciler.pipelines:
            self.world.seen["wish: retire"] += 1
            self._wish(retired=reconciler.desired.retired | {rng.choice(list(reconciler.pipelines))})

    def _wish(self, insist=False, **changes):
        world, rng = self.world, self.rng
        self._has_changed = True
        self.wished = replace(self.reconciler.desired, **changes)
        self.reconciler.wish(self.wished, world.now, insist=insist)
        self._step()
        if rng.random() < 0.4:
            world.at(world.now + rng.expovariate(0.2), rng.choice((self.cancel, self.scale_or_retire)))

    def assert_done(self):
        reconciler, seen = self.reconciler, self.world.seen
        desired, infos = reconciler.desired, reconciler.pipelines.values()
        assert Counter(each.role for each in infos) == +Counter(desired.pipelines), "a change never ends"
        assert {(each.state, each.version) for each in infos} == {("ready", desired.version)}, "a change never ends"
        assert reconciler.serving == desired.version and not desired.retired, "a change never ends"
        assert not reconciler.waiting_for(), "it says that it waits for something"
        if reconciler.refusal:
            assert self.checks.has_met_obstacle, "a wish was refused for no reason"
            seen["wish: refused"] += 1
        else:
            assert desired == replace(self.wished, retired=frozenset()), "the last wish was not met"


class ChangeChecks:
    """What a change may cost, judged from what the routers are told."""

    def __init__(self, supervisor):
        self.supervisor, self.world = supervisor, supervisor.world
        self.has_met_obstacle = False  # a pipeline has lacked room, or failed to load
        self._versions = Versions("v0", frozenset())
        self.missed_versions = set()  # a forgotten router may come back with calls on these
        self._closed_at = {}  # by version
        self._timed_out = set()  # versions whose calls have had their time, and which have not served since
        self._held_since = math.inf

    def step(self, versions, infos):
        before, now, seen = self._versions, self.world.now, self.world.seen
        timeout = self.supervisor.reconciler.desired.drain_timeout
        hold_is_over = now >= self._held_since + LONGEST_HOLD_SECONDS
        if versions.serving != before.serving:
            self._closed_at[before.serving], self._held_since = now, math.inf
            self._timed_out.discard(versions.serving)
            assert versions.serving or self.has_met_obstacle, "calls wait although there is room"
            seen["calls wait for a rollout" if versions.serving is None else "another version serves"] += 1
        for version, role in before.listed - versions.listed:
            if role != "decode":
                continue
            is_due = hold_is_over if timeout is None else now >= self._closed_at.get(version, now + 1) + timeout
            if is_due:
                self._timed_out.add(version)
            has_calls = any(version in each.versions for each in infos)
            if has_calls:
                assert version in self._timed_out | self.missed_versions, (
                    "promise 3: calls lose their version before their time"
                )
                seen["calls cut after their time"] += 1
            if has_calls or is_due:  # a router that has yet to hear may give it one more call
                self.world.cut_versions.add(version)
        if versions.serving is None and any(each.holds_calls for each in infos):
            self._held_since = min(self._held_since, now)
        old = {version for version, _ in before.listed} - {self.supervisor.reconciler.desired.version}
        is_overdue = now > self._held_since + LONGEST_HOLD_SECONDS + RESTART_SECONDS + 1
        assert not (timeout is None and old and is_overdue), "promise 6: old calls keep new ones waiting"
        self._versions = versions
