"""All that differs between the three kinds of cluster, once one runs. `deploy/engine/joining.py` picks the kind.

        Ray                             The supervisor runs            The cluster ends
Plain   its own, on this machine        in the engine's Ray driver     with the engine
OnRay   one that others have started    in the engine's Ray driver     with the engine
Named   one that others have started    as an actor on Ray's head      with `baton stop`
"""

import math
import os
import secrets
import signal
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import psutil
from ray.util.placement_group import get_placement_group, placement_group_table, remove_placement_group

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.source import is_folder
from baton.common.transfer.credentials import Credentials, between_hosts
from baton.deploy.cluster.scratch import ScratchKeeper
from baton.deploy.cluster.stores import OwnStores, RemoteStores, Stores


class Mode:
    """By default, hosts are reached only through Ray, and nothing outlives the supervisor. A mode holds no state."""

    cpus_per_rank: ClassVar[float] = 1
    hosts_may_join: ClassVar[bool] = True
    router_lease: ClassVar[float] = math.inf
    """Seconds after which a silent router is forgotten. A cluster's only router is silent only while it is paused."""

    # Hosts

    def credentials(self, secret: str) -> Credentials:
        return between_hosts(secret)

    def stores(self, timeout: float) -> Stores:
        return RemoteStores(timeout, detached=False)

    def scratch_keeper(self, folder: Path) -> ScratchKeeper | None:
        return None

    def name_for_stages(self, model: str) -> str:
        return model

    def hold_weights(self, checkpoint: PinnedCheckpoint) -> AbstractContextManager[PinnedCheckpoint]:
        """Meanwhile, stages can load them even if their files are deleted."""
        return nullcontext(checkpoint)

    def is_stopped(self, pid: int) -> bool:
        """Whether a stage's process is known to have been stopped by a signal."""
        return False

    def kill(self, pid: int) -> None:
        """Ray only asks a process to exit. A frozen one cannot, and would keep its memory."""

    # Lifetimes

    def group_name(self, pipeline: str) -> str:
        """By which a later supervisor finds an epoch's actors. It is empty if there is never a later one."""
        return ""

    def lifetime(self, name: str) -> dict[str, Any]:
        """Ray's options for an actor or a placement group."""
        return {}

    def remove_groups(self, keep: Collection[str] = ()) -> None:
        """Those that an earlier supervisor has left, but for the ones with these names."""


class Plain(Mode):
    cpus_per_rank = 0.001  # its Ray declares few CPUs, since Ray starts a process for each
    hosts_may_join = False

    def credentials(self, secret: str) -> Credentials:
        return Credentials(secret)

    def stores(self, timeout: float) -> Stores:
        return OwnStores()

    def scratch_keeper(self, folder: Path) -> ScratchKeeper:
        return ScratchKeeper(folder)

    def name_for_stages(self, model: str) -> str:
        """Ray's processes have another home."""
        return os.path.abspath(os.path.expanduser(model)) if is_folder(model) else model

    def hold_weights(self, checkpoint: PinnedCheckpoint) -> AbstractContextManager[PinnedCheckpoint]:
        return checkpoint.with_weights_held()

    def is_stopped(self, pid: int) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(pid).status() == psutil.STATUS_STOPPED
        return False

    def kill(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class OnRay(Mode):
    pass


@dataclass(frozen=True)
class Named(Mode):
    cluster: str

    router_lease = 10.0

    def stores(self, timeout: float) -> Stores:
        return RemoteStores(timeout, detached=True)

    def group_name(self, pipeline: str) -> str:
        return f"baton/{self.cluster}/{pipeline}/{secrets.token_hex(4)}"

    def lifetime(self, name: str) -> dict[str, Any]:
        return {"name": name, "lifetime": "detached"}

    def remove_groups(self, keep: Collection[str] = ()) -> None:
        """Ray ends the actors in a placement group with it."""
        for entry in placement_group_table().values():
            name = entry["name"]
            if name.startswith(f"baton/{self.cluster}/") and name not in keep and entry["state"] != "REMOVED":
                with suppress(ValueError):  # it has just gone
                    remove_placement_group(get_placement_group(name))
