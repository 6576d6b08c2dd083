"""Records one rank's share of a layer while its family's code runs: its operations, weights, state and cost.

Nothing is computed here, and nothing needs torch. The checkpoint's check, the plan, the loader and every kernel set
work from this one record.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, TypeVar

from baton.common.errors import UserError
from baton.common.messages import Range
from baton.common.models.dimensions import Dimensions
from baton.common.models.format import Format, Part
from baton.common.models.parameters import Matrix, Norm, Ones, Parameter, QueryScales, RopeTable, Taps, Vector
from baton.common.models.rope import Rope, short_context
from baton.common.models.state import State
from baton.common.retention import Keeps, Retention
from baton.kernels import operations
from baton.kernels.gate import Gate
from baton.kernels.operations import RESIDUAL, Operation, Value

P = TypeVar("P", bound=Parameter)


class AttentionHeads(NamedTuple):
    """One rank's share of an `Attention` operation, which sizes its scratch and decides which kernels can run it."""

    queries: int
    kv: int
    size: int


class RowReaders(NamedTuple):
    """One rank's heads of latent attention, or an indexer's, which size its scratch."""

    heads: int
    width: int  # of a stored row
    summed: int = 0  # the features of a row that attention adds up; 0: an indexer
    top_k: int = 0  # the most rows that a token meets; 0: its whole context


class Layer:
    """Weights are named as in the checkpoint, from the layer on: "mlp.up_proj"."""

    def __init__(
        self,
        config: Dimensions,
        index: int,
        context: int,
        tp: int,
        rank: int,
        norm_offset: float,
        whole_experts: bool = False,
    ) -> None:
        self.config = config
        self.index = index
        self.tp = tp
        self.rank = rank
        self.whole_experts = whole_experts  # whether they were asked for
        self.prefix = f"model.layers.{index}."
        self.operations: list[Operation] = []
        self.states: list[State] = []
        self.routed_experts: State | None = None  # apart from `states`: no layer reads it, and a drafter keeps none
        self.parameters: dict[str, Parameter] = {}
        self.attention_heads: list[AttentionHeads] = []
        self.row_readers: list[RowReaders] = []
        self.own_experts: list[Range] = []  # of each mixture
        self.attention_cost = 0  # the multiply-adds of one token for each token that it attends to
        # Operations add to these two. Norms may work in float32, and a sum over ranks holds every rank's part.
        self.row_floats = 4 * config.hidden_size
        self.row_activations = (2 + tp) * config.hidden_size
        self._context = context
        self._norm_offset = norm_offset
        self._weight_bytes: dict[str, dict[str, int]] = {}
        self._at_last_write = 0, 0  # how many operations and parameters it had then

    # State

    def keep_kv(self, window: int, *, heads: int | None = None, head_size: int | None = None) -> State:
        """Keys and values, of the last `window` tokens, or with 0 of all. By default their shape is the config's."""
        heads, head_size = heads or self.config.kv_heads, head_size or self.config.head_size
        if self.config.heads % heads:
            raise UserError(f"The model's {heads} KV heads do not divide its {self.config.heads} attention heads.")
        retention = Retention(Keeps.WINDOW, window) if 0 < window < self._context else Retention()
        return self._keep(State(f"{self.prefix}kv", self.index, retention, heads, head_size))

    def keep_rows(self, name: str, width: int) -> State:
        """A plain row for every token, which every rank holds whole."""
        return self._keep(State(self.prefix + name, self.index, Retention(), 1, width, is_plain=True))

    def keep_snapshot(
        self, name: str, *, heads: int, head_size: int, rows: int, tentative_rows: int = 1, heads_apart: bool = False
    ) -> State:
        state = State(self.prefix + name, self.index, Retention(Keeps.SNAPSHOT), heads, head_size, rows)
        return self._keep(replace(state, tentative_rows=tentative_rows, heads_apart=heads_apart))

    def keep_routed_experts(self, top_k: int, count: int) -> State:
        """The numbers of each token's experts, for trainers. Every rank finds the same, so one keeps them."""
        assert self.routed_experts is None, "a layer has one mixture"
        state = State(f"{self.prefix}routed experts", self.index, Retention(), 1, top_k, is_plain=True)
        self.routed_experts = replace(state, on_first_rank=True, integer_bytes=1 if count <= 256 else 2)
        return self.routed_experts

    def _keep(self, state: State) -> State:
        self.states.append(state)
        return state

    # Operations

    def rms_norm(self, x: Value, name: str, *, eps: float | None = None) -> Value:
        weight = self._norm(name, x.width)
        return self.record(operations.RmsNorm((x,), self.value(x.width), weight.name, eps or self.config.eps))

    def linear(
        self, x: Value, parts: Sequence[Part], *, bias: bool = False, gate: Gate = Gate.NONE, use: str = ""
    ) -> Value:
        """`use` tells apart the products that share a stored matrix."""
        matrix = self.matrix(parts, bias=bias, gate=gate)
        return self.multiply(x, replace(matrix, name=f"{matrix.name} ({use})") if use else matrix)

    def multiply(self, x: Value, matrix: Matrix) -> Value:
        width, gate = self.declare(matrix).shape[0], matrix.gate
        if gate:
            self.row_activations += 2 * width
        if gate.paired:
            width //= 2
        return self.record(operations.Matmul((x,), self.value(width), matrix.name))

    def joint_norm(self, qkv: Value, q_norm: Vector, k_norm: Vector) -> Value:
        """In place: a norm over all the heads of the queries together, on every rank, and another over the keys."""
        norms = self.declare(q_norm).name, self.declare(k_norm).name
        squares = self.all_reduce(self.record(operations.JointSquares((qkv,), self.value(2), norms, self.tp)))
        return self.record(operations.NormJointly((qkv, squares), qkv, norms, self.config.eps))

    def rope_write(
        self,
        qkv: Value,
        kv: State,
        rope: Rope | None,
        q_norm: str | None = None,
        k_norm: str | None = None,
        *,
        v_norm: bool = False,
        keys_as_values: bool = False,
    ) -> Value:
        """Normalise and rotate each head of the queries and keys, store the keys and values, and give the queries.

        The norm of the values has no weight. With `keys_as_values`, `qkv` holds only queries and keys.
        """
        size = kv.head_size
        q_norm, k_norm = (self._norm(name, size).name if name else None for name in (q_norm, k_norm))
        self.row_floats += 3 * qkv.width
        operation = operations.RopeWrite(
            (qkv,),
            self.value(self.config.heads // self.tp * size),
            kv.name,
            self.rope_table(rope, size).name if rope else None,
            q_norm,
            k_norm,
            self.config.eps,
            v_norm=self.declare(Ones(f"{size} ones", size)).name if v_norm else None,
            keys_as_values=keys_as_values,
            whole_head=rope is not None and rope.spans_whole_head,
            query_scales=self._query_scales(rope).name if rope and rope.llama_4_scaling_beta else None,
        )
        return self.record(operation)

    def attention(self, queries: Value, kv: State, *, scale: float, sinks: str | None = None) -> Value:
        """`sinks` names a tensor with one more score for each head."""
        heads = AttentionHeads(queries.width // kv.head_size, kv.heads_on_a_rank(self.tp), kv.head_size)
        self.attention_heads.append(heads)
        self.attention_cost += 2 * queries.width
        if sinks:
            own = self.rank * heads.queries, (self.rank + 1) * heads.queries
            sinks = self.declare(Vector(self.prefix + sinks, self.config.heads, own)).name
        result = self.value(queries.width)
        return self.record(operations.Attention((queries,), result, kv.name, kv.retention.window, scale, sinks))

    def short_conv(self, x: Value, name: str, *, channels: int, own: Range, length: int, bias: bool) -> Value:
        """`x` is this rank's `own` channels of the two gates and the signal."""
        taps = self.declare(Taps(self.prefix + name, channels, (own,), length, bias))
        inputs = self.keep_snapshot(name, heads=channels, head_size=1, rows=length - 1)
        self.row_floats += 2 * x.width
        return self.record(operations.ShortConv((x,), self.value(x.width // 3), inputs.name, taps.name, gated=True))

    def add(self, total: Value, delta: Value) -> None:
        """In place."""
        self.record(operations.Add((total, delta), total))

    def join(self, first: Value, second: Value) -> Value:
        """Side by side. The native kernels run this only call by call."""
        self.row_activations += first.width + second.width
        return self.record(operations.Join((first, second), self.value(first.width + second.width)))

    def scale(self, x: Value, factor: float) -> Value:
        """In place."""
        return x if factor == 1 else self.record(operations.Scale((x,), x, factor))

    def learned_scale(self, x: Value, name: str) -> Value:
        """In place, by the tensor of one number that has this name."""
        factor = self.declare(Vector(self.prefix + name, 1, (0, 1)))
        return self.record(operations.LearnedScale((x,), x, factor.name))

    def sigmoid_gate(self, x: Value, gates: Value) -> Value:
        """In place: times the sigmoid of `gates`, each of which covers an equal run of `x`."""
        self.row_floats += 2 * gates.width
        return self.record(operations.SigmoidGate((x, gates), x))

    def all_reduce(self, partial: Value) -> Value:
        """In place: the sum over the TP ranks."""
        return partial if self.tp == 1 else self.record(operations.AllReduce((partial,), partial))

    # What the operations are made of

    def part(
        self, name: str, shape: tuple[int, int], outputs: Range | None = None, inputs: Range | None = None
    ) -> Part:
        """Of the stored matrix of `shape` outputs and inputs. A range that is left out is whole."""
        return Part(self.prefix + name, shape, outputs or (0, shape[0]), inputs or (0, shape[1]))

    def matrix(self, parts: Sequence[Part], *, bias: bool = False, gate: Gate = Gate.NONE) -> Matrix:
        module = parts[0].module
        stored = self.config.format.of_module(module)
        for part in parts[1:]:
            if self.config.format.of_module(part.module) != stored:
                raise UserError(f"The model has different formats for {module} and {part.module}, which Baton joins.")
        return Matrix(module, tuple(parts), self.config.format.in_memory(stored, parts), bias, gate)

    def declare(self, parameter: P) -> P:
        self.parameters[parameter.name] = parameter
        return parameter

    def value(self, width: int) -> Value:
        return Value(RESIDUAL + 1 + len(self.operations), width)

    def record(self, operation: Operation) -> Value:
        self.operations.append(operation)
        if isinstance(operation, operations.RopeWrite | operations.WriteRows):
            self._at_last_write = len(self.operations), len(self.parameters)
        return operation.output

    def up_to_its_rows(self) -> "Layer":
        """The start of the layer, which stores its rows of each token and gives no result."""
        start = Layer(self.config, self.index, self._context, self.tp, self.rank, self._norm_offset)
        operation_count, parameter_count = self._at_last_write
        start.operations, start.states = self.operations[:operation_count], self.states
        start.parameters = dict(islice(self.parameters.items(), parameter_count))
        start.row_floats, start.row_activations = self.row_floats, self.row_activations
        return start

    def _norm(self, name: str, length: int) -> Norm:
        return self.declare(Norm(self.prefix + name, length, self._norm_offset))

    def _query_scales(self, rope: Rope) -> QueryScales:
        return self.declare(QueryScales(f"query scales of {rope!r}", rope, self._context))

    def rope_table(self, rope: Rope, head_size: int) -> RopeTable:
        rope.check_fits(head_size)
        short = short_context(self.config.ropes, self._context)
        return self.declare(RopeTable(f"{rope!r} of {head_size}", rope, head_size, self._context, short))

    # Cost, once it is recorded. Choosing a layout meets each layer in many shards, so answers are kept.

    def matrices(self) -> Iterator[tuple[Matrix, float]]:
        """Each with how many like it a token passes through."""
        for parameter in self.parameters.values():
            yield from parameter.matrices()

    @cached_property
    def matrix_kinds(self) -> set[tuple[Format, tuple[int, int]]]:
        """The format and shape of each."""
        return {(matrix.format, matrix.shape) for matrix, _ in self.matrices()}

    def weight_bytes(self, dtype: str) -> dict[str, int]:
        """By name, since layers may share a parameter."""
        if dtype not in self._weight_bytes:
            self._weight_bytes[dtype] = {name: each.nbytes(dtype) for name, each in self.parameters.items()}
        return self._weight_bytes[dtype]

    def row_bytes(self, itemsize: int) -> int:
        """What a step holds for each of its rows while it is in this layer, with activations of `itemsize` bytes."""
        return 4 * self.row_floats + itemsize * self.row_activations

    def cost(self, dtype: str, *, rows: int = 1, kv_only: bool = False) -> int:
        """The bytes of weights that a step of `rows` tokens reads, which stand for its time; or only up to its KV."""
        total = 0.0
        for parameter in self.parameters.values():  # in the order of their use
            total += sum(count * matrix.nbytes(dtype) for matrix, count in parameter.matrices(rows))
            if kv_only and total:
                break
        return round(total)
