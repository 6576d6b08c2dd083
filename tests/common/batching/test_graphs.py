import pytest

from baton.kernels.reference.kernels import ReferenceKernels
from benchmarks.harness import synthetic
from tests.gpu.decoding import MAX_CONTEXT, PAGE, Streams


@pytest.mark.parametrize("first_stage", [True, False])
def test_the_padded_step_matches_the_ordinary_one_as_the_batch_grows_and_shrinks(first_stage):
    streams = Streams(ReferenceKernels(), first_stage=first_stage)
    streams.graphs.capture()
    streams.check([[2, 0, 3], [0, 1, 2, 3], [3, 0, 1], [1], [2, 3], [0, 1, 2, 3], [0, 2, 3]], 1e-5)
    streams.check([[2, 2, 0, 3, 3, 3], [1] * 8, [0, 1], [3, 3], [0, 1, 1, 2]], 1e-5)


@pytest.mark.parametrize(
    ("spans", "fits"),
    [
        ([(1, 5)] * 4, True),
        ([(1, MAX_CONTEXT)], True),
        ([(1, 5)] * 5, False),
        ([(1, 5), (2, 5), (5, 5)], True),
        ([(4, 5), (5, 5)], False),
        ([(2, 5)] * 4, False),  # no sequence is left to own the padding
        ([(1, MAX_CONTEXT + 1)], False),
    ],
)
def test_only_steps_within_the_buffers_fit(spans, fits):
    tables = synthetic.scattered_blocks([context for _, context in spans], PAGE)
    graphs = Streams(ReferenceKernels(), first_stage=True).graphs
    assert graphs.fits(synthetic.batch(spans, tables, PAGE, "cpu")) == fits
