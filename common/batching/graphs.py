"""A step over fixed buffers, padded to one of a few shapes, so that a GPU replays it as one graph.

Kernels read which rows each sequence has from the device. So a graph serves any mix of tokens, drafts and prompts.

Everything happens in the order of one stream. So the next step may be launched while this one runs: its
inputs reach the buffers only after this replay, and this one's result has been copied out before the next.
"""

import gc
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from baton.common.batching.shapes import Shape
from baton.kernels.interface import Batch

Pass = Callable[[Tensor, Sequence[Batch]], Tensor]
"""Tokens or activations to activations, one row for each. It may overwrite its input, and never waits for the host."""


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs are captured again at each update, and cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class StepGraphs:
    """Until `capture`, and always on a CPU, the same padded step runs eagerly."""

    def __init__(
        self,
        step: Pass,
        inputs: Tensor,
        outputs: Tensor,
        tables: Sequence[Tensor],
        shapes: Sequence[Shape],
        max_context: int,
    ) -> None:
        """`inputs` and `outputs` become the fixed buffers, and have the rows of the largest shape.

        `tables` are the block tables of every step, which are read where they are.
        """
        self._step = step
        self._shapes = shapes
        self._max_context = max_context
        self._inputs, self._outputs = inputs, outputs
        rows, zeros = len(inputs), partial(torch.zeros, dtype=torch.int32, device=inputs.device)
        self._positions, self._slots, self._contexts = zeros(rows), zeros(len(tables), rows), zeros(rows)
        self._tables, self._table_rows = tables, zeros(rows)
        self._tentative = zeros(rows)
        self._lone_starts = torch.arange(rows + 1, dtype=torch.int32, device=inputs.device)
        self._ragged_starts = zeros(rows + 1)
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}

    def fits(self, batch: Batch) -> bool:
        return self._shape_for(batch) is not None

    def run(self, inputs: Tensor, batches: Sequence[Batch], keep: Tensor | None = None) -> Tensor:
        """What the step would give for batches that fit, or the rows of it in `keep`. That is the caller's to keep."""
        batch = batches[0]
        shape = self._shape_for(batch)
        assert shape is not None
        rows, sequences = len(inputs), len(batch.table_rows)
        self._inputs[:rows].copy_(inputs)
        self._positions[:rows].copy_(batch.positions)
        for each, slots, table in zip(batches, self._slots, self._tables, strict=True):
            assert each.block_tables is table, "a graph reads the tables that it was captured with"
            slots[:rows].copy_(each.slots)
        self._contexts[:sequences].copy_(batch.context_lengths)
        self._table_rows[:sequences].copy_(batch.table_rows)
        if batch.tentative is not None:
            self._tentative[:sequences].copy_(batch.tentative)
        if shape.max_query > 1:
            self._ragged_starts[: sequences + 1].copy_(batch.query_starts)
        self._pad(rows, sequences, shape)
        if shape in self._graphs:
            self._graphs[shape].replay()
        else:
            self._padded(shape)
        return self._outputs[:rows].clone() if keep is None else self._outputs.index_select(0, keep)

    def capture(self) -> None:
        """Writes no KV. Call it before any link is up, and on all ranks of a stage together."""
        device = self._inputs.device
        if device.type != "cuda":
            return
        # As a graph dies, torch frees its stream's cuBLAS workspace, which all the graphs of that stream use.
        # So the old ones must be gone before the first new one is made.
        assert not self._graphs, "new graphs would use the workspace that these free"
        gc.collect()
        pool = torch.cuda.graph_pool_handle()
        stream = _capture_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        # Largest first, so that each later graph fits in the memory of the first. Only one ever runs at a time.
        for shape in sorted(self._shapes, reverse=True):
            with torch.cuda.stream(stream):
                self._pad(0, 0, shape)
                self._padded(shape)  # compiling kernels and giving cuBLAS its workspace cannot be captured
            graph = torch.cuda.CUDAGraph()
            # In the default mode, NCCL's watchdog or any other thread that touches CUDA would spoil the capture.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._padded(shape)
            self._graphs[shape] = graph
        torch.cuda.current_stream(device).wait_stream(stream)

    def _shape_for(self, batch: Batch) -> Shape | None:
        if batch.max_context > self._max_context:
            return None
        step = Shape(len(batch.positions), len(batch.table_rows), batch.max_query)
        return next((shape for shape in self._shapes if shape.holds(step)), None)

    def _pad(self, rows: int, sequences: int, shape: Shape) -> None:
        """Padding may keep the positions and table rows of an earlier step, which are still in range."""
        if rows < shape.rows:
            self._inputs[rows : shape.rows].zero_()
            self._slots[:, rows : shape.rows].fill_(-1)
        if sequences < shape.sequences:
            self._contexts[sequences : shape.sequences].zero_()
        if shape.max_query > 1:  # the first sequence of padding owns the spare rows, and the others none
            self._ragged_starts[sequences + 1 : shape.sequences + 1].fill_(shape.rows)

    def _padded(self, shape: Shape) -> None:
        """All that it hands the kernels from the host follows from `shape`, so a graph holds nothing of one step."""
        rows, sequences, max_query = shape
        starts = self._lone_starts if max_query == 1 else self._ragged_starts
        batch = partial(
            Batch,
            positions=self._positions[:rows],
            query_starts=starts[: sequences + 1],
            context_lengths=self._contexts[:sequences],
            table_rows=self._table_rows[:sequences],
            max_query=max_query,
            max_context=self._max_context,
            tentative=self._tentative[:sequences],
        )
        batches = [batch(slots=self._slots[at, :rows], block_tables=table) for at, table in enumerate(self._tables)]
        self._outputs[:rows].copy_(self._step(self._inputs[:rows], batches))
