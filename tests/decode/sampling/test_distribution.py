import pytest
import torch

from baton.common.messages import Sampling
from baton.decode.sampling.arrays import DeviceArrays, HostArrays
from baton.decode.sampling.distribution import draw_tokens, uniform

DRAWS = 20_000
LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.2, 0.0, 1.7, -0.4, 0.9])


def expected(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The textbook way: sort, then cut."""
    probs, order = (logits.double() / temperature).softmax(0).sort(descending=True)
    probs[top_k or len(probs) :] = 0
    probs /= probs.sum()
    probs[probs.cumsum(0) - probs >= top_p] = 0
    probs[probs < min_p * probs[0]] = 0
    return torch.zeros_like(probs).scatter(0, order, probs / probs.sum())


def tokens_of(driver, logits, count, **fields):
    driver = driver(len(logits))
    driver.begin(**fields)
    return driver.sampler.draw(logits.repeat(count, 1), [0] * count, range(1, count + 1)).tokens


def assert_follows(tokens, probs):
    counts = torch.bincount(tokens, minlength=len(probs))
    kept = probs > 0
    assert not counts[~kept].any()
    wanted = probs[kept] * len(tokens)
    freedom = len(wanted) - 1
    assert ((counts[kept] - wanted) ** 2 / wanted).sum() < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 3.0},
        {"top_k": 3},
        {"top_k": 4_000_000_000},
        {"top_p": 0.75},
        {"min_p": 0.3},
        {"temperature": 1.5, "top_k": 6, "top_p": 0.85, "min_p": 0.1},
    ],
    ids=str,
)
def test_tokens_follow_the_filtered_distribution(driver, fields):
    assert_follows(tokens_of(driver, LOGITS, DRAWS, seed=7, **fields), expected(LOGITS, **fields))


@pytest.mark.parametrize("spread", [0.3, 4.0], ids=["wide nucleus", "narrow nucleus"])
def test_top_p_cuts_at_the_right_token_of_a_large_vocabulary(driver, spread):
    logits = torch.randn(3000, generator=torch.Generator().manual_seed(1)) * spread
    logits = logits.sort(descending=True).values
    probs = expected(logits, top_p=0.9)
    fractions = torch.tensor([uniform(0, 0, position) for position in range(1, 201)], dtype=torch.float64)
    assert tokens_of(driver, logits, 200, top_p=0.9).tolist() == torch.searchsorted(probs.cumsum(0), fractions).tolist()


class RecordingArrays(DeviceArrays):
    most_sorted = 0

    def top_values(self, rows, count):
        self.most_sorted = max(self.most_sorted, count)
        return super().top_values(rows, count)


class SortingArrays(HostArrays):
    def top_p_candidates(self, vocab_size):
        return (vocab_size,)


@pytest.mark.parametrize("top_k", [(0, 0), (0, 40), (3, 40)], ids=str)
def test_a_gpu_keeps_the_tokens_of_a_whole_sort_and_sorts_only_the_top_k(top_k):
    """In rising order of likelihood, the first token that can be drawn is the one at the edge."""
    spreads = torch.tensor([0, 1e-4, 0.3, 4, 60]).repeat_interleave(4)[:, None]
    logits = torch.randn(32_000, generator=torch.Generator().manual_seed(1)).sort().values * spreads
    logits[::3] = logits[::3].bfloat16().float()  # with many ties
    samplings = [Sampling(1, top_k=top_k[row % 2], top_p=(1e-300, 0.5, 0.9, 0.999999)[row % 4]) for row in range(20)]
    ours, uniforms = RecordingArrays(logits.device), [0.0] * len(logits)
    tokens = draw_tokens(ours, logits.clone(), samplings, uniforms)
    assert ours.most_sorted == max(top_k)

    # A row without top-k makes the whole batch sort every token.
    beside = torch.cat([logits, logits[:1]]), [*samplings, Sampling(1, top_p=0.5)], [*uniforms, 0.0]
    assert tokens.tolist() == draw_tokens(SortingArrays(logits.device), *beside)[:-1].tolist()


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, -torch.inf])
def test_a_row_that_is_not_finite_stays_within_the_histogram_and_spoils_no_other(bad):
    logits = torch.zeros(2, 32_000)
    logits[0], logits[1, 77] = bad, 12
    tokens = draw_tokens(DeviceArrays(logits.device), logits, [Sampling(1, top_p=0.5)] * 2, [0.0, 0.0])
    assert 0 <= tokens[0] < 32_000
    assert tokens[1] == 77


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 1e-40}, {"temperature": 2e-5}, {"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_choose_the_likeliest_token(driver, fields):
    assert tokens_of(driver, LOGITS, 200, **fields).unique().tolist() == [1]


def test_the_highest_temperature_is_uniform_over_the_top_k(driver):
    tokens = tokens_of(driver, LOGITS, DRAWS, temperature=1e308, top_k=2)
    assert_follows(tokens, torch.tensor([0, 0.5, 0, 0, 0, 0.5, 0, 0]))


@pytest.mark.parametrize("fields", [{"top_k": 2}, {"top_p": 0.6}], ids=str)
def test_tokens_that_tie_at_the_edge_of_a_filter_stay_together(driver, fields):
    assert tokens_of(driver, torch.tensor([1.0, 2.0, -1.0, 1.0]), 500, **fields).unique().tolist() == [0, 1, 3]


@pytest.mark.parametrize("other", [(-(2**63), 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_neighbouring_seeds_choices_and_positions_are_independent(other):
    seed, choice, shift = other
    pairs = [int(uniform(0, 0, 2 * i) * 4) * 4 + int(uniform(seed, choice, 2 * i + shift) * 4) for i in range(DRAWS)]
    assert_follows(torch.tensor(pairs), torch.full((16,), 1 / 16))


def test_seed_and_choice_each_select_a_repeatable_stream(driver):
    keys = [(1, 0), (1, 1), (2, 0), (1, 0)]
    streams = [tuple(tokens_of(driver, LOGITS, 50, seed=seed, choice=choice).tolist()) for seed, choice in keys]
    assert streams[0] == streams[3]
    assert len(set(streams)) == 3
