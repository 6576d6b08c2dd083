"""The grammars of chat replies, on a vocabulary in which the markers are tokens."""

import json
import random

import jsonschema
import pytest

from baton.common.grammar.matchers import compile_grammar, index_vocabulary
from baton.common.grammar.protocol import Vocabulary
from baton.router.generate.chat import Chat, ToolChoice
from baton.router.grammars.grammar import from_regex, from_schema
from baton.router.intake.params import GenerationRequest, Params
from baton.router.parsing.tools import Function
from baton.router.prompts.conversation import Conversation, Message
from baton.router.prompts.template import ChatTemplate
from baton.router.prompts.tokenizer import Tokenizer
from benchmarks.harness.parsers import cut, read_calls
from tests.router.front.fake import export_once
from tests.router.front.families import FAMILIES, HARMONY, OPENS_THINKING, with_markers

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
NAME = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
FUNCTIONS = [Function("count", parameters=COUNT, strict=True), Function("free")]

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


class Model:
    def __init__(self, folder):
        exported = with_markers(export_once(folder))
        self.tokenizer = Tokenizer(exported)
        self._vocabulary = index_vocabulary(Vocabulary(exported.tokenizer.encode(), 0))

    def plan(self, template, functions=FUNCTIONS, answer=None, **choice):
        """A test of whether the grammar allows the pieces of a text, and a reader."""
        chat = Chat(ChatTemplate({"default": template}, {}), self.tokenizer, None, None)
        talk = Conversation(messages=[Message("user", "Hello")], functions=functions)
        request = GenerationRequest(prompts=[], params=Params(), id_prefix="", streamed=False, grammar=answer)
        planned, (reader,) = chat.plan(talk, ToolChoice(**choice), request, split=True)
        compiled = compile_grammar(self._vocabulary, planned.grammar.source)
        assert not compiled.is_error(), compiled.get_error()

        def allows(*pieces):
            matcher = compiled.deep_copy()
            tokens = [token for piece in pieces for token in self.tokenizer.encode(piece, False)]
            return matcher.consume_tokens(tokens) and matcher.is_accepting()

        return allows, reader


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder)


def writer(family):
    return family.write_checked or family.write


@every_family
def test_a_strict_call_must_fit_its_schema_and_all_else_is_free(model, family):
    allows, _ = model.plan(family.template)
    write, rng = writer(family), random.Random(0)
    good = write([("count", {"n": 1}), ("free", {"any": [1]})])
    for before in ("", "Let me see.\n", family.thinking.format('{"n": "?"}')):
        assert allows(before + good) and allows(*cut(before + good, rng))
        for call in (("count", {"n": "1"}), ("count", {}), ("other", {})):
            assert not allows(before + write([call])) and not allows(*cut(before + write([call]), rng))
    assert allows("") and allows("No call.") and allows('{"name": "Ada"}')
    assert not model.plan(family.template, parallel=False)[0](good)


@every_family
def test_the_reader_takes_no_strict_call_that_the_grammar_did_not_check(model, family):
    allows, _ = model.plan(family.template)
    rng = random.Random(0)
    calls = [[("count", {"n": n})] for n in (1, "x")]
    writers = [writer(family), *(each.write for each in (family, *rng.sample(list(FAMILIES.values()), 3)))]
    pieces = [write(call) for write in writers for call in calls]
    for n in ("1", '"x"'):
        arguments = f'"arguments": {{"n": {n}}}'
        pieces += [f'{{"name": "count", {arguments}}}', f'{{{arguments}, "name": "count"}}']
    pieces += ["<think>", "</think>", " ", "\n" * 17, "Text", ";", "{"]
    found = 0
    for _ in range(150):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 3)))
        if allows(text):
            for _, arguments in read_calls(model.plan(family.template)[1], [text])[1]:
                jsonschema.validate(json.loads(arguments), COUNT)
                found += 1
    assert found


@every_family
def test_beside_a_schema_a_call_stays_possible_and_so_does_an_answer_that_begins_like_one(model, family):
    allows, _ = model.plan(family.template, answer=from_schema(NAME, "format"))
    assert allows(writer(family)([("count", {"n": 1})])) and allows('{"name": "count", "parameters": {"n": 1}}')
    assert allows('{"name": "count", "age": 3}') and allows('{"name": "Ada"}') and allows('{"age":3}')
    assert not allows("Text") and not allows('{"name": "count", "parameters": {}}')


THOUGHT = "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize("before", ["", THOUGHT, THOUGHT + THOUGHT.replace("analysis", "commentary")])
@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>",
        " to=functions.{}<|channel|>commentary json<|message|>",
    ],
)
def test_a_strict_call_in_harmony_is_a_message_that_fits_its_schema(model, before, head):
    allows, reader = model.plan(HARMONY)
    good = before + head.format("count") + '{"n": 1}'
    assert allows(good) and allows(*good) and allows(*cut(good, random.Random(0)))
    assert read_calls(reader, good)[1] == [("count", '{"n": 1}')]
    assert allows(before + head.format("free") + '{"n": "x"}')
    assert not allows(before + head.format("count") + '{"n": "x"}') and not allows(before + head.format("other") + "{}")


def test_harmonys_final_message_holds_the_answer_and_no_call_that_the_grammar_did_not_check(model):
    unchecked = '<|end|><|start|>assistant to=functions.count<|channel|>commentary<|message|>{"n": "x"}'
    allows, reader = model.plan(HARMONY)
    assert allows(THOUGHT, FINAL, *unchecked) and read_calls(reader, [FINAL, *unchecked]) == (unchecked, [])
    for functions in ([], FUNCTIONS):
        allows, _ = model.plan(HARMONY, functions, from_schema(NAME, "format"))
        assert allows(THOUGHT + FINAL + '{"age": 3}') and allows(FINAL + "{}")
        assert not allows(THOUGHT + FINAL + "Text") and not allows("{}") and not allows(THOUGHT)


def test_a_regex_begins_after_the_thinking(model):
    answer = from_regex("^a/\\d\n$", "regex")
    allows, _ = model.plan(FAMILIES["qwen3"].template, [], answer)
    assert allows("a/1\n") and allows("<think>\nb\n</think>\n\na/1\n") and allows("<th", "ink>b</th", "ink>a/1\n")
    assert not allows("<think>b") and not allows("<think>b</think>b") and not allows("a/७\n")
    allows, _ = model.plan(OPENS_THINKING, [], answer)
    assert allows("b</think>a/1\n") and not allows("a/1\n")
