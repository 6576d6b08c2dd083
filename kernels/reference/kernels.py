"""Every operation in plain torch: the meaning of the interface, and the fallback where nothing faster runs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.gate import Gate
from baton.kernels.interface import Batch, Linear, Mixture, Pool, RowPlace, Weight
from baton.kernels.program import KernelSet
from baton.kernels.reference import experts, latent, snapshots
from baton.kernels.routing import Routing

SLICE = 1 << 21
"""The most elements of a weight that are widened, or attention scores that are held, at a time."""


@dataclass(frozen=True)
class PlainLinear(Linear):
    weight: Weight
    bias: Tensor | None


@dataclass(frozen=True)
class PlainMixture(Mixture):
    gate_up: tuple[Linear, ...]
    down: tuple[Linear, ...]


def _normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).mul_(weight).to(x.dtype)


def _queries_and_keys(qkv: Tensor, norms: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    queries, keys = map(len, norms)
    return qkv[:, :queries], qkv[:, queries : queries + keys]


def _rotate(x: Tensor, angles: Tensor, *, whole_head: bool = False) -> Tensor:
    cos, sin = angles.unsqueeze(1).chunk(2, -1)
    pairs = cos.shape[-1]
    distance = x.shape[-1] // 2 if whole_head else pairs
    low, high = x[..., :pairs], x[..., distance : distance + pairs]
    rotated = x.clone()
    rotated[..., :pairs] = low * cos - high * sin
    rotated[..., distance : distance + pairs] = high * cos + low * sin
    return rotated


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 saturates, since real keys come near its limit."""
    limit = torch.finfo(dtype).max
    return (x.clamp(-limit, limit) if dtype.itemsize == 1 else x).to(dtype)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int, scale: float, sinks: Tensor | None) -> Tensor:
    """Queries [rows, kv_heads, group, size] stand at the last positions of float32 keys [kv_heads, context, size]."""
    rows, kv_heads, group, size = queries.shape
    positions = torch.arange(keys.shape[1], device=keys.device)
    own = positions[-rows:, None]
    unseen = positions > own
    if window:
        unseen |= positions <= own - window
    scores = queries.float().permute(1, 2, 0, 3).flatten(1, 2) @ keys.mT
    scores.mul_(scale).view(kv_heads, group, rows, -1).masked_fill_(unseen, -torch.inf)
    result = (scores.softmax(-1) @ values).view(kv_heads, group, rows, size).permute(2, 0, 1, 3)
    if sinks is not None:
        of_keys = scores.logsumexp(-1).view(kv_heads, group, rows).permute(2, 0, 1)
        result *= (of_keys - sinks.view(kv_heads, group)).sigmoid()[..., None]  # the share that a sink leaves them
    return result


def _sequences(batch: Batch) -> Iterator[tuple[int, int, int, int]]:
    """The first row, end row, context and table row of each sequence that is not padding."""
    spans = pairwise(batch.query_starts.tolist())
    contexts, table_rows = batch.context_lengths.tolist(), batch.table_rows.tolist()
    for (first, last), context, table_row in zip(spans, contexts, table_rows, strict=True):
        if context:
            yield first, last, context, table_row


def _split(slots: Tensor, pool: Pool) -> tuple[Tensor, Tensor]:
    return slots // pool.page_size, slots % pool.page_size


class ReferenceKernels(KernelSet):
    """A block is [page_size, kv_heads, head_size]."""

    name = "reference"

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device = torch.device(device)
        self.dtype = dtype

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gate: Gate = Gate.NONE) -> Linear:
        outputs, inputs = weight.shape
        weight = weight.to(self.device)
        nbytes = weight.nbytes
        if bias is not None:
            bias = bias.to(self.device, self.dtype)
            nbytes += bias.nbytes
        return PlainLinear(inputs, outputs, nbytes, gate, weight, bias)

    def pack_experts(
        self,
        router: Linear,
        gate_up: Iterable[Linear],
        down: Iterable[Linear],
        correction: Tensor | None = None,
        scales: Tensor | None = None,
        own: range | None = None,
    ) -> Mixture:
        return PlainMixture(router, correction, scales, own or range(router.outputs), tuple(gate_up), tuple(down))

    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        assert isinstance(table, PlainLinear)
        rows = table.weight[tokens]
        return (rows if isinstance(rows, Tensor) else rows.dequantize()).to(self.dtype)

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        assert isinstance(weight, PlainLinear)
        return experts.apply_gate(self._multiply(x, weight), weight.gate)

    def _multiply(self, x: Tensor, weight: PlainLinear) -> Tensor:
        stored = weight.weight
        if isinstance(stored, Tensor) and stored.dtype == x.dtype:
            return functional.linear(x, stored, None if weight.bias is None else weight.bias.to(x.dtype))
        y = x.new_empty(len(x), weight.outputs)
        width = max(SLICE // weight.inputs // 8, 1) * 8
        for start in range(0, weight.outputs, width):
            end = start + width
            part = stored[start:end] if isinstance(stored, Tensor) else stored.dequantize(start, end)
            y[:, start:end] = functional.linear(x, part.to(x.dtype))
        return y if weight.bias is None else y.add_(weight.bias)

    def experts(
        self,
        x: Tensor,
        weights: Mixture,
        routing: Routing,
        slots: Tensor | None = None,
        router_input: Tensor | None = None,
        chosen: tuple[RowPlace, Batch] | None = None,
    ) -> Tensor:
        assert isinstance(weights, PlainMixture)
        router_input = x if router_input is None else router_input
        logits = self.linear(router_input.float(), weights.router)
        numbers, shares = experts.route(logits, weights, routing)
        if chosen:
            latent.store_rows(numbers.sort().values, *chosen)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(numbers.flatten().tolist()).intersection(weights.own)):
            rows, places = torch.where(numbers == expert)
            held = weights.own.index(expert)
            result = self.linear(self.linear(x[rows], weights.gate_up[held]), weights.down[held])
            total.index_add_(0, rows, result.float().mul_(shares[rows, places, None]))
        return total.to(x.dtype)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        torch.unflatten(x, 1, (gates.shape[1], -1)).mul_(gates.float().sigmoid()[..., None])
        return x

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float, delta: Tensor | None = None) -> Tensor:
        return _normalise(hidden if delta is None else hidden.add_(delta), weight, eps)

    def joint_squares(self, qkv: Tensor, norms: tuple[Tensor, Tensor], ranks: int) -> Tensor:
        return torch.stack([part.float().square().mean(-1) for part in _queries_and_keys(qkv, norms)], 1) / ranks

    def joint_norm(self, qkv: Tensor, norms: tuple[Tensor, Tensor], squares: Tensor, eps: float) -> Tensor:
        for part, weight, mean in zip(_queries_and_keys(qkv, norms), norms, squares.T, strict=True):
            part.copy_(part.float() * torch.rsqrt(mean[:, None] + eps) * weight)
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
        heads = torch.unflatten(qkv, 1, (-1, pool.head_size))
        if keys_as_values:
            heads = torch.cat([heads, heads[:, -pool.kv_heads :]], 1)
        counts = [heads.shape[1] - 2 * pool.kv_heads, pool.kv_heads, pool.kv_heads]
        queries, keys, values = torch.split(heads, counts, 1)
        if q_norm is not None:
            queries = _normalise(queries, q_norm, eps)
        if k_norm is not None:
            keys = _normalise(keys, k_norm, eps)
        if v_norm is not None:
            values = _normalise(values, v_norm, eps)
        if table is not None:
            angles = table[batch.positions]
            queries, keys = (_rotate(x, angles, whole_head=whole_head) for x in (queries, keys))
        if query_scales is not None:
            queries = (queries * query_scales[batch.positions, None, None]).to(queries.dtype)
        real = batch.slots >= 0
        pages, offsets = _split(batch.slots[real], pool)
        for store, rows in ((pool.keys, keys), (pool.values, values)):
            store[index, pages, offsets] = _narrow(rows[real], store.dtype)
        return queries.flatten(1).contiguous()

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
        grouped = torch.unflatten(queries, 1, (pool.kv_heads, -1, pool.head_size))
        result = torch.zeros_like(grouped)
        heads = queries.shape[1] // pool.head_size
        for first, last, context, table_row in _sequences(batch):
            earliest = max(context - (last - first) + 1 - window, 0) if window else 0
            first_block, offset = divmod(earliest, pool.page_size)
            blocks = batch.block_tables[table_row, first_block : math.ceil(context / pool.page_size)]
            keys, values = (
                store[index][blocks].flatten(0, 1)[offset : offset + context - earliest].transpose(0, 1).float()
                for store in (pool.keys, pool.values)
            )
            rows = max(SLICE // (heads * context), 1)
            for start in range(first, last, rows):
                end = min(start + rows, last)
                seen = context - earliest - (last - end)
                result[start:end] = _attend(grouped[start:end], keys[:, :seen], values[:, :seen], window, scale, sinks)
        return result.flatten(1)

    short_conv = staticmethod(snapshots.short_conv)
    recur = staticmethod(snapshots.recur)
    gated_norm = staticmethod(snapshots.gated_norm)
    write_rows = staticmethod(latent.write_rows)
    choose_tokens = staticmethod(latent.choose_tokens)
    latent_attention = staticmethod(latent.latent_attention)

    def gather(self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor) -> Tensor:
        where = slice(*layers), *_split(slots, pool), slice(*heads)
        return torch.stack([pool.keys[where], pool.values[where]], 1)

    def scatter(self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor, kv: Tensor) -> None:
        where = slice(*layers), *_split(slots, pool), slice(*heads)
        pool.keys[where], pool.values[where] = kv.unbind(1)
