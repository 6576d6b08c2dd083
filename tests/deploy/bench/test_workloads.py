import json
from collections import Counter
from itertools import pairwise
from statistics import mean, stdev

import pytest

from baton.common.errors import UserError
from baton.deploy.bench.workloads import Workloads


@pytest.mark.parametrize(
    ("name", "shapes", "concurrency"),
    [
        ("prefill", {(2048, 1, 0): 5}, 1),
        ("single", {(32, 128, 0): 5}, 1),
        ("batch", {(256, 128, 0): 32}, 16),
        ("interference", {(64, 384, 0): 4, (2048, 1, 2): 1, (2048, 1, 4): 1}, None),
        ("control-plane", {(16, 256, 0): 256}, None),
    ],
)
def test_a_fixed_workload_has_its_documented_shape_and_fresh_tokens(name, shapes, concurrency):
    first, second = (Workloads(vocab_size=384, repeats=5).fixed(name) for _ in range(2))
    assert Counter((len(one.prompt), one.output_tokens, one.arrival) for one in first.requests) == shapes
    assert first.concurrency == concurrency
    prompts = [tuple(request.prompt) for request in first.requests + second.requests]
    assert len(set(prompts)) == len(prompts)
    assert max(map(max, prompts)) < 384


def test_poisson_arrivals_have_exponential_gaps_and_follow_the_seed():
    def arrivals(seed):
        return [request.arrival for request in Workloads(seed=seed).poisson(5000, 4.0, 1, 1).requests]

    gaps = [later - earlier for earlier, later in pairwise(arrivals(0))]
    assert mean(gaps) == pytest.approx(0.25, rel=0.01)
    assert stdev(gaps) == pytest.approx(0.25, rel=0.05)
    assert arrivals(0) == arrivals(0) != arrivals(1)


def test_a_trace_is_scaled_down_with_its_shared_prefixes_and_without_its_longest_rows(trace):
    make = Workloads()
    requests = make.trace(trace, 3, None).requests
    shapes = [(len(request.prompt), request.output_tokens, request.arrival) for request in requests]
    assert shapes == [(68, 10, 0), (64, 1, 0.02), (1, 2, 0.05)]
    assert requests[0].prompt[:32] == requests[1].prompt[:32]
    assert requests[0].prompt[32:64] != requests[1].prompt[32:64]
    assert make.trace(trace, 3, 1.0).requests[0].prompt[:32] != requests[0].prompt[:32]


def test_a_trace_as_it_is_is_limited_by_its_different_blocks_and_not_by_its_tokens(tmp_path, monkeypatch):
    row = {"timestamp": 0, "input_length": 512 * 200, "output_length": 1, "hash_ids": list(range(200))}
    (tmp_path / "long").write_text((json.dumps(row) + "\n") * 1000)
    requests = Workloads().trace(tmp_path / "long", None, None, as_is=True).requests
    assert len(requests) * len(requests[-1].prompt) == 102_400_000
    monkeypatch.setattr("baton.deploy.bench.workloads._MOST_TRACE_BLOCKS", 199)
    with pytest.raises(UserError, match="at most 199 different blocks"):
        Workloads().trace(tmp_path / "long", 1, None, as_is=True)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("\n", "has 3 rows .* fewer than 4"),
        ("[]\n", "Line 5 .* not a trace row"),
        ('{"timestamp": 0, "input_length": 513, "output_length": 1, "hash_ids": [0]}', "do not cover"),
    ],
)
def test_a_short_or_malformed_trace_gets_one_sentence(trace, extra, message):
    trace.write_text(trace.read_text() + extra)
    with pytest.raises(UserError, match=message):
        Workloads().trace(trace, 4, 1.0)
