"""Holds each host's stores of weights open, so that they outlive its stages. `checkpoints/store.py` fills them.

A CPU host that cannot hold both versions in a rollout drops the old copy if the old files are intact.
Otherwise the rollout fails and goes back.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.common.errors import UserError

_NAME = "weights/"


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


class OwnStores:
    """This process is the holder, for stages on this machine."""

    def __init__(self) -> None:
        self._holder = StoreHolder()

    async def open(self, node: str, version: str) -> Path:
        return self._holder.open(version)

    def keep_only(self, versions: set[str]) -> None:
        self._holder.keep_only(versions)


class RemoteStores:
    """Each host that has had a stage runs a holder as an actor."""

    def __init__(self, *, detached: bool) -> None:
        """Holders that are `detached` outlive this process, and the next one finds them by name."""
        self._detached = detached
        self._holders: dict[str, Any] = {}  # by Ray's id of the node

    async def open(self, node: str, version: str) -> Path:
        if node not in self._holders:
            by_name: dict[str, Any] = {"name": _NAME + node, "lifetime": "detached", "get_if_exists": True}
            options = ray.remote(StoreHolder).options(
                num_cpus=0,
                max_restarts=-1,
                max_task_retries=1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                **(by_name if self._detached else {}),
            )
            self._holders[node] = options.remote()
        try:
            path: Path = await self._holders[node].open.remote(version)
        except RayError as error:
            self._holders.pop(node, None)
            raise UserError(f"The process that holds a host's weights is lost ({type(error).__name__}).") from None
        return path

    def keep_only(self, versions: set[str]) -> None:
        for name in ray.util.list_named_actors() if self._detached else ():
            if name.startswith(_NAME):
                with suppress(ValueError):  # its host has just been lost
                    self._holders[name.removeprefix(_NAME)] = ray.get_actor(name)
        for holder in self._holders.values():
            holder.keep_only.remote(versions)
