"""Models with latent and sparse attention: their configs, their stored rows, and their plans."""

import json

import pytest
import torch

from baton.common.checkpoints.config import read_config
from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from benchmarks.harness.checkpoints import Oracle, edit_config, random_prompt, write_checkpoint
from benchmarks.harness.families import INDEXER, LATENT, WRITERS
from benchmarks.harness.quantized import write_quantized
from tests.support.generating import Generator, ask
from tests.support.native import needs_native
from tests.support.pipelines import LocalPipeline, assert_close

PROMPT = random_prompt(40)
GLM_5 = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 6,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "vocab_size": 154880,
    "n_routed_experts": 8,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
}


def config_of(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(folder)


def plan_of(config, gpus, **flags):
    options = resolve(Options(prefill_pp=1, kv_cache_dtype="bfloat16", **flags), config, gpus=gpus)
    return plan_pipeline(config, options, "prefill", 1 << 40)


def test_a_token_keeps_one_row_in_each_layer_and_one_key_for_each_indexer(tmp_path):
    config = config_of(tmp_path, GLM_5)
    assert [config.family.shares_choice(index) for index in range(7)] == [False] * 3 + [True] * 3 + [False]
    rows, routed_experts = 2 * (6 * (512 + 64) + 3 * 128), 3 * 8
    assert plan_of(config, gpus=8, prefill_tp=4).paging.token_bytes == rows + routed_experts


@pytest.mark.parametrize("gpus", [0, 2])
def test_scores_do_not_grow_with_the_chunk_times_the_context(tmp_path, gpus):
    config, chunk, context = config_of(tmp_path, GLM_5), 8192, 200_000

    def step_bytes(context):
        plan = plan_of(config, gpus, chunked_prefill_size=chunk, context_length=context, max_total_tokens=context)
        return plan.shards[0].step_bytes

    assert 0 < step_bytes(context) - step_bytes(chunk) < chunk * context / 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"index_topk_pattern": "SFFFFF"}, "first layer no indexer"),
        ({"indexer_types": ["full"]}, "1 indexer_types for 6 layers"),
        ({"mlp_layer_types": ["dense"]}, "1 mlp_layer_types for 6 layers"),
        ({"kv_lora_rank": 100}, "kv_lora_rank"),
        ({"index_head_dim": 32}, "index_head_dim"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(tmp_path, fields, cause):
    with pytest.raises(UserError, match=cause):
        config_of(tmp_path, GLM_5 | fields)


def test_kimi_is_deepseek_under_another_name_and_its_quantized_matrices_are_taken_apart(tmp_path):
    sizes = LATENT | {"kv_lora_rank": 64, "v_head_dim": 32, "num_hidden_layers": 2, "first_k_dense_replace": 2}
    dense = write_checkpoint(tmp_path / "dense", "deepseek_v3", **sizes)
    truth = Oracle(write_quantized(dense, tmp_path / "wide", "awq", 32, dequantized=True)).greedy(PROMPT, 3)
    folder = write_quantized(dense, tmp_path / "awq", "awq", 32)
    edit_config(folder, model_type="kimi_k2")
    assert_close(LocalPipeline(folder, dtype="float32").greedy(PROMPT, 3), truth, 5e-3)


@needs_native
@pytest.mark.parametrize("arithmetic", ["int16", "float32"])
def test_the_plan_counts_a_quantized_kv_b_proj_as_it_is_held(tmp_path, arithmetic):
    sizes = LATENT | {"kv_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128, "num_hidden_layers": 1}
    dense = write_checkpoint(tmp_path / "dense", "deepseek_v3", **sizes, dtype=torch.bfloat16)
    folder = write_quantized(dense, tmp_path / "awq", "awq", 32)
    pipeline = LocalPipeline(folder, kernels="native", kv_cache_dtype=arithmetic)
    weights, name = pipeline.runners[0].weights, "model.layers.0.self_attn.kv_b_proj"
    held = sum(each.nbytes for each in (*weights.by_name[name].into_latent, *weights.by_name[name].out_of_latent))
    assert held == weights.shard.parameters[name].nbytes({"int16": "int12", "float32": "bfloat16"}[arithmetic])


def test_the_indexers_of_layers_that_share_a_choice_may_be_stored(tmp_path):
    write_checkpoint(tmp_path, "glm_moe_dsa", **LATENT, **INDEXER, num_hidden_layers=2, index_topk_pattern="FF")
    edit_config(tmp_path, indexer_types=["full", "shared"])
    assert_close(LocalPipeline(tmp_path).greedy(PROMPT, 1), Oracle(tmp_path).greedy(PROMPT, 1))


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe-lite", "glm-moe-dsa"])
def test_only_glm_normalises_its_latents_with_the_configs_eps(tmp_path, name):
    folder = WRITERS[name](tmp_path)
    edit_config(folder, rms_norm_eps=0.1)  # large enough to show
    assert_close(LocalPipeline(folder).greedy(PROMPT, 1), Oracle(folder).greedy(PROMPT, 1))


@needs_native
def test_integer_rows_stay_close_to_transformers_and_cross_a_stages_edge(tmp_path):
    folder = WRITERS["glm-moe-dsa"](tmp_path)
    whole, cut = (LocalPipeline(folder, pp=pp, kernels="native", kv_cache_dtype="int16") for pp in (1, 2))
    answer = whole.greedy(PROMPT, 3)
    assert cut.greedy(PROMPT, 3) == answer
    assert_close(answer, Oracle(folder).greedy(PROMPT, 3), 2e-2)


@needs_native
def test_a_sparse_model_drafts_for_itself_without_changing_a_bit(tmp_path):
    folder = write_checkpoint(
        tmp_path, "glm_moe_dsa", **LATENT, **INDEXER, num_hidden_layers=2, index_topk_pattern="FS"
    )
    drafted = Generator(LocalPipeline(folder, pp=2, draft=folder, kernels="native"))
    plain = Generator(LocalPipeline(folder, kernels="native"))
    assert drafted.generate(ask(0, PROMPT, 20)) == plain.generate(ask(0, PROMPT, 20))
    assert drafted.counters["accepted_draft_tokens"] == drafted.counters["draft_tokens"] > 0
