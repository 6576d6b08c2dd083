"""The process of one shard, as the launcher drives it: `host`, `load`, `start`, then `pulse` until it is killed.

Ray wraps a role's subclass. The launcher imports this module too, so torch is imported only inside `load`.
"""

import gc
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.common import messages as m
from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.received import within_store
from baton.common.models.config import ModelConfig
from baton.common.models.parameters import Parameter
from baton.common.options import ResolvedOptions
from baton.common.payload import Payload
from baton.common.plan import host
from baton.common.plan.flow import window_bytes
from baton.common.plan.limits import scheduler_limits
from baton.common.plan.memory import PipelinePlan
from baton.common.plan.packing import packed_dtype
from baton.common.plan.sharing import uses_store
from baton.common.runtime.heap import keep_large_buffers_off_the_heap
from baton.common.runtime.worker import HeadWorker, Inbox, Pulse, Stores, Worker
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.driver import Driver
from baton.common.scheduler.limits import Limits
from baton.common.tiers.key import CacheKey, describe_platform
from baton.common.transfer.control import ControlServer, FromRouter
from baton.common.transfer.credentials import Credentials
from baton.common.transfer.mailbox import Deliver, Mailbox
from baton.common.transfer.nccl import configure_nccl
from baton.kernels.cpu.cores import CoreShare

if TYPE_CHECKING:
    import torch

    from baton.common.stage.load import ShardSource
    from baton.common.stage.runner import Runner
    from baton.common.stage.sampler import Sampler
    from baton.common.transfer.groups import TensorGroup

log = logging.getLogger(__name__)

_RENDEZVOUS_SECONDS = 300.0
_CLOSE_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class Assignment:
    """What a shard is told when it is made."""

    pipeline: str
    index: int
    config: ModelConfig
    options: ResolvedOptions
    credentials: Credentials
    log_level: str

    @property
    def name(self) -> str:
        return f"{self.pipeline}/{self.index}"


@dataclass(frozen=True)
class Host:
    """Where a shard has landed."""

    address: str
    pid: int
    cpus: int
    device: str  # equal for shards that share memory
    device_bytes: int
    node: str = ""  # Ray's id
    memory_bytes: int = 0  # the host's own


@dataclass(frozen=True)
class Loaded:
    address: str
    kernels: str
    fingerprint: str
    platform: str = ""  # as the cache key names it


def _import_torch() -> None:
    """This import is most of a small stage's start. Garbage collection would slow it by a fifth, and free little."""
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


class StageActor(ABC):
    def __init__(self, assignment: Assignment, checkpoint: PinnedCheckpoint) -> None:
        self.assignment = assignment
        self.checkpoint = checkpoint
        self.inbox = Inbox()
        self._error: str | None = None
        self._loaded_bytes = 0
        self._changing = threading.Lock()  # a dead supervisor's last call may still be running
        logger = logging.getLogger("baton")
        logger.setLevel(assignment.log_level.upper())
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"%(levelname)s {assignment.name}: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False

    @abstractmethod
    def make_scheduler(self, layout: m.Layout, limits: Limits) -> Scheduler[Any]: ...

    def make_sampler(self, device: "torch.device") -> "Sampler":
        raise NotImplementedError("this role does not sample")

    def host(self, address: str) -> Host:
        """`address` is the one at which other hosts reach this one."""
        self._address = address
        if self.assignment.options.device == "cuda":
            configure_nccl(address, self.assignment.options.watchdog_timeout)
            from baton.common.runtime.gpu import describe_gpu

            device, size = describe_gpu()
        else:
            device, size = address, host.memory_bytes()
        return Host(address, os.getpid(), host.cpu_count(), device, size, memory_bytes=host.memory_bytes())

    def rendezvous(self) -> str:
        """Where the other ranks of this stage meet this one."""
        from baton.common.transfer.groups import Rendezvous

        self._rendezvous = Rendezvous(self._address)
        return self._rendezvous.address

    def load(
        self,
        plan: PipelinePlan,
        threads: int,
        share: CoreShare | None,
        rendezvous: str | None,
        store: Path | None = None,
    ) -> Loaded:
        """Load the weights through the host's store, make the pool and try the worst step."""
        self.plan = plan
        self._store, self._threads = store, threads
        keep_large_buffers_off_the_heap()
        _import_torch()
        group = self._join(rendezvous) if rendezvous else None
        self.model = self.make_model(threads, share, group)
        if rendezvous and group:
            from baton.common.transfer.groups import wait_for_all_ranks

            wait_for_all_ranks(rendezvous, group.size)
        self.model.warm_up()
        platform = describe_platform(self.model.kernels_name, self.model.device)
        self.cache_key = CacheKey(self.assignment.options, plan.paging, lambda: self.model.fingerprint, platform)
        self._stores = self.open_stores()
        self.mailbox = self.make_mailbox(self._deliver)
        return Loaded(self.mailbox.address, self.model.kernels_name, self.model.fingerprint, platform)

    def _join(self, rendezvous: str) -> "TensorGroup":
        import torch

        from baton.common.transfer.groups import join_group

        options = self.assignment.options
        rank = self.plan.shards[self.assignment.index].rank
        size = options.tp(self.plan.role)
        device = torch.device("cuda:0" if options.device == "cuda" else "cpu")
        # Generous, since ranks compile their kernels at different speeds. The watchdog is what catches a lost rank.
        timeout = max(_RENDEZVOUS_SECONDS, options.watchdog_timeout)
        return join_group(rendezvous, rank, size, host=self._address, device=device, timeout=timeout)

    def make_model(self, threads: int, share: CoreShare | None, group: "TensorGroup | None") -> "Runner":
        from baton.common.stage.load import load_model

        given = self.assignment
        checkpoint, store = self._on_this_host(self.checkpoint, self._store)
        if share:
            Path(share.path).parent.mkdir(mode=0o700, exist_ok=True)
            Path(share.path).touch(0o600)
        if self._store and not store:
            log.info("This host has too little memory for a spare copy of the weights, so keep the model's files.")
        sampler = self.make_sampler if self.plan.role == "decode" else None
        return load_model(
            checkpoint,
            given.options,
            self.plan,
            given.index,
            threads=threads,
            share=share,
            sampler=sampler,
            group=group,
            store=store,
            on_loaded=self._count_loaded,
        )

    def _on_this_host(self, checkpoint: PinnedCheckpoint, store: Path | None) -> tuple[PinnedCheckpoint, Path | None]:
        """With the store, if packed weights are kept there."""
        given = self.assignment
        checkpoint = within_store(checkpoint.on_this_host(), store)
        if not uses_store(given.config, given.options, host.memory_bytes()):
            return checkpoint, None
        return checkpoint, store

    def open_stores(self) -> Stores:
        from baton.common.tiers.stores import open_stores

        return open_stores(self.assignment.options, self.plan, self.assignment.index, self.cache_key)

    def _count_loaded(self, parameter: Parameter) -> None:
        self._loaded_bytes += parameter.nbytes(packed_dtype(self.assignment.options))

    def loaded_bytes(self) -> int:
        """Its answer to a heartbeat during `load`."""
        return self._loaded_bytes

    def make_mailbox(self, deliver: Deliver) -> Mailbox:
        from baton.common.transfer.zmq_mailbox import ZmqMailbox

        options, device = self.assignment.options, self.model.device

        def zmq_mailbox(deliver: Deliver) -> Mailbox:
            return ZmqMailbox(deliver, self._address, self.assignment.credentials, pinned=device.type == "cuda")

        if options.kv_transport == "zmq":
            return zmq_mailbox(deliver)
        from baton.common.transfer.torch_mailbox import TorchMailbox

        return TorchMailbox(
            zmq_mailbox,
            deliver,
            name=self.assignment.name,
            host=self._address,
            device=device,
            timeout=options.watchdog_timeout,
            window_bytes=window_bytes(options),
        )

    def _deliver(self, item: m.StageMessage | FromRouter, payload: Payload | None = None) -> None:
        self.inbox.put((item, payload))

    def start(self, layout: m.Layout) -> str | None:
        """Start the loop. The first shard returns the address at which routers reach the pipeline."""
        control = None
        if self.assignment.index:
            self.worker = Worker(layout, self.assignment.index, self.model, self.mailbox, self.inbox, self._stores)
        else:
            control = self._control = ControlServer(self._deliver, self._address, self.assignment.credentials)
            given = self.assignment
            scheduler = self.make_scheduler(layout, scheduler_limits(given.config, given.options, self.plan))
            self.worker = HeadWorker(scheduler, self.model, self.mailbox, self.inbox, self._stores)
        # Otherwise each full collection walks all of torch, and stalls every stream.
        gc.freeze()
        threading.Thread(target=self._loop, name="baton-steps", daemon=True).start()
        return control.address if control else None

    def _loop(self) -> None:
        try:
            self.worker.run()
        except Exception as error:
            log.exception("The step loop has ended")
            self._error = f"{type(error).__name__}: {error}"

    def has_unwritten(self) -> bool:
        """Whether the folder has yet to get a prompt that was answered. Only the first shard knows."""
        return self.worker.has_unwritten and not self._error

    def pulse(self) -> Pulse:
        return replace(self.worker.pulse(), error=self._error)

    # For a trainer. The first shard closes the pipeline, all are changed, and the first opens it again.

    def close(self) -> None:
        assert isinstance(self.worker, HeadWorker)
        while not self.worker.between_turns(Driver.try_to_close):
            time.sleep(_CLOSE_POLL_SECONDS)

    def fill_store(self, checkpoint: PinnedCheckpoint, store: Path) -> None:
        """All that can go wrong with new weights goes wrong here, while the old ones are untouched."""
        with self._changing:
            self._source(checkpoint, store).fill_store(self.model.kernels)

    def refit(self, checkpoint: PinnedCheckpoint, store: Path, released: Collection[str]) -> None:
        """Have those weights and a pool, but for what is `released`."""
        from baton.common.stage.refit import refit

        with self._changing:
            self.checkpoint, self._store = checkpoint, store
            refit(self.model, self._source(checkpoint, store), released)

    def open(self, version: str) -> None:
        assert isinstance(self.worker, HeadWorker)
        self.worker.between_turns(lambda driver: driver.open(version))

    def _source(self, checkpoint: PinnedCheckpoint, store: Path) -> "ShardSource":
        from baton.common.stage.load import ShardSource

        given, (checkpoint, packed_in) = self.assignment, self._on_this_host(checkpoint, store)
        return ShardSource(checkpoint, given.options, self.plan, given.index, packed_in, self._threads)
