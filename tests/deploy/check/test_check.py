import math
from importlib.metadata import version

import psutil
import pytest

from baton.common.errors import UserError
from baton.deploy.check import command, processes
from baton.deploy.check.checks import CHECKS, Check, compare, driver
from baton.deploy.check.processes import CheckError
from baton.deploy.command.cli import main


def test_every_step_passes_on_a_cpu_and_leaves_no_process(capsys):
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit) as ended:
        main(["check", "--device", "cpu"])
    lines = capsys.readouterr().out.splitlines()
    assert ended.value.code == 0, lines
    assert [line for line in lines[1:-1] if not line.startswith(" ")] == [each.name for each in CHECKS]
    assert sum("GB/s" in line for line in lines) == 2 + 2 + 1 + 3  # memories, links, the sum, and the transports
    left = set(psutil.Process().children()) - before
    assert [each for each in left if "spawn_main" in " ".join(each.cmdline())] == []


def crash(cards):
    cards.processes[1]._process.kill()
    yield cards.processes[1].call("describe")


def hang(cards):
    psutil.Process(cards.processes[0]._process.pid).suspend()
    yield cards.processes[0].call("describe")


def short_of_shared_memory(cards):
    raise CheckError("GPU 1: Error while creating shared memory segment /dev/shm/nccl-x")


def test_each_failure_names_its_cause_and_cure_and_later_steps_still_run(capsys, monkeypatch):
    monkeypatch.setattr(processes, "CALL_SECONDS", 2)
    checks = [Check(run.__name__, run, "Its own.") for run in (crash, hang, short_of_shared_memory)]
    with pytest.raises(UserError, match="failed: crash, hang, short_of_shared_memory"):
        command.check("cpu", [*checks, Check("last", lambda cards: iter(["fine"]), "")])
    printed = capsys.readouterr().out
    assert "FAILED: process 1 crashed\n  Cure: Its own." in printed
    assert "FAILED: process 0 did not answer in 2 s" in printed
    assert printed.endswith("--shm-size 1g.\nlast\n  fine\n")


@pytest.mark.skipif("+cpu" not in version("torch"), reason="this torch has CUDA")
def test_a_gpu_that_torch_cannot_use_ends_the_check_with_its_cure(capsys, monkeypatch):
    monkeypatch.setattr(command, "local_gpus", lambda: 1)
    with pytest.raises(UserError, match=r"failed: Driver\."):
        command.check("auto", [Check("Driver", driver, ""), Check("never", crash, "")])
    assert capsys.readouterr().out.endswith("Cure: Install a CUDA build of torch.\n")


def test_only_the_gpus_that_the_user_made_visible_are_checked(monkeypatch):
    monkeypatch.setattr(command, "local_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,-1")
    assert command.visible_gpus() == ["5", "2"]


@pytest.mark.parametrize("wrong", [-2.0, math.nan])
def test_a_wrong_logprob_fails(wrong):
    with pytest.raises(CheckError, match="away from the reference"):
        compare("GPU 0", [-1.0, wrong], [-1.0, -1.0])
