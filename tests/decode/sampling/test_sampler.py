import random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from baton.common.grammar.protocol import Source
from baton.decode.sampling.arrays import DeviceArrays, HostArrays
from baton.decode.sampling.sampler import NOT_FINITE

CPU = torch.device("cpu")
MIX = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 3},
    {"seed": 1, "logprobs": 0},
    {"seed": 2, "temperature": 0.7, "top_p": 0.9, "logprobs": 20},
    {"seed": 3, "top_k": 40, "min_p": 0.05, "logprobs": 3},
    {"seed": 4, "top_k": 5, "repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.1},
    {"seed": 5, "top_p": 0.5, "logit_bias": ((0, 9.0),), "min_tokens": 3, "stop_token_ids": (0,), "logprobs": 1},
    {"seed": 6, "grammar": Source("regex", "([a-f][0-9])+").encode(), "frequency_penalty": 1.0, "logprobs": 2},
    {"seed": 7, "temperature": 0.3, "presence_penalty": 0.5, "logprobs": 3, "processed_logprobs": True},
]
REQUESTS = list(range(len(MIX)))


def begin_mix(driver):
    for request, fields in enumerate(MIX):
        driver.begin(request, prompt=[3, 4, 5], **fields)
    return driver


def tied_logits(*shape):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 12).round() / 6


@pytest.mark.parametrize(("size", "steps"), [(257, 8), (1031, 8), (100_003, 1)])
def test_a_row_has_the_same_bits_whatever_its_batch_mates_and_row_number(driver, size, steps):
    alone, together = begin_mix(driver(size)), begin_mix(driver(size))
    order = random.Random(0)
    for logits in tied_logits(steps, len(MIX), size):
        rows = order.sample(REQUESTS, len(MIX))
        assert together.draw(logits[rows], rows) == [alone.one(logits[row], row) for row in rows]


def test_the_code_for_gpus_agrees_with_the_code_for_cpus(driver_with):
    host, device = (begin_mix(driver_with(3001, arrays(CPU))) for arrays in (HostArrays, DeviceArrays))
    for logits in tied_logits(8, len(MIX), 3001):
        assert host.draw(logits, REQUESTS) == device.draw(logits, REQUESTS)


def test_a_request_begun_afresh_at_any_position_continues_with_the_same_bits(driver):
    driver = begin_mix(driver(257))
    steps = tied_logits(1, len(MIX), 257).repeat(8, 1, 1)  # repeated, so that the penalties decide
    whole = [driver.draw(logits, REQUESTS) for logits in steps]
    for cut in range(len(steps)):
        for request, fields in enumerate(MIX):
            driver.begin(request, prompt=[3, 4, 5], sent=[step[request].token for step in whole[:cut]], **fields)
        assert [driver.draw(logits, REQUESTS) for logits in steps[cut:]] == whole[cut:]


def test_logprobs_are_those_of_the_raw_logits_unless_a_row_asks_otherwise(driver):
    logits = torch.randn(len(MIX), 257, generator=torch.Generator().manual_seed(0))
    samples = begin_mix(driver(257)).draw(logits, REQUESTS)
    for fields, sample, row in zip(MIX, samples, logits.double().log_softmax(1), strict=True):
        if "logprobs" not in fields:
            assert sample.logprob is None
            continue
        if "processed_logprobs" in fields:
            row = (row / fields["temperature"]).log_softmax(0)
        values, tokens = row.topk(fields["logprobs"])
        assert sample.logprob.value == pytest.approx(float(row[sample.token]), abs=1e-5)
        assert [token for token, _ in sample.logprob.top] == tokens.tolist()
        assert [value for _, value in sample.logprob.top] == pytest.approx(values.tolist(), abs=1e-5)


def test_a_logprob_equals_its_entry_among_the_alternatives(driver):
    driver = driver(5)
    driver.begin(logprobs=20)
    for logits in tied_logits(10, 5):
        sample = driver.one(logits)
        assert len(sample.logprob.top) == 5
        assert dict(sample.logprob.top)[sample.token] == sample.logprob.value


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_fails_alone(driver, poison):
    driver = driver(1031)
    logits = tied_logits(len(MIX), 1031)
    clean = begin_mix(driver).draw(logits, REQUESTS)
    for victim in REQUESTS:
        poisoned = logits.clone()
        poisoned[victim, 7 if victim % 2 else slice(None)] = poison
        samples = begin_mix(driver).draw(poisoned, REQUESTS)
        assert samples.pop(victim).error == NOT_FINITE
        assert samples == clean[:victim] + clean[victim + 1 :]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("columns", [0, 517, 1030, slice(None)])
def test_a_greedy_batch_takes_the_first_largest_logit_and_fails_only_a_bad_row(driver, poison, columns):
    driver = driver(1031)
    for request in range(3):
        driver.begin(request, temperature=0)
    logits = tied_logits(3, 1031)
    logits[0, [40, 900]] = logits[2, [1029, 1030]] = 99
    logits[1, columns] = poison
    first, poisoned, last = driver.draw(logits, range(3))
    assert (first.token, first.error, last.token, last.error) == (40, None, 1029, None)
    assert poisoned.error == NOT_FINITE


def test_a_result_may_be_read_after_its_request_has_ended(driver):
    driver = begin_mix(driver(257))
    draw = driver.start(tied_logits(len(MIX), 257), REQUESTS)
    for request in [*REQUESTS, 99]:
        driver.sampler.end(request)
    assert [sample.error for sample in draw.result()] == [None] * len(MIX)
    with pytest.raises(KeyError):
        driver.one(torch.zeros(257))


class MetaArrays(DeviceArrays):
    def download(self, tensor):
        return tensor


def test_a_draw_never_reads_the_device(driver_with):
    """Meta tensors hold no data, so anything that would wait for a GPU raises."""
    driver = begin_mix(driver_with(100_003, MetaArrays(torch.device("meta"))))
    draw = driver.start(torch.empty(len(MIX), 100_003, device="meta"), REQUESTS)
    assert (draw.tokens.shape, draw.tokens.dtype, draw.tokens.is_meta) == ((len(MIX),), torch.int64, True)
    with pytest.raises(NotImplementedError):
        draw.result()


def test_scratch_stays_within_four_times_the_logits(driver):
    rows, size = 16, 131_072
    driver = driver(size)
    for request in range(rows):
        driver.begin(request, temperature=min(request % 4, 1), top_k=size - 1, top_p=0.99, min_p=1e-9, logprobs=5)
    logits = torch.randn(rows, size, generator=torch.Generator().manual_seed(0))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        driver.sampler.draw(logits, range(rows), [1] * rows).result()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert 0 < changes.cumsum(0).max() <= 4 * logits.nbytes


@pytest.mark.parametrize(
    ("fields", "temperature"),
    [
        ({"temperature": 0.3}, 0.3),
        ({"temperature": 1.7, "top_k": 3, "top_p": 0.5, "min_p": 0.2}, 1.7),
        ({"temperature": 0}, 1),
        ({"temperature": 0.3, "top_k": 1}, 1),
    ],
)
def test_processed_logprobs_come_after_bias_and_temperature_and_before_the_filters(driver, fields, temperature):
    driver = driver(257)
    logits = torch.randn(257, generator=torch.Generator().manual_seed(0))
    for request in (0, 1):
        driver.begin(request, logprobs=4, logit_bias=((7, 5.0),), processed_logprobs=request == 0, **fields)
    processed, raw = driver.draw(logits.repeat(2, 1), [0, 1])
    expected = (logits.index_add(0, torch.tensor([7]), torch.tensor([5.0])) / temperature).log_softmax(0)
    assert processed.token == raw.token
    assert processed.logprob.value == pytest.approx(expected[processed.token].item(), abs=1e-5)
    best = expected.topk(4)
    assert dict(processed.logprob.top) == pytest.approx(
        dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-5
    )
    assert raw.logprob.value == pytest.approx(logits.log_softmax(0)[raw.token].item(), abs=1e-5)
