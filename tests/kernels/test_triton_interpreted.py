"""Runs the GPU command under Triton's interpreter, which is chosen when Triton is imported: so in another process."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("triton")

NEED_A_GPU = {
    "test_a_replay_runs_no_python_and_never_waits_for_the_device",
    "test_a_graph_holds_the_sums_of_a_one_rank_nccl_group",
    "test_the_host_path_hands_over_finished_pinned_memory",
    "test_steps_launched_ahead_wait_for_nothing_and_draw_the_same_tokens",
    "test_a_runner_goes_on_after_the_gpu_ran_out_of_memory",
    "test_a_draw_and_its_logprobs_do_not_depend_on_the_other_rows",
}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_gpu_tests_and_benchmark_pass_under_the_interpreter_without_ray_or_zeromq(tmp_path):
    for name in ("ray", "zmq", "grpc"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('the GPU command must not need {name}')")
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "-m", "not slow", "--tb=short", f"--junitxml={tmp_path}/report.xml"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    ran = {}
    for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase"):
        ran.setdefault(case.get("name").partition("[")[0], []).append(case.find("skipped") is None)
    assert {name for name, runs in ran.items() if not any(runs)} == NEED_A_GPU
    kinds = [line.split()[0] for line in finished.stdout.splitlines()[-10:]]
    assert kinds == [
        "Measured",
        *["Attention,"] * 3,
        "Prefill,",
        "Decode,",
        "Decode,",
        "Top-p,",
        "AWQ,",
        "Deterministic,",
    ]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_slow_gpu_tests_pass_under_the_interpreter():
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir=tests/gpu", "-m", "slow", "-q", "--tb=short"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert " passed" in finished.stdout
