"""Holds a drafter's logits against a plain torch model, which has `states` and `draft_logits`."""

import random
from collections import defaultdict

import torch
from msgspec.structs import replace

from baton.common.speculation.drafter import Guess
from baton.common.speculation.lookup import Lookup
from benchmarks.harness.checkpoints import random_prompt
from tests.support.generating import Generator, ask

PROMPT = random_prompt(30)
GUESSES = 3


class Knowing(Lookup):
    """Guesses the true answers, but for one position in every `period`."""

    def __init__(self, asks, answers, period):
        super().__init__()
        self.whole = [
            [*each.tokens, *(token for token, _ in answer)] for each, answer in zip(asks, answers, strict=True)
        ]
        self.period, self.positions = period, {}

    def follow(self, progress, taps):
        self.positions = {each.request: each.start + len(each.tokens) for each in progress}

    def guess(self, requests):
        for request in requests:
            position = self.positions[request] = self.positions[request] + 1
            whole = self.whole[request]
            is_right = position < len(whole) and position % self.period
            yield Guess(whole[position] if is_right else 5, confidence=1.0)


def record_logits(pipeline):
    """A list that gets the drafter's logits for each round of guesses."""
    drafter, seen = pipeline.stages[-1][0].draft_model, []
    logits = drafter.logits
    drafter.logits = lambda requests: seen.append(logits(requests)) or seen[-1]
    return seen


def draft_after_transfer(prefill, decode, prompt):
    """The first token, its draft and the draft's logits, after the prompt was read in chunks on another pipeline."""
    Generator(decode)  # which makes drafts free
    seen, last = record_logits(decode), len(prompt) - 1
    for start in range(0, last, 11):
        end = min(start + 11, last)
        prefill.step([prefill.work(0, start, prompt[start:end], following=prompt[end])])
    prefill.send(decode, 0, last)
    decode.begin(0, prompt)
    work = decode.work(0, last, prompt[last:], sample=True, draft_room=GUESSES)
    work = replace(work, new_blocks=decode.blocks(0, len(prompt) + 1 + GUESSES))
    (sample,) = decode.step([work]).samples()
    return sample, torch.cat(seen)


def assert_plain_logits_after_transfer(plain, prefill, decode, prompt=PROMPT):
    sample, logits = draft_after_transfer(prefill, decode, prompt)
    assert len(sample.draft) == GUESSES
    expected = plain.draft_logits(plain.states(prompt), [*prompt[1:], sample.token], sample.draft[:-1])
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)
    return sample.draft, expected


class Prompter:
    """Keeps a random drafter's logits, and has it guess the right token two times in three instead."""

    def __init__(self, pipeline, texts):
        self.drafts = defaultdict(list)  # each guess and its logits, by the request and its count of settled tokens
        self._texts, self._ends, self._luck = texts, {}, random.Random(0)
        drafter = pipeline.stages[-1][0].draft_model
        self._follow, self._logits = drafter.follow, drafter.logits
        drafter.follow, drafter.logits = self.follow, self.logits

    def follow(self, progress, taps):
        self._ends = {each.request: each.start + len(each.tokens) for each in progress}
        self._follow(progress, taps)

    def logits(self, requests):
        own = self._logits(requests)
        prompted = torch.zeros_like(own)
        for row, request in enumerate(requests):
            draft = self.drafts[request, self._ends[request]]
            right = self._texts[request][self._ends[request] + 1 + len(draft)]
            guess = right if self._luck.random() < 2 / 3 else (right + 1) % own.shape[1]
            draft.append((guess, own[row]))
            prompted[row, guess] = 100
        return prompted


def assert_plain_logits_and_same_answers(plain, drafting, without):
    """Through chunks, accepted and rejected drafts, two requests in a step, and cache hits.

    `without` is the same pipeline with no drafter.
    """
    undrafted, run = Generator(without), Generator(drafting)
    first = ask(0, PROMPT, 9)
    answers = undrafted.generate(first)
    text = PROMPT + [token for token, _ in answers[0]]
    # One goes on from blocks that have held rejected drafts, and one parts from the first at the edge of a block.
    later = ask(1, [*text, 5], 7), ask(2, PROMPT[:16] + random_prompt(3, seed=1), 7)
    answers += undrafted.generate(*later)
    texts = [
        each.tokens + [token for token, _ in answer] for each, answer in zip((first, *later), answers, strict=True)
    ]

    prompter = Prompter(drafting, texts)
    assert run.generate(first) + run.generate(*later) == answers
    assert run.counters["draft_tokens"] > run.counters["accepted_draft_tokens"] > 3
    assert run.counters["cached_tokens"] >= 24
    assert max(map(len, prompter.drafts.values())) == GUESSES

    states = list(map(plain.states, texts))
    for (request, end), draft in prompter.drafts.items():
        guesses, logits = zip(*draft, strict=True)
        expected = plain.draft_logits(states[request][:end], texts[request][1 : end + 1], guesses[:-1])
        torch.testing.assert_close(torch.stack(logits), expected, atol=3e-4, rtol=0)
