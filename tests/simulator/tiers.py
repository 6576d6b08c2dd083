"""The same cluster with host memory and a folder behind its pools, and with traffic that comes back for its prefixes.

The stores are fakes. They lose and damage entries, fail, and answer late or never.
"""

import random
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from baton.common import messages as m
from baton.common.scheduler.keys import digest_salt, extend_keys
from baton.common.scheduler.limits import TierLimits
from tests.simulator import model
from tests.simulator.scenario import FAULTS_END, Request
from tests.simulator.world import Node, World
from tests.simulator.world import simulate as simulate_world

TIMEOUT = 10.0
LONGEST_WAIT = 30 * TIMEOUT  # a load that keeps moving may take several
RATES = {"tier_lost": 0.05, "tier_corrupt": 0.08, "tier_full": 0.1, "tier_slow": 0.15, "tier_hung": 0.03}
COUNTED = ("loaded_tokens", "bad_reads", "failed_writes", "timeouts", "dropped_blocks")


class Kept(NamedTuple):
    """One layer and head of one block."""

    values: tuple
    written: float
    flushed_at: float  # as its writer knew it


class FakeStore:
    """It keeps whatever it is given, in `kept`, under the name that its subclass chooses."""

    def __init__(self, node, fake, limits, kept):
        self.node, self.world, self.fake, self.limits, self.kept = node, node.world, fake, limits, kept
        self.flushed_at = 0.0
        self.busy_until, self.writing = {}, 0

    def later(self, lane, act, *arguments):
        world, seconds = self.world, self.world.rng.random() * 0.02
        if world.tier_strikes("tier_slow"):
            seconds = world.rng.choice((0.3, 0.9, 3)) * TIMEOUT
        if world.tier_strikes("tier_hung"):
            seconds = float("inf")
        when = self.busy_until[lane] = max(world.now, self.busy_until.get(lane, 0.0)) + seconds
        if when < float("inf"):
            world.at(when, self.answer, act, arguments)

    def answer(self, act, arguments):
        if self.node.alive:
            act(*arguments)

    def flush(self, at):
        self.flushed_at = at

    def find(self, entries, done):
        self.later("reads", lambda: done([self.row(m.Batch(group, [key]), 0) is not None for group, key in entries]))

    def read(self, batch, done):
        self.later("reads", self.deliver, batch, done)

    def deliver(self, batch, done):
        rows = []
        for index in range(len(batch.keys)):
            if self.world.tier_strikes("tier_corrupt"):  # which its checksum shows
                self.kept.pop(self.name(batch, index, self.fake.parts(batch.group)[-1]), None)
            if (row := self.row(batch, index)) is None:
                break
            self.node.note_read(batch, min(each.written for each in row))
            rows.append([each.values for each in row])
        done(rows or None)

    def row(self, batch, index):
        row = [self.kept.get(self.name(batch, index, part)) for part in self.fake.parts(batch.group)]
        return row if all(each and each.flushed_at >= self.flushed_at for each in row) else None

    def write(self, batch, rows, done):
        nbytes = len(batch.keys) * self.fake.paging.block_bytes(batch.group)
        self.writing += nbytes
        assert self.writing <= self.limits.write_bytes, "promise 6: a tier's writes hold more than the plan"
        self.later(self.lane_of_writes, self.keep, batch, rows(), nbytes, self.world.now, self.flushed_at, done)

    def keep(self, batch, rows, nbytes, written, flushed_at, done):
        self.writing -= nbytes
        has_room = not self.world.tier_strikes("tier_full")
        for index, row in enumerate(rows if has_room else rows[:-1]):
            for part, values in zip(self.fake.parts(batch.group), row, strict=True):
                if not self.world.tier_strikes("tier_lost"):
                    self.put(batch, index, part, Kept(values, written, flushed_at))
        done(has_room)

    def put(self, batch, index, part, kept):
        self.kept[self.name(batch, index, part)] = kept


class FakeFolder(FakeStore):
    """All pipelines of a version share it, whatever their layouts."""

    lane_of_writes = "writes"

    def name(self, batch, index, part):
        return self.node.version, batch.group, batch.keys[index], part


class FakeHost(FakeStore):
    """A block is there only while nothing else has been written to any of its pages."""

    lane_of_writes = "reads"

    def name(self, batch, index, part):
        each = len(batch.slots) // len(batch.keys)
        return frozenset(batch.slots[index * each : (index + 1) * each]), batch.group, batch.keys[index], part

    def put(self, batch, index, part, kept):
        name = self.name(batch, index, part)
        assert max(name[0]) < self.limits.pages, "promise 6: the host tier holds more than the plan"
        for other in [each for each in self.kept if each[0] & name[0] and each[:3] != name[:3]]:
            del self.kept[other]
        self.kept[name] = kept


class TieredNode(Node):
    folder_class = FakeFolder

    def __init__(self, world, role, name, epoch, version):
        self.forgets_before = 0.0  # the latest flush that it must honour
        self.loads, self.restores, self.oldest = {}, {}, {}
        self.watching, self.waiting_since = False, {}
        super().__init__(world, role, name, epoch, version)

    def open_stores(self, fake):
        kinds = {"host": (FakeHost, {}), "folder": (self.folder_class, self.world.folder)}
        tiers = self.scheduler.limits.tiers
        return {each.name: kinds[each.name][0](self, fake, each, kinds[each.name][1]) for each in tiers}

    def command(self, command):
        """A flush holds for every request that comes through the same router afterwards, wherever it goes."""
        if isinstance(command, m.Flush):
            self.forgets_before = max(self.forgets_before, self.world.flush_times.get(command.at, 0.0))
        elif isinstance(command, m.Open | m.Read):
            router = self.switchboard._owners[command.request].stream.owner
            flushed = self.world.flushed_before.get((router, command.call.number), 0.0)
            self.forgets_before = max(self.forgets_before, flushed)
        super().command(command)

    def take_step(self, step):
        if work := step.tier_work:
            pool = self.scheduler.pool
            cached, held = set(pool.pages(list(pool._key_of))), set(pool.pages(list(pool._holders)))
            for restore in work.restores:
                assert set(restore.pages) <= held - cached, "promise 4: a load writes to a block that is not its own"
            self.restores[step.number] = [(each, self.loads.pop(each.number)) for each in work.restores]
            if work.loads:
                self.world.note_load()
            self.loads |= {load.number: load for load in work.loads}
            for tier in self.scheduler.limits.tiers:
                batches = [load.batch for load in self.loads.values() if load.tier == tier.name]
                nbytes = sum(len(each.keys) * self.scheduler.limits.paging.block_bytes(each.group) for each in batches)
                assert nbytes <= tier.read_bytes, "promise 6: a tier's reads hold more than the plan"
        return super().take_step(step)

    def turn(self):
        super().turn()
        if self.alive and self.scheduler.tiers.keeps_waiting and not self.watching:
            self.watching = True
            self.world.at(self.world.now + TIMEOUT / 4, self.watch)

    def watch(self):
        self.watching = False
        if self.alive:
            loader, now = self.scheduler.tiers.loader, self.world.now
            waiting = filter(loader.is_waiting, self.scheduler._sequences.values())
            self.waiting_since = {each: self.waiting_since.get(each, now) for each in waiting}
            longest = now - min(self.waiting_since.values(), default=now)
            assert longest < LONGEST_WAIT or self.lost_a_step, "promise 6: it waits for a tier without end"
            self.turn()

    def note_read(self, batch, written):
        self.oldest[id(batch)] = batch, min(written, self.oldest.get(id(batch), (None, written))[1])

    def hear(self, message):
        super().hear(message)
        if isinstance(message, m.StepDone) and message.number not in self.scheduler._inflight:
            for restore, load in self.restores.pop(message.number, ()):
                block = self.scheduler.pool.find(load.batch.group, load.batch.keys[0])
                if restore.pages and block == restore.pages[0] and id(load.batch) in self.oldest:
                    written = self.oldest[id(load.batch)][1]
                    assert written >= self.forgets_before, "promise 4: a block from before a flush is used"

    def end(self, failure):
        super().end(failure)
        for tier in self.scheduler.limits.tiers:
            for what in COUNTED:
                counted = self.scheduler.counters[f"tier_{tier.name}_{what}"]
                self.world.seen[f"{tier.name}: {what.replace('_', ' ')}"] += counted

    def assert_drained(self):
        super().assert_drained()
        if not self.world.seen["fault: tier hung"]:
            assert not any(stage.tiers.staged for stage in self.stages), "a stage still keeps a tier's blocks"
            assert not self.scheduler.has_unwritten, "the writes never end"


class TieredWorld(World):
    node_class = TieredNode
    flag = " --tiers"

    def populate(self, seed):
        rng, scenario = random.Random(f"tiers {seed}"), self.scenario
        self.folder, self.flushed_before, self.last_flush, self.flush_times = {}, {}, {}, {}
        self.tier_rates = {fault: rate for fault, rate in RATES.items() if rng.random() < 0.2}
        if rng.random() < 0.4:  # or few requests would get far enough to come back
            scenario.rates, scenario.largest_step = {}, None
        longest = max(max(map(len, each.prompts)) + each.sampling.max_tokens - 1 for each in scenario.requests)
        self.mid_load = rng.choice((None, None, None, self.flush_caches, self.flush_and_crash, self.abort_any))
        names = rng.choice((["host"], ["folder"], ["host", "folder"]))
        for role, limits in scenario.limits.items():
            own = [name for name in names if role == "decode" or rng.random() < 0.7]
            tiers = tuple(_tier_limits(rng, name, limits) for name in own)
            pages = limits.paging.pages_for(longest) if rng.random() < 0.5 else limits.pages  # so that it evicts
            scenario.limits[role] = replace(limits, pages=pages, tiers=tiers, prefix_cache=True)
        for _ in range(rng.randint(2, 5)):
            earlier = rng.choice([each for each in scenario.requests if len(each.prompts) == 1])
            (prompt,) = earlier.prompts
            if max(prompt) < model.VOCABULARY:
                kept = rng.choice((len(prompt), len(prompt), rng.randint(1, len(prompt))))
                prompt = prompt[:kept] + [rng.randrange(model.VOCABULARY) for _ in prompt[kept:]]
                at = earlier.at + rng.choice((5, 20, 20, FAULTS_END)) + rng.random()
                abort_at = at + rng.random() * 4 if rng.random() < 0.15 else None
                for _ in range(rng.choice((1, 1, 2))):
                    scenario.requests.append(Request(at, [prompt], earlier.sampling, earlier.n, False, abort_at))
        if rng.random() < 0.3:
            scenario.flushes.append(rng.choice(scenario.requests).at + rng.uniform(-1, 4) + 1)
        scenario.crashes += [rng.uniform(0, FAULTS_END) for _ in range(rng.random() < 0.3)]
        if seed % 8 == 6:
            self.calm_down()
        super().populate(seed)

    def calm_down(self):
        """Only then must the folder end up with every prompt."""
        scenario = self.scenario
        scenario.rates, self.tier_rates, self.mid_load = {}, {}, None
        scenario.crashes = scenario.flushes = scenario.retirements = scenario.rollouts = scenario.stream_breaks = []

    def tier_strikes(self, fault):
        """No request may fail for it, so it counts as no fault of theirs."""
        strikes = self.rng.random() < self.tier_rates.get(fault, 0)
        self.seen[f"fault: {fault.replace('_', ' ')}"] += strikes
        return strikes

    def flush_caches(self):
        router = self.any_router()
        self.last_flush[router] = self.now
        router.flush_caches()
        self.flush_times[router.dispatcher.flushes._latest] = self.now  # the router has a clock of its own

    def flush_and_crash(self):
        self.flush_caches()
        self.crash_any()

    def abort_any(self):
        router = self.any_router()
        if calls := list(router.dispatcher._lifecycle.calls):
            router.abort(calls[-1], None)

    def note_load(self):
        """Some faults matter most at this moment."""
        if self.mid_load:
            self.at(self.soon(), self.mid_load)
            self.mid_load = None

    def submit(self, name, request):
        router = self.any_router()
        router.submit(name, request)
        for each in router.dispatcher._lifecycle.calls.get(name, {}).values():
            self.flushed_before[router, each.call.number] = self.last_flush.get(router, 0.0)

    def run(self):
        seen = super().run()
        is_calm = not (self.tier_rates or self.faults or self.poisoned or self.last_flush or self.scenario.rollouts)
        has_folder = any(tier.name == "folder" for tier in self.scenario.limits["decode"].tiers)
        if is_calm and has_folder and not (seen["folder: dropped blocks"] or self.scenario.retirements):
            self.assert_folder_has_what_was_answered()
        return seen

    def assert_folder_has_what_was_answered(self):
        limits = self.scenario.limits["decode"]
        if not limits.paging.keeps_every_token or limits.short_context:
            return
        kept = {key for _, group, key, _ in self.folder if group == 0}
        for client in [each for router in self.supervisor.routers for each in router.clients.values()]:
            if len(client.histories[0]) > len(client.prompt):
                keys, page = [], limits.paging.page_size
                salt = digest_salt(client.request.cache_salt)
                extend_keys(keys, client.prompt, page, (len(client.prompt) - 1) // page, salt, limits.key_overlap)
                assert kept >= set(keys), "a prompt that was answered is not in the folder"
                self.seen["folder: has an answered prompt"] += bool(keys)


def _tier_limits(rng, name, limits):
    batch = limits.paging.batch_bytes(limits.chunk_tokens)
    pages = max(3, round(rng.choice((0.5, 1, 3, 8)) * limits.pages)) if name == "host" else 0
    return TierLimits(name, rng.choice((1, 4)) * batch, rng.choice((1, 4)) * batch, pages, TIMEOUT)


simulate = partial(simulate_world, world_class=TieredWorld)
