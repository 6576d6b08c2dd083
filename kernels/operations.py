"""The operations that a layer is written in, as records. Importing them needs no torch, so the plan reads them too.

An operation names its weights and its state, and `KernelSet.compile` is given both by those names. `run` is what an
operation means, in calls of a kernel set.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from baton.kernels.latent import LatentHeads, Rotation, RowForm

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.operands import Operands
    from baton.kernels.recurrence import Recurrence
    from baton.kernels.routing import Routing


@dataclass(frozen=True, slots=True)
class Value:
    """Activations of [tokens, width]. Numbers count within one layer, and 0 is the residual stream."""

    number: int
    width: int


RESIDUAL = 0


@dataclass(frozen=True)
class Operation(ABC):
    inputs: tuple[Value, ...]
    output: Value  # one of the inputs, if the operation works in place

    @abstractmethod
    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        """Returns the output."""


@dataclass(frozen=True)
class Stateful(Operation):
    """Reads or writes what a layer keeps of earlier tokens, so it must be given every row of a step."""

    state: str


@dataclass(frozen=True)
class RmsNorm(Operation):
    """A second input is first added to the first, in place."""

    weight: str
    eps: float

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        hidden, *delta = inputs
        return operands.kernels.rms_norm(hidden, operands.weights[self.weight], self.eps, *delta)


@dataclass(frozen=True)
class Matmul(Operation):
    weight: str

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        return operands.kernels.linear(inputs[0], operands.weights[self.weight])


@dataclass(frozen=True)
class Experts(Stateful):
    """Takes the router's input, then the experts'. It stores each token's experts, if its state has a place."""

    weights: str
    routing: Routing

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        (router_input, x), slots = inputs, operands.batches[-1].slots
        chosen = operands.rows(self.state) if self.state in operands.places else None
        return operands.kernels.experts(x, operands.weights[self.weights], self.routing, slots, router_input, chosen)


@dataclass(frozen=True)
class SigmoidGate(Operation):
    """Multiplies the first input by the sigmoid of the second, in place."""

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        return operands.kernels.sigmoid_gate(*inputs)


@dataclass(frozen=True)
class JointSquares(Operation):
    """The first half of a norm over heads that lie on several ranks. The ranks' results are then summed."""

    norms: tuple[str, str]
    ranks: int

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        q_norm, k_norm = (operands.weights[name] for name in self.norms)
        return operands.kernels.joint_squares(inputs[0], (q_norm, k_norm), self.ranks)


@dataclass(frozen=True)
class NormJointly(Operation):
    """The second half. Takes queries, keys and values side by side, which it changes in place, and that sum."""

    norms: tuple[str, str]
    eps: float

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        q_norm, k_norm = (operands.weights[name] for name in self.norms)
        return operands.kernels.joint_norm(inputs[0], (q_norm, k_norm), inputs[1], self.eps)


@dataclass(frozen=True)
class RopeWrite(Stateful):
    """Takes queries, keys and values side by side, stores the keys and values, and gives the queries."""

    table: str | None
    q_norm: str | None
    k_norm: str | None
    eps: float
    v_norm: str | None = None
    keys_as_values: bool = False
    whole_head: bool = False
    query_scales: str | None = None

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        table, q_norm, k_norm, v_norm, scales = (operands.weights[name] if name else None for name in self.weights)
        return operands.kernels.rope_write(
            inputs[0],
            table,
            *operands.kv(self.state),
            q_norm,
            k_norm,
            self.eps,
            v_norm=v_norm,
            keys_as_values=self.keys_as_values,
            whole_head=self.whole_head,
            query_scales=scales,
        )

    @property
    def weights(self) -> tuple[str | None, ...]:
        return self.table, self.q_norm, self.k_norm, self.v_norm, self.query_scales


@dataclass(frozen=True)
class Attention(Stateful):
    window: int
    scale: float
    sinks: str | None = None

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        sinks = operands.weights[self.sinks] if self.sinks else None
        return operands.kernels.attention(inputs[0], self.window, *operands.kv(self.state), self.scale, sinks)


@dataclass(frozen=True)
class WriteRows(Stateful):
    """Its output is its input, unchanged."""

    form: RowForm

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        operands.kernels.write_rows(self.form, inputs[0], operands.weights, *operands.rows(self.state))
        return inputs[0]


@dataclass(frozen=True)
class ChooseTokens(Stateful):
    """An indexer. It takes a weight for each head, which is also its output, and their queries."""

    rotation: Rotation

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        weights, queries = inputs
        operands.kernels.choose_tokens(self.rotation, weights, queries, operands.weights, *operands.rows(self.state))
        return weights


@dataclass(frozen=True)
class LatentAttention(Stateful):
    heads: LatentHeads

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        return operands.kernels.latent_attention(self.heads, inputs[0], operands.weights, *operands.rows(self.state))


@dataclass(frozen=True)
class ShortConv(Stateful):
    taps: str
    gated: bool

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        taps = operands.weights[self.taps]
        return operands.kernels.short_conv(inputs[0], taps, *operands.snapshot(self.state), gated=self.gated)


@dataclass(frozen=True)
class Recur(Stateful):
    """Takes the controls, and then the queries, keys and values."""

    pending: str  # the state that holds the tentative tokens
    weights: str
    shape: Recurrence

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        controls, x = inputs
        (states, batch), (pending, _) = operands.snapshot(self.state), operands.snapshot(self.pending)
        return operands.kernels.recur(x, controls, operands.weights[self.weights], self.shape, states, pending, batch)

    @property
    def widths_agree(self) -> bool:
        groups, shape = self.output.width // self.shape.values, self.shape
        widths = [value.width for value in (*self.inputs, self.output)]
        return widths == [groups * shape.controls, groups * shape.inputs, groups * shape.values]


@dataclass(frozen=True)
class GatedNorm(Operation):
    """Of the first input, in place. The second is the gates."""

    weight: str
    size: int
    eps: float
    gate_first: bool

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        (x, gates), weight = inputs, operands.weights[self.weight]
        return operands.kernels.gated_norm(x, gates, weight, self.size, self.eps, gate_first=self.gate_first)


@dataclass(frozen=True)
class Add(Operation):
    """Adds the second input to the first, in place."""

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        return inputs[0].add_(inputs[1])


@dataclass(frozen=True)
class Join(Operation):
    """Puts the inputs side by side in each row."""

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        import torch

        return torch.cat(inputs, dim=1)


@dataclass(frozen=True)
class Scale(Operation):
    """In place."""

    factor: float

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        return inputs[0].mul_(self.factor)


@dataclass(frozen=True)
class LearnedScale(Operation):
    """In place, by a weight of one number."""

    weight: str

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        return inputs[0].mul_(operands.weights[self.weight])


@dataclass(frozen=True)
class AllReduce(Operation):
    """Sums a partial result over the TP ranks, in place."""

    def run(self, operands: Operands, *inputs: Tensor) -> Tensor:
        assert operands.reduce is not None, "a layer that is split over ranks needs their group"
        return operands.reduce(inputs[0])
