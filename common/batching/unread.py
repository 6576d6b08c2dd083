"""Builds a step on numbers that only the device has so far, without waiting for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.common.batching.tables import BlockTables
from baton.common.batching.upload import upload
from baton.common.messages import Work
from baton.kernels.interface import Batch


def filled(numbers: Sequence[int], source: Tensor) -> Tensor:
    """The numbers on the device, each `stand_in` replaced from `source`."""
    given = upload(numbers, source.device)
    return torch.where(given < 0, source[(-1 - given).clamp_(min=0)], given)


def read_later(tensor: Tensor) -> Callable[[], list[int]]:
    """Begin a copy to the host. The result waits for it, but not for what the device is given afterwards."""
    if tensor.device.type != "cuda":
        return tensor.clone().tolist
    pinned = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return pinned.tolist()

    return read


def lagged(batches: Sequence[Batch], works: Sequence[Work], lags: Tensor, tables: BlockTables) -> list[Batch]:
    """The works' batches, with each work moved back by its lag."""
    columns = [
        (index, tables.row(work.request, work.end), position)
        for index, work in enumerate(works)
        for position in range(work.start, work.end)
    ]
    work_of_token, table_rows, planned = upload(np.array(columns).T.copy(), tables.device)
    lag_of_token = lags[work_of_token]
    positions = planned - lag_of_token
    blocks, offsets = positions // tables.page_size, positions % tables.page_size

    first = batches[0]
    rope_rows = (first.positions - lag_of_token).int()
    contexts = (first.context_lengths - lag_of_token[first.query_starts[:-1].long()]).int()
    moved = []
    for batch in batches:
        slots = batch.slots
        if not (tables.has_snapshots and batch is batches[-1]):  # a snapshot has no slots
            in_place = batch.block_tables[table_rows, blocks] * tables.page_size + offsets
            slots = torch.where(slots < 0, slots, in_place.int())
        moved.append(replace(batch, positions=rope_rows, slots=slots, context_lengths=contexts))
    return moved
