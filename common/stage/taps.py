"""Copies the residual stream at the places that an EAGLE-3 head or MTP layers read.

The copies ride behind the stream in each row of the activations, so they reach the last stage with no other message.
An indexer's choice rides behind them, and is taken off before they are seen here.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from baton.common.models.layer import Layer
from baton.kernels.interface import Batch
from baton.kernels.program import Program


class TappedProgram(Program):
    def __init__(
        self, compile_part: Callable[[Sequence[Layer]], Program], layers: Sequence[Layer], taps: Sequence[int]
    ) -> None:
        config, first = layers[0].config, layers[0].index
        self._hidden_size = config.hidden_size
        own = {tap - first for tap in taps if 0 < tap - first <= len(layers)}
        self._parts = []
        for start, end in pairwise(sorted({0, *own, len(layers)})):
            self._parts.append((compile_part(layers[start:end]), end in own))

    def run(self, hidden: Tensor, batches: Sequence[Batch], keep: Tensor | None = None) -> Tensor:
        assert keep is None, "the head reads every row"
        copies = [hidden[:, self._hidden_size :]]
        stream = hidden[:, : self._hidden_size].contiguous()
        for program, is_tapped in self._parts:
            stream = program.run(stream, batches)
            if is_tapped:
                copies.append(stream.clone())
        return torch.cat([stream, *copies], dim=1)
