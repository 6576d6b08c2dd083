"""Routers, each a production dispatcher, and their streams to the production switchboards."""

import msgspec

from baton.common import messages as m
from baton.common.scheduler.switchboard import TIMEOUTS_OF_SILENCE
from baton.router.backend import OverloadedError
from baton.router.dispatch.dispatcher import Dispatcher
from baton.router.dispatch.records import Pipeline
from baton.router.dispatch.settings import Settings
from tests.simulator.checks import Client
from tests.simulator.scenario import FAULTS_END, TRANSFER_TIMEOUT
from tests.simulator.sharing import check_origins

MOST_ROUTERS = 16
SILENCE = TIMEOUTS_OF_SILENCE * TRANSFER_TIMEOUT


class Stream:
    """Ordered in each direction. Once it is cut, what is sent on it vanishes."""

    def __init__(self, owner, node):
        self.owner, self.node, self.world = owner, node, owner.world
        self.router = owner.number
        self.is_cut = False
        node.connect(self)

    def send(self, report):
        if not self.world.shares_prefixes:
            events = [each for each in report.events if not isinstance(each, m.Prefixes)]
            report = msgspec.structs.replace(report, events=events)
        if report.events and not self.is_cut:
            if self.world.has_unknown_bugs:
                events = [each for each in report.events if not (self.is_ending(each) and self.loses("ending"))]
                report = msgspec.structs.replace(report, events=events)
            self.world.in_order((self, "reports"), self.owner.report, self, report)

    def is_ending(self, event):
        """Whether the pipeline has dropped the request."""
        if isinstance(event, m.Closed):
            return self.node.role == "prefill" or event.cause != "transfer"
        return isinstance(event, m.Failed) or (isinstance(event, m.Generated) and event.finish)

    def loses(self, what):
        """No stream does this. It stands for a bug that nobody has found, from which only a roll call recovers."""
        world = self.world
        if world.now >= FAULTS_END or world.rng.random() >= 0.1:
            return False
        world.seen[f"fault: {what} swallowed"] += 1
        world.faults += 1
        world.at(world.now + 2 + world.rng.random() * 5, self.owner.call_roll)
        return True

    def command(self, commands):
        if not self.is_cut:
            if self.world.has_unknown_bugs:
                starts = m.Open | m.Read | m.Regrant
                commands = [each for each in commands if not (isinstance(each, starts) and self.loses("command"))]
            self.world.in_order((self, "commands"), self.node.obey, self, commands)

    def drop(self):
        if not self.is_cut:
            self.world.stream_dropped(self)

    def cut(self, silently):
        """The pipeline learns of it at once, or from the silence."""
        self.is_cut = True
        if silently:
            self.world.at(self.world.now + SILENCE + 2, self.node.drop_silent)
        else:
            self.world.at(self.world.soon(), self.node.disconnect, self)


class Router:
    def __init__(self, world, number):
        scenario = world.scenario
        self.world, self.number, self.alive = world, number, True
        self.skew = world.rng.choice((0, 0, 5))
        settings = Settings(scenario.max_queued, TRANSFER_TIMEOUT, scenario.local_fallback, number, MOST_ROUTERS)
        self.dispatcher = Dispatcher(settings, colocated=False, policy=world.policy)
        self.records, self.streams = {}, {}  # by node, and by record
        self.clients = {}
        self.revision, self.ticking = -1, False

    @property
    def now(self):
        return self.world.now + self.skew

    def flush(self):
        outputs = self.dispatcher.take_outputs(self.now)
        for prompt, choice, event in outputs.deliveries:
            self.clients[prompt.call_id, prompt.index].receive(prompt, choice, event)
            if isinstance(event, m.Generated):
                assert prompt.version == self.world.call_versions[prompt.call_id], "promise 4: it names another version"
        for trace in outputs.ended:
            check_origins(trace, self.clients[trace.id, 0].request, self.world.seen)
        for record, commands in outputs.commands.items():
            assert record in self.streams, "promise 6: a command for a pipeline with no stream"
            self.note_commands(record, self.streams[record].node, commands)
            self.streams[record].command(commands)
        if self.dispatcher.outages and not (self.dispatcher.idle or self.ticking):
            self.ticking = True
            self.world.at(self.world.now + TRANSFER_TIMEOUT + 1, self.tick)

    def tick(self):
        self.ticking = False

    def call_roll(self):
        if self.alive:
            self.dispatcher.call_roll(self.now)

    # Membership

    def follow(self, membership):
        if not self.alive or membership.revision <= self.revision:
            return
        self.revision, dispatcher = membership.revision, self.dispatcher
        has_peers = membership.routers > 1
        dispatcher.set_peers(has_peers=has_peers, has_turn=not has_peers or membership.trial_router == self.number)
        dispatcher.set_colocated(membership.colocated)
        dispatcher.set_versions(membership.versions, self.now)
        if membership.versions.controls.holds_calls:  # its calls may go on under any version
            for call_id, _ in self.clients:
                self.world.call_versions.pop(call_id, None)
        for node in [node for node in self.records if node not in membership.accepting]:
            record = self.records.pop(node)
            self.streams.pop(record, None)
            dispatcher.pipeline_down(record, self.now, node.failure)
        for node, accepting in membership.accepting.items():
            if node not in self.records:
                most = self.world.scenario.max_backlog
                self.records[node] = Pipeline(node.role, node.layout, most, version=node.version)
                self.open_stream(node)
            self.records[node].accepting = accepting
            self.records[node].version = membership.version_of[node]

    def open_stream(self, node):
        record = self.records[node]
        self.streams[record] = Stream(self, node)
        self.dispatcher.pipeline_up(record)

    def lose_stream(self, stream, failure):
        record = self.records.get(stream.node)
        if self.alive and self.streams.get(record) is stream:
            del self.streams[record]
            self.dispatcher.stream_down(record, self.now, failure)
            self.world.at(self.world.now + self.world.rng.random() * 2, self.reopen_stream, stream.node)

    def reopen_stream(self, node):
        if self.alive and node.alive and node in self.records:
            self.world.seen["recovery: stream opened again"] += 1
            self.open_stream(node)

    def report(self, stream, report):
        record = self.records.get(stream.node)
        if self.alive and self.streams.get(record) is stream:
            shrunk = sum(getattr(event, "shrunk", 0) for event in report.events)
            self.world.seen["recovery: step retried smaller"] += shrunk
            self.dispatcher.report(record, report, self.now)

    def die(self, silently):
        """Its clients' connections end with it."""
        self.alive = False
        for stream in self.streams.values():
            stream.cut(silently)
        for client in self.clients.values():
            self.world.seen["ended: with its router"] += not all(client.ended)
            client.ended = [True] * len(client.ended)

    # Clients

    def submit(self, name, request):
        world, prompts = self.world, request.as_prompts(name)
        try:
            self.dispatcher.submit(prompts, self.now)
        except OverloadedError:
            world.seen["ended: 429"] += 1
            return
        self.clients |= {(name, prompt.index): Client(request, prompt.tokens, world) for prompt in prompts}
        if request.abort_at is not None:
            world.at(request.abort_at, self.abort, name, world.rng.choice((None, *range(request.n))))

    def abort(self, name, choice):
        self.world.seen["fault: abort"] += 1
        self.dispatcher.abort(name, None, choice, self.now)
        client = self.clients[name, 0]
        client.ended = [ended or choice in (None, index) for index, ended in enumerate(client.ended)]

    def flush_caches(self):
        self.dispatcher.flushes.flush(self.now)

    # Checks

    def note_commands(self, record, node, commands):
        world, seen = self.world, self.world.seen
        for command in commands:
            if isinstance(command, m.Open | m.Read) and (request := record.requests.get(command.request)):
                # A pipeline that has been refitted runs a request only if that names the version that it has.
                runs_on = node.version if node.switchboard._version is None else command.version
                version = world.call_versions.setdefault(request.prompt.call_id, runs_on)
                assert version == runs_on, "promise 4: a call mixes versions"
                seen["call kept on an old version"] += version != self.dispatcher.fleet.versions.serving
            if isinstance(command, m.Open):
                seen["recovery: stream continued"] += len(command.tokens) > command.prompt_length
            seen["resume point kept for another request"] += isinstance(command, m.Keep)
            if isinstance(command, m.Read) and command.cached_only:
                seen[f"fetch from {node.role}"] += 1
                continue
            seen["recovery: prompt resumed"] += isinstance(command, m.Read) and command.attempt > 1 <= command.start
            seen["recovery: read by decode"] += getattr(command, "local", False) and not self.dispatcher.fleet.colocated
            seen["recovery: retried alone"] += isinstance(command, m.Open | m.Regrant) and command.isolated

    def assert_drained(self):
        dispatcher = self.dispatcher
        assert all(all(client.ended) for client in self.clients.values()), "promise 5: a request never ends"
        assert dispatcher.idle and not (dispatcher.queue.queued or dispatcher.queue.running), "a router has requests"
        assert not any(each.requests or each.tokens for each in dispatcher.backlog().values()), "a backlog is left over"
        self.world.seen["recovery: found missing"] += int(dispatcher.totals.sum("missing_requests"))
        for node, record in self.records.items():
            assert not (record.load or record.backlog or record.requests), "a router counts something"
            record.status = node.scheduler.status()
        assert dispatcher.totals.sum("chunks_issued") == dispatcher.totals.sum("chunks_released"), "a chunk stays open"
