"""What stands for Ray and gRPC when the asyncio code runs against the simulator's pipelines."""

import asyncio
from types import MappingProxyType
from types import SimpleNamespace as Fake
from typing import NamedTuple

from baton.common import messages as m
from baton.common.errors import UserError
from tests.simulator.scenario import FAULTS_END
from tests.simulator.world import Node


class StallingNode(Node):
    """When a later stage dies, no step returns, but the first stage answers routers until it is killed."""

    stages_run = True

    def receive(self, index, message, payload):
        if self.stages_run:
            super().receive(index, message, payload)


class Group:
    """An `ActorGroup` whose processes are one node of the simulator."""

    hosts = instruction_sets = ()

    def __init__(self, world, role, assignments, bundle, mode, version, *_):
        self.world, self.role, self.pipeline, self.version = world, role, assignments[0].pipeline, version
        self.has_room = False
        self.node, self.killed = None, False
        self.lost = asyncio.Event()
        world.groups.append(self)

    async def find_room(self, seconds):
        world, deadline = self.world, self.world.now + seconds
        await world.pause()
        while sum(each.has_room and not each.killed for each in world.groups) >= world.room:
            world.seen["no room"] += 1
            if world.now >= deadline:
                return False
            await asyncio.sleep(1)
        self.has_room = True
        return True

    async def shortage(self):
        return "a host"

    async def spawn(self, *_):
        await self.world.pause()

    async def start(self, plan, cores, stores, epoch):
        world = self.world
        await world.pause()
        if world.has_started and world.now < FAULTS_END and world.rng.random() < 0.1:
            world.seen["fault: load failed"] += 1
            raise UserError("Its load failed.")
        self.node = StallingNode(world, self.role, self.pipeline, epoch, self.version)
        address = str(world.groups.index(self))
        return self.node.layout, [], address

    async def watch(self, timeout):
        await self.lost.wait()
        for stream in self.world.streams:
            if stream.group is self:
                self.world.spawn(stream.chatter())
        return "a stage died"

    def kill(self):
        self.killed = True
        if self.node:
            self.node.alive = False
            for stream in self.node.streams:
                stream.cut(silently=False)


class Checkpoint(NamedTuple):
    version: str
    config: None = None

    def fingerprint(self, options):
        return self.version


class Shares:
    """Every pipeline fits."""

    plans = MappingProxyType({})

    def keep_only(self, versions):
        pass

    def plan(self, *_):
        return Fake(pages=1000, tokens=1000, shards=())

    def cores(self, *_):
        return []


class PipelineEnd:
    """A `ControlStream`."""

    def __init__(self, stream):
        self.router, self.send, self.cut = stream.router, stream.carry_report, stream.cut
        self.is_cut = False

    def drop(self):
        self.cut(silently=False)


class Stream:
    """A `ControlClient`, with the gRPC stream behind it."""

    def __init__(self, world, address, credentials, router):
        self.world, self.router = world, router
        self.group = world.groups[int(address)]
        self.is_cut = self.is_closed = self._has_ended = False
        self._reports = asyncio.Queue()
        self.node = self.group.node
        self.pipeline_end = PipelineEnd(self)
        world.streams.append(self)
        self.node.connect(self.pipeline_end)
        if self.group.killed:
            self.cut(silently=False)

    def carry_report(self, report):
        if not self.is_cut:
            self.world.in_order((self, "reports"), self._reports.put_nowait, report)

    async def chatter(self):
        """As from a pipeline that is polled hard: reports keep arriving while routers hear that it is lost."""
        for _ in range(20):
            if not self.is_cut:
                self._reports.put_nowait(m.Report([], self.node.scheduler.status()))
            await asyncio.sleep(0)

    def cut(self, silently):
        """Reports that are on their way still arrive."""
        self.is_cut = self.pipeline_end.is_cut = True
        if not (silently or self._has_ended):
            self._has_ended = True
            self.world.in_order((self, "reports"), self._reports.put_nowait, None)
            self.world.in_order((self.pipeline_end, "commands"), self.node.disconnect, self.pipeline_end)

    async def send(self, commands):
        if not self.is_cut:
            self.world.in_order((self.pipeline_end, "commands"), self.node.obey, self.pipeline_end, commands)
        await asyncio.sleep(0)

    async def receive(self):
        if report := await self._reports.get():
            return report
        raise ConnectionError("its stream to the router broke")

    async def close(self):
        self.is_closed = True
        self.cut(silently=False)
        await asyncio.sleep(0)


class DistantSupervisor:
    """That of a named cluster: each call takes its own time to get there, and to return."""

    def __init__(self, world, supervisor):
        self._world, self._supervisor = world, supervisor

    def __getattr__(self, name):
        async def call(*arguments):
            await self._world.pause()
            result = await getattr(self._supervisor, name)(*arguments)
            await self._world.pause()
            return result

        return call
