"""Lookahead on the CPU's kernels: the same tokens and logprobs as without it, and a work in flight behind another."""

from collections import Counter
from itertools import cycle

import msgspec
import pytest
import torch

from baton.common import messages as m
from baton.common.grammar.protocol import Source
from baton.common.stage.model import Forward
from baton.decode.sampling.grammar import Grammar
from benchmarks.harness.checkpoints import EOS, Oracle, random_prompt, write_checkpoint
from benchmarks.harness.eagle3 import Head
from benchmarks.harness.families import WRITERS
from benchmarks.harness.mtp import Mtp
from tests.support.drafts import Knowing
from tests.support.generating import Generator, ask
from tests.support.native import needs_native
from tests.support.pipelines import LocalPipeline

pytestmark = needs_native

PROMPT = random_prompt(21)
WORDS = Source("regex", "([a-z]{1,5} ){6}").encode()
FEW_TOKENS = ((9, 30.0), (10, 30.0), (11, 30.0))  # so that a penalty decides every draw
ASKS = [
    ask(0, PROMPT),
    ask(1, PROMPT, temperature=1.0, top_p=0.9, seed=1),
    ask(2, PROMPT, temperature=1.0, top_p=0.9, seed=1, choice=1, parent=1),
    ask(3, PROMPT[:5], frequency_penalty=0.7, presence_penalty=0.3, repetition_penalty=1.1, logit_bias=FEW_TOKENS),
    ask(4, [7], logit_bias=((EOS, 100.0),), min_tokens=9, stop_token_ids=(EOS,)),
    ask(5, random_prompt(9, seed=2), 40, temperature=0.8, grammar=WORDS, stop_token_ids=(EOS,)),
]
LOOKUP = {"speculative_algorithm": "ngram", "speculative_num_draft_tokens": 3}
slow = pytest.mark.slow


def generator(folder, *, lookahead, kind=Generator, **flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("baton.common.plan.limits.can_overlap", lambda options: lookahead)
        return kind(LocalPipeline(folder, kernels="native", page_size=4, **flags), lookahead=lookahead)


@pytest.fixture
def late_masks(monkeypatch):
    """Now once and now twice in a row, whatever the machine's load."""
    lateness = cycle([False, False, True, False, False, False, True, True, False])

    def wait_for_masks(grammars, arrays):
        for grammar in grammars:
            grammar.cursor.mask.result(timeout=100)
            grammar.is_late = next(lateness)

    monkeypatch.setattr("baton.decode.sampling.sampler.wait_for_masks", wait_for_masks)
    monkeypatch.setattr(Grammar, "ready", property(lambda grammar: not grammar.is_late))


@pytest.mark.parametrize(
    ("family", "layout", "drafts"),
    [
        (None, {}, False),
        (None, {"tp": 2}, False),
        (None, {"pp": 2}, True),
        ("qwen3.5", {}, True),
        pytest.param(None, {"tp": 2}, True, marks=slow),
        pytest.param(None, {"tp": 2, "pp": 2}, False, marks=slow),
        pytest.param("qwen3.5", {}, False, marks=slow),
        pytest.param("qwen3.5", {"pp": 2}, True, marks=slow),
        pytest.param("lfm2", {}, True, marks=slow),
        pytest.param("gemma3", {}, True, marks=slow),
        pytest.param("glm-moe-dsa", {}, True, marks=slow),
    ],
    ids=str,
)
def test_every_request_keeps_a_step_in_flight_and_its_bits(tiny_model, tmp_path, late_masks, family, layout, drafts):
    folder = WRITERS[family](tmp_path) if family else tiny_model
    expected = generator(folder, lookahead=False, **layout).generate(*ASKS)
    run = generator(folder, lookahead=True, **layout, **LOOKUP if drafts else {})
    if drafts:
        run.pipeline.stages[-1][0].speculator.drafter = Knowing(ASKS, expected, period=7)
    assert run.generate(*ASKS) == expected

    ahead = Counter(work.request for work in run.ahead)
    steps = Counter(work.request for work in run.works if work.sample)
    assert [request for request in steps if ahead[request] < max(steps[request] // 2, 1)] == []
    assert any(sample.late for _, samples in run.settled for sample in samples)
    if drafts:
        assert {work.request for work in run.ahead if work.drafted} == set(steps)
        assert 20 < run.counters["accepted_draft_tokens"] < run.counters["draft_tokens"] - 10


def test_drafts_that_are_verified_at_once_count_their_own_penalties(tiny_model):
    """No grammar makes these steps verify in turn."""
    asks = ASKS[:5]
    expected = generator(tiny_model, lookahead=False).generate(*asks)
    run = generator(tiny_model, lookahead=True, max_total_tokens=96, **LOOKUP)
    run.pipeline.stages[-1][0].speculator.drafter = Knowing(asks, expected, period=7)
    assert run.generate(*asks) == expected
    penalized = [sample for works, samples in run.settled for sample in samples_of(3, works, samples)]
    assert sum(len(sample.accepted) for sample in penalized) > 5
    assert run.counters["preemptions"]


class Unlucky(Generator):
    """Now and then a step fails after its layers have run, or a request is preempted with a work in flight."""

    FAILED = Forward()

    def __init__(self, pipeline, **changes):
        super().__init__(pipeline, **changes)
        self._fails, self._preempts = cycle([False] * 10 + [True]), cycle([False] * 12 + [True])
        vocabulary = pipeline.stages[-1][0]._vocabulary
        self._logits, vocabulary.logits = vocabulary.logits, self._logits_or_error
        self._step, pipeline.step = pipeline.step, self._step_or_failure

    def _logits_or_error(self, hidden):
        if next(self._fails):
            raise MemoryError
        return self._logits(hidden)

    def _step_or_failure(self, works):
        try:
            return self._step(works)
        except MemoryError:
            return self.FAILED

    def _settle(self, step, result):
        running = [each for each in self.scheduler._sequences.values() if each.unreturned]
        if running and next(self._preempts):
            self.scheduler._preempt(running[-1])
        if result is self.FAILED:
            self.scheduler.message(m.StepDone(step.number, 0, m.StepError("no memory"), (), 0), 0.0)
        else:
            super()._settle(step, result)


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=slow)])
def test_failures_and_preemptions_with_a_step_in_flight_change_no_bit_and_leak_nothing(tmp_path, late_masks, stages):
    folder, texts = WRITERS["qwen3.5"](tmp_path), msgspec.msgpack.encode({9: "</", 10: "think>"})
    budget = m.ThinkingBudget(12, "<think>", "</think>", True, (9, 10), texts)
    asks = [*ASKS, ask(6, PROMPT[:7], temperature=0.7, thinking_budget=budget, processed_logprobs=True)]
    expected = generator(folder, lookahead=False).generate(*asks)
    assert [token for token, _ in expected[-1][12:14]] == [9, 10]

    run = generator(folder, lookahead=True, kind=Unlucky, pp=stages, **LOOKUP)
    last = run.pipeline.stages[-1][0]
    last.speculator.drafter = Knowing(asks, expected, period=7)
    assert run.generate(*asks) == expected
    assert run.counters["steps_failed"] and run.counters["preemptions"]
    assert any(work.request == 6 and work.drafted for work in run.ahead)
    assert not (last._sampler._sequences or last.speculator._acceptance)


def test_an_answer_that_was_drafted_ahead_leaves_its_last_snapshot_in_the_cache(tmp_path):
    folder, first = WRITERS["lfm2"](tmp_path), ask(0, PROMPT, 23)
    plain, run = generator(folder, lookahead=False), generator(folder, lookahead=True, **LOOKUP)
    (answer,) = plain.generate(first)
    run.pipeline.stages[-1][0].speculator.drafter = Knowing([first], [answer], period=1000)
    turn = ask(1, [*PROMPT, *(token for token, _ in answer), 5], 2)
    assert run.generate(first) + run.generate(turn) == [answer, *plain.generate(turn)]
    assert run.counters["cached_tokens"] == plain.counters["cached_tokens"] == 40


def samples_of(request, works, samples):
    sampling = [work for work in works if work.sample]
    return [sample for work, sample in zip(sampling, samples, strict=True) if work.request == request]


def guesses_by_position(run, asks):
    """The drafter's logits for each guess, by the request and the position of the token that it goes on from."""
    drafter, rounds = run.pipeline.stages[-1][0].draft_model, []
    follow, logits = drafter.follow, drafter.logits

    def biased_logits(requests):
        own = logits(requests)
        rounds[-1].append(dict(zip(requests, own, strict=True)))
        return own + 100 * torch.isin(torch.arange(own.shape[1]), torch.tensor([9, 10]))

    drafter.follow, drafter.logits = lambda *step: rounds.append([]) or follow(*step), biased_logits
    answers, guesses = run.generate(*asks), {}
    for (works, samples), of_step in zip(run.settled, rounds, strict=True):
        for work, sample in zip([work for work in works if work.sample], samples, strict=True):
            for depth, of_round in enumerate(of_step):
                if work.request in of_round:
                    guesses[work.request, work.known_end + len(sample.accepted), depth] = of_round[work.request]
    return answers, guesses


@pytest.mark.parametrize(
    "kind", ["standalone", "eagle3", *(pytest.param(each, marks=slow) for each in ("glm-5.2", "qwen3.5"))]
)
def test_a_drafter_on_the_device_guesses_what_it_would_on_the_host(tiny_model, tmp_path, caplog, kind):
    """The model draws one of two tokens, and the drafter guesses one of them, so lags of every size occur."""
    folder, flags = tiny_model, {"speculative_num_draft_tokens": 3}
    if kind == "standalone":
        flags["draft"] = write_checkpoint(tmp_path, "qwen3", num_hidden_layers=1)
    elif kind == "eagle3":
        flags["draft"] = Head(Oracle(folder).model, None, taps=[1]).randomize().save(tmp_path)
    else:
        folder, flags["speculative_algorithm"] = Mtp(tmp_path, kind).folder, "mtp"
    either = {"temperature": 50.0, "top_k": 2, "logit_bias": ((9, 100.0), (10, 100.0))}
    asks = [
        ask(request, random_prompt(9 + 11 * request, seed=request), 40, seed=request, **either) for request in (0, 1)
    ]

    expected, on_host = guesses_by_position(generator(folder, lookahead=False, **flags), asks)
    run = generator(folder, lookahead=True, **flags)
    answers, on_device = guesses_by_position(run, asks)
    assert answers == expected and "The drafter failed" not in caplog.text
    common = sorted(on_host.keys() & on_device.keys())
    assert len(common) > 50
    torch.testing.assert_close([on_device[key] for key in common], [on_host[key] for key in common])
    assert sum(work.tokens == [m.FEED] * 4 for work in run.ahead) > 20
    assert 15 < run.counters["accepted_draft_tokens"] < run.counters["draft_tokens"] - 15
    # Each draft that was left on the device is the one that the next step verified.
    for works, _ in run.settled:
        for work in works:
            guessed = [on_device[work.request, work.start, depth][9:11].argmax() + 9 for depth in range(work.drafted)]
            assert work.draft == guessed
