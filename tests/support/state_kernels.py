"""What every kernel set must do for windows and snapshots."""

import torch
from torch.nn import functional

from baton.kernels.interface import SnapshotPlace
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


def check_short_conv(kernels, tolerance):
    channels, length, tentative, tokens, device = 44, 4, 3, 30, kernels.device
    x = torch.randn(2, tokens, 3 * channels).to(kernels.dtype)
    taps = torch.randn(length + 1, channels)
    first_gate, last_gate, signal = x.float().chunk(3, -1)
    padded = functional.pad((first_gate * signal).mT, (length - 1, 0))
    expected = last_gate * functional.conv1d(padded, taps[:-1].T[:, None], taps[-1], groups=channels).mT

    def run(cuts, *, with_drafts):
        pages = torch.full((5, 4 * channels + 4), torch.nan, device=device)
        rows = [(row // 4, 4 + row % 4 * channels) for row in range(length - 1 + tentative)]
        place = SnapshotPlace(0, pages, torch.tensor(rows, dtype=torch.int32, device=device))
        results = []

        def step(inputs, end):
            count = inputs.shape[1]
            batch = synthetic.batch([(count, end), (1, 0), (count, end)], [[3, 1], [0], [2, 4]], tokens, device)
            padding = torch.zeros(1, 3 * channels, dtype=kernels.dtype)
            out = kernels.short_conv(
                torch.cat([inputs[0], padding, inputs[1]]).to(device), taps.to(device), place, batch
            )
            assert not out[count].any()
            return torch.stack([out[:count], out[count + 1 :]]).float().cpu()

        for start, end in zip([0, *cuts], [*cuts, tokens], strict=True):
            if with_drafts:
                step(torch.randn_like(x[:, :tentative]), start + tentative)
            results.append(step(x[:, start:end], end))
        return torch.cat(results, dim=1)

    whole = run([], with_drafts=False)
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(run([1, 2, 4, 15, 16], with_drafts=True), whole)
