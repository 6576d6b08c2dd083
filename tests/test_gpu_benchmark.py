"""How `python -m benchmarks.gpu` runs its jobs. tests/kernels/test_triton_interpreted.py rehearses the jobs."""

import io
import os
import signal
import time
import weakref
from contextlib import suppress

import psutil
import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import jobs
from benchmarks.gpu.table import Table
from benchmarks.gpu.targets import JOBS, Job, Target, with_needs
from benchmarks.harness.cluster import is_alive, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def sound(settings):
    yield "baseline", lambda: 0.003
    yield "fast", lambda: 0.001
    yield "broken", lambda: 1 / 0
    yield "slow", lambda: 0.006


def absent(settings):
    raise jobs.UnavailableError("no such library")
    yield


def dying(settings):
    yield "late", lambda: os.kill(os.getpid(), signal.SIGKILL)


def hanging(settings):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    yield "early", lambda: 0.003
    (settings.scratch / "pid").write_text(str(psutil.Popen(["sleep", "60"]).pid))
    time.sleep(60)


def of_two_models(settings):
    def first():
        return 0.003

    held = weakref.ref(first)
    yield "baseline", first
    del first
    is_gone = held() is None
    yield "second", lambda: 0.001 if is_gone else 1.0


def job(function, *figures):
    targets = tuple(Target(figure, figure, "baseline", 1) for figure in figures)
    return Job(function.__name__, f"{__name__}:{function.__name__}", targets)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "STOP_SECONDS", 0.1)

    def run(*chosen, seconds=100):
        table = Table([written := io.StringIO()], rehearsal=False)
        jobs.run_jobs(chosen, jobs.Settings(1, tmp_path), table, time.monotonic() + seconds)
        rows = [row.strip("| ").split(" | ") for row in written.getvalue().splitlines()[2:]]
        return {row[0]: row[1:] for row in rows}, table.has_failures

    return run


def test_a_failure_costs_only_its_own_rows(run):
    rows, failed = run(job(sound, "fast", "broken", "slow"), job(dying, "late"), job(absent, "other"))
    assert failed
    assert rows["fast"] == ["1.000", "3.000", "3.00", "1.00", "met"]
    assert {label: row[-1] for label, row in rows.items()} == {
        "fast": "met",
        "broken": "not measured: ZeroDivisionError: division by zero",
        "slow": "MISSED",
        "late": "not measured: its process died",
        "other": "not measured: no such library",
    }


def test_a_missing_library_is_no_failure_and_nothing_runs_after_a_first_job_that_could_not(run):
    rows, failed = run(job(absent), job(sound, "fast"))
    assert (list(rows), failed) == (["Job absent"], False)


@pytest.mark.slow
def test_jobs_that_hang_keep_what_they_measured_and_the_whole_ends_in_time(run, tmp_path):
    began = time.monotonic()
    rows, failed = run(job(sound), job(hanging, "early", "late"), *[job(hanging)] * 4, job(sound, "last"), seconds=4)
    assert time.monotonic() - began < 10
    assert failed and rows["early"][-1] == "met"
    assert rows["late"][-1] == "not measured: it was stopped after 1 s"
    assert rows["last"][-1] == "not measured: no time was left; run --only sound"
    pid = int((tmp_path / "pid").read_text())
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: not is_alive(psutil.Process(pid)), "the job's child to end", timeout=20)


def test_a_job_lets_go_of_a_model_before_it_builds_the_next(run):
    rows, _ = run(job(of_two_models, "second"))
    assert rows["second"][-1] == "met"


def test_a_second_run_keeps_the_table_of_the_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["gpu"])
    for figure in "fast", "slow":
        monkeypatch.setattr(command, "with_needs", lambda names, figure=figure: [job(sound, figure)])
        command.main()
    first, second = (tmp_path / "gpu.md").read_text().split("\n\n")
    assert "| fast |" in first and "| slow |" in second


def test_a_job_brings_those_that_it_is_held_against():
    assert [each.name for each in with_needs(["speculation"])] == ["card", "dense", "lookahead", "speculation"]
    assert with_needs([each.name for each in JOBS]) == list(JOBS)
