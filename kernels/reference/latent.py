"""Latent and sparse attention in plain torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Batch, RowPlace
from baton.kernels.latent import LatentHeads, Rotation, RowForm
from baton.kernels.reference.snapshots import sequences

SLICE = 1 << 21
"""The most scores that are held at a time, unless one token has more."""


def write_rows(form: RowForm, x: Tensor, weights: Mapping[str, Any], place: RowPlace, batch: Batch) -> None:
    norm = weights[form.norm]
    normed, rest = x[:, : len(norm)].float(), x[:, len(norm) :].float()
    if form.bias:
        normed = functional.layer_norm(normed, norm.shape, norm, weights[form.bias], form.eps)
    else:
        normed = functional.rms_norm(normed, norm.shape, norm, form.eps)
    rows = _rotate(torch.cat([normed, rest], 1)[:, None], form.rotation, weights, batch)[:, 0]
    limit = torch.finfo(place.rows.dtype).max
    store_rows(rows.clamp(-limit, limit), place, batch)


def store_rows(rows: Tensor, place: RowPlace, batch: Batch) -> None:
    real = batch.slots >= 0
    slots = batch.slots[real]
    place.rows[slots // place.page_size, slots % place.page_size] = rows[real].to(place.rows.dtype)


def choose_tokens(
    rotation: Rotation,
    head_weights: Tensor,
    queries: Tensor,
    weights: Mapping[str, Any],
    place: RowPlace,
    batch: Batch,
) -> None:
    assert batch.chosen is not None
    heads, top_k = head_weights.shape[1], batch.chosen.shape[1]
    queries = _rotate(queries.view(len(queries), heads, -1).float(), rotation, weights, batch)
    for tokens, keys, unseen in _slices(place, batch, heads):
        scores = (head_weights[tokens, None].float() @ (queries[tokens] @ keys.T).relu_())[:, 0]
        ranked = scores.masked_fill_(unseen, -torch.inf).argsort(dim=1, descending=True, stable=True)
        best = ranked[:, :top_k].sort().values
        batch.chosen[tokens, : best.shape[1]] = best.int()


def latent_attention(
    attention: LatentHeads, queries: Tensor, weights: Mapping[str, Any], place: RowPlace, batch: Batch
) -> Tensor:
    into_latent, out_of_latent = weights[attention.matrices]
    heads, rank, content = into_latent.shape
    rotated = _rotate(queries.view(len(queries), heads, -1).float(), attention.rotation, weights, batch)
    absorbed = rotated.new_empty(len(queries), heads, place.rows.shape[2])
    absorbed[..., rank:] = rotated[..., content:]
    _by_head(rotated[..., :content], into_latent, absorbed[..., :rank])
    absorbed *= attention.scale
    sums = absorbed[..., :rank]  # each takes the place of its query
    if attention.top_k:
        for token, rows in _chosen_rows(place, batch):
            sums[token] = (absorbed[token] @ rows.T).softmax(-1) @ rows[:, :rank]
    else:
        for tokens, rows, unseen in _slices(place, batch, heads):
            scores = (absorbed[tokens] @ rows.T).masked_fill_(unseen[:, None], -torch.inf)
            sums[tokens] = scores.softmax(-1) @ rows[:, :rank]
    sums[batch.context_lengths.repeat_interleave(batch.query_starts.diff()) == 0] = 0  # padding
    result = queries.new_empty(len(queries), heads, out_of_latent.shape[1])
    _by_head(sums, out_of_latent, result)
    return result.flatten(1)


def _rotate(x: Tensor, rotation: Rotation, weights: Mapping[str, Any], batch: Batch) -> Tensor:
    """Of [tokens, heads, features]."""
    cos, sin = weights[rotation.table][batch.positions, None].chunk(2, -1)
    start, middle, end = (rotation.start + halves * cos.shape[-1] for halves in range(3))
    low, high = slice(start, middle), slice(middle, end)
    if rotation.interleaved:
        low, high = slice(start, end, 2), slice(start + 1, end, 2)
    rotated = x.clone()
    rotated[..., low] = x[..., low] * cos - x[..., high] * sin
    rotated[..., high] = x[..., high] * cos + x[..., low] * sin
    return rotated


def _by_head(x: Tensor, matrices: Tensor, result: Tensor) -> None:
    """One matrix is widened at a time."""
    for head, matrix in enumerate(matrices):
        result[:, head] = x[:, head] @ matrix.float().T


def _read(place: RowPlace, table: Tensor, positions: Tensor) -> Tensor:
    return place.rows[table[positions // place.page_size], positions % place.page_size].float()


def _slices(place: RowPlace, batch: Batch, heads: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some tokens of a sequence, the rows that the last of them sees, and for each token those that it does not."""
    for number, first, end, earlier in sequences(batch):
        table, context = batch.block_tables[batch.table_rows[number]], earlier + end - first
        positions = torch.arange(context, device=table.device)
        rows, count = _read(place, table, positions), max(SLICE // (heads * context), 1)
        for start in range(first, end, count):
            stop = min(start + count, end)
            seen = positions[: context - (end - stop)]
            yield slice(start, stop), rows[: len(seen)], seen > seen[start - stop :, None]


def _chosen_rows(place: RowPlace, batch: Batch) -> Iterator[tuple[int, Tensor]]:
    assert batch.chosen is not None
    for number, first, end, earlier in sequences(batch):
        table = batch.block_tables[batch.table_rows[number]]
        for position, token in enumerate(range(first, end), start=earlier):
            yield token, _read(place, table, batch.chosen[token, : position + 1].clamp(0, position))
