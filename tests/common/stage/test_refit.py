import psutil
import pytest

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.stage.load import ShardSource
from baton.common.stage.refit import refit
from benchmarks.harness.checkpoints import random_prompt, write_checkpoint
from tests.support.pipelines import CPU_KERNELS, LocalPipeline, new_store

PROMPT = random_prompt(20)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


def change(pipeline, checkpoint, store, released=()):
    for index, runner in enumerate(pipeline.runners):
        source = ShardSource(checkpoint, pipeline.options, pipeline.plan, index, store, threads=1)
        source.fill_store(runner.kernels)
        refit(runner, source, released)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_refitted_stages_have_the_bits_of_fresh_ones_also_after_lending_their_memory(tiny_model, other_model, kernels):
    pipeline, fresh = (LocalPipeline(folder, pp=2, kernels=kernels) for folder in (tiny_model, other_model))
    expected, checkpoint = fresh.greedy(PROMPT, 4), pin_checkpoint(str(other_model))
    assert pipeline.greedy(PROMPT, 4) != expected
    with new_store() as store:
        change(pipeline, checkpoint, store)
        assert pipeline.greedy(PROMPT, 4, request=1) == expected
        for released in ({"weights", "kv_cache"}, {"kv_cache"}, set()):
            change(pipeline, checkpoint, store, released)
        assert pipeline.greedy(PROMPT, 4, request=2) == expected
    assert pipeline.runners[0].fingerprint == fresh.runners[0].fingerprint


def test_weights_that_stay_are_not_loaded_again(tiny_model, monkeypatch):
    pipeline, checkpoint = (
        LocalPipeline(tiny_model, draft=tiny_model),
        pin_checkpoint(str(tiny_model), draft=str(tiny_model)),
    )
    expected = pipeline.greedy(PROMPT, 4)
    monkeypatch.setattr(ShardSource, "load", None)
    for released in ({"kv_cache"}, set()):
        change(pipeline, checkpoint, None, released)
    assert pipeline.greedy(PROMPT, 4, request=1) == expected
    assert pipeline.runners[0].draft_model


def test_a_released_pool_goes_back_to_the_system_and_is_claimed_again(tiny_model):
    (runner,) = LocalPipeline(tiny_model, max_total_tokens=1 << 16).runners
    nbytes, process = runner.pages.memory.nbytes, psutil.Process()
    before = process.memory_info().rss
    runner.set_pool(present=False)
    released = process.memory_info().rss
    runner.set_pool(present=True)
    assert min(before, process.memory_info().rss) - released > 0.9 * nbytes > 1 << 22


def test_the_ranks_of_a_stage_change_their_weights_and_keep_their_drafter(tiny_model, other_model):
    pipeline, fresh = (LocalPipeline(folder, tp=2, draft=tiny_model) for folder in (tiny_model, other_model))
    with new_store() as store:
        change(pipeline, pin_checkpoint(str(other_model), draft=str(tiny_model)), store)
    assert pipeline.greedy(PROMPT, 4) == fresh.greedy(PROMPT, 4)
    assert pipeline.runners[0].speculator.drafter is pipeline.runners[0].draft_model is not None
