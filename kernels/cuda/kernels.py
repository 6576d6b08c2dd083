"""The Triton kernel set. No operation waits for the device or reads from it, so all of them can be captured.

A kernel is compiled once for a model: no size that changes from step to step is a compile-time constant.
"""

import os
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda import attention, awq, rows
from baton.kernels.interface import AwqWeight, Batch, Geometry, Kernels, Layer, Linear, Pool, Weight

# Fused multiply-add is Triton's default up to 3.9, which warns that this will change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

WIDEN_ELEMENTS = 1 << 21
"""The most elements converted at a time, of a weight that is stored in another width than the activations."""


@dataclass(frozen=True)
class DeviceLinear(Linear):
    weight: Weight
    bias: Tensor | None


class TritonKernels(Kernels):
    """A block is [page_size, kv_heads, head_size]. With TRITON_INTERPRET=1, the device may be the CPU."""

    name = "triton"

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self.dtype = dtype

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Linear:
        if isinstance(weight, AwqWeight):
            inputs, outputs = len(weight.qweight), weight.scales.shape[1]
            if (group := inputs // len(weight.scales)) % awq.MIN_DEPTH:
                raise ValueError(f"The Triton kernels need AWQ groups of a multiple of {awq.MIN_DEPTH}, not {group}.")
            parts = [
                part.contiguous().to(self.device) for part in (weight.qweight, weight.qzeros, weight.scales.half())
            ]
            weight = AwqWeight(*parts)
        else:
            outputs, inputs = weight.shape
            dtype = self.dtype if weight.itemsize == self.dtype.itemsize else weight.dtype
            weight = weight.contiguous().to(self.device, dtype)
            parts = [weight]
        if bias is not None:
            bias = bias.to(self.device, self.dtype)
            parts.append(bias)
        return DeviceLinear(inputs, outputs, sum(part.nbytes for part in parts), weight, bias)

    def new_pool(
        self, layers: int, blocks: int, page_size: int, kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> Pool:
        keys = torch.empty(layers, blocks, page_size, kv_heads, head_size, dtype=dtype, device=self.device)
        return Pool(keys, torch.empty_like(keys), page_size, kv_heads, head_size)

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        assert isinstance(table, DeviceLinear) and isinstance(table.weight, Tensor)
        return table.weight.index_select(0, tokens).to(self.dtype)

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        assert isinstance(weight, DeviceLinear)
        stored = weight.weight
        if isinstance(stored, AwqWeight):
            return awq.multiply(x, stored, weight.bias)
        if stored.dtype == self.dtype:
            return functional.linear(x, stored, weight.bias)
        y = x.new_empty(len(x), weight.outputs)
        width = max(WIDEN_ELEMENTS // weight.inputs, 1)
        for start in range(0, weight.outputs, width):
            torch.mm(x, stored[start : start + width].to(self.dtype).T, out=y[:, start : start + width])
        return y if weight.bias is None else y.add_(weight.bias)

    def swiglu(self, x: Tensor, gate_up: Linear) -> Tensor:
        both, features = self.linear(x, gate_up), gate_up.outputs // 2
        result = x.new_empty(len(x), features)
        rows.swiglu[len(x), triton.cdiv(features, 1024)](both, result, FEATURES=features, WIDTH=1024)
        return result

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float, delta: Tensor | None = None) -> Tensor:
        count, features = hidden.shape
        width, result = triton.next_power_of_2(features), torch.empty_like(hidden)
        rows.rms_norm[(count,)](
            hidden, delta, weight, result, eps, FEATURES=features, WIDTH=width, num_warps=min(max(width // 512, 1), 16)
        )
        return result

    def rope_write(self, qkv: Tensor, layer: Layer, geometry: Geometry, pool: Pool, index: int, batch: Batch) -> Tensor:
        heads, kv_heads, size = geometry.heads, geometry.kv_heads, geometry.head_size
        queries = qkv.new_empty(len(qkv), heads * size)
        rows.rope_write[len(qkv), triton.cdiv(heads + 2 * kv_heads, 16)](
            qkv, queries, pool.keys[index], pool.values[index], layer.q_norm, layer.k_norm,
            geometry.rope, batch.positions, batch.slots, geometry.eps,
            HEADS=heads, KV_HEADS=kv_heads, SIZE=size, HALF=triton.next_power_of_2(size // 2), TILE=16,
        )  # fmt: skip
        return queries

    def attention(self, queries: Tensor, window: int, pool: Pool, index: int, batch: Batch) -> Tensor:
        return attention.attend(queries, window, pool, index, batch)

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
        keys, values = (store[layers[0] :, :, :, heads[0] :] for store in (pool.keys, pool.values))
        width = piece.shape[3] * pool.head_size
        rows.move_piece[triton.cdiv(len(slots), 32), triton.cdiv(width, 128), len(piece)](
            keys, values, piece, slots, len(slots), width,
            LAYER_STRIDE=pool.keys.stride(0), SLOT_STRIDE=pool.kv_heads * pool.head_size,
            SLOTS=32, WIDTH=128, GATHER=gather,
        )  # fmt: skip
