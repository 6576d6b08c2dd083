"""Real shards' blocks, through the folder into another PP layout, and on through host memory."""

import numpy as np
import pytest

from baton.common.tiers.folder.files import Files, View
from baton.common.tiers.host import HostStore
from baton.common.tiers.stores import folder_of
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.families import WRITERS
from tests.common.tiers.test_host import batch_of, call
from tests.support.pipelines import LocalPipeline

VIEW = View("0" * 32)
TOKENS = 20
PROMPT = random_prompt(TOKENS + 1)


def blocks_of_each_shard(pipeline):
    for runner, shard in zip(pipeline.runners, pipeline.plan.shards, strict=True):
        files = Files(folder_of(pipeline.options, shard))
        for extent in pipeline.blocks(0, TOKENS):
            if extent.group in runner.groups:
                yield runner, shard, files, extent, batch_of(extent, pipeline.plan.paging)


def routed_experts(pipeline):
    parts = [first_rank.read_routed_experts(0, 0, TOKENS) for first_rank, *_ in pipeline.stages]
    return np.hstack([np.frombuffer(part, np.int16).reshape(TOKENS, -1) for part in parts])


@pytest.mark.parametrize(("family", "tp"), [("qwen3-moe", 1), ("qwen3-moe-alternating", 2)])
def test_a_mixtures_routed_experts_survive_both_tiers(tmp_path, family, tp):
    """A layer's take 15 bytes of a block. Where all layers slide, the second rank has no rows of every token."""
    model = WRITERS[family](tmp_path / "model")
    flags = {"tp": tp, "page_size": 5, "max_total_tokens": 512, "kv_cache_dir": tmp_path, "kernels": "reference"}
    writer, reader = LocalPipeline(model, pp=2, **flags), LocalPipeline(model, pp=1, **flags)
    writer.read(0, PROMPT)
    for runner, _, files, extent, batch in blocks_of_each_shard(writer):
        rows = runner.read_blocks(extent.group, extent.pages)()
        files.write(VIEW, 0.0, extent.group, batch.keys, rows.reshape(-1).data)

    for runner, shard, files, extent, batch in blocks_of_each_shard(reader):
        rows = np.empty((len(batch.keys), shard.pages.block_bytes(extent.group)), np.uint8)
        assert files.read(VIEW, extent.group, batch.keys, rows.reshape(-1).data) == len(rows)
        host = HostStore(reader.plan.pages, shard.pages)
        assert call(host.write, batch, rows.copy)
        runner.write_blocks(extent.group, extent.pages, call(host.read, batch))

    assert reader.decode(0, PROMPT, 2) == writer.decode(0, PROMPT, 2)
    assert routed_experts(writer).any()
    np.testing.assert_array_equal(routed_experts(reader), routed_experts(writer))
