"""Whole steps: graph replay, and a TP group's sum inside a graph."""

import pytest
import torch

from baton.common.models.families.minimax import MiniMaxM2
from baton.common.models.families.mixtral import Mixtral
from baton.common.models.families.qwen_moe import Qwen2Moe
from baton.common.transfer.groups import Rendezvous, join_group
from tests.gpu.decoding import Streams

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("recorded_graphs")]

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
SCHEDULE = [[0, 1, 2, 3], [3, 0, 1], [1, 1, 2]]
EXPERTS = Mixtral(num_local_experts=3)
SHARED_EXPERT = Qwen2Moe(
    num_experts=4, moe_intermediate_size=32, shared_expert_intermediate_size=48, num_experts_per_tok=2
)


@pytest.mark.parametrize(("first_stage", "group"), [(True, None), (False, 32)], ids=["dense", "awq"])
def test_replay_matches_the_ordinary_step(kernels, first_stage, group):
    if kernels.device.type == "cpu" and (kernels.dtype == torch.float16) != bool(group):
        pytest.skip("once is enough for the interpreter")
    streams = Streams(kernels, first_stage=first_stage, group=group)
    streams.graphs.capture()
    streams.check(SCHEDULE, TOLERANCE[kernels.dtype])


@pytest.mark.parametrize(
    "family",
    [
        EXPERTS,
        pytest.param(MiniMaxM2(num_local_experts=3, num_experts_per_tok=2), marks=pytest.mark.slow),
        pytest.param(SHARED_EXPERT, marks=pytest.mark.slow),
    ],
    ids=["mixtral", "sigmoid", "shared-expert"],
)
def test_replay_follows_each_steps_own_routing(kernels, family):
    if kernels.dtype != torch.float32:
        pytest.skip("in 16 bits, the rounding of another batch size may choose other experts")
    streams = Streams(kernels, first_stage=False, family=family)
    streams.graphs.capture()
    streams.check(SCHEDULE[1:], TOLERANCE[kernels.dtype])


def test_a_replay_has_the_bits_of_the_ordinary_step_in_the_deterministic_mode(device, dtype):
    from baton.kernels.cuda.deterministic import DeterministicKernels

    if device.type == "cpu" and dtype != torch.float32:
        pytest.skip("once is enough for the interpreter")
    streams = Streams(DeterministicKernels(device, dtype), first_stage=False)
    streams.graphs.capture()
    streams.check([[0, 1, 1, 1]], 0)


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 1, 1, 1]], ids=["lone", "ragged"])
@pytest.mark.parametrize("family", [None, EXPERTS], ids=["dense", "experts"])
def test_a_replay_runs_no_python_and_never_waits_for_the_device(gpu, kernels, family, rows):
    streams = Streams(kernels, first_stage=True, family=family)
    streams.graphs.capture()
    (inputs, batch), streams.twin_program = streams.plan(rows), None
    torch.cuda.set_sync_debug_mode("error")
    try:
        hidden = streams.graphs.run(inputs, [batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert hidden.isfinite().all()


def test_a_graph_holds_the_sums_of_a_one_rank_nccl_group(gpu, kernels):
    rendezvous = Rendezvous("127.0.0.1")
    group = join_group(rendezvous.address, 0, 1, host="127.0.0.1", device=gpu, timeout=60)
    assert group.device == gpu
    assert group.sum(torch.ones(4, device=gpu)).tolist() == [1] * 4  # NCCL starts here, before any capture
    assert group.gather(torch.ones(4, device=gpu))[0].tolist() == [1] * 4
    streams = Streams(kernels, first_stage=True, reduce=group.sum)
    streams.graphs.capture()
    streams.check(SCHEDULE, TOLERANCE[kernels.dtype])
    del streams.graphs  # NCCL cannot end a communicator while a graph still refers to it
    group.raw.shutdown()
