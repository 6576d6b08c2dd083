"""What every kernel set must do for windows and snapshots."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch.nn import functional

from baton.kernels.interface import SnapshotPlace
from baton.kernels.recurrence import Recurrence
from benchmarks.harness import synthetic


def check_window_is_all_that_is_read(kernels, kv_dtype, page):
    """The pages before a window are another request's, and may hold NaN."""
    window, spans, device = 21, [(5, 90), (1, 75)], kernels.device
    tables = synthetic.scattered_blocks([context for _, context in spans], page)
    pool = kernels.new_pool(1, max(map(max, tables)) + 1, page, 1, 32, kv_dtype)
    synthetic.poison(pool)
    whole = synthetic.batch([(context, context) for _, context in spans], tables, page, device)
    kernels.rope_write(torch.randn(165, 4 * 32).to(device, kernels.dtype), None, pool, 0, whole)
    queries = torch.randn(6, 2 * 32).to(device, kernels.dtype)
    expected = kernels.attention(queries, window, pool, 0, synthetic.batch(spans, tables, page, device))
    for (count, context), table in zip(spans, tables, strict=True):
        gone = (context - count + 1 - window) // page
        table[:gone] = [0] * gone  # which nothing has written
    result = kernels.attention(queries, window, pool, 0, synthetic.batch(spans, tables, page, device))
    assert expected.isfinite().all()
    assert torch.equal(result, expected)


def scattered_snapshots(device, *shapes):
    """A place for each (parts, rows, width), and the tables of two sequences. The pages hold NaN."""
    slot = max(width for _, _, width in shapes) + 3
    counts = [parts * rows for parts, rows, _ in shapes]
    slots, columns = torch.randperm(sum(counts)), math.ceil(sum(counts) / 3)
    pages = torch.full((2 * columns + 1, 3 * slot), torch.nan, device=device)
    where = torch.stack([slots // 3, slots % 3 * slot + 1], -1).to(device, torch.int32).split(counts)
    places = [SnapshotPlace(0, pages, each.view(*shape[:2], 2)) for each, shape in zip(where, shapes, strict=True)]
    return places, (torch.randperm(2 * columns) + 1).view(2, -1).tolist()


def step_beside_padding(operation, inputs, end, tables, device, tentative=0):
    """Each input is [2 sequences, tokens, features], and so is the result. A row of padding goes between them."""
    count = inputs[0].shape[1]
    batch = synthetic.batch([(count, end), (1, 0), (count, end)], [tables[0], [0], tables[1]], end, device)
    batch = replace(batch, tentative=torch.tensor([tentative, 0, tentative], dtype=torch.int32, device=device))
    out = operation(*(torch.cat([x[0], x[0, :1], x[1]]).to(device) for x in inputs), batch)
    assert not out[count].any()
    return torch.stack([out[:count], out[count + 1 :]]).float().cpu()


def check_short_conv(kernels, tolerance, *, gated=True, exact=True):
    channels, length, tentative, tokens, device = 44, 4, 3, 30, kernels.device
    parts = 1 if gated else 2
    x = torch.randn(2, tokens, 3 * channels if gated else channels).to(kernels.dtype)
    taps = torch.randn(length + 1, channels)

    def convolved(signal):
        padded = functional.pad(signal.mT, (length - 1, 0))
        return functional.conv1d(padded, taps[:-1].T[:, None], taps[-1], groups=channels).mT

    if gated:
        first_gate, last_gate, signal = x.float().chunk(3, -1)
        expected = last_gate * convolved(first_gate * signal)
    else:
        expected = functional.silu(convolved(x.float()))

    def run(cuts, *, with_drafts):
        (place,), tables = scattered_snapshots(device, (parts, length - 1 + tentative, channels // parts))
        results = []

        def convolve(inputs, batch):
            return kernels.short_conv(inputs, taps.to(device), place, batch, gated=gated)

        for start, end in pairwise([0, *cuts, tokens]):
            if with_drafts:
                step_beside_padding(convolve, [torch.randn_like(x[:, :tentative])], start + tentative, tables, device)
            results.append(step_beside_padding(convolve, [x[:, start:end]], end, tables, device))
        return torch.cat(results, dim=1)

    whole = run([], with_drafts=False)
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
    slack = 0 if exact else tolerance
    torch.testing.assert_close(run([1, 2, 4, 15, 16], with_drafts=True), whole, atol=slack, rtol=slack)


RECURRENCES = {"delta rule": Recurrence(2, 24, 32, True), "mamba": Recurrence(3, 64, 16, False)}

# The start, the tokens that are right, the wrong ones after them, and how many of all those are tentative.
STEPS = [
    (0, 1, 2, 3),  # nothing is settled yet
    (1, 5, 0, 0),
    (6, 3, 0, 3),  # a whole draft is accepted
    (9, 1, 0, 1),
    (9, 1, 0, 1),  # a token runs again
    (10, 2, 1, 3),  # part of a draft is accepted
    (12, 0, 2, 2),  # none of it is
    (12, 4, 1, 2),
    (16, 2, 0, 1),
]


def plain_recurrence(x, controls, weights, shape):
    """One head at a time in float64, as the two papers write it. Inputs are [tokens, groups, features]."""
    size, (tokens, groups, _) = shape.key_size, x.shape
    result = torch.zeros(tokens, groups * shape.heads, shape.value_size)
    for number, (slope, bias, skip) in enumerate(weights.T.tolist()):
        group, head = divmod(number, shape.heads)
        state = torch.zeros(shape.value_size, size, dtype=torch.float64)
        for token, (row, control) in enumerate(zip(x[:, group].double(), controls[:, group].double(), strict=True)):
            query, key, value = row[:size], row[size : 2 * size], row[2 * size :].view(shape.heads, -1)[head]
            step = functional.softplus(control[head - shape.heads] + bias)
            state = state * torch.exp(slope * step)
            if shape.delta_rule:
                query, key, beta = query / query.norm() / size**0.5, key / key.norm(), control[head].sigmoid()
                state = state @ (torch.eye(size) - beta * key.outer(key)) + beta * value.outer(key)
            else:
                state = state + step * value.outer(key)
            result[token, number] = state @ query + skip * value
    return result.flatten(1)


def check_recurrence(kernels, shape, tolerance, *, exact=True):
    groups, tokens, device = 2, 18, kernels.device
    x = (torch.randn(2, tokens, groups, shape.inputs) / 2).to(kernels.dtype)
    controls = (2 * torch.randn(2, tokens, groups, shape.controls)).to(kernels.dtype)
    weights = torch.randn(3, groups * shape.heads)
    weights[0] = -torch.exp(weights[0] - 3)  # so the first token still shows in the last
    expected = torch.stack([plain_recurrence(*each, weights, shape) for each in zip(x, controls, strict=True)])

    def run(steps):
        shapes = (groups, shape.tiles, shape.tile_floats), (groups, 3, shape.pending_floats)
        places, tables = scattered_snapshots(device, *shapes)
        results = torch.zeros_like(expected)

        def recur(x, controls, batch):
            return kernels.recur(x, controls, weights.to(device), shape, *places, batch)

        for start, right, wrong, tentative in steps:
            end = start + right
            inputs = [torch.cat([y[:, start:end], torch.randn_like(y[:, :wrong])], 1).flatten(2) for y in (x, controls)]
            out = step_beside_padding(recur, inputs, end + wrong, tables, device, tentative)
            results[:, start:end] = out[:, :right]
        return results

    whole = run([(0, tokens, 0, 0)])
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
    slack = 0 if exact else tolerance
    torch.testing.assert_close(run(STEPS), whole, atol=slack, rtol=slack)
    return whole


def check_gated_norm(kernels, tolerance):
    x, gates = torch.randn(2, 5, 3, 20).to(kernels.dtype)
    weight, factors = torch.randn(3, 20), functional.silu(gates.float())

    def normalised(y):
        return y * (y.square().mean(-1, keepdim=True) + 0.01).rsqrt() * weight

    for gate_first, expected in (True, normalised(x * factors)), (False, normalised(x.float()) * factors):
        inputs = [each.flatten(-2).to(kernels.device, copy=True) for each in (x, gates, weight)]
        assert kernels.gated_norm(*inputs, 20, 0.01, gate_first=gate_first) is inputs[0]
        torch.testing.assert_close(inputs[0].float().cpu(), expected.flatten(1), atol=tolerance, rtol=tolerance)
