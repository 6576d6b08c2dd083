"""The operations on snapshots, in plain torch."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Batch, SnapshotPlace
from baton.kernels.recurrence import KEY_NORM_EPS, Recurrence


def sequences(batch: Batch) -> Iterator[tuple[int, int, int, int]]:
    """The number, first row, end row and start position of each sequence that is not padding."""
    spans = pairwise(batch.query_starts.tolist())
    for number, ((first, last), context) in enumerate(zip(spans, batch.context_lengths.tolist(), strict=True)):
        if context:
            yield number, first, last, context - (last - first)


class _Snapshot:
    """One sequence's rows, which are read and written as [rows, parts, width]."""

    def __init__(self, place: SnapshotPlace, batch: Batch, sequence: int, width: int) -> None:
        columns, offsets = place.rows.transpose(0, 1).unbind(2)
        self._where = batch.block_tables[batch.table_rows[sequence]][columns], offsets
        self._rows_at_any_offset = place.pages.unfold(1, width, 1)

    def read(self) -> Tensor:
        return self._rows_at_any_offset[self._where]

    def write(self, rows: Tensor) -> None:
        self._rows_at_any_offset[self._where] = rows


def short_conv(x: Tensor, taps: Tensor, place: SnapshotPlace, batch: Batch, *, gated: bool) -> Tensor:
    inputs = x.float()
    if gated:
        first_gate, last_gate, signal = inputs.chunk(3, -1)
        inputs = first_gate * signal
    result = torch.zeros_like(inputs)
    *weights, bias = taps
    parts, ring_rows, _ = place.rows.shape
    for sequence, first, last, start in sequences(batch):
        snapshot = _Snapshot(place, batch, sequence, len(bias) // parts)
        ring, count = snapshot.read(), last - first
        before = torch.arange(start + 1 - len(weights), start, device=x.device)
        earlier = ring[before % ring_rows].flatten(1).where(before[:, None] >= 0, 0.0)
        joined = torch.cat([earlier, inputs[first:last]])
        result[first:last] = sum((weight * joined[k : k + count] for k, weight in enumerate(weights)), bias)
        latest = torch.arange(start + max(count - ring_rows, 0), start + count, device=x.device)
        ring[latest % ring_rows] = inputs[last - len(latest) : last].view(len(latest), parts, -1)
        snapshot.write(ring)
    return (result.mul_(last_gate) if gated else functional.silu(result)).to(x.dtype)


def recur(
    x: Tensor,
    controls: Tensor,
    weights: Tensor,
    shape: Recurrence,
    states: SnapshotPlace,
    pending: SnapshotPlace,
    batch: Batch,
) -> Tensor:
    assert batch.tentative is not None
    groups, size, width = len(states.rows), shape.key_size, shape.strip_width
    queries, keys, values = torch.split(x.float().view(len(x), groups, -1), [size, size, shape.values], -1)
    controls = controls.float().view(len(x), groups, -1)
    slopes, biases, skips = weights.view(3, groups, shape.heads)
    rates = functional.softplus(controls[..., -shape.heads :] + biases)
    decays = torch.exp(rates * slopes)
    if shape.delta_rule:
        queries, keys = _unit(queries) * size**-0.5, _unit(keys)
        rates = controls[..., : shape.heads].sigmoid()

    result = torch.zeros_like(values)
    for sequence, first, last, start in sequences(batch):
        stored = _Snapshot(states, batch, sequence, shape.tile_floats)
        waiting = _Snapshot(pending, batch, sequence, shape.pending_floats)
        rows = waiting.read()
        reached = rows.view(torch.int32)[0, :, -1]
        state = x.new_zeros(groups, size, shape.values, dtype=torch.float32)
        if start:
            state = stored.read().transpose(0, 1).reshape(groups, -1, size, width).transpose(1, 2).flatten(2)
            for token in rows[: max(start - int(reached[0]), 0), :, :-1]:
                state = _fold(state, *torch.split(token, [size, shape.values, shape.heads], -1))

        settled, settled_state = last - int(batch.tentative[sequence]), state
        for row in range(first, last):
            update = values[row]
            if shape.delta_rule:
                update = update - _by_head(decays[row], _recall(keys[row], state))
            update = _by_head(rates[row], update)
            state = _fold(state, keys[row], update, decays[row])
            result[row] = _recall(queries[row], state) + _by_head(skips, values[row])
            if row < settled:
                settled_state = state
            else:
                rows[row - settled, :, :-1] = torch.cat([keys[row], update, decays[row]], -1)
        reached.fill_(start + settled - first)
        waiting.write(rows)
        strips = settled_state.reshape(groups, size, -1, width).transpose(1, 2)
        stored.write(strips.reshape(groups, shape.tiles, -1).transpose(0, 1))
    return result.flatten(1).to(x.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + KEY_NORM_EPS)


def _by_head(factors: Tensor, x: Tensor) -> Tensor:
    """Multiplies each head's run of the last dimension by its factor."""
    return x * factors.repeat_interleave(x.shape[-1] // factors.shape[-1], -1)


def _recall(key: Tensor, state: Tensor) -> Tensor:
    return (key[:, :, None] * state).sum(1)


def _fold(state: Tensor, key: Tensor, update: Tensor, decays: Tensor) -> Tensor:
    """`state` is [groups, key features, all heads' value features]."""
    return _by_head(decays[:, None], state) + key[:, :, None] * update[:, None]


def gated_norm(x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, *, gate_first: bool) -> Tensor:
    wide, factors = x.float(), functional.silu(gates.float())
    if gate_first:
        wide = wide * factors
    wide = functional.rms_norm(torch.unflatten(wide, 1, (-1, size)), [size], eps=eps).flatten(1) * weight
    return x.copy_(wide if gate_first else wide * factors)
