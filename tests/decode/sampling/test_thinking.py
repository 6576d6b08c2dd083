import msgspec
import pytest
import torch
from tokenizers import Tokenizer

from baton.common.messages import ThinkingBudget
from baton.router.grammars import grammar
from baton.router.grammars.reply_grammar import after_thinking, forcing_grammar
from baton.router.parsing.formats import THINK
from baton.router.parsing.tools import Function

SIZE = 257


@pytest.fixture
def budget(tokenizer):
    """Each token is a byte, so a marker takes several."""
    texts = msgspec.msgpack.encode({tokenizer.encode(letter).ids[0]: letter for letter in "</think> \n"})
    closing = tuple(tokenizer.encode("</think>").ids)
    return lambda tokens, opened=False: ThinkingBudget(tokens, "<think>", "</think>", opened, closing, texts)


def wanting(driver, tokenizer, text):
    """What is drawn if the model likes each byte of `text` best in turn."""
    drawn = []
    for token in tokenizer.encode(text).ids:
        sample = driver.one(torch.zeros(tokenizer.get_vocab_size()).index_fill_(0, torch.tensor(token), 50.0))
        assert sample.error is None
        drawn.append(sample.token)
    return tokenizer.decode(drawn)


@pytest.mark.parametrize(
    ("tokens", "opened", "wanted", "drawn"),
    [
        (3, False, "\n<think>abcdefghijkXY", "\n<think>abc</think>XY"),
        (0, False, "<think>abcdefghXY", "<think></think>XY"),
        (2, True, "abcdefghijXY", "ab</think>XY"),
        (5, True, "ab</tabcdeXY", "ab</think>XY"),
        (20, True, "a</think><think>abcdefghijklmnopqrstuvwxyz", None),
        (1, False, "No <think>abcdefghijk", None),
    ],
    ids=["at the budget", "at once", "opened", "half closed", "closed in time", "no thinking"],
)
def test_thinking_is_closed_at_its_budget(driver, tokenizer, budget, tokens, opened, wanted, drawn):
    driver = driver(SIZE)
    driver.begin(temperature=0, thinking_budget=budget(tokens, opened))
    assert wanting(driver, tokenizer, wanted) == (drawn or wanted)


def test_each_choice_goes_on_with_the_same_bits_from_any_position(driver, tokenizer, budget):
    driver = driver(SIZE)
    fields = {"seed": 3, "top_k": 9, "logprobs": 2, "thinking_budget": budget(4, opened=True)}
    steps = torch.randn(16, 2, SIZE, generator=torch.Generator().manual_seed(0))
    for choice in (0, 1):
        driver.begin(choice, choice=choice, **fields)
    whole = [driver.draw(logits, [0, 1]) for logits in steps]
    for choice in (0, 1):
        assert tokenizer.decode([step[choice].token for step in whole[4:12]]) == "</think>"
    for cut in range(len(steps)):
        for choice in (0, 1):
            driver.begin(choice, choice=choice, sent=[step[choice].token for step in whole[:cut]], **fields)
        assert [driver.draw(logits, [0, 1]) for logits in steps[cut:]] == whole[cut:]


def test_under_a_grammar_the_closer_waits_for_a_whole_character_and_the_answer_fits(driver, tokenizer, budget):
    answer = after_thinking(grammar.from_regex("yes", "regex"), THINK, {}, opened=True)
    driver = driver(SIZE)
    driver.begin(temperature=0, grammar=answer.source.encode(), thinking_budget=budget(2, opened=True))
    assert wanting(driver, tokenizer, "aéabcdefghyzz") == "aé</think>yes"


def test_a_closer_that_is_one_token_leads_into_a_forced_call(driver, tokenizer, tmp_path):
    marked = Tokenizer.from_str(tokenizer.to_str())
    marked.add_tokens(["<think>", "</think>"])
    marked.save(str(tmp_path / "tokenizer.json"))
    tokens = {"<think>": SIZE, "</think>": SIZE + 1}
    reply = after_thinking(forcing_grammar([Function("ls")], named=False, parallel=False), THINK, tokens, opened=False)
    texts = msgspec.msgpack.encode({token: text for text, token in tokens.items()})
    budget = ThinkingBudget(2, "<think>", "</think>", False, (SIZE + 1,), texts)
    driver = driver(SIZE + 2, tmp_path)
    driver.begin(temperature=0, grammar=reply.source.encode(), thinking_budget=budget)
    assert wanting(driver, marked, '<think>abc[{"name": "ls"') == '<think>ab</think>[{"name": "ls"'


def test_a_budget_counts_the_token_of_a_draw_that_has_not_been_read(driver, tokenizer, budget):
    driver = driver(SIZE)
    driver.begin(temperature=0, thinking_budget=budget(2, opened=True))
    logits = torch.zeros(1, SIZE).index_fill_(1, torch.tensor(tokenizer.encode("a").ids), 50.0)
    draws = [driver.start(logits, [0]) for _ in range(11)]
    assert tokenizer.decode([draw.result()[0].token for draw in draws]) == "aa</think>a"
