"""Turns on the cores, between real processes. A fault shows as a hang, so every wait has a generous deadline."""

import signal
import subprocess
import sys
import time

import pytest
import torch

from baton.kernels.cpu.cores import SLOTS, CoreShare
from baton.kernels.cpu.kernels import NativeKernels
from benchmarks.harness import synthetic
from tests.support.native import batch_of, model_config, needs_native, poisoned_pool, quiet_torch, same_bits

pytestmark = needs_native

DEADLINE = 60
ENDLESS = 2**30

# Imports no torch, so it starts at once. Each thread is a stage; a task takes some tens of microseconds.
STAGES = """
import sys, threading
from baton.kernels.cpu import _native

def stage(slot):
    engine = _native.new_engine("portable", 2, path, slot, bool(urgent))
    for _ in range(calls):
        _native.multiply_adds(engine, tasks, 5000)

path, (urgent, calls, tasks, *slots) = sys.argv[1], map(int, sys.argv[2:])
threads = [threading.Thread(target=stage, args=(slot,)) for slot in slots[1:]]
for thread in threads:
    thread.start()
stage(slots[0])
"""


class Board:
    def __init__(self, path):
        self.path, self.processes = path, []
        path.touch()

    def start(self, *slots, urgent=False, calls=1, tasks=100):
        numbers = map(str, (int(urgent), calls, tasks, *slots))
        self.processes.append(subprocess.Popen([sys.executable, "-c", STAGES, self.path, *numbers]))
        return self.processes[-1]

    def holder(self):
        return int.from_bytes(self.path.read_bytes()[:4], sys.byteorder) - 1

    def await_holder(self, slot):
        deadline = time.monotonic() + DEADLINE
        while self.holder() != slot:
            assert time.monotonic() < deadline, f"slot {slot} never got the turn"
            time.sleep(0.001)


@pytest.fixture
def board(tmp_path):
    board = Board(tmp_path / "cores")
    yield board
    for process in board.processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize("urgent", [False, True])
def test_a_killed_holder_is_passed_over_and_its_slot_can_be_used_again(board, urgent):
    holder = board.start(0, urgent=urgent, tasks=ENDLESS)
    board.await_holder(0)
    waiter = board.start(1)
    holder.kill()
    assert waiter.wait(DEADLINE) == 0
    assert board.start(0, urgent=urgent).wait(DEADLINE) == 0
    assert board.holder() == -1


@pytest.mark.parametrize("urgent", [False, True])
def test_a_frozen_holder_is_passed_over_and_gets_the_turn_again_when_it_thaws(board, urgent):
    holder = board.start(0, urgent=urgent, tasks=ENDLESS)
    board.await_holder(0)
    holder.send_signal(signal.SIGSTOP)
    assert board.start(1).wait(DEADLINE) == 0
    assert board.holder() == -1
    holder.send_signal(signal.SIGCONT)
    board.await_holder(0)


def test_an_urgent_stage_interrupts_an_operation_and_hands_the_turn_back(board):
    board.start(0, tasks=ENDLESS)
    board.await_holder(0)
    assert board.start(1, urgent=True, calls=20).wait(DEADLINE) == 0
    board.await_holder(0)


@pytest.mark.parametrize(("rivals", "urgent"), [((0, 1), False), ((0,), True), ((0, 1, 2, 3), True)])
def test_stages_that_always_want_the_cores_do_not_starve_another(board, rivals, urgent):
    busy = board.start(*rivals, urgent=urgent, calls=ENDLESS, tasks=1000)
    for slot in rivals:
        board.await_holder(slot)
    assert board.start(4, tasks=1000).wait(DEADLINE) == 0
    assert busy.poll() is None


@pytest.mark.parametrize("urgent", [False, True])
def test_taking_turns_does_not_change_the_bits(board, urgent):
    def run(kernels):
        shape = model_config()
        pool = poisoned_pool(kernels, shape)
        program = synthetic.program(kernels, synthetic.weights(kernels, shape), pool)
        batch = batch_of(pool, [(list(range(64)), 0, len(prompt))])
        return [program.run(prompt.clone(), [batch]) for _ in range(8)]

    with quiet_torch():
        prompt = torch.randn(1024, 44)
        expected = run(NativeKernels(1))
        board.start(0, urgent=not urgent, calls=ENDLESS, tasks=4)
        board.await_holder(0)
        assert all(map(same_bits, run(NativeKernels(3, share=CoreShare(str(board.path), 1, urgent))), expected))


def test_a_bad_share_is_refused(board):
    with pytest.raises(ValueError, match="slot must be"):
        NativeKernels(1, share=CoreShare(str(board.path), SLOTS, False))
    with pytest.raises(OSError, match="missing"):
        NativeKernels(1, share=CoreShare(str(board.path.with_name("missing")), 0, False))
