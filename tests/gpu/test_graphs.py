"""Prompts and drafts replay as graphs, with every kind of state."""

from functools import partial

import pytest

from baton.common.plan.resolve import resolve
from benchmarks.harness.checkpoints import random_prompt, write_checkpoint
from benchmarks.harness.families import INDEXER, LATENT
from tests.support import pipelines

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("recorded_graphs")]

write = partial(write_checkpoint, num_hidden_layers=1, hidden_size=64, intermediate_size=64, num_attention_heads=2)
LATENT_LAYER = LATENT | {"num_key_value_heads": 2, "first_k_dense_replace": 1}
DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 32}
MODELS = {
    "sliding": partial(write, family="mistral", sliding_window=3, num_key_value_heads=1),
    "latent": partial(write, family="deepseek_v3", **LATENT_LAYER),
    "sparse": partial(write, family="glm_moe_dsa", **INDEXER | LATENT_LAYER | {"index_topk": 3}),
    "convolution": partial(write, family="lfm2", full_attn_idxs=[]),
    "recurrent": partial(write, family="qwen3_5_text", layer_types=["linear_attention"], **DELTA_NET),
}
STEPS = [
    # Each work's request, start, count of tokens, and how many of those may be taken back.
    [(0, 0, 3, 0), (1, 0, 2, 0), (2, 0, 2, 0)],
    [(1, 2, 1, 1), (0, 3, 4, 4)],
    [(0, 5, 2, 2)],  # part of its draft was rejected
]


@pytest.mark.parametrize("model", MODELS)
def test_one_graph_serves_prompts_and_drafts_as_the_reference_does(device, monkeypatch, tmp_path, model):
    monkeypatch.setattr(pipelines, "resolve", lambda options, config, gpus: resolve(options, config, gpus=8))
    sizes = {"chunked_prefill_size": 8, "max_running_requests": 4, "page_size": 4, "context_length": 64}
    sizes["max_total_tokens"] = None  # as many pages as several snapshots take
    drafts = {"speculative_algorithm": "ngram", "speculative_num_draft_tokens": 3}
    start = partial(pipelines.LocalPipeline, MODELS[model](tmp_path), "prefill", dtype="float32", **sizes, **drafts)

    def logprobs(pipeline):
        values = []
        for seed, step in enumerate(STEPS):
            works = []
            for request, position, count, drafted in step:
                *tokens, last = random_prompt(count + 1, seed=10 * seed + request)
                works.append(pipeline.work(request, position, tokens, targets=(*tokens[1:], last), drafted=drafted))
            values += [each.value for scored in pipeline.step(works).prompt_logprobs for each in scored]
        return values

    replayed = start(device=device.type, kernels="triton")
    replayed.runners[0].capture_graphs()
    monkeypatch.setattr(replayed.runners[0]._program, "run", None)  # only a replay can run the layers now
    assert logprobs(replayed) == pytest.approx(logprobs(start(device="cpu", kernels="reference")), abs=1e-3)
