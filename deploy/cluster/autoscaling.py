"""Asks the routers for their load, and makes the autoscaler's decisions the desired state."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from baton.common.errors import UserError
from baton.deploy.cluster.autoscaler import Autoscaler, Counts
from baton.deploy.cluster.demand import Sample
from baton.deploy.cluster.router_table import RouterTable
from baton.deploy.cluster.state import State
from baton.deploy.cluster.stores import Stores
from baton.router.membership import Decision, Question

log = logging.getLogger(__name__)

KEPT_DECISIONS = 20
_NO_ROUTER = -1


class Autoscaling:
    def __init__(self, state: State, routers: RouterTable, stores: Stores, resize: Callable[[Counts], None]) -> None:
        """`resize` raises UserError if the cluster can never have those pipelines."""
        self._state = state
        self._routers = routers
        self._stores = stores
        self._resize = resize
        self._autoscaler = Autoscaler(state.options)
        self._refused: Counts | None = None

    async def run(self) -> NoReturn:
        """The first readings cover an unknown time, and those after a pause in the service cover that pause."""
        was_steady, last_asked = False, time.monotonic()
        while True:
            await asyncio.sleep(self._autoscaler.interval)
            seconds, last_asked = time.monotonic() - last_asked, time.monotonic()
            try:
                readings = await self._routers.ask(_NO_ROUTER, Question("load", ()))
                if was_steady and self._is_steady and readings:
                    self._take(Sample.of(readings.values(), seconds, self._ready_decodes))
                was_steady = self._is_steady and bool(readings)
            except Exception:
                log.exception("The autoscaler failed, and will try again")

    @property
    def _ready_decodes(self) -> int:
        return sum(each.role == "decode" and each.state == "ready" for each in self._state.pipeline_infos.values())

    @property
    def _is_steady(self) -> bool:
        state = self._state
        serves = state.started and state.membership().serving is not None and self._ready_decodes > 0
        return serves and not (state.reconciler.is_rolling_out or state.refits.wanted.holds_calls)

    def _take(self, sample: Sample) -> None:
        state = self._state
        if decision := self._autoscaler.decide(sample, state.reconciler.desired.pipelines, time.time()):
            self._carry_out(decision)
        elif all(each.layout for each in state.pipeline_infos.values()):
            # Ray's autoscaler removes no node that has an actor.
            self._stores.keep_hosts({host.node for group in state.groups.values() for host in group.hosts})

    def _carry_out(self, decision: Decision) -> None:
        """As much of it as there is room for. What is left out is told once."""
        before = self._state.reconciler.desired.pipelines
        asked: Counts = {"prefill": decision.prefill, "decode": decision.decode}
        counts, refusal = asked, None
        while counts != before:
            try:
                self._resize(counts)
                break
            except UserError as error:
                refusal = error
                counts = self._with_less_growth(counts, before)
        if counts == before and asked == self._refused:
            return
        self._refused = asked if refusal else None
        if refusal:
            reason = f"{decision.reason}. There is no room for all. {refusal}"
            decision = Decision(decision.time, counts["prefill"], counts["decode"], reason)
        log.info("Autoscaling: %s", decision.reason)
        self._state.decisions = [*self._state.decisions, decision][-KEPT_DECISIONS:]
        self._routers.publish()

    def _with_less_growth(self, counts: Counts, before: Counts) -> Counts:
        """With fixed devices, a role gives pipelines up only so that the other can grow."""
        role = max(counts, key=lambda role: counts[role] - before[role])
        growth = counts[role] - before[role]
        if growth <= 0 or (growth == 1 and self._state.options.fixed_devices):
            return before
        return {**counts, role: counts[role] - 1}
