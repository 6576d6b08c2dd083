"""Whatever is drafted, the real scheduler, runner and sampler give the bits that they give without drafts."""

import pytest

from baton.common.grammar.protocol import Source
from baton.common.speculation.lookup import Lookup
from baton.kernels.cpu.kernels import available
from benchmarks.harness.checkpoints import EOS, random_prompt
from tests.support.drafts import Knowing
from tests.support.generating import Generator, ask
from tests.support.pipelines import LocalPipeline

pytestmark = pytest.mark.skipif(not available(), reason="the native kernels are not built")

PROMPT = random_prompt(21)
WORDS = Source("regex", "([a-z]{1,5} ){6}").encode()
ASKS = [
    ask(0, PROMPT),
    ask(1, PROMPT, temperature=1.0, top_p=0.9, seed=1),
    ask(2, PROMPT, temperature=1.0, top_p=0.9, seed=1, choice=1, parent=1),
    ask(3, random_prompt(5, seed=1), frequency_penalty=0.7, presence_penalty=0.3, repetition_penalty=1.3),
    ask(4, random_prompt(40, seed=2), 40, temperature=0.8, grammar=WORDS, stop_token_ids=(EOS,)),
    ask(5, [7], logit_bias=((EOS, 100.0),), min_tokens=9, stop_token_ids=(EOS,)),
    ask(6, PROMPT[:16], 1),
]


class Raising(Lookup):
    def guess(self, requests):
        raise RuntimeError("planted")


def generator(folder, drafter=None, **flags):
    pipeline = LocalPipeline(folder, kernels="native", page_size=4, **{"speculative_algorithm": "ngram"} | flags)
    if drafter:
        pipeline.stages[-1][0].speculator.drafter = drafter
    return Generator(pipeline)


@pytest.fixture(scope="module")
def expected(tiny_model):
    return {tp: generator(tiny_model, speculative_algorithm="none", tp=tp).generate(*ASKS) for tp in (1, 2)}


@pytest.mark.parametrize(
    ("period", "flags"),
    [(1000, {}), (1, {}), (4, {"pp": 3}), (3, {"tp": 2}), (5, {"max_total_tokens": 96, "max_running_requests": 3})],
    ids=["right", "wrong", "three stages", "two ranks", "a tiny pool"],
)
def test_drafts_change_no_bit_with_penalties_grammars_stops_forks_and_preemption(tiny_model, expected, period, flags):
    answers = expected[flags.get("tp", 1)]
    run = generator(tiny_model, Knowing(ASKS, answers, period), **flags)
    assert run.generate(*ASKS) == answers
    drafted, accepted = run.counters["draft_tokens"], run.counters["accepted_draft_tokens"]
    assert {work.request for work in run.works if work.drafted} == {0, 1, 2, 3, 4, 5}
    if period == 1:
        assert accepted < 3 < drafted  # it may hit on a true token
    else:
        assert accepted > sum(map(len, answers)) / 3
    assert bool(run.counters["preemptions"]) == ("max_total_tokens" in flags)


def test_a_drafter_that_raises_costs_only_speed(tiny_model, expected, caplog):
    assert generator(tiny_model, Raising()).generate(*ASKS[:2]) == expected[1][:2]
    assert caplog.text.count("The drafter failed") == 1


def test_lookup_saves_steps_on_an_answer_that_repeats(tiny_model):
    looping = ask(0, PROMPT, 60, logit_bias=((9, 100.0),))
    run = generator(tiny_model)
    assert run.generate(looping) == generator(tiny_model, speculative_algorithm="none").generate(looping)
    assert run.counters["accepted_draft_tokens"] > 20
    assert run.counters["steps"] + run.counters["accepted_draft_tokens"] == 60 + 1  # the prompt is two chunks
