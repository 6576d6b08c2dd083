"""Builds and tries a pipeline's links, before it takes requests.

torch would otherwise build each one inside its first transfer, and a server could be ready with links that never work.
NCCL is at its most fragile while it builds, so the whole cluster builds one link at a time.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, cast

from baton.common import messages as m
from baton.common.errors import UserError
from baton.common.options import ResolvedOptions
from baton.common.runtime.actor import StageActor
from baton.common.transfer.routes import routes
from baton.deploy.cluster.actor_group import ActorGroup

if TYPE_CHECKING:
    from baton.common.transfer.torch_mailbox import TorchMailbox

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5  # an actor has few threads, so a call must not keep one for a whole timeout

Groups = Collection[ActorGroup]
"""A live view of the cluster."""


class LinkBuilder:
    def __init__(self, options: ResolvedOptions) -> None:
        self._options = options
        self._turn = asyncio.Lock()
        self._waiting: set[ActorGroup] = set()  # each will try its links to the others when its turn comes

    async def attach(self, group: ActorGroup, groups: Groups) -> None:
        """Raises UserError if the pipeline is lost meanwhile, or if a link fails and may not fall back."""
        if self._options.kv_transport == "zmq":
            return
        self._waiting.add(group)
        tests = asyncio.create_task(self._attach(group, groups))
        # Nothing else watches it yet, and a stage that froze in its test would keep the turn for ever.
        loss = asyncio.create_task(group.watch(self._options.watchdog_timeout))
        try:
            await asyncio.wait([tests, loss], return_when=asyncio.FIRST_COMPLETED)
            if not tests.done():
                raise UserError(f"{group.pipeline} was lost while its links were tried: {loss.result()}.")
            tests.result()
        finally:
            tests.cancel()
            loss.cancel()
            self._waiting.discard(group)

    async def _attach(self, group: ActorGroup, groups: Groups) -> None:
        layout = group.layout
        assert layout is not None, "a pipeline starts before it attaches"
        async with self._turn:
            self._waiting.remove(group)
            for index, next_stage in enumerate(layout.shards[layout.tp :]):
                await self._try(group, index, next_stage, group, groups)
            for peer in list(groups):
                if peer not in self._waiting and peer.version == group.version and self._are_linked(group, peer):
                    await self._connect(group, peer, groups)

    def _are_linked(self, group: ActorGroup, peer: ActorGroup) -> bool:
        """Decode may fetch a prefix from any other pipeline, so only two prefill pipelines never meet."""
        if group.role != peer.role:
            return True
        may_fetch = self._options.moves_kv and not self._options.disable_radix_cache
        return may_fetch and group.role == "decode" and peer is not group

    async def _connect(self, group: ActorGroup, peer: ActorGroup, groups: Groups) -> None:
        """A peer that is still loading connects in its own turn, and so does the replacement of one that is lost."""
        if not (group.layout and peer.layout):
            return
        try:
            await _close_stale_links(peer, groups)
            for index, receiver in _kv_links(group.layout, peer.layout):
                await self._try(group, index, receiver, peer, groups)
            for index, receiver in _kv_links(peer.layout, group.layout):  # prefill also fetches KV from decode
                await self._try(peer, index, receiver, group, groups)
        except UserError:
            if await _is_alive(peer, groups):
                raise

    async def _try(self, source: ActorGroup, index: int, receiver: m.Shard, target: ActorGroup, groups: Groups) -> None:
        if not self._can_link(source, index, receiver, target):
            _require(groups, source)
            await source.call(index, _give_up_link, receiver)
            return
        result = None
        while result is None:
            _require(groups, source, target)
            result = await source.call(index, _try_link, receiver)
        if result.error is None:
            return
        _require(groups, source, target)
        failure = f"The link from {source.pipeline}/{index} to {receiver.name} failed its test ({result.error})"
        if not self._options.links_fall_back:
            raise UserError(f"{failure}; `baton check` looks for the cause, and --kv-transport zmq needs no test.")
        log.warning("%s, so it falls back to ZeroMQ, which is slower. `baton check` looks for the cause.", failure)
        await source.call(index, _give_up_link, receiver)

    def _can_link(self, source: ActorGroup, index: int, receiver: m.Shard, target: ActorGroup) -> bool:
        """A window is memory of one device. NCCL is no way out, as its kernels would spin through others' turns."""
        if self._options.kv_transport != "ipc":
            return True
        assert target.layout
        return source.hosts[index].device == target.hosts[target.layout.shards.index(receiver)].device


def _require(groups: Groups, *needed: ActorGroup) -> None:
    """A group that has left the cluster has been killed, and must not be called."""
    for group in needed:
        if group not in groups:
            raise UserError(f"{group.pipeline} was lost while its links were tried.")


async def _call_each_shard(
    group: ActorGroup, groups: Groups, function: Callable[..., None], *arguments: object
) -> None:
    for index in range(len(group.hosts)):
        _require(groups, group)
        await group.call(index, function, *arguments)


async def _close_stale_links(group: ActorGroup, groups: Groups) -> None:
    living = [shard for each in groups if each.layout for shard in each.layout.shards]
    await _call_each_shard(group, groups, _keep_links, living)


async def _is_alive(group: ActorGroup, groups: Groups) -> bool:
    """A call can fail a heartbeat before the supervisor knows of the death."""
    try:
        await _call_each_shard(group, groups, _answer)
    except UserError:
        return False
    return True


def _kv_links(source: m.Layout, target: m.Layout) -> Iterator[tuple[int, m.Shard]]:
    """The index of each shard that sends KV, with each of its receivers."""
    for index in range(len(source.shards)):
        for receiver, _ in routes(source, index, target):
            yield index, receiver


# These run in a stage's process.


def _mailbox(actor: StageActor) -> "TorchMailbox":
    return cast("TorchMailbox", actor.mailbox)


def _answer(actor: StageActor) -> None:
    """That the call returns is the answer."""


def _keep_links(actor: StageActor, peers: list[m.Shard]) -> None:
    _mailbox(actor).keep_links(peers)


def _try_link(actor: StageActor, to: m.Shard) -> m.LinkTestResult | None:
    return _mailbox(actor).try_link(to, _POLL_SECONDS)


def _give_up_link(actor: StageActor, to: m.Shard) -> None:
    _mailbox(actor).give_up_link(to)
