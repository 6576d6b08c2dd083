"""A trainer's process groups, and the update that is arriving through them.

Buckets go straight into a new store on each host that has ranks. The update is whole once every tensor of the model
has come. Until then it touches no stage, so one that fails is simply thrown away.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.received import Arrival, sizes_of
from baton.common.errors import UserError
from baton.common.plan.memory import format_bytes
from baton.common.plan.updates import largest_tensor_bytes
from baton.deploy.cluster.receivers import Receivers, gpus_of
from baton.deploy.cluster.shares import NoRoomError
from baton.deploy.cluster.state import State
from baton.deploy.cluster.stores import Stores
from baton.router.controls import JoinGroup, ReceiveBucket

MAX_GROUPS = 64  # slime makes one for each of its own pipeline stages
_SLOWEST_BYTES_PER_SECOND = 10 << 20  # a broadcast has the watchdog's timeout, and this much more
_REFUSED_SECONDS = 5.0  # in place of the watchdog's timeout, since a refused bucket may never be sent


class Whole(NamedTuple):
    version: str
    checkpoint: PinnedCheckpoint
    weight_version: str | None


@dataclass
class _Incoming:
    arrival: Arrival
    weight_version: str | None
    nodes: list[str]  # that keep it
    room: int  # in bytes, on the one that has least
    store: str = field(default_factory=lambda: f"incoming-{secrets.token_hex(8)}")

    def is_continued_by(self, bucket: ReceiveBucket) -> bool:
        """If not, the trainer has begun again, and what it sent before may be of other weights."""
        repeats = any(each.name in self.arrival.tensors for each in bucket.tensors)
        names = {self.weight_version, bucket.weight_version} - {None}
        return not repeats and len(names) <= 1


class Broadcasts:
    def __init__(self, state: State, stores: Stores) -> None:
        self._state = state
        self._stores = stores
        self._groups: dict[str, Receivers] = {}
        self._incoming: _Incoming | None = None
        self._failed: set[str] = set()  # the tensors of an update that failed, whose later buckets may still come

    async def join(self, wish: JoinGroup) -> int:
        """Returns how many ranks Baton has. A group of the same name is left first."""
        state = self._state
        self.leave(wish.group)
        self._groups = {name: group for name, group in self._groups.items() if group.nodes}
        if len(self._groups) == MAX_GROUPS:
            raise UserError(f"Baton is in {MAX_GROUPS} groups already; destroy some.")
        if wish.backend == "nccl" and state.options.device != "cuda":
            raise UserError("This server runs on CPUs, so the backend must be gloo.")
        stages = [host for group in state.groups.values() for host in group.hosts]
        self._check_gpus(largest_tensor_bytes(state.current.checkpoint.config), joining=gpus_of(wish, stages))
        group = self._groups[wish.group] = Receivers(wish, stages)
        await group.join()
        return group.ranks

    def _check_gpus(self, tensor_bytes: int, joining: Sequence[str] = ()) -> None:
        receivers = Counter(gpu for group in self._groups.values() if group.nodes for gpu in group.gpus)
        receivers.update(joining)
        self._state.shares.check_nccl_receivers(self._state.groups.values(), receivers, tensor_bytes)

    def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def close(self) -> None:
        for name in list(self._groups):
            self.leave(name)

    def discard(self) -> set[str]:
        """Throws away the update that is arriving, if any. Returns the tensors that it lacked."""
        incoming, self._incoming, self._failed = self._incoming, None, set()
        if incoming is None:
            return set()
        self._state.pinned_versions.discard(incoming.store)
        return incoming.arrival.missing if incoming.arrival.tensors else set()

    async def receive(self, bucket: ReceiveBucket, check: Callable[[], None]) -> Whole | None:
        """The update, if this bucket completes it. Its version is then pinned. `check` may raise a refusal."""
        group = self._groups.get(bucket.group)
        if not (group and group.nodes):
            raise UserError(f"Baton is in no group {bucket.group}; call /init_weights_update_group.")
        try:
            return await self._receive(group, bucket, check)
        except BaseException:
            failed = self._failed | {each.name for each in bucket.tensors}
            if self._incoming:
                failed |= self._incoming.arrival.tensors.keys()
            self.discard()
            self._failed = failed
            raise

    async def _receive(self, group: Receivers, bucket: ReceiveBucket, check: Callable[[], None]) -> Whole | None:
        state, sizes = self._state, sizes_of(bucket.tensors)
        try:
            if group.gpus:
                self._check_gpus(max(sizes, default=0))
        except NoRoomError:
            group.close()  # there is no room even to drain it
            raise
        try:
            check()
            incoming = self._incoming_for(group, bucket)
            offsets = incoming.arrival.add(bucket.tensors)
            if incoming.arrival.end > incoming.room:
                room = format_bytes(incoming.room)
                raise UserError(f"Hosts have room for {room} of tensors as sent; use a smaller type, or a folder.")
            stores = {node: await self._stores.open(node, incoming.store) for node in incoming.nodes}
        except UserError:
            await self._drain(group, sizes)
            raise
        timeout = state.options.watchdog_timeout + sum(sizes) / _SLOWEST_BYTES_PER_SECOND
        await group.receive(sizes, offsets, stores, incoming.arrival.end, timeout)
        if incoming.arrival.missing:
            return None
        checkpoint = await group.pin(state.current.checkpoint, incoming.arrival, stores)
        version = checkpoint.fingerprint(state.options)
        if version != state.current_version:
            state.pinned_versions.add(version)
            try:
                for node in incoming.nodes:
                    await self._stores.rename(node, incoming.store, version)
            except BaseException:
                state.pinned_versions.discard(version)
                raise
        self.discard()
        return Whole(version, checkpoint, incoming.weight_version)

    def _incoming_for(self, group: Receivers, bucket: ReceiveBucket) -> _Incoming:
        repeats_a_failure = any(each.name in self._failed for each in bucket.tensors)
        if repeats_a_failure or (self._incoming and not self._incoming.is_continued_by(bucket)):
            self.discard()
        if not self._incoming:
            room = self._state.shares.room_for_update(self._state.groups.values())
            self._incoming = _Incoming(Arrival(self._state.current.checkpoint), None, group.nodes, room)
            self._state.pinned_versions.add(self._incoming.store)
        if set(group.nodes) != set(self._incoming.nodes):
            raise UserError("The groups of one update have their ranks on different hosts; make them all again.")
        self._incoming.weight_version = self._incoming.weight_version or bucket.weight_version
        return self._incoming

    async def _drain(self, group: Receivers, sizes: list[int]) -> None:
        """A trainer broadcasts without waiting for the reply. It would hang, and never read the refusal."""
        whole = sum(each.nbytes for each in self._state.current.checkpoint.tensors.values())
        if sum(sizes) > 8 * whole:  # no real bucket, and no host need have room for it
            group.close()
            return
        timeout = _REFUSED_SECONDS + sum(sizes) / _SLOWEST_BYTES_PER_SECOND
        with suppress(UserError):
            await group.receive(sizes, [None] * len(sizes), {}, 0, timeout)
