"""The divided embedding and head. tests/common/models/test_shard.py holds them against transformers."""

from unittest.mock import Mock

import pytest
import torch

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.weights import load_weights
from baton.common.models.shard import model_shard
from baton.common.stage.vocabulary import Vocabulary
from baton.common.transfer.groups import TensorGroup
from baton.kernels.cpu.kernels import NativeKernels
from benchmarks.harness.checkpoints import write_checkpoint
from tests.common.transfer.test_groups import form
from tests.support.native import needs_native, same_bits
from tests.support.pipelines import on_ranks


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return pin_checkpoint(str(write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1, vocab_size=389)))


def vocabulary_of(checkpoint, kernels, group=None):
    place = {"tp": group.size, "rank": group.rank} if group else {}
    weights = load_weights(model_shard(checkpoint.config, (0, 1), **place), checkpoint.tensors, kernels, "bfloat16")
    return Vocabulary(checkpoint.config, weights, kernels, group)


@needs_native
@pytest.mark.parametrize("arithmetic", ["float32", "int16"])
def test_dividing_the_vocabulary_changes_no_bit(checkpoint, arithmetic):
    _meeting, groups = form(4)
    whole, *ranks = (
        vocabulary_of(checkpoint, NativeKernels(1, arithmetic=arithmetic), each) for each in (None, *groups)
    )
    tokens = torch.arange(389)
    hidden = whole.embed(tokens)
    assert all(same_bits(each, hidden) for each in on_ranks(lambda rank: ranks[rank].embed(tokens), 4))
    calls = [ranks[0].logits, *(each.send_logits for each in ranks[1:])]
    assert same_bits(on_ranks(lambda rank: calls[rank](hidden), 4)[0], whole.logits(hidden))


def test_neither_end_makes_the_host_wait_for_a_pretended_gpu(checkpoint, monkeypatch):
    pretend = pytest.importorskip("tests.gpu.pretend")
    from baton.kernels.cuda.kernels import TritonKernels

    group = TensorGroup(0, 2, pretend.GPU, Mock())
    with pretend.PretendedGpu(monkeypatch) as gpu:
        vocabulary = vocabulary_of(checkpoint, TritonKernels(pretend.GPU, torch.bfloat16), group)
        tokens = torch.tensor([0, 388, 20], device=pretend.GPU)
        gpu.waits.clear()
        logits = vocabulary.logits(vocabulary.embed(tokens))
        assert (gpu.waits, pretend.place(logits), logits.shape) == ([], "gpu", (3, 389))
    assert (group.raw.allreduce.call_count, group.raw.gather.call_count) == (1, 1)
