"""A tool call never loses or changes an argument."""

import json
import random
import time
from decimal import Decimal

import pytest

from baton.router.parsing.formats import DEEPSEEK_V32, GEMMA4, GLM, HERMES, KIMI, MINIMAX, MISTRAL, QWEN3_CODER
from baton.router.parsing.tool_calls import AutoReader
from baton.router.parsing.tools import Function
from benchmarks.harness.parsers import cut, read_calls
from tests.router.front.families import ADDED, FAMILIES, SPECIAL

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFS = {"text": STRING, "alias": {"$ref": "#/$defs/text"}, "loop": {"anyOf": [STRING, {"$ref": "#/$defs/loop"}]}}
BOOK = {
    "properties": {
        "port": STRING,
        "berth": {"$ref": "#/$defs/alias"},
        "count": {"anyOf": [INTEGER, NULL]},
        "rate": {"type": "number"},
        "paid": {"type": "boolean"},
        "crew": {"type": "array"},
        "cargo": {"allOf": [{"type": "object"}]},
    },
    "required": ["port"],
    "$defs": DEFS,
}
QUOTED_CALL = FAMILIES["qwen3_coder"].write([("book", {"port": "Cobh", "berth": "B"})])
LOOKALIKES = ["12", "-0.50", "1e3", "007", "true", "True", "null", "None", '"a"', "'a'", "[1]", '{"a": 1}', "{'a': 1}"]
PLAIN = [
    "Cork",
    " ",
    "\t",
    "\n",
    "\n\n",
    "\r\n",
    "é€😀",
    "\u2028",
    "\0",
    "\\",
    "\\n",
    '"',
    "'",
    "}",
    "}}",
    "]",
    "&amp;",
]
TAGS = ["<function=book>", "</function>", "<parameter=berth>", "<parameter=x>", "</parameter>", "</port>", "<", ">"]
MARKERS = [*TAGS, *ADDED, *SPECIAL, "functools", '{"name": "book", "arguments": {}}']

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def read(call_format, text, schema=BOOK):
    """The content and the calls, which must be the same whether the text comes whole or in tokens."""
    functions = {"book": Function("book", parameters=schema).signature()}
    content, calls = read_calls(AutoReader(call_format, functions), [text])
    assert read_calls(AutoReader(call_format, functions), cut(text, random.Random(text))) == (content, calls)
    assert calls or content == text
    return content, [arguments for _, arguments in calls]


def exactly(calls):
    """As text, in which 1 differs from 1.0 and from true."""
    return [json.dumps(json.loads(call) if isinstance(call, str) else call) for call in calls]


def random_calls(rng, family, markers=MARKERS):
    quoted = written(family, [{"port": "Cobh", "berth": "B"}])

    def text():
        words = rng.choices(PLAIN + LOOKALIKES, k=rng.choice((0, 1, 1, 2, 4)))
        if markers and rng.random() < 0.6:
            # Tags at the edge of a line can be the very text of other arguments. The tables below have those.
            words.insert(rng.randint(0, len(words)), rng.choice([*(f"({each})" for each in markers), quoted]))
        return "".join(words)

    def arguments():
        optional = {
            "berth": text(),
            "count": rng.choice([None, 0, -(2**63), 2**53 + 1, 10**40]),
            "rate": rng.choice([1, 1.0, -0.0, 0.1, 1e-7, 1.7976931348623157e308]),
            "paid": rng.random() < 0.5,
            "crew": [text(), None, 2**64],
            "cargo": {text(): {"name": text(), "arguments": True}},
        }
        pairs = [("port", text()), *rng.sample(sorted(optional.items()), rng.randint(0, 3))]
        return dict(rng.sample(pairs, len(pairs)))

    return [arguments() for _ in range(rng.randint(1, 2))]


def written(family, calls):
    return family.write([("book", arguments) for arguments in calls])


@every_family
def test_arguments_come_back_as_they_were_written(family):
    rng = random.Random(0)
    for _ in range(120):
        calls = random_calls(rng, family)
        before, after = rng.choice(["", "Well.\n"]), rng.choice(["", "Done."])
        text = before + written(family, calls) + after
        content, found = read(family.call_format, text)
        assert (content, exactly(found)) == (before + after, exactly(calls)), text


@every_family
def test_a_call_that_max_tokens_cuts_short_is_whole_or_content(family):
    rng = random.Random(1)
    for _ in range(30):
        calls = random_calls(rng, family)
        text = written(family, calls)
        for end in rng.sample(range(len(text)), 8):
            found = read(family.call_format, text[:end])[1]
            assert exactly(found) == exactly(calls[: len(found)]), text[:end]


# Pairs of what the template writes and what a model writes instead.
READABLE_SLIPS = [
    ("</parameter>\n", ""),
    ("</function>\n", ""),
    ("<tool_call>\n", ""),
    ("\n</tool_call>", ""),
    ("\n</parameter>\n", "\n</parameter>"),
    ("\n</parameter>", "\n</param>"),
    ("<parameter=port>", '<parameter="port">'),
    ('"book", "arguments"', '"book", "args"'),
    ('"book", "parameters"', '"book", "input"'),
    ('"book", "arguments"', '"book", "id": "abcDEF123", "params"'),
    ('{"name": "book"', "{'name': 'book'"),
    ("[ARGS]", ""),
    ("<|tool_calls_section_begin|>", ""),
    ("<|tool_call_begin|>functions.book:0", " <|tool_call_begin|> book:7 "),
    ("<｜tool▁call▁end｜>", ""),
    ("<minimax:tool_call>\n", ""),
    (' string="true"', ""),
]
OTHER_SLIPS = [
    ("<parameter=port>", '<parameter name="port">'),
    ("<parameter=port>", "<port>"),
    ("<parameter=port>\n", ""),
    ("</parameter>\n", "</parameter>\n</parameter>\n"),
    ("</parameter>\n", "</parameter>\nAnd:\n"),
    ("</parameter>\n<parameter", "</parameter>\n</function>\n<parameter"),
    ("</parameter>\n</function>\n", ""),
    ('"book", "arguments"', '"book", "with"'),
    ('"book", "arguments"', '"book", "arguments": {}, "parameters"'),
    (', "port": ', '}, "port": '),
    (', "port": ', '}}, "port": '),
    (', "port": ', '}}\n"port": '),
    (', "port": ', "}}, port: "),
    ('"book", "arguments": ', '"book"}'),
    ('"book", "arguments": ', '"book"}\n"arguments": '),
    ('"book", "arguments": ', '"book"} arguments: '),
    ('"book", "parameters": ', '"book"}\n{"parameters": '),
    (', "port": ', '}, "arguments": {"port": '),
    ("[ARGS]", "[ARGS][TOOL_CALLS]other[ARGS]"),
    *((tag, "") for tag in ("</invoke>", "</｜DSML｜parameter>", "</｜DSML｜invoke>")),
    *((tag, "") for tag in ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>", '<|"|>')),
    ('<parameter name="port">', "<parameter=port>"),
    (",port:", "},port:"),
]


@every_family
@pytest.mark.parametrize("slips", [READABLE_SLIPS, OTHER_SLIPS], ids=["readable", "other"])
def test_after_a_slip_a_call_has_all_its_arguments_or_is_content(family, slips):
    rng = random.Random(2)
    for _ in range(25):
        calls = random_calls(rng, family, markers=())
        text = written(family, calls)
        for right, wrong in slips:
            if right not in text:
                continue
            start = rng.choice([at for at in range(len(text)) if text.startswith(right, at)])
            slipped = text[:start] + wrong + text[start + len(right) :]
            found = exactly(read(family.call_format, slipped)[1])
            # Without its end, such a call cannot be told from one that was cut short in a value.
            may_be_content = slips is OTHER_SLIPS or (family.call_format in (GLM, MINIMAX) and "</" in right)
            assert found == exactly(calls) or (may_be_content and set(found) <= set(exactly(calls))), slipped


@pytest.mark.parametrize("key", ["args", "params", "input"])
def test_a_parameter_beside_the_name_is_not_taken_for_all_the_arguments(key):
    schema = {"properties": {key: {"type": "object"}}}
    text = f'<tool_call>{{"name": "book", "{key}": {{"port": "Cork"}}}}</tool_call>'
    assert read(HERMES, text, schema) == (text, [])


@pytest.mark.parametrize("after", ["Note: it sails at six.", '"Bon voyage," I say.', "{Done}"])
def test_prose_after_a_call_is_not_taken_for_its_arguments(after):
    assert read(HERMES, f'<tool_call>{{"name": "book", "arguments": {{}}}}\n{after}') == (after, ["{}"])


@pytest.mark.parametrize(
    ("rest", "arguments"),
    [
        (', "args": {"port": "Cork"}}', {"port": "Cork"}),
        (', "arguments": "{\\"port\\": \\"Cork\\"}"}', {"port": "Cork"}),
        (', "arguments": {"port": "a\n\tb\\n"}}', {"port": "a\n\tb\n"}),
        (", \"arguments\": {'port': 'a\"}\\' None,]', 'paid': True,}}", {"port": "a\"}' None,]", "paid": True}),
        (', "arguments": {"port": "Cork"}}}', {"port": "Cork"}),
        (', "arguments": null}', {}),
        ("}", {}),
        (', "port": "Cork"}', None),
        (', "id": "Cork"}', None),
        (', "type": "ferry"}', None),
        (', "arguments": {"port": "Cork"}, "berth": "A"}', None),
        (', "arguments": {"port": "Cork"}, "name": "book", "arguments": {"port": "Cobh"}}', None),
        (', "arguments": {"port": "a = "}}"; b"}}', None),
        (', "arguments": {"port": "C:\\new\\dir"}}', None),
        (', "arguments": [{"port": "Cork"}]}', None),
    ],
)
def test_a_json_call_has_all_its_arguments_or_is_content(rest, arguments):
    content, calls = read(HERMES, f'<tool_call>{{"name": "book"{rest}</tool_call>')
    assert exactly(calls) == exactly([] if arguments is None else [arguments])
    assert not (calls and content)


def test_a_call_that_was_left_open_does_not_take_the_next_one_with_it():
    broken = '<tool_call>{"name": "book", "arguments": {"port": "Cork"}</tool_call>'
    assert read(HERMES, broken + '<tool_call>{"name": "book"}</tool_call>') == (broken, ["{}"])


def test_a_named_call_does_not_get_the_arguments_of_the_next():
    assert read(MISTRAL, '[TOOL_CALLS]book[ARGS][TOOL_CALLS]other[ARGS]{"port": "Cork"}')[1] == []


def xml(body):
    return f"<tool_call>\n<function=book>\n{body}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("<parameter=port>\nCork\n<parameter=berth>\nA\n</parameter>", {"port": "Cork", "berth": "A"}),
        ("<parameter=port>\nCork\n<parameter=berth>\nA", {"port": "Cork", "berth": "A"}),
        ("<parameter=port>Cork<parameter=berth>A</parameter>", {"port": "Cork", "berth": "A"}),
        ("<parameter=port>\nCork\n</port>\n<parameter=berth>\nA\n</parameter>", {"port": "Cork", "berth": "A"}),
        ("<parameter=port>\nCork\n</parameter>\n<parameter=x>\n1\n</parameter>", {"port": "Cork", "x": 1}),
        ('{"port": "Cork"}', {"port": "Cork"}),
        ("", {}),
        ("<parameter=port>\nCork\n</parameter>\n<parameter=port>\nCobh\n</parameter>", None),
        ("<parameter=port>\nCork<parameter=berth>\nA\n</parameter>", None),
        ("<parameter=port>\nCork\n</parameter>\n<berth>A</berth>", None),
        ("Cork", None),
    ],
)
def test_a_tagged_call_has_all_its_arguments_or_is_content(body, arguments):
    assert exactly(read(QWEN3_CODER, xml(body))[1]) == exactly([] if arguments is None else [arguments])


@pytest.mark.parametrize(
    "value",
    [
        *TAGS,
        *ADDED,
        *(f"a\n{tag}\nb" for tag in TAGS + ADDED),
        "a\n</function>\n</tool_call>\nb",
        "a</parameter></function></tool_call>b",
        "a</parameter><parameter=count>b",
        "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>",
        f"{QUOTED_CALL}\n{QUOTED_CALL}",
    ],
)
def test_a_value_may_hold_the_tags_of_its_own_format(value):
    calls = [{"port": value, "berth": "A"}, {"berth": "A", "port": value}]
    assert exactly(read(QWEN3_CODER, written(FAMILIES["qwen3_coder"], calls))[1]) == exactly(calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, "null", "null"),
        (INTEGER, "12", 12),
        (INTEGER, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"anyOf": [STRING, NULL]}, "[1]", "[1]"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": ["string", "array"]}, "1", "1"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, " 1", " 1"),
        ({"$ref": "#/$defs/missing"}, '{"a": 1}', {"a": 1}),
        ({"$ref": "#/$defs/text"}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/alias"}]}, "true", "true"),
        ({"oneOf": [{"$ref": "#/$defs/alias"}, NULL]}, "12", "12"),
        ({"type": ["string", "integer"], "allOf": [STRING]}, "12", "12"),
        (STRING | {"nullable": True}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"anyOf": [{"enum": ["None", "All"]}, NULL]}, "None", "None"),
        ({"const": "true"}, "true", "true"),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        ({"type": "str"}, "12", "12"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({}, '"a"', '"a"'),
        ({"type": 5, "anyOf": 5}, "12", 12),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "placed",
    [
        lambda schema: {"properties": {"a": schema}},
        lambda schema: {"additionalProperties": schema},
        lambda schema: {"$ref": "#/definitions/call", "definitions": {"call": {"properties": {"a": schema}}}},
        lambda schema: {"oneOf": [{"properties": {"b": NULL}}, {"allOf": [{"properties": {"a": schema}}]}]},
    ],
)
def test_a_tagged_value_gets_its_type_from_the_resolved_schema(placed, schema, text, value):
    call = f"So:<function=book><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert read(QWEN3_CODER, call, placed(schema) | {"$defs": DEFS}) == ("So:", [json.dumps({"a": value})])


@pytest.mark.parametrize("name", ["minimax", "glm45", "glm47", "deepseek_v32"])
@pytest.mark.parametrize(
    "value",
    ["\n a \n", "<parameter>a</parameter>\n<b/>", '<parameter name="x">1</parameter>', "a</invoke>", "</arg_value>"],
)
def test_a_value_that_is_not_padded_keeps_its_line_breaks_and_its_xml(name, value):
    calls = [{"port": value, "berth": "A"}, {"berth": "A", "port": value}]
    assert exactly(read(FAMILIES[name].call_format, written(FAMILIES[name], calls))[1]) == exactly(calls)


@pytest.mark.parametrize(("stated", "value"), [("true", "12"), ("false", 12)])
def test_a_type_that_a_tag_states_needs_no_schema(stated, value):
    parameter = f'<｜DSML｜parameter name="a" string="{stated}">12</｜DSML｜parameter>'
    text = f'<｜DSML｜invoke name="book">{parameter}</｜DSML｜invoke>'
    assert read(DEEPSEEK_V32, text, {}) == ("", [json.dumps({"a": value})])


@pytest.mark.parametrize("name", ["kimi", "deepseek_v31"])
def test_a_call_that_leaves_its_arguments_out_has_none_and_does_not_swallow_the_next(name):
    family = FAMILIES[name]
    text = family.write([("book", {}), ("book", {"port": "Cork"})]).replace("{}", "")
    assert read(family.call_format, text) == ("", ["{}", '{"port": "Cork"}'])


def test_gemmas_keys_need_no_quotes_and_its_strings_no_escapes():
    text = '<|tool_call>call:book{ a b :<|"|>\\n",c:<<|"|>,d:[1.50,{e-f:None}],<|"|>g<|"|>:"<|"}<tool_call|>'
    assert read(GEMMA4, text) == ("", ['{"a b":"\\\\n\\",c:<","d":[1.50,{"e-f":null}],"g":"<|"}'])


@pytest.mark.parametrize("number", ["0.1234567890123456789012345", "1e400", "9" * 5000])
def test_a_number_keeps_all_its_digits(number):
    mended = f"<tool_call>{{'name': 'book', 'args': {{'rate': {number},}}}}"
    for text in (xml(f"<parameter=rate>\n{number}\n</parameter>"), mended):
        (arguments,) = read(QWEN3_CODER, text)[1]
        assert json.loads(arguments, parse_float=Decimal, parse_int=Decimal) == {"rate": Decimal(number)}


@pytest.mark.parametrize("token", ["<function=book>", "<parameter=x>\n", "</parameter>", " ", "<tool_call>"])
def test_a_model_that_repeats_a_tag_does_not_have_its_text_read_again_each_time(token):
    reader = AutoReader(QWEN3_CODER, {"book": Function("book", parameters=BOOK).signature()})
    began = time.thread_time()
    read_calls(reader, ["<function=book>\n<parameter=port>\n", *[token] * 10_000, "\n</parameter></function>"])
    assert time.thread_time() - began < 3


@pytest.mark.parametrize(
    ("call_format", "start", "token", "end"),
    [
        (GLM, "<tool_call>book<arg_key>port</arg_key><arg_value>", "<tool_call>", "</arg_value></tool_call>"),
        (GLM, "<tool_call>book<arg_key>port</arg_key><arg_value>", "</arg_value>  ", "</tool_call>"),
        (KIMI, "<|tool_call_begin|>functions.", "book:  ", "{}"),
        (GEMMA4, "<|tool_call>call:book{", "a,   ", "}"),
    ],
)
def test_reading_a_call_takes_time_in_proportion_to_its_length(call_format, start, token, end):
    began = time.thread_time()
    read_calls(AutoReader(call_format, {"book": Function("book").signature()}), [start, *[token] * 10_000, end])
    assert time.thread_time() - began < 3
