"""A started cluster and its request path. `baton serve` is a front on it.

    async with open_engine(config) as engine:  # the model is open, and the stages are loading
        await engine.start()                   # requests to `engine.service` are now served

An engine is a guest in its process. It serves no port, never exits, and leaves the environment, the signal handlers and
other children alone, because Ray runs in a process of its own: see `driver.py`. So several may run at once, on any
thread's event loop, and beside a program's own Ray.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.decode.actor import DecodeActor
from baton.deploy.cluster.tasks import cancel, first_of
from baton.deploy.config import Config
from baton.deploy.engine.channel import Actors
from baton.deploy.engine.driver import Driver
from baton.deploy.engine.request_path import make_service
from baton.deploy.engine.watchdog import Watchdog
from baton.prefill.actor import PrefillActor
from baton.router.cluster import Cluster
from baton.router.generate.service import Service
from baton.router.member import Member

log = logging.getLogger(__name__)

ACTORS: Actors = {"prefill": PrefillActor, "decode": DecodeActor}
_DRAIN_POLL_SECONDS = 0.05


class Engine:
    """`open_engine` makes one. Use it on the event loop that opened it."""

    def __init__(
        self,
        cluster: Cluster,
        service: Service,
        checkpoint: PinnedCheckpoint,
        member: Member,
        loading: asyncio.Task[None],
        watching: asyncio.Task[None],
    ) -> None:
        self.cluster = cluster
        self.service = service
        self.checkpoint = checkpoint  # that it started with
        self._member = member
        self._loading = loading
        self._watching = watching

    async def start(self) -> None:
        """Returns once requests are served, or raises UserError.

        From now on, the other routers of a named cluster may ask `cluster.answerers`, so a front adds its own first.
        """
        self._member.has_routes.set()
        await first_of(asyncio.shield(self._loading), self.failure())
        self.cluster.scale, self.cluster.roll_out = self._member.scale, self._member.roll_out
        self.cluster.retire, self.cluster.control = self._member.retire, self._member.control
        self.cluster.open = True

    async def failure(self) -> None:
        """Raises UserError once only a new engine can help. By then, every request has been ended with an error."""
        await asyncio.shield(self._watching)

    async def drain(self) -> None:
        """Take no new request, and wait for the others."""
        self.cluster.open = False
        while not self.cluster.dispatcher.idle:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)


@asynccontextmanager
async def open_engine(
    config: Config, *, address: str = "", say: Callable[[str], None] = log.info, actors: Actors = ACTORS
) -> AsyncIterator[Engine]:
    """Raises UserError. Leaving it ends the requests that still run, and the cluster unless that has a name.

    `address` is how `baton status` names this router. `say` gets lines of progress, on another thread.
    """
    async with AsyncExitStack() as stack:
        driver = Driver(config, say)
        stack.push_async_callback(driver.close)
        access = await driver.join(actors)
        cluster = Cluster(access.options, config.max_queued_requests, access.router, address)
        member = Member(cluster, driver, access.credentials)
        stack.push_async_callback(member.leave)
        loading = asyncio.create_task(member.start())
        watching = asyncio.create_task(_watch(cluster, member, driver))
        stack.push_async_callback(cancel, loading, watching)
        service, tokenizer = await asyncio.to_thread(make_service, config, cluster, access)
        stack.callback(service.close)
        stack.callback(_end_requests, cluster)  # first of all, so that no request slips in
        if access.tokenizer is None:
            await driver.share_tokenizer(tokenizer)
        yield Engine(cluster, service, access.checkpoint, member, loading, watching)


async def _watch(cluster: Cluster, member: Member, driver: Driver) -> None:
    """Keeps the router a member, until a failure that no replacement can mend."""
    try:
        await first_of(member.run(), driver.failure(), Watchdog(driver, cluster).run())
    finally:
        _end_requests(cluster)


def _end_requests(cluster: Cluster) -> None:
    cluster.open = False
    cluster.fail_all("The server shut down before the answer was complete.")
