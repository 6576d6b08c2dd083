"""The step loop of one shard. The first shard of a pipeline runs its scheduler between steps."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

from baton.common import messages as m
from baton.common.payload import Payload
from baton.common.runtime.clock import running_time
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.driver import TICK_SECONDS, Driver
from baton.common.stage.model import Model
from baton.common.stage.stage import Stage
from baton.common.tiers.store import Store
from baton.common.transfer.control import Commands, Connected, Disconnected, FromRouter
from baton.common.transfer.mailbox import Mailbox


@dataclass(frozen=True)
class Errand:
    """From another thread of the first shard: something to do with its driver between two turns."""

    act: Callable[[Driver], object]
    result: Future[object]


Inbox = SimpleQueue[tuple[m.StageMessage | FromRouter | Errand, Payload | None]]
"""Bounded by its senders: by loans, by pipeline depth and by the routers' queues."""

_POLL_SECONDS = 5e-5

Stores = Mapping[m.TierName, Store]


@dataclass(frozen=True)
class Pulse:
    """A shard's answer to a heartbeat. Its times leave out pauses of the whole process."""

    busy_for: float  # seconds inside the present turn of the loop, whose inputs have all arrived
    idle_for: float  # seconds since it last ran a step
    awaits_step: bool  # its scheduler has a step in flight
    error: str | None = None  # why its loop has ended


class Worker:
    def __init__(
        self, layout: m.Layout, index: int, model: Model, mailbox: Mailbox, inbox: Inbox, stores: Stores | None = None
    ) -> None:
        self.has_unwritten = False  # as its scheduler last said, for other threads to read
        self.stage = Stage(layout, index, model, self._post, mailbox.close_link, time.time, stores)
        self._layout = layout
        self._shard = layout.shards[index]
        self._mailbox = mailbox
        self._inbox = inbox
        self._busy_since: float | None = None
        self._last_step = running_time()

    def pulse(self) -> Pulse:
        now, busy_since = running_time(), self._busy_since
        return Pulse(0.0 if busy_since is None else now - busy_since, now - self._last_step, awaits_step=False)

    def run(self) -> None:
        while True:
            self.turn()

    def turn(self) -> None:
        self._busy_since = None
        message, payload = self._inbox.get()
        self._busy_since = running_time()
        if isinstance(message, m.Piece):
            self.stage.receive(message, payload)
        elif isinstance(message, m.Relay):
            self._run(message, payload)
        self._settle_until_there_is_more()

    def _settle_until_there_is_more(self) -> None:
        """The next step may arrive while the device is busy with the last. It is then launched behind that one."""
        stage = self.stage
        while stage.unsettled:
            if stage.unsettled > 1 or stage.is_ready:
                stage.settle()
            elif self._inbox.empty():
                time.sleep(_POLL_SECONDS)
            else:
                return

    def _run(self, relay: m.Relay, hidden: Payload | None) -> None:
        self.stage.run(relay, hidden)
        self._last_step = running_time()

    def _post(self, to: m.Shard, message: m.StageMessage, payload: Payload | None) -> None:
        if to is self._shard:
            self._inbox.put((message, payload))
        else:
            self._mailbox.send(to, message, payload)


class HeadWorker(Worker):
    """Plans a step only when its own stage is free to run it, so each plan uses the latest news."""

    def __init__(
        self, scheduler: Scheduler[Any], model: Model, mailbox: Mailbox, inbox: Inbox, stores: Stores | None = None
    ) -> None:
        super().__init__(scheduler.layout, 0, model, mailbox, inbox, stores)
        self.scheduler = scheduler
        self._driver = Driver(scheduler, take_step=self._take_step, send_mail=mailbox.send)
        self._routers = self._driver.routers
        self._planned: m.Step | None = None
        self._next_tick = 0.0
        self._working = True

    def pulse(self) -> Pulse:
        return replace(super().pulse(), awaits_step=self.scheduler.steps_in_flight > 0)

    def turn(self) -> None:
        if not self._working:
            self._busy_since = None
            with suppress(Empty):
                self._take(*self._inbox.get(timeout=TICK_SECONDS))
        now = self._busy_since = running_time()
        for _ in range(self._inbox.qsize()):
            self._take(*self._inbox.get())
        self.has_unwritten = self.scheduler.has_unwritten  # before any router hears of an answer
        if now >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            self._driver.tick(now)
        self._driver.turn(now)
        step, self._planned = self._planned, None
        if step:
            relay = m.Relay(step)
            for rank in self._layout.shards[1 : self._layout.tp]:
                self._mailbox.send(rank, relay)
            self._run(relay, None)
        # With lookahead, a step stays on the device until the next forward step has been launched, or there is none.
        if not (step and self.scheduler.limits.lookahead):
            if self.stage.unsettled:
                self.stage.settle()
        elif step.works:
            while self.stage.unsettled > 1:
                self.stage.settle()
        self._working = bool(step or self.stage.unsettled or not self._inbox.empty())

    def between_turns(self, act: Callable[[Driver], object]) -> object:
        """For other threads. Waits for the result."""
        errand = Errand(act, Future())
        self._inbox.put((errand, None))
        return errand.result.result()

    def _take(self, item: m.StageMessage | FromRouter | Errand, payload: Payload | None) -> None:
        if isinstance(item, m.Piece):
            self.stage.receive(item, payload)
        elif isinstance(item, Commands):
            self._routers.commands(item.stream, item.commands, running_time())
        elif isinstance(item, Connected):
            self._routers.connect(item.stream, running_time())
        elif isinstance(item, Disconnected):
            self._routers.disconnect(item.stream)
        elif isinstance(item, Errand):
            item.result.set_result(item.act(self._driver))
        else:
            self.scheduler.message(item, running_time())

    def _take_step(self, step: m.Step) -> bool:
        self._planned = step
        return False
