"""What every kernel set must do for latent and sparse attention."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from baton.kernels.interface import RowPlace
from baton.kernels.latent import LatentHeads, Rotation, RowForm
from benchmarks.harness import synthetic

RANK, CONTENT, ROTARY, VALUE, PAGE = 48, 24, 16, 20, 5


def rotated(x, table, start, *, interleaved):
    """[tokens, heads, features], from position 0 on, as complex products."""
    turn = torch.complex(*table[: len(x), None].chunk(2, -1))
    part = x[..., start : start + ROTARY]
    low, high = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(low, high) * turn
    return torch.cat([x[..., :start], turned.real, turned.imag, x[..., start + ROTARY :]], -1)


class Sequence:
    """One request's pages, among others that hold NaN. Each step also has a row of padding."""

    def __init__(self, kernels, tokens, width, kv_dtype):
        (self.table,) = synthetic.scattered_blocks([tokens], PAGE)
        pages = torch.full((len(self.table) + 1, 2, PAGE, width * kv_dtype.itemsize), 255, dtype=torch.uint8)
        self.place = RowPlace(0, pages.to(kernels.device)[:, 1].view(kv_dtype))
        self.kernels, self.tokens = kernels, tokens

    def steps(self, cuts, *inputs):
        for start, end in zip([0, *cuts], [*cuts, self.tokens], strict=True):
            batch = synthetic.batch([(1, 0), (end - start, end)], [[0], self.table], PAGE, self.kernels.device)
            yield batch, *(torch.cat([x[:1], x[start:end]]).flatten(1).to(self.kernels.device) for x in inputs)


def check_latent_attention(
    kernels, kv_dtype, tolerance, *, heads, tokens, top_k=0, interleaved=True, cuts=(), rank=RANK, key_gain=1
):
    """Against the expanded form. With `cuts`, a second run in those chunks has the same bits. Returns the result."""
    x = torch.randn(tokens, rank + ROTARY).to(kernels.dtype)
    queries = torch.randn(tokens, heads, CONTENT + ROTARY).to(kernels.dtype)
    x[:, rank:] *= key_gain
    queries[..., CONTENT:] /= key_gain
    to_keys, to_values = ((torch.randn(heads, size, rank) / 7).to(kernels.dtype) for size in (CONTENT, VALUE))
    norm, table = torch.rand(rank) + 0.5, synthetic.rope_table(ROTARY)
    causal = torch.ones(tokens, tokens).tril().bool()
    chosen = torch.rand(tokens, tokens).where(causal, -1).topk(top_k or tokens).indices.sort().values

    latents = functional.rms_norm(x[:, :rank].float(), (rank,), norm, 1e-2)
    shared = rotated(x[:, None, rank:].float(), table, 0, interleaved=interleaved).expand(-1, heads, -1)
    keys = torch.cat([torch.einsum("tr,hcr->thc", latents, to_keys.float()), shared], -1)
    scores = torch.einsum("qhf,thf->hqt", rotated(queries.float(), table, CONTENT, interleaved=interleaved), keys)
    seen = causal & torch.zeros_like(causal).scatter(1, chosen, True)
    shares = (0.2 * scores).where(seen, -torch.inf).softmax(-1)
    expected = torch.einsum("hqt,tr,hvr->qhv", shares, latents, to_values.float()).flatten(1)
    if top_k:  # a token that sees fewer chooses them all
        chosen[:top_k] = torch.arange(top_k)

    weights = {"norm": norm.to(kernels.device), "table": table.to(kernels.device)}
    weights["matrices"] = kernels.pack_heads(to_keys.mT.contiguous(), to_values)
    form = RowForm("norm", None, 1e-2, Rotation("table", rank, interleaved))
    attention = LatentHeads("matrices", Rotation("table", CONTENT, interleaved), 0.2, top_k)

    def run(cuts):
        sequence, results = Sequence(kernels, tokens, rank + ROTARY, kv_dtype), []
        for batch, rows, own, choice in sequence.steps(cuts, x, queries, chosen.int()):
            kernels.write_rows(form, rows, weights, sequence.place, batch)
            batch = replace(batch, chosen=choice if top_k else None)
            result = kernels.latent_attention(attention, own, weights, sequence.place, batch).cpu()
            assert not result[0].any()
            results.append(result[1:])
        return torch.cat(results)

    whole = run([])
    torch.testing.assert_close(whole.float(), expected, atol=tolerance, rtol=tolerance)
    if cuts:
        assert torch.equal(run(cuts), whole)
    return whole


def choices(kernels, x, queries, head_weights, weights, top_k, *, cuts, interleaved=False, kv_dtype=None):
    rotation, sequence = Rotation("table", 0, interleaved), Sequence(kernels, *x.shape, kv_dtype or kernels.dtype)
    weights = {name: weight.to(kernels.device) for name, weight in weights.items()}
    results = []
    for batch, rows, own, own_weights in sequence.steps(cuts, x, queries, head_weights):
        kernels.write_rows(RowForm("norm", "bias", 1e-6, rotation), rows, weights, sequence.place, batch)
        batch = replace(batch, chosen=torch.full((len(rows), top_k), -1, dtype=torch.int32, device=kernels.device))
        kernels.choose_tokens(rotation, own_weights, own, weights, sequence.place, batch)
        results += batch.chosen[1:].tolist()
    return [chosen[: position + 1] for position, chosen in enumerate(results)]


def check_indexer(kernels, tolerance, *, heads, tokens, top_k, interleaved, cuts, kv_dtype=None):
    """Whatever is left out scores no higher than whatever is chosen, and chunks change no choice."""
    size, table = 48, synthetic.rope_table(ROTARY)
    x, queries, head_weights = (
        torch.randn(tokens, *shape).to(kernels.dtype) for shape in [(size,), (heads, size), (heads,)]
    )
    weights = {"norm": torch.rand(size) + 0.5, "bias": torch.randn(size), "table": table}
    keys = functional.layer_norm(x.float(), (size,), weights["norm"], weights["bias"], 1e-6)
    keys, turned = (rotated(each, table, 0, interleaved=interleaved) for each in (keys[:, None], queries.float()))
    scores = torch.einsum("qh,qht->qt", head_weights.float(), (turned @ keys[:, 0].T).relu()) / (heads * size) ** 0.5

    choose = partial(choices, kernels, x, queries, head_weights, weights, top_k, interleaved=interleaved)
    whole = choose(cuts=[], kv_dtype=kv_dtype)
    for position, chosen in enumerate(whole):
        left_out = sorted(set(range(position + 1)) - set(chosen))
        assert chosen == sorted(set(chosen)) and len(left_out) == max(position + 1 - top_k, 0)
        if left_out:
            assert scores[position, left_out].max() <= scores[position, chosen].min() + tolerance
    if cuts:
        assert choose(cuts=cuts, kv_dtype=kv_dtype) == whole


def check_ties_go_to_the_lower_position(kernels):
    """Every third key scores below zero or above it, by the sign of the head's weight. The others score a zero."""
    tokens, top_k, size = 24, 10, 32
    x = torch.zeros(tokens, size)
    x[:, -1] = -1
    x[::3, -1] = 1
    queries = functional.one_hot(torch.full((tokens, 1), size - 1)).float()
    signs = torch.tensor([[1.0], [-1.0]]).repeat(tokens // 2, 1)
    weights = {"norm": torch.ones(size), "bias": torch.zeros(size), "table": synthetic.rope_table(ROTARY)}
    inputs = (each.to(kernels.dtype) for each in (x, queries, signs))
    for position, chosen in enumerate(choices(kernels, *inputs, weights, top_k, cuts=[13])):
        ranked = sorted(range(position + 1), key=lambda other: -signs[position].item() * (other % 3 == 0))
        assert chosen == sorted(ranked[:top_k])
