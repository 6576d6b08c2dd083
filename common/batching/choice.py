"""Gives a step the room for an indexer's choice, and takes that choice over a stage's edge where layers share it.

It rides at the end of each row of the activations, behind a drafter's taps, and `activation_width` counts both. Each
position is the bits of two activations, so no type rounds it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.common.messages import Range
from baton.common.models.config import ModelConfig
from baton.kernels.interface import Batch
from baton.kernels.program import Program

_INTEGER_OF_TWO = {2: torch.int32, 4: torch.int64}  # by an activation's bytes


def with_choice(program: Program, config: ModelConfig, layers: Range) -> Program:
    """`program` runs that range of the model's layers."""
    if not config.family.chosen_tokens():
        return program
    takes, gives = map(config.family.shares_choice, layers)
    return ChoosingProgram(program, config.family.chosen_tokens(), takes=takes, gives=gives)


class ChoosingProgram(Program):
    def __init__(self, program: Program, top_k: int, *, takes: bool, gives: bool) -> None:
        self._program, self._top_k = program, top_k
        self._takes, self._gives = takes, gives

    def run(self, hidden: Tensor, batches: Sequence[Batch], keep: Tensor | None = None) -> Tensor:
        integer = _INTEGER_OF_TWO[hidden.itemsize]
        if self._takes:
            edge = hidden.shape[1] - 2 * self._top_k
            chosen = hidden[:, edge:].clone(memory_format=torch.contiguous_format).view(integer).int()
            hidden = hidden[:, :edge].contiguous()
        else:
            chosen = hidden.new_zeros(len(hidden), self._top_k, dtype=torch.int32)
        hidden = self._program.run(hidden, [replace(batch, chosen=chosen) for batch in batches], keep)
        if not self._gives:
            return hidden
        if keep is not None:
            chosen = chosen[keep]
        return torch.cat([hidden, chosen.to(integer).view(hidden.dtype)], dim=1)
