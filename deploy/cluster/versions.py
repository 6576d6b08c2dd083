"""Reads the checkpoints that rollouts name, and keeps each version's weights for as long as it may be started."""

import asyncio
import logging
import pickle
import shutil
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.errors import UserError
from baton.common.plan.memory import format_bytes
from baton.deploy.cluster.state import State, Version
from baton.deploy.cluster.stores import Stores

log = logging.getLogger(__name__)

SHARED_MEMORY = "/dev/shm"
_COPIES_IN_RAY = 3  # of a pinned checkpoint during a rollout: the serving one, the one that was read, and the stages'
_SPARE_BYTES = 1 << 20
_MOST_READS = 2  # at a time, so that a cancel need not wait for a download


class Read(NamedTuple):
    checkpoint: PinnedCheckpoint
    old_is_intact: bool  # the serving one's files are


def _read_checkpoints(serving: PinnedCheckpoint, model: str, revision: str | None) -> Read:
    from baton.common.checkpoints.successor import take_successor  # imports numpy, which a router does without

    new = take_successor(serving, model, revision)
    with suppress(UserError, OSError):
        if serving.hub_id is None:
            serving.check_unchanged()
        return Read(new, old_is_intact=True)
    return Read(new, old_is_intact=False)


def check_shared_memory(checkpoint_bytes: int, host: str) -> None:
    """Ray passes checkpoints through a sparse file there, and its node dies if a page of that cannot be had."""
    free = shutil.disk_usage(SHARED_MEMORY).free
    needed = _COPIES_IN_RAY * checkpoint_bytes + _SPARE_BYTES
    if free < needed:
        raise UserError(
            f"{SHARED_MEMORY} on {host} has {format_bytes(free)} free, but Ray needs {format_bytes(needed)} there "
            "to pass a model's tokenizer and digests to its stages; free some of it."
        )


async def _on_node(node: str | None, function: Any, *arguments: object) -> Any:
    """In a process that no stream waits for."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=True) if node else None
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(function)
    return await task.options(scheduling_strategy=strategy).remote(*arguments)


class Versions:
    def __init__(self, state: State, stores: Stores) -> None:
        self._state = state
        self._stores = stores
        self._reads = asyncio.Semaphore(_MOST_READS)
        self._held_files: dict[Version, ExitStack] = {}
        self._stored: set[str] = set()

    async def read(self, model: str, revision: str | None) -> Read:
        """On a stage's host, which needs the files anyway. Raises UserError."""
        state = self._state
        try:
            async with self._reads:
                serving = state.current.checkpoint
                hosts = {host.node: host.address for group in state.groups.values() for host in group.hosts}
                await self._check_shared_memory(len(pickle.dumps(serving)), hosts)
                read: Read = await _on_node(next(iter(hosts), None), _read_checkpoints, serving, model, revision)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, UserError):
                raise UserError(*cause.args) from None
            log.error("Reading %s failed: %s", model, str(error).strip())
            raise UserError(f"Reading {model} failed with {type(cause).__name__}; see the server's log.") from None
        return read

    async def _check_shared_memory(self, checkpoint_bytes: int, hosts: dict[str, str]) -> None:
        check_shared_memory(checkpoint_bytes, "the supervisor's host")
        others = hosts.keys() - {ray.get_runtime_context().get_node_id()}
        await asyncio.gather(*(_on_node(node, check_shared_memory, checkpoint_bytes, hosts[node]) for node in others))

    def add(self, name: str, version: Version) -> None:
        """Stages load it from these files from now on, even if it has been served from others."""
        files, checkpoint = ExitStack(), version.checkpoint
        with suppress(OSError):  # a file has gone, which the load will report
            checkpoint = files.enter_context(self._state.spec.mode.hold_weights(checkpoint))
        self._state.versions[name] = Version(version.model, version.revision, checkpoint)
        self._held_files[self._state.versions[name]] = files

    def forget_unused(self) -> None:
        """Edits only the state. Save that before `release_unused`, so that no supervisor counts on what is gone."""
        state = self._state
        used = self._weights_to_keep() | {state.reconciler.reached.version}
        state.versions = {name: each for name, each in state.versions.items() if name in used}
        state.fingerprints = {name: each for name, each in state.fingerprints.items() if name in used}
        if state.serving:
            state.models.add((state.current.model, state.current.revision))

    def release_unused(self) -> None:
        state = self._state
        if (keep := self._weights_to_keep()) != self._stored:
            state.shares.keep_only(keep)
            self._stores.keep_only(keep)
            self._stored = keep
        if all(info.layout for info in state.pipeline_infos.values()):  # no stage is reading any file
            for version in self._held_files.keys() - state.versions.values():
                self._held_files.pop(version).close()

    def _weights_to_keep(self) -> set[str]:
        return self._state.reconciler.weights_to_keep() | self._state.pinned_versions
