import math
import tracemalloc

import pytest
import torch

from baton.common.batching.batch import build_batches
from baton.common.batching.tables import BlockTables
from baton.common.messages import Extent, Work
from baton.common.retention import Group, Keeps, Paging, Retention
from benchmarks.harness.checkpoints import random_prompt
from tests.support.pipelines import CPU_KERNELS, LocalPipeline

CPU = torch.device("cpu")
PAGE = 4


def work(request, blocks, first_block=0, start=0):
    extent = Extent(0, first_block * PAGE, (first_block + len(blocks)) * PAGE, blocks)
    return Work(request, start, [7], (extent,) if blocks else ())


def build_batch(works, tables):
    (batch,) = build_batches(works, tables)
    return batch


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_steps_that_bring_only_new_blocks_give_the_same_bits_as_whole_tables(tiny_model, kernels):
    def run(only_new):
        pipeline = LocalPipeline(tiny_model, pp=2, kernels=kernels, page_size=PAGE, max_running_requests=1)
        logprobs = []
        for requests in [(0, 1), (3, 2)]:  # the second pair takes over the first pair's rows
            for start, end in [(0, 6), (6, 7), (7, 8), (8, 9), (9, 21)]:
                works = []
                for request in requests:
                    tokens = random_prompt(21, seed=request)[start:end]
                    first = math.ceil(start / PAGE) if only_new else 0
                    blocks = work(request, pipeline.blocks(request, end)[0].pages[first:], first).new_blocks
                    works.append(Work(request, start, tokens, blocks, targets=tuple(tokens)))
                logprobs += pipeline.step(works).prompt_logprobs
            for runner in pipeline.runners:
                for request in requests:
                    runner.end(request)
        return logprobs

    expected = run(only_new=False)
    assert all(math.isfinite(each.value) for chunk in expected for each in chunk)
    assert run(only_new=True) == expected


def test_building_a_decode_step_allocates_nothing_that_grows_with_the_context():
    streams, context = 128, 16384
    tables = BlockTables(streams, context, Paging(PAGE), CPU)
    tables.extend([work(request, [request] * (context // PAGE - 1)) for request in range(streams)])
    works = [work(request, [999], context // PAGE - 1, start=context - 2) for request in range(streams)]
    tracemalloc.start()
    tables.extend(works)
    batch = build_batch(works, tables)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200 * streams  # one copy of the tables would take 16,384 bytes for each stream
    assert batch.block_tables is tables.on_device[0]
    assert batch.slots.tolist() == [999 * PAGE + PAGE - 2] * streams


def test_a_table_that_starts_anew_forgets_its_later_blocks():
    tables = BlockTables(1, 3 * PAGE, Paging(PAGE), CPU)
    tables.extend([work(5, [8, 9, 10]), work(5, [4])])
    assert build_batch([work(5, [], 1, start=PAGE - 1)], tables).slots.tolist() == [5 * PAGE - 1]
    with pytest.raises(ValueError, match="does not hold 5 tokens"):
        build_batch([work(5, [], 1, start=PAGE)], tables)


def test_each_page_of_a_block_has_a_table_and_a_replay_writes_only_windows():
    groups = Group(), Group(Retention(Keeps.WINDOW, 3), pages=2), Group(Retention(Keeps.SNAPSHOT), pages=3)
    tables = BlockTables(1, 3 * PAGE, Paging(PAGE, groups), CPU)
    blocks = Extent(0, 0, 12, [1, 2, 3]), Extent(1, 4, 12, [4, 5, 6, 7]), Extent(2, 0, 12, [8, 9, 10])
    works = [Work(0, 7, [7], blocks, replays=True), Work(0, 8, [7])]
    tables.extend(works)
    batches = build_batches(works, tables)
    assert [batch.block_tables[0].tolist() for batch in batches] == [[1, 2, 3], [0, 4, 6], [0, 5, 7], [8, 9, 10]]
    assert [batch.slots.tolist() for batch in batches[:3]] == [[-1, 12], [19, 24], [23, 28]]


def test_a_gap_an_overlong_table_and_one_request_too_many_are_refused():
    tables = BlockTables(1, 3 * PAGE, Paging(PAGE), CPU)
    tables.extend([work(5, [8])])
    for bad, cause in [(work(5, [9], 2), "do not fit"), (work(5, [9] * 3, 1), "do not fit"), (work(6, [9]), "in use")]:
        with pytest.raises(ValueError, match=cause):
            tables.extend([work(5, [], 1), bad])
    tables.drop(5)
    with pytest.raises(ValueError, match="does not hold"):
        build_batch([work(5, [], 1)], tables)


def test_an_offset_moves_only_its_own_rope_rows_and_no_slot():
    tables = BlockTables(2, 16, Paging(4), torch.device("cpu"))
    works = [
        Work(0, 3, [7, 7], (Extent(0, 0, 8, [5, 2]),), rope_offset=100),
        Work(1, 1, [7], (Extent(0, 0, 4, [3]),)),
    ]
    tables.extend(works)
    (batch,) = build_batches(works, tables)
    assert (batch.positions.tolist(), batch.slots.tolist()) == ([103, 104, 1], [23, 8, 13])
    assert (batch.max_query, batch.max_context) == (2, 5)
