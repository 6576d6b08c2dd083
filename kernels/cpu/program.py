"""A stage's layers as one list that the extension replays in one call. Their shapes are checked once, here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

import baton.kernels.cpu._native as _native
from baton.kernels.cpu import arguments, experts, latent, snapshots
from baton.kernels.cpu.arguments import Fields, address
from baton.kernels.interface import Batch, KvPlace, Place, Pool, SnapshotPlace
from baton.kernels.operations import (
    RESIDUAL,
    Add,
    Attention,
    ChooseTokens,
    Experts,
    GatedNorm,
    JointSquares,
    LatentAttention,
    LearnedScale,
    Matmul,
    NormJointly,
    Recur,
    RmsNorm,
    RopeWrite,
    Scale,
    ShortConv,
    SigmoidGate,
    Value,
    WriteRows,
)
from baton.kernels.program import Instruction, Layers, Program, schedule


class Code(IntEnum):
    """The alternatives of `Operation` in src/program.h, in their order."""

    RMS_NORM = 0
    MATMUL = 1
    ROPE_WRITE = 2
    ATTENTION = 3
    KEEP_ROWS = 4
    ADD = 5
    SCALE = 6
    EXPERTS = 7
    SHORT_CONV = 8
    SIGMOID_GATE = 9
    JOINT_SQUARES = 10
    NORM_JOINTLY = 11
    WRITE_ROWS = 12
    CHOOSE_TOKENS = 13
    LATENT_ATTENTION = 14
    RECUR = 15
    GATED_NORM = 16


class NativeProgram(Program):
    def __init__(
        self, engine: object, isa: str, layers: Layers, weights: Mapping[str, Any], places: Mapping[str, Place]
    ) -> None:
        self._engine, self._isa = engine, isa
        self._weights, self._places = dict(weights), dict(places)  # the extension holds only their addresses
        self._hidden = layers[0][0].inputs[0]
        buffers = _Buffers(self._hidden)
        encoded: list[Fields] = []
        for instruction in _fuse_adds_into_matmuls(schedule(layers)):
            operation = instruction.operation
            source, target = buffers.of(operation.inputs[-1]), buffers.of(operation.output)
            encoded.append((source, target, self._encode(instruction, buffers)))
            if instruction.last_stateful:
                whole = {self._hidden, *instruction.live}
                if isinstance(operation, Attention):  # which computes only the kept rows itself
                    whole.remove(operation.output)
                for value in whole:
                    encoded.append((buffers.of(value), buffers.of(value), (Code.KEEP_ROWS, (value.width,))))
            buffers.release_all_but(instruction.live)
        self._program = _native.new_program(tuple(encoded), tuple(buffers.widths))

    def run(self, hidden: Tensor, batches: Sequence[Batch], keep: Tensor | None = None) -> Tensor:
        rows = len(hidden)
        kept = -1 if keep is None else keep.numel()
        _native.run_program(
            self._engine,
            self._program,
            address("activations", hidden, torch.float32, rows, self._hidden.width),
            tuple([arguments.batch_fields(batch, rows) for batch in batches]),
            (address("the kept rows", keep, torch.int64, kept), kept),
        )
        return hidden if keep is None else hidden[:kept]

    def _kv(self, state: str) -> tuple[Pool, Fields]:
        place = self._places[state]
        if not (isinstance(place, KvPlace) and 0 <= place.index < len(place.pool.keys)):
            raise ValueError(f"The pool has no layer for {state}.")
        return place.pool, (arguments.pool_fields(place.pool), place.index, place.table)

    def _snapshot(self, state: str) -> SnapshotPlace:
        place = self._places[state]
        assert isinstance(place, SnapshotPlace)
        return place

    def _encode(self, instruction: Instruction, buffers: "_Buffers") -> tuple[Code, Fields]:
        operation = instruction.operation
        width = operation.output.width
        match operation:
            case RmsNorm(inputs=(x,)) if x.width == width:
                weight = address("the norm's weight", self._weights[operation.weight], torch.float32, width)
                return Code.RMS_NORM, (weight, width, operation.eps)
            case Matmul(inputs=(*sums, x)):
                matrix = arguments.packed(self._weights[operation.weight], self._isa)
                if (matrix.inputs, matrix.results) != (x.width, width):
                    raise ValueError(
                        f"Expected a weight of {x.width} to {width}, not {matrix.inputs} to {matrix.results}."
                    )
                return Code.MATMUL, (matrix.fields, bool(sums))
            case JointSquares(inputs=(qkv,)) if width == 2:
                norm = arguments.joint_norm_fields((self._weights[name] for name in operation.norms), qkv.width)
                return Code.JOINT_SQUARES, (norm, operation.ranks)
            case NormJointly(inputs=(qkv, squares)) if qkv == operation.output and squares.width == 2:
                norm = arguments.joint_norm_fields((self._weights[name] for name in operation.norms), width)
                return Code.NORM_JOINTLY, (norm, operation.eps)
            case RopeWrite(inputs=(qkv,), keys_as_values=keys_as_values, whole_head=whole_head):
                pool, kv = self._kv(operation.state)
                heads = arguments.query_heads(width, pool)
                if qkv.width != width + arguments.kv_features(pool, keys_as_values=keys_as_values):
                    raise ValueError("The pool was made for other heads than the layer's.")
                table, *norms, scales = (self._weights[name] if name else None for name in operation.weights)
                rope = arguments.rope_fields(
                    table,
                    norms,
                    operation.eps,
                    pool.head_size,
                    keys_as_values=keys_as_values,
                    whole_head=whole_head,
                    query_scales=scales,
                )
                return Code.ROPE_WRITE, (rope, heads, kv)
            case Attention(inputs=(queries,)) if queries.width == width:
                pool, kv = self._kv(operation.state)
                sinks = self._weights[operation.sinks] if operation.sinks else None
                shape = arguments.attention_fields(width, operation.window, operation.scale, sinks, pool)
                return Code.ATTENTION, (shape, kv, instruction.last_stateful)
            case ShortConv(inputs=(x,), gated=gated) if x.width == (3 * width if gated else width):
                ring, taps = self._snapshot(operation.state), self._weights[operation.taps]
                return Code.SHORT_CONV, (snapshots.convolution_fields(taps, ring, width, gated=gated), ring.table)
            case Recur(inputs=(controls, x), shape=group) if operation.widths_agree:
                states, pending = self._snapshot(operation.state), self._snapshot(operation.pending)
                weights = self._weights[operation.weights]
                recurrence = snapshots.recurrence_fields(weights, group, states, pending, width // group.values)
                return Code.RECUR, (recurrence, states.table, buffers.of(controls))
            case GatedNorm(inputs=(x, gates), size=size, eps=eps) if x == operation.output and gates.width == width:
                gains = self._weights[operation.weight]
                norm = snapshots.gated_norm_fields(gains, width, size, eps, gate_first=operation.gate_first)
                return Code.GATED_NORM, (norm,)
            case WriteRows(inputs=(x,)) if x == operation.output:
                place = self._places[operation.state]
                return Code.WRITE_ROWS, (latent.writer_fields(operation.form, width, self._weights, place), place.table)
            case ChooseTokens(inputs=(head_weights, queries)) if head_weights == operation.output:
                place = self._places[operation.state]
                indexer = latent.indexer_fields(operation.rotation, width, queries.width, self._weights, place)
                return Code.CHOOSE_TOKENS, (indexer, place.table)
            case LatentAttention(inputs=(queries,)):
                place, widths = self._places[operation.state], (queries.width, width)
                fields = latent.attention_fields(operation.heads, widths, self._weights, place, self._isa)
                return Code.LATENT_ATTENTION, (fields, place.table, instruction.last_stateful)
            case Add(inputs=(_, delta)) if delta.width == width:
                return Code.ADD, (width,)
            case Scale(inputs=(x,)) if x == operation.output:
                return Code.SCALE, (width, operation.factor)
            case LearnedScale(inputs=(x,)) if x == operation.output:
                return Code.SCALE, (width, self._weights[operation.weight].item())
            case Experts(inputs=(router_input, x)) if x.width == width:
                weights = self._weights[operation.weights]
                chosen = self._places.get(operation.state)
                widths = router_input.width, width
                mixture = experts.mixture_fields(weights, self._isa, operation.routing, *widths, chosen)
                table = chosen.table if chosen else 0
                return Code.EXPERTS, (mixture, buffers.of(router_input), table, instruction.last_stateful)
            case SigmoidGate(inputs=(x, gates)) if x == operation.output and width % gates.width == 0:
                return Code.SIGMOID_GATE, (width, gates.width)
        raise ValueError(f"The native kernels cannot record {operation}.")


class _Buffers:
    """Gives each value a buffer, and reuses those of dead values. Buffer 0 is the caller's residual stream."""

    def __init__(self, hidden: Value) -> None:
        self.widths = [hidden.width]
        self._held = {hidden: 0}

    def of(self, value: Value) -> int:
        if value not in self._held:
            buffer = min(set(range(len(self.widths) + 1)) - set(self._held.values()))
            if buffer == len(self.widths):
                self.widths.append(0)
            self.widths[buffer] = max(self.widths[buffer], value.width)
            self._held[value] = buffer
        return self._held[value]

    def release_all_but(self, live: frozenset[Value]) -> None:
        self._held = {value: at for value, at in self._held.items() if value in live or value.number == RESIDUAL}


def _fuse_adds_into_matmuls(instructions: list[Instruction]) -> list[Instruction]:
    """A matmul whose result is only added to something accumulates into it, which it then lists as its first input."""
    fused: list[Instruction] = []
    for instruction in instructions:
        add = instruction.operation
        if fused and isinstance(add, Add):
            matmul = fused[-1].operation
            total, delta = add.inputs
            only_added = matmul.output == delta and delta not in instruction.live
            is_plain = isinstance(matmul, Matmul) and len(matmul.inputs) == 1  # and not accumulating already
            if is_plain and only_added and total not in matmul.inputs:
                fused[-1] = replace(
                    instruction, operation=replace(matmul, inputs=(total, *matmul.inputs), output=total)
                )
                continue
        fused.append(instruction)
    return fused
