"""The decode step over fixed buffers, padded to one of a few batch sizes, so that a GPU replays it as one graph.

Everything happens in the order of one stream. So the next step may be launched while this one runs: its
inputs reach the buffers only after this replay, and this one's result has been copied out before the next.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from baton.common.messages import Work
from baton.kernels.interface import Batch

Pass = Callable[[Tensor, Sequence[Batch]], Tensor]
"""Tokens or activations to activations, one row for each. It may overwrite its input, and never waits for the host."""


class DecodeGraphs:
    """Until `capture`, and always on a CPU, the same padded step runs eagerly."""

    def __init__(
        self,
        step: Pass,
        inputs: Tensor,
        outputs: Tensor,
        tables: Sequence[Tensor],
        buckets: Sequence[int],
        max_context: int,
    ) -> None:
        """`inputs` and `outputs` become the fixed buffers, and have a row for each of the last bucket's.

        `tables` are the block tables of every step, which are read where they are.
        """
        self.most_rows = buckets[-1]
        self._step = step
        self._buckets = buckets
        self._max_context = max_context
        self._inputs, self._outputs = inputs, outputs
        rows, zeros = buckets[-1], partial(torch.zeros, dtype=torch.int32, device=inputs.device)
        self._positions, self._slots, self._contexts = zeros(rows), zeros(len(tables), rows), zeros(rows)
        self._tables, self._table_rows = tables, zeros(rows)
        self._tentative = zeros(rows)
        self._starts = torch.arange(rows + 1, dtype=torch.int32, device=inputs.device)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def verifies(self, works: Sequence[Work]) -> bool:
        """Whether the works have drafts, and would fit if each of their tokens were a sequence of its own."""
        rows = sum(len(work.tokens) for work in works)
        return len(works) < rows <= self.most_rows and rows == sum(1 + work.drafted for work in works)

    def fits(self, batch: Batch) -> bool:
        rows = len(batch.table_rows)
        return batch.max_query == 1 and rows <= self.most_rows and batch.max_context <= self._max_context

    def run(self, inputs: Tensor, batches: Sequence[Batch]) -> Tensor:
        """What the step would give for batches that fit. The result is the caller's to keep."""
        batch = batches[0]
        rows = len(batch.table_rows)
        bucket = self._buckets[bisect_left(self._buckets, rows)]
        self._inputs[:rows].copy_(inputs)
        self._positions[:rows].copy_(batch.positions)
        for each, slots, table in zip(batches, self._slots, self._tables, strict=True):
            assert each.block_tables is table, "a graph reads the tables that it was captured with"
            slots[:rows].copy_(each.slots)
        self._contexts[:rows].copy_(batch.context_lengths)
        self._table_rows[:rows].copy_(batch.table_rows)
        if batch.tentative is not None:
            self._tentative[:rows].copy_(batch.tentative)
        if rows < bucket:
            self._pad(rows, bucket)
        if bucket in self._graphs:
            self._graphs[bucket].replay()
        else:
            self._padded(bucket)
        return self._outputs[:rows].clone()

    def capture(self) -> None:
        """Writes no KV. Call it before any link is up, and on all ranks of a stage together."""
        device = self._inputs.device
        if device.type != "cuda":
            return
        gc.collect()  # a dead graph that was collected in mid-capture would spoil it
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pad(0, self._buckets[-1])
        stream.wait_stream(torch.cuda.current_stream(device))
        # Largest first, so that each later graph fits in the memory of the first. Only one ever runs at a time.
        for bucket in reversed(self._buckets):
            with torch.cuda.stream(stream):
                self._padded(bucket)  # compiling kernels and giving cuBLAS its workspace cannot be captured
            graph = torch.cuda.CUDAGraph()
            # In the default mode, NCCL's watchdog or any other thread that touches CUDA would spoil the capture.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._padded(bucket)
            self._graphs[bucket] = graph
        torch.cuda.current_stream(device).wait_stream(stream)

    def _pad(self, start: int, end: int) -> None:
        """Such rows may keep the positions and table rows of an earlier step, which are still in range."""
        self._inputs[start:end].zero_()
        self._slots[:, start:end].fill_(-1)
        self._contexts[start:end].zero_()

    def _padded(self, rows: int) -> None:
        batch = partial(
            Batch,
            positions=self._positions[:rows],
            query_starts=self._starts[: rows + 1],
            context_lengths=self._contexts[:rows],
            table_rows=self._table_rows[:rows],
            max_query=1,
            max_context=self._max_context,
            tentative=self._tentative[:rows],
        )
        batches = [batch(slots=self._slots[at, :rows], block_tables=table) for at, table in enumerate(self._tables)]
        self._outputs[:rows].copy_(self._step(self._inputs[:rows], batches))
