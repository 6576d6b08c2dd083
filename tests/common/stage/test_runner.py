import math

import pytest
import torch

from baton.common.messages import FEED, Extent, Sampling
from baton.common.stage.prompt_logprobs import score
from baton.common.transfer.routes import Overlap
from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from tests.support.pipelines import CPU_KERNELS, NATIVE, LocalPipeline, on_ranks

PROMPT = random_prompt(70)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("kernels", [NATIVE])
@pytest.mark.parametrize(("tp", "kv"), [(1, "int16"), (4, "int16"), (1, "float16"), (1, "fp8")])
def test_bits_do_not_depend_on_stages_chunks_pages_threads_or_slices(folder, kernels, tp, kv, monkeypatch):
    def run(chunk, **flags):
        pipeline = LocalPipeline(folder, kernels=kernels, kv_cache_dtype=kv, tp=tp, **flags)
        return pipeline.read(0, PROMPT, chunk, top=3), pipeline.decode(0, PROMPT, 4)

    expected = run(100)
    assert run(16, pp=2, page_size=5, threads=2) == expected
    monkeypatch.setattr("baton.common.stage.runner.score_rows", lambda _: 3)
    assert run(23) == expected


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_each_work_of_a_mixed_step_gets_its_own_rows(folder, kernels):
    pipeline, oracle = LocalPipeline(folder, pp=2, kernels=kernels), Oracle(folder)
    prompts = [random_prompt(length, seed=length) for length in (9, 1, 20, 33, 6)]
    for request, prompt in enumerate(prompts):
        pipeline.begin(request, prompt)
    rows = [oracle.distributions(prompt) for prompt in prompts]
    wishes = [
        {"targets": (*prompts[0][1:], 7), "top_logprobs": 2, "sample": True},
        {"sample": True},
        {},
        {"targets": tuple(prompts[3][1:30]), "sample": True},
        {"targets": (5,) * 6, "top_logprobs": 1},
    ]
    works = [pipeline.work(request, 0, prompts[request], **wish) for request, wish in enumerate(wishes)]
    result = pipeline.step(works)

    for request, sample in zip([0, 1, 3], result.samples(), strict=True):
        assert sample.token == rows[request][-1].argmax()
        assert sample.logprob.value == pytest.approx(rows[request][-1].max().item(), abs=1e-4)
    for request, scores in zip([0, 3, 4], result.prompt_logprobs, strict=True):
        for row, target, actual in zip(rows[request], works[request].targets, scores, strict=False):
            assert actual.value == pytest.approx(row[target].item(), abs=1e-4)
            assert [token for token, _ in actual.top] == row.topk(works[request].top_logprobs).indices.tolist()
        assert len(scores) == len(works[request].targets)


@pytest.mark.parametrize("tp", [1, 2])
def test_feed_stands_for_the_token_just_drawn(folder, tp):
    def run(feed):
        pipeline = LocalPipeline(folder, tp=tp)
        last, positions, history = {}, dict.fromkeys(range(4), 0), []
        for request in positions:
            pipeline.begin(request, [5], Sampling(99, seed=request, logprobs=0))
        # The same streams, a change of order, one that joins, ones that sat a step out, and a step with no draw.
        for requests in [[0, 1, 2], [0, 1, 2], [2, 0], [3, 2, 0], [1, 3], [1], [], [1]]:
            works = [pipeline.work(9, 0, [7, 8])] if len(requests) != 3 else []
            for request in requests:
                token = FEED if feed else last.get(request, 0)
                works.append(pipeline.work(request, positions[request], [token], sample=True))
                positions[request] += 1
            samples = pipeline.step(works).samples()
            last = {request: sample.token for request, sample in zip(requests, samples, strict=True)}
            history += samples
        return history

    assert run(feed=True) == run(feed=False)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_a_request_with_nan_in_its_kv_fails_alone(folder, kernels):
    pipeline = LocalPipeline(folder, kernels=kernels)
    for request in (0, 1):
        pipeline.begin(request, PROMPT)
    pipeline.read(1, PROMPT[:11])  # request 0 finds only the NaN that the pool was filled with
    result = pipeline.step(
        [pipeline.work(request, 10, [5], sample=True, targets=(6,), top_logprobs=1) for request in (0, 1)]
    )
    assert [math.isnan(scores[0].value) for scores in result.prompt_logprobs] == [True, False]
    assert [sample.error is not None for sample in result.samples()] == [True, False]


def test_a_score_depends_on_its_row_alone_and_equals_its_entry_among_the_top():
    logits = torch.randn(9, 49152, generator=torch.Generator().manual_seed(0)).mul(2).round()  # with many ties
    logits[3, 5], logits[4, 5], logits[5, 5] = math.nan, math.inf, -math.inf
    targets, tops = logits.nan_to_num().argmax(1).tolist(), [20, 20, 0, 1, 1, 1, 5, 20, 2]
    together = score(logits, targets, tops)
    assert [row for row, each in enumerate(together) if math.isnan(each.value)] == [3, 4, 5]
    for row in (0, 1, 2, 6, 7, 8):
        assert score(logits[row : row + 1], [targets[row]], [tops[row]]) == [together[row]]
        assert len(together[row].top) == tops[row]
    assert (targets[0], together[0].value) in together[0].top


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_a_piece_is_a_copy_and_lands_in_exactly_its_slots(folder, kernels):
    pipeline = LocalPipeline(folder, pp=2, kernels=kernels, kv_cache_dtype="bfloat16")
    pipeline.read(0, PROMPT)
    runner, overlap = pipeline.runners[1], Overlap((3, 4), (2, 4))
    kv = runner.read_kv([Extent(0, 13, 35, pipeline.blocks(0, 48)[0].pages)], overlap)
    runner.pages.memory.zero_()
    runner.write_kv([Extent(0, 13, 35, [9, 2, 4])], overlap, kv)
    whole = runner.read_kv([Extent(0, 0, 48, [9, 2, 4])], Overlap((2, 4), (0, 4))).view(2, 2, 48, 2, -1)
    assert torch.equal(whole[1:, :, 13:35, 1:].flatten(), kv)
    assert runner.pages.memory.count_nonzero() == kv.count_nonzero() > 1000


def test_a_piece_that_does_not_fit_is_refused(folder):
    runner = LocalPipeline(folder, pp=2).runners[1]
    good = {
        "pages": [0, 1],
        "layers": (2, 4),
        "heads": (0, 4),
        "kv": torch.zeros(2 * 2 * 20 * 2 * 32).view(torch.uint8),
    }

    def write(pages, layers, heads, kv):
        runner.write_kv([Extent(0, 0, 20, pages)], Overlap(layers, heads), kv)

    write(**good)
    faults = [("pages", [0]), ("pages", [0, -1]), ("pages", [0, 256]), ("layers", (1, 3)), ("heads", (2, 6))]
    for field, value in [*faults, ("kv", good["kv"][:1024]), ("kv", good["kv"].half())]:
        with pytest.raises(ValueError, match=r"pool|shard|piece"):
            write(**good | {field: value})


def test_a_checksum_covers_bytes_shape_and_dtype(folder):
    checksum = LocalPipeline(folder).runners[0].checksum
    kv = torch.ones(2, 2, 3, 2, 32, dtype=torch.bfloat16)
    flipped = kv.clone()
    flipped.view(torch.int16)[-1, -1, -1, -1, -1] ^= 1
    assert checksum(kv) == checksum(kv.clone())
    assert len({checksum(each) for each in (kv, flipped, kv.view(2, 2, 2, 3, 32), kv.view(torch.float16))}) == 4


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize(
    "flags",
    [{"role": "prefill", "pp": 2}, {"tp": 2}, {"max_total_tokens": 96, "chunked_prefill_size": 3}, {"pp": 4}],
    ids=str,
)
def test_warm_up_changes_no_result(folder, kernels, flags):
    cold, warm = (LocalPipeline(folder, kernels=kernels, max_running_requests=5, **flags) for _ in range(2))
    for ranks in warm.stages:
        on_ranks(lambda rank, ranks=ranks: ranks[rank].warm_up(), len(ranks))
    assert warm.read(0, PROMPT) == cold.read(0, PROMPT)


def test_only_a_real_shortage_counts_as_out_of_memory(folder):
    runner = LocalPipeline(folder).runners[0]
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert all(map(runner.is_out_of_memory, [refused.value, MemoryError(), torch.OutOfMemoryError()]))
    assert not any(map(runner.is_out_of_memory, [RuntimeError("an illegal memory access"), ValueError()]))


def test_only_a_stage_without_other_ranks_recovers(folder):
    assert LocalPipeline(folder).runners[0].recover(MemoryError())
    assert not LocalPipeline(folder, tp=2).runners[0].recover(MemoryError())
