"""The budgets of links at real shapes, where a window outweighs the rows of every token."""

import pytest

from baton.common import messages as m
from baton.common.checkpoints.config import read_config
from baton.common.options import Options
from baton.common.plan.limits import scheduler_limits
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.prefill.scheduler import PrefillScheduler
from tests.support.schedulers import layout, steps
from tests.support.shapes import write_shape

SLIDING = {
    "all": ("qwen2.5-7b", {"model_type": "mistral", "sliding_window": 2048}),
    "most": ("gemma-3-27b", {}),
    "none": ("qwen2.5-7b", {}),
}


@pytest.fixture(params=SLIDING)
def limits(request, tmp_path):
    name, fields = SLIDING[request.param]
    config = read_config(write_shape(tmp_path, name, **fields))

    def make(role, **flags):
        options = resolve(Options(prefill_pp=4, chunked_prefill_size=1024, **flags), config, gpus=8)
        return scheduler_limits(config, options, plan_pipeline(config, options, role, 140 << 30))

    return make


def test_short_prompts_fill_every_stage_before_any_chunk_is_repaid(limits):
    scheduler = PrefillScheduler(layout("prefill-0", 4), limits("prefill"))
    for request in range(1, 41):
        scheduler.command(m.Read(request, 1, [request] * 513, 0, layout("decode-0")))
    issued = [step for step in steps(scheduler) if step.works]
    assert [sum(len(work.tokens) for work in step.works) for step in issued] == [1024] * 5


def test_staging_holds_the_chunks_that_the_flag_names_and_by_default_keeps_a_sender_busy(limits):
    asked, usual = limits("decode", kv_staging_chunks=20), limits("decode")
    assert asked.staging_bytes >= 20 * asked.chunk_bytes
    assert usual.staging_bytes >= 2 * 6 * usual.chunk_bytes
