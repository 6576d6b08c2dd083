"""Lays a step's works out as rows, in the tensors that kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.common.messages import Work
from baton.common.stage.tables import BlockTables
from baton.common.stage.upload import upload
from baton.kernels.interface import Batch


@dataclass(frozen=True, slots=True)
class LogitRows:
    """The rows that the last stage needs logits for."""

    keep: list[int]  # rising
    sampled: list[int]  # this and the next count within `keep`
    scored: list[int]


def build_batch(works: Sequence[Work], tables: BlockTables, *, row_by_row: bool = False) -> Batch:
    """Its cost follows the step's tokens, however long their contexts are.

    `row_by_row` makes each token a sequence of its own, so that a step with drafts has the shape of one without.
    """
    counts = np.array([len(work.tokens) for work in works], np.int32)
    contexts = np.array([work.start + len(work.tokens) for work in works], np.int32)
    table_rows = np.array([tables.row(work.request, work.start + len(work.tokens)) for work in works], np.int32)
    query_starts = np.zeros(len(works) + 1, np.int32)
    np.cumsum(counts, out=query_starts[1:])
    positions = np.arange(query_starts[-1], dtype=np.int32) + np.repeat(contexts - query_starts[1:], counts)
    slots = tables.slots(np.repeat(table_rows, counts), positions)
    rope_rows = positions
    if any(offsets := [work.rope_offset for work in works]):
        rope_rows = positions + np.repeat(offsets, counts)
    if row_by_row:
        table_rows, contexts = np.repeat(table_rows, counts), positions + 1
        counts, query_starts = np.ones_like(positions), np.arange(len(positions) + 1, dtype=np.int32)
    device = tables.on_device.device
    return Batch(
        positions=upload(rope_rows, device, np.int32),
        slots=upload(slots, device, np.int32),
        query_starts=upload(query_starts, device, np.int32),
        context_lengths=upload(contexts, device, np.int32),
        block_tables=tables.on_device,
        table_rows=upload(table_rows, device, np.int32),
        max_query=int(counts.max()),
        max_context=int(contexts.max()),
    )


def logit_rows(works: Sequence[Work]) -> LogitRows:
    keep: list[int] = []
    sampled: list[int] = []
    scored: list[int] = []
    end = 0
    for work in works:
        first, end = end, end + len(work.tokens)
        if work.targets:
            scored += range(len(keep), len(keep) + len(work.targets))
            keep += range(first, first + len(work.targets))
        if work.sample:
            for row in range(end - 1 - work.drafted, end):
                if not keep or keep[-1] != row:
                    keep.append(row)
                sampled.append(len(keep) - 1)
    return LogitRows(keep, sampled, scored)
