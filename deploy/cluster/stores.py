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

from baton.common.errors import UserError

log = logging.getLogger(__name__)

_NAME = "weights/"
_PROCESS_START_SECONDS = 60.0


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


class Stores(Protocol):
    async def open(self, node: str, version: str) -> Path:
        """Where that node's processes find the version's store."""

    def keep_only(self, versions: set[str]) -> None:
        """The memory of any other version is free once its last stage has gone."""

    def keep_hosts(self, nodes: set[str]) -> None:
        """Leave nothing on the others."""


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


class RemoteStores:
    """Each host that has had a stage runs a holder as an actor."""

    def __init__(self, timeout: float, *, detached: bool) -> None:
        """Holders that are `detached` outlive this process, and the next one finds them by name."""
        self._timeout = timeout
        self._detached = detached
        self._holders: dict[str, Any] = {}  # by Ray's id of the node
        self._starting: set[str] = set()  # the nodes whose holders have yet to answer

    async def open(self, node: str, version: str) -> Path:
        """A holder that is frozen or lost gives way to another, whose store the stages fill from the files."""
        with suppress(UserError):
            return await self._open(node, version)
        return await self._open(node, version)

    async def _open(self, node: str, version: str) -> Path:
        holder = self._holders.get(node) or self._start_holder(node)
        timeout = self._timeout + (_PROCESS_START_SECONDS if node in self._starting else 0)
        try:
            async with asyncio.timeout(timeout):
                path: Path = await holder.open.remote(version)
        except (RayError, TimeoutError) as error:
            problem = f"is lost ({type(error).__name__})"
            if isinstance(error, TimeoutError):
                problem = f"has not answered for {timeout:g} s"
            if self._holders.get(node) is holder:
                log.error("The process that holds a host's weights %s, so it is replaced.", problem)
                ray.kill(self._holders.pop(node))
            raise UserError(f"The process that holds a host's weights {problem}.") from None
        self._starting.discard(node)
        return path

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
