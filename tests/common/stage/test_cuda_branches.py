"""The branches of the loader, the runner and the sampler that only CUDA takes, on a pretended GPU."""

import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from baton.common.errors import UserError
from baton.common.messages import FEED, Sampling, Work
from baton.common.plan.costs import graph_shapes
from baton.common.plan.resolve import resolve
from baton.common.stage.runner import Runner
from baton.common.stage.softmax import log_softmax, softmax
from baton.common.transfer.routes import Overlap
from baton.deploy.check import card
from benchmarks.harness.quantized import write_quantized
from tests.gpu.test_graphs import MODELS
from tests.support import pipelines

pretend = pytest.importorskip("tests.gpu.pretend")

SAMPLINGS = [
    Sampling(9, temperature=0),
    Sampling(9, top_k=9, top_p=0.9, min_p=0.01, logprobs=2),
    Sampling(9, logit_bias=((7, 1.0),), min_tokens=3, stop_token_ids=(2,)),
]


@pytest.fixture
def gpu(tiny_model, monkeypatch):
    monkeypatch.setattr(pipelines, "resolve", lambda options, config, gpus: resolve(options, config, gpus=8))
    monkeypatch.setattr("baton.common.stage.runner.release_garbage", lambda device: None)
    with pretend.PretendedGpu(monkeypatch) as gpu:
        yield gpu


def start(folder, **flags):
    pipeline = pipelines.LocalPipeline(folder, **{"chunked_prefill_size": 8, "max_running_requests": 5} | flags)
    for runner in pipeline.runners:
        runner.warm_up()
    return pipeline


def test_a_decode_step_replays_a_graph_and_waits_only_for_its_tokens(gpu, tiny_model):
    pipeline = start(tiny_model)
    assert gpu.cuda.graph.call_count == len(graph_shapes(pipeline.options, "decode")) == 6
    for request, sampling in enumerate(SAMPLINGS):
        pipeline.begin(request, [5], sampling)
    replay = gpu.cuda.CUDAGraph.return_value.replay
    del gpu.waits[:], gpu.launches[:]
    replay.reset_mock()

    schedule = [(5, [0, 1, 2]), (FEED, [0, 1, 2]), (FEED, [2, 0])]
    steps = [
        pipeline.step([pipeline.work(request, position, [token], sample=True) for request in requests])
        for position, (token, requests) in enumerate(schedule)
    ]
    assert (gpu.waits, replay.call_count, gpu.launches) == ([], 3, ["rms_norm"] * 3)
    mixed = pipeline.step([pipeline.work(0, 3, [FEED], sample=True), pipeline.work(4, 0, [7, 8, 9])])
    assert (gpu.waits, replay.call_count, gpu.launches) == ([], 4, ["rms_norm"] * 4)
    assert [len(step.samples()) for step in (*steps, mixed)] == [3, 3, 2, 1]
    assert gpu.waits == ["event"] * 4


def test_prefill_replays_a_short_chunk_on_each_stage_and_runs_a_larger_step_call_by_call(gpu, tiny_model):
    pipeline = start(tiny_model, role="prefill", pp=2, kv_transport="torch")
    replay = gpu.cuda.CUDAGraph.return_value.replay
    del gpu.waits[:], gpu.launches[:]
    pipeline.step([pipeline.work(0, 0, [7] * 5), pipeline.work(1, 0, [7] * 2)])
    assert (gpu.waits, replay.call_count, gpu.launches) == ([], 2, [])
    pipeline.step([pipeline.work(2, 0, [7] * 9)])
    assert (replay.call_count, gpu.launches.count("rope_write")) == (2, pipeline.config.layers)


@pytest.mark.parametrize(
    ("drafter", "tp"), [("none", 1), ("ngram", 2), pytest.param("standalone", 1, marks=pytest.mark.slow)]
)
def test_the_host_waits_for_a_step_only_once_the_next_is_on_the_device(gpu, tiny_model, caplog, drafter, tp):
    """With a penalty, with drafts whose lag only the device knows, and as the first of two ranks."""
    draft = tiny_model if drafter == "standalone" else None
    pipeline = start(tiny_model, speculative_algorithm=drafter, draft=draft, speculative_num_draft_tokens=3)
    if tp == 2:
        pipeline.runners[0]._group = SimpleNamespace(rank=0, sum=lambda tensor: tensor)
    for request, sampling in enumerate([Sampling(99, repetition_penalty=1.1), SAMPLINGS[1]]):
        pipeline.begin(request, [5], sampling)
    drafted = 0 if drafter == "none" else 2
    guessed = [FEED if draft else 6] * drafted
    log = []

    def record_event():
        step = len(launched)
        return SimpleNamespace(synchronize=lambda: log.append(("waits for", step)), query=lambda: False)

    def launch(position, tokens, **fields):
        fields |= {"sample": True, "drafted": drafted, "draft_room": drafted}
        blocks = [pipeline.blocks(request, 16) for request in (0, 1)]
        launched.append(pipeline.step([Work(each, position, tokens, blocks[each], **fields) for each in (0, 1)]))

    launched = []
    gpu.stream.record_event.side_effect = record_event
    gpu.cuda.CUDAGraph.return_value.replay.side_effect = lambda: log.append(("replays", len(launched)))
    gpu.waits.clear()
    launch(0, [5, *[6] * drafted])
    assert {entry for entry, _ in log} == {"replays"}
    log.clear()
    launch(1 + drafted, [FEED, *guessed], slack=drafted)
    # With a drafter, it also waits for this step's inputs, which come before its layers.
    waits = [("waits for", 1), ("waits for", 0)] if drafted else [("waits for", 0)]
    assert log[: 1 + len(waits)] == [("replays", 1), *waits]
    assert {entry for entry, _ in log[1 + len(waits) :]} <= {"replays"}
    assert gpu.waits == [] and not launched[1].is_ready()
    assert [len(step.samples()) for step in launched] == [2, 2]
    assert "The drafter failed" not in caplog.text


@pytest.mark.parametrize(("transport", "place", "waits"), [("zmq", "pinned", ["stream"]), ("torch", "gpu", [])])
def test_payloads_leave_complete_and_enter_without_a_wait(gpu, tiny_model, transport, place, waits):
    pipeline = start(tiny_model, role="prefill", pp=2, kv_transport=transport)
    first, last = pipeline.runners
    works, shard = [pipeline.work(0, 0, [7, 8, 9])], pipeline.plan.shards[0]
    first.extend_tables(works)
    last.extend_tables(works)
    piece = works[0].new_blocks, Overlap(shard.layers, shard.queries)
    for produce, consume in [
        (lambda: first.forward(works, None).hidden, lambda hidden: last.forward(works, hidden)),
        (lambda: first.read_kv(*piece), lambda kv: first.write_kv(*piece, kv)),
    ]:
        gpu.waits.clear()
        payload = produce()
        assert (pretend.place(payload), gpu.waits) == (place, waits)
        consume(payload)
        assert gpu.waits == waits


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_warm_up_launches_every_kernel(gpu, tiny_model, tmp_path, role):
    from tests.kernels.test_triton_compiles import KERNELS

    flags = {"pp": 1 + (role == "prefill"), "chunked_prefill_size": 256, "enforce_eager": True}
    start(write_quantized(tiny_model, tmp_path, "awq"), role=role, **flags)
    assert set(gpu.launches) == KERNELS


def test_capturing_again_needs_the_old_graphs_gone_and_takes_no_other_stream(gpu, tiny_model):
    (runner,) = start(tiny_model).runners
    streams, graphs = gpu.cuda.Stream.call_count, gpu.cuda.graph.call_count
    with pytest.raises(AssertionError, match="workspace"):
        runner.capture_graphs()
    weights, old_graphs = runner.weights, weakref.ref(runner._graphs)
    runner.drop_weights()
    assert old_graphs() is None
    runner.take_weights(weights, None, runner.fingerprint)
    runner.capture_graphs()
    assert (gpu.cuda.Stream.call_count, gpu.cuda.graph.call_count) == (streams, 2 * graphs)


@pytest.mark.parametrize(("capability", "rounds"), [((8, 6), False), ((8, 9), True)])
def test_fp8_activations_are_rounded_only_on_a_card_with_their_tensor_cores(
    gpu, tiny_model, tmp_path, capability, rounds
):
    gpu.cuda.get_device_capability.return_value = capability
    start(write_quantized(tiny_model, tmp_path, "fp8-tensor"), chunked_prefill_size=256, enforce_eager=True)
    assert [name in gpu.launches for name in ("round_groups", "whole_matmul")] == [rounds, rounds]
    assert ("widen_slab" in gpu.launches) != rounds


def test_a_runner_survives_a_shortage_but_not_a_spoilt_context(gpu, tiny_model):
    (runner,) = start(tiny_model).runners
    assert runner.recover(torch.OutOfMemoryError())
    gpu.stream.synchronize.side_effect = torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    assert not runner.recover(RuntimeError())


def test_a_failure_does_not_cost_the_next_step_its_fed_tokens(tiny_model):
    def run(fail):
        pipeline = pipelines.LocalPipeline(tiny_model)
        pipeline.begin(0, [5])
        pipeline.step([pipeline.work(0, 0, [5], sample=True)])
        assert not fail or pipeline.runners[0].recover(MemoryError())  # of an earlier step, settled only now
        return pipeline.step([pipeline.work(0, 1, [FEED], sample=True)]).samples()

    assert run(fail=True) == run(fail=False)


@pytest.mark.parametrize("method", ["__init__", "_dummy_step"])
def test_a_gpu_that_is_not_empty_gets_one_sentence(gpu, tiny_model, monkeypatch, method):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Runner, method, full)
    with pytest.raises(UserError, match=r"ran out of GPU memory .* --mem-fraction-static"):
        start(tiny_model)


def test_a_shard_may_cache_no_more_than_its_part_of_the_gpu(gpu, tiny_model):
    start(tiny_model, mem_fraction_static=0.5)  # its share is a quarter of this GPU
    fraction, _ = gpu.cuda.set_per_process_memory_fraction.call_args.args
    assert 0.49 < fraction < 0.5


def test_an_old_gpu_gets_the_reference_kernels_or_one_sentence(gpu, tiny_model, tmp_path):
    gpu.cuda.get_device_capability.return_value = (7, 5)
    assert start(write_quantized(tiny_model, tmp_path, "awq")).runners[0].kernels_name == "reference"
    with pytest.raises(UserError, match=r"compute capability, 7\.5, is below 8\.0"):
        start(tiny_model, kernels="triton")


def test_a_host_without_a_c_compiler_gets_the_reference_kernels_or_one_sentence(gpu, tiny_model):
    gpu.driver.get_current_target.side_effect = RuntimeError("Failed to find C compiler.\nPlease specify one.")
    assert start(tiny_model).runners[0].kernels_name == "reference"
    with pytest.raises(UserError, match=r"Python's headers .* Failed to find C compiler\. Please"):
        start(tiny_model, kernels="triton")


def test_drafts_are_verified_and_made_in_graphs(gpu, tiny_model, caplog):
    pipeline = start(tiny_model, draft=tiny_model, speculative_num_draft_tokens=3)
    assert gpu.cuda.graph.call_count == 2 * len(graph_shapes(pipeline.options, "decode"))
    pipeline.begin(0, [5], SAMPLINGS[0])
    replay = gpu.cuda.CUDAGraph.return_value.replay
    replay.reset_mock()
    del gpu.launches[:]
    pipeline.step([Work(0, 0, [5, 6, 7], pipeline.blocks(0, 5), sample=True, drafted=2, draft_room=1)]).samples()
    assert (replay.call_count, gpu.launches) == (2, ["rms_norm"] * 2)  # the two final norms
    assert "The drafter failed" not in caplog.text


@pytest.fixture(params=["sparse", "recurrent"])
def stateful_model(request, tmp_path):
    return MODELS[request.param](tmp_path)


def test_a_draft_beside_a_prompt_is_one_replay_whatever_the_state(stateful_model, gpu):
    pipeline = start(stateful_model, speculative_algorithm="ngram", max_total_tokens=None, context_length=64)
    pipeline.begin(0, [5], SAMPLINGS[0])
    replay = gpu.cuda.CUDAGraph.return_value.replay
    del gpu.launches[:]
    pipeline.step([pipeline.work(0, 0, [5, 6, 7], sample=True, drafted=2), pipeline.work(1, 0, [7] * 4)]).samples()
    assert (replay.call_count, gpu.launches) == (1, ["rms_norm"])


def test_the_deterministic_kernels_take_every_product_and_compile_nothing_after_warm_up(gpu, tiny_model):
    pipeline = start(tiny_model, enable_deterministic_inference=True)
    del gpu.waits[:], gpu.launches[:]
    pipeline.begin(0, [5], SAMPLINGS[1])
    pipeline.step([pipeline.work(0, 0, [5], sample=True), pipeline.work(4, 0, [7] * 70)])
    launches, layers = Counter(gpu.launches), pipeline.config.layers
    assert (launches["whole_matmul"], launches["span_attention"]) == (4 * layers + 1, 2 * layers)
    assert (gpu.waits, launches["chunk_attention"], launches["split_attention"]) == ([], 0, 0)


def test_the_deterministic_mode_never_falls_back_to_the_reference(gpu, tiny_model):
    gpu.cuda.get_device_capability.return_value = (7, 5)
    with pytest.raises(UserError, match=r"--enable-deterministic-inference cannot be used: .* 7\.5"):
        start(tiny_model, enable_deterministic_inference=True)


def test_a_gpus_softmax_pads_an_odd_vocabulary_and_gives_the_same_numbers(gpu):
    logits = torch.randn(3, 49)
    on_gpu = logits.to(pretend.GPU)
    assert softmax(on_gpu).stride() == log_softmax(on_gpu).stride() == (52, 1)
    assert (softmax(on_gpu).cpu() - logits.softmax(1)).abs().max() < 1e-6
    assert (log_softmax(on_gpu).cpu() - logits.log_softmax(1)).abs().max() < 1e-5


def test_baton_check_replays_a_graph_for_each_of_its_steps(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(card, "configure_nccl", lambda *_: None)
    checked = card.Card("GPU 0", "cuda", tmp_path, "secret")
    checked.write_model()
    monkeypatch.setattr(card, "PROMPT", card.PROMPT[:4])
    assert [len(scores) for scores in checked.score([3, 1], {"chunked_prefill_size": 8})] == [3, 3]
    assert gpu.cuda.CUDAGraph.return_value.replay.call_count == 1 + 3


def test_only_a_tiers_own_thread_waits_for_the_blocks_that_it_is_given(gpu, tiny_model, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    (runner,) = start(tiny_model).runners
    gpu.waits.clear()
    wait = runner.read_blocks(0, [3, 1])
    assert gpu.waits == []
    rows = wait()
    assert (len(rows), gpu.waits) == (2, ["event"])
    runner.write_blocks(0, [2], rows)
