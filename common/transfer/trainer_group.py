"""One host's ranks in a trainer's process group, from which they only receive.

Trainers make that group with SGLang's `init_custom_process_group`, or a copy of it. So the keys under which its ranks
meet have the same prefixes as there.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from baton.common.checkpoints.store_format import head_for_received
from baton.common.transfer.groups import gloo_group, nccl_group
from baton.kernels.cpu.memory import HUGE_PAGE, make_resident, mapped_file

_NAN_BYTE = 0xFF  # in every type of float, if it fills the number
_LAST_BYTES = 4


class TrainerGroup:
    def __init__(
        self,
        name: str,
        master: tuple[str, int],
        ranks: Sequence[int],
        size: int,
        *,
        backend: str,
        host: str,
        timeout: float,
    ) -> None:
        """Waits for every rank. With NCCL, this process must see one GPU for each of `ranks`."""
        limit = timedelta(seconds=timeout)
        self._threads = ThreadPoolExecutor(len(ranks))  # ranks pass tensors on to each other, so they run at once
        self._devices = [torch.device("cpu")] * len(ranks)
        if backend == "nccl":
            self._devices = [torch.device("cuda", index) for index in range(len(ranks))]

        def join(rank: int, device: torch.device) -> Any:
            store: Store = TCPStore(*master, size, is_master=False, timeout=limit)
            for prefix in (name, f"{name}/", f"{device.type}/"):
                store = PrefixStore(prefix, store)
            if device.type == "cuda":
                return nccl_group(store, rank, size, device, limit)
            return gloo_group(store, rank, size, host, limit)

        self._groups = list(self._threads.map(join, ranks, self._devices))

    def receive(self, sizes: Sequence[int], offsets: Sequence[int | None], store: Path | None, end: int) -> None:
        """Takes one broadcast of each size. Those with an offset go there in the `store`, which they fill to `end`."""
        targets = _targets(sizes, offsets, store, end) if store else [None] * len(sizes)
        only_the_first_keeps = [targets] + [[None] * len(sizes)] * (len(self._groups) - 1)
        ranks = zip(self._groups, self._devices, only_the_first_keeps, strict=True)
        for taking in [self._threads.submit(_take, group, device, sizes, own) for group, device, own in ranks]:
            taking.result()
        torch.cuda.empty_cache()  # for the next group's receiver. It does nothing where CUDA has not started.


def _targets(sizes: Sequence[int], offsets: Sequence[int | None], store: Path, end: int) -> list[torch.Tensor | None]:
    start = min((offset for offset in offsets if offset is not None), default=end - 1)
    with store.open("r+b", buffering=0) as file:
        os.ftruncate(file.fileno(), end + -end % HUGE_PAGE)
        file.write(head_for_received(end))
        memory = mapped_file(file.fileno(), start, end, writable=True)
    make_resident(memory)
    places = zip(offsets, sizes, strict=True)
    return [None if offset is None else memory[offset - start :][:size] for offset, size in places]


def _take(group: Any, device: torch.device, sizes: Sequence[int], targets: Sequence[torch.Tensor | None]) -> None:
    from_trainer: Any = dist.BroadcastOptions()
    from_trainer.rootRank = 0
    scratch = torch.empty(max(sizes, default=0), dtype=torch.uint8, device=device)  # all that the plan allows a GPU
    for size, target in zip(sizes, targets, strict=True):
        buffer = target
        if buffer is None or device.type == "cuda":
            buffer = scratch[:size]
        # gloo accepts a message that is too short. This NaN then stays, and the update is refused for it.
        buffer[-_LAST_BYTES:] = _NAN_BYTE
        group.broadcast([buffer], from_trainer).wait()
        if target is not None and target is not buffer:
            target.copy_(buffer)
    if device.type == "cuda":  # NCCL's `wait` holds up only the stream
        torch.cuda.current_stream(device).synchronize()
