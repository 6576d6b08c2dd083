import pytest
import torch

from baton.decode.sampling.sampler import NOTHING_LEFT


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"frequency_penalty": -0.2, "presence_penalty": 2.0},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6},
        {"logit_bias": ((3, 1.5), (4, -100.0))},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": ((1, 1.0), (5, 2.0))},
    ],
    ids=str,
)
def test_repetition_counts_the_prompt_but_presence_and_frequency_do_not(driver, fields):
    driver = driver(12)
    prompt, output = [1, 2, 2, 7, 7, 7], []
    driver.begin(prompt=prompt, temperature=0, **fields)
    generator = torch.Generator().manual_seed(3)
    for step in range(40):
        logits = torch.randn(12, generator=generator) - 3 * (step % 2)
        scores = logits.tolist()
        for token in {*prompt, *output}:
            scores[token] *= fields.get("repetition_penalty", 1) ** (-1 if scores[token] > 0 else 1)
        for token in set(output):
            scores[token] -= fields.get("presence_penalty", 0)
            scores[token] -= fields.get("frequency_penalty", 0) * output.count(token)
        for token, bias in fields.get("logit_bias", ()):
            scores[token] += bias
        output.append(driver.one(logits).token)
        assert output[-1] == scores.index(max(scores))


@pytest.mark.parametrize(("penalty", "token"), [(5e-324, 0), (1e308, 3)])
def test_an_extreme_repetition_penalty_still_gives_a_token(driver, penalty, token):
    driver = driver(4)
    driver.begin(prompt=[0, 1, 2], repetition_penalty=penalty)
    sample = driver.one([90.0, 0.0, -5.0, 80.0])
    assert (sample.token, sample.error) == (token, None)


def test_min_tokens_bars_stop_tokens_even_when_draws_run_ahead_of_results(driver):
    driver = driver(3)
    driver.begin(sent=[1], temperature=0, min_tokens=3, stop_token_ids=(0,), logit_bias=((0, 100.0),))
    draws = [driver.start(torch.tensor([[5.0, 1.0, 2.0]]), [0]) for _ in range(3)]
    assert [draw.result()[0].token for draw in draws] == [2, 2, 0]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_every_token_barred_fails_alone(driver, temperature):
    driver = driver(3)
    driver.begin(0, temperature=temperature, top_p=0.5, min_tokens=1, stop_token_ids=(0, 1, 2))
    driver.begin(1, temperature=temperature, min_tokens=1, stop_token_ids=(0, 2))
    barred, other = driver.draw(torch.zeros(2, 3), [0, 1])
    assert barred.error == NOTHING_LEFT
    assert (other.token, other.error) == (1, None)
