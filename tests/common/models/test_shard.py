"""How the ranks of a stage divide the experts and the vocabulary."""

import pytest

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.messages import Sampling
from baton.common.models.shard import model_shard, tp_obstacle, vocabulary_shares
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from benchmarks.harness.families import QWEN_SHARED, WRITERS, write_gpt_oss
from benchmarks.harness.quantized import write_quantized
from tests.support.native import needs_native
from tests.support.pipelines import CPU_KERNELS, LocalPipeline, assert_close
from tests.support.shapes import write_shape

PROMPT = random_prompt(40)
QWEN_235B = {
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "moe_intermediate_size": 1536,
}


def qwen(folder, **fields):
    """In FP8 blocks of 128, with 128 experts."""
    return read_config(write_shape(folder, "qwen3-30b-a3b-fp8", **fields))


def decode_shards(config, tp, **flags):
    options = resolve(Options(prefill_replicas=0, decode_tp=tp, **flags), config, gpus=tp)
    return plan_pipeline(config, options, "decode", 127 << 30).shards


def held(pipeline):
    return [shard.experts for shard in pipeline.plan.shards]


def test_qwen3_235b_in_fp8_loads_eight_ranks_evenly(tmp_path):
    shards = decode_shards(qwen(tmp_path, **QWEN_235B), tp=8)
    weights = [shard.weight_bytes for shard in shards]
    assert max(weights) < 1.001 * min(weights)
    assert 235e9 < sum(weights) < 250e9
    assert [shard.experts for shard in shards] == [(first, first + 16) for first in range(0, 128, 16)]


@pytest.mark.parametrize(
    ("experts", "width", "asked", "expected"),
    [
        pytest.param(8, 512, False, [((0, 8), 128)] * 4, id="even slices stay"),
        pytest.param(8, 512, True, [((first, first + 2), 512) for first in (0, 2, 4, 6)], id="asked for"),
        pytest.param(8, 768, False, [((first, first + 2), 768) for first in (0, 2, 4, 6)], id="uneven slices"),
        pytest.param(5, 256, False, [((0, 1), 256), ((1, 2), 256), ((2, 3), 256), ((3, 5), 256)], id="too few blocks"),
        pytest.param(5, 896, False, [((0, 5), 128)] + [((0, 5), 256)] * 3, id="whole ones would be less even"),
        pytest.param(3, 256, True, [((0, 1), 128)] * 2 + [((1, 3), 128)] * 2, id="more ranks than experts"),
    ],
)
def test_each_rank_has_whole_experts_or_slices(tmp_path, experts, width, asked, expected):
    config = qwen(
        tmp_path, num_hidden_layers=1, num_experts=experts, num_experts_per_tok=2, moe_intermediate_size=width
    )
    shards = [model_shard(config, (0, 1), tp=4, rank=rank, whole_experts=asked) for rank in range(4)]
    mixtures = [shard.parameters["model.layers.0.mlp.gate"] for shard in shards]
    assert [(mixture.own, mixture.down.shape[1]) for mixture in mixtures] == expected
    assert tp_obstacle(config, 4) is None


def test_a_width_is_refused_if_neither_experts_nor_blocks_go_round(tmp_path):
    config = qwen(tmp_path, num_hidden_layers=1, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=128)
    assert tp_obstacle(config, 4) == "leaves a rank with no part of the MLP"


@pytest.mark.parametrize(("size", "tp"), [(151936, 8), (50257, 4), (389, 2), (20, 8)])
def test_every_token_has_one_rank_and_every_rank_some_tokens(size, tp):
    shares = vocabulary_shares(size, tp)
    assert [token for share in shares for token in range(*share)] == list(range(size))
    assert all(0 < end - start <= size / tp + 16 for start, end in shares)


def test_the_plan_has_room_for_the_logits_that_ranks_send_and_gather(tmp_path):
    config = qwen(tmp_path, num_hidden_layers=1)
    (alone,), (first, second) = decode_shards(config, tp=1), decode_shards(config, tp=2)
    whole = 256 * config.vocab_size * 2
    assert second.logit_bytes >= whole / 2
    assert first.logit_bytes >= alone.logit_bytes + whole + whole / 2
    assert second.sampling_bytes == 0


def test_the_layout_of_experts_is_part_of_the_version(tiny_model):
    checkpoint = pin_checkpoint(str(tiny_model))
    options = [resolve(Options(enable_expert_parallel=asked), checkpoint.config, gpus=0) for asked in (False, True)]
    assert len(set(map(checkpoint.fingerprint, options))) == 2


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("gpt-oss", 4),  # biases, and six experts
        ("qwen2-moe", 2),  # a gated shared expert
        pytest.param("deepseek-v3", 4, marks=pytest.mark.slow),  # groups of experts, and a correction
        pytest.param("gemma4", 2, marks=pytest.mark.slow),  # a scale for each expert
        pytest.param("nemotron-h-moe", 4, marks=pytest.mark.slow),  # experts in a narrower space
        pytest.param("granite-moe", 4, marks=pytest.mark.slow),
    ],
)
def test_whole_experts_match_transformers(tmp_path, name, tp):
    folder = WRITERS[name](tmp_path)
    expected = Oracle(folder).greedy(PROMPT, 3)
    for kernels in ("reference", "auto"):
        pipeline = LocalPipeline(folder, tp=tp, kernels=kernels, enable_expert_parallel=True)
        assert len(set(held(pipeline))) == tp
        assert_close(pipeline.greedy(PROMPT, 3, chunk=17), expected)


def test_ranks_that_share_an_expert_add_its_bias_once(tmp_path):
    folder = write_gpt_oss(tmp_path, num_local_experts=3, num_experts_per_tok=2)
    pipeline = LocalPipeline(folder, tp=4, enable_expert_parallel=True)
    assert held(pipeline) == [(0, 1), (0, 1), (1, 3), (1, 3)]
    assert_close(pipeline.greedy(PROMPT, 3), Oracle(folder).greedy(PROMPT, 3))


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_experts_with_fewer_blocks_than_ranks_are_whole_and_some_ranks_skip_the_shared_one(tmp_path, kernels):
    source = write_checkpoint(tmp_path / "source", "qwen2_moe", **QWEN_SHARED, num_hidden_layers=2)
    folder = write_quantized(source, tmp_path / "fp8", "fp8-block")
    reference = write_quantized(source, tmp_path / "wide", "fp8-block", dequantized=True)
    pipeline = LocalPipeline(folder, tp=4, kernels=kernels)
    assert held(pipeline) == [(0, 1), (1, 3), (3, 4), (4, 6)]
    assert_close(pipeline.greedy(PROMPT, 3), Oracle(reference).greedy(PROMPT, 3), 2e-3)


@pytest.mark.parametrize("tp", [2, 4])
def test_a_tied_and_capped_head_of_an_odd_vocabulary_matches_transformers(tmp_path, tp):
    folder = WRITERS["gemma4"](
        tmp_path, vocab_size=389, num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]
    )
    edges = [edge for start, end in vocabulary_shares(389, tp) for edge in (start, end - 1)]
    prompt = edges + PROMPT[:8]
    pipeline = LocalPipeline(folder, tp=tp)
    assert all(runner.weights.head is runner.weights.embedding for runner in pipeline.runners)
    assert sum(runner.weights.head.outputs for runner in pipeline.runners) == 389
    assert_close(pipeline.greedy(prompt, 3), Oracle(folder).greedy(prompt, 3))


@needs_native
def test_whole_experts_give_the_same_bits_across_batches_chunks_and_stages(tmp_path):
    folder = WRITERS["qwen2-moe"](tmp_path)
    flags = {"tp": 2, "enable_expert_parallel": True}
    alone = LocalPipeline(folder, **flags)
    scores, samples = alone.read(0, PROMPT), alone.decode(0, PROMPT, 1)

    sender, receiver = LocalPipeline(folder, "prefill", pp=3, **flags), LocalPipeline(folder, pp=2, **flags)
    assert sender.read(0, PROMPT, chunk=7) == scores
    sender.send(receiver, 0, len(PROMPT) - 1)
    receiver.begin(0, PROMPT)
    receiver.begin(1, [5], Sampling(9, seed=1))
    others = [receiver.work(1, 0, [5], sample=True), receiver.work(2, 0, [7, 8, 9], targets=(8, 9, 10))]
    step = receiver.step([*others, receiver.work(0, len(PROMPT) - 1, PROMPT[-1:], sample=True)])
    assert step.samples()[-1] == samples[0]
