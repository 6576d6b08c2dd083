"""The cluster with tiers, and a trainer that pauses it, changes its weights and borrows its memory.

It drives the production `Refits` and drivers. Here each version has other bits, in every layer.
"""

import pickle
import random
from dataclasses import replace
from functools import partial

from baton.deploy.cluster.refits import Commit, Fill, Refits
from tests.simulator.scenario import FAULTS_END
from tests.simulator.supervisor import Supervisor
from tests.simulator.tiers import FakeFolder, TieredNode, TieredWorld
from tests.simulator.world import simulate as simulate_world

BOTH = frozenset({"weights", "kv_cache"})


class Trainer:
    """Its script yields seconds to wait, or None to wait for the supervisor's reply."""

    def __init__(self, supervisor, rng):
        self.supervisor, self.world, self.rng = supervisor, supervisor.world, rng
        self.is_waiting = self.is_done = False
        self._script = self._train()
        first_request = min(request.at for request in self.world.scenario.requests)
        self.world.at(first_request + rng.uniform(0, FAULTS_END / 8), self.go_on)

    def go_on(self):
        seconds = next(self._script, "done")
        if seconds == "done":
            self.is_done = True
        elif seconds is None:
            self.is_waiting = True
            self.supervisor._step()
        else:
            self.world.at(self.world.now + seconds, self.go_on)

    def _train(self):
        rng, supervisor, seen = self.rng, self.supervisor, self.world.seen
        for _ in range(rng.choice((1, 2, 3))):
            for _ in range(rng.choice((0, 20, 20))):
                if not self._has_running_answer():
                    yield 1
            if rng.random() < 0.15:
                supervisor.cut_off = rng.choice(supervisor.routers)
                seen["fault: router misses a pause"] += 1
            if rng.random() < 0.3:  # in slime's order
                seen["memory lent"] += 1
                yield self._wish(released=BOTH)
                yield rng.random() * 5
                yield self._wish(released=BOTH - {"weights"})
            yield self._wish(paused=True, aborts=supervisor.refits.wanted.aborts + (rng.random() < 0.2))
            for _ in range(rng.choice((0, 1, 1, 1, 2))):
                yield from self._update()
            yield self._wish(paused=False)
            yield self._wish(released=frozenset())
            if supervisor.cut_off:
                if supervisor.cut_off.alive:
                    request = replace(rng.choice(self.world.scenario.requests), abort_at=None)
                    supervisor.cut_off.submit(f"stale {self.world.now}", request)
                yield rng.random() * 20
                supervisor.cut_off = None
                supervisor.publish()
            yield rng.expovariate(0.1)

    def _has_running_answer(self):
        clients = [client for router in self.supervisor.routers for client in router.clients.values()]
        return any(client.version and not all(client.ended) for client in clients)

    def _wish(self, **changes):
        refits = self.supervisor.refits
        refits.wish(replace(refits.wanted, **changes))

    def _update(self):
        """Sometimes back to earlier weights, of which the folder still has KV."""
        reconciler, versions = self.supervisor.reconciler, self.supervisor._versions
        versions.append(f"v{len(versions)}")
        version = self.rng.choice((versions[-1], versions[-1], self.rng.choice(versions)))
        if not reconciler.is_rolling_out and version != reconciler.serving:
            if self.rng.random() < 0.15:
                self.world.at(self.world.now + self.rng.random() * 5, self.world.kill_supervisor)
            update = self.supervisor.refits.begin_update(version)
            yield None
            self.world.seen["update failed"] += bool(update.failure)


class TrainedSupervisor(Supervisor):
    def __init__(self, world, make_node):
        self.refits, self.trainer, self._heard = Refits(), None, []
        self.cut_off = None  # a router that has been forgotten: it hears nothing, and nothing waits for it
        super().__init__(world, make_node)
        self.trainer = Trainer(self, random.Random(f"trainer {world.scenario.requests}"))

    @property
    def known_routers(self):
        return [router for router in self.routers if router is not self.cut_off]

    def _membership(self):
        membership = super()._membership()
        return membership._replace(versions=replace(membership.versions, controls=self.refits.published))

    def hear_routers(self):
        super().hear_routers()
        heard = [router.revision for router in self.known_routers]
        if heard != self._heard and not self.refits.is_settled:
            self._step()

    def kill(self):
        super().kill()
        self.refits = pickle.loads(pickle.dumps(self.refits))
        self.refits.take_over()

    def _step(self):
        super()._step()
        if self.trainer is None or self.world.now < self._away_until:
            return
        if self.cut_off:
            self.world.cut_versions.update(self._versions)
            self.checks.missed_versions.update(self._versions)
        self._heard = [router.revision for router in self.known_routers]
        for task in self.refits.step(self.reconciler.pipelines.values(), self._heard, self._revision):
            if isinstance(task, Commit):
                self._commit(task.update)
                self._step()
            else:
                routers = [router.dispatcher.fleet.versions.controls for router in self.known_routers]
                assert all(each.holds_calls for each in routers), "a pipeline closes while a router still uses it"
                node = next(node for node in self.nodes if node.layout.identity == task.epoch)
                self._run(self._fill(node, task) if isinstance(task, Fill) else self._refit(node, task), self.refits)
        if self._membership().versions != self._published.versions:
            self.publish()
        if not self.refits.published.holds_calls:
            for node in [node for node in self.nodes if self.reconciler.pipelines[node.name].state == "ready"]:
                version = self.reconciler.pipelines[node.name].version
                assert node.switchboard._version in (None, version), "calls go on while a pipeline is closed"
        if self.trainer.is_waiting and self.refits.is_settled:
            self.trainer.is_waiting = False
            self.world.at(self.world.soon(), self.trainer.go_on)

    def _commit(self, update):
        reconciler = self.reconciler
        if reconciler.is_rolling_out:
            update.failure = "A rollout is under way."
            return
        ready = [node for node in self.nodes if reconciler.pipelines[node.name].state == "ready"]
        assert all(node.stored == update.version for node in ready), "an update was committed before it was whole"
        self.refits.name(update.version, f"step of {update.version}", self._versions)
        reconciler.swap_version(update.version, [node.name for node in ready])
        self.wished = replace(self.wished, version=update.version)
        self.world.seen["update committed"] += 1

    # Tasks. Each yields between its calls to the stages, and stops there if its supervisor has died.

    def _run(self, task, refits):
        def resume():
            if refits is not self.refits:
                self.world.seen["fault: supervisor killed inside a task"] += 1
            elif next(task, "done") == "done":
                self._step()
            else:
                self._run(task, refits)

        self.world.at(self.world.soon(), resume)

    def _close(self, node):
        while node.alive:
            is_closed = node.driver.try_to_close()
            node.turn()
            if is_closed:
                return
            self.world.seen["close waits for steps"] += 1
            yield

    def _fill(self, node, task):
        yield from self._close(node)
        yield
        is_filled = node.alive and self.rng.random() > 0.08
        node.stored = task.version if is_filled else None
        self.refits.filled(task, None if is_filled else "It failed.")

    def _refit(self, node, task):
        version, released = task.fit
        yield from self._close(node)
        for stage in self.rng.sample(node.stages, len(node.stages)):
            if node.alive and self.rng.random() < 0.02:
                self.world.crash(node, "crash inside a refit")
            stage.model.refit(self.world.weights_of(version), released)
            yield
        node.version = version
        if not node.alive:
            self.replace(node, "it could not take its weights")
        elif not released:
            node.driver.open(version)
        self.refits.refitted(task)

    def assert_done(self):
        super().assert_done()
        assert self.trainer.is_done, "a trainer's call never returns"


class KeyedFolder(FakeFolder):
    """As in production, a call takes its key from the weights that its stage has when it is made."""

    def later(self, lane, act, *arguments):
        super().later(lane, self.under_key, self.fake.weights, act, arguments)

    def under_key(self, key, act, arguments):
        self.key = key
        act(*arguments)

    def name(self, batch, index, part):
        return self.key, batch.group, batch.keys[index], part


class TrainedNode(TieredNode):
    folder_class = KeyedFolder
    stored = None  # the version that an update has put in its stores


class TrainedWorld(TieredWorld):
    node_class = TrainedNode
    supervisor_class = TrainedSupervisor
    flag = " --trainer"

    def weights_of(self, version):
        return int(version.removeprefix("v"))

    def stream_dropped(self, stream):
        """A pipeline that closes drops a router whose requests it still has, even if their aborts are on the way."""
        assert stream.node.switchboard._version is not None, "promise 6: a sound stream was dropped"
        self.seen["stream dropped for its version"] += 1
        self.faults += 1
        stream.is_cut = True
        self.at(self.soon(), stream.owner.lose_stream, stream, "dropped")

    def assert_folder_has_what_was_answered(self):
        """An update ends the writes that have not begun."""


simulate = partial(simulate_world, world_class=TrainedWorld)
