"""Every instruction set gives the same bits. Where the processor lacks AVX-512, that build runs on AVX2 instead."""

import importlib.util
import itertools
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from baton.common.models.families.llama import Llama
from baton.kernels.cpu.kernels import NativeKernels, isas
from baton.kernels.gate import Gate
from baton.kernels.routing import Routing
from benchmarks.harness import synthetic
from tests.support.native import (
    DTYPES,
    KV_DTYPES,
    Biased,
    Unusual,
    batch_of,
    model_config,
    needs_native,
    poisoned_pool,
    quiet_torch,
    same_bits,
)

pytestmark = needs_native
HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "kernels/cpu/src"


def products(kernels):
    x = torch.randn(19, 288) * torch.logspace(-6, 6, 19)[:, None]
    x[::2, 5] *= 1000
    dense = [synthetic.dense(288, 88, dtype) for dtype in DTYPES]
    for weight in (*dense, synthetic.awq(288, 88, 32), synthetic.fp8(288, 88, 128)):
        for gate in Gate:
            yield kernels.linear(x, kernels.pack(weight, torch.randn(88), gate=gate))
    for weight in (synthetic.awq(288, 88, 96), synthetic.mxfp4(288, 88), synthetic.nvfp4(288, 88), *dense):
        yield from (kernels.linear(rows, kernels.pack(weight)) for rows in (x[:1], x[:8], x))
    yield kernels.linear(x[:2], kernels.pack(synthetic.fp8(288, 88, 32)))
    yield from (kernels.linear(rows, kernels.pack(synthetic.int8(288, 88, 32))) for rows in (x[:1], x))
    for table in dense:
        yield kernels.embed(kernels.pack(table), torch.arange(88))
    yield kernels.rms_norm(x, torch.randn(288), 1e-5)
    experts = synthetic.RandomExperts(5, 288, 20, lambda *shape: synthetic.dense(*shape, torch.bfloat16))
    yield kernels.experts(torch.randn(9, 288), experts.pack(kernels), Routing(2))
    experts = synthetic.RandomExperts(2, 288, 32, lambda *shape: synthetic.dense(*shape, torch.bfloat16))
    experts.gate_up[1], experts.down[1] = synthetic.nvfp4(288, 64), synthetic.nvfp4(32, 288)  # with shorter runs
    yield kernels.experts(torch.randn(19, 288), experts.pack(kernels), Routing(2))
    yield kernels.linear(torch.randn(19, 100), kernels.pack(synthetic.dense(100, 88, torch.bfloat16)))
    yield from (kernels.sigmoid_gate(x.clone(), torch.randn(19, gates)) for gates in (24, 288))
    yield from extreme_products(kernels)


def extreme_products(kernels):
    """Inputs and weights at the ends of their integers, where Winograd's additions come nearest to overflowing."""
    signs = torch.randn(40, 256).sign()
    few = signs * (torch.rand(40, 256) < 0.04)  # so that no norm scales them down
    peaks = few.clone()
    peaks[:, ::128] = 1000 * signs[:, :2]  # these take all 16 bits
    largest = (few * (2 - 2**-10)).half()
    quantized = [synthetic.awq(256, 40, 32), synthetic.int8(256, 40, 32), synthetic.fp8(256, 40, 128)]
    for weight in (largest, few.bfloat16(), peaks.half(), *quantized, synthetic.mxfp4(256, 40)):
        packed = kernels.pack(weight)
        for x in (few, -few, peaks, torch.cat([few, peaks, signs] * 2)[torch.randperm(240)]):
            yield kernels.linear(x, packed)


def layers(kernels):
    """A prompt, then one token and five. The first prompt passes the end of a span."""
    cases = [(Llama(), 64, 16, 270), (Biased(), 16, 8, 40), (Unusual(), 48, 7, 40)]
    types = [*itertools.product(cases, [torch.int16, torch.float16]), *itertools.product(cases[1:2], KV_DTYPES)]
    for (family, head_size, page, length), dtype in types:
        shape = model_config(3, 1, head_size, family=family, windows=(0, 21))
        pool = poisoned_pool(kernels, shape, tokens=288, page=page, dtype=dtype)
        program, table = synthetic.program(kernels, synthetic.weights(kernels, shape), pool), [*range(288 // page)]
        for start, end in ((0, length), (length, length + 1), (length + 1, length + 6)):
            batch = batch_of(pool, [(table, start, end)])
            yield program.run(torch.randn(end - start, shape.hidden_size), [batch])
            yield kernels.gather(pool, (0, 2), (0, 1), batch.slots)


def results(isa):
    with quiet_torch():
        both = [NativeKernels(2, isa=isa, arithmetic=arithmetic) for arithmetic in ("int16", "float32")]
        return [*products(both[0]), *products(both[1]), *layers(both[0])]


@pytest.fixture(scope="module")
def expected():
    found = results("portable")
    assert all(result.float().isfinite().all() for result in found)
    return found


def differing(found, expected):
    return [number for number, pair in enumerate(zip(found, expected, strict=True)) if not same_bits(*pair)]


@pytest.mark.parametrize("isa", isas()[:-1])
def test_each_instruction_set_gives_the_portable_bits(isa, expected):
    assert differing(results(isa), expected) == []


@pytest.mark.parametrize("isa", isas())
def test_a_multiply_add_rounds_once(isa):
    """The exact sum lies just below the middle of two floats, which is where float64 would round it to."""
    kernels = NativeKernels(1, isa=isa)
    weight, x = torch.tensor([[1 + 2**-23, 2**-12 + 2**-35]]), torch.tensor([[1, 2**-12 - 2**-35]])
    assert kernels.linear(x, kernels.pack(weight)).item() == 1 + 2**-23


def build_avx512_on_avx2(folder):
    """The extension, with avx512_in_halves.h in place of the intrinsics and without its other instruction sets."""
    shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
    source = (folder / "isa_avx512.cpp").read_text()
    source = re.sub(r"avx512f,[\w,]+", "avx2,fma,f16c", source)
    source = source.replace("namespace baton::avx512 {", '#include "avx512_in_halves.h"\nnamespace baton::avx512 {')
    source = re.sub(r'asm\("vpdpwssd.*\);', "return add_lane_products<false>(sums, x, weights);", source)
    (folder / "isa_avx512.cpp").write_text(source)
    for name in ("avx2", "portable"):
        (folder / f"isa_{name}.cpp").write_text(f'const baton::Ops baton::{name}::ops{{"{name}"}};')
    files = sorted(folder.glob("*.cpp"), key=lambda file: file.name.startswith("isa_"))
    (folder / "all.cc").write_text("".join(f'#include "{file.name}"\n' for file in files))
    flags = ["-std=c++17", "-w", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]
    flags += ["-D__builtin_cpu_supports(name)=1", "-D__builtin_cpu_is(name)=0", "-Dalways_inline="]
    flags += [f"-I{HERE}", f"-I{sysconfig.get_path('include')}"]
    built = subprocess.run(["g++", *flags, "all.cc", "-o", "_native.so"], cwd=folder, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    spec = importlib.util.spec_from_file_location("_native", folder / "_native.so")
    return importlib.util.module_from_spec(spec)


@pytest.mark.slow
@pytest.mark.skipif(isas()[:1] != ["avx2"] or not shutil.which("g++"), reason="it needs GCC, and AVX2 without AVX-512")
def test_the_avx512_sources_give_the_portable_bits(expected, tmp_path, monkeypatch):
    extension = build_avx512_on_avx2(tmp_path)
    for user in ("kernels", "program"):
        monkeypatch.setattr(f"baton.kernels.cpu.{user}._native", extension)
    assert isas()[:3] == ["avx512-vnni", "avx512-winograd", "avx512"]
    assert differing(results("avx512-vnni"), expected) == []
    for isa in ("avx512-winograd", "avx512"):  # only their integer products differ
        with quiet_torch():
            found = [*products(NativeKernels(2, isa=isa, arithmetic="int16"))]
        assert differing(found, expected[: len(found)]) == []
