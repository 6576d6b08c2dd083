"""Latent and sparse attention in the Triton kernels, whose only form is deterministic."""

import pytest
import torch

from tests.support.latent_kernels import check_indexer, check_latent_attention, check_ties_go_to_the_lower_position

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@pytest.mark.parametrize(("heads", "top_k", "interleaved"), [(3, 0, True), (20, 35, False)])
def test_a_token_has_the_same_bits_whether_its_spans_are_divided_or_not(
    kernels, monkeypatch, heads, top_k, interleaved
):
    from baton.kernels.cuda import latent, scratch

    for module in (latent, scratch):
        monkeypatch.setattr(module, "SPAN_UNIT", 8)
    monkeypatch.setattr(latent, "LATENT_SPLIT_HEADS", 4 * heads)
    shape = {"heads": heads, "tokens": 40, "top_k": top_k, "interleaved": interleaved, "cuts": [1, 36, 39]}
    check_latent_attention(kernels, kernels.dtype, TOLERANCE[kernels.dtype], **shape)


def test_rows_may_be_stored_in_fp8(kernels):
    check_latent_attention(kernels, torch.float8_e4m3fn, 0.5, heads=2, tokens=6)


def test_the_indexer_chooses_the_highest_scores_in_slices_and_breaks_ties_by_position(kernels, monkeypatch):
    from baton.kernels.cuda import indexer

    monkeypatch.setattr(indexer, "INDEX_SCORES", 200)
    monkeypatch.setattr(indexer, "KEYS", 16)
    monkeypatch.setattr(indexer, "RUN", 16)
    check_indexer(kernels, TOLERANCE[kernels.dtype], heads=5, tokens=24, top_k=18, interleaved=True, cuts=[7, 23])
    check_ties_go_to_the_lower_position(kernels)
