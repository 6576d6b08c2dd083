"""Checks the padded step against the ordinary one, on any kernel set and device."""

import dataclasses
from collections import Counter

import torch

from baton.common.batching.graphs import StepGraphs
from baton.common.batching.shapes import Shape
from baton.common.checkpoints.formats.awq import Awq
from baton.common.models.dense import Dense
from baton.common.models.families.llama import Llama
from benchmarks.harness import synthetic

PAGE, HIDDEN, VOCABULARY, ROWS, MAX_CONTEXT = 4, 64, 48, 8, 400
SHAPES = Shape(1, 1, 1), Shape(2, 2, 1), Shape(4, 4, 1), Shape(ROWS, 4, ROWS)


class Streams:
    """Four requests that decode in two copies of one pool: by the ordinary step, and by `graphs`."""

    def __init__(self, kernels, *, first_stage, reduce=None, group=None, family=None):
        torch.manual_seed(0)
        self.kernels, self.first_stage = kernels, first_stage
        device, dtype = kernels.device, kernels.dtype
        fields = {"dtype": str(dtype).removeprefix("torch."), "format": Awq(group) if group else Dense()}
        fields["family"] = family or Llama()
        # With `reduce`, this is the first of two ranks, so that the layers sum their results.
        tp = 2 if reduce else 1
        config = synthetic.config(2 * tp, tp, 32, HIDDEN, 96, windows=(0, 9), vocab_size=tp * VOCABULARY, **fields)
        self.weights = synthetic.weights(kernels, config, tp=tp)
        self.contexts = [3, 140, 1, 15]
        self.tables = synthetic.scattered_blocks([context + 16 for context in self.contexts], PAGE)
        self.pool = synthetic.filled_pool(kernels, 2, self.contexts, self.tables, PAGE, 1, 32, dtype)
        self.twin = dataclasses.replace(self.pool, keys=self.pool.keys.clone(), values=self.pool.values.clone())
        self.program, self.twin_program = (
            synthetic.program(kernels, self.weights, pool, reduce) for pool in (self.pool, self.twin)
        )
        whole = synthetic.batch([(1, context) for context in self.contexts], self.tables, PAGE, device)
        self.block_tables, self.table_rows = whole.block_tables, whole.table_rows
        outputs = torch.empty(ROWS, HIDDEN, dtype=dtype, device=device)
        self.graphs = StepGraphs(
            lambda inputs, batches: self.step(inputs, *batches, self.twin_program),
            self.inputs(ROWS),
            outputs,
            [self.block_tables],
            SHAPES,
            MAX_CONTEXT,
        )

    def inputs(self, rows):
        if self.first_stage:
            return torch.randint(VOCABULARY, (rows,)).to(self.kernels.device)
        return torch.randn(rows, HIDDEN).to(self.kernels.device, self.kernels.dtype)

    def step(self, inputs, batch, program):
        hidden = self.kernels.embed(self.weights.embedding, inputs) if self.first_stage else inputs
        return program.run(hidden, [batch])

    def plan(self, rows):
        """`rows` names a request once for each of its tokens."""
        counts = Counter(rows)
        for request in rows:
            self.contexts[request] += 1
        spans = [(count, self.contexts[request]) for request, count in counts.items()]
        batch = synthetic.batch(spans, [self.tables[request] for request in counts], PAGE, self.kernels.device)
        batch = dataclasses.replace(batch, block_tables=self.block_tables, table_rows=self.table_rows[list(counts)])
        return self.inputs(len(rows)), batch

    def check(self, schedule, tolerance):
        """All steps are launched before any result is read, so a result that a later step overwrites shows."""
        steps = [self.plan(requests) for requests in schedule]
        assert all(self.graphs.fits(batch) for _, batch in steps)
        padded = [self.graphs.run(inputs, [batch]) for inputs, batch in steps]
        ordinary = [self.step(inputs, batch, self.program) for inputs, batch in steps]
        torch.testing.assert_close(padded, ordinary, rtol=tolerance, atol=tolerance)
        for store, twin in ((self.pool.keys, self.twin.keys), (self.pool.values, self.twin.values)):
            torch.testing.assert_close(twin, store, rtol=tolerance, atol=tolerance, equal_nan=True)
