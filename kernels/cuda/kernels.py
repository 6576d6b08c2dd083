"""The Triton kernel set. No operation waits for the device or reads from it, so all of them can be captured.

A kernel is compiled once for a model: no size that changes from step to step is a compile-time constant.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda import (
    attention,
    convolution,
    experts,
    fp8,
    indexer,
    latent,
    matmul,
    quantized,
    recurrence,
    rows,
)
from baton.kernels.cuda.gates import apply_gate, sigmoid_gate
from baton.kernels.cuda.joint_norm import joint_norm, joint_squares
from baton.kernels.cuda.scratch import FUSED_ROWS
from baton.kernels.gate import Gate
from baton.kernels.interface import Batch, Linear, Mixture, Pool, Quantized, RowPlace, Tiles, Weight
from baton.kernels.program import KernelSet
from baton.kernels.routing import Routing

# Fused multiply-add is Triton's default up to 3.9, which warns that this will change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

if os.environ.get("TRITON_INTERPRET") == "1":
    from baton.kernels.cuda.interpreter import adjust_interpreter

    adjust_interpreter()

WIDEN_ELEMENTS = 1 << 21
"""The most elements converted at a time, of a weight that is stored in another width than the activations."""


@dataclass(frozen=True)
class DeviceLinear(Linear):
    weight: Tensor | Tiles
    bias: Tensor | None

    @property
    def tiles(self) -> Tiles:
        weight = self.weight
        return weight if isinstance(weight, Tiles) else Tiles(matmul.load_dense_tile, weight)


def _stack(matrices: Iterable[Linear], count: int) -> experts.Stack:
    """Copies them one at a time, so that the device never holds a layer twice."""
    stacks: dict[str, Tensor] = {}
    calibrated = []
    for expert, matrix in zip(range(count), matrices, strict=True):
        assert isinstance(matrix, DeviceLinear)
        tiles = matrix.tiles
        if tiles.activations:
            calibrated.append(tiles.activations.scale)
        tensors = {"values": tiles.values, "zeros": tiles.zeros, "scales": tiles.scales, "bias": matrix.bias}
        for name, tensor in tensors.items():
            if tensor is not None:
                if not expert:
                    stacks[name] = tensor.new_empty(count, *tensor.shape)
                stacks[name][expert] = tensor
    stacked = tiles._replace(values=stacks["values"], zeros=stacks.get("zeros"), scales=stacks.get("scales"))
    if tiles.activations:  # a token is rounded once for all its experts
        stacked = stacked._replace(activations=tiles.activations.serving(calibrated))
    return experts.Stack(stacked, stacks.get("bias"), matrix.outputs, matrix.gate)


class TritonKernels(KernelSet):
    """A block is [page_size, kv_heads, head_size]. With TRITON_INTERPRET=1, the device may be the CPU."""

    name = "triton"

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.fp8_cores = False  # whether activations are rounded for the weights that were made for that
        if self.device.type == "cuda":
            self.fp8_cores = torch.cuda.get_device_capability(self.device) >= fp8.OLDEST_FP8_CORES
        self._compiled: set[int] = set()  # ids of the weights that have run in every tiling

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gate: Gate = Gate.NONE) -> Linear:
        outputs, inputs = weight.shape
        stored: Tensor | Tiles
        if isinstance(weight, Quantized):
            stored = weight.for_triton(self.device)
        else:
            dtype = self.dtype if weight.itemsize == self.dtype.itemsize else weight.dtype
            stored = weight.contiguous().to(self.device, dtype)
        nbytes = stored.nbytes
        if bias is not None:
            bias = bias.to(self.device, self.dtype)
            nbytes += bias.nbytes
        return DeviceLinear(inputs, outputs, nbytes, gate, stored, bias)

    def pack_experts(
        self,
        router: Linear,
        gate_up: Iterable[Linear],
        down: Iterable[Linear],
        correction: Tensor | None = None,
        scales: Tensor | None = None,
        own: range | None = None,
    ) -> Mixture:
        own = own or range(router.outputs)
        stacks = _stack(gate_up, len(own)), _stack(down, len(own))
        return experts.StackedMixture(router, correction, scales, own, *stacks)

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        assert isinstance(table, DeviceLinear)
        if isinstance(table.weight, Tiles):
            return quantized.embed(tokens, table.weight, table.inputs, table.outputs, self.dtype)
        return table.weight.index_select(0, tokens).to(self.dtype)

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        assert isinstance(weight, DeviceLinear)
        return apply_gate(self._multiply(x, weight), weight.gate)

    def _multiply(self, x: Tensor, weight: DeviceLinear) -> Tensor:
        stored = weight.weight
        if isinstance(stored, Tiles):
            if len(x) <= FUSED_ROWS:
                return quantized.multiply_few(self._rows(x, stored), stored, weight.outputs, weight.bias)
            if self.fp8_cores and stored.activations:
                return self._multiply_whole(x, weight)
            return quantized.multiply_widened(x, stored, weight.outputs, weight.bias)
        if stored.dtype == x.dtype:
            return functional.linear(x, stored, None if weight.bias is None else weight.bias.to(x.dtype))
        y = x.new_empty(len(x), weight.outputs)
        width = max(WIDEN_ELEMENTS // weight.inputs, 1)
        for start in range(0, weight.outputs, width):
            torch.mm(x, stored[start : start + width].to(x.dtype).T, out=y[:, start : start + width])
        return y if weight.bias is None else y.add_(weight.bias)

    def _multiply_whole(self, x: Tensor, weight: DeviceLinear) -> Tensor:
        tiles = weight.tiles
        arguments = tiles, weight.outputs, weight.bias
        if self.device.type == "cuda" and id(weight) not in self._compiled:
            # A weight first comes here during warm-up, so no request waits for a compiler.
            self._compiled.add(id(weight))
            first = self._rows(x[:1], tiles)
            for tiling in matmul.tilings_of(first):
                matmul.multiply(first, *arguments, tiling)
        return matmul.multiply(self._rows(x, tiles), *arguments)

    def _rows(self, x: Tensor, weight: Tiles) -> matmul.Rows:
        if self.fp8_cores and weight.activations:
            return matmul.Rows(x.dtype, *fp8.round_rows(x, weight.group, weight.activations))
        return matmul.Rows(x.dtype, x)

    def experts(
        self,
        x: Tensor,
        weights: Mixture,
        routing: Routing,
        slots: Tensor | None = None,
        router_input: Tensor | None = None,
        chosen: tuple[RowPlace, Batch] | None = None,
    ) -> Tensor:
        assert isinstance(weights, experts.StackedMixture)
        if slots is None:
            slots = x.new_zeros(len(x), dtype=torch.int32)
        router_input = x if router_input is None else router_input
        logits = self.linear(router_input.float(), weights.router)
        choices = experts.route(logits, slots, routing, weights.correction, weights.scales, weights.own, chosen)
        gate_up, down = weights.gate_up, weights.down
        inner = apply_gate(experts.multiply(self._rows(x, gate_up.tiles), gate_up, choices), gate_up.gate)
        return experts.combine(experts.multiply(self._rows(inner, down.tiles), down, choices), choices)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return sigmoid_gate(x, gates)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float, delta: Tensor | None = None) -> Tensor:
        count, features = hidden.shape
        width, result = triton.next_power_of_2(features), torch.empty_like(hidden)
        rows.rms_norm[(count,)](
            hidden, delta, weight, result, eps, FEATURES=features, WIDTH=width, num_warps=min(max(width // 512, 1), 16)
        )
        return result

    def joint_squares(self, qkv: Tensor, norms: tuple[Tensor, Tensor], ranks: int) -> Tensor:
        return joint_squares(qkv, norms, ranks)

    def joint_norm(self, qkv: Tensor, norms: tuple[Tensor, Tensor], squares: Tensor, eps: float) -> Tensor:
        return joint_norm(qkv, norms, squares, eps)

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
        kv_heads, size = pool.kv_heads, pool.head_size
        heads = qkv.shape[1] // size - (kv_heads if keys_as_values else 2 * kv_heads)
        queries = qkv.new_empty(len(qkv), heads * size)
        tile = 16 if size <= 256 else 8  # heads, which must fit in the registers
        rows.rope_write[len(qkv), triton.cdiv(heads + 2 * kv_heads, tile)](
            qkv, queries, fp8.as_stored(pool.keys[index]), fp8.as_stored(pool.values[index]), q_norm, k_norm,
            v_norm, table, query_scales, batch.positions, batch.slots, eps,
            HEADS=heads, KV_HEADS=kv_heads, SIZE=size, ROTARY=size if table is None else table.shape[1],
            WHOLE_HEAD=whole_head, KEYS_AS_VALUES=keys_as_values, PAGE=pool.page_size, PAGE_STRIDE=pool.keys.stride(1),
            HALF=triton.next_power_of_2(size // 2), TILE=tile, MANTISSA=fp8.MANTISSA_BITS.get(pool.keys.dtype),
        )  # fmt: skip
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
        scale = pool.head_size**-0.5 if scale is None else scale
        return attention.attend(queries, window, pool, index, batch, scale, sinks)

    short_conv = staticmethod(convolution.short_conv)
    recur = staticmethod(recurrence.recur)
    gated_norm = staticmethod(recurrence.gated_norm)
    write_rows = staticmethod(latent.write_rows)
    choose_tokens = staticmethod(indexer.choose_tokens)
    latent_attention = staticmethod(latent.attend)

    def gather(self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor) -> Tensor:
        piece = pool.keys.new_empty(layers[1] - layers[0], 2, len(slots), heads[1] - heads[0], pool.head_size)
        self._move(pool, layers, heads, slots, piece, gather=True)
        return piece

    def scatter(self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor, kv: Tensor) -> None:
        # The kernel trusts these sizes, and a piece comes from another process.
        shape = layers[1] - layers[0], 2, len(slots), heads[1] - heads[0], pool.head_size
        if kv.shape != shape or kv.dtype != pool.keys.dtype:
            raise ValueError(f"A piece of {kv.dtype} {tuple(kv.shape)} does not fit {pool.keys.dtype} {shape}.")
        self._move(pool, layers, heads, slots, kv.contiguous(), gather=False)

    @staticmethod
    def _move(
        pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor, piece: Tensor, *, gather: bool
    ) -> None:
        if not (0 <= layers[0] <= layers[1] <= len(pool.keys) and 0 <= heads[0] <= heads[1] <= pool.kv_heads):
            raise ValueError(f"Layers {layers} and heads {heads} are not all in this pool.")
        keys, values = (fp8.as_stored(store)[layers[0] :, :, :, heads[0] :] for store in (pool.keys, pool.values))
        width = piece.shape[3] * pool.head_size
        rows.move_piece[triton.cdiv(len(slots), 32), triton.cdiv(width, 128), len(piece)](
            keys, values, fp8.as_stored(piece), slots, len(slots), width,
            LAYER_STRIDE=pool.keys.stride(0), PAGE_STRIDE=pool.keys.stride(1), SLOT_STRIDE=pool.keys.stride(2),
            PAGE=pool.page_size, SLOTS=32, WIDTH=128, GATHER=gather,
        )  # fmt: skip
