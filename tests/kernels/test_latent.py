"""Latent and sparse attention in the reference and native kernels."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.cpu.kernels import NativeKernels, isas
from baton.kernels.latent import LatentHeads, Rotation
from baton.kernels.reference import latent
from baton.kernels.reference.kernels import ReferenceKernels
from benchmarks.harness import synthetic
from tests.support.latent_kernels import (
    Sequence,
    check_indexer,
    check_latent_attention,
    check_ties_go_to_the_lower_position,
)
from tests.support.native import every_isa, needs_native, quiet_torch


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


@pytest.mark.parametrize(("top_k", "interleaved"), [(0, True), (9, False)])
def test_the_reference_matches_the_expanded_form_in_slices(monkeypatch, top_k, interleaved):
    monkeypatch.setattr(latent, "SLICE", 1000)
    kernels = ReferenceKernels()
    check_latent_attention(kernels, torch.float32, 1e-4, heads=3, tokens=40, top_k=top_k, interleaved=interleaved)
    check_indexer(kernels, 1e-5, heads=5, tokens=40, top_k=9, interleaved=interleaved, cuts=[7, 20])
    check_ties_go_to_the_lower_position(kernels)


@needs_native
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [(torch.float32, 1e-4), (torch.int16, 3e-3)])
@pytest.mark.parametrize(("heads", "top_k", "interleaved"), [(3, 0, True), (20, 101, False), (70, 0, False)])
def test_native_attention_has_the_same_bits_in_any_chunks_on_any_threads_and_processor(
    heads, top_k, interleaved, kv_dtype, tolerance
):
    results = []
    for threads, isa in enumerate(isas(), start=1):
        torch.manual_seed(0)
        shape = {"heads": heads, "tokens": 104, "top_k": top_k, "interleaved": interleaved, "cuts": [1, 30, 97, 103]}
        results.append(check_latent_attention(NativeKernels(threads, isa=isa), kv_dtype, tolerance, **shape))
    assert all(torch.equal(result, results[0]) for result in results)


@needs_native
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [(torch.float32, 1e-4), (torch.int16, 3e-3)])
def test_native_attention_has_the_same_bits_when_threads_divide_a_tokens_spans(kv_dtype, tolerance):
    check_latent_attention(NativeKernels(3), kv_dtype, tolerance, heads=1, tokens=2000, cuts=[960, 961, 1999])


@needs_native
@every_isa
def test_a_large_rotated_key_costs_the_latents_of_an_integer_row_no_precision(isa):
    kernels = NativeKernels(2, isa=isa)
    check_latent_attention(kernels, torch.int16, 6e-3, heads=7, tokens=33, cuts=[32], rank=256, key_gain=1000)


@needs_native
@pytest.mark.parametrize(
    ("kv_dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 5e-2), (torch.float8_e4m3fn, 0.5)]
)
def test_rows_may_be_stored_narrow(kv_dtype, tolerance):
    for kernels in (ReferenceKernels(), NativeKernels(2)):
        check_latent_attention(kernels, kv_dtype, tolerance, heads=4, tokens=30)


@needs_native
@every_isa
def test_the_native_indexer_chooses_the_highest_scores_and_breaks_ties_by_position(isa):
    check_indexer(NativeKernels(2, isa=isa), 1e-5, heads=37, tokens=60, top_k=9, interleaved=True, cuts=[7, 50, 59])
    check_ties_go_to_the_lower_position(NativeKernels(2, isa=isa))


@needs_native
@every_isa
def test_the_native_indexer_scores_integer_keys(isa):
    shape = {"heads": 37, "tokens": 110, "top_k": 9, "interleaved": True, "cuts": [7, 97, 109]}
    check_indexer(NativeKernels(2, isa=isa), 1e-3, kv_dtype=torch.int16, **shape)


@needs_native
def test_the_native_indexer_scores_a_long_chunk_in_slices():
    check_indexer(NativeKernels(2), 1e-5, heads=2, tokens=3100, top_k=40, interleaved=False, cuts=[3090])


@needs_native
def test_native_attention_reads_nothing_outside_a_context_whatever_it_is_told():
    kernels = NativeKernels(1)
    sequence = Sequence(kernels, 3, 32, torch.float32)
    sequence.place.rows[sequence.table[0], :3] = 1
    weights = {"table": synthetic.rope_table(16), "heads": kernels.pack_heads(*torch.ones(2, 1, 16, 16))}
    attention = LatentHeads("heads", Rotation("table", 16, interleaved=True), 1.0, top_k=2)
    ((batch, queries),) = sequence.steps([], torch.ones(3, 32))

    def attend(**changes):
        return kernels.latent_attention(attention, queries, weights, sequence.place, replace(batch, **changes))

    wild = torch.tensor([[-7, 2**31 - 1]] * 4, dtype=torch.int32)
    assert (attend(chosen=wild)[1:] == 16).all()
    with pytest.raises(ValueError, match="needs an indexer's choice"):
        attend()
    with pytest.raises(ValueError, match="outside the pool"):
        attend(chosen=wild, block_tables=batch.block_tables + 2)
