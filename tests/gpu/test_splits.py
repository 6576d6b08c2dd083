"""Short sequences, such as a token with its draft: their tokens read KV together, and their contexts are split."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from baton.kernels.cuda import scratch
from benchmarks.harness import synthetic
from tests.gpu.test_kernels import TOLERANCE, check_attention, random
from tests.support.attention_kernels import check_sinks
from tests.support.latent_kernels import check_latent_attention

pytestmark = pytest.mark.gpu

CASES = {
    # heads, KV heads, head size, page size, window, and each sequence's (queries, context)
    "a-part-that-early-tokens-do-not-see": (2, 2, 32, 16, 0, [(5, 259), (1, 130), (2, 0), (0, 0)]),
    "a-window-of-two-parts": (1, 1, 32, 5, 126, [(6, 300), (2, 2)]),
    "more-tiles-than-programs": (7, 1, 16, 16, 0, [(10, 20)]),
    "behind-a-chunk": (1, 1, 16, 16, 0, [(scratch.SHORT_QUERY + 1, 70), (3, 140)]),
}
LARGE_CASES = {
    "a-draft-in-a-graph-for-many": (32, 8, 128, 16, 0, [(9, 60_000), (7, 0), *[(0, 0)] * 31]),
    "the-longest-draft": (64, 4, 128, 16, 0, [(scratch.SHORT_QUERY, 30_000), (1, 9000)]),
    "a-full-batch-and-a-prompt": (32, 8, 128, 16, 0, [(1 + i % 2, 40 + 11 * i) for i in range(200)] + [(16, 16)]),
    "drafts-beside-a-chunk": (16, 8, 256, 16, 1024, [(9, 5000), (1, 700), (4, 1030), (2048, 3000)]),
}


@pytest.fixture(params=["ordinary", "deterministic"])
def kernels(request, device, dtype):
    from baton.kernels.cuda.deterministic import DeterministicKernels
    from baton.kernels.cuda.kernels import TritonKernels

    if device.type == "cpu" and dtype != torch.float16:
        pytest.skip("once is enough for the interpreter")
    torch.manual_seed(0)
    return (TritonKernels if request.param == "ordinary" else DeterministicKernels)(device, dtype)


@pytest.fixture
def loads(device, monkeypatch):
    """Each load's program and addresses."""
    if device.type != "cpu":
        pytest.skip("only the interpreter shows what is loaded")
    from triton.runtime.interpreter import interpreter_builder as builder

    seen, load = [], builder.create_masked_load

    def note(pointers, mask, *args):
        seen.append((builder.grid_idx, pointers.data[mask.data]))
        return load(pointers, mask, *args)

    monkeypatch.setattr(builder, "create_masked_load", note)
    return seen


def reads_by_program(loads, tensor):
    storage, reads = tensor.untyped_storage(), Counter()
    for program, addresses in loads:
        reads[program] += ((addresses >= storage.data_ptr()) & (addresses < storage.data_ptr() + len(storage))).sum()
    return +reads


@pytest.mark.parametrize("case", CASES | LARGE_CASES)
def test_short_sequences_match_the_reference(kernels, case):
    if case in LARGE_CASES and kernels.device.type == "cpu":
        pytest.skip("too large for the interpreter")
    check_attention(kernels, (CASES | LARGE_CASES)[case], kernels.dtype)


def test_a_sink_takes_its_share_once_however_many_parts_there_are(kernels):
    check_sinks(kernels, kernels.dtype, TOLERANCE[kernels.dtype], same_bits=False)


def test_a_step_that_is_short_of_scratch_takes_fewer_parts_or_splits_only_lone_queries(kernels, monkeypatch):
    monkeypatch.setattr(scratch, "PROGRAMS", 8)
    monkeypatch.setattr(scratch, "SPLIT_ROOM", 1)
    check_attention(kernels, (1, 1, 16, 16, 0, [(3, 700)]), kernels.dtype)
    monkeypatch.setattr(scratch, "SHORT_ROWS", 3)
    check_attention(kernels, (1, 1, 16, 16, 0, [(3, 20), (0, 0), (1, 140)]), kernels.dtype)


def test_a_draft_reads_its_kv_once_and_gets_the_programs_of_a_graphs_padding(kernels, loads, monkeypatch):
    monkeypatch.setattr(scratch, "PROGRAMS", 8)
    context, size, spans = 1700, 16, [(5, 1700), (1, 0), (0, 0), (0, 0)]
    tables = synthetic.scattered_blocks([context for _, context in spans], 16)
    pool = synthetic.filled_pool(kernels, 1, [context], tables[:1], 16, 1, size, kernels.dtype)
    batch = replace(synthetic.batch(spans, tables, 16, kernels.device), max_query=6, max_context=2048)
    kernels.attention(random(kernels, 6, 2 * size), 0, pool, 0, batch)
    reads = reads_by_program(loads, pool.keys)
    assert reads.total() == 2 * context * size
    assert len(reads) > scratch.MIN_SPLITS  # which is all that each of four real sequences would get


def test_tokens_of_few_latent_heads_read_their_rows_together(device, loads, monkeypatch):
    from baton.kernels.cuda.kernels import TritonKernels

    kernels, places = TritonKernels(device, torch.float32), []
    attend = kernels.latent_attention
    monkeypatch.setattr(kernels, "latent_attention", lambda *args: places.append(args[3]) or attend(*args))
    check_latent_attention(kernels, torch.float32, 1e-4, heads=4, tokens=4)
    assert reads_by_program(loads, places[0].rows).total() == 4 * places[0].rows.shape[2]
