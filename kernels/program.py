"""A stage's layers as one list of operations, run call by call. On a GPU, a graph captures those calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from baton.kernels.interface import Batch, Kernels, Place
from baton.kernels.operands import Operands, Reduce
from baton.kernels.operations import RESIDUAL, Add, Attention, LatentAttention, Operation, RmsNorm, Stateful, Value

Layers = Sequence[Sequence[Operation]]


class Program(ABC):
    """A stage's layers, with their weights and their state."""

    @abstractmethod
    def run(self, hidden: Tensor, batches: Sequence[Batch], keep: Tensor | None = None) -> Tensor:
        """Run the layers on `hidden`, which is overwritten, and store their state.

        `keep` lists, as rising int64, the only rows that the caller wants back. The last layer then does
        little more than store the state of the others.
        """


class KernelSet(Kernels):
    """Kernels that also run whole layers: call by call, unless the set has a faster way."""

    def compile(
        self, layers: Layers, weights: Mapping[str, Any], places: Mapping[str, Place], reduce: Reduce | None = None
    ) -> Program:
        """`places` has each state that the operations name. `reduce` sums a partial result over the TP ranks."""
        return EagerProgram(self, layers, weights, places, reduce)


@dataclass(frozen=True, slots=True)
class Instruction:
    operation: Operation
    live: frozenset[Value]  # the values that are still needed after it, besides the residual stream
    last_stateful: bool  # from its result on, only the rows that the caller keeps matter


def schedule(layers: Layers) -> list[Instruction]:
    """Join the layers, and work out from the end how long each value is needed."""
    instructions = []
    live: frozenset[Value] = frozenset()
    stateful_follows = False
    for operations in reversed(layers):
        for operation in reversed(operations):
            stateful = isinstance(operation, Stateful)
            instructions.append(Instruction(operation, live, stateful and not stateful_follows))
            stateful_follows |= stateful
            live = live - {operation.output} | {value for value in operation.inputs if value.number != RESIDUAL}
    if instructions and not stateful_follows:  # layers that keep nothing can drop rows at once
        instructions[-1] = replace(instructions[-1], last_stateful=True)
    return instructions[::-1]


class EagerProgram(Program):
    def __init__(
        self,
        kernels: Kernels,
        layers: Layers,
        weights: Mapping[str, Any],
        places: Mapping[str, Place],
        reduce: Reduce | None = None,
    ) -> None:
        self._kernels, self._weights, self._places, self._reduce = kernels, weights, places, reduce
        # Values go by their numbers from here on: this loop is on a GPU's critical path during prefill.
        self._instructions = [
            (each, [value.number for value in each.operation.inputs], [RESIDUAL, *(v.number for v in each.live)])
            for each in _fuse_adds_into_norms(schedule(layers))
        ]

    def run(self, hidden: Tensor, batches: Sequence[Batch], keep: Tensor | None = None) -> Tensor:
        operands = Operands(self._kernels, self._weights, self._places, batches, self._reduce)
        values = {RESIDUAL: hidden}
        for instruction, inputs, live in self._instructions:
            operation = instruction.operation
            narrows = instruction.last_stateful and keep is not None
            is_last = narrows and keep is not None and not len(keep)
            if not (is_last and isinstance(operation, Attention | LatentAttention)):  # which store nothing
                values[operation.output.number] = operation.run(operands, *[values[n] for n in inputs])
            if is_last:
                return hidden[:0]
            values = {number: values[number][keep] if narrows else values[number] for number in live}
        return values[RESIDUAL]


def _fuse_adds_into_norms(instructions: list[Instruction]) -> list[Instruction]:
    """A norm can add on its way over a row, which saves a launch."""
    fused: list[Instruction] = []
    for instruction in instructions:
        norm = instruction.operation
        if fused and isinstance(norm, RmsNorm):
            add = fused[-1].operation
            if isinstance(add, Add) and norm.inputs == (add.output,):
                fused[-1] = replace(instruction, operation=replace(norm, inputs=add.inputs))
                continue
        fused.append(instruction)
    return fused
