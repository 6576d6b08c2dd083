"""The harness of benchmarks/mechanisms.py."""

from baton.deploy.sizing.kinds import StepShape
from benchmarks.harness.one_layer import Mechanism, OneLayer
from benchmarks.mechanisms import shape
from tests.support.native import needs_native


@needs_native
def test_a_timed_layer_runs_at_its_longest_context_and_its_need_counts_only_its_window():
    windowed = Mechanism("a toy", shape("mistral", 32, 48, 2, 1, 16, sliding_window=64))
    layer = OneLayer(windowed, threads=1, context=256, cpu_arithmetic="float32")
    step = StepShape(sequences=3, tokens=1, context=256)
    assert layer.prepare(step)().isfinite().all()
    weights, attended = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 48, 3 * 64
    assert layer.need(step) == (2 * 3 * weights + attended * 2 * 2 * 32, 2 * weights + attended * 2 * 16 * 2)
