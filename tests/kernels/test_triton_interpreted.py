"""Runs the GPU tests and benchmark under Triton's interpreter. It is chosen on import, so in another process."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.gpu.targets import with_needs

pytest.importorskip("triton")

GPU_TESTS = ("pytest", "tests/gpu", "--confcutdir=tests/gpu", "-q", "--tb=short")
NEED_A_GPU = {
    "test_a_replay_runs_no_python_and_never_waits_for_the_device",
    "test_a_graph_holds_the_sums_of_a_one_rank_nccl_group",
    "test_the_host_path_hands_over_finished_pinned_memory",
    "test_steps_launched_ahead_wait_for_nothing_and_draw_the_same_tokens",
    "test_a_runner_goes_on_after_the_gpu_ran_out_of_memory",
    "test_a_draw_and_its_logprobs_do_not_depend_on_the_other_rows",
    "test_a_long_sum_keeps_its_precision_in_every_tiling",
    "test_a_killed_peer_on_the_same_gpu_leaves_no_memory_and_no_wrong_bit",
    "test_links_have_streams_that_torch_gives_to_nobody_else",
}


@pytest.fixture
def interpreted(tmp_path):
    """Runs a module, which must need neither Ray, ZeroMQ nor a download."""
    for name in ("ray", "zmq", "grpc"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('this must not need {name}')")

    def run(*arguments):
        finished = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    return run


def test_the_gpu_tests_load_without_ray_or_zeromq(interpreted):
    assert "test_transfer.py" in interpreted(*GPU_TESTS, "--collect-only")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_gpu_tests_pass_under_the_interpreter_without_ray_or_zeromq(interpreted, tmp_path):
    interpreted(*GPU_TESTS, "-m", "not slow", f"--junitxml={tmp_path}/report.xml")
    ran = {}
    for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase"):
        ran.setdefault(case.get("name").partition("[")[0], []).append(case.find("skipped") is None)
    assert {name for name, runs in ran.items() if not any(runs)} == NEED_A_GPU


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_slow_gpu_tests_pass_under_the_interpreter():
    finished = subprocess.run(
        [sys.executable, "-m", *GPU_TESTS, "-m", "slow"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert " passed" in finished.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_benchmark_rehearses_its_steps_and_kernels(interpreted, tmp_path):
    names, output = ["int4", "experts", "fp8", "deterministic", "torch"], tmp_path / "table.md"
    printed = interpreted("benchmarks.gpu", "--only", *names, "--output", str(output))
    assert printed == output.read_text()
    rehearsed = {row.split("|")[1].strip() for row in printed.splitlines() if "rehearsed on a CPU" in row}
    assert rehearsed == {each.label for job in with_needs(names) for each in job.targets if "cuDNN" not in each.label}
