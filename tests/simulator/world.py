"""A whole cluster in one thread. The reconciler, dispatchers, drivers, schedulers and stages are the production ones.

Only the model, the clock, the links and the hosts are the simulator's. A seed decides everything.
"""

import heapq
import itertools
import random
from collections import Counter, deque
from functools import partial

from baton.common import messages as m
from baton.common.scheduler.driver import Driver
from baton.common.scheduler.links import HEARTBEAT
from baton.common.stage.stage import Stage, StageLostError
from baton.decode.scheduler import DecodeScheduler
from baton.prefill.scheduler import PrefillScheduler
from tests.simulator import model
from tests.simulator.checks import PipelineChecks
from tests.simulator.isolation import IsolationChecks
from tests.simulator.network import Network
from tests.simulator.routers import SILENCE
from tests.simulator.scenario import FAULTS_END, TRANSFER_TIMEOUT, Scenario, make_layout
from tests.simulator.sharing import check_index, choose_policy, share_prefixes
from tests.simulator.supervisor import Supervisor

SCHEDULERS = {"prefill": PrefillScheduler, "decode": DecodeScheduler}
RECOVERIES = ("preemptions", "transfer_timeouts", "pieces_dropped", "pieces_corrupt", "fetches_committed")
RECOVERIES += ("admitted_on_donated_blocks", "resume_points_committed")
RECOVERIES += ("prefix_waits", "prefix_waits_cut_short", "exported_tokens")
MAX_EVENTS = 100_000


class CheckedScheduler:
    """What a node's driver takes for its scheduler: that, with the checks looking on."""

    def __init__(self, node):
        scheduler = node.scheduler
        self.command, self.take_events = node.command, node.take_events
        self.limits, self.status, self.audit = scheduler.limits, scheduler.status, scheduler.audit
        self.next_step, self.take_mail = scheduler.next_step, scheduler.take_mail
        self.holdings, self._scheduler = scheduler.holdings, scheduler

    @property
    def is_at_rest(self):
        return self._scheduler.is_at_rest


class Node:
    """One epoch of a pipeline."""

    def __init__(self, world, role, name, epoch, version):
        scenario = world.scenario
        self.world, self.role, self.name, self.version = world, role, name, version
        self.alive, self.frozen, self.failure = True, False, None
        self.layout = layout = make_layout(world.rng, name, epoch, scenario.stages[role], scenario.tp[role])
        self.scheduler = SCHEDULERS[role](layout, scenario.limits[role])
        self.checks = PipelineChecks(self.scheduler, role)
        self.isolation = IsolationChecks(self)
        self.driver = Driver(CheckedScheduler(self), take_step=self.take_step, send_mail=self.send_mail)
        self.switchboard, self.streams = self.driver.routers, []
        self.relays = [deque() for _ in layout.shards]
        self.stages, self.ticking, self.lost_a_step = [], False, False
        groups = [{} for _ in range(scenario.stages[role])]
        for index, shard in enumerate(layout.shards):
            stage, rank = divmod(index, layout.tp)
            drafter = scenario.drafter if role == "decode" else None
            fake = model.FakeModel(shard, rank, scenario.limits[role].paging, groups[stage], world, drafter)
            fake.weights = world.weights_of(version)
            post, close_link = partial(self.post, index), partial(world.network.close_link, self, index)
            self.stages.append(Stage(layout, index, fake, post, close_link, lambda: world.now, self.open_stores(fake)))
            world.network.addresses[shard.name] = self, index

    def open_stores(self, fake):
        return {}

    def post(self, sender, to, message, payload):
        if isinstance(message, m.Piece):
            self.world.network.carry(self, sender, to, message, payload)
        elif self.alive:
            index = self.layout.shards.index(to)
            if index != sender and isinstance(message, m.Relay | m.StepDone) and self.world.strikes("lost_step"):
                self.lost_a_step = True
                self.world.network.isolate(self.name)
                # The watchdog notices only once the pipeline has come to rest.
                self.world.at(self.world.now + FAULTS_END, self.world.supervisor.replace, self, "stalled")
                return
            self.world.in_order((self, sender, index), self.receive, index, message, payload)

    def receive(self, index, message, payload):
        if not self.alive:
            return
        if not isinstance(message, m.Relay):
            if isinstance(message, m.StepDone):
                self.checks.reply(message)
            self.hear(message)
            self.turn()
            return
        self.relays[index].append((message, payload))
        first = index - index % self.layout.tp
        ranks = range(first, first + self.layout.tp)
        if all(self.relays[rank] for rank in ranks):
            try:
                for stage, relays in ((self.stages[rank], self.relays[rank]) for rank in reversed(ranks)):
                    stage.run(*relays.popleft())
                    if stage.model.launches_ahead and stage.model.speculator:  # which drafts by what is in flight
                        self.world.in_order((self, "device"), self.settle, stage)
                    elif stage.unsettled:
                        stage.settle()
            except (model.KilledError, StageLostError):
                self.world.crash(self, "crash inside a step")

    def settle(self, stage):
        if self.alive:
            stage.settle()

    def hear(self, message):
        self.scheduler.message(message, self.world.now)

    def connect(self, stream):
        self.streams.append(stream)
        self.world.in_order((stream, "commands"), self.take_stream, stream)

    def take_stream(self, stream):
        if self.alive and not stream.is_cut:
            self.switchboard.connect(stream, self.world.now)
            self.turn()

    def obey(self, stream, commands):
        if self.alive:
            self.switchboard.commands(stream, commands, self.world.now)
            self.turn()

    def command(self, command):
        self.checks.command(command)
        self.isolation.command(command)
        self.scheduler.command(command)

    def disconnect(self, stream):
        if self.alive:
            self.switchboard.disconnect(stream)
            self.turn()

    def drop_silent(self):
        if self.alive:
            for stream in self.streams:
                if not stream.is_cut:
                    self.switchboard.commands(stream, [], self.world.now)  # stands for the probes of its router
            self.driver.tick(self.world.now)
            self.turn()

    def end(self, failure):
        self.alive, self.failure = False, failure
        accepted = self.scheduler.counters["accepted_draft_tokens"]
        assert not (accepted and self.world.scenario.drafter == "wrong"), "a wrong draft was counted as accepted"
        self.world.seen["draft: accepted"] += accepted
        for name in RECOVERIES:
            self.world.seen[f"recovery: {name.replace('_', ' ')}"] += self.scheduler.counters[name]

    def turn(self):
        world = self.world
        self.driver.turn(world.now)
        has_deadlines = self.scheduler.followers or not self.scheduler.flow.idle
        if self.alive and has_deadlines and not self.ticking:
            self.ticking = True
            world.at(world.now + TRANSFER_TIMEOUT * HEARTBEAT, self.tick)

    def take_step(self, step):
        self.checks.step(step)
        self.isolation.step(step)
        self.world.note_step(step, self.role)
        self.note_lookahead(step)
        for rank in range(self.layout.tp):
            self.world.in_order((self, "scheduler", rank), self.receive, rank, m.Relay(step), None)
        return True

    def note_lookahead(self, step):
        """Counts the works that leave for the stages before the scheduler has acted on the one before."""
        for work in step.works:
            sequence = self.scheduler._sequences.get(work.request)
            assert sequence, "promise 2: a step runs a request that has ended"
            if work.sample and work.start > max(sequence.done, sequence.prompt_end):
                sampling = sequence.opened.sampling
                cases = {"a penalty": sampling.presence_penalty, "a grammar": sampling.grammar, "a draft": work.drafted}
                cases |= {"ranks": self.layout.tp > 1, "stages": self.layout.stages > 1}
                self.world.seen.update(f"ahead: with {name}" for name, applies in cases.items() if applies)

    def send_mail(self, to, message):
        self.world.network.carry(self, 0, to, message, None)

    def take_events(self):
        """This ends a turn, so the scheduler has issued all that it will until it hears more."""
        self.checks.books()
        events = self.scheduler.take_events()
        if self.lost_a_step and any(isinstance(event, m.Broken) for event in events):
            self.world.crash(self, "lost reply noticed")
            return []
        self.checks.events(events)
        self.isolation.events(events)
        self.isolation.at_rest()
        return events

    def tick(self):
        self.ticking = False
        if self.alive:
            self.turn()

    def assert_drained(self):
        assert not self.scheduler.pool.counts().held, "promise 2: blocks are held by nobody"
        flow, limits = self.scheduler.flow, self.scheduler.limits
        assert (flow.links._free, flow.lender._free) == (limits.sending_bytes, limits.staging_bytes), "a loan is lost"
        assert not flow.lender._staged, "a piece is left over"
        assert not any(stage.model.tables for stage in self.stages), "a block table is left over"
        assert not any(stage.staged or stage.model.streams for stage in self.stages), "a stage still keeps something"
        assert not any(stage._spoiled for stage in self.stages), "a stage still remembers a failure"
        assert not self.switchboard._owners, "promise 2: a request outlives its router"


class World:
    now = 0.0
    has_unknown_bugs = False
    node_class = Node
    supervisor_class = Supervisor
    flag = ""  # by which the command line chooses it

    def __init__(self, seed, retentions=None):
        self.rng = rng = random.Random(seed)
        self.scenario = scenario = Scenario(rng, retentions)
        if seed >= 200 and seed % 10 in (3, 9):  # none of the seeds that tests of other things name
            scenario.look_ahead()
        self.shares_prefixes = share_prefixes(scenario, seed)
        self.policy = choose_policy(self.shares_prefixes, seed)
        self.faults = 0
        self.poisoned = any(max(request.prompts[0]) >= model.VOCABULARY for request in scenario.requests)
        self.seen, self.cut_versions = Counter(), set()
        self.network, self.call_versions = Network(self), {}
        self._queue, self.order, self._last = [], itertools.count(), {}
        self._pace = rng.choice((0.1, 0.5, 1.0))
        self.populate(seed)

    def populate(self, seed):
        scenario = self.scenario
        self.supervisor = self.supervisor_class(self, self.node_class)
        for number, request in enumerate(scenario.requests):
            self.at(request.at, self.submit, str(number), request)
        for times, act in (
            (scenario.crashes, self.crash_any),
            (scenario.flushes, self.flush_caches),
            (scenario.retirements, self.supervisor.scale_or_retire),
            (scenario.router_deaths, self.kill_router),
            (scenario.stream_breaks, self.break_stream),
            (scenario.supervisor_deaths, self.kill_supervisor),
            (scenario.rollouts, self.supervisor.roll_out),
        ):
            for time in times:
                self.at(time, act)
        self._plan_roll_calls(random.Random(f"roll call {seed}"))

    def _plan_roll_calls(self, rng):
        """At any moment, so that they race with everything else. Only a swallowed message may make one find a loss."""
        if rng.random() > 0.75:
            self.has_unknown_bugs = rng.random() < 0.5
            for _ in range(8):
                self.at(rng.uniform(0, FAULTS_END / 2), lambda: self.any_router().call_roll())

    def run(self):
        supervisor = self.supervisor
        self._run_to_rest()
        swallowed = self.seen["fault: command swallowed"] + self.seen["fault: ending swallowed"]
        if swallowed:
            self._call_the_next_roll()
        for part in (*supervisor.routers, *supervisor.nodes):
            part.assert_drained()
        supervisor.assert_done()
        if self.shares_prefixes:
            self.check_indexes()
        assert self.seen["recovery: found missing"] <= swallowed, "promise 6: a roll call retried a sound request"
        for node in supervisor.nodes:
            node.end(None)
        return self.seen

    def _run_to_rest(self):
        supervisor = self.supervisor
        for _ in range(MAX_EVENTS):
            if not self._queue:
                break
            self.now, _, act, arguments = heapq.heappop(self._queue)
            act(*arguments)
            self.seen["events"] += 1
            if isinstance(getattr(act, "__self__", None), (Node, Network)):
                continue  # no router has heard anything
            for router in supervisor.routers:
                router.flush()
            supervisor.hear_routers()
        assert not self._queue, "the cluster never comes to rest"

    def _call_the_next_roll(self):
        """As a real router does while it has requests. A retry may have overtaken the call after a loss."""
        for router in self.supervisor.routers:
            if not router.dispatcher.idle:
                self.seen["roll called again"] += 1
                self.at(self.now, router.call_roll)
        self._run_to_rest()

    def check_indexes(self):
        """After the news that a tick would bring."""
        for node in self.supervisor.nodes:
            node.switchboard.report([], node.scheduler.status, to_all=True)
        while self._queue:
            self.now, _, act, arguments = heapq.heappop(self._queue)
            act(*arguments)
        for router in self.supervisor.routers:
            for record, stream in router.streams.items():
                check_index(router, stream.node, record)

    def weights_of(self, version):
        """Of the fake model. Without a trainer, all versions have the same."""
        return 0

    def stream_dropped(self, stream):
        raise AssertionError("promise 6: a sound stream was dropped")

    def any_router(self):
        return self.rng.choice(self.supervisor.routers)

    def submit(self, name, request):
        self.any_router().submit(name, request)

    def flush_caches(self):
        self.any_router().flush_caches()

    # Time and links

    def at(self, time, act, *arguments):
        heapq.heappush(self._queue, (time, next(self.order), act, arguments))

    def soon(self):
        return self.now + self.rng.random() * self._pace

    def later(self, act):
        self.at(self.now + self.rng.random() * 5, act)

    def in_order(self, link, act, *arguments):
        time = self._last[link] = max(self.soon(), self._last.get(link, 0.0))
        self.at(time, act, *arguments)

    # Faults

    def strikes(self, fault, times_likelier=1):
        rate = self.scenario.rates.get(fault, 0) * times_likelier
        if not rate or self.now >= FAULTS_END or self.rng.random() >= rate:
            return False
        self.seen[f"fault: {fault.replace('_', ' ')}"] += 1
        self.faults += {"repeated": 0, "cut_link": self.cost_of_a_cut()}.get(fault, 1)
        return True

    def cost_of_a_cut(self):
        """It may end a request only if the request has no other way."""
        scenario = self.scenario
        may_lose_a_decode = scenario.retirements or scenario.rollouts  # a call stays on its version's pipelines
        has_another_way = scenario.local_fallback or (scenario.replicas["decode"] > 1 and not may_lose_a_decode)
        return 1 if has_another_way else 2

    def mask_is_late(self):
        late = self.rng.random() < 0.3
        self.seen["recovery: late mask"] += late
        return late

    def maybe_raise(self, times_likelier=1):
        if self.strikes("step_failure", times_likelier):
            raise self.rng.choice((MemoryError, model.StepError))

    def before_forward(self, fake, works):
        tokens = [token for work in works for token in work.tokens]
        if model.KILLING_TOKEN in tokens:
            raise model.KilledError
        if model.RAISING_TOKEN in tokens:
            raise self.rng.choice((MemoryError, model.StepError))
        if any(work.replays for work in works) and self.strikes("step_failure", 15):  # no piece tells of this one
            raise model.StepError
        if len(tokens) > (self.scenario.largest_step or len(tokens)):
            self.seen["fault: step that always fails"] += 1
            raise MemoryError

    def crash_any(self):
        if alive := [node for node in self.supervisor.nodes if node.alive]:
            self.faults += 1
            self.crash(self.rng.choice(alive), "crash")

    def crash(self, node, kind):
        """Routers learn of it later, and may or may not get the reports that were on their way."""
        self.seen[f"fault: {kind}, {node.role}"] += 1
        node.alive = False
        self.at(self.now + self.rng.choice((0, 0.5, 10)), self.supervisor.replace, node, "lost")
        if self.rng.random() < 0.5:  # its first stage died, so the routers need no supervisor to tell them
            for stream in node.streams:
                self.at(self.soon(), stream.owner.lose_stream, stream, "lost")

    def freeze(self, node):
        """Nothing that is sent to it leaves the sender. Its peers' timeouts and the watchdog then race."""
        node.alive, node.frozen = False, True
        self.network.isolate(node.name)
        self.at(self.now + self.rng.choice((0.75, 1.5)) * TRANSFER_TIMEOUT, self.supervisor.replace, node, "frozen")

    def kill_router(self):
        """This counts as no fault of the other routers' requests, so none of them may fail for it."""
        router, silently = self.any_router(), self.rng.random() < 0.3
        self.seen["fault: router lost in silence" if silently else "fault: router killed"] += 1
        router.die(silently)
        self.supervisor.routers.remove(router)
        self.supervisor.add_router()

    def break_stream(self):
        """Either end may be the first to notice."""
        router, silently = self.any_router(), self.rng.random() < 0.3
        if streams := [stream for stream in router.streams.values() if not stream.is_cut]:
            self.seen["fault: stream broken"] += 1
            self.faults += 1
            stream = self.rng.choice(streams)
            stream.cut(silently)
            noticed = SILENCE + self.rng.choice((0, 5)) if silently else self.rng.random()
            self.at(self.now + noticed, router.lose_stream, stream, "broken")

    def kill_supervisor(self):
        self.seen["fault: supervisor killed"] += 1
        self.supervisor.kill()

    def note_step(self, step, role):
        self.seen["snapshot copied with its work" if step.works else "block copied"] += len(step.copies)
        self.seen["tokens replayed"] += sum(work.replays for work in step.works)
        self.seen["resume point fetched"] += role == "decode" and sum(send.is_point for send in step.sends)
        self.seen["recovery: link closed"] += len(step.closed_links)
        self.seen[f"draft: {self.scenario.drafter}"] += sum(work.drafted for work in step.works)
        self.seen["row planned ahead"] += sum(work.tokens == [m.FEED] for work in step.works)


def simulate(seed, retentions=None, world_class=World):
    """Run one seed, and return how often each fault and recovery path fired."""
    model.forget_digests()
    try:
        return world_class(seed, retentions).run()
    except Exception as error:
        error.add_note(f"Replay with: python -m tests.simulator --first {seed} --seeds 1{world_class.flag}")
        raise
