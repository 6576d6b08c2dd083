import re
from pathlib import Path

import pytest

from baton.deploy.sizing import processes
from baton.deploy.sizing.clock import Clock
from baton.deploy.sizing.processes import SharedCores

MANY_CORES = 10**9  # beside which Python and Ray take nothing


def repeat(clock, process, seconds, times):
    """Runs each job when the last has ended, and returns the list of their ends."""
    ends = []

    def done():
        ends.append(clock.now)
        if len(ends) < times:
            process.do(0, seconds, done)

    process.do(0, seconds, done)
    return ends


def test_the_rules_for_turns_are_those_of_the_kernels():
    source = (Path(__file__).parents[3] / "kernels/cpu/src/turns.cpp").read_text()
    rules = dict(re.findall(r"constexpr \w+ (\w+) = (\d+)(?: \* MILLISECOND)?;", source))
    assert int(rules["REST_RATIO"]) == processes.REST_RATIO
    assert int(rules["STEP_PERIOD"]) / 1000 == processes.STEP_PERIOD
    assert int(rules["SLOT_HANDICAP"]) / 1000 == processes.SLOT_HANDICAP


@pytest.mark.parametrize(("step", "period"), [(0.001, 0.008), (0.01, 0.06), (0.05, 0.1)])
def test_decode_rests_between_steps_while_prefill_waits_and_no_time_is_lost(step, period):
    clock = Clock()
    cores = SharedCores(clock, MANY_CORES)
    steps = repeat(clock, cores.process(is_urgent=True), step, 5)
    chunk = repeat(clock, cores.process(), 1.0, 1)
    clock.run()
    assert steps == pytest.approx([step + number * period for number in range(5)])
    assert chunk == pytest.approx([1.0 + 5 * step])


def test_decode_does_not_rest_on_idle_cores():
    clock = Clock()
    steps = repeat(clock, SharedCores(clock, MANY_CORES).process(is_urgent=True), 0.01, 3)
    clock.run()
    assert steps == pytest.approx([0.01, 0.02, 0.03])


def test_python_in_another_process_slows_the_kernels_only_while_it_runs():
    def end(python_seconds):
        clock = Clock()
        cores = SharedCores(clock, 2)
        chunk = repeat(clock, cores.process(), 1.0, 1)
        cores.process().do(python_seconds, 0, lambda: None)
        clock.run()
        return chunk[0]

    assert 0.05 <= end(0.1) - end(0) <= 0.11
