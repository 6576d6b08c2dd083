from concurrent.futures import Future

import pytest
import torch

from baton.common.messages import Batch, Extent
from baton.common.tiers.host import HostStore
from baton.common.tiers.store import sections
from baton.common.transfer.routes import Overlap
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.families import WRITERS
from tests.support.pipelines import NATIVE, LocalPipeline

PROMPT = random_prompt(49)


def call(method, *arguments):
    answer = Future()
    method(*arguments, answer.set_result)
    return answer.result(timeout=30)


def batch_of(extent, paging):
    blocks = len(extent.pages) // paging.groups[extent.group].pages
    return Batch(extent.group, [bytes([index]) * 32 for index in range(blocks)], extent.pages[::-1])


@pytest.mark.parametrize("kernels", [NATIVE])
@pytest.mark.parametrize("family", ["gemma4", "qwen3.5", "deepseek-v32"])
def test_blocks_of_every_retention_come_back_with_the_same_bits(tmp_path, family, kernels):
    pipeline = LocalPipeline(WRITERS[family](tmp_path), pp=2, kernels=kernels, max_total_tokens=512)
    paging = pipeline.plan.paging
    pipeline.read(0, PROMPT)
    for runner, shard in zip(pipeline.runners, pipeline.plan.shards, strict=True):
        store = HostStore(pipeline.plan.pages, shard.pages)
        for source, target in zip(pipeline.blocks(0, 48), pipeline.blocks(1, 48), strict=True):
            if (group := source.group) in runner.groups:
                batch = batch_of(source, paging)
                assert call(store.write, batch, runner.read_blocks(group, source.pages))
                rows = call(store.read, batch)
                runner.write_blocks(group, target.pages, rows)

                assert rows.shape[1] == sum(section.nbytes for section in sections(shard.pages)[group])
                last = Extent(group, 32, 48, source.pages[-paging.groups[group].pages :])
                piece = runner.read_kv([last], Overlap(shard.layers, shard.queries))
                assert torch.equal(torch.from_numpy(rows[-1]), piece[: rows.shape[1]])
    assert pipeline.decode(1, PROMPT, 4) == pipeline.decode(0, PROMPT, 4)


def test_a_read_stops_at_a_block_that_is_damaged_replaced_or_flushed(tiny_model):
    pipeline = LocalPipeline(tiny_model, max_total_tokens=512)
    (runner,), (extent,) = pipeline.runners, pipeline.blocks(0, 48)
    store, batch = HostStore(pipeline.plan.pages, pipeline.plan.shards[0].pages), batch_of(extent, pipeline.plan.paging)
    rows = runner.read_blocks(0, extent.pages)
    assert call(store.write, batch, rows)
    store.memory[batch.slots[2], 5] ^= 1
    assert len(call(store.read, batch)) == 2
    assert call(store.write, Batch(0, [b"another"], batch.slots[1:2]), lambda: rows()[:1])
    assert len(call(store.read, batch)) == 1
    store.flush(1.0)
    assert len(call(store.read, batch)) == 0
