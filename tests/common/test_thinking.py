import random

import pytest

from baton.common.thinking import ThinkingCounter, ThinkingCutter, may_touch_marker

MARKERS = [("<think>", "</think>"), ("Here is my thought process:", "Here is my response:")]


def random_tokens(rng, opener, closer):
    words = [opener, closer, opener[:4], closer[:-1], closer[3:], "\n", " ", "a", "xyz", "<", "H"]
    text = rng.choice(["", " \n"]) + rng.choice([opener, opener, ""]) + "".join(rng.choices(words, k=12))
    cuts = sorted(rng.choices(range(len(text)), k=len(text) // 3))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize(("opener", "closer"), MARKERS)
def test_a_text_is_cut_in_the_same_places_whatever_its_tokens(opener, closer):
    for seed in range(500):
        tokens, opened = random_tokens(random.Random(seed), opener, closer), seed % 3 == 0
        whole = ThinkingCutter(opener, closer, opened=opened).feed("".join(tokens), final=True)
        cutter = ThinkingCutter(opener, closer, opened=opened)
        cuts = [*map(cutter.feed, tokens), cutter.feed("", final=True)]
        assert tuple(map("".join, zip(*cuts, strict=True))) == whole
        assert "".join(whole) == "".join(tokens) and closer not in whole.thought


@pytest.mark.parametrize(("opener", "closer"), MARKERS)
def test_a_counter_needs_only_the_tokens_that_may_touch_a_marker(opener, closer):
    for seed in range(2000):
        knowing, guessing = (ThinkingCounter(opener, closer, opened=seed % 3 == 0) for _ in range(2))
        for text in random_tokens(random.Random(seed), opener, closer):
            knowing.add(text)
            guessing.add(text if may_touch_marker(text, opener, closer) else "\0")
            assert (guessing.phase, guessing.tokens) == (knowing.phase, knowing.tokens)


def test_the_tokens_of_the_markers_are_not_counted():
    counter = ThinkingCounter("<think>", "</think>", opened=False)
    for text in ["<", "think", ">", "a", "<", "b", ".</", "think", ">\n", "answer"]:
        counter.add(text)
    assert counter.tokens == 4
