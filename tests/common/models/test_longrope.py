"""At the default context, each sequence takes the frequencies that transformers gives one of its length."""

import pytest
from msgspec.structs import replace

from benchmarks.harness.checkpoints import Oracle, random_prompt
from benchmarks.harness.families import WRITERS
from tests.support.generating import Generator, ask
from tests.support.native import needs_native
from tests.support.pipelines import CPU_KERNELS, LocalPipeline

PROMPT = random_prompt(70)  # the original context is 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return WRITERS["phi4-mini"](tmp_path_factory.mktemp("phi"))


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_prompts_and_answers_match_transformers_on_both_sides_of_the_original_context(folder, kernels):
    oracle, generator = Oracle(folder), Generator(LocalPipeline(folder, pp=2, kernels=kernels))
    prompts = [PROMPT[:length] for length in (60, 64, 65, 70, 40)]
    together = generator.generate(*(ask(number, prompt, 7) for number, prompt in enumerate(prompts)))
    cached = [generator.generate(ask(10 + number, prompt, 7))[0] for number, prompt in enumerate(prompts)]
    for prompt, answer in zip(prompts * 2, together + cached, strict=True):
        tokens = list(prompt)
        for token, logprob in answer:
            assert logprob.value == pytest.approx(oracle.distributions(tokens)[-1, token].item(), abs=1e-3)
            tokens.append(token)
        assert len(answer) == 7


@pytest.mark.parametrize("length", [60, 64, 65])
def test_prompt_logprobs_are_those_of_a_forward_pass_over_that_prompt(folder, length):
    generator = Generator(LocalPipeline(folder))
    generator.generate(replace(ask(1, PROMPT[:length], 8), top_logprobs=0, max_cached=0))
    expected = Oracle(folder).greedy(PROMPT[:length], 1).prompt_logprobs
    assert generator.prompt_logprobs[: length - 1] == pytest.approx(expected, abs=1e-3)


@needs_native
def test_crossing_gives_the_same_bits_with_any_chunks_drafts_and_siblings(folder):
    def answers(*choices, chunk_tokens=64, **flags):
        generator = Generator(LocalPipeline(folder, kernels="native", **flags), chunk_tokens=chunk_tokens)
        opens = [ask(1 + each, PROMPT[:55], 20, each, 1 if each else None, temperature=0.01) for each in choices]
        return generator.generate(*opens), generator.counters

    alone = answers(0)[0] + answers(1)[0]
    assert answers(0, 1, chunk_tokens=7)[0] == alone
    drafted, counters = answers(0, 1, draft=folder)
    assert drafted == alone
    assert counters["accepted_draft_tokens"]
