"""Windows and snapshots through the real scheduler, pages and native kernels."""

import functools

import pytest

from baton.common import messages as m
from baton.common.grammar.protocol import Source
from baton.common.speculation.drafter import Guess
from baton.common.speculation.lookup import Lookup
from baton.common.stage.model import Forward
from benchmarks.harness.checkpoints import EOS, Oracle, random_prompt
from benchmarks.harness.families import WRITERS
from tests.support.generating import Generator, ask
from tests.support.native import needs_native
from tests.support.pipelines import LocalPipeline

QUICK = ["lfm2", "gemma3", "mistral", "glm-moe-dsa", "qwen3.5"]
SLOW = ["qwen2-moe", "gemma4", "gpt-oss", "deepseek-v3", "nemotron-h"]
FAMILIES = [*QUICK, *(pytest.param(family, marks=pytest.mark.slow) for family in SLOW)]
pytestmark = [needs_native, pytest.mark.parametrize("family", FAMILIES)]

PROMPT = random_prompt(70)
WORDS = Source("regex", "([a-z]{1,5} ){6}").encode()
ASKS = [
    ask(0, PROMPT, 40),
    ask(1, PROMPT[:45], temperature=1.0, seed=1),
    ask(2, PROMPT[:45], temperature=1.0, seed=1, choice=1, parent=1),
    ask(3, PROMPT[:30] + random_prompt(25, seed=1), 30, temperature=0.8, grammar=WORDS, stop_token_ids=(EOS,)),
    ask(4, [7], 50),
]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A checkpoint, and its answers when each request runs alone, in one chunk, with no cache."""

    @functools.cache
    def make(family):
        folder = WRITERS[family](tmp_path_factory.mktemp(family))
        alone = Generator(LocalPipeline(folder, kernels="native", disable_radix_cache=True), chunk_tokens=256)
        return folder, [alone.generate(each)[0] for each in ASKS]

    return make


def generator(folder, chunk=16, **flags):
    flags = {"kernels": "native", "page_size": 4, "chunked_prefill_size": chunk} | flags
    return Generator(LocalPipeline(folder, **flags), chunk_tokens=chunk)


def tokens_of(answer):
    return [token for token, _ in answer]


class HalfRight(Lookup):
    def __init__(self, answers):
        super().__init__()
        self.whole = [[*each.tokens, *tokens_of(answer)] for each, answer in zip(ASKS, answers, strict=True)]

    def follow(self, progress, taps):
        self.positions = {each.request: each.start + len(each.tokens) for each in progress}

    def guess(self, requests):
        for request in requests:
            position = self.positions[request] = self.positions[request] + 1
            is_right = position < len(self.whole[request]) and position % 3
            yield Guess(self.whole[request][position] if is_right else 5, confidence=1.0)


def test_the_scheduled_answer_matches_transformers(case, family):
    folder, expected = case(family)
    truth = Oracle(folder).greedy(PROMPT, 40)
    assert tokens_of(expected[0]) == truth.tokens
    assert [logprob.value for _, logprob in expected[0]] == pytest.approx(truth.logprobs, abs=1e-3)


@pytest.mark.parametrize(("chunk", "pp"), [(1, 1), (7, 4), (32, 3)])
def test_chunks_stages_and_cache_hits_change_no_bit(case, family, chunk, pp):
    folder, expected = case(family)
    run = generator(folder, chunk, pp=pp)
    assert run.generate(*ASKS) == expected
    computed = run.counters["prompt_tokens_computed"]
    assert run.generate(*ASKS) == expected
    assert run.counters["prompt_tokens_computed"] - computed < 13 * len(ASKS)


def test_rejected_drafts_and_preemption_change_no_bit(case, family):
    folder, expected = case(family)
    run = generator(folder, 4, pp=2, speculative_algorithm="ngram", max_total_tokens=144)
    run.pipeline.stages[-1][0].speculator.drafter = HalfRight(expected)
    assert run.generate(*ASKS) == expected
    assert 20 < run.counters["accepted_draft_tokens"] < run.counters["draft_tokens"] - 20
    assert run.counters["preemptions"] or family == "mistral"  # whose requests never outgrow their windows


def test_a_token_that_runs_again_after_a_late_mask_changes_no_bit(case, family):
    folder, expected = case(family)
    run, late = generator(folder), set()
    step = run.pipeline.step

    def late_once(works):
        (work,) = works
        if not work.sample or work.known_end in late:
            return step(works)
        late.add(work.known_end)
        # The layers run, and the token stays tentative as in any work that samples, but nothing is drawn.
        step([m.Work(work.request, work.start, work.tokens, work.new_blocks, drafted=1)])
        run.scheduler.message(m.Prepared(work.request, 1), 0.0)
        return Forward(samples=lambda: [m.Sample(0, late=True)])

    run.pipeline.step = late_once
    assert run.generate(ASKS[3]) == expected[3:4]
    assert len(late) == len(expected[3]) > 5


@pytest.mark.parametrize(("rewritten", "most_computed"), [(0, 10 + 4), (40 + 5, 10 + 5 + 8)])
def test_a_chats_next_turn_finds_its_prefix_cached(case, family, rewritten, most_computed):
    """With the whole answer, or with a template that rewrites the answer and the five tokens before it."""
    folder, expected = case(family)
    history = PROMPT + tokens_of(expected[0])
    turn = ask(1, history[: len(history) - rewritten] + random_prompt(10, seed=9))
    run = generator(folder)
    run.generate(ASKS[0])
    computed = run.counters["prompt_tokens_computed"]
    assert run.generate(turn) == generator(folder).generate(turn)
    assert run.counters["prompt_tokens_computed"] - computed <= most_computed


def test_the_third_prompt_with_one_beginning_resumes_where_the_others_parted(case, family):
    folder, _ = case(family)
    run = generator(folder)
    for request in range(3):
        cached = run.counters["cached_tokens"]
        each = ask(request, PROMPT[:42] + random_prompt(90, seed=request + 1), 2)
        assert run.generate(each) == generator(folder).generate(each)
    assert run.counters["cached_tokens"] - cached == 40


def test_a_long_request_holds_only_its_windows(case, family):
    folder, _ = case(family)
    run, held = generator(folder), []
    step, paging = run.pipeline.step, run.pipeline.plan.paging
    run.pipeline.step = lambda works: held.append(run.scheduler.pool.counts().held) or step(works)
    run.generate(ask(0, random_prompt(600), 100))
    every_token = paging.blocks_for(700) * paging.groups[0].pages * paging.keeps_every_token
    assert max(held) <= paging.pages_for(700) <= every_token + max(40, 2 * paging.groups[-1].pages)
