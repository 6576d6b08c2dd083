"""Lays a step's works out as rows, in the tensors that kernels read."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from baton.common.batching.tables import BlockTables
from baton.common.batching.upload import upload, upload_rows
from baton.common.messages import Work
from baton.kernels.interface import Batch


@dataclass(frozen=True, slots=True)
class LogitRows:
    """The rows that the last stage needs logits for."""

    keep: list[int]  # rising
    sampled: list[int]  # this and the next count within `keep`
    scored: list[int]


def build_batches(works: Sequence[Work], tables: BlockTables) -> list[Batch]:
    """One for each table. Their cost follows the step's tokens, however long their contexts are.

    It counts in lists. On a CPU the weights have swept the caches, and then each kind of call into NumPy or torch takes
    longer than all the arithmetic of a decode step.
    """
    positions: list[int] = []
    token_rows: list[int] = []  # each token's row of the tables
    query_starts, contexts, table_rows = [0], [], []
    for work in works:
        count = len(work.tokens)
        context = work.start + count
        row = tables.row(work.request, context)
        positions += range(work.start, context)
        token_rows += [row] * count
        query_starts.append(len(positions))
        contexts.append(context)
        table_rows.append(row)
    replayed = None
    if any(work.replays for work in works):
        replayed = np.array([work.replays for work in works for _ in work.tokens])
    rope_rows = position_array = np.array(positions, np.int32)
    slots = tables.slots(np.array(token_rows, np.int32), position_array, replayed)
    if any(work.rope_offset for work in works):
        offsets = [work.rope_offset for work in works for _ in work.tokens]
        rope_rows = position_array + np.array(offsets, np.int32)

    upload_int32 = partial(upload, device=tables.device, dtype=np.int32)
    tentative = upload_int32([work.drafted + work.sample for work in works]) if tables.has_snapshots else None
    batch = partial(
        Batch,
        positions=upload_int32(rope_rows),
        query_starts=upload_int32(query_starts),
        context_lengths=upload_int32(contexts),
        table_rows=upload_int32(table_rows),
        max_query=max(map(operator.sub, query_starts[1:], query_starts)),
        max_context=max(contexts),
        tentative=tentative,
    )
    all_slots = upload_rows(slots, tables.device)
    return [batch(slots=own, block_tables=table) for own, table in zip(all_slots, tables.on_device, strict=True)]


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
