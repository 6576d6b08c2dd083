import random

import pytest

from baton.router.parsing.formats import HERMES
from baton.router.parsing.signature import Signature
from baton.router.parsing.tool_calls import AutoReader, CallPart, ForcedReader
from benchmarks.harness.parsers import check_tool_calls, cut, read_calls

FRAGMENTS = ["<tool_call>", "</tool_call>", "<tool", "{", "}", '"', " ", "\n", ";", "x", "[", '{"name"', "\\"]
CALL = '{"name": "f", "arguments": {"a": "}"}}'


def test_text_without_a_call_comes_out_unchanged():
    rng = random.Random(0)
    wrong = ['{"name": "other", "arguments": {}}', '{"name": "f", "arguments": 1}', '{"name": 1}', "[]"]
    for _ in range(3000):
        text = "".join(rng.choices(FRAGMENTS + wrong, k=rng.randint(0, 6)))
        assert read_calls(AutoReader(HERMES, {"f": Signature()}), cut(text, rng)) == (text, [])


def test_calls_and_thinking_are_read_the_same_in_every_format_however_the_text_is_cut():
    rng = random.Random(0)
    markers = ["<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|tool_call|>", "<|/tool_call|>"]
    xml = ["<function=f>", "<parameter=a>", "</parameter>", "</function>", "<function=f></function>"]
    pieces = [*FRAGMENTS, *markers, *xml, "functools", "f", "{}", f"[{CALL}]", *[CALL, f"<tool_call>{CALL}"] * 3]
    for _ in range(2000):
        check_tool_calls("".join(rng.choices(pieces, k=rng.randint(0, 7))).encode())


@pytest.mark.parametrize("seed", range(20))
def test_forced_calls_are_read_the_same_however_the_text_is_cut(seed):
    pieces = cut(f"[{CALL}, {CALL}]", random.Random(seed))
    assert read_calls(ForcedReader(None), pieces) == ("", [("f", '{"a": "}"}')] * 2)


def test_endless_blank_space_is_sent_instead_of_being_read_again_for_each_token():
    reader = AutoReader(HERMES, {"f": Signature()})
    assert "".join(part for _ in range(2000) for part in reader.feed(" ", False)) == " " * 2000
    assert reader.feed(f"<tool_call>{CALL}", True) == [CallPart(0, "f", '{"a": "}"}')]
