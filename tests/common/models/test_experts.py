"""Configs, checkpoints and plans of mixtures of experts. test_parity.py holds each family against transformers."""

from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.formats.awq import Awq
from baton.common.checkpoints.tensors import checked_tensors
from baton.common.errors import UserError
from baton.common.models.dense import Dense, Float32
from baton.common.models.shard import model_shard
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.plan.split import split_layers
from benchmarks.harness.checkpoints import Oracle, random_prompt
from benchmarks.harness.families import WRITERS
from tests.support.native import needs_native
from tests.support.pipelines import CPU_KERNELS, LocalPipeline, assert_close, outcome
from tests.support.shapes import AWQ, write_shape

QWEN = "qwen3-30b-a3b-fp8"


def qwen(folder, **fields):
    return read_config(write_shape(folder, QWEN, **fields))


def layer_counts(config, role, gpus, **flags):
    options = resolve(Options(**{f"{role}_pp": 2}, **flags), config, gpus=gpus)
    return [end - start for start, end in split_layers(config, options, role)]


def test_the_number_of_experts_reads_alike_under_both_of_its_names(tmp_path):
    assert qwen(tmp_path, num_experts=64) == qwen(tmp_path, num_experts=None, num_local_experts=64) != qwen(tmp_path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_experts": 4}, "to 8 experts, but it has only 4"),
        ({"num_experts": 1025}, "num_experts"),
        ({"num_experts_per_tok": 0}, "num_experts_per_tok"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"moe_intermediate_size": 100, "quantization_config": AWQ}, "would cut through"),
    ],
)
def test_experts_that_cannot_be_served_are_refused_from_the_config(tmp_path, fields, cause):
    with pytest.raises(UserError, match=cause):
        qwen(tmp_path, **fields)


def test_minimax_rotates_as_many_features_as_its_publisher_counts(tmp_path):
    config = qwen(tmp_path, model_type="minimax_m2", rotary_dim=64, partial_rotary_factor=None)
    assert config.ropes[0].rotary_size(config.head_size) == 64


def test_stacked_experts_stay_unquantized_beside_quantized_attention(tmp_path):
    (layer,) = model_shard(qwen(tmp_path, model_type="granitemoe"), (1, 2)).layers
    formats = [matrix.format for matrix, _ in layer.matrices()]
    assert Dense() not in formats[:2] and formats[2:] == [Float32(), Dense(), Dense()]


def test_a_layer_whose_experts_differ_in_format_is_refused(tmp_path):
    @dataclass(frozen=True)
    class SparesOne(Awq):
        def of_module(self, module, usually=True):
            return Dense() if module == "model.layers.3.mlp.experts.7.up_proj" else self

    with pytest.raises(UserError, match=r"layers\.3\.mlp\.experts\.7\.up_proj"):
        model_shard(replace(qwen(tmp_path), format=SparesOne(128)), (0, 48))


def test_a_checkpoint_that_lacks_one_matrix_of_one_expert_is_refused(tmp_path):
    lost = "model.layers.2.block_sparse_moe.experts.3.w2.weight"
    rewrite(WRITERS["mixtral"](tmp_path), lambda tensors: tensors.pop(lost))
    with pytest.raises(UserError, match=f"lacks the tensor {lost}"):
        checked_tensors(tmp_path, read_config(tmp_path))


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def stack_the_experts(tensors):
    for prefix in {name.partition("experts.0.")[0] + "experts." for name in tensors if ".experts.0." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{expert}.{kind}_proj.weight") for expert in range(12)])
            for kind in ("gate", "up", "down")
        )
        tensors[prefix + "gate_up_proj"], tensors[prefix + "down_proj"] = torch.cat([gate, up], 1), down


def test_stacked_experts_and_a_layer_for_multi_token_prediction_change_nothing(tmp_path):
    folder, prompt = WRITERS["glm4-moe"](tmp_path), random_prompt(20)
    expected = LocalPipeline(folder).greedy(prompt, 2)
    rewrite(folder, stack_the_experts)
    rewrite(folder, lambda tensors: tensors.update({"model.layers.4.eh_proj.weight": torch.ones(3)}))
    assert LocalPipeline(folder).greedy(prompt, 2) == expected

    rewrite(folder, lambda tensors: tensors.update({"model.layers.5.eh_proj.weight": torch.ones(3)}))
    with pytest.raises(UserError, match=r"layers\.5\.eh_proj"):
        checked_tensors(folder, read_config(folder))
    rewrite(folder, lambda tensors: tensors.update({"model.layers.1.mlp.experts.gate_up_proj": torch.ones(12, 3, 2)}))
    with pytest.raises(UserError, match="cannot stack experts"):
        checked_tensors(folder, read_config(folder))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n_group": 5, "topk_group": 2}, "do not form 5 equal groups"),
        ({"n_group": 128, "topk_group": 8}, "groups of two or more"),
        ({"n_group": 2, "topk_group": 3}, "to 3 groups of experts, but it has only 2"),
        ({"n_group": 32, "topk_group": 1}, "best groups have fewer"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "minimax_m2", "attn_type_list": [1, 0]}, "attn_type_list"),
    ],
)
def test_a_routing_that_cannot_be_served_is_refused_from_the_config(tmp_path, fields, cause):
    with pytest.raises(UserError, match=cause):
        qwen(tmp_path, **{"model_type": "glm4_moe"} | fields)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_a_sigmoid_router_stays_in_float32_beside_bfloat16_weights(tmp_path, kernels):
    """In bfloat16 its rows would be equal, and the first experts would win the tie."""

    def favour_the_last(tensors):
        for name in tensors:
            if name.endswith("block_sparse_moe.gate.weight"):
                tensors[name] = tensors[name][:1].float() * (1 + torch.arange(6)[:, None] / 4096)
            if name.endswith("correction_bias"):
                tensors[name].zero_()

    folder, prompt = WRITERS["minimax-m2"](tmp_path), random_prompt(8)
    rewrite(folder, favour_the_last)
    assert_close(LocalPipeline(folder, kernels=kernels).greedy(prompt, 1), Oracle(folder).greedy(prompt, 1))


def test_the_plan_holds_every_expert_and_a_token_costs_only_its_own(tmp_path):
    """Routers take four bytes for each weight, and the rest two."""
    attention, router, expert = 2048 * 128 * (32 + 4 + 4 + 32), 2048 * 128, 3 * 2048 * 768
    config = qwen(tmp_path, quantization_config=None)
    options = resolve(Options(context_length=16, cpu_arithmetic="float32"), config, gpus=0)
    plan = plan_pipeline(config, options, "decode", 1 << 40)
    assert plan.shards[0].weight_bytes == pytest.approx(2 * 30_532_122_624 + 2 * 48 * router, rel=1e-4)
    assert model_shard(config, (0, 1)).layers[0].cost("bfloat16") == 2 * (attention + 8 * expert) + 4 * router


def test_layers_are_divided_by_the_experts_that_a_step_uses(tmp_path):
    """The first 24 layers are dense. Each weighs as much as 8 experts, and the LM head as much as 66."""
    config = qwen(tmp_path, quantization_config=None, mlp_only_layers=list(range(24)))
    assert layer_counts(config, "prefill", gpus=4) == [24, 24]
    assert layer_counts(config, "decode", gpus=4, max_running_requests=2) == [27, 21]
    assert layer_counts(config, "decode", gpus=4, max_running_requests=256) == [35, 13]


@needs_native
@pytest.mark.parametrize("family", ["granite-moe", "qwen2-moe", "minimax-m2"])
def test_an_answer_has_the_same_bits_across_stages_chunks_threads_and_a_transfer(tmp_path, family):
    folder, prompt = WRITERS[family](tmp_path), random_prompt(90)
    sender = LocalPipeline(folder, "prefill", pp=3, threads=2)
    receiver = LocalPipeline(folder, pp=2, page_size=5)
    scores = sender.read(0, prompt, chunk=7)
    sender.send(receiver, 0, len(prompt) - 1)
    assert outcome(receiver.decode(0, prompt, 6), scores) == LocalPipeline(folder).greedy(prompt, 6, chunk=90)
