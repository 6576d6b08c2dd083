# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A causal convolution. One launch computes every token at once, and a second then updates the rings.

An input is the same float32 number whether it comes from the step or from the ring, so chunks change no bit.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import BATCH
from baton.kernels.interface import Batch, SnapshotPlace

WIDTH = 1024
"""The channels of one program."""


@triton.jit
def _input(x, row, channels, mask, CHANNELS: tl.constexpr, GATED: tl.constexpr):
    at = x + row.to(tl.int64) * (3 * CHANNELS if GATED else CHANNELS) + channels
    signal = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    if GATED:
        signal *= tl.load(at + 2 * CHANNELS, mask=mask, other=0.0).to(tl.float32)
    return signal


@triton.jit
def snapshot_row(pages, places, table, row, PAGE_STRIDE: tl.constexpr):
    """`row` counts through all the parts."""
    place = places + 2 * row
    return pages + tl.load(table + tl.load(place)).to(tl.int64) * PAGE_STRIDE + tl.load(place + 1)


@triton.jit
def _own_channels(PART: tl.constexpr, WIDTH: tl.constexpr):
    """This program's part of the snapshot, and its channels within that part."""
    runs = tl.cdiv(PART, WIDTH)
    return tl.program_id(1) // runs, tl.program_id(1) % runs * WIDTH + tl.arange(0, WIDTH)


@triton.jit(do_not_specialize=BATCH)
def convolve(
    x, taps, result, pages, places, query_starts, context_lengths, tables, table_rows, table_stride, sequences,
    CHANNELS: tl.constexpr, PART: tl.constexpr, GATED: tl.constexpr, LENGTH: tl.constexpr,
    RING: tl.constexpr, PAGE_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    part, within = _own_channels(PART, WIDTH)
    channels, real = part * PART + within, within < PART
    sequence = -1
    for base in range(0, sequences, 256):
        i = base + tl.arange(0, 256)
        starts = tl.load(query_starts + i, mask=i < sequences, other=0)
        sequence += tl.sum(((i < sequences) & (starts <= row)).to(tl.int32))
    first, context = tl.load(query_starts + sequence), tl.load(context_lengths + sequence)
    position = context - (tl.load(query_starts + sequence + 1) - row)
    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    total = tl.load(taps + LENGTH * CHANNELS + channels, mask=real, other=0.0)
    for k in tl.static_range(LENGTH):
        back = LENGTH - 1 - k
        in_step = row - back >= first
        ring_row = snapshot_row(pages, places, table, part * RING + tl.maximum(position - back, 0) % RING, PAGE_STRIDE)
        remembered = tl.load(ring_row + within, mask=real & (row - back < first) & (position >= back), other=0.0)
        signal = tl.where(in_step, _input(x, row - back, channels, real & in_step, CHANNELS, GATED), remembered)
        total = tl.fma(tl.load(taps + k * CHANNELS + channels, mask=real, other=0.0), signal, total)
    if GATED:
        gate = tl.load(x + (row.to(tl.int64) * 3 + 1) * CHANNELS + channels, mask=real, other=0.0).to(tl.float32)
    else:
        gate = tl.sigmoid(total)
    tl.store(result + row.to(tl.int64) * CHANNELS + channels, tl.where(context > 0, total * gate, 0.0), mask=real)


@triton.jit(do_not_specialize=BATCH)
def remember(
    x, pages, places, query_starts, context_lengths, tables, table_rows, table_stride,
    CHANNELS: tl.constexpr, PART: tl.constexpr, GATED: tl.constexpr,
    RING: tl.constexpr, PAGE_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Each program stores some channels of one of a sequence's last tokens."""
    sequence, back = tl.program_id(0), tl.program_id(2)
    part, within = _own_channels(PART, WIDTH)
    channels, real = part * PART + within, within < PART
    row, context = tl.load(query_starts + sequence + 1) - 1 - back, tl.load(context_lengths + sequence)
    if (row >= tl.load(query_starts + sequence)) & (context > 0):
        table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
        ring_row = snapshot_row(pages, places, table, part * RING + (context - 1 - back) % RING, PAGE_STRIDE)
        tl.store(ring_row + within, _input(x, row, channels, real, CHANNELS, GATED), mask=real)


def short_conv(x: Tensor, taps: Tensor, place: SnapshotPlace, batch: Batch, *, gated: bool) -> Tensor:
    length, channels = len(taps) - 1, taps.shape[1]
    sequences, (parts, ring, _) = len(batch.context_lengths), place.rows.shape
    runs = parts * triton.cdiv(channels // parts, WIDTH)
    result = x.new_empty(len(x), channels)
    tables = batch.block_tables, batch.table_rows, batch.block_tables.stride(0)
    where = place.pages, place.rows, batch.query_starts, batch.context_lengths, *tables
    shape = {"CHANNELS": channels, "PART": channels // parts, "GATED": gated}
    shape |= {"RING": ring, "PAGE_STRIDE": place.pages.stride(0), "WIDTH": WIDTH}
    convolve[len(x), runs](x, taps, result, *where, sequences, **shape, LENGTH=length)
    remember[sequences, runs, min(ring, batch.max_query)](x, *where, **shape)
    return result
