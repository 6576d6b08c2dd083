import json
import subprocess
from collections import defaultdict

import pytest
from rich.progress import Progress

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.formats.rounded import with_quantization
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from baton.common.stage.payloads import Payloads
from baton.deploy.profiling import random_weights, steps
from baton.deploy.profiling.layers import RandomLayers, works_of
from baton.deploy.profiling.python_speed import Yardstick
from baton.deploy.profiling.random_weights import RepeatingReader
from baton.deploy.sizing.kinds import StepShape, chunk_series, kinds_of
from baton.kernels.cpu.kernels import NativeKernels
from benchmarks.harness.cluster import BATON
from benchmarks.harness.quantized import schemes
from benchmarks.mechanisms import shape
from tests.support.native import needs_native

pytestmark = needs_native

COMMON = {"num_hidden_layers": 4, "vocab_size": 256, "max_position_embeddings": 64, "torch_dtype": "float16"}
DENSE = shape("llama", 128, 128, 2, 1, 64)
HYBRID = shape("qwen3_5_text", 64, 64, 2, 1, 32, linear_num_key_heads=1, linear_num_value_heads=1)
MIXTURE = shape("mixtral", 64, 64, 2, 1, 32, num_local_experts=8)
NEMOTRON = shape("nemotron_h", 64, 64, 2, 1, 32, hybrid_override_pattern="M-*M", mamba_num_heads=8)


def tiny(folder, raw, quantization=None):
    (folder / "config.json").write_text(json.dumps(raw | COMMON))
    config = with_quantization(read_config(folder), quantization)
    flags = Options(prefill_replicas=0, max_running_requests=2, chunked_prefill_size=4, speculative_algorithm="none")
    options = resolve(flags, config, gpus=0)
    return config, options, NativeKernels(1, arithmetic=options.arithmetic)


def first_layer_runs(config, options, kernels):
    layers = RandomLayers(config, options, kernels, [[0]], state_bytes=1 << 20, reader=RepeatingReader("float16", 1))
    hidden = layers.hidden(2)
    result = layers.programs[0].run(hidden.clone(), layers.batches(works_of(StepShape(2, 1, 64))))
    return result.isfinite().all() and (result != hidden).any()


@pytest.mark.parametrize("name", schemes())
def test_every_stored_format_runs_from_its_config_alone(tmp_path, name):
    settings = schemes()[name].settings
    if settings.get("quant_algo") == "MIXED_PRECISION":
        settings |= {"quantized_layers": {"model.layers.0.mlp.down_proj": {"quant_algo": "W4A16_NVFP4"}}}
    assert first_layer_runs(*tiny(tmp_path, DENSE | {"quantization_config": settings}))


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_rounding_at_load_runs_from_the_config_alone(tmp_path, quantization):
    assert first_layer_runs(*tiny(tmp_path, DENSE, quantization))


def test_a_mixture_that_is_too_large_repeats_a_few_experts(tmp_path, monkeypatch):
    config, options, kernels = tiny(tmp_path, MIXTURE)
    monkeypatch.setattr(random_weights, "_DISTINCT_EXPERT_BYTES", 60_000)
    packed, pack = [], kernels.pack
    monkeypatch.setattr(kernels, "pack", lambda *given, **named: packed.append(1) or pack(*given, **named))
    assert first_layer_runs(config, options, kernels)
    assert len(packed) == 2 + 1 + 2 * 3  # attention, the router, and three of the eight experts


@pytest.mark.parametrize(("raw", "kinds"), [(HYBRID, [[0, 1, 2], [3]]), (NEMOTRON, [[0, 3], [1], [2]])])
def test_a_model_larger_than_the_device_is_timed_by_one_layer_of_each_kind(tmp_path, monkeypatch, raw, kinds):
    config, options, kernels = tiny(tmp_path, raw)
    monkeypatch.setattr(steps, "_SAMPLE_BYTES", {"cpu": 1})
    monkeypatch.setattr(steps, "_MOST_ROUNDS", 1)
    progress = Progress(disable=True)
    times = steps.time_rank(config, options, kernels, 1, Yardstick(), progress)
    assert [kind.layers for kind in times.kinds] == kinds_of(config) == kinds
    assert progress.tasks[0].completed == len(kinds) + 1  # with the head
    assert progress.finished
    assert all(seconds > 0 for kind in times.kinds for curve in kind.chunks + kind.streams for seconds in curve.seconds)


@pytest.mark.parametrize(("transport", "is_folded"), [("zmq", False), ("torch", True)])
def test_moves_are_timed_with_the_checksum_that_the_transport_gets(tmp_path, monkeypatch, transport, is_folded):
    config, options, kernels = tiny(tmp_path, DENSE)
    folded, fold = [], Payloads._fold
    monkeypatch.setattr(Payloads, "_fold", lambda *given: folded.append(1) or fold(*given))
    options = options.model_copy(update={"kv_transport": transport})
    steps._Timer(config, options, kernels, [[0]], 1, lambda: None).move_rates(4)
    assert bool(folded) == is_folded


def test_steps_beyond_a_slow_one_are_not_run_but_later_contexts_still_are():
    series, timings = chunk_series(256, 16384), defaultdict(list)
    steps._drop_slow_steps(
        series, lambda step: steps.Timing(0, 0, [step.rows * (0.05 + step.start / 10_000)]), timings, lambda: None
    )
    assert [(each[0].start, each[-1].rows) for each in series] == [(0, 64), (512, 16), (2048, 16)]
    assert set(timings) == {step for each in series for step in each}


@pytest.mark.slow
def test_the_command_writes_a_profile_that_sizes_its_model(tmp_path):
    tiny(tmp_path, HYBRID)
    baton, path = BATON[:-1], tmp_path / "profile.json"
    timed = subprocess.run([*baton, "profile", tmp_path, "--output", path], capture_output=True, text=True, check=True)
    assert "100%" in timed.stderr
    load = ["--input-len=32", "--output-len=8", "--rate=0.1", "--requests=40", "--ttft=60", "--json"]
    answer = json.loads(subprocess.check_output([*baton, "size", tmp_path, "--profile", path, *load]))
    assert {layout["colocated"] for layout in answer["layouts"]} == {True, False}
    assert all(layout["devices"] == 1 and layout["tpot_p50_s"] > 0 for layout in answer["layouts"])
