"""What every kernel set must do for sinks, wide heads, and keys that are also values. The truth is in float64."""

import itertools

import torch

from benchmarks.harness import synthetic

PAGE = 16


def check_sinks(kernels, kv_dtype, tolerance, *, size=32, window=0, same_bits=True):
    """The queries lie on both sides of position 256, where a softmax passes from one span to the next."""
    heads, kv_heads, context, count, device = 6, 2, 259, 5, kernels.device
    sinks = torch.tensor([-torch.inf, 0.0, 4.0, 6.0, 300.0, -300.0], device=device)
    tables = synthetic.scattered_blocks([context], PAGE)
    pool = kernels.new_pool(1, max(tables[0]) + 1, PAGE, kv_heads, size, kv_dtype)
    synthetic.poison(pool)
    qkv = torch.randn(context, heads + 2 * kv_heads, size).to(device, kernels.dtype)
    queries = qkv[-count:, :heads].flatten(1).contiguous()
    whole = synthetic.batch([(context, context)], tables, PAGE, device)
    if kv_dtype.is_floating_point:  # which is far quicker under Triton's interpreter
        kv = torch.stack(qkv[:, heads:].chunk(2, 1)).to(kv_dtype)
        kernels.scatter(pool, (0, 1), (0, kv_heads), whole.slots, kv[None])
    else:
        kernels.rope_write(qkv.flatten(1), None, pool, 0, whole)

    def attend(*cuts):
        spans = [(end - start, context - count + end) for start, end in itertools.pairwise(cuts)]
        batch = synthetic.batch(spans, tables * len(spans), PAGE, device)
        return kernels.attention(queries, window, pool, 0, batch, None, sinks)

    keys, values = (each.repeat_interleave(heads // kv_heads, 1) for each in qkv[:, heads:].double().chunk(2, 1))
    scores = torch.einsum("qhd,khd->qhk", qkv[-count:, :heads].double(), keys) / size**0.5
    positions = torch.arange(context, device=device)
    age = positions[-count:, None, None] - positions
    scores.masked_fill_((age < 0) | (age >= (window or context)), -torch.inf)
    weights = torch.cat([scores, sinks.double().expand(count, -1)[..., None]], -1).softmax(-1)[..., :-1]
    expected = torch.einsum("qhk,khd->qhd", weights, values).flatten(1)

    in_one_chunk, in_pieces = attend(0, count), attend(0, 1, 4, 5)
    for result in (in_one_chunk, in_pieces):
        torch.testing.assert_close(result.double(), expected, atol=tolerance, rtol=tolerance)
    assert not same_bits or torch.equal(in_one_chunk, in_pieces)


def check_value_norm_and_whole_head_rotation(kernels, tolerance, *, size, keys_as_values):
    heads, kv_heads, tokens, pairs, device = 4, 2, 3, size // 8, kernels.device
    given = (3 * torch.randn(tokens, heads + (1 if keys_as_values else 2) * kv_heads, size)).to(device, kernels.dtype)
    q_norm, k_norm, v_norm = torch.rand(3, size, device=device) + 0.5
    table = synthetic.rope_table(2 * pairs, device, positions=20)
    scales = torch.rand(20, device=device) + 0.5
    pool = kernels.new_pool(1, 2, PAGE, kv_heads, size, torch.float32)
    batch = synthetic.batch([(tokens, 18)], [[1, 0]], PAGE, device)
    form = {"v_norm": v_norm, "keys_as_values": keys_as_values, "whole_head": True, "query_scales": scales}
    queries = kernels.rope_write(given.flatten(1), table, pool, 0, batch, q_norm, k_norm, 1e-6, **form)
    keys, values = kernels.gather(pool, (0, 1), (0, kv_heads), batch.slots)[0]

    turns = torch.ones(tokens, 1, size // 2, dtype=torch.complex128, device=device)
    turns[:, 0, :pairs] = torch.complex(*table[batch.positions].double().chunk(2, -1))

    def rotated(x):
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)

    unit = given.double() / given.double().square().mean(-1, keepdim=True).sqrt()
    for result, expected in (
        (queries, rotated(unit[:, :heads] * q_norm).flatten(1) * scales[batch.positions, None]),
        (keys, rotated(unit[:, heads : heads + kv_heads] * k_norm)),
        (values, unit[:, -kv_heads:] * v_norm),
    ):
        torch.testing.assert_close(result.double(), expected, atol=tolerance, rtol=tolerance)
