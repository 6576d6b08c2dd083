"""Draft lengths on a machine whose step times are made up, and noisy."""

import random
from statistics import mean

import pytest

from baton.common.messages import Sample, Work
from baton.common.speculation.drafter import Guess
from baton.common.speculation.length import Prices
from baton.common.speculation.lookup import Lookup
from baton.common.speculation.speculator import Speculator
from baton.common.speculation.step_time import KNEE_ROWS
from tests.support.generating import ask

RIGHT, WRONG = 1, 2


class Gambler(Lookup):
    """Is right with `chance`, and always claims a confidence of about a half."""

    def __init__(self, chance):
        super().__init__()
        self.chance, self.rng = chance, random.Random(0)

    def follow(self, progress, taps):
        pass

    def guess(self, requests):
        rng = self.rng
        return [Guess(RIGHT if rng.random() < self.chance else WRONG, rng.uniform(0.3, 0.7)) for _ in requests]


def run(speculator, streams, seconds_for_rows, steps=300):
    """The mean length of a draft in the later steps."""
    rng, drafts, lengths = random.Random(1), [()] * streams, []
    for _ in range(steps):
        works = [
            Work(request, 0, [RIGHT, *draft], sample=True, drafted=len(draft), draft_room=8)
            for request, draft in enumerate(drafts)
        ]
        samples = [Sample(RIGHT, accepted=(Sample(RIGHT),) * (*draft, WRONG).index(WRONG)) for draft in drafts]
        seconds = seconds_for_rows(sum(len(work.tokens) for work in works)) * rng.choice(
            (1, 1.03, 1.06, 1.1) * 5 + (3,)
        )
        drafts = [sample.draft for sample in speculator.after_step(works, samples, None, began=-seconds)]
        lengths += map(len, drafts)
    return mean(lengths[len(lengths) // 2 :])


def started(chance, streams):
    speculator = Speculator(Gambler(chance), Prices(KNEE_ROWS["cpu"], stages=1), clock=lambda: 0.0)
    for request in range(streams):
        speculator.begin(ask(request, [RIGHT]))
    return speculator


def usual(rows):
    return 14 + rows


@pytest.mark.parametrize(
    ("chance", "streams", "seconds_for_rows", "least", "most"),
    [
        (0.95, 1, usual, 6, 8),
        (0.5, 1, usual, 1.5, 4),
        (0.0, 1, usual, 0, 0.7),
        (0.5, 32, usual, 0, 0.3),
        (0.5, 1, lambda rows: rows, 0, 0.7),
        (0.7, 1, lambda rows: max(rows, 4), 2.7, 3.3),
    ],
    ids=["mostly right", "half right", "never right", "many streams", "bound by arithmetic", "four rows are free"],
)
def test_the_length_follows_acceptance_and_load_and_the_machine(chance, streams, seconds_for_rows, least, most):
    assert least <= run(started(chance, streams), streams, seconds_for_rows) <= most


def test_a_request_whose_drafts_have_stopped_earns_them_back():
    speculator = started(0.0, 4)
    assert run(speculator, 4, usual) < 0.1
    speculator.drafter.chance = 0.95
    assert run(speculator, 4, usual) > 3
