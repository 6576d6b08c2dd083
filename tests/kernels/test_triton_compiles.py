"""Every kernel becomes a real cubin for an A100 and an H100, exactly as it is launched. FP8's do for Ada too."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_MEMORY = {
    80: 99 * 1024,  # an A100 has 163 KiB, but the 24 GiB cards run the same tiles
    90: 227 * 1024,
}
MULTIPLYING = {"chunk_attention", "split_attention", "fused_matmul"}
KERNELS = MULTIPLYING | {"merge_splits", "sum_parts", "widen_slab", "rms_norm", "gated", "rope_write", "move_piece"}


@pytest.fixture(scope="module")
def reports():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    compilers = {
        capability: subprocess.Popen(
            [sys.executable, "-m", "tests.kernels.triton_targets", str(capability)],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for capability in (*SHARED_MEMORY, 89)
    }
    printed = {capability: compiler.communicate()[0] for capability, compiler in compilers.items()}
    assert [compiler.returncode for compiler in compilers.values()] == [0, 0, 0]
    return {capability: json.loads(text) for capability, text in printed.items()}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "fp8"])
class TestCompiledKernels:
    def test_every_kernel_fits_in_shared_memory(self, reports, capability, dtype):
        kernels = reports[capability][dtype]
        compiled_before = {"rms_norm", "gated", "sum_parts"} if dtype == "fp8" else set()  # for bfloat16 activations
        assert {kernel["name"] for kernel in kernels} == KERNELS - compiled_before
        assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[capability]] == []

    def test_products_use_tensor_cores_and_load_ahead(self, reports, capability, dtype):
        fast = {k["name"] for k in reports[capability][dtype] if k["tensor_cores"] and k["prefetches"]}
        assert fast == MULTIPLYING

    def test_other_batch_sizes_and_lengths_compile_nothing(self, reports, capability, dtype):
        assert reports[capability][f"{dtype} again"] == []


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_4_bit_weights_go_from_their_words_to_the_tensor_core_in_registers(reports, capability, dtype):
    fused = [kernel for kernel in reports[capability][dtype] if kernel["name"] == "fused_matmul"]
    assert [kernel["stores_operands"] for kernel in fused] == [False] * 3


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_attention_on_wider_heads_or_a_float32_pool_fits_in_shared_memory(reports, capability):
    assert 0 < max(kernel["shared"] for kernel in reports[capability]["wide"]) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_heads_of_512_with_sinks_fit_in_shared_memory_and_use_tensor_cores(reports, capability):
    kernels = reports[capability]["heads of 512"]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    fast = {k["name"] for k in kernels if k["tensor_cores"] and k["prefetches"]}
    assert fast == {"chunk_attention", "split_attention", "span_attention"}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_experts_fit_in_shared_memory_use_tensor_cores_and_compile_once(reports, capability):
    kernels = reports[capability]["experts"]
    assert {"choose_experts", "group_by_expert", "multiply_experts", "sum_experts"} <= {k["name"] for k in kernels}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    assert all(k["tensor_cores"] and k["prefetches"] for k in kernels if k["name"] == "multiply_experts")
    assert reports[capability]["experts again"] == []


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_products_with_4_bit_floats_fit_in_shared_memory_and_use_tensor_cores(reports, capability):
    kernels = reports[capability]["fp4"]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    fast = Counter(k["name"] for k in kernels if k["tensor_cores"] and k["prefetches"])
    assert fast == {"fused_matmul": 2, "whole_matmul": 1, "multiply_experts": 4}
    assert sum(k["name"] == "whole_matmul" for k in kernels) == 2, "the other is the router's, in float32"


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_products_with_int8_fit_in_shared_memory_and_use_tensor_cores(reports, capability):
    kernels = reports[capability]["int8"]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    fast = Counter(k["name"] for k in kernels if k["tensor_cores"] and k["prefetches"])
    assert fast == {"fused_matmul": 1, "whole_matmul": 1, "multiply_experts": 2}


@pytest.mark.parametrize(("capability", "shared"), [(89, SHARED_MEMORY[80]), (90, SHARED_MEMORY[90])])
def test_fp8_activations_meet_their_weights_on_fp8_tensor_cores(reports, capability, shared):
    kernels = reports[capability]["fp8 activations"]
    assert max(kernel["shared"] for kernel in kernels) <= shared
    fast = Counter(k["name"] for k in kernels if k["fp8_cores"] and k["prefetches"])
    assert fast == {"fused_matmul": 1, "whole_matmul": 2, "multiply_experts": 2}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_deterministic_kernels_fit_in_shared_memory_use_tensor_cores_and_compile_once(reports, capability):
    kernels = reports[capability]["deterministic"]
    # One binary of attention serves both the chunks and the lone queries of each of the two pools.
    assert Counter(k["name"] for k in kernels) == {"whole_matmul": 9, "span_attention": 2, "merge_spans": 2}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    assert all(k["tensor_cores"] and k["prefetches"] for k in kernels if k["name"] != "merge_spans")
    assert reports[capability]["deterministic again"] == []


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_tiling_of_a_deterministic_product_uses_the_same_kind_of_instruction(reports, capability):
    kernels = reports[capability]["deterministic"] + reports[capability]["experts"]
    kinds = {k["warp_groups"] for k in kernels if k["name"] in ("whole_matmul", "multiply_experts")}
    assert kinds == {capability == 90}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_kernels_of_snapshots_compile_once_for_each_model(reports, capability):
    recurrent = dict.fromkeys(("prepare_tokens", "recur_strips", "keep_pending", "normalise_gated"), 2)
    assert Counter(k["name"] for k in reports[capability]["snapshots"]) == {"convolve": 3, "remember": 3} | recurrent
    assert reports[capability]["snapshots again"] == []


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_latent_and_sparse_attention_fit_in_shared_memory_use_tensor_cores_and_compile_once(reports, capability):
    kernels, multiplying = reports[capability]["latent"], {"multiply_heads", "attend_to_latents", "score_tokens"}
    assert {k["name"] for k in kernels} == multiplying | {"write_row", "merge_latents", "choose_largest"}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    assert all(k["tensor_cores"] for k in kernels if k["name"] in multiplying)
    assert reports[capability]["latent again"] == []
