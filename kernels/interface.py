"""The calls that a kernel set provides. `program.py` runs whole layers through them.

Activations are contiguous [tokens, features] tensors of `Kernels.dtype`. No operation may let a slot beyond a
sequence's context, or before its window, reach its result: such slots can hold anything, NaN included.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton.kernels.arithmetic import Arithmetic
from baton.kernels.gate import Gate
from baton.kernels.latent import LatentHeads, Rotation, RowForm
from baton.kernels.recurrence import Recurrence
from baton.kernels.routing import Routing


@dataclass(frozen=True)
class Source:
    """A matrix for the native kernels to pack, in contiguous tensors of the shapes that its format calls for."""

    format: int  # `Format` in cpu/src/matrix.h
    values: Tensor
    zeros: Tensor | None = None
    scales: Tensor | None = None  # float32
    group: int = 0  # the inputs that share a scale


class Fp8Activations(NamedTuple):
    """How rows are rounded for FP8 tensor cores. A row has a scale for each of the weight's groups of inputs."""

    scale: float = 0.0  # a calibrated one for all of them; 0: each follows its own largest magnitude
    powers_of_two: bool = False  # whether the latter are rounded up to those

    def serving(self, scales: Sequence[float]) -> Fp8Activations:
        """For several matrices with these calibrated scales. If one lacks its scale, none is used."""
        usable = all(0 < scale < math.inf for scale in scales)
        return self._replace(scale=max(scales) if usable else 0.0)


class Tiles(NamedTuple):
    """How a Triton kernel reads a matrix of any format. The tensors are contiguous, and on the device.

    `load(values, zeros, scales, k, tile, INPUTS, OUTPUTS, GROUP, DEPTH, COLUMNS, DTYPE)` is a Triton function. For the
    inputs from `k` and the outputs from `tile * COLUMNS`, it gives [DEPTH, COLUMNS] numbers of DTYPE, and the float32
    scale of each column. Beyond the matrix they are zeros.
    """

    load: Any
    values: Tensor
    zeros: Tensor | None = None  # AWQ's zero points, or FP4's group scales, which `load` applies itself
    scales: Tensor | None = None
    group: int = 0  # the inputs that share a scale, which DEPTH divides; 0: all
    activations: Fp8Activations | None = None  # with it, DTYPE may be FP8

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.values, self.zeros, self.scales) if tensor is not None)


class Quantized(ABC):
    """A matrix that stays narrow in memory. It tells each kernel set how to use it, so no set names a format."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def to(self, device: torch.device) -> Quantized: ...

    @abstractmethod
    def __getitem__(self, outputs: Tensor) -> Quantized:
        """With its outputs in that order."""

    @abstractmethod
    def dequantize(self, start: int = 0, end: int | None = None) -> Tensor:
        """Outputs `start` to `end`, both multiples of 8, as a float32 [outputs, inputs] matrix."""

    @abstractmethod
    def for_native(self) -> Source:
        """What the native kernels pack into their panels. Raises ValueError if its tensors do not fit together."""

    @abstractmethod
    def for_triton(self, device: torch.device) -> Tiles:
        """The same on every kind of card, since the stages of a host share it."""


Weight = Tensor | Quantized
"""A dense weight is [outputs, inputs], in float32, float16 or bfloat16."""


@dataclass(frozen=True)
class Linear:
    """A weight and its bias in the form that one kernel set wants. Each set has its own subclass."""

    inputs: int
    outputs: int  # with a paired gate: the gate's and up's together
    nbytes: int
    gate: Gate

    @property
    def results(self) -> int:
        return self.outputs // 2 if self.gate.paired else self.outputs


@dataclass(frozen=True)
class Mixture:
    """A router and its experts in the form that one kernel set wants. Each set has its own subclass."""

    router: Linear
    correction: Tensor | None  # float32 [experts], which `Routing` adds to the ranks
    scales: Tensor | None  # and multiplies the weights by
    own: range  # the experts that it has. A token may choose others, which then add nothing.


@dataclass(frozen=True)
class Pool:
    """A view of the pages as KV of one shape. Both tensors start [layers, pages, ...], with the same strides.

    What follows those two dimensions is contiguous, and its layout is the kernel set's.
    """

    keys: Tensor
    values: Tensor
    page_size: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class KvPlace:
    """Where one layer keeps its keys and values."""

    table: int  # which of a step's batches lists its pages
    pool: Pool
    index: int  # among the pool's layers


@dataclass(frozen=True)
class SnapshotPlace:
    """Where one layer keeps its snapshot, which is equal parts of some rows of float32. A row never spans two pages."""

    table: int  # which of a step's batches lists its pages: one row of `block_tables` is one request's snapshot
    pages: Tensor  # float32 [pages, floats]
    rows: Tensor  # int32 [parts, rows, 2]: each one's column in `block_tables`, and its offset in that page


@dataclass(frozen=True)
class RowPlace:
    """Where one layer keeps a plain row for each token, which all heads share. Every kernel set lays it out alike."""

    table: int
    rows: Tensor  # [pages, page_size, width]; only the pages are strided

    @property
    def page_size(self) -> int:
        return self.rows.shape[1]


Place = KvPlace | SnapshotPlace | RowPlace


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens stand. Tensors are int32, on the device. A slot is page * page_size + offset.

    A step has one batch for each table of pages. They differ only in `slots` and `block_tables`.
    """

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]; -1 writes no KV. In a step's last batch, it marks only padding.
    query_starts: Tensor  # [sequences + 1]: sequence i owns rows query_starts[i] to query_starts[i + 1]
    context_lengths: Tensor  # [sequences], this step's tokens included; 0 marks padding, which attends to zeros
    block_tables: Tensor  # [rows, width], kept from step to step; entries past a context are never read
    table_rows: Tensor  # [sequences]: each one's row of `block_tables`
    max_query: int
    max_context: int  # an upper bound
    chosen: Tensor | None = None  # [tokens, top_k], with sparse attention: what the latest indexer chose
    tentative: Tensor | None = None  # [sequences], with snapshots: how many of the last tokens may be taken back


class Kernels(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype
    arithmetic: Arithmetic = "float32"

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None, *, gate: Gate = Gate.NONE) -> Linear:
        """Take a CPU weight to the device, keeping its width."""

    @abstractmethod
    def pack_experts(
        self,
        router: Linear,
        gate_up: Iterable[Linear],
        down: Iterable[Linear],
        correction: Tensor | None = None,
        scales: Tensor | None = None,
        own: range | None = None,
    ) -> Mixture:
        """One matrix of each kind, alike in format, for each of the router's outputs in `own`, by default for all.

        The vectors are whole, and on the device.
        """

    def pack_heads(self, into_latent: Tensor, out_of_latent: Tensor) -> object:
        """The matrices of `LatentHeads`, from dense CPU weights of [heads, outputs, inputs]."""
        return into_latent.to(self.device), out_of_latent.to(self.device)

    def new_pages(self, count: int, nbytes: int) -> Tensor:
        """Uninitialised uint8 [count, nbytes]."""
        return torch.empty(count, nbytes, dtype=torch.uint8, device=self.device)

    def pool_in(self, cells: Tensor, page_size: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Pool:
        """`cells` is a part of the pages, as uint8 [pages, layers, bytes]. Each holds a block's keys, then values."""
        block = self._block_shape(page_size, kv_heads, head_size, dtype)
        keys, values = torch.unflatten(cells.view(dtype), 2, (2, *block)).transpose(0, 1).unbind(2)
        return Pool(keys, values, page_size, kv_heads, head_size)

    def _block_shape(self, page_size: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> tuple[int, ...]:
        """Of one layer's keys in a page. Raises ValueError for KV that this set cannot keep."""
        if not dtype.is_floating_point:
            raise ValueError("Only the native kernels keep KV as integers; build them here, or set --kv-cache-dtype.")
        return page_size, kv_heads, head_size

    def new_pool(
        self, layers: int, blocks: int, page_size: int, kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> Pool:
        """In pages of its own, one for each block."""
        cell = 2 * page_size * kv_heads * head_size * dtype.itemsize
        cells = self.new_pages(blocks, layers * cell).view(blocks, layers, cell)
        return self.pool_in(cells, page_size, kv_heads, head_size, dtype)

    @abstractmethod
    def embed(self, table: Linear, tokens: Tensor) -> Tensor:
        """Rows of a packed dense weight, so that tied embeddings are stored once. `tokens` is int64."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        """Of any format, and through the weight's gate if it has one."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        weights: Mixture,
        routing: Routing,
        slots: Tensor | None = None,
        router_input: Tensor | None = None,
        chosen: tuple[RowPlace, Batch] | None = None,
    ) -> Tensor:
        """Each row through the experts that it is routed to, by that row of `router_input`, which is `x` if None.

        The weighted results are summed in order of expert number. An expert that no row chose is not read. `slots` are
        the batch's: a set may give zeros for padding. The rows of `chosen` get each token's experts, in rising order.
        """

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """Multiply `x` in place by the sigmoid of `gates`, each of which covers an equal run of its row."""

    @abstractmethod
    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float, delta: Tensor | None = None) -> Tensor:
        """Add `delta` to `hidden` in place, then return the normalised sum."""

    @abstractmethod
    def joint_squares(self, qkv: Tensor, norms: tuple[Tensor, Tensor], ranks: int) -> Tensor:
        """Float32 [tokens, 2]: the mean squares of the queries and of the keys, each divided by `ranks`.

        They lie at the start of `qkv`, and are as wide as the weights of their `norms`.
        """

    @abstractmethod
    def joint_norm(self, qkv: Tensor, norms: tuple[Tensor, Tensor], squares: Tensor, eps: float) -> Tensor:
        """In place: an RMSNorm of all the queries, and one of all the keys, whose mean `squares` are given."""

    @abstractmethod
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
        """Normalise and rotate queries and keys, store keys and values in the pool's layer, return the queries.

        `qkv` holds the query heads, then the key heads, then the value heads. With `keys_as_values` it has none of the
        last, and the values are the keys as they are given. `v_norm` normalises the values.

        `table` is float32 [positions, width]: a position's cosines, then its sines. The two halves of a head's first
        `width` features rotate together, or with `whole_head`, the first `width / 2` of each half of the head.
        `query_scales` is float32, and has a factor for the rotated queries of each of the table's positions.
        """

    @abstractmethod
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
        """Causal attention of [tokens, heads * head_size] queries, with every key and value read from the pool.

        A query sees `window` positions, its own included, or all if that is 0. `scale` is 1 / sqrt(head_size) if None.
        `sinks` is float32 [heads]: one more score in each head's softmax, which is not scaled and has no value.
        """

    @abstractmethod
    def short_conv(self, x: Tensor, taps: Tensor, place: SnapshotPlace, batch: Batch, *, gated: bool) -> Tensor:
        """A causal convolution of each channel by itself, and then SiLU.

        If it is `gated`, `x` holds thirds. The first times the last is convolved, and the second takes SiLU's place.
        `taps` is float32 [length + 1, channels]: the weights from the oldest token to the newest, then the bias.

        The snapshot is a ring of the latest inputs, in which a position's row is its remainder. It has room for
        tentative tokens too, so to run a position again, or to reject a draft, needs no other step. Each of its parts
        has an equal run of the channels.
        """

    @abstractmethod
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
        """Each head's result of the recurrence that `recurrence.py` defines. Padding gives zeros.

        `x` and `controls` hold one group after another. `weights` is float32 [3, heads]: slopes, biases and skips.
        Both snapshots have a part for each group: `states` a row for each tile, `pending` for each tentative token.
        A sequence that starts at position 0 reads neither.
        """

    @abstractmethod
    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, *, gate_first: bool
    ) -> Tensor:
        """In place: an RMSNorm of each run of `size` features, times SiLU of the gates, in either order."""

    @abstractmethod
    def write_rows(self, form: RowForm, x: Tensor, weights: Mapping[str, Any], place: RowPlace, batch: Batch) -> None:
        """Store each token's row in that form. `x` stays as it is."""

    @abstractmethod
    def choose_tokens(
        self,
        rotation: Rotation,
        head_weights: Tensor,
        queries: Tensor,
        weights: Mapping[str, Any],
        place: RowPlace,
        batch: Batch,
    ) -> None:
        """Fill `batch.chosen` with the positions that score highest for each token, in rising order.

        A score is the weighted sum over the heads of ReLU(query . row), and the lower position wins a tie. A token
        that sees fewer than `top_k` positions chooses them all, and the rest of its choice means nothing.
        """

    @abstractmethod
    def latent_attention(
        self, attention: LatentHeads, queries: Tensor, weights: Mapping[str, Any], place: RowPlace, batch: Batch
    ) -> Tensor:
        """Causal, with every row read from its page. Padding gives zeros."""

    @abstractmethod
    def gather(self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor) -> Tensor:
        """A new contiguous [layers, 2, slots, heads, head_size] tensor of the pool's dtype, keys first."""

    @abstractmethod
    def scatter(self, pool: Pool, layers: tuple[int, int], heads: tuple[int, int], slots: Tensor, kv: Tensor) -> None:
        """The inverse of `gather`. In both, ranges count from the pool's own first layer and head."""
