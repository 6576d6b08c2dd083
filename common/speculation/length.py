"""How long a draft should be. A guess is verified if its chance is worth more than the time that its row takes.

Drafts use only what a step leaves: blocks that no other request is about to need, and spare rows of logits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from baton.common.speculation.drafter import Guess
from baton.common.speculation.step_time import StepTime

_MOST_CHANCE = 0.95  # no drafter is believed beyond this
_LEARNING_RATE = 0.25
_MOST_ODDS_FACTOR = 1000.0
_FIRST_USUAL_CHANCE = 0.7
_USUAL_CHANCE_MEMORY = 0.95
_MOST_STEPS_WITH_DRAFTS = 64  # in a row: only a step without any shows what the first drafted rows cost
_RECENT = 0.1  # the weight of the latest step in a mean


class Acceptance:
    """Turns the drafter's confidence into a chance for one request, by a factor on the odds that its results move."""

    def __init__(self) -> None:
        self.guesses: list[Guess] = []  # the last draft, and the guess after it that was not worth a row
        self.usual_chance = _FIRST_USUAL_CHANCE  # of a guess that has not been made yet
        self._odds_factor = 1.0

    def score(self, tokens: Sequence[int]) -> None:
        """A guess that was never verified still meets the next token, so a request that has no drafts can earn them."""
        for guess, token in zip(self.guesses, tokens, strict=False):
            is_right = guess.token == token
            surprise = is_right - self.chance(guess)
            self._odds_factor = min(self._odds_factor * math.exp(_LEARNING_RATE * surprise), _MOST_ODDS_FACTOR)
            self.usual_chance += (1 - _USUAL_CHANCE_MEMORY) * (is_right - self.usual_chance)
        self.guesses = []

    def chance(self, guess: Guess) -> float:
        confidence = min(guess.confidence, _MOST_CHANCE) if guess.confidence > 0 else 0.0  # NaN counts as 0
        odds = self._odds_factor * confidence / (1 - confidence)
        return odds / (1 + odds)


class Timing(NamedTuple):
    """Of a step in which every sequence was generating, in seconds on the last stage."""

    sequences: int
    rows: int
    tokens: int
    verifying: float  # the model's own pass, and the draws
    first_guesses: float  # following the step, and one round of guesses
    drafting: float  # the same, with all the rounds


class Prices:
    """What drafts cost, in the tokens that the pipeline would make in the same time."""

    def __init__(self, knee_rows: float, stages: int) -> None:
        self._stages = stages
        self._step_time = StepTime(knee_rows)
        self._last_step: Timing | None = None
        self._steps_with_drafts = 0
        # Means of recent steps. A share is of the time that the model takes, on all its stages.
        self._tokens_per_sequence = 1.0
        self._rows_per_sequence = 1.0
        self._round_share = 0.0
        self._drafting_share = 0.0

    def allows_drafts(self, sequences: int) -> bool:
        return self._steps_with_drafts < _MOST_STEPS_WITH_DRAFTS and self.row(sequences, sequences) < _MOST_CHANCE

    def row(self, sequences: int, rows: int) -> float:
        """Of one more than `rows`. Near 0 while a step is bound by reading weights, and 1 once by arithmetic."""
        added = self._step_time.of(rows + 1) - self._step_time.of(rows)
        usual = self._step_time.of(sequences * self._rows_per_sequence)
        return added / usual * self._tokens_per_step(sequences)

    def round(self, sequences: int) -> float:
        """Of one more round of guesses."""
        return self._round_share * self._tokens_per_step(sequences)

    def observe(self, step: Timing) -> None:
        model_seconds = self._stages * step.verifying
        self._tokens_per_sequence += _RECENT * (step.tokens / step.sequences - self._tokens_per_sequence)
        self._rows_per_sequence += _RECENT * (step.rows / step.sequences - self._rows_per_sequence)
        self._round_share += _RECENT * (min(step.first_guesses / model_seconds, 1) - self._round_share)
        self._drafting_share += _RECENT * (min(step.drafting / model_seconds, 1) - self._drafting_share)
        self._steps_with_drafts = self._steps_with_drafts + 1 if step.rows > step.sequences else 0
        last, self._last_step = self._last_step, step
        # Two steps that differ only in their drafts. So slow changes, such as a growing context, cancel out.
        if last and last.sequences == step.sequences:
            self._step_time.compare(last.rows, step.rows, step.verifying / last.verifying)

    def _tokens_per_step(self, sequences: int) -> float:
        """In the time of the model's own step, so less what drafting takes."""
        return sequences * self._tokens_per_sequence / (1 + self._drafting_share)
