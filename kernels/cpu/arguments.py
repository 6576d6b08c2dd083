"""Tensors as the extension takes them: addresses and sizes, once their dtypes and shapes are known to be right."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from baton.kernels.interface import Batch, Linear, Pool

Fields = tuple[Any, ...]
"""A struct of the extension, in the order of its FIELDS. It does not keep its tensors alive."""

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float8_e4m3fn: 3, torch.float8_e5m2: 4}
"""`Format` in src/matrix.h."""

INT8 = 11
"""Likewise. It is the one quantized format that an embedding may have."""

INT16 = 7

HEAD_SIZES = range(16, 513, 16)


@dataclass(frozen=True)
class PackedLinear(Linear):
    """No field holds an address, since the host's store moves `memory` to where all stages map it."""

    isa: str  # panels are as wide as its vectors
    embeds: bool  # whether its format can be an embedding table's
    integer: bool  # whether it is multiplied as 16-bit integers
    layout: Fields  # the extension's struct, after its two addresses
    bias_offset: int | None
    memory: Tensor = field(repr=False, compare=False)

    @cached_property
    def fields(self) -> Fields:
        return matrix_fields(self.memory, self.bias_offset, self.layout)


def matrix_fields(memory: Tensor, bias_offset: int | None, layout: Fields) -> Fields:
    start = memory.data_ptr()
    return start, 0 if bias_offset is None else start + bias_offset, *layout


def address(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
    """Where a tensor starts; 0 for None."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"Expected {name} as a contiguous CPU tensor of {dtype} {list(shape)}, "
            f"not {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}."
        )
    return tensor.data_ptr()


def matrix_shape(name: str, tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim != 2:
        raise ValueError(f"Expected {name} as a matrix, not {list(tensor.shape)}.")
    rows, columns = tensor.shape
    return rows, columns


def widened_scales(scales: Tensor) -> Tensor:
    """Packing narrows them again, and saturates. It would hide an infinite scale, so that becomes NaN."""
    return scales.float().contiguous().nan_to_num(nan=torch.nan, posinf=torch.nan, neginf=torch.nan)


def format_of(dtype: torch.dtype) -> int:
    if dtype not in FORMATS:
        raise ValueError(f"The native kernels store float32, float16, bfloat16 or FP8, not {dtype}.")
    return FORMATS[dtype]


def kv_format(dtype: torch.dtype) -> int:
    return INT16 if dtype == torch.int16 else format_of(dtype)


def packed(weight: Linear, isa: str) -> PackedLinear:
    if not isinstance(weight, PackedLinear) or weight.isa != isa:
        raise ValueError(f"Expected a weight packed by the native {isa} kernels.")
    return weight


def check_pool_shape(page_size: int, kv_heads: int, head_size: int) -> None:
    if head_size not in HEAD_SIZES:
        raise ValueError(f"The native kernels take head sizes that are multiples of 16 up to 512, not {head_size}.")
    if page_size < 1 or kv_heads < 1:
        raise ValueError("A pool needs at least one slot in a page and one KV head.")


def pool_fields(pool: Pool) -> Fields:
    check_pool_shape(pool.page_size, pool.kv_heads, pool.head_size)
    dtype, (layers, blocks) = pool.keys.dtype, pool.keys.shape[:2]
    if (pool.keys.shape, pool.keys.stride()) != (pool.values.shape, pool.values.stride()):
        raise ValueError("Expected values in the shape and the strides of the keys.")
    block = pool.kv_heads, pool.page_size * pool.head_size
    keys, values = address("keys", pool.keys[0, 0], dtype, *block), address("values", pool.values[0, 0], dtype, *block)
    strides = pool.keys.stride()[:2]
    return keys, values, layers, blocks, *strides, pool.page_size, pool.kv_heads, pool.head_size, kv_format(dtype)


def batch_fields(batch: Batch, tokens: int) -> Fields:
    tables, width = matrix_shape("block tables", batch.block_tables)
    sequences = batch.table_rows.numel()
    top_k = 0 if batch.chosen is None else batch.chosen.shape[-1]
    return (
        address("positions", batch.positions, torch.int32, tokens),
        address("slots", batch.slots, torch.int32, tokens),
        address("query starts", batch.query_starts, torch.int32, sequences + 1),
        address("context lengths", batch.context_lengths, torch.int32, sequences),
        address("block tables", batch.block_tables, torch.int32, tables, width),
        address("table rows", batch.table_rows, torch.int32, sequences),
        address("tentative tokens", batch.tentative, torch.int32, sequences),
        tokens,
        sequences,
        tables,
        width,
        address("the chosen positions", batch.chosen, torch.int32, tokens, top_k),
        top_k,
    )


def query_heads(features: int, pool: Pool) -> int:
    heads, rest = divmod(features, pool.head_size)
    if rest or heads < 1 or heads % pool.kv_heads:
        raise ValueError(f"Queries of {features} features cannot be grouped over {pool.kv_heads} KV heads.")
    return heads


def kv_features(pool: Pool, *, keys_as_values: bool) -> int:
    """Those that follow the queries in the input of `rope_write`."""
    return (1 if keys_as_values else 2) * pool.kv_heads * pool.head_size


def rope_fields(
    table: Tensor | None,
    norms: Sequence[Tensor | None],
    eps: float,
    head_size: int,
    *,
    keys_as_values: bool,
    whole_head: bool,
    query_scales: Tensor | None,
) -> Fields:
    """`norms` are those of the queries, the keys and the values."""
    q_norm, k_norm, v_norm = norms
    positions, width = (0, 0) if table is None else matrix_shape("the RoPE table", table)
    if width % 2 or width > head_size:
        raise ValueError(f"A RoPE table of width {width} does not fit heads of size {head_size}.")
    return (
        address("the RoPE table", table, torch.float32, positions, width),
        positions,
        width,
        (head_size if whole_head else width) // 2,
        address("the query norm", q_norm, torch.float32, head_size),
        address("the key norm", k_norm, torch.float32, head_size),
        address("the value norm", v_norm, torch.float32, head_size),
        address("the query scales", query_scales, torch.float32, positions),
        eps,
        keys_as_values,
    )


def joint_norm_fields(norms: Iterable[Tensor], width: int) -> Fields:
    q_norm, k_norm = norms
    queries, keys = q_norm.numel(), k_norm.numel()
    if not 0 < queries + keys <= width:
        raise ValueError(f"Rows of {width} features do not hold {queries} of queries and {keys} of keys.")
    weights = (
        address("the query norm", q_norm, torch.float32, queries),
        address("the key norm", k_norm, torch.float32, keys),
    )
    return *weights, queries, keys, width


def attention_fields(features: int, window: int, scale: float, sinks: Tensor | None, pool: Pool) -> Fields:
    if window < 0:
        raise ValueError("A window cannot be negative.")
    heads = query_heads(features, pool)
    return heads, window, 1 / scale, address("the sinks", sinks, torch.float32, heads)
