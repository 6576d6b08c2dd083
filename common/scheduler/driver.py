"""The loop around a scheduler. A pipeline's first stage, the simulator and the benchmarks all run this one.

Each of them supplies what is its own: the clock, the links, and a stage that runs steps.
"""

from collections.abc import Callable
from typing import Any

from baton.common import messages as m
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.switchboard import Switchboard

TICK_SECONDS = 0.25
_NO_VERSION = "closed"
_AUDIT_SECONDS = 1.0
_AUDIT_SECONDS_PER_BLOCK = 2e-5  # keeps the audit of a large pool to about 1% of the loop


class Driver:
    """Commands go to `routers`, and messages to the scheduler. After any of them, or a `tick`, call `turn`."""

    def __init__(
        self,
        scheduler: Scheduler[Any],
        *,
        take_step: Callable[[m.Step], bool],
        send_mail: Callable[[m.Shard, m.StageMessage], None],
    ) -> None:
        """`take_step` returns whether the first stage could take another. It must not run the step within the turn."""
        self.routers = Switchboard(scheduler.command, scheduler.limits.transfer_timeout, scheduler.holdings)
        self._scheduler = scheduler
        self._take_step = take_step
        self._send_mail = send_mail
        self._next_audit = 0.0

    def turn(self, now: float) -> None:
        """Plan steps while the first stage takes them, and then tell the other pipelines and the routers."""
        scheduler = self._scheduler
        while step := scheduler.next_step(now):
            for send in step.sends:  # the chunk may commit even if this process dies, so its router must count it first
                self.routers.insist(send.request)
                self.routers.note_progress(send.request, send.end)
            if not self._take_step(step):
                break
        for to, message in scheduler.take_mail():
            self._send_mail(to, message)
        self.routers.report(scheduler.take_events(), scheduler.status, to_all=False)

    def try_to_close(self) -> bool:
        """Refuse all requests. True once no step runs and nothing is cached: the stages may then be changed."""
        self.routers.take_only(_NO_VERSION)
        if not self._scheduler.is_at_rest:
            return False
        self._scheduler.command(m.Flush())
        return True

    def open(self, version: str) -> None:
        """Every stage has that version's weights, and its pool."""
        self.routers.take_only(version)

    def tick(self, now: float) -> None:
        """What is due with time alone: the audit, the end of silent streams, and a status for idle routers."""
        scheduler = self._scheduler
        if now >= self._next_audit:
            self._next_audit = now + max(_AUDIT_SECONDS, scheduler.limits.pages * _AUDIT_SECONDS_PER_BLOCK)
            scheduler.audit()
        self.routers.drop_silent(now)
        self.routers.report([], scheduler.status, to_all=True)
