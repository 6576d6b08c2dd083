"""The processes that are Baton's ranks in a trainer's process group: one on each host that has some.

They are no stages, so a stage's crash leaves the group whole, and a broadcast that never ends holds up no stage.
"""

import asyncio
import os
from collections.abc import Awaitable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.received import Arrival, pin_received
from baton.common.errors import UserError
from baton.common.runtime.actor import Host
from baton.common.transfer.nccl import configure_nccl
from baton.router.controls import JoinGroup

Result = TypeVar("Result")

_JOIN_SECONDS = 120.0  # for processes to start, and for the trainer to come
_LONGEST_BUCKET_SECONDS = 3600.0  # the supervisor gives up long before, and kills the process


class Receiver:
    def join(self, wish: JoinGroup, ranks: list[int], hosts: list[Host]) -> None:
        if wish.backend == "nccl":
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(f"GPU-{host.device}" for host in hosts)
            configure_nccl(hosts[0].address, _JOIN_SECONDS)
        import torch

        from baton.common.transfer.trainer_group import TrainerGroup

        torch.set_num_threads(1)
        self._group = TrainerGroup(
            wish.group,
            (wish.address, wish.port),
            ranks,
            wish.world_size,
            backend=wish.backend,
            host=hosts[0].address,
            timeout=_LONGEST_BUCKET_SECONDS,
        )

    def receive(self, sizes: list[int], offsets: list[int | None], store: Path | None, end: int) -> None:
        self._group.receive(sizes, offsets, store, end)

    def pin(self, serving: PinnedCheckpoint, arrival: Arrival, store: Path) -> PinnedCheckpoint:
        return pin_received(serving, arrival, store)


def share_ranks(wish: JoinGroup, stages: Collection[Host]) -> dict[str, list[tuple[int, Host]]]:
    """By node. SGLang has a rank for each GPU, so Baton has one for each stage process, as far as the group has room.

    NCCL takes only one rank on a GPU. Each host gets one before any gets a second.
    """
    if wish.backend == "nccl":
        stages = {host.device: host for host in stages}.values()
    on_node: dict[str, list[Host]] = {}
    for host in stages:
        on_node.setdefault(host.node, []).append(host)
    in_turn = sorted((place, node) for node, hosts in on_node.items() for place in range(len(hosts)))
    shares: dict[str, list[tuple[int, Host]]] = {}
    for rank, (place, node) in zip(range(wish.first_rank, wish.world_size), in_turn, strict=False):
        shares.setdefault(node, []).append((rank, on_node[node][place]))
    return shares


def gpus_of(wish: JoinGroup, stages: Collection[Host]) -> list[str]:
    """Those on which the group's receivers take memory."""
    if wish.backend != "nccl":
        return []
    return [host.device for share in share_ranks(wish, stages).values() for _, host in share]


class Receivers:
    """Of one group. After any failure inside the group, it is closed."""

    def __init__(self, wish: JoinGroup, stages: Collection[Host]) -> None:
        self._wish = wish
        self._shares = share_ranks(wish, stages)
        self.gpus = gpus_of(wish, stages)
        self.ranks = sum(map(len, self._shares.values()))
        self._actors: dict[str, Any] = {
            node: ray.remote(Receiver)
            .options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
            .remote()
            for node in self._shares
        }

    @property
    def nodes(self) -> list[str]:
        """None once it is closed."""
        return list(self._actors)

    async def join(self) -> None:
        calls = []
        for node, share in self._shares.items():
            ranks, hosts = [rank for rank, _ in share], [host for _, host in share]
            calls.append(self._actors[node].join.remote(self._wish, ranks, hosts))
        await self._finish(calls, _JOIN_SECONDS, f"Joining with {self.ranks} ranks from {self._wish.first_rank} on")

    async def receive(
        self, sizes: list[int], offsets: list[int | None], stores: Mapping[str, Path], end: int, timeout: float
    ) -> None:
        """A node with no store throws the tensors away."""
        calls = [actor.receive.remote(sizes, offsets, stores.get(node), end) for node, actor in self._actors.items()]
        await self._finish(calls, timeout, "The broadcast")

    async def pin(self, serving: PinnedCheckpoint, arrival: Arrival, stores: Mapping[str, Path]) -> PinnedCheckpoint:
        node = self.nodes[0]
        call = self._actors[node].pin.remote(serving, arrival, stores[node])
        (checkpoint,) = await self._finish([call], None, "Checking the weights")
        return checkpoint  # type: ignore[no-any-return]

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        self._actors = {}

    async def _finish(self, calls: Sequence[Awaitable[Result]], timeout: float | None, what: str) -> list[Result]:
        try:
            async with asyncio.timeout(timeout):
                return list(await asyncio.gather(*calls))
        except RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise UserError(*error.cause.args) from None
            problem = "failed with " + " ".join(f"{type(error.cause).__name__}: {error.cause}".split())[:300]
        except TimeoutError:
            problem = f"did not end in {timeout:.0f} s"
        except RayError:
            problem = "lost its process"
        self.close()
        raise UserError(f"{what} {problem}. Baton has left the group {self._wish.group}; make it again.")
