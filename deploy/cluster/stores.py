"""Holds each host's stores of weights open, so that they outlive its stages. `checkpoints/store.py` fills them.

A CPU host that cannot hold both versions in a rollout drops the old copy if the old files are intact.
Otherwise the rollout fails and goes back.
"""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.common.checkpoints.store_format import END, RECEIVED_START, head_for_received
from baton.common.errors import UserError

log = logging.getLogger(__name__)

_NAME = "weights/"
_PROCESS_START_SECONDS = 60.0
_RECEIVED_ARE_LOST = "No host has the weights that the trainer sent any more; roll out a checkpoint."
_COPY_BYTES = 4 << 20  # at a time, through Ray's small object store


class StoreHolder:
    """One host's stores, by version."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}

    def open(self, version: str) -> Path:
        if version not in self._descriptors:
            self._descriptors[version] = os.memfd_create(f"baton-weights-{version}")
        return Path(f"/proc/{os.getpid()}/fd/{self._descriptors[version]}")

    def keep_only(self, versions: set[str]) -> None:
        for version in self._descriptors.keys() - versions:
            os.close(self._descriptors.pop(version))

    def rename(self, old: str, new: str) -> None:
        self.keep_only(self._descriptors.keys() - {new})
        self._descriptors[new] = self._descriptors.pop(old)

    def is_begun(self, version: str) -> bool:
        """Whether that store has a whole record."""
        return version in self._descriptors and any(self.read(version, 0, END.size))

    def read(self, version: str, offset: int, nbytes: int) -> bytes:
        return os.pread(self._descriptors[version], nbytes, offset)

    def write(self, version: str, offset: int, content: bytes) -> None:
        os.pwrite(self._descriptors[version], content, offset)


class Stores(Protocol):
    async def open(self, node: str, version: str) -> Path:
        """Where that node's processes find the version's store."""

    def keep_only(self, versions: set[str]) -> None:
        """The memory of any other version is free once its last stage has gone."""

    def keep_hosts(self, nodes: set[str]) -> None:
        """Leave nothing on the others."""

    async def rename(self, node: str, old: str, new: str) -> None: ...

    async def copy_received(self, node: str, version: str, end: int) -> None:
        """Unless its open store has them, the node gets the tensors that a trainer sent to other nodes."""


class OwnStores:
    """This process is the holder, for stages on this machine."""

    def __init__(self) -> None:
        self._holder = StoreHolder()

    async def open(self, node: str, version: str) -> Path:
        return self._holder.open(version)

    def keep_only(self, versions: set[str]) -> None:
        self._holder.keep_only(versions)

    def keep_hosts(self, nodes: set[str]) -> None:
        """This machine always has a stage."""

    async def rename(self, node: str, old: str, new: str) -> None:
        self._holder.rename(old, new)

    async def copy_received(self, node: str, version: str, end: int) -> None:
        if not self._holder.is_begun(version):  # this process has taken over from the one that held them
            raise UserError(_RECEIVED_ARE_LOST)


class RemoteStores:
    """Each host that has had a stage runs a holder as an actor."""

    def __init__(self, timeout: float, *, detached: bool) -> None:
        """Holders that are `detached` outlive this process, and the next one finds them by name."""
        self._timeout = timeout
        self._detached = detached
        self._holders: dict[str, Any] = {}  # by Ray's id of the node
        self._starting: set[str] = set()  # the nodes whose holders have yet to answer
        self._copying = asyncio.Lock()  # a second copy would undo what stages have added after the first

    async def open(self, node: str, version: str) -> Path:
        """A holder that is frozen or lost gives way to another, whose store the stages fill from the files."""
        with suppress(UserError):
            return Path(await self._call(node, "open", version))
        return Path(await self._call(node, "open", version))

    async def rename(self, node: str, old: str, new: str) -> None:
        await self._call(node, "rename", old, new)

    async def copy_received(self, node: str, version: str, end: int) -> None:
        async with self._copying:
            if await self._call(node, "is_begun", version):
                return
            for source in list(self._holders):
                with suppress(UserError):
                    if await self._call(source, "is_begun", version):
                        await self._copy(source, node, version, end)
                        return
        raise UserError(_RECEIVED_ARE_LOST)

    async def _copy(self, source: str, target: str, version: str, end: int) -> None:
        for offset in range(RECEIVED_START, end, _COPY_BYTES):
            content = await self._call(source, "read", version, offset, min(_COPY_BYTES, end - offset))
            await self._call(target, "write", version, offset, content)
        await self._call(target, "write", version, 0, head_for_received(end))

    async def _call(self, node: str, method: str, *arguments: object) -> Any:
        holder = self._holders.get(node) or self._start_holder(node)
        timeout = self._timeout + (_PROCESS_START_SECONDS if node in self._starting else 0)
        try:
            async with asyncio.timeout(timeout):
                result = await getattr(holder, method).remote(*arguments)
        except (RayError, TimeoutError) as error:
            problem = f"is lost ({type(error).__name__})"
            if isinstance(error, TimeoutError):
                problem = f"has not answered for {timeout:g} s"
            if self._holders.get(node) is holder:
                log.error("The process that holds a host's weights %s, so it is replaced.", problem)
                ray.kill(self._holders.pop(node))
            raise UserError(f"The process that holds a host's weights {problem}.") from None
        self._starting.discard(node)
        return result

    def _start_holder(self, node: str) -> Any:
        by_name: dict[str, Any] = {"name": _NAME + node, "lifetime": "detached", "get_if_exists": True}
        options = ray.remote(StoreHolder).options(
            num_cpus=0,
            max_restarts=-1,
            max_task_retries=1,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            **(by_name if self._detached else {}),
        )
        self._holders[node] = options.remote()
        self._starting.add(node)
        return self._holders[node]

    def keep_only(self, versions: set[str]) -> None:
        for name in ray.util.list_named_actors() if self._detached else ():
            if name.startswith(_NAME):
                with suppress(ValueError):  # its host has just been lost
                    self._holders.setdefault(name.removeprefix(_NAME), ray.get_actor(name))
        for holder in self._holders.values():
            holder.keep_only.remote(versions)

    def keep_hosts(self, nodes: set[str]) -> None:
        for node in self._holders.keys() - nodes:
            ray.kill(self._holders.pop(node))
