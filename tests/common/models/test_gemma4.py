"""Gemma 4's published spelling, and a plan for layers whose heads differ."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.common.checkpoints.config import read_config
from baton.common.errors import UserError
from baton.common.models.logits import adjust_logits
from baton.common.models.rope_table import rope_table
from baton.common.models.shard import kv_states, model_shard, tp_obstacle
from baton.common.options import Options
from baton.common.plan.resolve import resolve

TEXT = {
    "num_hidden_layers": 8,
    "num_attention_heads": 24,
    "num_key_value_heads": 12,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "use_bidirectional_attention": "vision",
}


def config_with(folder, **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": TEXT | fields}))
    return read_config(folder)


@pytest.mark.parametrize("fields", [{}, {"attention_k_eq_v": False}, {"layer_types": ["sliding_attention"] * 8}])
def test_the_published_spelling_gives_each_layer_the_heads_that_transformers_does(tmp_path, fields):
    ours = kv_states(config_with(tmp_path, **fields))
    theirs = AutoConfig.from_pretrained(tmp_path).text_config
    for state, kind in zip(ours, theirs.layer_types, strict=True):
        layer = theirs.per_layer_config[state.layer]
        assert (state.heads, state.head_size) == (layer.num_key_value_heads, layer.head_dim)
        assert state.retention.window == (theirs.sliding_window if kind == "sliding_attention" else 0)


def test_a_tp_width_must_suit_the_kv_heads_of_every_layer(tmp_path):
    config = config_with(tmp_path)
    assert [tp for tp in range(1, 25) if not tp_obstacle(config, tp)] == [1, 2, 4, 6, 12, 24]
    assert "2 KV heads" in tp_obstacle(config, 3)


@pytest.mark.parametrize(("size", "kernels"), [(512, "triton"), (528, "reference")])
def test_the_kernels_must_suit_the_heads_of_every_layer(tmp_path, size, kernels):
    assert resolve(Options(), config_with(tmp_path, global_head_dim=size), gpus=1).kernels == kernels


def test_one_rope_has_a_table_for_each_head_size(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    config = config_with(tmp_path, rope_parameters={"sliding_attention": rope, "full_attention": rope})
    parameters = model_shard(config, (0, config.layers)).parameters.values()
    assert [each.head_size for each in parameters if hasattr(each, "rope")] == [256, 512]


def test_a_proportional_table_holds_only_the_pairs_that_turn(tmp_path):
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.3, "factor": 2.0}
    ropes = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}, "full_attention": full}
    config = config_with(tmp_path, rope_parameters=ropes)
    theirs = AutoConfig.from_pretrained(tmp_path).text_config
    frequencies, _ = ROPE_INIT_FUNCTIONS["proportional"](theirs, layer_type="full_attention")
    angles = torch.outer(torch.arange(100.0), frequencies[frequencies > 0])
    torch.testing.assert_close(rope_table(config.ropes[-1], 512, 100), torch.cat([angles.cos(), angles.sin()], 1))


def test_a_capped_logit_has_the_same_bits_in_any_row(tmp_path):
    family, logits = config_with(tmp_path).family, 40 * torch.randn(9, 389, generator=torch.Generator().manual_seed(0))
    alone = torch.cat([adjust_logits(row[None].clone(), family) for row in logits])
    assert 29 < alone.max() <= 30
    assert torch.equal(adjust_logits(logits, family), alone)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_size_per_layer_input": 256}, "inputs of their own"),
        ({"num_kv_shared_layers": 2}, "share KV"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"enable_moe_block": True}, "needs num_experts"),
        ({"num_global_key_value_heads": 5}, "5 KV heads"),
        ({"global_head_dim": 511}, "head size 511"),
        ({"layer_types": ["full_attention"] * 3}, "3 layer_types for 8"),
        ({"per_layer_config": {"08": {"head_dim": 64}}}, "layer 8"),
        ({"per_layer_config": {"0": {"sliding_window": 64}}}, "sliding_window"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, fields, cause):
    with pytest.raises(UserError, match=cause):
        config_with(tmp_path, **fields)
