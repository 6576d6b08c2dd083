"""A stand-in for a CUDA graph under Triton's interpreter.

Like a graph, it keeps each launch with the grid, numbers and addresses that it had at capture, and a replay runs none
of the Python between them. So a step that depends on a host's value from the time of capture gives a wrong result.
"""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.pretend import tensors

EMPTY = {"aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty"}


class RecordedGraph(TorchDispatchMode):
    def __init__(self, step):
        from triton.runtime.interpreter import InterpretedFunction

        super().__init__()
        self._launches, launch = [], InterpretedFunction.run

        def record(*args, **kwargs):
            self._launches.append(partial(launch, *args, **kwargs))

        with patch.object(InterpretedFunction, "run", record), self:
            step()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read from the device"
        run = partial(operator, *args, **kwargs or {})
        result = run()
        if operator._schema.name in EMPTY:  # graphs share their memory, so it holds another's leavings
            self._launches.append(partial(result.fill_, torch.nan if result.is_floating_point() else 99))
        elif operator._schema.is_mutable:
            self._launches.append(run)
        elif not operator.is_view:
            self._launches.append(partial(_run_into, run, result))
        return result

    def replay(self):
        for launch in self._launches:
            launch()


def _run_into(run, recorded):
    for target, source in zip(tensors(recorded), tensors(run()), strict=True):
        target.copy_(source)


def capture(graphs):
    """What `StepGraphs.capture` does on a GPU."""
    for shape in graphs._shapes:
        graphs._pad(0, 0, shape)
        graphs._graphs[shape] = RecordedGraph(partial(graphs._padded, shape))
