import random

import pytest

from baton.common.batching.shapes import MOST_ROWS, Shape, step_shapes
from baton.common.options import Options
from baton.kernels.cuda import scratch


def best(shapes, *counts):
    step = Shape(sum(counts), len(counts), max(counts))
    return next((shape for shape in shapes if shape.holds(step)), None)


@pytest.mark.parametrize(
    ("counts", "shape"),
    [
        ([1] * 3, (4, 4, 1)),
        ([1] * 256, (256, 256, 1)),
        ([9], (16, 16, 16)),
        ([4] * 32, (128, 33, 128)),
        ([2] * 33, (128, 128, 128)),
        ([1] * 255 + [16], (320, 257, 320)),
        ([500, 12], (512, 33, 512)),
        ([500, 13], None),
    ],
)
def test_a_step_takes_the_smallest_graph_that_holds_it(counts, shape):
    assert best(step_shapes(requests=256, sampled=256, chunk=2048), *counts) == shape


def test_prefill_has_no_graphs_for_streams_and_none_beyond_its_chunk():
    assert [shape.rows for shape in step_shapes(requests=256, sampled=0, chunk=40)] == [8, 16, 32, 40]


def test_every_step_of_tokens_and_drafts_has_a_graph():
    rng = random.Random(0)
    for _ in range(300):
        requests = rng.randint(1, MOST_ROWS)
        sampled = rng.randint(requests, max(requests, 128))
        counts = [1] * rng.randint(1, requests)
        for _ in range(rng.randint(0, sampled - len(counts))):
            counts[rng.randrange(len(counts))] += 1
        assert best(step_shapes(requests=requests, sampled=sampled, chunk=rng.choice([1, 50, 2048])), *counts)


def test_the_longest_draft_is_split():
    with pytest.raises(ValueError, match="speculative_num_draft_tokens"):
        Options(speculative_num_draft_tokens=scratch.SHORT_QUERY)


def test_no_step_or_graph_takes_more_attention_scratch_than_is_planned():
    rng = random.Random(0)
    for _ in range(300):
        requests, chunk, kv_heads = rng.randint(1, 600), rng.choice([1, 50, 2048]), rng.choice([1, 3, 8, 40])
        places = scratch.most_places(chunk + requests, requests + 1)
        sequences = rng.randint(1, requests + 1)
        rows = rng.randint(sequences, chunk + requests)
        eager = Shape(rows, sequences, rows - sequences + 1)
        for shape in (eager, *step_shapes(requests=requests, sampled=requests, chunk=chunk)):
            limits = scratch.split_limits(*shape, kv_heads, 1 << 20)
            assert limits.places <= places
            assert limits.room * 4 <= scratch.attention_scratch_bytes(places, 1, kv_heads, 0)
