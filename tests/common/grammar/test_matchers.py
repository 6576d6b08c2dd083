import random

import pytest
from llguidance import LLParserLimits

from baton.common.grammar import matchers
from baton.common.grammar.protocol import Job, Mask, Source, Vocabulary


def test_a_cursor_that_breaks_its_grammars_lexer_fails_alone(monkeypatch):
    monkeypatch.setattr(matchers, "_LIMITS", LLParserLimits(step_lexer_fuel=20_000))
    worker = matchers.Matchers(matchers.index_vocabulary(Vocabulary(None, 0)))
    source = Source("regex", "[a-e]*[ae][a-e]{300}")
    first = worker.run(Job(cursor=1, grammar=1, source=source, tokens=[]))
    assert isinstance(first, Mask)
    costly_text = random.Random(0).choices(b"abcde", k=2000)
    assert "lexer error" in worker.run(Job(cursor=2, grammar=1, source=None, tokens=costly_text)).reason
    assert worker.run(Job(cursor=1, grammar=1, source=None, tokens=list(b"abc"))) == first


@pytest.mark.parametrize("earlier_rules", [0, 5, 1200])
def test_a_refusal_gives_its_cause_and_none_of_the_lark(earlier_rules):
    worker = matchers.Matchers(matchers.index_vocabulary(Vocabulary(None, 0)))
    rules = "".join(f'rule{number}: "a"\n' for number in range(earlier_rules))
    source = Source("lark", rules + 'start: %json {"type": "array", "uniqueItems": true}')
    refusal = worker.run(Job(cursor=1, grammar=1, source=source, tokens=[]))
    assert refusal.reason == 'failed to compile JSON schema: Unimplemented keys: ["uniqueItems"]'
