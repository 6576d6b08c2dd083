"""Lays a step's works out as rows, in the tensors that kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from baton.common.batching.tables import BlockTables
from baton.common.batching.upload import upload
from baton.common.messages import Work
from baton.kernels.interface import Batch


@dataclass(frozen=True, slots=True)
class LogitRows:
    """The rows that the last stage needs logits for."""

    keep: list[int]  # rising
    sampled: list[int]  # this and the next count within `keep`
    scored: list[int]


def build_batches(works: Sequence[Work], tables: BlockTables, *, row_by_row: bool = False) -> list[Batch]:
    """One for each table. Their cost follows the step's tokens, however long their contexts are.

    `row_by_row` makes each token a sequence of its own, so that a step with drafts has the shape of one without.
    """
    counts = np.array([len(work.tokens) for work in works], np.int32)
    contexts = np.array([work.start + len(work.tokens) for work in works], np.int32)
    table_rows = np.array([tables.row(work.request, work.start + len(work.tokens)) for work in works], np.int32)
    query_starts = np.zeros(len(works) + 1, np.int32)
    np.cumsum(counts, out=query_starts[1:])
    positions = np.arange(query_starts[-1], dtype=np.int32) + np.repeat(contexts - query_starts[1:], counts)
    replayed = np.repeat(replays, counts) if any(replays := [work.replays for work in works]) else None
    slots = tables.slots(np.repeat(table_rows, counts), positions, replayed)
    rope_rows = positions
    if any(offsets := [work.rope_offset for work in works]):
        rope_rows = positions + np.repeat(offsets, counts)
    if row_by_row:
        table_rows, contexts = np.repeat(table_rows, counts), positions + 1
        counts, query_starts = np.ones_like(positions), np.arange(len(positions) + 1, dtype=np.int32)
    upload_int32 = partial(upload, device=tables.device, dtype=np.int32)
    tentative = upload_int32([work.drafted + work.sample for work in works]) if tables.has_snapshots else None
    batch = partial(
        Batch,
        positions=upload_int32(rope_rows),
        query_starts=upload_int32(query_starts),
        context_lengths=upload_int32(contexts),
        table_rows=upload_int32(table_rows),
        max_query=int(counts.max()),
        max_context=int(contexts.max()),
        tentative=tentative,
    )
    all_slots = upload_int32(slots)
    return [batch(slots=all_slots[number], block_tables=table) for number, table in enumerate(tables.on_device)]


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
