"""An engine's watch over its Ray driver and Ray's head. It asks Ray nothing, so it works when either is stuck.

The driver is      The head     Then
stopped            -            It gets SIGCONT, which costs nothing.
busy               -            It is left alone, however long that takes.
silent             answers      It is replaced.
silent             is silent    It only waits for the head, and a new one would too. Serving goes on.
-                  is gone      Ray will end its nodes. /ready says so first, so that running calls have time to finish.
"""

import asyncio
import logging
import os
from typing import NoReturn, Protocol

from baton.deploy.cluster.deadman import Head, frozen_after, probe
from baton.deploy.cluster.tasks import cancel, first_of
from baton.router.cluster import Cluster

log = logging.getLogger(__name__)

PERIOD_SECONDS = 1.0
_STOPPED_SECONDS = 3.0
_WARNING_SECONDS = 55.0  # before Ray gives up


class Watched(Protocol):
    head_address: str

    async def pulse(self) -> None: ...

    def is_busy(self) -> bool: ...

    def wake(self) -> None: ...

    async def replace(self) -> None: ...


class Watchdog:
    """Time is counted in periods of its loops, so a router that was itself paused blames nobody."""

    def __init__(self, driver: Watched, cluster: Cluster) -> None:
        self._driver = driver
        self._cluster = cluster
        self._head = Head.ANSWERS

    async def run(self) -> NoReturn:
        """Ends only with UserError, if a driver cannot be replaced."""
        await first_of(self._watch_head(), self._watch_driver())

    async def _watch_head(self) -> NoReturn:
        rays_patience = float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60))  # noqa: SIM112
        cluster, gone_for = self._cluster, 0.0
        while True:
            await asyncio.sleep(PERIOD_SECONDS)
            address = self._driver.head_address
            self._head = await probe(address)
            gone_for = gone_for + PERIOD_SECONDS if self._head is Head.GONE else 0.0
            is_ending = gone_for > max(rays_patience - _WARNING_SECONDS, 2 * PERIOD_SECONDS)
            if is_ending and not cluster.is_ending:
                log.error("Ray's head at %s is gone. Unless it comes back, the server will exit.", address)
            elif cluster.is_ending and not is_ending:
                log.warning("Ray's head at %s is back.", address)
            cluster.is_ending = is_ending

    async def _watch_driver(self) -> NoReturn:
        while True:
            pulse = asyncio.create_task(self._driver.pulse())
            try:
                await self._wait_for(pulse)
            finally:
                await cancel(pulse)

    async def _wait_for(self, pulse: asyncio.Task[None]) -> None:
        silence = blamed = 0.0
        await asyncio.sleep(PERIOD_SECONDS)
        while not pulse.done():
            silence += PERIOD_SECONDS
            if self._head is not Head.ANSWERS:
                blamed = 0.0
            elif not self._driver.is_busy():
                blamed += PERIOD_SECONDS
            if silence >= _STOPPED_SECONDS:
                self._driver.wake()
            if blamed >= frozen_after(self._cluster.options.watchdog_timeout):
                log.error("The process that drives Ray has not answered for %.0f s, and will be replaced.", silence)
                await self._driver.replace()
                return
            await asyncio.sleep(PERIOD_SECONDS)
