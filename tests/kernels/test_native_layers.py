import dataclasses
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.gate import Gate
from baton.kernels.program import EagerProgram
from baton.kernels.reference.kernels import ReferenceKernels
from benchmarks.harness import synthetic
from tests.support.native import (
    DTYPES,
    Biased,
    Unusual,
    batch_of,
    every_isa,
    ints,
    model_config,
    needs_native,
    poisoned_pool,
    quiet_torch,
    random_awq,
    same_bits,
    shuffled_tables,
)

pytestmark = needs_native


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


def eager(kernels, weights, pool):
    return EagerProgram(
        kernels, [layer.operations for layer in weights.shard.layers], weights.by_name, synthetic.places(weights, pool)
    )


def run_whole(kernels, shape, weights, prompt, dtype):
    pool = poisoned_pool(kernels, shape, dtype=dtype)
    batch = batch_of(pool, [(list(range(-(-len(prompt) // 16))), 0, len(prompt))])
    hidden = synthetic.program(kernels, weights, pool).run(prompt.clone(), [batch])
    return hidden, kernels.gather(pool, (0, 2), (0, shape.kv_heads), batch.slots.long())


@every_isa
@pytest.mark.parametrize(
    ("head_size", "family", "rotary"), [(16, Biased(), 1), (64, Biased(qk_norm=False), 1), (48, Unusual(), 0.75)]
)
def test_layers_match_the_reference(isa, head_size, family, rotary):
    shape, prompt = model_config(head_size=head_size, family=family, windows=(0, 9), rotary=rotary), torch.randn(70, 44)
    native, reference = (
        run_whole(k, shape, synthetic.weights(k, shape), prompt, torch.float32)
        for k in (NativeKernels(2, isa=isa), ReferenceKernels(torch.device("cpu"), torch.float32))
    )
    torch.testing.assert_close(native, reference, atol=5e-5, rtol=5e-5)


@every_isa
@pytest.mark.parametrize(
    ("dtype", "family"), [*((dtype, Biased()) for dtype in (*DTYPES, torch.int16)), (torch.int16, Unusual())]
)
def test_bits_do_not_depend_on_chunks_mates_threads_pages_blocks_keep_or_fusion(isa, dtype, family):
    chance, shape = random.Random(str(dtype)), model_config(family=family, windows=(0, 45))
    prompts = [torch.randn(length, 44) for length in (530, 257, 19)]
    arithmetic = "float32" if dtype == torch.float32 else "int16"
    alone = NativeKernels(1, isa=isa, arithmetic=arithmetic)
    expected = [run_whole(alone, shape, synthetic.weights(alone, shape), p, dtype) for p in prompts]
    for threads, page in ((2, 16), (3, 1), (5, 256), (1, 7), (2, 48)):
        kernels = NativeKernels(threads, isa=isa, arithmetic=arithmetic)
        weights = synthetic.weights(kernels, shape)
        pool = poisoned_pool(kernels, shape, page=page, dtype=dtype)
        tables, done = shuffled_tables(pool, map(len, prompts)), [0] * len(prompts)
        while waiting := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
            works = []
            for i in chance.sample(waiting, chance.randint(1, len(waiting))):
                start, done[i] = done[i], min(len(prompts[i]), done[i] + chance.choice((1, 1, 1, 2, 5, 16, 33, 150)))
                works.append((i, start, done[i]))
            hidden = torch.cat([prompts[i][start:end] for i, start, end in works])
            wanted = torch.cat([expected[i][0][start:end] for i, start, end in works])
            share = chance.choice((None, None, 0, 0.1, 0.8))
            keep = None if share is None else (torch.rand(len(hidden)) < share).nonzero().flatten()
            program = chance.choice((synthetic.program, eager))(kernels, weights, pool)
            batch = batch_of(pool, [(tables[i], start, end) for i, start, end in works])
            result = program.run(hidden, [batch], keep)
            assert same_bits(result, wanted if keep is None else wanted[keep]), (threads, page, works)
        for table, prompt, (_, kv) in zip(tables, prompts, expected, strict=True):
            slots = batch_of(pool, [(table, 0, len(prompt))]).slots
            assert same_bits(kernels.gather(pool, (0, 2), (0, shape.kv_heads), slots), kv)


def test_reduce_sees_both_partial_results_of_every_layer():
    kernels, shape, prompt = NativeKernels(2), model_config(), torch.randn(5, 44)
    pool = poisoned_pool(kernels, model_config(3, 1))
    program = synthetic.program(kernels, synthetic.weights(kernels, shape, tp=2), pool, reduce=torch.zeros_like)
    assert same_bits(program.run(prompt.clone(), [batch_of(pool, [([0], 0, 5)])]), prompt)


def test_calls_from_several_threads_do_not_disturb_each_other():
    kernels, shape = NativeKernels(4), model_config()
    weights, prompts = synthetic.weights(kernels, shape), [torch.randn(length, 44) for length in (1, 9, 40)]

    def run(prompt):
        return run_whole(kernels, shape, weights, prompt, torch.float16)[0]

    expected = [run(prompt) for prompt in prompts]
    with ThreadPoolExecutor(3) as threads:
        assert all(map(same_bits, threads.map(run, prompts * 30), itertools.cycle(expected)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": ints([0, 1, 1024])}, "position is outside"),
        ({"positions": ints([0, -1, 2])}, "position is outside"),
        ({"positions": torch.arange(3)}, "Expected positions"),
        ({"slots": ints([0, 1, 68 * 16])}, "slot is outside"),
        ({"slots": ints([0, 1, -2])}, "slot is outside"),
        ({"slots": ints([0, 1])}, "Expected slots"),
        ({"query_starts": ints([0, 2, 4])}, "Query starts"),
        ({"query_starts": ints([-1, 2, 3])}, "Query starts"),
        ({"query_starts": ints([0, 2, 1])}, "Query starts"),
        ({"context_lengths": ints([1, 1])}, "shorter than its queries"),
        ({"context_lengths": ints([2, -1])}, "shorter than its queries"),
        ({"context_lengths": ints([2, 17])}, "longer than its block table"),
        ({"block_tables": ints([[0], [68]])}, "block is outside"),
        ({"block_tables": ints([[-1], [1]])}, "block is outside"),
        ({"block_tables": ints([[0]])}, "row is outside"),
        ({"table_rows": ints([0, -1])}, "row is outside"),
        ({"table_rows": ints([0])}, "Expected query starts"),
    ],
)
def test_a_bad_batch_raises_before_anything_is_written(change, message):
    kernels, shape = NativeKernels(1), model_config()
    pool, weights = poisoned_pool(kernels, shape), synthetic.weights(kernels, shape)
    batch = dataclasses.replace(batch_of(pool, [([0], 0, 2), ([1], 0, 1)]), **change)
    with pytest.raises(ValueError, match=message):
        synthetic.program(kernels, weights, pool).run(torch.randn(3, 44), [batch])
    assert pool.keys.isnan().all()
    with pytest.raises(ValueError, match=message):
        eager(kernels, weights, pool).run(torch.randn(3, 44), [batch])


def test_bad_arguments_raise():
    k, shape = NativeKernels(1), model_config()
    pool, weights, x = poisoned_pool(k, shape), synthetic.weights(k, shape), torch.randn(2, 44)
    batch, slots, program = batch_of(pool, [([0], 0, 2)]), torch.arange(2), synthetic.program(k, weights, pool)
    qkv, _, gate_up, _ = (weights.by_name[matrix.name] for matrix, _ in weights.shard.layers[0].matrices())
    other_heads = dataclasses.replace(weights, by_name=synthetic.weights(k, model_config(heads=4)).by_name)
    awq = random_awq(64, 16, 32)
    for call, message in [
        (lambda: NativeKernels(0), "threads"),
        (lambda: NativeKernels(1, isa="mmx"), "not mmx"),
        (lambda: k.pack(x.double()), "not torch.float64"),
        (lambda: k.pack(x[0]), "matrix"),
        (lambda: k.pack(x, torch.zeros(3)), "bias"),
        (lambda: k.pack(x[:1], gate=Gate.SILU), "Cannot pack"),
        (lambda: k.pack(dataclasses.replace(awq, qzeros=awq.qzeros[:1])), "qzeros"),
        (lambda: k.pack(dataclasses.replace(awq, qweight=awq.qweight[:63])), "do not fit"),
        (lambda: k.new_pool(1, 1, 16, 1, 24, torch.float16), "head sizes"),
        (lambda: k.embed(qkv, torch.tensor([qkv.outputs])), "vocabulary"),
        (lambda: k.embed(qkv, torch.tensor([-1])), "vocabulary"),
        (lambda: k.embed(k.pack(awq), slots), "quantized"),
        (lambda: k.linear(x.half(), qkv), "activations"),
        (lambda: k.linear(torch.randn(2, 43), qkv), "activations"),
        (lambda: k.linear(torch.randn(44, 2).T, qkv), "contiguous"),
        (lambda: k.embed(gate_up, slots), "gated"),
        (lambda: k.linear(x, dataclasses.replace(qkv, isa="other")), "packed by"),
        (lambda: k.rms_norm(x, torch.ones(43), 1e-5), "weight"),
        (lambda: k.rms_norm(x, torch.ones(44), 1e-5, x[:1]), "delta"),
        (lambda: k.rope_write(k.linear(x, qkv), None, pool, 2, batch), "layer is outside"),
        (lambda: k.rope_write(k.linear(x, qkv), synthetic.rope_table(34), pool, 0, batch), "does not fit heads"),
        (lambda: k.attention(torch.randn(2, 192), 0, pool, -1, batch), "layer is outside"),
        (lambda: k.attention(torch.randn(2, 192), -1, pool, 0, batch), "window"),
        (lambda: k.attention(torch.randn(2, 96), 0, pool, 0, batch), "grouped"),
        (lambda: k.gather(pool, (0, 3), (0, 2), slots), "not all in the pool"),
        (lambda: k.gather(pool, (0, 2), (1, 3), slots), "not all in the pool"),
        (lambda: k.gather(pool, (0, 2), (0, 2), slots - 1), "slot is outside"),
        (lambda: k.scatter(pool, (0, 1), (0, 1), slots, torch.zeros(1, 2, 2, 1, 32)), "Expected KV"),
        (lambda: synthetic.program(k, weights, poisoned_pool(k, shape, layers=1)), "no layer for"),
        (lambda: program.run(torch.randn(2, 40), [batch]), "Expected activations"),
        (lambda: synthetic.program(k, other_heads, pool), "Expected a weight"),
        (lambda: synthetic.program(k, weights, poisoned_pool(k, model_config(kv_heads=3))), "other heads"),
        (lambda: program.run(x, [batch], keep=torch.tensor([2])), "kept row"),
        (lambda: program.run(x, [batch], keep=torch.tensor([1, 1])), "must rise"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
