"""Gated DeltaNet and Mamba 2: their configs, and their snapshots at published shapes."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.config import read_config
from baton.common.errors import UserError
from baton.common.messages import Copy
from baton.common.models.shard import tp_obstacle
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.families import WRITERS
from tests.support.pipelines import CPU_KERNELS, LocalPipeline

PROMPT = random_prompt(60)
QWEN_27B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
}
NEMOTRON_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "vocab_size": 131072,
    "time_step_limit": [0.0, math.inf],
}


def config_of(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(folder)


@pytest.fixture(scope="module", params=["qwen3.5", "nemotron-h"])
def folder(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize(("fields", "mebibytes"), [(QWEN_27B, 144), (NEMOTRON_NANO, 46)])
@pytest.mark.parametrize(("pp", "tp"), [(1, 1), (8, 2)])
def test_a_published_snapshot_neither_widens_the_pages_nor_wastes_them(tmp_path, fields, mebibytes, pp, tp):
    config = config_of(tmp_path, fields)
    flags = Options(decode_pp=pp, decode_tp=tp, kv_cache_dtype="bfloat16", speculative_algorithm="none")
    plan = plan_pipeline(config, resolve(flags, config, gpus=0), "decode", 1 << 40)
    assert mebibytes < plan.paging.groups[1].nbytes / 2**20 < 1.1 * mebibytes
    page_bytes = max(shard.pages.page_bytes for shard in plan.shards)
    for index, most_waste in enumerate([1.1, 1.3]):
        needed = max(shard.pages.block_bytes(index) for shard in plan.shards)
        assert plan.paging.groups[index].pages * page_bytes <= most_waste * needed


def test_ranks_cannot_share_a_group_of_heads(tmp_path):
    config = config_of(tmp_path, NEMOTRON_NANO)
    assert tp_obstacle(config, 8) is None
    assert "the 8 channels or groups of heads" in tp_obstacle(config, 16)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (QWEN_27B | {"linear_num_value_heads": 40}, "cannot form 16 equal groups"),
        (QWEN_27B | {"linear_value_head_dim": 24}, "linear_value_head_dim"),
        (QWEN_27B | {"attn_output_gate": False}, "attn_output_gate"),
        (QWEN_27B | {"layer_types": ["full_attention"]}, "1 layer_types for 64 layers"),
        (NEMOTRON_NANO | {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        (NEMOTRON_NANO | {"hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        (NEMOTRON_NANO | {"hybrid_override_pattern": "-E"}, "no layer attention or Mamba"),
        (NEMOTRON_NANO | {"num_hidden_layers": 60}, "52 of 60 layers"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_with_its_cause(tmp_path, fields, cause):
    with pytest.raises(UserError, match=cause):
        config_of(tmp_path, fields)


def test_a_copied_snapshot_goes_on_alike_and_a_lost_state_would_show(folder):
    """The state is lost 30 tokens before the end, so the checkpoints that all other tests use have a long memory."""
    pipeline = LocalPipeline(folder)
    (runner,) = pipeline.runners

    def ending(request):
        work = pipeline.work(request, 30, PROMPT[30:-1], targets=tuple(PROMPT[31:]))
        return [score.value for score in pipeline.step([work]).prompt_logprobs[0][-5:]]

    pipeline.read(0, PROMPT[:31])
    for request in (1, 2):
        for source, target in zip(pipeline.blocks(0, 30), pipeline.blocks(request, 30), strict=True):
            runner.copy(Copy(source.pages, target.pages))
    pages = pipeline.blocks(2, 30)[1].pages
    name, place = next(each for each in runner.pages.places.items() if each[0].endswith(".states"))
    (state,) = (state for layer in runner.weights.shard.layers for state in layer.states if state.name == name)
    for column, offset in place.rows.flatten(0, 1).tolist():
        place.pages[pages[column], offset : offset + state.head_size] = 0
    expected = ending(0)
    assert ending(1) == expected
    assert ending(2) != pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_a_mamba_model_needs_no_attention_and_its_last_stage_no_state(tmp_path, kernels):
    folder = WRITERS["nemotron-h"](tmp_path, hybrid_override_pattern="M-")

    def first_token(pp):
        pipeline = LocalPipeline(folder, pp=pp, kernels=kernels)
        pipeline.begin(0, PROMPT)
        pipeline.step([pipeline.work(0, 0, PROMPT[:9])])  # which keeps no row
        (sample,) = pipeline.step([pipeline.work(0, 9, PROMPT[9:], sample=True)]).samples()
        return sample.token, sample.logprob.value

    assert first_token(pp=2) == pytest.approx(first_token(pp=1), abs=1e-5)


def test_warming_up_uses_a_whole_snapshot_and_changes_no_answer(folder):
    expected = LocalPipeline(folder).greedy(PROMPT, 2)
    pipeline = LocalPipeline(folder, chunked_prefill_size=16, max_running_requests=2, speculative_algorithm="ngram")
    (runner,), snapshot = pipeline.runners, pipeline.plan.paging.groups[1]
    runner.warm_up()
    assert runner.pages.memory[1 : 1 + snapshot.pages].any(1).sum() > snapshot.pages / 4
    assert runner.pages.memory.view(torch.float32).isfinite().all()
    assert pipeline.greedy(PROMPT, 2) == expected


def test_tensors_for_predicting_several_tokens_are_passed_over(folder, tmp_path):
    for path in folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    tensors = load_file(folder / "model.safetensors") | {"mtp.layers.0.norm.weight": torch.ones(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert LocalPipeline(tmp_path).greedy(PROMPT, 1) == LocalPipeline(folder).greedy(PROMPT, 1)
