"""Compiles what the kernel set launches, for a GPU that is not there: `python -m ... CAPABILITY`, printing JSON.

Triton is given a driver that only names a target, and every launch becomes a compilation. So the constants,
options and specialisations are those of production, not a copy of them.
"""

import itertools
import json
import re
import sys
from dataclasses import replace
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.common.checkpoints.formats.awq import Awq
from baton.common.checkpoints.formats.fp8 import Fp8
from baton.common.checkpoints.formats.schemes import Scheme, Schemes
from baton.common.checkpoints.formats.scope import Modules
from baton.common.checkpoints.weights import torch_dtype
from baton.common.models.families.qwen import Qwen3
from baton.kernels.cuda.deterministic import DeterministicKernels
from baton.kernels.cuda.kernels import TritonKernels
from baton.kernels.gate import Gate
from baton.kernels.interface import Fp8Activations, RowPlace, SnapshotPlace
from baton.kernels.latent import LatentHeads, Rotation, RowForm
from baton.kernels.recurrence import Recurrence
from baton.kernels.routing import Routing, Scores
from benchmarks.harness import synthetic

ADA = 89


def in_one_shape(stored):
    """Each shape of quantized matrix is compiled apart."""
    return Schemes((Scheme(stored, Modules.listed(["down_proj"])),))


BY_KV_DTYPE = {
    # heads, head size, page size, and the rest of the config
    "bfloat16": (8, 128, 16, {"format": in_one_shape(Awq(128))}),
    "float16": (
        14,
        96,
        5,
        {
            "format": in_one_shape(Awq(64)),
            "family": Qwen3(),
            "rotary": 0.75,
            "dtype": "float16",
        },
    ),
    "fp8": (2, 128, 16, {"format": in_one_shape(Fp8((128, 128)))}),
}


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def run_layer(kernels, shape, pool, program, spans, offset=0):
    tables = synthetic.scattered_blocks([context for _, context in spans], pool.page_size)
    batch = synthetic.batch(spans, tables, pool.page_size, "cpu")
    # A runner cuts a batch's tensors out of one buffer, so they start anywhere.
    for name in ("positions", "slots", "query_starts", "context_lengths", "block_tables", "table_rows"):
        tensor = getattr(batch, name)
        tensor.set_(torch.cat([tensor.new_zeros(offset), tensor.flatten()])[offset:].view(tensor.shape))
    hidden = torch.empty(len(batch.slots), shape.hidden_size, dtype=kernels.dtype)
    program.run(hidden, [batch])
    part = (offset % 2, 2), (offset % 2, shape.kv_heads), batch.slots
    kernels.scatter(pool, *part, kernels.gather(pool, *part))


def experts(drain):
    kernels = TritonKernels("cpu", torch.bfloat16)
    matrices = [partial(synthetic.dense, dtype=kernels.dtype)]
    matrices += [partial(quantized, group=128) for quantized in (synthetic.awq, synthetic.fp8)]
    mixtures = [synthetic.RandomExperts(6, 256, 384, matrix).pack(kernels) for matrix in matrices]
    gates = Gate.CLAMPED_SILU, Gate.RELU_SQUARED
    biased = partial(synthetic.RandomExperts, 6, 256, 384, matrices[0], extras=True)
    grouped = [biased(gate=gate).pack(kernels) for gate in gates]
    mixtures.append(synthetic.RandomExperts(6, 256, 384, matrices[0]).pack(kernels, own=range(1, 2)))
    norms = torch.empty(128), torch.empty(64)
    routing = Routing(2, scores=Scores.SIGMOID, groups=3, top_groups=2, scale=2.5)
    for counts in ([2, 200], [1, 16, 49]):
        for mixture, count in itertools.product(grouped, counts):
            x = torch.empty(count, 256, dtype=kernels.dtype)
            kernels.sigmoid_gate(kernels.experts(x, mixture, routing), x.new_empty(count, 1))
            kernels.joint_norm(x, norms, kernels.joint_squares(x, norms, 2), 1e-6)
        for mixture, count in itertools.product(mixtures, counts):
            slots = torch.zeros(2 * count, dtype=torch.int32)[count:]
            place = RowPlace(0, torch.empty(3, 16, 2, dtype=torch.uint8))
            chosen = place, replace(synthetic.batch([(1, 1)], [[0]], 16, "cpu"), slots=slots)
            kernels.experts(torch.empty(count, 256, dtype=kernels.dtype), mixture, Routing(2), slots, chosen=chosen)
        yield drain()


def four_bit_floats(drain):
    """Through every kernel that multiplies. gpt-oss's 2880 inputs end in a short tile."""
    for matrix, kind in (synthetic.mxfp4, TritonKernels), (synthetic.nvfp4, DeterministicKernels):
        kernels, plain = kind("cpu", torch.bfloat16), TritonKernels("cpu", torch.bfloat16)
        x = torch.empty(200, 2880, dtype=kernels.dtype)
        weight = kernels.pack(matrix(2880, 64))
        for rows in (1, 200):
            plain.linear(x[:rows], weight)
        kernels.linear(x[:1], weight)
        kernels.experts(x[:1], synthetic.RandomExperts(2, 2880, 96, matrix).pack(kernels), Routing(2))
    return drain()


def bytes_with_scales(drain):
    """int8, through every kernel that multiplies."""
    kernels, matrix = TritonKernels("cpu", torch.bfloat16), partial(synthetic.int8, group=32)
    x, weight = torch.empty(200, 576, dtype=kernels.dtype), kernels.pack(matrix(576, 70))
    for each, rows in (kernels, 1), (kernels, 200), (DeterministicKernels("cpu", kernels.dtype), 1):
        each.linear(x[:rows], weight)
    kernels.embed(weight, torch.zeros(2, dtype=torch.int64))
    kernels.experts(x[:1], synthetic.RandomExperts(2, 576, 64, matrix).pack(kernels), Routing(2))
    return drain()


def fp8_activations(drain):
    """With a scale for each token in two products, and for each block in a third and in experts."""
    kernels, x = TritonKernels("cpu", torch.bfloat16), torch.empty(1025, 512, dtype=torch.bfloat16)
    kernels.fp8_cores = True

    def matrix(inputs, outputs, group=128):
        return replace(synthetic.fp8(inputs, outputs, group), activations=Fp8Activations())

    for group, rows in (512, 1), (512, 1025), (128, 200):
        kernels.linear(x[:rows], kernels.pack(matrix(512, 512, group)))
    kernels.experts(
        x[:1], synthetic.RandomExperts(2, 512, 512, matrix, gate=Gate.RELU_SQUARED).pack(kernels), Routing(2)
    )
    return drain()


def snapshots(drain):
    """At the shapes of LFM2, Qwen3.5-27B and Nemotron 3 Nano."""
    kernels = TritonKernels("cpu", torch.bfloat16)
    empty, pages = partial(torch.empty, dtype=kernels.dtype), torch.empty(2, 4096)

    def place(parts, rows):
        return SnapshotPlace(0, pages, torch.zeros(parts, rows, 2, dtype=torch.int32))

    for steps in [[(2, 2), (1, 1)]], [[(1, 1)], [(1, 9)] * 16, [(256, 999)]]:
        for spans in steps:
            batch = synthetic.batch(spans, [[0]] * len(spans), 1024, "cpu")
            rows = len(batch.slots)
            kernels.short_conv(empty(rows, 3 * 2048), torch.empty(4, 2048), place(1, 3), batch, gated=True)
            for groups, shape in (16, Recurrence(3, 128, 128, True)), (8, Recurrence(8, 128, 64, False)):
                x, controls = empty(rows, groups * shape.inputs), empty(rows, groups * shape.controls)
                x = kernels.short_conv(x, torch.empty(5, x.shape[1]), place(groups, 7), batch, gated=False)
                places = place(groups, shape.tiles), place(groups, 4)
                y = kernels.recur(x, controls, torch.empty(3, groups * shape.heads), shape, *places, batch)
                kernels.gated_norm(y, y, torch.empty(y.shape[1]), 128, 1e-6, gate_first=not shape.delta_rule)
        yield drain()


def deterministic(drain):
    kernels = DeterministicKernels("cpu", torch.bfloat16)
    weights = synthetic.dense(256, 384, kernels.dtype), synthetic.awq(256, 384, 128), synthetic.fp8(256, 384, 128)
    matrices = [kernels.pack(weight, bias) for weight, bias in zip(weights, [torch.ones(384), None, None], strict=True)]
    pools = [kernels.new_pool(1, 1, 16, 2, *head) for head in [(128, kernels.dtype), (256, torch.float8_e4m3fn)]]
    for counts, spans in ([2, 17, 200], [(2, 2)]), ([1, 16, 128, 2048], [(1, 1), (16, 4000)]):
        for matrix, count in itertools.product(matrices, counts):
            kernels.linear(torch.empty(count, 256, dtype=kernels.dtype), matrix)
        for pool, last in itertools.product(pools, ([(1, 9)], [])):
            batch = synthetic.batch(spans + last, [[0] * 250] * len(spans + last), 16, "cpu")
            kernels.attention(torch.empty(len(batch.slots), 8 * pool.head_size, dtype=kernels.dtype), 0, pool, 0, batch)
        yield drain()


def chunk_and_lone_query():
    return synthetic.batch([(80, 80), (1, 1)], [[0] * 5, [0]], 16, "cpu")


def heads_of_512():
    """With all that Gemma 4, gpt-oss and Ministral 3 add."""
    batch, norm = chunk_and_lone_query(), torch.ones(512)
    form = {"v_norm": norm, "keys_as_values": True, "whole_head": True, "query_scales": torch.ones(2)}
    for kind, dtype in itertools.product((TritonKernels, DeterministicKernels), (torch.bfloat16, torch.float32)):
        kernels = kind("cpu", dtype)
        pool = kernels.new_pool(1, 1, 16, 2, 512, dtype)
        qk = torch.empty(len(batch.slots), 18 * 512, dtype=dtype)
        queries = kernels.rope_write(qk, torch.ones(2, 128), pool, 0, batch, norm, norm, 1e-6, **form)
        kernels.attention(queries, 0, pool, 0, batch, 1.0, torch.ones(16))


def latent(drain):
    """At DeepSeek V3.2's sizes."""
    kernels = TritonKernels("cpu", torch.bfloat16)
    empty = partial(torch.empty, dtype=kernels.dtype)
    weights = {"table": torch.empty(9, 64), "norm": torch.empty(512), "key norm": torch.empty(128)}
    weights["matrices"] = empty(128, 512, 128), empty(128, 128, 512)
    kinds = [(kernels.dtype, 0), (kernels.dtype, 2048), (torch.float8_e4m3fn, 2048), (torch.float32, 0)]
    for steps in [[(2, 2)]], [[(1, 1)], [(16, 4000), (1, 9)], [(200, 300)]]:
        for (kv_dtype, top_k), spans in itertools.product(kinds, steps):
            batch = synthetic.batch(spans, [[0] * 250] * len(spans), 16, "cpu")
            tokens = len(batch.slots)
            batch = replace(batch, chosen=empty(tokens, top_k, dtype=torch.int32))
            rows, keys = (RowPlace(0, empty(1, 16, width, dtype=kv_dtype)) for width in (576, 128))
            form = RowForm("norm", None, 1e-6, Rotation("table", 512, interleaved=True))
            kernels.write_rows(form, empty(tokens, 576), weights, rows, batch)
            if top_k:
                form = RowForm("key norm", "key norm", 1e-6, Rotation("table", 0, interleaved=False))
                kernels.write_rows(form, empty(tokens, 128), weights, keys, batch)
                kernels.choose_tokens(form.rotation, empty(tokens, 64), empty(tokens, 64 * 128), weights, keys, batch)
            heads = LatentHeads("matrices", Rotation("table", 128, interleaved=True), 0.1, top_k)
            kernels.latent_attention(heads, empty(tokens, 128 * 192), weights, rows, batch)
        yield drain()


def main(capability):
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        assert kernel.asm["cubin"]
        compiled[kernel.hash] = kernel

    def drain():
        kernels = [
            {
                "name": kernel.name,
                "shared": kernel.metadata.shared,
                "tensor_cores": "mma" in kernel.asm["ptx"],
                "warp_groups": "wgmma" in kernel.asm["ptx"],
                "fp8_cores": bool(re.search(r"mma\S*\.e4m3\.e4m3", kernel.asm["ptx"])),
                "stores_operands": "local_alloc %" in kernel.asm["ttgir"],
                "prefetches": "cp.async" in kernel.asm["ptx"],
            }
            for key, kernel in compiled.items()
            if key not in seen
        ]
        seen.update(compiled)
        return kernels

    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.run = compile_only
    report, seen = {}, set()
    if capability == ADA:  # which differs from Ampere only in this
        return {"fp8 activations": fp8_activations(drain)}
    for name, (heads, size, page_size, fields) in BY_KV_DTYPE.items():
        shape = synthetic.config(heads, 2, size, 256, 256, **fields)
        kernels = TritonKernels("cpu", torch_dtype(shape.dtype))
        pool = kernels.new_pool(2, 1, page_size, 2, size, torch_dtype(name))
        program = synthetic.program(kernels, synthetic.weights(kernels, shape), pool)
        run_layer(kernels, shape, pool, program, [(200, 300), (1, 9)])
        run_layer(kernels, shape, pool, program, [(1, 9), (1, 7)])
        run_layer(kernels, shape, pool, program, [(17, 17)])
        run_layer(kernels, shape, pool, program, [(33, 33)])
        report[name] = drain()
        for offset, spans in enumerate([[(1, 1)], [(1, 256)] * 16, [(1, 4000)], [(16, 16)], [(2, 9), (127, 999)]]):
            run_layer(kernels, shape, pool, program, spans, offset)
        report[f"{name} again"] = drain()
    batch = chunk_and_lone_query()
    for size, kv_dtype in [(128, torch.float32), (256, kernels.dtype), (256, torch.float8_e5m2)]:
        pool = kernels.new_pool(1, 1, 16, 2, size, kv_dtype)
        kernels.attention(torch.empty(len(batch.slots), 8 * size, dtype=kernels.dtype), 0, pool, 0, batch)
    report["wide"] = drain()
    heads_of_512()
    report["heads of 512"] = drain()
    report["snapshots"], report["snapshots again"] = snapshots(drain)
    report["experts"], report["experts again"] = experts(drain)
    report["deterministic"], report["deterministic again"] = deterministic(drain)
    report["latent"], report["latent again"] = latent(drain)
    report["fp4"] = four_bit_floats(drain)
    report["int8"] = bytes_with_scales(drain)
    if capability > ADA:
        report["fp8 activations"] = fp8_activations(drain)
    return report


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
