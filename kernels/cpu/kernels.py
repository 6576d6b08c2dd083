"""The native CPU kernel set. Every output has one order of summation, whatever the batch, threads or pages."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from baton.kernels.arithmetic import Arithmetic
from baton.kernels.cpu import arguments, experts, latent, snapshots
from baton.kernels.cpu.arguments import PackedLinear, address, matrix_shape
from baton.kernels.cpu.cores import CoreShare
from baton.kernels.cpu.memory import Arena, mapped_bytes
from baton.kernels.gate import Gate
from baton.kernels.interface import (
    Batch,
    Linear,
    Mixture,
    Place,
    Pool,
    Quantized,
    RowPlace,
    SnapshotPlace,
    Source,
    Weight,
)
from baton.kernels.latent import LatentHeads, Rotation, RowForm
from baton.kernels.operands import Reduce
from baton.kernels.program import KernelSet, Layers, Program
from baton.kernels.recurrence import Recurrence
from baton.kernels.routing import Routing

try:
    import baton.kernels.cpu._native as _native
    from baton.kernels.cpu.program import NativeProgram
except ImportError:  # installed without a compiler
    _BUILT = False
else:
    _BUILT = True


def available() -> bool:
    return _BUILT


def isas() -> list[str]:
    """The instruction sets that this processor can run, the fastest first."""
    return list(_native.isas()) if _BUILT else []


def _floats(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.float32, device="cpu")


class NativeKernels(KernelSet):
    """A bad shape, dtype or index raises ValueError before anything is written.

    With int16 `arithmetic`, every weight but a float32 one is multiplied as 16-bit integers.
    """

    name = "native"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self,
        threads: int,
        *,
        isa: str | None = None,
        share: CoreShare | None = None,
        arithmetic: Arithmetic = "float32",
    ) -> None:
        if not _BUILT:
            raise RuntimeError("The native kernels were not built: install a C++ compiler, then Baton again.")
        self.isa = isa or isas()[0]
        if self.isa not in isas():
            raise ValueError(f"This processor runs {', '.join(isas())}, not {isa}.")
        self.arithmetic = arithmetic
        place = (share.path, share.slot, share.urgent) if share else (None, 0, False)
        self._engine = _native.new_engine(self.isa, threads, *place)
        self._arena = Arena()

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gate: Gate = Gate.NONE) -> Linear:
        if isinstance(weight, Quantized):
            source = weight.for_native()
            outputs, inputs = weight.shape
        elif weight.itemsize == 1:
            raise ValueError(f"A weight of {weight.dtype} needs its scales.")
        else:
            source = Source(arguments.format_of(weight.dtype), weight.contiguous())
            outputs, inputs = matrix_shape("a weight", weight)
        if not inputs or not outputs or (gate.paired and outputs % 2):
            raise ValueError(f"Cannot pack a weight of {inputs} to {outputs} with the gate {gate.name}.")
        if bias is not None:
            bias = bias.float().contiguous()
        tensors = source.values, source.zeros, source.scales
        addresses = [0 if each is None else address("a weight", each, each.dtype, *each.shape) for each in tensors]
        addresses.append(address("a bias", bias, torch.float32, outputs))

        integer = self.arithmetic == "int16" and source.format != arguments.FORMATS[torch.float32]
        layout = (inputs, outputs, source.group, source.format, gate, integer)
        weight_bytes, bias_bytes = _native.packed_size(self._engine, (0, 0, *layout))
        nbytes = weight_bytes + (0 if bias is None else bias_bytes)
        memory = self._arena.take(nbytes)
        bias_offset = None if bias is None else weight_bytes
        _native.pack(self._engine, tuple(addresses), arguments.matrix_fields(memory, bias_offset, layout))
        embeds = isinstance(weight, Tensor) or source.format == arguments.INT8
        return PackedLinear(inputs, outputs, nbytes, gate, self.isa, embeds, integer, layout, bias_offset, memory)

    def pack_experts(
        self,
        router: Linear,
        gate_up: Iterable[Linear],
        down: Iterable[Linear],
        correction: Tensor | None = None,
        scales: Tensor | None = None,
        own: range | None = None,
    ) -> Mixture:
        return experts.pack(router, gate_up, down, correction, scales, own or range(router.outputs), self.isa)

    def pack_heads(self, into_latent: Tensor, out_of_latent: Tensor) -> object:
        def each_packed(matrices: Tensor) -> tuple[PackedLinear, ...]:
            return tuple(arguments.packed(self.pack(matrix), self.isa) for matrix in matrices)

        return latent.PackedHeads(each_packed(into_latent), each_packed(out_of_latent))

    def new_pages(self, count: int, nbytes: int) -> Tensor:
        return mapped_bytes(count * nbytes).view(count, nbytes)

    def _block_shape(self, page_size: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> tuple[int, ...]:
        arguments.check_pool_shape(page_size, kv_heads, head_size)
        arguments.kv_format(dtype)
        return kv_heads, page_size * head_size

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        table = arguments.packed(table, self.isa)
        if table.gate or not table.embeds:
            raise ValueError("An embedding table cannot be gated, or quantized except to int8.")
        tokens, count = tokens.contiguous(), tokens.numel()
        out = _floats(count, table.inputs)
        _native.embed(self._engine, table.fields, address("tokens", tokens, torch.int64, count), count, out.data_ptr())
        return out

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        weight = arguments.packed(weight, self.isa)
        rows, _ = matrix_shape("activations", x)
        source = address("activations", x, torch.float32, rows, weight.inputs)
        out = _floats(rows, weight.results)
        _native.matmul(self._engine, source, rows, weight.fields, out.data_ptr())
        return out

    def experts(
        self,
        x: Tensor,
        weights: Mixture,
        routing: Routing,
        slots: Tensor | None = None,
        router_input: Tensor | None = None,
        chosen: tuple[RowPlace, Batch] | None = None,
    ) -> Tensor:
        rows, width = matrix_shape("activations", x)
        router_input = x if router_input is None else router_input
        place, batch = chosen or (None, None)
        mixture = experts.mixture_fields(weights, self.isa, routing, router_input.shape[-1], width, place)
        row_slots = address("slots", batch.slots if batch else None, torch.int32, rows)
        routed = address("the router's input", router_input, torch.float32, rows, weights.router.inputs)
        source = address("activations", x, torch.float32, rows, width)
        out = _floats(rows, width)
        _native.experts(self._engine, routed, source, rows, mixture, row_slots, out.data_ptr())
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        (rows, width), (_, gate_width) = matrix_shape("activations", x), matrix_shape("gates", gates)
        if not 0 < gate_width <= width or width % gate_width:
            raise ValueError(f"{gate_width} gates cannot share {width} features.")
        target = address("activations", x, torch.float32, rows, width)
        source = address("gates", gates, torch.float32, rows, gate_width)
        _native.sigmoid_gate(self._engine, target, source, rows, width, gate_width)
        return x

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float, delta: Tensor | None = None) -> Tensor:
        rows, size = matrix_shape("activations", hidden)
        if not size:
            raise ValueError("Cannot normalise rows with no features.")
        out = _floats(rows, size)
        _native.rms_norm(
            self._engine,
            address("activations", hidden, torch.float32, rows, size),
            address("the delta", delta, torch.float32, rows, size),
            rows,
            size,
            address("the norm's weight", weight, torch.float32, size),
            eps,
            out.data_ptr(),
        )
        return out

    def joint_squares(self, qkv: Tensor, norms: tuple[Tensor, Tensor], ranks: int) -> Tensor:
        rows, width = matrix_shape("qkv", qkv)
        source, norm = address("qkv", qkv, torch.float32, rows, width), arguments.joint_norm_fields(norms, width)
        squares = _floats(rows, 2)
        _native.joint_squares(self._engine, source, rows, norm, ranks, squares.data_ptr())
        return squares

    def joint_norm(self, qkv: Tensor, norms: tuple[Tensor, Tensor], squares: Tensor, eps: float) -> Tensor:
        rows, width = matrix_shape("qkv", qkv)
        target, norm = address("qkv", qkv, torch.float32, rows, width), arguments.joint_norm_fields(norms, width)
        _native.joint_norm(self._engine, target, rows, norm, address("squares", squares, torch.float32, rows, 2), eps)
        return qkv

    def rope_write(
        self,
        qkv: Tensor,
        table: Tensor | None,
        pool: Pool,
        index: int,
        batch: Batch,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 0.0,
        *,
        v_norm: Tensor | None = None,
        keys_as_values: bool = False,
        whole_head: bool = False,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        rows, features = matrix_shape("qkv", qkv)
        pool_fields = arguments.pool_fields(pool)
        heads = arguments.query_heads(features - arguments.kv_features(pool, keys_as_values=keys_as_values), pool)
        rope = arguments.rope_fields(
            table,
            (q_norm, k_norm, v_norm),
            eps,
            pool.head_size,
            keys_as_values=keys_as_values,
            whole_head=whole_head,
            query_scales=query_scales,
        )
        queries = _floats(rows, heads * pool.head_size)
        _native.rope_write(
            self._engine,
            address("qkv", qkv, torch.float32, rows, features),
            heads,
            rope,
            pool_fields,
            index,
            arguments.batch_fields(batch, rows),
            queries.data_ptr(),
        )
        return queries

    def attention(
        self,
        queries: Tensor,
        window: int,
        pool: Pool,
        index: int,
        batch: Batch,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, features = matrix_shape("queries", queries)
        pool_fields = arguments.pool_fields(pool)
        scale = pool.head_size**-0.5 if scale is None else scale
        shape = arguments.attention_fields(features, window, scale, sinks, pool)
        source = address("queries", queries, torch.float32, rows, features)
        out = _floats(rows, features)
        batch_fields = arguments.batch_fields(batch, rows)
        _native.attention(self._engine, source, shape, pool_fields, index, batch_fields, out.data_ptr())
        return out

    def short_conv(self, x: Tensor, taps: Tensor, place: SnapshotPlace, batch: Batch, *, gated: bool) -> Tensor:
        rows, channels = len(x), taps.shape[-1]
        source = address("activations", x, torch.float32, rows, 3 * channels if gated else channels)
        out = _floats(rows, channels)
        convolution = snapshots.convolution_fields(taps, place, channels, gated=gated)
        _native.short_conv(self._engine, source, convolution, arguments.batch_fields(batch, rows), out.data_ptr())
        return out

    def recur(
        self,
        x: Tensor,
        controls: Tensor,
        weights: Tensor,
        shape: Recurrence,
        states: SnapshotPlace,
        pending: SnapshotPlace,
        batch: Batch,
    ) -> Tensor:
        rows, groups = len(x), len(states.rows)
        out = _floats(rows, groups * shape.values)
        _native.recur(
            self._engine,
            address("activations", x, torch.float32, rows, groups * shape.inputs),
            address("the controls", controls, torch.float32, rows, groups * shape.controls),
            snapshots.recurrence_fields(weights, shape, states, pending, groups),
            arguments.batch_fields(batch, rows),
            out.data_ptr(),
        )
        return out

    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, *, gate_first: bool
    ) -> Tensor:
        rows, width = matrix_shape("activations", x)
        _native.gated_norm(
            self._engine,
            address("activations", x, torch.float32, rows, width),
            address("the gates", gates, torch.float32, rows, width),
            rows,
            snapshots.gated_norm_fields(weight, width, size, eps, gate_first=gate_first),
        )
        return x

    def write_rows(self, form: RowForm, x: Tensor, weights: Mapping[str, Any], place: RowPlace, batch: Batch) -> None:
        rows, width = matrix_shape("activations", x)
        source = address("activations", x, torch.float32, rows, width)
        writer = latent.writer_fields(form, width, weights, place)
        _native.write_rows(self._engine, writer, arguments.batch_fields(batch, rows), source)

    def choose_tokens(
        self,
        rotation: Rotation,
        head_weights: Tensor,
        queries: Tensor,
        weights: Mapping[str, Any],
        place: RowPlace,
        batch: Batch,
    ) -> None:
        (rows, heads), (_, features) = matrix_shape("head weights", head_weights), matrix_shape("queries", queries)
        _native.choose_tokens(
            self._engine,
            latent.indexer_fields(rotation, heads, features, weights, place),
            arguments.batch_fields(batch, rows),
            address("head weights", head_weights, torch.float32, rows, heads),
            address("queries", queries, torch.float32, rows, features),
        )

    def latent_attention(
        self, attention: LatentHeads, queries: Tensor, weights: Mapping[str, Any], place: RowPlace, batch: Batch
    ) -> Tensor:
        rows, features = matrix_shape("queries", queries)
        source = address("queries", queries, torch.float32, rows, features)
        out = _floats(rows, weights[attention.matrices].results)
        heads = latent.attention_fields(attention, (features, out.shape[1]), weights, place, self.isa)
        _native.latent_attention(self._engine, heads, arguments.batch_fields(batch, rows), source, out.data_ptr())
        return out

    def gather(self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor) -> Tensor:
        kv = torch.empty(_piece_shape(pool, layers, heads, slots), dtype=pool.keys.dtype, device="cpu")
        self._copy_piece(pool, layers, heads, slots, kv, into_pool=False)
        return kv

    def scatter(self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor, kv: Tensor) -> None:
        self._copy_piece(pool, layers, heads, slots, kv.contiguous(), into_pool=True)

    def _copy_piece(
        self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor, kv: Tensor, *, into_pool: bool
    ) -> None:
        if slots.dtype == torch.int32:
            slots = slots.long()
        slots, count = slots.contiguous(), slots.numel()
        data = address("KV", kv, pool.keys.dtype, *_piece_shape(pool, layers, heads, slots))
        piece = (data, address("slots", slots, torch.int64, count), count, *layers, *heads)
        _native.copy_piece(self._engine, arguments.pool_fields(pool), piece, into_pool)

    def compile(
        self, layers: Layers, weights: Mapping[str, Any], places: Mapping[str, Place], reduce: Reduce | None = None
    ) -> Program:
        if reduce is not None:  # the sums over ranks happen in Python, between the operations
            return super().compile(layers, weights, places, reduce)
        return NativeProgram(self._engine, self.isa, layers, weights, places)


def _piece_shape(pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor) -> tuple[int, ...]:
    if not (0 <= layers[0] <= layers[1] <= len(pool.keys) and 0 <= heads[0] <= heads[1] <= pool.kv_heads):
        raise ValueError(f"Layers {layers} and heads {heads} are not all in the pool.")
    return layers[1] - layers[0], 2, slots.numel(), heads[1] - heads[0], pool.head_size
